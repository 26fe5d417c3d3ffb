//! The contents of buffers.

pub mod elements;
mod state;

use rewarp_origin::{Allocation, Allocations};
use rewarp_replayer::{RunPosition, Session};
use rewarp_trace::Span;
use serde::Serialize;

use crate::{Error, Result};
pub use state::State;

/// Memory is read this much at a time.
const PIECE: u64 = 16 << 20;

/// The bytes of one allocation, or of memory outside all of them, that the new code leaves otherwise.
#[derive(Serialize)]
pub struct Change {
    pub allocation: Option<Allocation>,
    pub bytes: u64,
    /// The first word.
    pub place: Span,
    pub recorded: Vec<u8>,
    pub tried: Vec<u8>,
}

/// Between the source's memory at one place and the trial's at another.
pub fn changes(
    source: (&mut Session, RunPosition),
    trial: (&mut Session, RunPosition),
) -> Result<Vec<Change>> {
    let (allocations, mut changes) = (Allocations::before(source.0, source.1)?, Vec::<Change>::new());
    let (last, _) = trial.0.trace().launch(trial.1.launch - 1)?.ok_or(Error::TrialReplaced)?;
    let mapped = trial.0.trace().address_space(last)?.mapped;
    for piece in mapped.iter().flat_map(|span| span.pieces(PIECE)) {
        let (old, new) = (source.0.read_at(source.1, piece)?, trial.0.read_at(trial.1, piece)?);
        if old == new {
            continue;
        }
        let words = (piece.start..).step_by(4).zip(old.chunks(4).zip(new.chunks(4)));
        for (address, (old, new)) in words.filter(|(_, (old, new))| old != new) {
            let (allocation, bytes) =
                (allocations.live_at(address), old.iter().zip(new).filter(|(a, b)| a != b).count() as u64);
            match changes.last_mut().filter(|last| last.allocation.as_ref() == allocation) {
                Some(last) => last.bytes += bytes,
                None => changes.push(Change {
                    allocation: allocation.cloned(),
                    bytes,
                    place: Span::new(address, old.len() as u64),
                    recorded: old.to_vec(),
                    tried: new.to_vec(),
                }),
            }
        }
    }
    Ok(changes)
}
