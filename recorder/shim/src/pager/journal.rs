//! What the pager has done, for the recording. What happens in a fault waits here until the recording is next locked,
//! which is before it logs anything later.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rewarp_driver::{CallError, Status};
use rewarp_trace::Span;
use rewarp_trace::api_log::{HostAccessKind, HostThread};
use rustc_hash::FxHashSet;

use super::PAGE;
use crate::mode;

/// Past this, fetched bytes are left out. Only a rerun needs them.
const MAX_BYTES: usize = 256 << 20;
const MAX_KNOWN_ACCESSES: usize = 1 << 16;

static HAS_ENTRIES: AtomicBool = AtomicBool::new(false);

/// A thread, and an address in each of its innermost frames.
pub struct Accessor {
    pub thread: HostThread,
    pub frames: Vec<u64>,
}

pub enum Entry<'a> {
    HandedOver(u64),
    Access {
        address: u64,
        kind: HostAccessKind,
        by: Arc<Accessor>,
    },
    /// `after` is the number of the work with which a rerun gets them. With no `bytes`, it cannot be given them.
    Fetched {
        span: Span,
        bytes: Option<Vec<u8>>,
        after: u64,
    },
    /// `bytes` are whole words, of which the device has got only `parts`.
    Stored {
        address: u64,
        bytes: Cow<'a, [u8]>,
        parts: Vec<Span>,
        by: Arc<Accessor>,
        is_beside_work: bool,
    },
    /// The host stored to an allocation that work in flight uses, and that work may have seen it.
    Unordered,
    Failed(CallError),
}

pub type Sink<'a> = &'a mut dyn FnMut(Entry);

#[derive(Default)]
pub struct Journal {
    entries: Vec<Entry<'static>>,
    bytes: usize,
    /// Since the latest work. A host that polls a page faults on it all the time.
    accesses: FxHashSet<(u64, HostAccessKind)>,
}

#[inline]
pub fn has_entries() -> bool {
    HAS_ENTRIES.load(Ordering::Acquire)
}

/// A context that has faulted or gone is no news: the program learns that from its own calls.
pub(super) fn report<T>(outcome: Result<T, CallError>, sink: Sink) {
    let is_gone = |status: Status| {
        status.is_fault() || [Status::DEINITIALIZED, Status::INVALID_CONTEXT].contains(&status)
    };
    outcome.err().into_iter().filter(|it| !is_gone(it.status)).for_each(|it| sink(Entry::Failed(it)));
}

impl Journal {
    pub(super) fn add(&mut self, entry: Entry) {
        let entry = match entry {
            _ if mode::is_stopped() => return,
            Entry::Access { address, kind, by } => {
                if self.accesses.len() == MAX_KNOWN_ACCESSES {
                    self.accesses.clear();
                }
                if !self.accesses.insert((address / PAGE, kind)) {
                    return;
                }
                Entry::Access { address, kind, by }
            }
            Entry::Fetched { span, bytes, after } => {
                let bytes = bytes.filter(|_| self.bytes < MAX_BYTES);
                self.bytes += bytes.as_ref().map_or(0, Vec::len);
                Entry::Fetched { span, bytes, after }
            }
            Entry::Stored { address, bytes, parts, by, is_beside_work } => {
                Entry::Stored { address, bytes: bytes.into_owned().into(), parts, by, is_beside_work }
            }
            Entry::HandedOver(number) => Entry::HandedOver(number),
            Entry::Unordered => Entry::Unordered,
            Entry::Failed(error) => Entry::Failed(error),
        };
        self.entries.push(entry);
        HAS_ENTRIES.store(true, Ordering::Release);
    }

    pub(super) fn forget_accesses(&mut self) {
        if !self.accesses.is_empty() {
            self.accesses = FxHashSet::default();
        }
    }

    pub fn take(&mut self) -> Vec<Entry<'static>> {
        HAS_ENTRIES.store(false, Ordering::Release);
        self.bytes = 0;
        std::mem::take(&mut self.entries)
    }
}
