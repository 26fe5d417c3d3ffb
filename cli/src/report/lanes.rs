//! The timeline: the whole run by stream, and the work around one launch.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rewarp_image::debug::short_name;
use rewarp_replayer::{Labels, recorded_fault};
use rewarp_trace::{Event, Trace};

use super::Subject;
use super::markup::{Markup, markup};
use crate::Result;
use crate::log::timeline::Transfer;
use crate::output::text::count;

const WIDTH: f64 = 1080.0;
const LEFT: f64 = 84.0;
const TOP: f64 = 40.0;
const LANE: f64 = 34.0;
const COLUMNS: u64 = 240;
/// Later streams share the last lane.
const MAX_LANES: usize = 12;
/// The busiest kernels have a colour each. Then come the other kernels, and then work that is no launch.
const COLOURED: usize = 7;
const KINDS: usize = COLOURED + 2;
const NEAR_BEFORE: usize = 6;
const NEAR_AFTER: usize = 2;
const LETTERS_SHOWN: usize = 17;

/// Launch numbers along a width.
pub struct Axis {
    pub launches: Range<u64>,
    pub across: Range<f64>,
}

impl Axis {
    /// Of the moment before a launch.
    pub fn x(&self, launch: u64) -> f64 {
        let share = launch.saturating_sub(self.launches.start) as f64
            / (self.launches.end - self.launches.start).max(1) as f64;
        self.across.start + share.min(1.0) * (self.across.end - self.across.start)
    }

    pub fn ticks(&self, most: u64, y: f64) -> Markup {
        let Range { start, end } = self.launches;
        let mut steps = (0..19).flat_map(|power| [1, 2, 5].map(|it| it * 10_u64.pow(power)));
        let step = steps.find(|step| (end - start) / step < most).unwrap_or(u64::MAX);
        let ticks = (start.div_ceil(step)..=end / step).map(|it| it * step);
        let tick = |it| {
            markup!(
                "<path class=rule d=\"M{} {}v4\"/><text class=mid x={} y={}>{}</text>",
                self.x(it),
                y,
                self.x(it),
                y + 16.0,
                it
            )
        };
        ticks.map(tick).collect()
    }
}

struct Piece {
    lane: usize,
    kind: usize,
    launch: Option<u64>,
    name: String,
}

struct Lanes {
    axis: Axis,
    streams: Vec<u32>,
    has_more_streams: bool,
    /// By lane and column, how much work there is of each kind.
    counts: BTreeMap<(usize, u64), [u64; KINDS]>,
    near: VecDeque<Piece>,
    /// With their launches.
    legend: Vec<(String, u64)>,
}

fn gather(trace: &Trace, subject: Option<u64>) -> Result<Lanes> {
    let (catalog, mut labels) = (trace.catalog(), Labels::new(trace));
    let (launches, mut busiest) = (trace.start().launch..catalog.end.launch, BTreeMap::<_, u64>::new());
    let earlier = trace.tally(|_, _| false)?.1;
    for (kernel, earlier) in
        catalog.kernels.iter().zip(earlier).filter(|(it, earlier)| it.launches > *earlier)
    {
        *busiest.entry(short_name(&kernel.name)).or_default() += kernel.launches - earlier;
    }
    let mut legend = Vec::from_iter(busiest);
    legend.sort_by_key(|(_, launches)| std::cmp::Reverse(*launches));
    let kind_of = |name| legend.iter().take(COLOURED).position(|it| it.0 == name).unwrap_or(COLOURED);
    let kinds: Vec<_> = catalog.kernels.iter().map(|kernel| kind_of(short_name(&kernel.name))).collect();

    let (total, axis) = (
        (launches.end - launches.start).max(1),
        Axis { launches: launches.clone(), across: LEFT..WIDTH - 16.0 },
    );
    let (streams, counts, near) = Default::default();
    let (mut lanes, mut after) = (Lanes { axis, streams, has_more_streams: false, counts, near, legend }, 0);
    for item in trace.lean_events(0) {
        let (at, event) = item?;
        let (stream, kind, name, nth) = match (&event, Transfer::of(&event)) {
            (Event::Launch(launch), _) => {
                let (name, nth) = labels.next(launch.kernel);
                (launch.stream, kinds[launch.kernel.0 as usize], name, Some(nth))
            }
            (_, Some(transfer)) => (transfer.stream, KINDS - 1, transfer.name, None),
            _ => continue,
        };
        if !lanes.streams.contains(&stream.0) {
            lanes.has_more_streams = lanes.streams.len() == MAX_LANES;
            lanes.streams.extend((!lanes.has_more_streams).then_some(stream.0));
        }
        let lane = lanes.streams.iter().position(|&it| it == stream.0).unwrap_or(MAX_LANES - 1);
        let column = u128::from((at.launch - launches.start).min(total - 1)) * u128::from(total.min(COLUMNS))
            / u128::from(total);
        lanes.counts.entry((lane, column as u64)).or_default()[kind] += 1;

        let Some(subject) = subject.filter(|it| at.launch + NEAR_BEFORE as u64 >= *it && after < NEAR_AFTER)
        else {
            continue;
        };
        after += usize::from(at.launch > subject);
        let name = nth.map_or(name.to_owned(), |nth| format!("{name}#{nth}"));
        lanes.near.push_back(Piece { lane, kind, launch: nth.map(|_| at.launch), name });
        if lanes.near.len() > NEAR_BEFORE + 1 + after {
            lanes.near.pop_front();
        }
    }
    Ok(lanes)
}

