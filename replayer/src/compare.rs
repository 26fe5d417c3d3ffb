//! How a replay differs from the recording.

use std::fmt;

use rewarp_trace::Span;
use serde::{Deserialize, Serialize};

use crate::{Drift, describe_code};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Divergence {
    /// Of the event at which it shows.
    pub rank: u64,
    /// The launches between the last hashes that matched and that event.
    pub suspects: std::ops::Range<u64>,
    /// The last of them to change the differing bytes in replay, or the one that faulted.
    pub launch: Option<u64>,
    pub difference: Difference,
    /// Present if the emulator's arithmetic may be the cause.
    pub drift: Option<Drift>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Difference {
    /// The first aligned word that differs.
    Bytes { place: Span, recorded: Vec<u8>, replayed: Vec<u8>, allocation: Option<Span> },
    /// The first page that differs, where the trace has only its hash.
    Page { place: Span, recorded: u64, replayed: u64, allocation: Option<Span> },
    /// Rounded sums that launch `source` made, in which more words differ than their sketch can repair.
    Sketch { place: Span, source: u64, allocation: Option<Span> },
    /// One run has a fault that the other lacks. Each is a `CUresult`.
    Fault { recorded: Option<u32>, replayed: Option<u32> },
}

impl Difference {
    /// `None` if the bytes, which lie at `address`, are equal.
    pub(crate) fn of_bytes(
        address: u64,
        recorded: &[u8],
        replayed: &[u8],
        allocation_at: impl Fn(u64) -> Option<Span>,
    ) -> Option<Self> {
        if recorded == replayed {
            return None;
        }
        let first = address + recorded.iter().zip(replayed).position(|(a, b)| a != b)? as u64;
        let whole = Span::new(address, recorded.len().min(replayed.len()) as u64);
        let place = Span::new(first, 1).rounded_out(4).intersection(whole)?;
        let word = |bytes: &[u8]| bytes[(place.start - address) as usize..][..place.len as usize].to_vec();
        Some(Difference::Bytes {
            place,
            recorded: word(recorded),
            replayed: word(replayed),
            allocation: allocation_at(first),
        })
    }

    /// In hexadecimal, and as a float if it looks like one.
    pub fn word(bytes: &[u8]) -> String {
        let digits: String = bytes.iter().rev().map(|byte| format!("{byte:02x}")).collect();
        match bytes.try_into().map(f32::from_le_bytes) {
            Ok(float) if (1e-20..1e20).contains(&float.abs()) => format!("0x{digits} ({float:e} as a float)"),
            _ => format!("0x{digits}"),
        }
    }

    pub fn place(&self) -> Option<Span> {
        match self {
            Difference::Bytes { place, .. }
            | Difference::Page { place, .. }
            | Difference::Sketch { place, .. } => Some(*place),
            Difference::Fault { .. } => None,
        }
    }
}

fn position(place: Span, allocation: Option<Span>) -> String {
    match allocation.filter(|allocation| allocation.contains(place.start)) {
        Some(Span { start, len }) => {
            format!("{:#x} (byte {} of the {len} at {start:#x})", place.start, place.start - start)
        }
        None => format!("{:#x}", place.start),
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = |code: &Option<u32>| code.map_or("no fault".into(), describe_code);
        match self {
            Difference::Bytes { place, recorded, replayed, allocation } => {
                write!(
                    f,
                    "at {} the recording has {} and the replay {}",
                    position(*place, *allocation),
                    Self::word(recorded),
                    Self::word(replayed)
                )
            }
            Difference::Page { place, recorded, replayed, allocation } => write!(
                f,
                "the page at {} has hash {recorded:016x} in the recording and {replayed:016x} in the replay",
                position(*place, *allocation)
            ),
            Difference::Sketch { place, source, allocation } => write!(
                f,
                "the sums of launch {source}, as rounded into the {} bytes at {}, differ in more places than their sketch can repair",
                place.len,
                position(*place, *allocation)
            ),
            Difference::Fault { recorded, replayed } => {
                write!(f, "the recording has {} and the replay {}", outcome(recorded), outcome(replayed))
            }
        }
    }
}

impl Divergence {
    /// Its event, unless the emulator's arithmetic may explain it.
    pub(crate) fn unexplained_at(&self) -> Option<u64> {
        self.drift.is_none().then_some(self.rank)
    }
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.suspects.end.saturating_sub(self.suspects.start) {
            0 => write!(f, "before launch {}", self.suspects.end)?,
            1 => write!(f, "after launch {}", self.suspects.start)?,
            _ => write!(f, "after launches {} to {}", self.suspects.start, self.suspects.end - 1)?,
        }
        write!(f, ", {}", self.difference)?;
        self.drift.iter().try_for_each(|drift| write!(f, ". {drift}"))
    }
}
