//! The one question that every search asks of a launch: at these instructions, for these threads, log these
//! words, if these values are in range. It is the same for machine code and for PTX.

use std::ops::Range;

use rewarp_trace::history::{AccessKind, Code};
use rewarp_trace::{Dim3, Span};
use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Search {
    /// Several at one instruction are alternatives: each that applies makes a hit.
    pub taps: Vec<Tap>,
    /// By rank.
    pub blocks: Range<u64>,
    /// How many hits to keep, up to [`Search::MAX_HITS`]. All are counted.
    pub limit: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tap {
    /// Index into [`Code::instructions`], or [`Tap::EVERYWHERE`].
    pub instruction: u32,
    pub moment: Moment,
    /// All must hold.
    pub tests: Vec<Test>,
    /// Up to [`Tap::MAX_WORDS`].
    pub log: Vec<Word>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Moment {
    /// A thread has come to the instruction, whatever its guard says.
    Before,
    /// A thread is accessing any of this global memory. An atomic both reads and writes.
    Access { span: Span, reads: bool, writes: bool },
    /// A thread has run the instruction, and has its results.
    After,
}

/// 32 bits that a thread has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Word {
    /// Index into [`Code::registers`]. In PTX it must be one of the instruction's function.
    Register {
        index: u32,
        word: u8,
    },
    /// The aligned word of local memory at `offset` from the local or generic address in register `base`.
    Local {
        base: u32,
        offset: i32,
    },
    /// 0 is x.
    ThreadIndex(u8),
    BlockIndex(u8),
}

/// Holds if the masked value is in `first..=last`. If `first` is the greater, the range wraps round, which
/// expresses signed ranges and inequality.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Test {
    pub low: Word,
    pub high: Option<Word>,
    pub mask: u64,
    pub first: u64,
    pub last: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hit {
    /// Index into [`Search::taps`].
    pub tap: u32,
    pub instruction: u32,
    pub block: Dim3,
    pub thread: Dim3,
    /// How many of the kept hits came before it. That orders accesses which the kernel itself has ordered.
    pub arrival: u32,
    pub words: Vec<u32>,
    /// For [`Moment::Access`]. With no span, the instruction's place is not decoded: it may be anywhere.
    pub access: Option<(AccessKind, Option<Span>)>,
}

/// What a search leaves.
#[derive(Debug, Default)]
pub struct Catch {
    /// Those of one thread are in order of time.
    pub hits: Vec<Hit>,
    /// Each block with hits, by rank, and how many it had.
    pub blocks: Vec<(Dim3, u32)>,
}

impl Search {
    pub const MAX_HITS: u32 = 1 << 20;

    /// Over the whole grid.
    pub fn new(taps: Vec<Tap>) -> Search {
        Search { taps, blocks: 0..u64::MAX, limit: 1 << 16 }
    }

    /// For each instruction, the indices of its taps. It refuses a search that `code` cannot answer.
    pub fn taps_by_instruction(&self, code: &Code) -> Result<Vec<Vec<u32>>, Error> {
        let require = |holds: bool, complaint| holds.then_some(()).ok_or(Error::Search(complaint));
        let words_of = |index: u32| code.registers.get(index as usize).map_or(0, |it| it.words());
        let exists = |word: Word| match word {
            Word::Register { index, word } => usize::from(word) < words_of(index),
            Word::Local { base, .. } => words_of(base) > 0,
            Word::ThreadIndex(axis) | Word::BlockIndex(axis) => axis < 3,
        };
        require(self.limit <= Search::MAX_HITS, "it keeps too many hits")?;
        let mut table = vec![Vec::new(); code.instructions.len()];
        for (number, tap) in (0..).zip(&self.taps) {
            let tested = tap.tests.iter().flat_map(|test| test.high.into_iter().chain([test.low]));
            require(tested.chain(tap.log.iter().copied()).all(exists), "it names an unknown register")?;
            require(tap.log.len() <= Tap::MAX_WORDS, "it logs too many words")?;
            match table.get_mut(tap.instruction as usize) {
                Some(taps) => taps.push(number),
                None => {
                    require(tap.instruction == Tap::EVERYWHERE, "it names an unknown instruction")?;
                    table.iter_mut().for_each(|taps| taps.push(number));
                }
            }
        }
        Ok(table)
    }
}

impl Tap {
    pub const EVERYWHERE: u32 = u32::MAX;
    pub const MAX_WORDS: usize = 16;

    pub fn before(instruction: u32) -> Tap {
        Tap { instruction, moment: Moment::Before, tests: Vec::new(), log: Vec::new() }
    }
}

impl Moment {
    /// The memory in which an access of this kind makes a hit.
    pub fn watched(self, kind: AccessKind) -> Option<Span> {
        let Moment::Access { span, reads, writes } = self else { return None };
        let counts = reads && kind != AccessKind::Store || writes && kind != AccessKind::Load;
        (counts && span.len > 0).then_some(span)
    }
}

impl Test {
    pub fn within(word: Word, first: u32, last: u32) -> Test {
        Test { low: word, high: None, mask: u64::MAX, first: first.into(), last: last.into() }
    }

    pub fn holds(&self, value: u64) -> bool {
        (value & self.mask).wrapping_sub(self.first) <= self.last.wrapping_sub(self.first)
    }
}
