//! What launches that may not repeat really wrote. Replay runs such a launch, and then puts these bytes in place.
//!
//! Results are known only after the GPU has got there, so they are stored beside the events, in batches. Any batch can
//! be dropped: replay then has a run of its own, which the next hashes judge.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::file::frame::{self, Frame, Kind};
use crate::{ChunkId, Data, Error, Span, Trace, Writer, page};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Results {
    /// Memory held the bytes once this launch had ended.
    pub launch: u64,
    /// The first launch that they stand for. It is earlier only in a graph, which has results at its end alone.
    pub first: u64,
    /// False if the recorder knew of more that the launch writes.
    pub is_whole: bool,
    /// Addresses, with their bytes.
    pub pieces: Vec<(u64, Data)>,
    pub sketch: Option<Box<Sketch>>,
}

/// Stands in for the float sums of an earlier launch, the *source*, which were too many to store. This launch rounded
/// them, so its output differs from run to run in only a few words, and the sketch tells replay which.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sketch {
    /// It is at most [`Sketch::MAX_DISTANCE`] launches earlier.
    pub source: u64,
    /// Where the source left its sums. Replay cannot repeat those.
    pub accumulators: Vec<Span>,
    /// All that the two launches write, which replay puts back before it runs them again.
    pub written: Vec<Span>,
    /// The rounded output, in whole 32-bit words.
    pub spans: Vec<Span>,
    /// [`crate::sketch::sums_of`] each group of each span.
    #[serde(with = "serde_bytes")]
    pub sums: Vec<u8>,
}

impl Sketch {
    pub const MAX_DISTANCE: u64 = 8;

    /// The one among `results` that has this source, with its launch.
    pub fn from_source(results: &BTreeMap<u64, Results>, source: u64) -> Option<(u64, &Sketch)> {
        let near = results.range(source..=source.saturating_add(Self::MAX_DISTANCE));
        let mut sketches = near.filter_map(|(&launch, results)| Some((launch, results.sketch.as_deref()?)));
        sketches.find(|&(launch, sketch)| sketch.source == source && launch > source)
    }

    /// Whether a source's stored results make a sketch needless. The recorder knows where an accumulator ends only to
    /// within a page.
    pub fn is_needless(accumulators: &[Span], stored: &[Span]) -> bool {
        let certain = |it: &Span| Span::new(it.start, it.len.saturating_sub(page::SIZE));
        accumulators.iter().map(certain).all(|span| stored.iter().any(|it| it.covers(span)))
    }
}

impl Results {
    /// Of its pieces and its sketch.
    pub fn bytes(&self) -> u64 {
        let sums = self.sketch.as_ref().map_or(0, |sketch| sketch.sums.len() as u64);
        self.pieces.iter().fold(sums, |bytes, (_, data)| bytes.saturating_add(data.size()))
    }

    pub fn spans(&self) -> Vec<Span> {
        self.pieces.iter().map(|(address, data)| Span::new(*address, data.size())).collect()
    }
}

/// One frame of results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ResultsBatch {
    pub first_launch: u64,
    pub last_launch: u64,
    /// It was written at a [`crate::Trigger`], and not as the run went.
    pub is_tail: bool,
    offset: usize,
}

impl ResultsBatch {
    pub(crate) fn at(frame: &Frame<'_>, offset: usize) -> Self {
        let (first_launch, last_launch) = frame::halves(frame.key);
        ResultsBatch { first_launch, last_launch, is_tail: frame.kind == Kind::TAIL_RESULTS, offset }
    }
}

fn chunks_of(batch: &[Results]) -> Vec<ChunkId> {
    batch.iter().flat_map(|it| &it.pieces).flat_map(|(_, data)| data.chunks()).copied().collect()
}

impl Trace {
    /// Those of tails come last. Within each of the two kinds they are in order, and no two have a launch in common.
    pub fn results_batches(&self) -> &[ResultsBatch] {
        &self.index().results
    }

    fn read_batch(&self, batch: ResultsBatch) -> Result<Vec<Results>, Error> {
        Frame::whole_at(self.file(), batch.offset)?.value()
    }

    /// The results of these launches, by launch.
    pub fn results(&self, launches: Range<u64>) -> Result<BTreeMap<u64, Results>, Error> {
        let (all, mut found) = (self.results_batches(), BTreeMap::<u64, Results>::new());
        let (steady, tails) = all.split_at(all.partition_point(|batch| !batch.is_tail));
        for batches in [steady, tails] {
            let later = &batches[batches.partition_point(|batch| batch.last_launch < launches.start)..];
            for &batch in later.iter().take_while(|batch| batch.first_launch < launches.end) {
                for mut part in self.read_batch(batch)?.into_iter().filter(|it| launches.contains(&it.launch))
                {
                    let (pieces, is_whole) = (std::mem::take(&mut part.pieces), part.is_whole);
                    let (sketch, all) = (part.sketch.take(), found.entry(part.launch).or_insert(part));
                    all.sketch = all.sketch.take().or(sketch);
                    all.pieces.extend(pieces);
                    all.is_whole |= is_whole;
                }
            }
        }
        Ok(found)
    }

    /// What [`Writer::copy_results`] would write: how large a frame, and which chunks.
    pub fn parts_of_results(&self, batch: ResultsBatch) -> Result<(u64, Vec<ChunkId>), Error> {
        let size = Frame::whole_at(self.file(), batch.offset)?.end() - batch.offset;
        Ok((size as u64, chunks_of(&self.read_batch(batch)?)))
    }
}

impl Writer {
    /// The batch is in order of launch, and its chunks have been stored.
    pub fn add_results(&mut self, batch: &[Results], is_tail: bool) -> Result<(), Error> {
        let Some((first, last)) = batch.first().zip(batch.last()) else { return Ok(()) };
        let kind = if is_tail { Kind::TAIL_RESULTS } else { Kind::RESULTS };
        self.write_value(kind, frame::key(first.launch, last.launch), &batch)
    }

    pub fn copy_results(&mut self, trace: &Trace, batch: ResultsBatch) -> Result<(), Error> {
        let results = trace.read_batch(batch)?;
        self.copy_chunks(trace, &chunks_of(&results))?;
        self.add_results(&results, batch.is_tail)
    }
}
