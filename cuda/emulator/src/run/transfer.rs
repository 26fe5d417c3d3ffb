//! Loads and stores for a whole warp.
//!
//! When all lanes fall in one stretch of one space, bounds and alignment are checked once. Anything
//! else, faults, logging and polling included, takes the path in `access.rs`.

use rewarp_trace::history::Space;

use super::access::{Address, SpaceAddress};
use super::context::{BITS, Context, LANES, Row, Stop, blend, lanes};
use crate::memory::Bytes;

/// Where a warp's accesses fall.
struct Spread {
    start: SpaceAddress,
    /// From `start` to the end of the highest access.
    extent: u64,
    /// From `start`. An inactive lane repeats an active one's.
    offsets: Row,
    /// All lanes are active and their accesses follow each other.
    dense: bool,
}

/// A value of under 4 bytes is in the low bits of its word.
#[inline(always)]
fn unpack<const SIZE: usize, const WORDS: usize>(bytes: &[u8], lane: usize, words: &mut [Row; WORDS]) {
    for (index, row) in words.iter_mut().enumerate() {
        let mut word = [0; 4];
        word[..SIZE.min(4)].copy_from_slice(&bytes[4 * index..][..SIZE.min(4)]);
        row[lane] = u32::from_le_bytes(word);
    }
}

#[inline(always)]
fn pack<const SIZE: usize, const WORDS: usize>(words: &[Row; WORDS], lane: usize) -> [u8; SIZE] {
    let mut bytes = [0; SIZE];
    for (index, row) in words.iter().enumerate() {
        bytes[4 * index..][..SIZE.min(4)].copy_from_slice(&row[lane].to_le_bytes()[..SIZE.min(4)]);
    }
    bytes
}

