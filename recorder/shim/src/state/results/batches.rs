//! Batches of copies that the GPU has been given, and the pinned ring in which results wait for the disk.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rewarp_driver::HostBuffer;
use rewarp_driver::abi::Handle;
use rewarp_driver::addresses::RESULTS;
use rewarp_driver::moves::{Move, Mover, Stamps};
use rewarp_trace::{Data, Progress, Results, Sketch, Span, StreamId};

use crate::real::driver;
use crate::state::gpu::Context;
use crate::wait::within;

const RING_LEN: u64 = 16 << 20;
/// One note ends with the launch that takes it past this, and one launch has no more than that either.
const BYTES_PER_NOTE: u64 = 5 << 20;
pub const MAX_SENT_BYTES: u64 = 2 * BYTES_PER_NOTE + (1 << 20);
/// For copies that are queued behind the program's work. After that, the work may be waiting for the host.
const PATIENCE: Duration = Duration::from_secs(2);
/// For blocks that had begun when their batch was cancelled.
const AFTER_CANCELLING: Duration = Duration::from_millis(50);

pub struct Batch {
    stream: StreamId,
    /// The first and the last launch that it has the results of.
    launches: Option<(u64, u64)>,
    /// Each with its place in the ring, which counts on past the ring's end.
    pieces: Vec<(Span, u64)>,
    /// With the place of its sums, which come before the pieces.
    sketch: Option<(Box<Sketch>, Span)>,
    /// The program's memory that it reads. `None` stands for all.
    pub touches: Option<Vec<Span>>,
    pub is_whole: bool,
    /// The footprint that was not yet known, and may since have shown that it is whole.
    pub guessed: Option<u64>,
    pub is_void: bool,
}

impl Batch {
    pub fn new(stream: StreamId, launches: Option<(u64, u64)>) -> Self {
        Batch {
            stream,
            launches,
            pieces: Vec::new(),
            sketch: None,
            touches: None,
            is_whole: false,
            guessed: None,
            is_void: false,
        }
    }

    fn bytes(&self) -> u64 {
        self.places().map(|place| place.len).sum()
    }

    /// In the ring, in order.
    fn places(&self) -> impl Iterator<Item = Span> {
        let pieces = self.pieces.iter().map(|&(span, place)| Span::new(place, span.len));
        self.sketch.iter().map(|&(_, place)| place).chain(pieces)
    }
}

/// What any thread needs in order to wait for batches.
#[derive(Clone)]
pub struct Waiter {
    context: Handle,
    pub mover: Mover,
    pub stamps: Arc<Stamps>,
}

impl Waiter {
    /// Afterwards these batches touch no memory. False if all before `end` had to be cancelled for that.
    pub fn await_or_cancel(&self, batches: &[u64], end: u64) -> bool {
        let have_ended = within(PATIENCE, || batches.iter().all(|&batch| self.stamps.has_ended(batch)));
        if !have_ended && Context::run(self.context, || self.mover.cancel_before(end)).is_ok() {
            std::thread::sleep(AFTER_CANCELLING);
        }
        have_ended
    }
}

pub struct Batches {
    pub context: Handle,
    pub waiter: Waiter,
    /// Oldest first, from number `first` on.
    pending: VecDeque<Batch>,
    first: u64,
    latest_ended: Option<u64>,
    /// The context has faulted, so there is nothing to wait for.
    pub is_dead: bool,
    ring: HostBuffer,
    /// The part of the ring that is in use.
    used: std::ops::Range<u64>,
}

impl Batches {
    pub fn new(context: &Context) -> Option<Self> {
        let (mover, stamps) = (context.pages.as_ref()?.mover, Arc::new(Stamps::new(driver()).ok()?));
        Some(Batches {
            context: context.handle,
            waiter: Waiter { context: context.handle, mover, stamps },
            pending: VecDeque::new(),
            first: 1,
            latest_ended: None,
            is_dead: false,
            ring: HostBuffer::at(driver(), RESULTS, RING_LEN as usize).ok()?,
            used: 0..0,
        })
    }

    /// The number that the next batch gets.
    pub fn next(&self) -> u64 {
        self.first + self.pending.len() as u64
    }

    /// For a launch's results and a checkpoint.
    pub fn has_room(&self) -> bool {
        self.pending.len() as u64 + 2 < Stamps::CAPACITY
    }

    pub fn is_filling(&self) -> bool {
        self.pending.len() as u64 > Stamps::CAPACITY / 2 || self.used.end - self.used.start > RING_LEN / 2
    }

    pub fn has_ended(&self, batch: u64) -> bool {
        batch < self.first || self.waiter.stamps.has_ended(batch)
    }

    fn unended(&self) -> impl Iterator<Item = (u64, &Batch)> {
        (self.first..).zip(&self.pending).filter(|&(number, _)| !self.has_ended(number))
    }

    /// The first batch of each stream that has not ended. Those behind it have not begun.
    pub fn fronts(&self) -> Vec<u64> {
        let mut fronts: Vec<(StreamId, u64)> = Vec::new();
        for (number, batch) in self.unended() {
            if fronts.iter().all(|&(stream, _)| stream != batch.stream) {
                fronts.push((batch.stream, number));
            }
        }
        fronts.into_iter().map(|(_, number)| number).collect()
    }

    pub fn unended_numbers(&self) -> Vec<u64> {
        self.unended().map(|(number, _)| number).collect()
    }

