//! Restore points and page hashes that cost only as much as memory has changed.

use std::collections::BTreeMap;
use std::rc::Rc;

use rewarp_emulator::Change;
use rewarp_trace::{Span, page};

use super::Cpu;
use crate::Error;
use crate::device::{Device, RestorePointStore};

/// In all slots together, unless only one is in use.
const MAX_KEPT_PAGES: usize = 16 << 10;

/// The slots share it.
struct KeptPage {
    change: Change,
    _counted: Option<Rc<()>>,
}

#[derive(Default)]
pub struct Tracked {
    /// By slot: each page that has changed since, with its place in the order of those changes.
    slots: BTreeMap<usize, BTreeMap<Span, (usize, Rc<KeptPage>)>>,
    /// Each page with bytes holds a clone.
    count: Rc<()>,
    hashes: BTreeMap<Span, u64>,
}

impl Tracked {
    fn note(&mut self, change: Change) {
        let page = change.span.rounded_out(page::SIZE);
        self.hashes
            .extract_if(Span::new(page.start, 0)..Span::new(page.end(), 0), |_, _| true)
            .for_each(drop);
        let kept = Rc::new(KeptPage { _counted: change.before.as_ref().map(|_| self.count.clone()), change });
        for pages in self.slots.values_mut() {
            let place = pages.len();
            pages.entry(kept.change.span).or_insert_with(|| (place, kept.clone()));
        }
    }

    /// The slot that lies farthest back goes first.
    fn make_room(&mut self) {
        while Rc::strong_count(&self.count) > MAX_KEPT_PAGES
            && self.slots.len() > 1
            && let Some((&slot, _)) = self.slots.iter().max_by_key(|(_, pages)| pages.len())
        {
            self.slots.remove(&slot);
        }
    }
}

impl Cpu {
    /// `is_saving` if a slot is about to be filled.
    pub(super) fn follow_changes(&mut self, is_saving: bool) {
        let changes = self.memory.take_changes(is_saving || !self.tracked.slots.is_empty());
        changes.into_iter().for_each(|change| self.tracked.note(change));
        self.tracked.make_room();
    }

    pub(super) fn hash_pages(&mut self, pages: &[Span]) -> Result<Vec<u64>, Error> {
        self.follow_changes(false);
        let hash = |&span| match self.tracked.hashes.get(&span) {
            Some(&hash) => Ok(hash),
            None => {
                let hash = page::hash(&self.read(span)?);
                // A change is looked up by its page.
                let is_page = span.rounded_out(page::SIZE).len == page::SIZE;
                self.tracked.hashes.extend(is_page.then_some((span, hash)));
                Ok(hash)
            }
        };
        pages.iter().map(hash).collect()
    }
}

impl RestorePointStore for Cpu {
    fn save_restore_point(&mut self, slot: usize, _: &[Span]) -> Result<bool, Error> {
        self.follow_changes(true);
        self.tracked.slots.insert(slot, BTreeMap::new());
        Ok(true)
    }

    fn load_restore_point(&mut self, slot: usize) -> Result<bool, Error> {
        self.follow_changes(false);
        let Some(pages) = self.tracked.slots.remove(&slot) else { return Ok(false) };
        // Where memory was mapped again in other parts they overlap, and the earliest counts.
        let mut pages: Vec<_> = pages.into_values().collect();
        pages.sort_unstable_by_key(|&(place, _)| std::cmp::Reverse(place));
        for (_, kept) in pages {
            let Change { span, ref before } = kept.change;
            for part in self.mapped.within(span) {
                match before {
                    Some(bytes) => self
                        .memory
                        .write(part.start, &bytes[(part.start - span.start) as usize..][..part.len as usize]),
                    None => self.memory.fill(part, &[0]),
                }?;
            }
        }
        self.save_restore_point(slot, &[])
    }

    fn discard(&mut self, slot: usize) -> Result<(), Error> {
        self.tracked.slots.remove(&slot);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rewarp_trace::SpanSet;

    use super::*;

    const START: u64 = 1 << 32;
    const UNIT: u64 = page::SIZE / 4;
    const UNITS: u64 = 12;

    /// Each unit's byte, if it is mapped.
    type Model = [Option<u8>; UNITS as usize];

    fn unit(index: usize) -> Span {
        Span::new(START + index as u64 * UNIT, UNIT)
    }

    fn mapped(model: &Model) -> SpanSet {
        (0..model.len()).filter(|&index| model[index].is_some()).map(unit).collect()
    }

    fn map_like(cpu: &mut Cpu, now: &Model, wanted: &Model) {
        let (now, wanted) = (mapped(now), mapped(wanted));
        now.iter().flat_map(|span| wanted.missing(span)).for_each(|span| cpu.unmap(span).unwrap());
        wanted.iter().flat_map(|span| now.missing(span)).for_each(|span| cpu.map(span).unwrap());
    }

    proptest! {
        #[test]
        fn restore_points_and_hashes_agree_with_whole_copies(
            steps in prop::collection::vec((0..7, 0..UNITS as usize, 1..7usize, any::<u8>()), 1..60),
        ) {
            let (mut cpu, mut model, mut copies) = (Cpu::open().unwrap(), Model::default(), BTreeMap::new());
            for (action, first, count, byte) in steps {
                let (before, units, slot) = (model, first..model.len().min(first + count), first % 3);
                match action {
                    0 | 1 => {
                        model[units].iter_mut().for_each(|it| *it = (action == 0).then(|| it.unwrap_or(0)));
                        map_like(&mut cpu, &before, &model);
                    }
                    2 | 3 => {
                        for index in units.filter(|&index| before[index].is_some()) {
                            model[index] = Some(byte);
                            cpu.write(unit(index).start, &[byte; UNIT as usize]).unwrap();
                        }
                    }
                    4 => {
                        cpu.discard(slot).unwrap();
                        prop_assert!(cpu.save_restore_point(slot, &[]).unwrap());
                        copies.insert(slot, model);
                    }
                    5 => {
                        let Some(copy) = copies.get(&slot) else { continue };
                        model = *copy;
                        map_like(&mut cpu, &before, &model);
                        prop_assert!(cpu.load_restore_point(slot).unwrap());
                    }
                    _ => {
                        let pages: Vec<_> = page::pages_of(&Vec::from_iter(mapped(&model).iter())).collect();
                        let fresh: Vec<_> = pages.iter().map(|&it| page::hash(&cpu.read(it).unwrap())).collect();
                        prop_assert_eq!(cpu.hash(&pages).unwrap(), fresh);
                    }
                }
                for (index, byte) in model.iter().enumerate().filter_map(|(index, it)| Some((index, (*it)?))) {
                    prop_assert!(cpu.read(unit(index)).unwrap() == [byte; UNIT as usize]);
                }
            }
        }
    }
}
