//! Which launch of one run stands for which of the other.

use super::{Both, Run};

/// A place in both runs. Cut `2 * n` is just before pair `n`, and the next one is just after it.
pub type Cut = u64;

#[derive(Default)]
pub struct Launches {
    /// Stretches in which both runs count up: the first pair's number, and its launches.
    stretches: Vec<(u64, Both<u64>)>,
    pub count: u64,
}

impl Launches {
    pub fn push(&mut self, launches: Both<u64>) {
        if self.stretches.is_empty() || self.of(self.count) != launches {
            self.stretches.push((self.count, launches));
        }
        self.count += 1;
    }

    /// There must be a pair.
    pub fn of(&self, pair: u64) -> Both<u64> {
        let (first, launches) = self.stretches[self.stretches.partition_point(|it| it.0 <= pair) - 1];
        launches.map(|it| it + (pair - first))
    }

    /// How many pairs come before a launch.
    pub fn before(&self, run: Run, launch: u64) -> u64 {
        let index = self.stretches.partition_point(|it| it.1[run] <= launch);
        let end = self.stretches.get(index).map_or(self.count, |it| it.0);
        self.stretches[..index]
            .last()
            .map_or(0, |(first, launches)| end.min(first + (launch - launches[run])))
    }

    pub fn pair_of(&self, run: Run, launch: u64) -> Option<u64> {
        Some(self.before(run, launch)).filter(|&pair| pair < self.count && self.of(pair)[run] == launch)
    }

    /// The cut after the last pair.
    pub fn end(&self) -> Cut {
        after_pairs(self.count)
    }
}

pub fn after_pairs(count: u64) -> Cut {
    (2 * count).saturating_sub(1)
}
