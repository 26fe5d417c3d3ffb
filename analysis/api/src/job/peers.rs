//! Values that went from GPU to GPU: through memory that ranks share, or through a collective.

use rewarp_image::is_collective;
use rewarp_origin::{Tracer, Value, Wanted};
use rewarp_replayer::{Error as ReplayError, LaunchSpec, RunPosition, Session, Watched, label};
use rewarp_trace::{Event, Launch, Origin, Position, Span, Trace};

use super::arrival::{Arrival, bytes_of};
use super::{Follower, Source, Way, is_special};
use crate::Result;

/// So many ranks are replayed in search of the one that wrote to shared memory, each up to so many of its writes there.
const MAX_SHARERS: usize = 8;
const MAX_WRITES: usize = 1 << 12;
/// So many bytes around the value tell one shared buffer from another.
const CONTEXT: u64 = 64;

fn shared_spans(trace: &Trace, at: Position) -> Result<Vec<Span>> {
    let spans = trace.live_events(at)?.into_iter();
    Ok(spans.filter_map(|it| if let Event::Share { span } = it { Some(span) } else { None }).collect())
}

/// The place after the rank's first own write that leaves `wanted` in `span`.
fn first_leaving(session: &mut Session, span: Span, wanted: &[u8]) -> Result<Option<RunPosition>> {
    let mut events = session.whole_run();
    for _ in 0..MAX_WRITES {
        let touches = session.touches(events, &[Watched { span, reads: false, writes: true }], false)?;
        for touch in &touches.found {
            let is_own = !matches!(
                touch.event,
                Event::Write { origin: Origin::Shared | Origin::Leftover, .. }
                    | Event::Map { .. }
                    | Event::Allocate { .. }
            );
            if is_own && touch.after[0].as_deref() == Some(wanted) {
                let mut after = touch.at;
                after.pass(&touch.event);
                return Ok(Some(after));
            }
        }
        events = touches.rest;
        if events.is_empty() {
            break;
        }
    }
    Ok(None)
}

/// Which word of its parameters is the nearest pointer below an address, and how far below.
fn nearest_pointer(trace: &Trace, launch: &Launch, address: u64) -> Option<(u64, usize)> {
    let leads_there =
        |word: u64| word <= address && trace.catalog().addresses.covers(Span::between(word, address + 1));
    launch
        .words()
        .enumerate()
        .filter(|it| leads_there(it.1))
        .map(|(index, word)| (address - word, index))
        .min()
}

impl Follower<'_> {
    pub(super) fn sharer(&mut self, reader: usize, own: &Trace, arrival: &Arrival) -> Result<Option<Source>> {
        let Some(buffer) = shared_spans(own, arrival.at)?.into_iter().find(|it| it.contains(arrival.address))
        else {
            return Ok(None);
        };
        let (offset, size, mut tried) = (arrival.address - buffer.start, u64::from(arrival.value.size), 0);
        let received = Span::new(arrival.address - arrival.offset as u64, arrival.bytes.len() as u64);
        let context = Span::new(arrival.address, size)
            .rounded_out(CONTEXT)
            .intersection(received)
            .and_then(|it| it.intersection(buffer));
        let context = context.unwrap_or(Span::new(arrival.address, size));
        let around = &arrival.bytes[(context.start - received.start) as usize..][..context.len as usize];
        let mut weak = None;
        for rank in self.neighbours(reader) {
            let Some(trace) = self.trace(rank) else { continue };
            let Some((last, _)) = trace.launch(trace.catalog().end.launch.saturating_sub(1))? else {
                continue;
            };
            let mut buffers = shared_spans(&trace, last)?;
            buffers.retain(|it| it.len >= context.end() - buffer.start);
            // The importer may have been given more than the owner allocated.
            buffers.sort_by_key(|it| it.len != buffer.len);
            if buffers.is_empty() {
                continue;
            }
            let mut session = self.session(rank)?;
            for theirs in buffers {
                let address = theirs.start + offset;
                let Some(after) =
                    first_leaving(&mut session, Span::new(address, size), &bytes_of(arrival.value))?
                else {
                    continue;
                };
                let place = Some((after, address, arrival.value));
                if session
                    .read_at(after, Span::new(address - (arrival.address - context.start), context.len))?
                    == around
                {
                    return Ok(Some(Source { session, rank, way: Way::Shared { address }, place }));
                }
                weak = weak.or(Some((rank, address, place)).filter(|_| is_special(arrival.value)));
            }
            tried += 1;
            if tried == MAX_SHARERS {
                self.found
                    .notes
                    .push(format!("only the {MAX_SHARERS} nearest ranks that share memory were replayed"));
                break;
            }
        }
        let Some((rank, address, place)) = weak else { return Ok(None) };
        Ok(Some(Source { session: self.session(rank)?, rank, way: Way::Shared { address }, place }))
    }

    /// Ranks launch a collective's kernel equally often, and with their buffers in the same parameters. The first that gave it
    /// the value is taken, or any NaN or infinity for one.
    pub(super) fn contributor(
        &mut self,
        receiver: usize,
        own: &Trace,
        arrival: &Arrival,
    ) -> Result<Option<Source>> {
        let is_named = |launch: &Launch| is_collective(&own.catalog().kernel(launch.kernel).name);
        let has_named = arrival.exchanges.iter().any(|it| is_named(&it.1));
        let exchanges = arrival.exchanges.iter().rev().filter(|it| is_named(&it.1) || !has_named);
        let pointed =
            exchanges.map(|(number, launch)| (*number, nearest_pointer(own, launch, arrival.address)));
        let Some((number, pointer)) = pointed.min_by_key(|it| it.1.map_or(u64::MAX, |it| it.0)) else {
            return Ok(None);
        };
        let label = label(own, number)?;
        let ranks = Vec::from_iter(self.neighbours(receiver).chain([receiver]));
        let gives = |it: Value| {
            if is_special(arrival.value) {
                is_special(it)
            } else {
                it.bits == arrival.value.bits && it.bits != 0
            }
        };
        for by_pointer in [true, false]
            .into_iter()
            .filter(|&it| if it { pointer.is_some() } else { is_special(arrival.value) })
        {
            for &rank in &ranks {
                let mut session = self.session(rank)?;
                let Ok(launch) = session.resolve(&label.parse::<LaunchSpec>()?) else { continue };
                let way = |address| Way::Collective { label: label.clone(), address };
                let Some((offset, index)) = pointer.filter(|_| by_pointer) else {
                    let first = Tracer::new(&mut session).find(Wanted::Nan)?.first.filter(|it| it.is_made);
                    if first.is_some_and(|it| {
                        it.chain.links.first().and_then(|it| it.place()).is_some_and(|it| it.launch < launch)
                    }) {
                        return Ok(Some(Source { session, rank, way: way(None), place: None }));
                    }
                    continue;
                };
                let (before, words) =
                    (session.position(launch, false)?, Vec::from_iter(session.launch(launch)?.words()));
                // The buffer that is sent is named next to the one that receives.
                for word in
                    [index + 1, index.wrapping_sub(1), index].into_iter().filter_map(|it| words.get(it))
                {
                    let span = Span::new(word.saturating_add(offset), arrival.value.size.into());
                    let value = match session.read_at(before, span) {
                        Err(ReplayError::Unmapped(_)) => continue,
                        bytes => Value::of_bytes(&bytes?, arrival.value.ty),
                    };
                    if gives(value) {
                        return Ok(Some(Source {
                            session,
                            rank,
                            way: way(Some(span.start)),
                            place: Some((before, span.start, value)),
                        }));
                    }
                }
            }
        }
        Ok(None)
    }
}
