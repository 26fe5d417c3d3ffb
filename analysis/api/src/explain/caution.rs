//! Why an answer may not be the past.

use rewarp_origin::Chain;
use rewarp_replayer::{Session, Spread};
use rewarp_trace::Span;
use serde::Serialize;

use crate::Result;

#[derive(Default, Serialize)]
pub struct Caution {
    /// Why another launch may be the one that failed.
    pub uncertain_launch: Option<String>,
    pub similarity: Option<Similarity>,
}

/// The answer comes from a run that is only similar to the recorded one.
#[derive(Serialize)]
pub enum Similarity {
    Diverged {
        /// The latest launch that the answer shows in a state which differs from the recording.
        from_launch: u64,
        /// The first difference.
        how: String,
        /// Of the buffer in which most values differ, with the launch before which that was measured.
        drift: Option<(Span, u64, Spread)>,
    },
    /// This launch may not repeat, and the trace has neither its results nor anything to measure the drift by.
    Unchecked(u64),
}

impl Caution {
    pub(super) fn of(session: &mut Session, launch: u64, chain: &Chain) -> Result<Caution> {
        let uncertain_launch = session.fault_doubt(launch).map(|why| why.to_string());
        let similarity = match chain.diverged.clone() {
            Some((from_launch, how)) => {
                let buffers = session.trust_of_all(from_launch, false).unwrap_or_default().into_iter();
                let measured =
                    buffers.filter_map(|(span, trust)| trust.drift.map(|(launch, it)| (span, launch, it)));
                Some(Similarity::Diverged { from_launch, how, drift: measured.max_by_key(|it| it.2.values) })
            }
            None => session.unchecked_variation(launch)?.map(Similarity::Unchecked),
        };
        Ok(Caution { uncertain_launch, similarity })
    }
}
