//! The work of a sketch, done by kernels, unless a tool would take those for the program's.

use rewarp_driver::HostBuffer;
use rewarp_driver::abi::Handle;
use rewarp_driver::addresses::SKETCH_SUMS;
use rewarp_driver::moves::Move;
use rewarp_driver::sketches::Sketcher;
use rewarp_trace::Span;
use rewarp_trace::sketch::{Correction, GROUP_LEN, SUMS_LEN};

use super::Gpu;
use crate::Error;
use crate::device::repairing::{correct_on_host, sketch_on_host};

const GROUPS_AT_ONCE: usize = 1024;

pub struct Repairer {
    sketcher: Sketcher,
    sums: HostBuffer,
}

impl Gpu {
    pub(super) fn sketch_groups(&mut self, groups: &[Span]) -> Result<Vec<u8>, Error> {
        let Some(mover) = self.pages.mover() else { return sketch_on_host(self, groups) };
        let Repairer { sketcher, sums } = match &mut self.repairer {
            Some(repairer) => repairer,
            none => none.insert(Repairer {
                sketcher: Sketcher::new(self.driver, &mover)?,
                sums: HostBuffer::at(self.driver, SKETCH_SUMS, GROUPS_AT_ONCE * SUMS_LEN)?,
            }),
        };
        let mut all = Vec::with_capacity(groups.len() * SUMS_LEN);
        for batch in groups.chunks(GROUPS_AT_ONCE) {
            let mut to = sums.address();
            for run in batch.chunk_by(|first, next| first.len == GROUP_LEN && first.end() == next.start) {
                let len = run.iter().map(|group| group.len).sum();
                sketcher.queue(Move { from: run[0].start, to, len }, u64::MAX, Handle::NULL)?;
                to += (run.len() * SUMS_LEN) as u64;
            }
            self.driver.synchronize(Handle::NULL)?;
            all.extend(&sums.bytes()[..batch.len() * SUMS_LEN]);
        }
        Ok(all)
    }

    pub(super) fn correct_words(&mut self, corrections: &[Correction]) -> Result<(), Error> {
        let Some(reader) = self.pages.idle_reader()? else { return correct_on_host(self, corrections) };
        let addresses: Vec<_> = corrections.iter().map(|correction| correction.address).collect();
        Ok(reader.change_words(&addresses, |index, word| corrections[index].apply(word))?)
    }
}
