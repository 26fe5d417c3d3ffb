//! Copies that are queued among a program's work, by one launch that also tells the host when it has ended.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::abi::{Handle, LaunchAttribute};
use crate::addresses::MOVE_STAMPS;
use crate::entries::PAGE_LEN;
use crate::{CallError, Driver, HostBuffer, Shape};

/// As many as `move_spans` has room for in its parameters.
pub const MOVES_PER_LAUNCH: usize = 12;
const THREADS: u32 = 256;
const MAX_EARLY_BLOCKS: u32 = 4;

/// It is fast if all three numbers are multiples of 16. If `from` is one, `to` must be.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    pub from: u64,
    pub to: u64,
    pub len: u64,
}

/// Pinned words in which batches of moves leave their numbers when they end. A fault does not lose them.
pub struct Stamps(HostBuffer);

impl Stamps {
    /// So many batches can be under way.
    pub const CAPACITY: u64 = 1 << 14;

    pub fn new(driver: &'static Driver) -> Result<Self, CallError> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let len = 4 * Self::CAPACITY;
        let address = MOVE_STAMPS + u64::from(MADE.fetch_add(1, Ordering::Relaxed)) * len;
        HostBuffer::at(driver, address, len as usize).map(Stamps)
    }

    /// `batch` counts from 1.
    pub fn has_ended(&self, batch: u64) -> bool {
        let stamp = self.0.words()[(batch % Self::CAPACITY) as usize].load(Ordering::Acquire);
        // A later batch that has the same word is queued only after this one has ended.
        stamp.wrapping_sub(batch as u32).cast_signed() >= 0
    }
}

/// It belongs to one context.
#[derive(Clone, Copy)]
pub struct Mover {
    driver: &'static Driver,
    kernel: Handle,
    /// The address of `control` in hash.ptx.
    pub(crate) control: u64,
    /// The kernel waits by itself for the one before it, which takes the stream about a microsecond less.
    starts_early: bool,
}

impl Mover {
    pub(crate) fn new(
        driver: &'static Driver,
        module: Handle,
        stream: Handle,
        starts_early: bool,
    ) -> Result<Self, CallError> {
        let (kernel, control) =
            (driver.function(module, "move_spans")?, driver.variable(module, "control")?.0);
        let mover = Mover { driver, kernel, control, starts_early };
        // A first launch may wait for the whole context, so it comes before the program has work running.
        mover.launch(&[], 0, 0, stream).map(|()| mover)
    }

    /// With no moves it only leaves the stamp.
    pub fn queue(
        &self,
        moves: &[Move],
        batch: u64,
        stamps: &Stamps,
        stream: Handle,
    ) -> Result<(), CallError> {
        let (earlier, last) = moves.split_at(moves.len().saturating_sub(MOVES_PER_LAUNCH));
        earlier.chunks(MOVES_PER_LAUNCH).try_for_each(|part| self.launch(part, batch, 0, stream))?;
        self.launch(last, batch, stamps.0.address() + 4 * (batch % Stamps::CAPACITY), stream)
    }

    /// Moves that leave no stamp and cannot be cancelled.
    pub fn queue_unstamped(&self, moves: &[Move], stream: Handle) -> Result<(), CallError> {
        moves.chunks(MOVES_PER_LAUNCH).try_for_each(|part| self.launch(part, u64::MAX, 0, stream))
    }

    /// Batches before this one that have not begun will touch nothing but their stamps.
    pub fn cancel_before(&self, batch: u64) -> Result<(), CallError> {
        self.driver.write_on_new_stream(self.control, batch.to_le_bytes())
    }

    fn launch(&self, moves: &[Move], batch: u64, stamp: u64, stream: Handle) -> Result<(), CallError> {
        let (mut words, mut blocks) = ([[0; 8]; 4 + 3 * MOVES_PER_LAUNCH], 0);
        words[..4].copy_from_slice(&[self.control, stamp, batch, moves.len() as u64].map(u64::to_le_bytes));
        for (entry, it) in words[4..].as_chunks_mut::<3>().0.iter_mut().zip(moves) {
            *entry = [it.from, it.to, it.len].map(u64::to_le_bytes);
            blocks += it.len.div_ceil(PAGE_LEN as u64) as u32;
        }
        // Many waiting blocks would take room from the program's kernel.
        let early = (self.starts_early && blocks <= MAX_EARLY_BLOCKS)
            .then(|| LaunchAttribute::new(LaunchAttribute::PROGRAMMATIC_SERIALIZATION, &[1]));
        let shape = Shape::linear(blocks.max(1), THREADS);
        self.driver.launch_with(self.kernel, shape, stream, words.as_flattened(), early)
    }
}
