//! Pinned buffers that the host changed while a copy might still read them. The recorder has seen that itself.

use std::collections::{BTreeMap, VecDeque};

use rewarp_origin::Spot;
use rewarp_replayer::Session;
use rewarp_trace::happens_before::{HappensBefore, Stamp};
use rewarp_trace::history::{AccessKind, Space};
use rewarp_trace::{Concurrency, Data, Event, Origin, Position, Rect, Span, StreamId, Trace};

use super::place_in_run;
use crate::{Between, Race, Report, Result, Side};

/// The recorder has fewer marks than this in flight.
const REMEMBERED_MARKS: usize = 1 << 16;
const REMEMBERED_WRITES: usize = 1 << 10;
const MAX_FINDINGS: usize = 16;

#[derive(Clone)]
struct Upload {
    /// Among the asynchronous copies from pinned memory.
    number: u64,
    source: Span,
    to: Rect,
    called: Data,
    stream: StreamId,
    next_launch: u64,
}

/// For all copies of one size on one stream.
struct Finding {
    /// The first that delivered other bytes, with those; or else the first.
    upload: Upload,
    delivered: Option<Data>,
    wrong: u64,
}

/// Follows the copies from pinned memory, and the marks that name them.
#[derive(Default)]
struct Uploads {
    happens_before: HappensBefore,
    /// What copies and memsets may still be writing. A source there changes with no help from the host.
    arriving: VecDeque<(Span, Stamp)>,
    next_source: Option<u64>,
    latest: Option<Upload>,
    count: u64,
    /// Latest first.
    marks: VecDeque<Option<Upload>>,
}

impl Uploads {
    fn follow(&mut self, at: Position, event: Event) {
        match (self.happens_before.follow(&event), event) {
            (Some(stamp), Event::Copy { to, .. } | Event::Fill { to, .. }) => {
                self.arriving.truncate(REMEMBERED_WRITES);
                self.arriving.push_front((to.bounds(), stamp));
            }
            (_, Event::Concurrency(Concurrency::Queued { pinned_source })) => {
                self.next_source = pinned_source
            }
            (_, Event::Write { to, data: called, origin: Origin::Copy(stream) }) => {
                self.latest = None;
                let Some(source) = self.next_source.take() else { return };
                self.arriving.retain(|(_, stamp)| stamp.step > self.happens_before.finished(stamp.lane));
                let bytes = Span::between(source, source.saturating_add(to.size()));
                if self.arriving.iter().all(|(span, _)| span.intersection(bytes).is_none()) {
                    self.latest = Some(Upload {
                        number: self.count,
                        source: bytes,
                        to,
                        called,
                        stream,
                        next_launch: at.launch,
                    });
                }
                self.count += 1;
            }
            (_, Event::Concurrency(Concurrency::Mark { stream, .. })) => {
                self.marks.truncate(REMEMBERED_MARKS);
                self.marks.push_front(self.latest.take().filter(|it| it.stream == stream));
            }
            _ => {}
        }
    }
}

fn find(trace: &Trace, only: Option<u64>) -> Result<Vec<Finding>> {
    let (mut uploads, mut findings) = (Uploads::default(), BTreeMap::<_, Finding>::new());
    for item in trace.lean_events(0) {
        let (back, delivered) = match item? {
            (_, Event::Concurrency(Concurrency::Delivered { back, data })) => (back, Some(data)),
            (_, Event::Concurrency(Concurrency::Overwritten { back })) => (back, None),
            (at, event) => {
                uploads.follow(at, event);
                continue;
            }
        };
        let Some(Some(upload)) = uploads.marks.get(back as usize) else { continue };
        let key = (upload.stream, upload.to.size());
        if only.is_none_or(|only| only == upload.next_launch)
            && (findings.len() < MAX_FINDINGS || findings.contains_key(&key))
        {
            let finding = findings.entry(key).or_insert_with(|| Finding {
                upload: upload.clone(),
                delivered: None,
                wrong: 0,
            });
            finding.wrong += u64::from(delivered.is_some());
            if finding.delivered.is_none() && delivered.is_some() {
                (finding.upload, finding.delivered) = (upload.clone(), delivered);
            }
        }
    }
    Ok(findings.into_values().collect())
}

/// The offset of the first word that differs, and its two values.
fn first_difference(trace: &Trace, called: &Data, delivered: &Data) -> Result<Option<(usize, [u32; 2])>> {
    let (called, delivered) = (trace.bytes(called)?, trace.bytes(delivered)?);
    let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
    let mut words = called.chunks(4).zip(delivered.chunks(4)).enumerate();
    Ok(words.find(|(_, (a, b))| a != b).map(|(index, (a, b))| (4 * index, [a, b].map(word))))
}

pub fn examine(session: &Session, only: Option<u64>, report: &mut Report) -> Result<()> {
    let trace = session.trace();
    for Finding { upload, delivered, wrong } in find(trace, only)? {
        let Upload { number, source, to, called, stream, next_launch: launch } = upload;
        let name = if trace.start().event == 0 {
            format!("asynchronous copy {number}")
        } else {
            "an asynchronous copy".into()
        };
        let (size, place) = (to.size(), place_in_run(session, launch)?);
        let copy = format!(
            "{name} from pinned memory, of {size} bytes to {:#x} on stream {}, {place}",
            to.start, stream.0
        );
        let store = format!("the host, after the call of {name} and before it had waited for it");
        let difference = delivered.map(|it| first_difference(trace, &called, &it)).transpose()?.flatten();
        let note = match difference {
            Some((offset, [called, delivered])) => format!(
                "At byte {offset} the source held {called:#x} at the call, and the copy delivered {delivered:#x}. \
                 Copies of this size that delivered other bytes: {wrong}."
            ),
            None => "In this run, the copy happened to come first.".into(),
        };
        let side = |kind, description| Side { kind, spot: Spot::Event { description, launch, call: None } };
        let (load, store) = (side(AccessKind::Load, copy), side(AccessKind::Store, store));
        let (first, second) = if difference.is_some() { (store, load) } else { (load, store) };
        let (between, space, span) = (Between::Host, Space::Global, source);
        report.add(Race { between, space, span, first, second, note: Some(note) });
    }
    Ok(())
}
