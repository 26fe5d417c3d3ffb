//! What the order of the calls does not tell: when work on several streams really ran, and what an asynchronous
//! copy really delivered. Both are known only later, so they refer back to *marks*.

use serde::{Deserialize, Serialize};

use crate::{Data, Error, Event, StreamId, Trace};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Concurrency {
    /// The recorder delayed streams by this seed. On the emulator, it is also the seed of every launch.
    Chaos(u64),
    /// The GPU was asked for the time at which the stream gets here: just before its next work, or else after its
    /// latest. Later events name a mark by `back`, the number of marks that have come since.
    Mark { stream: StreamId, is_start: bool },
    /// Each mark's `back`, and its nanoseconds after the one before it in this list; the first counts from a moment
    /// that is the same for the whole trace. With no time, that mark's is lost.
    Reached(Vec<(u32, Option<i64>)>),
    /// All work that the stream's next work does not wait for happened to have finished.
    Clear(StreamId),
    /// The stream waited for a value in memory, which any work so far may have stored.
    Joined(StreamId),
    /// A call that is no synchronisation by name, such as `cuMemFree`, waited for all work.
    Drained,
    /// The next [`crate::Origin::Copy`] was only queued by its call. Without this, the host waited for it.
    Queued { pinned_source: Option<u64> },
    /// The copy before that mark delivered these bytes, and not those that its source held at the call. It comes
    /// before the mark is [`Concurrency::Reached`].
    Delivered { back: u32, data: Data },
    /// The host changed the source of the copy before that mark, and had not waited for anything since the call.
    Overwritten { back: u32 },
    /// The stream's work from here on is the next node of a graph with branches. It depends on these nodes, which
    /// count from 0 in each launch of the graph.
    Node { stream: StreamId, after: Vec<u32> },
    /// That launch has no more nodes.
    GraphEnd(StreamId),
}

impl Trace {
    /// The seed of `record --chaos`. It is logged with the first context, before any memory or work.
    pub fn chaos(&self) -> Result<Option<u64>, Error> {
        let live = self.live_events(self.start())?.into_iter().map(|event| Ok((true, event)));
        for item in live.chain(self.lean_events(0).map(|item| item.map(|(_, event)| (false, event)))) {
            match item? {
                (_, Event::Concurrency(Concurrency::Chaos(seed))) => return Ok(Some(seed)),
                (false, Event::Map { .. } | Event::Launch(_)) => break,
                _ => {}
            }
        }
        Ok(None)
    }
}
