//! Tells which copies are part of a *stream*: they go to or from the same device memory again and again, faster than
//! the disk's budget allows. Their bytes are withheld from the trace. Loading a model or fetching the final results
//! uses each address once, so it is never a stream, however large.

use rewarp_ring::Budget;
use rewarp_trace::{Data, Rect, SpanSet, page};

use super::log::tell;

/// Of the disk's rate, for each direction.
const SHARE_OF_DISK: f64 = 0.25;
/// Copies may run this many seconds ahead of their budget.
const BURST: f64 = 4.0;
/// A shorter copy costs less to log than to withhold.
const LEAST_BYTES: u64 = page::SIZE;
/// An output keeps this share of its bytes, up to this many. Replay checks them, and a NaN among them is a trigger.
const HEAD: (usize, usize) = (1024, 4096);

#[derive(Default)]
pub struct Streaming {
    pub inputs: Direction,
    pub outputs: Direction,
}

#[derive(Default)]
pub struct Direction {
    seen: SpanSet,
    /// The recording's age at which all is paid for. Withheld copies count too: inputs with gaps are of little use.
    paid: f64,
    told: Vec<String>,
}

impl Direction {
    /// Of a copy that has its end on the device at `rows`, made `now` seconds into the recording.
    pub fn is_streamed(&mut self, rows: Rect, budget: Budget, now: impl FnOnce() -> f64) -> bool {
        if rows.size() < LEAST_BYTES || budget.keeps_copies || budget.exact {
            return false;
        }
        if !self.seen.covers(rows.bounds()) {
            self.seen.insert(rows.bounds());
            return false;
        }
        let (now, cost) = (now(), rows.size() as f64 / (SHARE_OF_DISK * budget.bytes_per_second as f64));
        let debt = (self.paid - now).max(0.0);
        // The bound lets a stream that has ended be forgotten soon.
        self.paid = now + debt.min(2.0 * BURST) + cost;
        debt > BURST
    }

    /// The user hears at once what a long run will lack.
    pub fn tell_once(&mut self, message: &str) {
        if !self.told.iter().any(|it| it == message) {
            self.told.push(message.into());
            tell(message);
        }
    }
}

/// What the trace gets of a streamed output.
pub fn head_of(bytes: &[u8]) -> Data {
    let head = bytes[..(bytes.len() / HEAD.0).min(HEAD.1) & !7].to_vec();
    Data::Withheld { len: bytes.len() as u64, head }
}
