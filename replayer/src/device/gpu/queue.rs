//! Launches that are not waited for one by one. After each, the stream stores its count in host memory, which
//! outlives a fault and so tells which of them failed.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rewarp_driver::abi::Handle;
use rewarp_driver::moves::{MOVES_PER_LAUNCH, Move};
use rewarp_driver::{HostBuffer, Status};
use rewarp_trace::KernelId;

use super::memory::{QUEUE_COUNTER, QUEUED_RESULTS};
use super::modules::recorded_module;
use super::{Gpu, start, wait};
use crate::Error;
use crate::device::{Call, Finish};

/// Well below the driver's own limit, at which a launch would wait with no timeout.
const MAX_OPERATIONS: usize = 400;
/// The queue is kept about this short, so that a caller's deadline is not missed by more.
const TARGET_WAIT: Duration = Duration::from_millis(200);
const ROOM_FOR_RESULTS: usize = 16 << 20;

#[derive(Default)]
pub struct Queue {
    /// Those that have run. A first launch loads code, and for that the driver waits for the GPU.
    pub proven: HashSet<KernelId>,
    /// Of each launch that is queued.
    timeouts: Vec<Duration>,
    /// A launch is two, and more for its constant variables and its results.
    operations: usize,
    /// How many launches may follow the first.
    depth: usize,
    counter: Option<HostBuffer>,
    /// Recorded results wait here for their launches to end. So many bytes are in use.
    results: Option<HostBuffer>,
    results_len: usize,
    /// A driver before CUDA 11.7 cannot store the count, so nothing is queued there.
    cannot_count: bool,
}

impl Gpu {
    fn can_count(&mut self) -> Result<bool, Error> {
        if self.queue.counter.is_none() {
            self.queue.counter = Some(HostBuffer::at(self.driver, QUEUE_COUNTER, 4096)?);
            match self.driver.store_in_stream(QUEUE_COUNTER, 0, Handle::NULL) {
                Err(error) if error.status == Status::NOT_SUPPORTED => self.queue.cannot_count = true,
                stored => stored?,
            }
        }
        Ok(!self.queue.cannot_count)
    }

    /// Puts results where a kernel can fetch them. `None` if there is no room.
    fn stage(&mut self, results: &[(u64, Vec<u8>)]) -> Result<Option<Vec<Move>>, Error> {
        let mut moves = Vec::with_capacity(results.len());
        for &(to, ref bytes) in results {
            let buffer = match &mut self.queue.results {
                Some(buffer) => buffer,
                none => none.insert(HostBuffer::at(self.driver, QUEUED_RESULTS, ROOM_FOR_RESULTS)?),
            };
            // Both ends of a move must be aligned alike.
            let offset = self.queue.results_len.next_multiple_of(16) + to as usize % 16;
            let Some(place) = buffer.bytes().get_mut(offset..offset + bytes.len()) else { return Ok(None) };
            place.copy_from_slice(bytes);
            self.queue.results_len = offset + bytes.len();
            moves.push(Move { from: QUEUED_RESULTS + offset as u64, to, len: bytes.len() as u64 });
        }
        Ok(Some(moves))
    }

    pub(super) fn try_queue(&mut self, call: &Call<'_>, results: &[(u64, Vec<u8>)]) -> Result<bool, Error> {
        let mover = self.pages.mover();
        if !self.queue.proven.contains(&call.launch.kernel)
            || self.minds_large_stack(call)
            || mover.is_none() && !results.is_empty()
            || *call.limits != self.limits
            || !self.can_count()?
        {
            return Ok(false);
        }
        let variables = &recorded_module(call).1.variables;
        let constants = variables.iter().filter(|variable| variable.constant).count();
        let operations = 2 + constants + results.len().div_ceil(MOVES_PER_LAUNCH);
        if self.queue.operations + operations > MAX_OPERATIONS || self.queue.timeouts.len() > self.queue.depth
        {
            return Ok(false);
        }
        let Some(moves) = self.stage(results)? else { return Ok(false) };
        self.queue.operations += operations;
        start(self.driver, self.modules.plain(call)?, call)?;
        self.queue.timeouts.push(call.timeout);
        // The launch is under way now, so a failure here must not have it made again. Waiting shows a fault.
        let _ = mover.map(|mover| mover.queue_unstamped(&moves, Handle::NULL));
        let _ = self.driver.store_in_stream(QUEUE_COUNTER, self.queue.timeouts.len() as u32, Handle::NULL);
        Ok(true)
    }

    pub(super) fn finish_queue(&mut self, progress: &mut dyn FnMut(u64)) -> Result<(u64, Finish), Error> {
        let timeouts = std::mem::take(&mut self.queue.timeouts);
        (self.queue.operations, self.queue.results_len) = (0, 0);
        let Some(counter) = self.queue.counter.as_mut().filter(|_| !timeouts.is_empty()) else {
            return Ok((0, Finish::Completed));
        };
        let mut completed =
            || u32::from_le_bytes(std::array::from_fn(|index| counter.bytes()[index])) as usize;
        let began = Instant::now();
        let finish = wait(self.driver, || {
            let running = completed().min(timeouts.len() - 1);
            progress(running as u64);
            (running, timeouts[running])
        })?;
        let running = completed().min(timeouts.len() - 1);
        counter.bytes()[..4].fill(0);
        let depth = self.queue.depth;
        self.queue.depth =
            if began.elapsed() < TARGET_WAIT { MAX_OPERATIONS.min(2 * depth + 1) } else { depth / 2 };
        Ok((running as u64, finish))
    }
}
