//! Logs what the pager has done with managed memory: the host's stores as inputs, and what it fetched for a rerun.

use std::sync::Arc;

use rewarp_trace::api_log::{ApiLog, CallSite};
use rewarp_trace::{Event, Origin, Span, page};

use super::Inputs;
use crate::pager::journal::{Accessor, Entry};
use crate::pager::{self, journal};
use crate::state::answers::SMALL_REGION;

#[derive(Default)]
pub struct State {
    has_unordered_stores: bool,
}

impl Inputs<'_> {
    #[inline]
    pub fn log_journal(&mut self) {
        if journal::has_entries() {
            pager::with(|pager| pager.journal.take()).into_iter().for_each(|entry| self.log_paging(entry));
        }
    }

    /// The pager may be locked.
    pub fn log_paging(&mut self, entry: Entry) {
        match entry {
            Entry::HandedOver(number) => self.log.event(Event::ApiLog(ApiLog::HandedOver(number))),
            Entry::Access { address, kind, by } => {
                let call = self.call_site(&by);
                self.log.event(Event::ApiLog(ApiLog::HostAccess { address, kind, call }));
            }
            Entry::Fetched { span, bytes, after } => self.answers().log_fetched(span, bytes, after),
            // A variable whose context has gone is logged whole when the next one adopts it.
            Entry::Stored { address, .. } if !self.memory.has_blocks(Span::new(address, 1)) => {}
            Entry::Stored { address, bytes, parts, by, is_beside_work } => {
                self.note_pointers(Span::new(address, bytes.len() as u64), &bytes);
                // A rerun cannot tell when such stores are made, so it does not compare them.
                let was_catching_up = self.log.is_catching_up;
                self.log.is_catching_up |= is_beside_work;
                let call = self.call_site(&by);
                for part in parts {
                    self.before_writing(part.into());
                    let bytes = &bytes[(part.start - address) as usize..][..part.len as usize];
                    call.inspect(|&call| self.log.event(Event::ApiLog(ApiLog::CalledFrom(call))));
                    self.log.event_with(bytes, |data| Event::Write {
                        to: part.into(),
                        data,
                        origin: Origin::Host,
                    });
                }
                self.log.is_catching_up = was_catching_up;
            }
            Entry::Unordered if std::mem::replace(&mut self.state.managed.has_unordered_stores, true) => {}
            Entry::Unordered => {
                self.log.unsupported("when running work saw the host's stores to managed memory")
            }
            Entry::Failed(error) => self.log.abandon(&error.to_string()),
        }
    }

    fn call_site(&mut self, by: &Arc<Accessor>) -> Option<CallSite> {
        Some(CallSite { site: self.sites.of_frames(&by.frames, self.log)?, thread: by.thread })
    }

    /// For work of the calling thread that has a pointer into this allocation.
    pub fn reach_managed(&mut self, span: Span) {
        // A rerun gets a small allocation that threads share as whole pages, at their calls.
        let is_newly_shared =
            span.len <= SMALL_REGION && !self.answers.is_own(span) && !self.answers.is_shared(span);
        if is_newly_shared {
            pager::with(|pager| pager.note_unfetched(span));
            self.log_journal();
        }
        if self.answers.reached(span) && is_newly_shared {
            let known = Vec::from_iter(
                span.pieces(page::SIZE).map(|it| Some(page::hash(&self.memory.host_bytes(it)))),
            );
            self.answers().log_unchanged(span, &known, page::hash);
        }
    }
}