impl Context<'_> {
    #[inline(always)]
    fn spread(&self, address: &Address, size: u32, strong: bool) -> Option<Spread> {
        if strong || self.block.log.is_some() || self.block.watched.is_some() {
            return None;
        }
        let (mut offsets, mut lowest, mut span, mut dense) = ([0; LANES], 0, 0, false);
        if let Some(base) = address.base {
            let (low, high, first) =
                (self.row(base.low), self.row(base.high), self.mask.trailing_zeros() as usize);
            let (first_low, first_high) = (low[first % LANES], high[first % LANES]);
            let (mut least, mut most, mut strays, mut gaps) = (u32::MAX, 0, 0, 0);
            for lane in 0..LANES {
                let active = u32::from(self.mask & BITS[lane] != 0).wrapping_neg();
                let own = low[lane] & active | first_low & !active;
                offsets[lane] = own;
                (least, most) = (least.min(own), most.max(own));
                strays |= (high[lane] ^ first_high) & active | (own ^ first_low) & (size - 1);
                gaps |= own ^ first_low.wrapping_add((lane as u32).wrapping_mul(size));
            }
            if strays != 0 {
                return None;
            }
            offsets.iter_mut().for_each(|offset| *offset = offset.wrapping_sub(least));
            (lowest, span) = (u64::from(first_high) << 32 | u64::from(least), most - least);
            dense = gaps == 0 && least == first_low;
        }
        let start = address.window.resolve(lowest.wrapping_add(self.displacement(address)));
        let extent = u64::from(span) + u64::from(size);
        (start.address & u64::from(size - 1) == 0).then_some(Spread { start, extent, offsets, dense })
    }

    #[inline(always)]
    fn stretch(&mut self, &Spread { start, extent, .. }: &Spread) -> Option<Bytes<'_>> {
        match start.space {
            Space::Shared => {
                Some(self.block.shared.get_mut(start.address as usize..)?.get_mut(..extent as usize)?.into())
            }
            _ => self.global.bytes(start.address, extent),
        }
    }

    /// Loads `SIZE` bytes into `WORDS` rows.
    #[inline(always)]
    pub fn load<const SIZE: usize, const WORDS: usize>(
        &mut self,
        address: &Address,
        rows: &[u32; WORDS],
        strong: bool,
    ) -> Result<(), Stop> {
        let mut words = [[0; LANES]; WORDS];
        // No closures here: they would be compiled without the caller's processor features.
        let gathered = match self.spread(address, SIZE as u32, strong) {
            Some(spread) => self.gather::<SIZE, WORDS>(&spread, &mut words),
            None => None,
        };
        if gathered.is_none() {
            self.load_singly::<SIZE, WORDS>(address, &mut words, strong)?;
        }
        for (&row, values) in rows.iter().zip(&words) {
            self.set_row(row, values);
        }
        Ok(())
    }

    #[inline(always)]
    fn gather<const SIZE: usize, const WORDS: usize>(
        &mut self,
        at: &Spread,
        words: &mut [Row; WORDS],
    ) -> Option<()> {
        let (start, uniform) = (at.start.address, at.extent == SIZE as u64);
        if matches!(at.start.space, Space::Local | Space::Parameter) {
            self.reach_local(start + at.extent).then_some(())?;
            if uniform && SIZE >= 4 {
                words.copy_from_slice(&self.warp.local[start as usize / 4..][..WORDS]);
                return Some(());
            }
            for lane in 0..LANES {
                let address = start as usize + at.offsets[lane] as usize;
                for (index, row) in words.iter_mut().enumerate() {
                    let word = self.warp.local[address / 4 + index][lane];
                    row[lane] = word >> (address % 4 * 8) & u32::MAX >> (32 - 8 * SIZE.min(4));
                }
            }
            return Some(());
        }
        if let (Space::Global, Some(overlay)) = (at.start.space, &mut self.overlay) {
            // Marking the gaps of a narrow spread as read too can only cause a needless second run.
            let untouched = match at.extent <= (LANES * SIZE) as u64 {
                true => overlay.mark_read(start, at.extent as usize),
                false => at
                    .offsets
                    .iter()
                    .all(|&offset| overlay.mark_read(start.wrapping_add(offset.into()), SIZE)),
            };
            untouched.then_some(())?;
        }
        let (stretch, mut all) = (self.stretch(at)?, [[0; SIZE]; LANES]);
        if at.dense {
            stretch.read(0, all.as_flattened_mut());
        } else if uniform {
            stretch.read(0, &mut all[0]);
            all = [all[0]; LANES];
        } else {
            all.iter_mut().zip(&at.offsets).for_each(|(bytes, &offset)| stretch.read(offset as usize, bytes));
        }
        for (lane, bytes) in all.iter().enumerate() {
            unpack::<SIZE, WORDS>(bytes, lane, words);
        }
        Some(())
    }

    #[inline(never)]
    fn load_singly<const SIZE: usize, const WORDS: usize>(
        &mut self,
        address: &Address,
        words: &mut [Row; WORDS],
        strong: bool,
    ) -> Result<(), Stop> {
        let (places, mut bytes) = (self.locate(address, SIZE as u64)?, [0; SIZE]);
        for lane in lanes(self.mask) {
            if strong {
                self.note_poll(places[lane]);
                self.communicate(places[lane])?;
            }
            self.read(lane, places[lane], &mut bytes);
            unpack::<SIZE, WORDS>(&bytes, lane, words);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn store<const SIZE: usize, const WORDS: usize>(
        &mut self,
        address: &Address,
        rows: &[u32; WORDS],
        strong: bool,
    ) -> Result<(), Stop> {
        let mut words = [[0; LANES]; WORDS];
        words.iter_mut().zip(rows).for_each(|(values, &row)| *values = *self.row(row));
        match self.spread(address, SIZE as u32, strong) {
            Some(spread) if self.scatter::<SIZE, WORDS>(&spread, &words).is_some() => Ok(()),
            _ => self.store_singly::<SIZE, WORDS>(address, &words, strong),
        }
    }

    #[inline(always)]
    fn scatter<const SIZE: usize, const WORDS: usize>(
        &mut self,
        at: &Spread,
        words: &[Row; WORDS],
    ) -> Option<()> {
        let (start, mask) = (at.start.address, self.mask);
        if matches!(at.start.space, Space::Local | Space::Parameter) {
            self.reach_local(start + at.extent).then_some(())?;
            if at.extent == SIZE as u64 && SIZE >= 4 {
                let rows = &mut self.warp.local[start as usize / 4..];
                rows.iter_mut().zip(words).for_each(|(row, values)| blend(row, values, mask));
                return Some(());
            }
            for lane in lanes(mask) {
                let address = start as usize + at.offsets[lane] as usize;
                let field = u32::MAX >> (32 - 8 * SIZE.min(4)) << (address % 4 * 8);
                for (index, row) in words.iter().enumerate() {
                    let word = &mut self.warp.local[address / 4 + index][lane];
                    *word = *word & !field | row[lane] << (address % 4 * 8) & field;
                }
            }
            return Some(());
        }
        let mut all = [[0; SIZE]; LANES];
        all.iter_mut().enumerate().for_each(|(lane, bytes)| *bytes = pack(words, lane));
        if let (Space::Global, Some(overlay)) = (at.start.space, &mut self.overlay) {
            self.global.bytes(start, at.extent)?;
            match at.dense {
                true => overlay.write(start, all.as_flattened()),
                false => lanes(mask)
                    .for_each(|lane| overlay.write(start + u64::from(at.offsets[lane]), &all[lane])),
            }
        } else {
            let stretch = self.stretch(at)?;
            match at.dense {
                true => stretch.write(0, all.as_flattened()),
                false => lanes(mask).for_each(|lane| stretch.write(at.offsets[lane] as usize, &all[lane])),
            }
        }
        self.note_write(at.start.space);
        Some(())
    }

    #[inline(never)]
    fn store_singly<const SIZE: usize, const WORDS: usize>(
        &mut self,
        address: &Address,
        words: &[Row; WORDS],
        strong: bool,
    ) -> Result<(), Stop> {
        let places = self.locate(address, SIZE as u64)?;
        for lane in lanes(self.mask) {
            if strong {
                self.communicate(places[lane])?;
            }
            self.write(lane, places[lane], &pack::<SIZE, WORDS>(words, lane));
        }
        Ok(())
    }
}
