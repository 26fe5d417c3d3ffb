//! The input at which a chain ends.

use rewarp_origin::{Action, Chain, Float, Link, Spot, Type, Value};
use rewarp_trace::{Event, Launch, Origin, Position, Trace, page};

use crate::Result;
use crate::diff::page_of;

/// A link names the launch that ran next, and work on other streams may have overtaken its event by so many.
const NEAR_LAUNCHES: u64 = 256;

pub struct Arrival {
    pub at: Position,
    pub origin: Origin,
    pub address: u64,
    pub value: Value,
    /// The page of the input that has the value, and where.
    pub bytes: Vec<u8>,
    pub offset: usize,
    /// The latest launches before it that may wait for a peer, with nothing but such launches between them.
    pub exchanges: Vec<(u64, Launch)>,
}

pub fn bytes_of(value: Value) -> Vec<u8> {
    value.bits.to_le_bytes()[..value.size.into()].to_vec()
}

impl Arrival {
    pub fn at_end_of(trace: &Trace, chain: &Chain) -> Result<Option<Arrival>> {
        let Some(&Link {
            spot: Spot::Event { launch, .. },
            action: Action::Stores(_, span),
            value: Some(mut value),
            ..
        }) = chain.links.last()
        else {
            return Ok(None);
        };
        // Nothing tells the type of a value that was only copied.
        let as_float =
            Value { ty: Type::Float(if value.size == 8 { Float::Double } else { Float::Single }), ..value };
        if value.ty == Type::Untyped && super::is_special(as_float) && value.signed() > 0 {
            value = as_float;
        }
        let first = trace.launch(launch.saturating_sub(NEAR_LAUNCHES))?.filter(|_| launch > NEAR_LAUNCHES);
        let (mut found, mut exchanges, mut is_exchange, mut has_ended) = (None, Vec::new(), false, false);
        for item in trace.lean_events(first.map_or(trace.start(), |it| it.0).event) {
            match item? {
                (at, _) if at.launch > launch => break,
                (_, Event::Exchange) => is_exchange = true,
                (at, Event::Launch(it)) if std::mem::take(&mut is_exchange) => {
                    exchanges.retain(|_| !has_ended);
                    exchanges.push((at.launch, it));
                    has_ended = false;
                }
                (at, Event::Write { to, data, origin }) => {
                    has_ended |= origin == Origin::Result;
                    let Some(offset) = to.offset_of(span.start) else { continue };
                    let (bytes, offset) =
                        (page_of(trace, &data, offset / page::SIZE)?, (offset % page::SIZE) as usize);
                    if !matches!(origin, Origin::Leftover | Origin::Initializer)
                        && bytes.get(offset..).is_some_and(|it| it.starts_with(&bytes_of(value)))
                    {
                        found = Some(Arrival {
                            at,
                            origin,
                            address: span.start,
                            value,
                            bytes,
                            offset,
                            exchanges: exchanges.clone(),
                        });
                    }
                }
                _ => {}
            }
        }
        Ok(found)
    }
}
