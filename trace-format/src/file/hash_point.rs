//! How a hash point is stored.

use serde::{Deserialize, Serialize};

use crate::{ChunkId, Data, Error, Span, Trace};

/// The payload of a hash point's frame.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredHashPoint {
    pub spans: Vec<Span>,
    pub hashes: Data,
    /// The key of each page whose hash is not that of zeros. Empty unless it is a checkpoint.
    pub pages: Data,
}

impl StoredHashPoint {
    pub fn page_chunks(&self, trace: &Trace) -> Result<Vec<ChunkId>, Error> {
        Ok(trace.bytes(&self.pages)?.as_chunks().0.iter().copied().map(ChunkId).collect())
    }

    pub fn chunks(&self, trace: &Trace) -> Result<Vec<ChunkId>, Error> {
        Ok([&self.page_chunks(trace)?, self.hashes.chunks(), self.pages.chunks()].concat())
    }
}
