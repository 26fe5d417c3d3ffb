//! Pairs two sequences of calls that are mostly the same, looking only a bounded way ahead.

use std::collections::VecDeque;

use super::{Both, Run};

/// The longest stretch that only one run may have.
const MAX_SKIP: usize = 8192;
/// The same where both have calls of their own, or where no stretch ends.
const MAX_MIXED: usize = 64;
/// So many calls must be alike for the runs to have met again.
const CONFIRMING: usize = 16;
/// So many repeats of a call are told from it by their details.
const MAX_REPEATS: usize = 4;
/// Where it is not known how many calls each run must give. Otherwise a loop would slip by a turn for one more pair.
const SKIP_COST: i32 = 2;
/// A queue that is shorter than this has all the rest of its run.
pub const LOOKAHEAD: usize = MAX_SKIP + CONFIRMING;

/// Each field tells more than the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub kind: u8,
    /// Of its kernel, or its size.
    pub name: u64,
    /// Of its shape and its parameters, without their pointers.
    pub details: u64,
}

impl Key {
    fn is_like(self, other: Key) -> bool {
        (self.kind, self.name) == (other.kind, other.name)
    }

    /// Calls of one kind that stand in each other's place are paired too, if nothing better is.
    fn score(self, other: Key) -> i32 {
        i32::from(self.kind == other.kind) + 3 * i32::from(self.is_like(other)) + i32::from(self == other)
    }
}

/// What to take from the front of the queues: a call of one run, or with `None` one of each.
pub type Move = Option<Run>;

/// At least one move, unless both are empty. `surplus` is how many more launches A has left than B.
pub fn next_moves(keys: Both<&VecDeque<Key>>, surplus: i64, moves: &mut Vec<Move>) {
    let Both { a, b } = keys;
    let (Some(&first), Some(&other)) = (a.front(), b.front()) else {
        return moves.extend(Run::BOTH.into_iter().filter(|&run| !keys[run].is_empty()).map(Some));
    };
    let longer = if surplus > 0 { Run::A } else { Run::B };
    let skipping = |run, own: usize, others| if run == Run::A { (own, others) } else { (others, own) };
    let meet = |(i, j): (usize, usize), count, is_same: fn(Key, Key) -> bool| {
        let Some((left, others)) = a.len().checked_sub(i).zip(b.len().checked_sub(j)) else { return false };
        // In a loop the last call or two of a run are like many others, so reaching them must not skip most of its rest.
        let (ending, rest) = if left < others { (a.len(), left) } else { (b.len(), others) };
        (left == others || rest >= count || rest > 0 && 2 * rest >= ending)
            && a.range(i..).zip(b.range(j..)).take(count).all(|(&a, &b)| is_same(a, b))
    };
    if first.is_like(other) {
        // A loop may have one more turn, in which only the parameters show.
        let is_equal = |skips| meet(skips, MAX_REPEATS, |a, b| a == b);
        let most = if first == other || is_equal((1, 1)) { 0 } else { surplus.unsigned_abs() as usize };
        return match (1..=most.min(MAX_REPEATS)).find(|&count| is_equal(skipping(longer, count, 0))) {
            Some(count) => moves.extend(std::iter::repeat_n(Some(longer), count)),
            None => moves.push(None),
        };
    }
    let mixed = (1..=MAX_MIXED).flat_map(|all| (0..=all).map(move |others| (all - others, others)));
    let one_sided = (MAX_MIXED..=MAX_SKIP).flat_map(|all| [(all, 0), (0, all)]);
    let mut skips = mixed.chain(one_sided).map(|(own, others)| skipping(longer, own, others));
    match skips.find(|&skips| meet(skips, CONFIRMING, Key::is_like)) {
        Some(lens) => align(keys, lens, 0, moves),
        None => {
            align(keys, (a.len().min(MAX_MIXED), b.len().min(MAX_MIXED)), SKIP_COST, moves);
            // The later moves were chosen with too little in view.
            moves.truncate(moves.len().div_ceil(2));
        }
    }
}

/// The moves with the best score for so many calls of each queue. Skips after the last pair cost nothing.
fn align(
    Both { a, b }: Both<&VecDeque<Key>>,
    (rows, columns): (usize, usize),
    skip_cost: i32,
    moves: &mut Vec<Move>,
) {
    let mut best = vec![vec![0; columns + 1]; rows + 1];
    for (i, j) in (0..rows).rev().flat_map(|i| (0..columns).rev().map(move |j| (i, j))) {
        best[i][j] =
            (best[i + 1][j + 1] + a[i].score(b[j])).max(best[i + 1][j].max(best[i][j + 1]) - skip_cost);
    }
    let (mut i, mut j) = (0, 0);
    while i < rows || j < columns {
        let score = if i < rows && j < columns { a[i].score(b[j]) } else { 0 };
        let next = match () {
            () if score > 0 && best[i][j] == best[i + 1][j + 1] + score => None,
            () if j == columns || i < rows && best[i][j] == best[i + 1][j] - skip_cost => Some(Run::A),
            () => Some(Run::B),
        };
        (i, j) = (i + usize::from(next != Some(Run::B)), j + usize::from(next != Some(Run::A)));
        moves.push(next);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A letter is a kernel, whose case is a detail. The answer has `=` for a pair, and else the run.
    fn aligned(a: &str, b: &str) -> String {
        let key = |it: char| Key { kind: 0, name: it.to_ascii_lowercase().into(), details: it.into() };
        let (mut queues, mut text) =
            (Both { a, b }.map(|it| VecDeque::from_iter(it.chars().map(key))), String::new());
        while !(queues.a.is_empty() && queues.b.is_empty()) {
            let mut moves = Vec::new();
            next_moves(queues.as_ref(), queues.a.len() as i64 - queues.b.len() as i64, &mut moves);
            for only in moves {
                Run::BOTH
                    .into_iter()
                    .filter(|&it| only != Some(it.other()))
                    .for_each(|it| _ = queues[it].pop_front());
                text += &only.map_or("=".into(), |it| it.to_string());
            }
        }
        text
    }

    #[test]
    fn added_missing_and_replaced_calls_are_found_in_loops() {
        assert_eq!(aligned("fgfgfg", "fgxfgfg"), "==B====");
        assert_eq!(aligned("fgfgfg", "fggfgfg"), "==B====");
        assert_eq!(aligned("fghfghfgh", "fghfhfgh"), "====A====");
        assert_eq!(aligned("fgfgfg", "fgfxfg"), "======");
        assert_eq!(aligned("fgfgfg", "fgf"), "===AAA");
        assert_eq!(aligned("ffffg", "ffFffg"), "==B===");
        assert_eq!(aligned("ffffg", "ffFfg"), "=====");
    }

    #[test]
    fn a_long_stretch_or_a_call_in_every_turn_is_skipped() {
        let (turns, warming) = ("fgh".repeat(100), "wf".repeat(1000));
        assert_eq!(aligned(&turns, &format!("{warming}{turns}")), "B".repeat(2000) + &"=".repeat(300));
        assert_eq!(aligned(&turns, &"fgxh".repeat(100)), "==B=".repeat(100));
    }
}
