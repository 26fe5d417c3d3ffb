//! A program that crashed on the host, and the last data that it had from the device.

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
use rewarp_origin::{Allocation, Allocations, Chain, Tracer};
use rewarp_replayer::{Session, recorded_fault};
use rewarp_trace::host::Crash;
use rewarp_trace::{Ending, Position};
use serde::Serialize;

use super::returned::{self, Returned};
use crate::Result;

const CRASHES: [i32; 7] = [SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS];

#[derive(Serialize)]
pub struct HostCrash {
    pub signal: i32,
    /// Older traces have only the ending.
    pub crash: Option<Crash>,
    pub at: Position,
    /// Of a bad access, with the GPU's allocation that it lies in.
    pub address: Option<u64>,
    pub allocation: Option<Allocation>,
    /// Latest first.
    pub copies: Vec<TracedCopy>,
}

#[derive(Serialize)]
pub struct TracedCopy {
    pub copy: Returned,
    /// Of the value that stands out, or else the first. The rest is worth having where that cannot be replayed.
    pub origin: Result<Chain, rewarp_origin::Error>,
}

/// `None` if the program did not end in a crash, or a kernel's fault came first.
pub(super) fn find(session: &Session) -> Result<Option<HostCrash>> {
    let (trace, catalog) = (session.trace(), session.trace().catalog());
    // A handler that let it go on launching had dealt with the signal.
    let is_last = |crash: &Crash| !crash.signal.is_handled || crash.at.launch == catalog.end.launch;
    let crash = trace.host_news()?.1.filter(is_last);
    let signal = match (&crash, &catalog.ending) {
        (Some(crash), ending) if !crash.signal.is_handled || *ending != Some(Ending::Exited(0)) => {
            crash.signal.number
        }
        (None, Some(Ending::Signalled(signal))) => *signal,
        _ => return Ok(None),
    };
    if !CRASHES.contains(&signal) || recorded_fault(catalog).is_some() {
        return Ok(None);
    }
    let at = crash.as_ref().map_or(catalog.end, |crash| crash.at);
    let access =
        crash.as_ref().map(|it| it.signal).filter(|it| it.code > 0 && [SIGSEGV, SIGBUS].contains(&it.number));
    let address = access.map(|signal| signal.address);
    let allocation = address
        .and_then(|it| Allocations::before(session, session.place_of(at).ok()?).ok()?.live_at(it).cloned());
    Ok(Some(HostCrash { signal, crash, at, address, allocation, copies: Vec::new() }))
}

impl HostCrash {
    /// A program that aborts may have found fault with what the GPU computed, such as a NaN.
    pub(super) fn is_own_choice(&self) -> bool {
        self.signal == SIGABRT
    }

    pub(super) fn follow_copies(self, session: &mut Session) -> Result<HostCrash> {
        let copies =
            returned::before(session.trace(), self.at)?.into_iter().filter(|copy| !copy.values.is_empty());
        let follow = |copy: Returned| {
            let index = copy.odd.unwrap_or(0);
            let origin = session.place_of(copy.at).map_err(Into::into).and_then(|at| {
                Tracer::new(session).origin_of_memory(at, copy.address_of(index), copy.values[index])
            });
            TracedCopy { copy, origin }
        };
        Ok(HostCrash { copies: copies.map(follow).collect(), ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_serialises_with_its_copies_and_their_errors() {
        let path =
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/host_segfault_late-emulated.rwp");
        let session = Session::open(path.as_ref(), Default::default()).unwrap();
        let mut crash = find(&session).unwrap().unwrap();
        let copy = returned::before(session.trace(), crash.at).unwrap().remove(0);
        crash.copies.push(TracedCopy { copy, origin: Err(rewarp_origin::Error::NoSuchStep) });
        let json = serde_json::to_value(&crash).unwrap();
        assert_eq!((&json["signal"], &json["copies"][0]["copy"]["odd"]), (&SIGSEGV.into(), &11.into()));
        assert_eq!(json["copies"][0]["origin"]["Err"], rewarp_origin::Error::NoSuchStep.to_string());
    }
}
