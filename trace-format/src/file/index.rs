//! Where a trace's frames are. Finding that out passes over the chunks that a directory lists, and decodes only
//! the events after the last summary.

use std::collections::{BTreeMap, HashMap};

use super::frame::{self, FILE_HEADER_LEN, Frame, HEADER_LEN, Key, Kind, damaged};
use super::source::Source;
use super::stretches::{Hole, hole_at, tidied};
use super::summary::Front;
use super::withheld::WithheldInputs;
use crate::{Catalog, ChunkId, Error, HashPointInfo, Position, ResultsBatch, codec};

const DIRECTORY_ENTRY_LEN: usize = 20;
/// Opening decodes at most this many events, and this many more for each byte of the file. A writer puts a summary
/// after far fewer, and the runs of format 1, which had no summaries, stay under the ratio.
const UNSUMMARISED_EVENTS: (u64, u64) = (4 << 20, 256);

/// Numbers of type `usize` are offsets of frames.
#[derive(Default)]
pub struct Index {
    pub catalog: Catalog,
    pub start: Position,
    pub events: Vec<(Position, usize)>,
    pub summaries: Vec<(Position, usize)>,
    /// By the number of their event.
    pub hash_points: BTreeMap<u64, (HashPointInfo, usize)>,
    pub captures: HashMap<Key, usize>,
    pub fault: Option<usize>,
    pub invocation: Option<usize>,
    pub hosts: Vec<(Position, usize)>,
    pub results: Vec<ResultsBatch>,
    pub triggers: Vec<usize>,
    pub holes: Vec<Hole>,
    /// All but one at the end that a tail may yet fill.
    pub lasting_holes: Vec<Hole>,
    pub withheld: WithheldInputs,
    pub intact_len: usize,
    /// Directories, and chunks that are in none.
    holders: Vec<usize>,
}

/// The offset and length of each chunk's frame.
pub type Chunks = HashMap<ChunkId, (usize, usize)>;

impl Index {
    /// Also gives why the rest of the file is left out, if any is.
    pub fn of(file: &Source) -> (Self, Option<Error>) {
        let mut index = Index { intact_len: FILE_HEADER_LEN, ..Index::default() };
        let mut damage = index.walk(file, file.len).err();
        if let Err((offset, error)) = index.make_catalog(file) {
            let catalog = std::mem::take(&mut index.catalog);
            let last_events = index.events.iter().find(|(_, at)| *at == offset).copied();
            index = Index { intact_len: FILE_HEADER_LEN, ..Index::default() };
            let _ = index.walk(file, offset);
            // The events before the bad one count.
            index.events.extend(last_events);
            if last_events.is_some() {
                index.catalog = catalog;
            } else if index.make_catalog(file).is_err() {
                index = Index { intact_len: FILE_HEADER_LEN, ..Index::default() };
            }
            damage = Some(error);
        }
        index.results.sort_by_key(|batch| (batch.is_tail, batch.first_launch));
        index.find_holes();
        let Index { catalog, hash_points, start, holes, .. } = &mut index;
        let mut last = *start;
        hash_points.retain(|_, (HashPointInfo { at, .. }, _)| {
            let is_in_order = (last.event..catalog.end.event).contains(&at.event)
                && (last.launch..=catalog.end.launch).contains(&at.launch)
                && hole_at(holes, at.event).is_none();
            last = if is_in_order { *at } else { last };
            is_in_order
        });
        catalog.hash_points.extend(hash_points.values().map(|(hash_point, _)| hash_point));
        catalog.hash_points.sort_by_key(|hash_point| hash_point.at);
        (index, damage)
    }

    /// Adds those that withheld inputs leave to those that frames name.
    fn find_holes(&mut self) {
        let (all, mut open) = (self.start..self.catalog.end, None);
        let checkpoints = self.hash_points.values().map(|it| it.0).filter(|it| it.checkpoint);
        let mut checkpoints = checkpoints.map(|it| it.at).filter(|&at| at < all.end).peekable();
        for missing in self.withheld.missing() {
            while checkpoints.next_if(|&at| at < missing.end).is_some() {}
            match checkpoints.peek() {
                Some(&end) => self.holes.push(missing.start..end),
                None => open = open.or(Some(missing.start..all.end)),
            }
        }
        self.lasting_holes = tidied(std::mem::take(&mut self.holes), all.clone());
        self.holes = tidied(self.lasting_holes.iter().cloned().chain(open).collect(), all);
    }

