//! Hash points that are queued among the program's work, on the one stream that has any.
//!
//! No other stream is ever made to wait for one: what lies before the hash point may be waiting for that stream, or for
//! the host. Instead a hash point that has not begun is withdrawn when work goes elsewhere, or memory is freed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rewarp_driver::abi::Handle;
use rewarp_driver::staging::PageList;
use rewarp_trace::{Event, StreamId};

use crate::real::driver;
use crate::recording::Recording;
use crate::state::drain::{Job, MAX_PAGES_PER_COPY};
use crate::state::gpu::Context;
use crate::state::saving::{Layout, changed};
use crate::wait::within;

/// The host can be seconds ahead of the GPU. One more list than this is kept for a checkpoint.
const MAX_LISTS: usize = 8;
const MAX_LISTED_PAGES: usize = 1 << 20;
/// For a hash point that has begun, which takes milliseconds.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Queue {
    /// Oldest first.
    hash_points: VecDeque<Queued>,
    /// Where they all are.
    context: Handle,
    stream: Option<StreamId>,
    lists: Vec<Arc<PageList>>,
}

struct Queued {
    list: Arc<PageList>,
    layout: Arc<Layout>,
    moment: u64,
    /// Its results are then the drain's to send.
    is_checkpoint: bool,
    host_seconds: f64,
}

impl Queue {
    /// Pinning a new list holds the program about as long as a hash point does, so the two are kept apart.
    pub fn prepare_list(&mut self, context: Handle, pages: usize) {
        self.context = context;
        Context::run(context, || self.free_list(pages.max(1), true));
    }

    fn free_list(&mut self, pages: usize, is_checkpoint: bool) -> Option<Arc<PageList>> {
        // A checkpoint's pages leave the device through its list.
        let for_copies =
            if is_checkpoint { PageList::capacity_to_fetch(pages.min(MAX_PAGES_PER_COPY)) } else { 0 };
        let pages = pages.max(for_copies);
        let fitting = || self.lists.iter().filter(|list| list.capacity() >= pages);
        let is_free = |list: &&Arc<PageList>| Arc::strong_count(list) == 1 && list.has_ended() == Ok(true);
        if let Some(list) = fitting().filter(is_free).min_by_key(|list| list.capacity()) {
            return Some(list.clone());
        }
        if fitting().count() >= (MAX_LISTED_PAGES / pages).clamp(1, MAX_LISTS) + usize::from(is_checkpoint) {
            return None;
        }
        self.lists.push(Arc::new(PageList::new(driver(), pages).ok()?));
        self.lists.last().cloned()
    }
}

impl Recording {
    /// Before anything is given to a stream.
    pub fn before_work(&mut self, handle: Handle) {
        self.adopt_orphans();
        if !self.hash_points.queue.hash_points.is_empty()
            && self.gpu.known_stream(handle).map(|(stream, _)| stream) != self.hash_points.queue.stream
            && !self.gpu.is_capturing(handle)
        {
            self.withdraw_hash_points();
        }
    }

    /// Afterwards no hash point touches the program's memory.
    pub fn withdraw_hash_points(&mut self) {
        let Queue { hash_points, context, .. } = &self.hash_points.queue;
        if hash_points.is_empty() {
            return;
        }
        Context::run(*context, || {
            for hash_point in hash_points.iter().rev() {
                within(PATIENCE, || hash_point.list.withdraw() != Ok(false));
            }
        });
        self.collect_hash_points();
    }

    /// Sends the hashes of the hash points that have ended.
    pub fn collect_hash_points(&mut self) {
        while let Some(Queued { list, .. }) = self.hash_points.queue.hash_points.front() {
            let began = self.schedule.age();
            let gpu_seconds = Context::run(self.hash_points.queue.context, || match list.is_withdrawn() {
                true => Ok(Some(0.0)),
                false => list.has_ended()?.then(|| list.seconds()).transpose(),
            });
            if gpu_seconds == Ok(None) {
                break;
            }
            let Some(hash_point) = self.hash_points.queue.hash_points.pop_front() else { break };
            if gpu_seconds.is_err() || hash_point.list.is_withdrawn() {
                self.schedule.hash_point_lost(false);
            } else if !hash_point.is_checkpoint
                && let Some((hashed, lane)) = hash_point.list.results().zip(self.log.hash_point_lane())
            {
                lane.send_hash_point(hash_point.moment, &hash_point.layout.spans, &hashed.hashes, None);
                let known = self.hash_points.saved.known_of(&hash_point.layout);
                self.hash_points.changed_pages = Some(changed(&hashed.hashes, &known).count());
            }
            let seconds = hash_point.host_seconds + gpu_seconds.ok().flatten().unwrap_or(0.0);
            self.schedule.spent(seconds + self.schedule.age() - began, hash_point.is_checkpoint);
        }
    }

    /// Queues a hash point after all work so far: on the stream that has it all, or with the GPU idle on none of the
    /// program's. There is one context. For a checkpoint, the drain is ready.
    pub fn queue_hash_point(&mut self, place: Option<(Handle, StreamId)>, is_checkpoint: bool) -> Option<()> {
        let began = self.schedule.age();
        if is_checkpoint {
            self.release_retired_blocks();
        }
        let layout = self.layout();
        let saving = if is_checkpoint { Some(self.begin_saving(layout.clone())?) } else { None };
        let (Recording { hash_points, gpu, schedule, .. }, handle) = (&mut *self, place.map(|place| place.0));
        let (context, moment) =
            (gpu.contexts.all.first().filter(|_| !layout.pages.is_empty())?, hash_points.moments);
        let reader = context.pages.as_ref()?;
        let list = Context::run(context.handle, || {
            let list = hash_points.queue.free_list(layout.pages.len(), is_checkpoint)?;
            let is_queued = match saving {
                None => reader.queue(&list, &layout.pages, None, handle).is_ok(),
                Some(saving) => hash_points.drain.as_mut()?.give(|staging| {
                    reader.queue(&list, &layout.pages, Some((staging, &saving.known)), handle).ok()?;
                    Some(Job { list: list.clone(), saving, moment, began, answers: schedule.requests })
                }),
            };
            is_queued.then_some(list)
        })?;
        (hash_points.queue.context, hash_points.queue.stream) = (context.handle, place.map(|place| place.1));
        let host_seconds = schedule.age() - began;
        hash_points.queue.hash_points.push_back(Queued { list, layout, moment, is_checkpoint, host_seconds });
        self.mark_moment(is_checkpoint);
        Some(())
    }

    /// With the GPU idle but for them.
    pub fn await_hash_points(&mut self) {
        within(PATIENCE, || {
            self.collect_hash_points();
            self.hash_points.queue.hash_points.is_empty()
        });
        self.withdraw_hash_points();
    }

    pub fn mark_moment(&mut self, is_checkpoint: bool) -> u64 {
        self.log.event(Event::Moment);
        self.schedule.hash_point_begun(is_checkpoint);
        if is_checkpoint {
            self.checkpoint_taken();
        }
        self.hash_points.moments += 1;
        self.hash_points.moments - 1
    }

    /// Before a context goes. Freeing a list waits for the GPU, which destroying a context does too.
    pub fn forget_lists_of(&mut self, context: Handle) {
        if self.hash_points.queue.context == context {
            self.hash_points.queue = Queue::default();
        }
    }
}
