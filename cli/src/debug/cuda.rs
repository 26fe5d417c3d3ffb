//! The focus, and the commands that look at many threads at once.

use std::collections::BTreeMap;

use rewarp_debugger::{Debugger, State, ThreadGroup, ThreadState};
use rewarp_replayer::Labels;
use rewarp_trace::history::Access;
use rewarp_trace::{Dim3, Event};

use super::inspect::{show_doubts, split_format};
use super::movement::{describe_cause, index_of, place, space_name};
use super::output::{note, table};
use super::{Outcome, Prompt, no_arguments, number_of, say};
use crate::output::text::count;

const WARP_SIZE: u64 = 32;
const LAUNCHES_AROUND: u64 = 5;
/// Seeing what a block spins on costs a run that lasts until its time is up.
const SPINS_SHOWN: usize = 4;

fn range_of(first: Dim3, last: Dim3) -> String {
    if first == last { first.to_string() } else { format!("{first}..{last}") }
}

fn state_name(state: State) -> &'static str {
    match state {
        State::Active => "active",
        State::Divergent => "divergent",
        State::AtBarrier => "at barrier",
        State::Faulted => "faulted",
        State::Exited => "exited",
        State::NotInHistory => "not in the history",
    }
}

/// Its state, offset and place.
fn cells(thread: &ThreadState) -> [String; 3] {
    let offset = thread.frame.as_ref().map(|frame| format!("{:#x}", frame.instruction.offset));
    [
        state_name(thread.state).to_owned(),
        offset.unwrap_or_default(),
        thread.frame.as_ref().map(place).unwrap_or_default(),
    ]
}

fn describe_load(load: &Access) -> Option<String> {
    let (span, bytes) = load.span.zip(load.value)?;
    let bits = bytes.get(..span.len as usize)?.iter().rfold(0, |high, &byte| high << 8 | u128::from(byte));
    let signed = if span.len == 4 { i128::from(bits as i32) } else { bits as i128 };
    Some(format!(", reading {signed} ({bits:#x}) from {} address {:#x}", space_name(load.space), span.start))
}

/// For a thread that was still running when time was up.
fn describe_wait(debugger: &mut Debugger) -> String {
    let (frame, spin) = (debugger.selected_frame(), debugger.spin());
    let doing = match &spin {
        Some(_) => "spinning",
        None if frame.instruction.barrier => "waiting at a barrier",
        None => "running",
    };
    let load = spin.as_ref().and_then(describe_load).unwrap_or_default();
    format!("thread {} is {doing} in {} at {}{load}", debugger.thread(), frame.function, place(&frame))
}

impl Prompt {
    pub(super) fn cuda(&mut self, arguments: &str) -> Outcome {
        let (mut given, mut rest) = (BTreeMap::new(), arguments);
        while !rest.is_empty() {
            let words = ["kernel", "grid", "block", "thread", "warp", "lane"];
            let found = words.into_iter().find_map(|word| Some((word, rest.strip_prefix(word)?)));
            let (word, after) = found
                .ok_or_else(|| format!("expected kernel, block, thread, warp or lane, found \"{rest}\""))?;
            let next = words.iter().filter_map(|word| {
                after.find(&format!(" {word}")).or(after.find(&format!("){word}")).map(|it| it + 1))
            });
            let (text, after) = after.split_at(next.min().unwrap_or(after.len()));
            given.extend((!text.trim().is_empty()).then_some((word, text.trim())));
            rest = after.trim_start();
        }
        let [block, thread] =
            ["block", "thread"].map(|word| given.get(word).map(|text| index_of(text)).transpose());
        let [warp, lane] =
            ["warp", "lane"].map(|word| given.get(word).map(|text| number_of(text, 0u32)).transpose());
        let (block, thread, warp, lane) = (block?, thread?, warp?, lane?);
        if let Some(launch) = given.get("kernel").or(given.get("grid")) {
            self.launch(launch)?;
            if given.len() == 1 {
                return Ok(());
            }
        }
        let (shape, mut thread) = (self.debugger.launch().block, thread.unwrap_or(self.debugger.thread()));
        if warp.is_some() || lane.is_some() {
            let own = shape.rank_of(thread);
            let (warp, lane) =
                (warp.map_or(own / WARP_SIZE, u64::from), lane.map_or(own % WARP_SIZE, u64::from));
            if lane >= WARP_SIZE || warp * WARP_SIZE + lane >= shape.volume() {
                return Err(format!("there is no lane {lane} of warp {warp}: the block is {shape}").into());
            }
            thread = shape.index_of(warp * WARP_SIZE + lane);
        }
        if self.debugger.go_to_thread(block.unwrap_or(self.debugger.capture().block), thread)? {
            self.announce_capture()?;
        }
        self.show_stop(false)
    }

