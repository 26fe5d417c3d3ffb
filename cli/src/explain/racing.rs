//! The races that may explain a run which has no fault, hang or NaN that replay meets.

use std::time::Duration;

use rewarp_origin::Spot;
use rewarp_races::{Between, Extent, Report};
use rewarp_replayer::Session;
use rewarp_trace::Ending;
use rewarp_trace::history::Fidelity;

use super::Page;
use crate::Result;
use crate::races::{races_json, races_lines};

const TIME: Duration = Duration::from_secs(15);

pub struct Suspicion {
    /// How replay differs from the recording.
    divergence: Option<String>,
    report: Report,
}

impl Suspicion {
    /// `None` if the program succeeded and replay agrees with it.
    pub fn of(session: &mut Session) -> Result<Option<Suspicion>> {
        let replayed = session.replay(None)?;
        let divergence = if let Fidelity::Diverged(how) = replayed.fidelity { Some(how) } else { None };
        let has_failed =
            matches!(session.trace().catalog().ending, Some(Ending::Exited(1..) | Ending::Signalled(_)));
        if divergence.is_none() && !has_failed {
            return Ok(None);
        }
        let writer = replayed.divergence.and_then(|it| it.launch);
        let report = match writer
            .map(|launch| rewarp_races::find(session, Extent::Launch(launch), TIME))
            .transpose()?
        {
            Some(report) if !report.races.is_empty() => report,
            _ => rewarp_races::find(session, Extent::Sample, TIME)?,
        };
        Ok(Some(Suspicion { divergence, report }))
    }

    pub fn has_races(&self) -> bool {
        !self.report.races.is_empty()
    }
}

impl Page<'_> {
    pub(super) fn races(&mut self, Suspicion { divergence, report }: &Suspicion) {
        self.lines.extend(divergence.iter().map(|how| format!("Replay differs from the recording: {how}.")));
        self.json["divergence"] = divergence.clone().into();
        self.json["races"] = races_json(self.trace, &report.races);
        if report.races.is_empty() {
            let hint =
                "A short search found no race; `rewarp races` looks further, and says what it leaves out.";
            let is_open = divergence.is_some() || !report.unexamined.is_empty();
            return self.lines.extend(is_open.then(|| hint.to_owned()));
        }
        self.json["failure"] = "race".into();
        self.lines.extend([
            "The run has accesses with no ordering between them, which may be the cause.".into(),
            String::new(),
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
