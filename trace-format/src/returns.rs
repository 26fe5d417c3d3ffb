//! The data that came back from the device, however the program waited for it.

use std::collections::BTreeMap;

use crate::api_log::{ApiLog, Call, CallSite, CallSites, Destination, Request};
use crate::{Data, Event, Position, Rect, Span};

/// Older copies that have not been seen to arrive are forgotten.
const MAX_AWAITED: usize = 1024;

pub struct Return {
    /// Memory held the data here.
    pub at: Position,
    pub from: Rect,
    pub data: Data,
    pub call: Option<CallSite>,
    /// The program found it in pinned memory after a wait for its stream. Its copy is then given too.
    pub is_found: bool,
}

/// Follows a trace's events. The bytes of an asynchronous copy come later than its call.
#[derive(Default)]
pub struct Returns {
    calls: CallSites,
    last_copy: Option<CallSite>,
    /// By ticket.
    awaited: BTreeMap<u64, (Position, Span, Option<CallSite>)>,
}

impl Returns {
    pub fn follow(&mut self, at: Position, event: &Event) -> Option<Return> {
        let call = self.calls.follow(event);
        match event {
            Event::Read { from, data, stream } => {
                return Some(Return {
                    at,
                    from: *from,
                    data: data.clone(),
                    call,
                    is_found: stream.is_none(),
                });
            }
            Event::Copy { .. } => self.last_copy = call,
            Event::ApiLog(ApiLog::Call(Call {
                request: Request::Copy { from, size, .. },
                deliveries,
                ..
            })) => {
                if let [only] = deliveries[..]
                    && only.to == Destination::OfCopy(0)
                {
                    self.awaited.insert(only.ticket, (at, Span::new(*from, *size), self.last_copy));
                    if self.awaited.len() > MAX_AWAITED {
                        self.awaited.pop_first();
                    }
                }
            }
            Event::ApiLog(ApiLog::Arrived { ticket, data }) => {
                let (at, from, call) = self.awaited.remove(ticket).filter(|it| it.1.len == data.size())?;
                return Some(Return { at, from: from.into(), data: data.clone(), call, is_found: false });
            }
            _ => {}
        }
        None
    }
}
