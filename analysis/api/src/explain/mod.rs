//! What went wrong in a run: a kernel's fault, a hang, a crash of the host, a NaN, or else a race.

mod caution;
mod crash;
mod racing;
mod returned;

use rewarp_debugger::Debugger;
use rewarp_origin::{Explanation, Place, Tracer};
use rewarp_replayer::{LaunchSpec, Session};
use rewarp_trace::history::Fidelity;
use serde::Serialize;

use crate::{Error, Result};
pub use caution::{Caution, Similarity};
pub use crash::{HostCrash, TracedCopy};
pub use racing::Suspicion;
pub use returned::Returned;

#[derive(Serialize)]
pub struct Explained {
    /// On the device. After a crash of the host it may be a NaN with no first one, which stands for none.
    pub failure: Explanation,
    pub caution: Caution,
    /// Present if the failing launch was run on the last state.
    pub last_state: Option<Fidelity>,
    /// Of the thread that failed: each name with its value.
    pub variables: Vec<(String, String)>,
    /// Races are looked for only if nothing else explains the run.
    pub suspicion: Result<Option<Suspicion>>,
    pub host_crash: Option<HostCrash>,
}

/// It uses the session up, since the failing thread's variables are read with a debugger. The session should
/// have been opened with [`rewarp_replayer::SavedHistories::WithoutChaos`], since those runs are not the recorded one.
pub fn explain(mut session: Session) -> Result<Explained> {
    let crashed = crash::find(&session)?;
    let failure = match &crashed {
        Some(crashed) if !crashed.is_own_choice() => Explanation::Nan(Box::default()),
        _ => Tracer::new(&mut session).explain()?,
    };
    let host_crash = crashed.map(|crashed| crashed.follow_copies(&mut session)).transpose()?;
    let is_unexplained = match &failure {
        Explanation::FaultNotRepeated(_) => true,
        Explanation::Nan(finding) => finding.first.is_none(),
        _ => false,
    };
    let suspicion =
        if is_unexplained && host_crash.is_none() { Suspicion::of(&mut session) } else { Ok(None) };
    if let Explanation::FaultNotRepeated(code) = failure
        && !suspicion.iter().flatten().any(|it| !it.report.races.is_empty())
    {
        return Err(Error::FaultNotRepeated {
            code,
            asserted: session.evidence()?.asserted.first().copied(),
        });
    }
    let (caution, last_state) = match failure.launch().zip(failure.chain()) {
        Some((launch, chain)) => (Caution::of(&mut session, launch, chain)?, session.opening(launch)),
        None => Default::default(),
    };
    // A thread that spins has no last step to show.
    let place = failure.place().filter(|it| it.line.is_some() && !matches!(failure, Explanation::Hang(_)));
    let variables = place.and_then(|place| variables_at(session, place)).unwrap_or_default();
    Ok(Explained { failure, caution, last_state, variables, suspicion, host_crash })
}

/// `None` for code with no information on variables.
fn variables_at(session: Session, place: &Place) -> Option<Vec<(String, String)>> {
    let mut debugger = Debugger::open(session, Some(&LaunchSpec::Number(place.launch))).ok()?;
    debugger.go_to_step(place.launch, (place.block, place.thread), place.step).ok()?;
    let frame = debugger.selected_frame().number;
    Some([debugger.arguments(frame).ok()?.values, debugger.locals(frame).ok()?.values].concat())
}
