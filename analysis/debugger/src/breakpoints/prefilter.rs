//! Narrows a launch down to the threads that may have a hit, by a search of the whole grid. The histories of their
//! blocks then decide, so a prefilter may let too much through but never too little.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use rewarp_replayer::{Found, Search, Tap, Test, Watched, Word};
use rewarp_trace::{Dim3, KernelId, Launch, Span, SpanSet};

use super::breakpoint::{Armed, ArmedProgram, Breakpoint, Breakpoints};
use super::device_condition::{Plan, Site};
use super::target::entrances;
use crate::Debugger;
use crate::error::Result;
use crate::expression::Environment;
use crate::history::memory::Outside;
use crate::history::program::Program;
use crate::motion::Direction;

/// So many hits are fetched and judged at once.
const BATCH: u32 = 1 << 18;
/// Memory that conditions read is checked for stores in at most so many runs.
const MAX_STORE_SEARCHES: usize = 4;

pub(crate) struct GridPrefilter {
    number: u64,
    launch: Launch,
    edition: u64,
    watched: Vec<Watched>,
    program: Option<Rc<Program>>,
    taps: Vec<Tap>,
    /// By tap, what is left to judge of each hit.
    plans: Vec<Option<Plan>>,
    /// By block, how many hits the taps made.
    counts: BTreeMap<u64, u32>,
    /// For the blocks that have been judged, the threads that got through; `None` for all.
    judged: BTreeMap<u64, Option<BTreeSet<u64>>>,
    /// Likewise for the blocks that access watched memory.
    accessing: BTreeMap<u64, Option<BTreeSet<u64>>>,
    /// The launch stores to memory that a condition reads, so its state before is no guide.
    is_memory_stale: bool,
}

fn index_tests(word: fn(u8) -> Word, index: Option<Dim3>) -> impl Iterator<Item = Test> {
    let axes = index.into_iter().flat_map(|Dim3 { x, y, z }| (0..).zip([x, y, z]));
    axes.map(move |(axis, value)| Test::within(word(axis), value, value))
}

impl Debugger {
    /// The breakpoints in a launch's code that take a search, if there are any.
    pub(crate) fn armed_for(&mut self, launch: u64, kernel: KernelId) -> Result<Option<ArmedProgram>> {
        let is_searched =
            |it: &Breakpoint| !it.is_once_a_launch() && self.recording.may_have(kernel, &it.target);
        if !self.breakpoints.enabled().any(is_searched) {
            return Ok(None);
        }
        let code = self.recording.session.code(launch)?;
        let program = self.recording.program(kernel, &code)?;
        let armed = self.breakpoints.armed(&program);
        Ok(armed.iter().any(|armed| !armed.breakpoint.is_once_a_launch()).then_some((program, armed)))
    }
}

impl GridPrefilter {
    pub fn new((number, launch): (u64, &Launch), debugger: &mut Debugger) -> Result<GridPrefilter> {
        let mut prefilter = GridPrefilter {
            number,
            launch: launch.clone(),
            edition: debugger.breakpoints.edition,
            watched: debugger.breakpoints.enabled_watches().flat_map(|watch| watch.global()).collect(),
            program: None,
            taps: Vec::new(),
            plans: Vec::new(),
            counts: BTreeMap::new(),
            judged: BTreeMap::new(),
            accessing: BTreeMap::new(),
            is_memory_stale: false,
        };
        if let Some((program, armed)) = debugger.armed_for(number, launch.kernel)? {
            for armed in armed.iter().filter(|armed| !armed.breakpoint.is_once_a_launch()) {
                prefilter.add_taps(armed, &program, debugger);
            }
            prefilter.program = Some(program);
            let found = debugger.recording.session.search(number, &Search::new(prefilter.taps.clone()))?;
            prefilter.counts =
                found.blocks.iter().map(|&(block, count)| (launch.grid.rank_of(block), count)).collect();
            if found.total == found.hits.len() as u64 {
                prefilter.judge(&found, debugger)?;
            }
        }
        for watched in prefilter.watched.clone() {
            let found = debugger.recording.session.accesses(number, watched)?;
            let is_whole = found.total == found.hits.len() as u64;
            for &(block, _) in &found.blocks {
                let threads =
                    prefilter.accessing.entry(launch.grid.rank_of(block)).or_insert(Some(BTreeSet::new()));
                threads.take_if(|_| !is_whole);
            }
            for hit in &found.hits {
                if let Some(Some(threads)) = prefilter.accessing.get_mut(&launch.grid.rank_of(hit.block)) {
                    threads.insert(launch.block.rank_of(hit.thread));
                }
            }
        }
        Ok(prefilter)
    }

    pub fn is_for(&self, launch: u64, breakpoints: &Breakpoints) -> bool {
        (self.number, self.edition) == (launch, breakpoints.edition)
            && breakpoints.enabled_watches().flat_map(|watch| watch.global()).eq(self.watched.iter().copied())
    }

