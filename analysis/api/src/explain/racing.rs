//! The races that may explain a run which has no fault, hang or NaN that replay meets.

use rewarp_races::{Extent, Report};
use rewarp_replayer::{Session, Work};
use rewarp_trace::Ending;
use rewarp_trace::history::Fidelity;
use serde::Serialize;

use crate::Result;

const SEARCH_WORK: Work = Work::seconds(15);

#[derive(Serialize)]
pub struct Suspicion {
    /// How replay differs from the recording.
    pub divergence: Option<String>,
    pub report: Report,
}

impl Suspicion {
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
