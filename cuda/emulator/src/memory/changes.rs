//! Notes the first write to each page, so that a watcher's work follows what has changed and not all of memory.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rewarp_trace::{Span, page};

const NEVER_WRITTEN: u8 = 0;
const UNCHANGED: u8 = 1;
const CHANGED: u8 = 2;

/// The part of a page that one mapping has.
pub struct Change {
    pub span: Span,
    /// What it held before. `None` for zeros, or if that was not asked for.
    pub before: Option<Vec<u8>>,
}

#[derive(Default)]
pub(super) struct Log {
    changes: Mutex<Vec<(Arc<Watch>, Change)>>,
    keeps_bytes: AtomicBool,
}

impl Log {
    pub fn take(&self, keeps_bytes: bool) -> Vec<Change> {
        self.keeps_bytes.store(keeps_bytes, Ordering::Relaxed);
        let changes = std::mem::take(&mut *self.changes.lock().unwrap_or_else(PoisonError::into_inner));
        let reset = |(watch, change): (Arc<Watch>, Change)| {
            watch.state(change.span.start).store(UNCHANGED, Ordering::Relaxed);
            change
        };
        changes.into_iter().map(reset).collect()
    }
}

/// The state of each page of a mapping.
pub(super) struct Watch {
    span: Span,
    states: Box<[AtomicU8]>,
    log: Weak<Log>,
}

impl Watch {
    pub fn new(span: Span, log: &Arc<Log>) -> Arc<Watch> {
        let states = span.pieces(page::SIZE).map(|_| NEVER_WRITTEN.into()).collect();
        Arc::new(Watch { span, states, log: Arc::downgrade(log) })
    }

    /// For what is left of the mapping. Two parts may lie in one page, so they cannot share a watch.
    pub fn part(&self, span: Span) -> Arc<Watch> {
        let is_blank = |piece: Span| self.state(piece.start).load(Ordering::Relaxed) == NEVER_WRITTEN;
        let states =
            span.pieces(page::SIZE).map(|it| if is_blank(it) { NEVER_WRITTEN } else { UNCHANGED }.into());
        Arc::new(Watch { span, states: states.collect(), log: self.log.clone() })
    }

    #[inline(always)]
    fn state(&self, address: u64) -> &AtomicU8 {
        &self.states[(address / page::SIZE - self.span.start / page::SIZE) as usize]
    }

    /// `read` gives bytes of the mapping.
    #[inline(always)]
    pub fn before_write(self: &Arc<Self>, span: Span, read: impl Fn(Span) -> Vec<u8>) {
        let is_in_one_page = span.start % page::SIZE + span.len <= page::SIZE;
        if span.len > 0 && !(is_in_one_page && self.state(span.start).load(Ordering::Acquire) == CHANGED) {
            self.note(span, &|state| state != CHANGED, &read);
        }
    }

    pub fn before_unmap(self: &Arc<Self>, span: Span, read: impl Fn(Span) -> Vec<u8>) {
        self.note(span, &|state| state == UNCHANGED, &read);
    }

    /// Another thread that writes to the same page waits here until the old bytes are safe.
    #[cold]
    fn note(self: &Arc<Self>, span: Span, is_news: &dyn Fn(u8) -> bool, read: &dyn Fn(Span) -> Vec<u8>) {
        let Some(log) = self.log.upgrade() else { return };
        let mut changes = log.changes.lock().unwrap_or_else(PoisonError::into_inner);
        let pages = span
            .intersection(self.span)
            .into_iter()
            .flat_map(|it| it.rounded_out(page::SIZE).pieces(page::SIZE));
        for span in pages.filter_map(|page| page.intersection(self.span)) {
            let state = self.state(span.start).load(Ordering::Relaxed);
            if is_news(state) {
                let before =
                    (state == UNCHANGED && log.keeps_bytes.load(Ordering::Relaxed)).then(|| read(span));
                changes.push((self.clone(), Change { span, before }));
                self.state(span.start).store(CHANGED, Ordering::Release);
            }
        }
    }
}
