//! Cuts a window out of a thread's steps while they are being logged, in bounded memory.
//!
//! The steps before the window shrink to a *lead*: those that still matter afterwards. So a window is an
//! ordinary history of one run, in which registers, calls and memory are looked up in the ordinary way.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use rewarp_trace::history::{Access, AccessKind, Change, Code, Form, Space, Thread};
use rustc_hash::{FxHashSet, FxHasher};
use serde::{Deserialize, Serialize};

/// A lead keeps the last store to this many places. Earlier ones make their space unknown.
const MAX_PLACES: usize = 1 << 19;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Wanted {
    /// The window's first step. If the thread ends too soon for that, the window is its last steps.
    pub start: u64,
    /// The step at which this run is to be compared with another.
    pub anchor: u64,
}

/// How a window sits in its thread.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct WindowPlacement {
    pub lead: u32,
    pub first_step: u64,
    /// Of the branches and loads before `first_step`.
    digest: u64,
    /// The same for the anchor, if the thread got there.
    pub at_anchor: Option<u64>,
}

impl WindowPlacement {
    /// The thread's steps that the window has.
    pub fn steps(&self, thread: &Thread) -> Range<u64> {
        self.first_step..self.first_step + (thread.steps.len() as u64).saturating_sub(self.lead.into())
    }

    /// A hash of where the thread went, and what it loaded, up to a step of the window.
    pub fn digest_at(&self, thread: &Thread, step: u64) -> Option<u64> {
        let end = self.steps(thread).contains(&step).then(|| self.lead + (step - self.first_step) as u32)?;
        let first = thread.accesses.partition_point(|access| access.step < self.lead);
        let mut accesses = thread.accesses[first..].iter().peekable();
        Some((self.lead..end).fold(self.digest, |digest, step| {
            let mut hasher = FxHasher::default();
            (digest, thread.steps[step as usize + 1]).hash(&mut hasher);
            while let Some(access) = accesses.next_if(|access| access.step == step) {
                // A thread's own memory has nothing new, and has return addresses, which differ from run to run.
                let is_news =
                    matches!(access.space, Space::Global | Space::Shared) && access.kind != AccessKind::Store;
                access.value.filter(|_| is_news).hash(&mut hasher);
            }
            hasher.finish()
        }))
    }
}

pub struct Trimmer<'a> {
    code: &'a Code,
    wanted: Wanted,
    size: u64,
    seam: WindowPlacement,
    /// By instruction: how many values a step of it has.
    words: Vec<usize>,
}

impl<'a> Trimmer<'a> {
    pub fn new(code: &'a Code, wanted: Wanted, size: u32) -> Self {
        let words = |writes: &[u32]| writes.iter().map(|&it| code.registers[it as usize].words()).sum();
        let words = code.instructions.iter().map(|instruction| words(&instruction.writes)).collect();
        Trimmer { code, wanted, size: size.max(2).into(), seam: WindowPlacement::default(), words }
    }

    /// To be called between steps. Gives whether more are wanted.
    pub fn trim(&mut self, thread: &mut Thread) -> bool {
        let Range { start, end } = self.seam.steps(thread);
        if end - start >= self.size + self.size / 2 {
            self.advance(thread);
        }
        end < self.wanted.start.saturating_add(self.size)
    }

    pub fn finish(mut self, thread: &mut Thread) -> WindowPlacement {
        self.advance(thread);
        self.seam
    }

    /// Moves the start as near to the wanted one as leaves a whole window.
    fn advance(&mut self, thread: &mut Thread) {
        let (seam, steps) = (self.seam, self.seam.steps(thread));
        let start = steps.end.saturating_sub(self.size).min(self.wanted.start);
        self.seam.at_anchor = seam.at_anchor.or_else(|| seam.digest_at(thread, self.wanted.anchor));
        if let Some(digest) = seam.digest_at(thread, start).filter(|_| start > steps.start) {
            let kept = self.steps_that_matter(thread, seam.lead as usize + (start - steps.start) as usize);
            let lead = kept.iter().filter(|&&is_kept| is_kept).count() as u32;
            self.compact(thread, &kept);
            self.seam = WindowPlacement { lead, first_step: start, digest, ..self.seam };
        }
    }

