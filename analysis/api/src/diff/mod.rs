//! Where two runs first part, and why.
//!
//! One pass over both traces pairs their calls and allocations, and compares the copies that they hold (`pairing`).
//! Replay then compares hashes of the paired memory at ever fewer launches, until one pair of them is left whose stores
//! differ (`search`). Its threads' histories (`reason`) and the last writers of what they load (`writers`) give the
//! answer (`parting`).

mod alignment;
mod both;
mod calls;
mod launches;
mod memory;
mod numbers;
mod pairing;
mod parameters;
mod parting;
mod reason;
mod regions;
mod search;
mod writers;

use std::time::Duration;

use rewarp_origin::{Link, Value};
use rewarp_replayer::Session;
use rewarp_trace::api_log::CallSite;
use rewarp_trace::{Dim3, Span};
use serde::Serialize;

use crate::Result;
pub use both::{Both, Run};
pub(crate) use pairing::page_of;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Floats count as equal if they differ by at most this share of their size, or of their neighbours' mean size.
    pub tolerance: Option<f64>,
    /// Measure [`Diff::growth`] even with no tolerance.
    pub growth: bool,
    /// With none, the search gets as much counted work as takes about two minutes.
    pub time: Option<Duration>,
}

#[derive(Default, Serialize)]
pub struct Diff {
    /// `None` if the runs are equal, as far as they were compared.
    pub parting: Option<Parting>,
    /// With a tolerance: the first difference, if that is within it.
    pub noise: Option<Parting>,
    /// From the first difference on.
    pub growth: Vec<Sample>,
    /// The first copies to and from the device whose recorded bytes differ. The output is beyond the tolerance.
    pub first_input: Option<Transfer>,
    pub first_output: Option<Transfer>,
    pub differing_inputs: u64,
    pub paired_launches: u64,
    /// Launches, copies and memsets that only one run has, and the first few of them.
    pub unpaired_calls: Both<u64>,
    pub unpaired: Vec<(Run, Operation)>,
    /// What was not compared, and why.
    pub gaps: Vec<String>,
}

#[derive(Serialize)]
pub struct Parting {
    /// The first launch whose results differ, with its label. Neither run has one if replay could not find it.
    pub launch: Both<Option<(u64, String)>>,
    pub reason: Reason,
    /// The first value that it leaves otherwise.
    pub result: Option<Values>,
    /// How it ends in a run where it does not complete.
    pub failure: Both<Option<String>>,
    /// The first step of a thread that differs on the way to that value.
    pub step: Both<Option<Link>>,
    /// Why all this may be of runs that are only similar to the recorded ones.
    pub caution: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum Reason {
    /// It reads a value that came otherwise from the host, a peer or a memset. Each run has its last writer.
    Input {
        value: Values,
        writers: Both<Option<Operation>>,
    },
    /// It reads memory that neither run has written.
    Unwritten {
        value: Values,
    },
    /// Work on different streams ran in another order.
    Order {
        value: Values,
        writers: Both<Option<Operation>>,
    },
    /// So many bytes into the parameter with this number.
    Parameter {
        number: usize,
        offset: usize,
        values: Both<Value>,
    },
    Shape {
        grid: Both<Dim3>,
        block: Both<Dim3>,
        shared_bytes: Both<u32>,
    },
    /// Its code differs.
    Kernel,
    /// Only this run has the launch there. It may have moved if the other has one of that kernel elsewhere.
    Unpaired {
        run: Run,
        may_have_moved: bool,
    },
    /// No input was found to differ, and its code adds floats atomically, uses an atomic's result or reads a clock; or its
    /// threads race.
    DoesNotRepeat {
        has_race: bool,
    },
    /// Its inputs differ within the tolerance, and its results beyond it.
    Growth,
    Unknown {
        cause: String,
    },
}

/// What each run has at the same place.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Values {
    pub address: Both<u64>,
    pub value: Both<Value>,
    /// Its type comes from how the bytes around it look.
    pub is_type_guessed: bool,
}

/// A launch, a copy, a memset or a store of the host's.
#[derive(Clone, Debug, Serialize)]
pub struct Operation {
    pub description: String,
    /// Its own number if `is_launch`, and else that of the next launch.
    pub launch: u64,
    pub is_launch: bool,
    pub call: Option<CallSite>,
    /// Of a copy to or from the host: how many earlier ones its line of the program made, and how many of those had its
    /// size. In a loop, that is the step.
    pub nth: Option<(u64, u64)>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Transfer {
    pub copy: Both<Operation>,
    /// The first that differs. `None` if only the sizes do.
    pub value: Option<Values>,
    /// Of that value in the copy.
    pub offset: u64,
}

/// How far the runs are apart after a launch.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Sample {
    pub launch: Both<u64>,
    /// As [`Options::tolerance`] measures it.
    pub largest: f64,
    pub values: u64,
    /// The share of the differing pages that those two are of.
    pub share_read: f64,
}

impl Values {
    fn span(&self, run: Run) -> Span {
        Span::new(self.address[run], self.value[run].size.into())
    }
}

/// Both sessions should have been opened with [`rewarp_replayer::SavedHistories::WithoutChaos`]. What cannot be replayed
/// is no error, but one of [`Diff::gaps`].
pub fn diff(a: &mut Session, b: &mut Session, options: Options) -> Result<Diff> {
    let (pairing, found) = pairing::pair(Both { a: a.trace(), b: b.trace() }, options.tolerance)?;
    search::run(Both { a, b }, &pairing, options, found)
}
