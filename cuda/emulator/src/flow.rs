//! The order in which a divergent warp's paths run.
//!
//! Lanes at the lowest rank go first. Ranks follow the flow of control, with a loop's body before its
//! exits, so lanes wait where paths join, wherever the compiler has laid those paths out.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Bounds the work on a text with absurdly many nested loops; ranks are only a heuristic.
const MAX_LOOP_VISITS: usize = 1 << 26;

/// The rank of each instruction that can be reached from the first.
pub fn ranks(successors: &[Vec<usize>]) -> Vec<Option<u32>> {
    let finished = postorder(successors);
    // An edge that does not lead to an earlier finisher closes a loop.
    let forward = |from: usize, to: usize| finished[to] < finished[from];
    let mut predecessors = vec![Vec::new(); successors.len()];
    for from in (0..successors.len()).filter(|&from| finished[from].is_some()) {
        successors[from].iter().for_each(|&to| predecessors[to].push(from));
    }

    let (mut depth, mut latest_loop) = (vec![0u32; successors.len()], vec![usize::MAX; successors.len()]);
    let mut visits = 0;
    for head in 0..successors.len() {
        let mut work: Vec<_> =
            predecessors[head].iter().copied().filter(|&from| !forward(from, head)).collect();
        while let Some(node) = work.pop().filter(|_| visits < MAX_LOOP_VISITS) {
            visits += 1;
            if latest_loop[node] != head && finished[node] <= finished[head] {
                (latest_loop[node], depth[node]) = (head, depth[node] + 1);
                work.extend(predecessors[node].iter().filter(|_| node != head));
            }
        }
    }

    let count = |to: usize| predecessors[to].iter().filter(|&&from| forward(from, to)).count();
    let mut awaited: Vec<_> = (0..successors.len()).map(count).collect();
    let (mut ranks, mut next) = (vec![None; successors.len()], 0);
    let mut ready = BinaryHeap::from([(0, Reverse(0))]);
    while let Some((_, Reverse(node))) = ready.pop() {
        (ranks[node], next) = (Some(next), next + 1);
        for &to in successors[node].iter().filter(|&&to| forward(node, to)) {
            awaited[to] -= 1;
            if awaited[to] == 0 {
                ready.push((depth[to], Reverse(to)));
            }
        }
    }
    ranks
}

fn postorder(successors: &[Vec<usize>]) -> Vec<Option<u32>> {
    let (mut finished, mut seen) = (vec![None; successors.len()], vec![false; successors.len()]);
    let (mut path, mut next) = (vec![(0, successors[0].iter())], 0);
    seen[0] = true;
    while let Some((node, rest)) = path.last_mut() {
        match rest.find(|&&to| !seen[to]) {
            Some(&to) => {
                seen[to] = true;
                path.push((to, successors[to].iter()));
            }
            None => {
                (finished[*node], next) = (Some(next), next + 1);
                path.pop();
            }
        }
    }
    finished
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_loop_body_laid_out_last_ranks_before_the_exit() {
        let successors = [vec![1], vec![2, 3], vec![], vec![1], vec![2]];
        assert_eq!(super::ranks(&successors), [Some(0), Some(1), Some(3), Some(2), None]);
    }
}