impl Lanes {
    fn label(&self, lane: usize, y: f64) -> Markup {
        let is_rest = self.has_more_streams && lane == MAX_LANES - 1;
        let name = if is_rest { "others".into() } else { format!("stream {}", self.streams[lane]) };
        markup!(
            "<text class=end x={} y={}>{}</text><rect class=lane x={} y={} width={} height={} />",
            LEFT - 10.0,
            y + 18.0,
            name,
            LEFT,
            y,
            self.axis.across.end - LEFT,
            LANE - 6.0
        )
    }

    fn overview(&self, trace: &Trace, subject: Option<&Subject>) -> Result<Markup> {
        let (axis, bottom) = (&self.axis, TOP + LANE * self.streams.len() as f64);
        let mut drawing: Markup =
            (0..self.streams.len()).map(|lane| self.label(lane, TOP + LANE * lane as f64)).collect();
        let width =
            (axis.across.end - LEFT) / (axis.launches.end - axis.launches.start).clamp(1, COLUMNS) as f64;
        let mut paths: [Markup; KINDS] = Default::default();
        for (&(lane, column), counts) in &self.counts {
            let (x, mut y) = (LEFT + column as f64 * width, TOP + LANE * lane as f64);
            for (path, &number) in paths.iter_mut().zip(counts).filter(|(_, number)| **number > 0) {
                let height = (LANE - 6.0) * number as f64 / counts.iter().sum::<u64>() as f64;
                path.push(markup!("M{} {}h{}v{}H{}z", x, y, width - 0.7, height, x));
                y += height;
            }
        }
        drawing.push(
            paths
                .iter()
                .enumerate()
                .map(|(kind, path)| markup!("<path class=k{} d=\"{}\"/>", kind, path))
                .collect(),
        );

        let mut checkpoints: Vec<_> =
            trace.catalog().hash_points.iter().filter(|it| it.checkpoint).map(|it| it.at.launch).collect();
        checkpoints.dedup_by_key(|launch| axis.x(*launch) as u64);
        for launch in checkpoints {
            drawing.push(markup!(
                "<path class=checkpoint d=\"M{} {}l5 -8h-10z\"><title>checkpoint before launch {}</title></path>",
                axis.x(launch), TOP - 2.0, launch
            ));
        }
        let flag = |x: f64, y: f64, kind: &str, text: String| {
            let (side, shift) = if x > WIDTH / 2.0 { ("end", -6.0) } else { ("", 6.0) };
            markup!(
                "<g class={}><path d=\"M{} {}V{}\"/><text class=\"{}\" x={} y={}>{}</text></g>",
                kind,
                x,
                y - 10.0,
                bottom,
                side,
                x + shift,
                y,
                text
            )
        };
        let reported = recorded_fault(trace.catalog()).filter(|_| matches!(trace.pack(), Ok(None)));
        if let Some(last) = reported
            .map(|(_, at)| at.launch)
            .filter(|&it| subject.is_none_or(|subject| subject.launch + 1 != it))
        {
            drawing.push(flag(
                axis.x(last),
                11.0,
                "reported",
                format!("error reported after launch {}", last.saturating_sub(1)),
            ));
        }
        if let Some(&Subject { launch, has_failed, .. }) = subject {
            let (x, (kind, what)) = (
                axis.x(launch).midpoint(axis.x(launch + 1)),
                if has_failed { ("failure", " fails") } else { ("reported", "") },
            );
            drawing.push(flag(x, 26.0, kind, format!("launch {launch}{what}")));
        }
        drawing.push(axis.ticks(11, bottom));
        Ok(markup!(
            "<svg role=img aria-label=\"Work by stream\" viewBox=\"0 0 {} {}\">{}</svg>",
            WIDTH,
            bottom + 22.0,
            drawing
        ))
    }