    pub fn progress(&self) -> Progress {
        let launch_of = |batch: &Batch| batch.launches.map(|(_, last)| last);
        let ended = (self.first..).zip(&self.pending).filter(|&(number, _)| self.has_ended(number));
        Progress {
            ended: ended.filter_map(|(_, batch)| launch_of(batch)).max().or(self.latest_ended),
            unended: self.unended().find_map(|(_, batch)| launch_of(batch)),
            is_idle: false,
        }
    }

    /// Gives the address that `span` is to be copied to.
    pub fn reserve(&mut self, batch: &mut Batch, span: Span) -> Option<u64> {
        let place = self.take_room(batch, span.len)?;
        batch.pieces.push((span, place));
        Some(self.ring.address() + place % RING_LEN)
    }

    /// Gives the address for the `len` bytes of sums that `sketch` is to get.
    pub fn reserve_sums(&mut self, batch: &mut Batch, sketch: Sketch, len: u64) -> Option<u64> {
        let place = self.take_room(batch, len)?;
        batch.sketch = Some((sketch.into(), Span::new(place, len)));
        Some(self.ring.address() + place % RING_LEN)
    }

    fn take_room(&mut self, batch: &Batch, len: u64) -> Option<u64> {
        let mut place = self.used.end.next_multiple_of(16);
        if place % RING_LEN + len > RING_LEN {
            place = place.next_multiple_of(RING_LEN);
        }
        if place + len - self.used.start > RING_LEN || batch.bytes() + len > BYTES_PER_NOTE {
            return None;
        }
        self.used.end = place + len;
        Some(place)
    }

    /// It fails only after a fault, which the program's own next call reports. The batch then never ends.
    pub fn queue(&mut self, batch: Batch, moves: &[Move], stream: Handle) {
        let _ = self.waiter.mover.queue(moves, self.next(), &self.waiter.stamps, stream);
        self.pending.push_back(batch);
    }

    /// `is_within` is given a footprint, and the spans that a batch has of it.
    pub fn review_guesses(&mut self, is_within: impl Fn(u64, &[Span]) -> bool) {
        let ended = (self.first..self.next()).take_while(|&batch| self.has_ended(batch)).count();
        for batch in self.pending.iter_mut().take(ended).filter(|batch| !batch.is_whole) {
            let spans = || Vec::from_iter(batch.pieces.iter().map(|&(span, _)| span));
            batch.is_whole = batch.guessed.is_some_and(|key| is_within(key, &spans()));
        }
    }

    /// The oldest results, as far as they have all arrived.
    pub fn take_ended(&mut self) -> Option<Vec<Results>> {
        self.take(false)
    }

    /// Likewise, passing over those that have not. Afterwards no more batches may be queued.
    pub fn take_rest(&mut self) -> Option<Vec<Results>> {
        self.take(true)
    }

    fn take(&mut self, passes_over: bool) -> Option<Vec<Results>> {
        let (mut taken, mut bytes) = (Vec::new(), 0);
        while bytes < BYTES_PER_NOTE {
            let has_ended = self.has_ended(self.first);
            let Some(batch) = self.pending.pop_front_if(|_| has_ended || passes_over) else { break };
            self.first += 1;
            self.used.start = batch.places().last().map_or(self.used.start, Span::end);
            let Some((first, launch)) = batch.launches.filter(|_| has_ended) else { continue };
            self.latest_ended = Some(launch);
            if !batch.is_void && (batch.is_whole || !batch.pieces.is_empty()) {
                bytes += batch.bytes();
                let ring = self.ring.bytes();
                let read =
                    |place: u64, len: u64| ring[(place % RING_LEN) as usize..][..len as usize].to_vec();
                let pieces = batch
                    .pieces
                    .iter()
                    .map(|&(span, place)| (span.start, Data::Inline(read(place, span.len))));
                let sketch = batch
                    .sketch
                    .map(|(sketch, place)| Sketch { sums: read(place.start, place.len), ..*sketch }.into());
                taken.push(Results {
                    launch,
                    first,
                    is_whole: batch.is_whole,
                    pieces: pieces.collect(),
                    sketch,
                });
            }
        }
        (!taken.is_empty()).then_some(taken)
    }

    /// Afterwards no batch reads `span`, but for those on `ordered`. If batches had to be cancelled, it gives the first.
    pub fn await_users_of(&mut self, span: Span, ordered: Option<StreamId>) -> Option<u64> {
        let uses = |batch: &Batch| {
            let meets = |spans: &Vec<Span>| spans.iter().any(|it| it.intersection(span).is_some());
            !batch.is_void && Some(batch.stream) != ordered && batch.touches.as_ref().is_none_or(meets)
        };
        let users: Vec<_> = self.unended().filter(|(_, batch)| uses(batch)).map(|it| it.0).collect();
        if users.is_empty() || self.is_dead {
            return None;
        }
        // One that ends while it is being cancelled may lack some of its bytes.
        let first = self.unended().next()?.0;
        (!self.waiter.await_or_cancel(&users, self.next())).then(|| {
            self.void_from(first);
            first
        })
    }

    pub fn void_from(&mut self, first: u64) {
        let skipped = first.saturating_sub(self.first) as usize;
        self.pending.iter_mut().skip(skipped).for_each(|batch| batch.is_void = true);
    }
}