    pub(super) fn info_kernels(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        let (trace, here) = (self.debugger.trace(), self.debugger.capture().launch);
        let ((from, mut labels), mut rows) =
            (Labels::near(trace, here.saturating_sub(LAUNCHES_AROUND))?, Vec::new());
        for item in trace.lean_events(from.event) {
            let (at, Event::Launch(launch)) = item? else { continue };
            let (name, nth) = labels.next(launch.kernel);
            if at.launch > here + LAUNCHES_AROUND {
                break;
            }
            if at.launch + LAUNCHES_AROUND >= here {
                let (grid, block) = (launch.grid.to_string(), launch.block.to_string());
                let (number, stream) = (at.launch.to_string(), launch.stream.0.to_string());
                rows.push((at.launch == here, [number, format!("{name}#{nth}"), grid, block, stream]));
            }
        }
        table(["Launch", "Kernel", "GridDim", "BlockDim", "Stream"], rows)
    }

    /// For each block that was still running, what it was doing.
    fn waits(&mut self) -> Outcome<Vec<(Dim3, String)>> {
        let running = self.debugger.hang().map_or(Vec::new(), |hang| hang.running.clone());
        let waits = running.iter().enumerate().map(|(index, it)| {
            let code = &self.debugger.capture().history.code;
            let seen =
                code.instructions.get(it.instruction as usize).map_or("", |instruction| &instruction.text);
            Ok((
                it.block,
                match index {
                    ..SPINS_SHOWN => self.debugger.glance_at_end(it.block, it.thread, describe_wait)?,
                    _ => format!("running, last seen at {seen}"),
                },
            ))
        });
        waits.collect()
    }

    pub(super) fn announce_hang(&mut self) -> Outcome {
        let Some(hang) = self.debugger.hang() else { return Ok(()) };
        let running = hang.running.len();
        say(format_args!(
            "The launch had not ended after {} s: {} still running, {} finished, {} not started.",
            hang.waited.as_secs_f64(),
            count(running as u64, "block"),
            hang.finished,
            hang.not_started
        ))?;
        let waits = self.waits()?;
        waits
            .iter()
            .take(SPINS_SHOWN)
            .try_for_each(|(block, wait)| say(format_args!("In block {block}, {wait}.")))
    }

    pub(super) fn info_blocks(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        let (grid, here) = (self.debugger.launch().grid, self.debugger.capture().block);
        let mut special: BTreeMap<_, _> =
            self.waits()?.into_iter().map(|(block, wait)| (grid.rank_of(block), wait)).collect();
        for it in self.debugger.fault().iter().flat_map(|fault| &fault.offenders) {
            let offence = || format!("thread {} faulted, with {}", it.thread, describe_cause(&it.cause));
            special.entry(grid.rank_of(it.block)).or_insert_with(offence);
        }
        let others = match (self.debugger.hang(), self.debugger.fault()) {
            (Some(hang), _) if hang.not_started > 0 => "finished or not started",
            (None, Some(fault)) if fault.offender_count > fault.offenders.len() as u64 => "no fault listed",
            (None, Some(_)) => "no fault",
            _ => "finished",
        };
        special
            .entry(grid.rank_of(here))
            .or_insert_with(|| format!("in focus, at {}", place(&self.debugger.selected_frame())));
        let (mut rows, mut next) = (Vec::new(), 0);
        let mut row = |first: u64, end: u64, state: &str| {
            let blocks = range_of(grid.index_of(first), grid.index_of(end.saturating_sub(1)));
            rows.extend((first < end).then(|| {
                (first == grid.rank_of(here), [blocks, (end - first).to_string(), state.to_owned()])
            }));
        };
        for (&rank, state) in &special {
            row(next, rank, others);
            row(rank, rank + 1, state);
            next = rank + 1;
        }
        row(next, grid.volume(), others);
        table(["BlockIdx", "Count", "State"], rows)
    }

    fn note_other_warps(&self) -> Outcome {
        match self.debugger.launch().block.volume() > WARP_SIZE {
            true => note(
                "other warps are placed by barriers and the clock around their accesses, so only roughly",
            ),
            false => Ok(()),
        }
    }

