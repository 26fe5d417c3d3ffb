//! Which of the exceptions of `rewarp.errors` each failure raises.

use pyo3::{PyErr, import_exception};
use rewarp::views::plain;
use rewarp_analysis::Error as Analysis;
use rewarp_debugger::Error as Debugging;
use rewarp_replayer::Error as Replay;

import_exception!(rewarp.errors, Error);
import_exception!(rewarp.errors, AddressError);
import_exception!(rewarp.errors, DebuggerError);
import_exception!(rewarp.errors, LaunchError);
import_exception!(rewarp.errors, ReplayError);
import_exception!(rewarp.errors, TraceError);

/// It can be made on a thread that has no interpreter, and `?` makes it from any of rewarp's errors.
pub struct Failure(pub PyErr);

pub type Result<T> = std::result::Result<T, Failure>;

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> PyErr {
        failure.0
    }
}

impl From<rewarp_trace::Error> for Failure {
    fn from(error: rewarp_trace::Error) -> Self {
        Failure(TraceError::new_err(plain(&error.to_string())))
    }
}

impl From<Replay> for Failure {
    fn from(error: Replay) -> Self {
        let message = plain(&error.to_string());
        Failure(match error {
            Replay::Trace(_) | Replay::Inconsistent { .. } => TraceError::new_err(message),
            Replay::NoSuchLaunch(_) => LaunchError::new_err(message),
            Replay::Unmapped(_) | Replay::LeftOut(_) => AddressError::new_err(message),
            Replay::NoSuchBlock { .. } => DebuggerError::new_err(message),
            _ => ReplayError::new_err(message),
        })
    }
}

impl From<Analysis> for Failure {
    fn from(error: Analysis) -> Self {
        let message = plain(&error.to_string());
        match error {
            Analysis::Trace(error) | Analysis::Origin(rewarp_origin::Error::Trace(error)) => error.into(),
            Analysis::Replay(error) | Analysis::Origin(rewarp_origin::Error::Replay(error)) => error.into(),
            Analysis::NotAllocated { .. } | Analysis::PastAllocation { .. } => {
                Failure(AddressError::new_err(message))
            }
            Analysis::FaultNotRepeated { .. } => Failure(ReplayError::new_err(message)),
            _ => Failure(Error::new_err(message)),
        }
    }
}

impl From<Debugging> for Failure {
    fn from(error: Debugging) -> Self {
        match error {
            Debugging::Replay(error) => error.into(),
            Debugging::Trace(error) => error.into(),
            Debugging::NoLaunches => Failure(LaunchError::new_err(error.to_string())),
            _ => Failure(DebuggerError::new_err(plain(&error.to_string()))),
        }
    }
}

/// Of the views.
impl From<Box<dyn std::error::Error>> for Failure {
    fn from(error: Box<dyn std::error::Error>) -> Self {
        Failure(Error::new_err(plain(&error.to_string())))
    }
}