    fn close_up(&self, subject: &Subject) -> Markup {
        let mut shown: Vec<_> = self.near.iter().map(|piece| piece.lane).collect();
        shown.sort_unstable();
        shown.dedup();
        let mut drawing: Markup = shown
            .iter()
            .zip(0..)
            .map(|(&lane, row)| self.label(lane, 18.0 + LANE * f64::from(row)))
            .collect();
        let width = (self.axis.across.end - LEFT) / (NEAR_BEFORE + 1 + NEAR_AFTER) as f64;
        for (index, Piece { lane, kind, launch, name }) in self.near.iter().enumerate() {
            let (x, y) =
                (LEFT + index as f64 * width, 18.0 + LANE * shown.partition_point(|it| it < lane) as f64);
            let role = match *launch {
                Some(launch) if launch == subject.launch => {
                    if subject.has_failed {
                        "failed"
                    } else {
                        "chosen"
                    }
                }
                Some(launch) if launch > subject.launch && subject.unfinished.is_some() => "unrun",
                _ => "",
            };
            let last = name.rsplit("::").next().unwrap_or(name).split('#').next().unwrap_or(name);
            let short: String = last.chars().take(LETTERS_SHOWN).collect();
            drawing.push(markup!(
                "<g class=\"piece {}\"><title>{}</title><rect class=k{} x={} y={} width={} height={} rx=4 />\
                 <text class=\"mid inside\" x={} y={}>{}</text><text class=mid x={} y=11>{}</text></g>",
                role,
                name,
                kind,
                x + 1.0,
                y,
                width - 4.0,
                LANE - 6.0,
                x + width / 2.0 - 1.0,
                y + 18.0,
                short,
                x + width / 2.0,
                launch.map_or(String::new(), |it| it.to_string())
            ));
        }
        markup!(
            "<h3>Around launch {}</h3><svg role=img aria-label=\"The nearest work\" viewBox=\"0 0 {} {}\">{}</svg>",
            subject.launch,
            WIDTH,
            18.0 + LANE * shown.len() as f64,
            drawing
        )
    }
}

pub fn draw(trace: &Trace, subject: Option<&Subject>) -> Result<Markup> {
    let lanes = gather(trace, subject.map(|it| it.launch))?;
    let mut entries: Vec<_> =
        lanes.legend.iter().take(COLOURED).map(|(name, it)| format!("{name} × {it}")).enumerate().collect();
    let others = lanes.legend.len().saturating_sub(COLOURED) as u64;
    entries.extend((others > 0).then(|| (COLOURED, count(others, "other kernel"))));
    entries.push((KINDS - 1, "copies and memsets".into()));
    let legend: Markup =
        entries.iter().map(|(kind, text)| markup!("<li><i class=k{}></i>{}", kind, text)).collect();
    Ok(markup!(
        "{}<ul class=legend>{}<li><b>▼</b> checkpoint</ul>{}",
        lanes.overview(trace, subject)?,
        legend,
        subject.map(|it| lanes.close_up(it)).unwrap_or_default()
    ))
}
