//! What launches that may not repeat really wrote. Replay runs such a launch, and then puts these bytes in place.
//!
//! Results are known only after the GPU has got there, so they are stored beside the events, in batches. Any batch can
//! be dropped: replay then has a run of its own, which the next hashes judge.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::file::frame::{self, Frame, Kind};
use crate::{ChunkId, Data, Error, Trace, Writer};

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
                    let all = found.entry(part.launch).or_insert(part);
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