    fn add_taps(&mut self, armed: &Armed, program: &Program, debugger: &mut Debugger) {
        let terms = &armed.breakpoint.terms;
        let mut outside = debugger.recording.before(self.number, self.launch.kernel);
        for entrance @ (instruction, _) in entrances(&armed.spots, program) {
            let site = Site::new(program, &debugger.values, &self.launch, entrance);
            let condition = armed.condition.as_ref().and_then(|condition| condition.as_ref().ok());
            let plans = condition.and_then(|condition| Plan::all(condition, site, &mut outside).ok()?);
            for plan in plans.map_or(vec![None], |plans| plans.into_iter().map(Some).collect()) {
                let mut tap = Tap::before(instruction);
                tap.tests.extend(index_tests(Word::BlockIndex, terms.block));
                tap.tests.extend(index_tests(Word::ThreadIndex, terms.thread));
                if let Some(plan) = &plan {
                    tap.tests.extend(&plan.tests);
                    tap.log.clone_from(&plan.log);
                }
                self.taps.push(tap);
                self.plans.push(plan);
            }
        }
    }

    /// By rank: those that [`Self::threads`] may have an answer for.
    pub fn blocks(&self) -> Vec<u64> {
        self.counts.keys().chain(self.accessing.keys()).copied().collect()
    }

    /// By rank. Blocks are expected to be asked for in this direction.
    pub fn threads(&mut self, block: u64, direction: Direction, debugger: &mut Debugger) -> Result<Vec<u64>> {
        let everyone = || (0..self.launch.block.volume()).collect();
        if let Some(&count) = self.counts.get(&block).filter(|_| !self.judged.contains_key(&block)) {
            if count > Search::MAX_HITS
                || self.taps.iter().zip(&self.plans).all(|(tap, plan)| tap.tests.is_empty() && plan.is_none())
                    && count as u64 >= self.launch.block.volume()
            {
                return Ok(everyone());
            }
            let side = direction.pick(block..u64::MAX, 0..block + 1);
            let (mut room, mut far) = (BATCH.max(count), block);
            for (&rank, &count) in direction.along(self.counts.range(side)) {
                let Some(left) = room.checked_sub(count) else { break };
                (room, far) = (left, rank);
            }
            let blocks = block.min(far)..block.max(far) + 1;
            let search = Search { taps: self.taps.clone(), blocks, limit: BATCH.max(count) };
            let found = debugger.recording.session.search(self.number, &search)?;
            self.judge(&found, debugger)?;
        }
        let sets = [self.judged.get(&block), self.accessing.get(&block)];
        Ok(match sets.contains(&Some(&None)) {
            true => (0..self.launch.block.volume()).collect(),
            false => sets.into_iter().flatten().flatten().flatten().copied().collect(),
        })
    }

    fn judge(&mut self, found: &Found, debugger: &mut Debugger) -> Result<()> {
        let Launch { grid, block, kernel, .. } = self.launch;
        let is_whole = found.total == found.hits.len() as u64;
        let blocks = found.blocks.iter().map(|&(index, _)| grid.rank_of(index));
        self.judged = blocks.map(|rank| (rank, is_whole.then(BTreeSet::new))).collect();
        let (mut outside, mut read) = (debugger.recording.before(self.number, kernel), SpanSet::default());
        for hit in &found.hits {
            outside.check_interrupt()?;
            let Some(Some(threads)) = self.judged.get_mut(&grid.rank_of(hit.block)) else { continue };
            let may_hold = match (self.plans.get(hit.tap as usize), &self.program) {
                _ if threads.contains(&block.rank_of(hit.thread)) => continue,
                (Some(Some(plan)), Some(program)) => {
                    let names = Environment::new(program, &[], &debugger.values);
                    let site = Site { names, launch: &self.launch, instruction: hit.instruction };
                    plan.may_hold(site, hit, &mut outside, (!self.is_memory_stale).then_some(&mut read))
                }
                _ => true,
            };
            threads.extend(may_hold.then(|| block.rank_of(hit.thread)));
        }
        let mut spans: Vec<_> = read.iter().collect();
        while spans.len() > MAX_STORE_SEARCHES {
            let gaps = spans.windows(2).map(|pair| pair[1].start - pair[0].end());
            let smallest = gaps.min().unwrap_or(0);
            spans.dedup_by(|next, kept| {
                let is_near = next.start - kept.end() <= smallest.saturating_mul(2);
                *kept = if is_near { Span::between(kept.start, next.end()) } else { *kept };
                is_near
            });
        }
        for span in spans {
            let stores = Watched { span, reads: false, writes: true };
            if debugger.recording.session.accesses(self.number, stores)?.total > 0 {
                self.is_memory_stale = true;
                return self.judge(found, debugger);
            }
        }
        Ok(())
    }
}
