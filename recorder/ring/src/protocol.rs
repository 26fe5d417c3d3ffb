//! What the shim and the collector tell each other, besides events.

use serde::{Deserialize, Serialize};

/// How hash points and checkpoints are spaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    /// The share of the program's time that they may take.
    pub time_share: f64,
    /// What checkpoints may save, counted before compression.
    pub bytes_per_second: u64,
    /// A checkpoint after every launch, whatever it costs.
    pub exact: bool,
    /// Every copy's bytes go to the disk, however fast they come.
    pub keeps_copies: bool,
    /// Whether the results of launches that may not repeat are kept, and whether a last state is taken.
    pub results: bool,
    pub last_state: bool,
    /// The share of the program's time that the tail may take, and its memory. With none, the shim chooses.
    pub tail_share: f64,
    pub tail_bytes: Option<u64>,
}

impl Default for Budget {
    fn default() -> Self {
        Budget {
            time_share: 0.02,
            bytes_per_second: 512 << 20,
            exact: false,
            keeps_copies: false,
            results: true,
            last_state: true,
            tail_share: 0.1,
            tail_bytes: None,
        }
    }
}

impl Budget {
    const VARIABLE: &str = "REWARP_BUDGET";

    /// The part of `time_share` that is for checkpoints of the host.
    pub fn host_time_share(self) -> f64 {
        self.time_share / 4.0
    }

    /// The name and value of the environment variable that gives it to the shim.
    pub fn variable(self) -> (&'static str, String) {
        let Budget {
            time_share, bytes_per_second, exact, keeps_copies, results, last_state, tail_share, ..
        } = self;
        let tail_bytes = self.tail_bytes.map_or("-".into(), |bytes| bytes.to_string());
        let text = format!(
            "{time_share} {bytes_per_second} {exact} {keeps_copies} {results} {last_state} {tail_share} {tail_bytes}"
        );
        (Self::VARIABLE, text)
    }

    pub fn from_environment() -> Option<Self> {
        let text = std::env::var(Self::VARIABLE).ok()?;
        let mut words = text.split(' ');
        Some(Budget {
            time_share: words.next()?.parse().ok()?,
            bytes_per_second: words.next()?.parse().ok()?,
            exact: words.next()?.parse().ok()?,
            keeps_copies: words.next()?.parse().ok()?,
            results: words.next()?.parse().ok()?,
            last_state: words.next()?.parse().ok()?,
            tail_share: words.next()?.parse().ok()?,
            tail_bytes: words.next()?.parse().ok(),
        })
    }
}

/// A message of [`crate::Kind::Event`] in the lane of hash points. One of [`crate::Kind::Chunk`] there is a page for the
/// next checkpoint: its hash, and then its bytes.
#[derive(Debug, Serialize, Deserialize)]
pub enum Note {
    /// A part of the next hash point's hashes.
    Hashes(#[serde(with = "serde_bytes")] Vec<u8>),
    HashPoint {
        /// Which `Event::Moment` it belongs to, counting from 0.
        moment: u64,
        /// The start and length of each.
        spans: Vec<(u64, u64)>,
        /// Present if it is a checkpoint: the number of requests that came before it. Each of its pages is all zeros,
        /// or has the hash and length of one that was sent for it, or of one in the checkpoint before.
        answers: Option<u64>,
    },
    /// The pages that have been sent will not make a checkpoint.
    GaveUp,
    /// The program waited this many milliseconds at its end for a checkpoint to leave the GPU.
    Waited(u64),
    /// The program has called `exit`.
    Exiting(i32),
    /// In order of launch, with their bytes inline.
    Results(Vec<rewarp_trace::Results>),
    Trigger(crate::trigger::TriggerNote),
}