    pub(super) fn info_warps(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        let (threads, own) = (self.debugger.threads(), self.debugger.thread());
        let rows = threads.chunks(WARP_SIZE as usize).map(|lanes| {
            let mask = |wanted: &[State]| {
                let lanes = lanes.iter().filter(|it| wanted.contains(&it.state));
                format!("{:#010x}", lanes.fold(0u32, |mask, it| mask | 1 << it.lane))
            };
            let first = lanes.iter().min_by_key(|it| (it.index != own, it.frame.is_none()));
            let first = first.expect("a warp has lanes");
            let [state, offset, place] = cells(first);
            let place = if place.is_empty() { state } else { place };
            let active = mask(&[State::Active, State::Faulted]);
            let [divergent, waiting, exited] =
                [State::Divergent, State::AtBarrier, State::Exited].map(|state| mask(&[state]));
            let (warp, index) = (first.warp.to_string(), first.index.to_string());
            (first.index == own, [warp, active, divergent, waiting, exited, index, offset, place])
        });
        table(
            ["Warp", "Active", "Divergent", "At barrier", "Exited", "ThreadIdx", "PC", "Place"],
            rows.collect(),
        )?;
        self.note_other_warps()
    }

    pub(super) fn info_lanes(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        let own = self.debugger.thread();
        let warp = (self.debugger.launch().block.rank_of(own) / WARP_SIZE) as usize;
        let rows = self.debugger.threads().into_iter().filter(|thread| thread.warp == warp).map(|thread| {
            let [state, offset, place] = cells(&thread);
            (thread.index == own, [thread.lane.to_string(), thread.index.to_string(), state, offset, place])
        });
        table(["Lane", "ThreadIdx", "State", "PC", "Place"], rows.collect())
    }

    pub(super) fn info_threads(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        let threads: Vec<_> =
            self.debugger.threads().iter().map(|thread| (thread.index, cells(thread))).collect();
        let rows = threads.chunk_by(|one, other| one.1 == other.1).map(|run| {
            let ([state, offset, place], range) =
                (run[0].1.clone(), range_of(run[0].0, run[run.len() - 1].0));
            (
                run.iter().any(|it| it.0 == self.debugger.thread()),
                [range, run.len().to_string(), state, offset, place],
            )
        });
        table(["ThreadIdx", "Count", "State", "PC", "Place"], rows.collect())?;
        self.note_other_warps()
    }

    pub(super) fn info_barriers(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        let threads = self.debugger.threads();
        let group = |thread: &ThreadState| match (cells(thread), thread.state) {
            ([_, offset, place], State::AtBarrier) => format!("Waiting at {place} ({offset})"),
            (_, State::Exited) => "Exited".to_owned(),
            (_, State::NotInHistory) => "Not in the history".to_owned(),
            _ => "Not at a barrier".to_owned(),
        };
        if threads.iter().all(|thread| thread.state != State::AtBarrier) {
            return say("No thread waits at a barrier.");
        }
        let mut groups = BTreeMap::<_, (u64, Vec<_>)>::new();
        for run in threads.chunk_by(|one, other| group(one) == group(other)) {
            let (members, ranges) = groups.entry(group(&run[0])).or_default();
            *members += run.len() as u64;
            ranges.push(range_of(run[0].index, run[run.len() - 1].index));
        }
        for (name, (members, ranges)) in groups.iter().rev() {
            say(format_args!("{name}: {}, {}", count(*members, "thread"), ranges.join(" ")))?;
        }
        self.note_other_warps()
    }

    pub(super) fn survey(&mut self, arguments: &str, among: ThreadGroup) -> Outcome {
        self.require_device_frame()?;
        let (format, expression) = split_format(arguments)?;
        let survey = self.debugger.survey(expression, format, among)?;
        let shape = self.debugger.launch().block;
        let runs = survey
            .values
            .chunk_by(|one, next| one.1 == next.1 && shape.rank_of(one.0) + 1 == shape.rank_of(next.0));
        let rows = runs.map(|run| {
            (
                run.iter().any(|it| it.0 == self.debugger.thread()),
                [range_of(run[0].0, run[run.len() - 1].0), run[0].1.clone()],
            )
        });
        table(["ThreadIdx", expression], rows.collect())?;
        show_doubts(&survey.caveats)
    }
}
