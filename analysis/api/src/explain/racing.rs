//! The races that may explain a run which has no fault, hang or NaN that replay meets.

use rewarp_origin::{Chain, Spot};
use rewarp_races::{Extent, Report};
use rewarp_replayer::{Session, Work};
use rewarp_trace::history::Fidelity;
use rewarp_trace::{Ending, Span};
use serde::Serialize;

use crate::Result;

const SEARCH_WORK: Work = Work::seconds(15);
const LAUNCHES_ALONG: usize = 8;

#[derive(Serialize)]
pub struct Suspicion {
    /// How replay differs from the recording.
    pub divergence: Option<String>,
    pub report: Report,
}

impl Suspicion {
    /// Only those of the launches that a value came through, and of the place that it came back `from`.
    pub(super) fn along(session: &mut Session, chain: &Chain, from: Span) -> Result<Option<Suspicion>> {
        // The value may be an old one, which the host found there because it did not wait for the next.
        let mut report = Report::default();
        rewarp_races::unawaited_results(session, None, &mut report)?;
        report.races.retain(|race| race.span.intersection(from).is_some());
        if !report.races.is_empty() {
            return Ok(Some(Suspicion { divergence: None, report }));
        }
        let mut launches = Vec::from_iter(chain.links.iter().map(|link| match &link.spot {
            Spot::Thread(place) => place.launch,
            Spot::Event { launch, .. } => *launch,
        }));
        launches.dedup();
        launches.retain(|&launch| launch < session.trace().catalog().end.launch);
        let budget = session.budget(SEARCH_WORK);
        for launch in launches.into_iter().take(LAUNCHES_ALONG) {
            match rewarp_races::find(session, Extent::Launch(launch), budget)? {
                report if !report.races.is_empty() => {
                    return Ok(Some(Suspicion { divergence: None, report }));
                }
                _ if session.has_used_up(&budget) => break,
                _ => {}
            }
        }
        Ok(None)
    }

    /// `None` if the program succeeded and replay agrees with it.
    pub(super) fn of(session: &mut Session) -> Result<Option<Suspicion>> {
        let replayed = session.replay(None)?;
        let divergence = if let Fidelity::Diverged(how) = replayed.fidelity { Some(how) } else { None };
        let has_failed =
            matches!(session.trace().catalog().ending, Some(Ending::Exited(1..) | Ending::Signalled(_)));
        if divergence.is_none() && !has_failed {
            return Ok(None);
        }
        let writer = replayed.divergence.and_then(|it| it.launch);
        let mut find = |extent| rewarp_races::find(session, extent, session.budget(SEARCH_WORK));
        let report = match writer.map(|launch| find(Extent::Launch(launch))).transpose()? {
            Some(report) if !report.races.is_empty() => report,
            _ => find(Extent::Sample)?,
        };
        Ok(Some(Suspicion { divergence, report }))
    }
}