    fn walk(&mut self, file: &Source, len: usize) -> Result<(), Error> {
        while self.intact_len < len {
            let offset = self.intact_len;
            let frame = Frame::whole_at(file, offset)?;
            let (at, mut end) = (frame.position(), frame.end());
            match frame.kind {
                Kind::EVENTS | Kind::SUMMARY => self.add_place(&frame, offset)?,
                Kind::CHUNK => self.holders.push(offset),
                // If the file ends among its chunks, they are found one by one.
                Kind::DIRECTORY if frame::halves(frame.key).0 <= len.saturating_sub(end) as u64 => {
                    end += frame::halves(frame.key).0 as usize;
                    self.holders.push(offset);
                }
                Kind::HASH_POINT | Kind::CHECKPOINT => {
                    let checkpoint = frame.kind == Kind::CHECKPOINT;
                    self.hash_points.insert(at.event, (HashPointInfo { at, checkpoint }, offset));
                }
                Kind::CAPTURE => drop(self.captures.insert(frame.key, offset)),
                Kind::FAULT => self.fault = Some(offset),
                Kind::INVOCATION => self.invocation = Some(offset),
                Kind::RESULTS | Kind::TAIL_RESULTS => self.results.push(ResultsBatch::at(&frame, offset)),
                Kind::TRIGGER => self.triggers.push(offset),
                Kind::HOLE => self.holes.push(frame.value()?..at),
                Kind::WITHHELD => self.withheld.runs.push(frame.value()?..at),
                Kind::INPUT => drop(self.withheld.supplied.insert(at.event, (frame.value()?, offset))),
                Kind::HOST => self.hosts.push((at, offset)),
                _ => {}
            }
            self.intact_len = end;
        }
        Ok(())
    }

    fn add_place(&mut self, frame: &Frame<'_>, offset: usize) -> Result<(), Error> {
        frame.stored()?;
        let at = frame.position();
        let latest = [self.events.last(), self.summaries.last()].into_iter().flatten().map(|it| it.0).max();
        match latest {
            None if frame.kind == Kind::SUMMARY => self.start = at,
            None if at == self.start => {}
            Some(latest) if latest.event <= at.event && latest.launch <= at.launch => {}
            _ => return Err(damaged(offset, "events are missing before this frame")),
        }
        if frame.kind == Kind::SUMMARY { &mut self.summaries } else { &mut self.events }.push((at, offset));
        Ok(())
    }

    fn make_catalog(&mut self, file: &Source) -> Result<(), (usize, Error)> {
        let summarised = self.summaries.last().map_or(0, |&(_, offset)| offset);
        if summarised > 0 {
            self.catalog = read_summary(file, summarised).map_err(|error| (summarised, error))?.1;
        }
        let (least, ratio) = UNSUMMARISED_EVENTS;
        let last = self.catalog.end.event + least + ratio * file.len as u64;
        for &(start, offset) in &self.events[self.events.partition_point(|(_, at)| *at < summarised)..] {
            note_events(&mut self.catalog, start, last, file, offset).map_err(|error| (offset, error))?;
        }
        Ok(())
    }

    pub fn chunks(&self, file: &Source) -> Result<Chunks, Error> {
        let mut chunks = Chunks::new();
        for &offset in &self.holders {
            let frame = Frame::whole_at(file, offset)?;
            if frame.kind == Kind::CHUNK {
                chunks.insert(ChunkId(frame.key), (offset, frame.end() - offset));
                continue;
            }
            let mut next = frame.end();
            for &[id @ .., a, b, c, d] in frame.payload()?.as_chunks::<DIRECTORY_ENTRY_LEN>().0 {
                let len = (u32::from_le_bytes([a, b, c, d]) as usize).max(HEADER_LEN);
                if next + len > self.intact_len {
                    return Err(damaged(offset, "a directory lists more than the file holds"));
                }
                chunks.insert(ChunkId(id), (next, len));
                next += len;
            }
        }
        Ok(chunks)
    }
}

pub fn read_summary(file: &Source, offset: usize) -> Result<(Front, Catalog), Error> {
    let frame = Frame::whole_at(file, offset)?;
    let (front, catalog): (Front, Catalog) = frame.value()?;
    match catalog.end == frame.position() && catalog.is_sound() {
        true => Ok((front, catalog)),
        false => Err(damaged(offset, "a summary contradicts itself")),
    }
}

fn note_events(
    catalog: &mut Catalog,
    start: Position,
    last: u64,
    file: &Source,
    offset: usize,
) -> Result<(), Error> {
    if start != catalog.end {
        return Err(damaged(offset, "events are missing before this frame"));
    }
    let payload = Frame::whole_at(file, offset)?.payload()?;
    let mut rest = &payload[..];
    while !rest.is_empty() {
        if catalog.end.event == last {
            return Err(damaged(
                offset,
                "more events follow the last summary than a file of this size can have",
            ));
        }
        let event = codec::decode(&mut rest).map_err(|error| damaged(offset, error))?;
        catalog.note(&event).map_err(|cause| damaged(offset, cause))?;
    }
    Ok(())
}
