//! The races that may explain a run, in words and in JSON.

use rewarp_analysis::explain::Suspicion;
use rewarp_origin::Spot;
use rewarp_races::Between;

use super::Page;
use crate::output::line::Line;
use crate::output::races::{races_json, races_lines};

impl Page<'_> {
    pub(super) fn races(&mut self, Suspicion { divergence, report }: &Suspicion) {
        self.lines
            .extend(divergence.iter().map(|how| format!("Replay differs from the recording: {how}.").into()));
        self.json["divergence"] = divergence.clone().into();
        self.json["races"] = races_json(self.trace, &report.races);
        if report.races.is_empty() {
            let hint =
                "A short search found no race; `rewarp races` looks further, and says what it leaves out.";
            let is_open = divergence.is_some() || !report.unexamined.is_empty();
            return self.lines.extend(is_open.then(|| hint.into()));
        }
        self.json["failure"] = "race".into();
        self.lines.extend([
            "The run has accesses with no ordering between them, which may be the cause.".into(),
            Line::Gap,
        ]);
        self.lines.extend(races_lines(self.trace, &report.races));
        let inner = report.races.iter().find(|race| race.between < Between::Streams);
        if let Some(Spot::Thread(place)) = inner.map(|race| &race.first.spot) {
            self.say(format!(
                "`rewarp debug TRACE --launch {} --chaos` steps through a run in which it goes otherwise.",
                place.launch
            ));
        }
    }
}
