//! How far two runs are apart, launch by launch.

use rewarp_analysis::diff::{Diff, Sample};

use super::lanes::Axis;
use super::markup::{Markup, markup};

const WIDTH: f64 = 1080.0;
const LEFT: f64 = 84.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = 190.0;
const MAX_RULES: i32 = 6;

/// The scale is logarithmic, and a difference of 0 lies on its floor.
pub fn draw(found: &Diff, tolerance: Option<f64>) -> Markup {
    let Some((first, last)) = found.growth.first().zip(found.growth.last()) else { return Markup::default() };
    let sizes =
        found.growth.iter().map(|it| it.largest).chain(tolerance).filter(|&it| it > 0.0).map(f64::log10);
    let (low, high) =
        sizes.map(|it| (it, it)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
    let (low, high) = (low.floor() as i32 - 1, high.ceil() as i32);
    let height =
        |power: f64| BOTTOM - (power - f64::from(low)).max(0.0) / f64::from(high - low) * (BOTTOM - TOP);
    let axis = Axis { launches: first.launch.a..last.launch.a, across: LEFT..WIDTH - 20.0 };
    let rule = |power: i32| {
        let y = height(power.into());
        let label = if power == low { "0".into() } else { format!("1e{power}") };
        markup!(
            "<path class=rule d=\"M{} {}H{}\"/><text class=end x={} y={}>{}</text>",
            LEFT,
            y,
            axis.across.end,
            LEFT - 8.0,
            y + 4.0,
            label
        )
    };
    let rules: Markup = (low..=high).step_by(((high - low) / MAX_RULES + 1) as usize).map(rule).collect();
    let limit = tolerance.filter(|&it| it > 0.0).map(|it| {
        let y = height(it.log10());
        markup!(
            "<g class=reported><path d=\"M{} {}H{}\"/></g><text x={} y={}>tolerance</text>",
            LEFT,
            y,
            axis.across.end,
            LEFT + 4.0,
            y - 4.0
        )
    });
    let parting = found.parting.as_ref().and_then(|it| it.launch.a.as_ref());
    let parting =
        parting.map(|it| markup!("<g class=failure><path d=\"M{} 0V{}\"/></g>", axis.x(it.0), BOTTOM));
    let place = |it: &Sample| (axis.x(it.launch.a), height(it.largest.log10()));
    let line: Markup = found.growth.iter().map(place).map(|(x, y)| markup!("{},{} ", x, y)).collect();
    let dot = |it: &Sample| {
        let (title, (x, y)) = (format!("after launch {}: {:.1e}", it.launch.a, it.largest), place(it));
        markup!("<circle class=stored cx={} cy={} r=2.6><title>{}</title></circle>", x, y, title)
    };
    let title = "The largest relative difference between the runs' floats, by A's launches";
    markup!(
        "<div class=\"plots wide\"><figure><figcaption>{}</figcaption><svg role=img aria-label=\"{}\" viewBox=\"0 0 {} {}\">{}{}{}{}\
         <g class=range><polyline points=\"{}\"/>{}</g></svg></figure></div>",
        title,
        title,
        WIDTH,
        BOTTOM + 22.0,
        rules,
        axis.ticks(10, BOTTOM),
        limit.unwrap_or_default(),
        parting.unwrap_or_default(),
        line,
        found.growth.iter().map(dot).collect::<Markup>()
    )
}