    /// For each step before `end`, whether it is the last to write a register or a place, or is needed to
    /// tell which call such a step is in.
    fn steps_that_matter(&self, thread: &mut Thread, end: usize) -> Vec<bool> {
        let mut kept = vec![false; end];
        let (mut places, mut lost) = (FxHashSet::default(), FxHashSet::<Space>::default());
        let before = thread.accesses.partition_point(|access| (access.step as usize) < end);
        for store in thread.accesses[..before].iter_mut().rev().filter(|it| it.kind != AccessKind::Load) {
            let place = (store.space, store.span.map(|span| (span.start, span.len)));
            if lost.contains(&store.space) || places.contains(&place) {
                continue;
            }
            if places.len() >= MAX_PLACES && store.space == Space::Global || places.len() >= 2 * MAX_PLACES {
                (store.span, store.value) = (None, None);
            }
            places.insert(place);
            lost.extend(store.span.is_none().then_some(store.space));
            kept[store.step as usize] = true;
        }

        // Going backwards: `floor` is the depth of the call that is still under way at `end`, and the calls
        // down to `needed` have a step that is kept.
        let mut depths = Backwards(&thread.call_depth);
        let mut floor = depths.at(end);
        let (mut needed, mut later, mut written) = (floor, floor, vec![None; self.code.registers.len()]);
        kept[0] = true;
        for step in (0..end).rev() {
            let (depth, instruction) =
                (depths.at(step), &self.code.instructions[thread.steps[step] as usize]);
            floor = floor.min(depth);
            if depth < later && needed >= later {
                kept[step..(step + 2).min(end)].fill(true);
            }
            (needed, later) = (needed.min(depth), depth);
            // In PTX each call has registers of its own, which end with it.
            let owner = if self.code.form == Form::Ptx { (depth == floor).then_some(depth) } else { Some(0) };
            for &register in
                instruction.writes.iter().chain(&instruction.clobbers).filter(|_| owner.is_some())
            {
                kept[step] |= std::mem::replace(&mut written[register as usize], owner) != owner;
            }
            needed = if kept[step] { depth } else { needed };
        }
        kept
    }

    /// Removes the steps that are not kept. Those past the end of `kept` stay.
    fn compact(&self, thread: &mut Thread, kept: &[bool]) {
        let (mut numbers, mut read, mut written) = (Vec::with_capacity(kept.len()), 0, 0);
        let mut lead = 0;
        for (step, &is_kept) in kept.iter().enumerate() {
            let words = self.words[thread.steps[step] as usize];
            numbers.push(lead as u32);
            if is_kept {
                thread.steps[lead] = thread.steps[step];
                thread.values.copy_within(read..read + words, written);
                (lead, written) = (lead + 1, written + words);
            }
            read += words;
        }
        thread.steps.drain(lead..kept.len());
        thread.values.drain(written..read);
        let renumber = |step: u32| {
            numbers.get(step as usize).copied().unwrap_or_else(|| step - (kept.len() - lead) as u32)
        };
        thread.accesses.retain_mut(|Access { step, .. }| {
            let is_kept = kept.get(*step as usize) != Some(&false);
            *step = renumber(*step);
            is_kept
        });
        for changes in [&mut thread.active_lanes, &mut thread.call_depth] {
            changes.iter_mut().for_each(|change| change.step = renumber(change.step));
            changes
                .dedup_by(|later, earlier| (later.step == earlier.step).then(|| *earlier = *later).is_some());
            changes.dedup_by_key(|change| change.value);
        }
    }
}

/// Looks up a changing value at ever earlier steps.
struct Backwards<'a>(&'a [Change]);

impl Backwards<'_> {
    fn at(&mut self, step: usize) -> u32 {
        while let [earlier @ .., last] = self.0
            && last.step as usize > step
        {
            self.0 = earlier;
        }
        self.0.last().map_or(0, |change| change.value)
    }
}

#[cfg(test)]
mod tests {
    use rewarp_trace::Span;
    use rewarp_trace::history::Instruction;

    use super::*;

    #[test]
    fn stores_that_a_lead_has_no_room_for_make_their_space_unknown() {
        let (text, writes, clobbers) = Default::default();
        let instructions =
            vec![Instruction { function: 0, offset: 0, text, writes, clobbers, barrier: false }];
        let (image, registers, functions) = Default::default();
        let code = Code { form: Form::Ptx, image, registers, functions, instructions };
        let len = MAX_PLACES as u32 + 1000;
        let store = |step: u32| Access {
            step,
            kind: AccessKind::Store,
            space: Space::Global,
            span: Some(Span::new(step.into(), 1)),
            value: Some([1; 16]),
            began: 0,
            ended: 0,
        };
        let mut thread = Thread {
            steps: vec![0; len as usize],
            accesses: (0..len).map(store).collect(),
            ..Thread::default()
        };
        let seam = Trimmer::new(&code, Wanted { start: u64::MAX, anchor: 0 }, 100).finish(&mut thread);

        assert_eq!((seam.first_step, seam.lead as usize), ((len - 100).into(), MAX_PLACES + 2));
        let starts: Vec<_> = thread.accesses[..4].iter().map(|it| it.span.map(|span| span.start)).collect();
        assert_eq!(starts, [Some(0), None, Some(900), Some(901)]);
    }
}
