//! Finds the number of streams that moves the heap by a given gap. It moves in whole blocks, and never back.

use super::BLOCK;

/// With driver 580 on an H100. Where it is otherwise, more tries are needed.
const USUAL_BYTES_PER_STREAM: u64 = 50_500;
const MOST_TRIES: u32 = 12;
/// They take about 20 s to make.
const MOST_STREAMS: u64 = 100_000;

pub struct Search {
    gap: u64,
    tries: u32,
    count: u64,
    /// The most streams that are known to be too few, and the fewest that are known to be too many.
    too_few: u64,
    too_many: u64,
}

impl Search {
    /// The first try has no streams.
    pub fn new(gap: u64) -> Self {
        Search { gap, tries: 0, count: 0, too_few: 0, too_many: MOST_STREAMS }
    }

    /// Given how far the last try moved the heap. `None` if that was right, or if no other is worth making.
    pub fn next_try(&mut self, moved: u64) -> Option<u64> {
        if moved < self.gap {
            self.too_few = self.count;
        } else {
            self.too_many = self.count;
        }
        self.tries += 1;
        if moved == self.gap || self.tries > MOST_TRIES || self.too_many <= self.too_few + 1 {
            return None;
        }
        // Both aim at the middle of a block's worth of streams.
        let guess = match self.count {
            0 => (self.gap + BLOCK / 2) / USUAL_BYTES_PER_STREAM,
            count => count.saturating_mul(self.gap + BLOCK / 2) / (moved + BLOCK / 2),
        };
        let is_between = self.too_few < guess && guess < self.too_many;
        self.count = if is_between { guess } else { self.too_few.midpoint(self.too_many) };
        Some(self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many contexts it takes, and where the heap ends up, with a driver that moves it so.
    fn run(gap: u64, moved_by: impl Fn(u64) -> u64) -> (u32, u64) {
        let (mut search, mut tries, mut moved) = (Search::new(gap), 1, 0);
        while let Some(count) = search.next_try(moved) {
            (tries, moved) = (tries + 1, moved_by(count));
        }
        (tries, moved)
    }

    #[test]
    fn every_gap_is_found_whatever_a_stream_takes() {
        for (bytes, first) in [(50_534, 5), (16 << 10, 0), (32 << 10, 60), (64 << 10, 1), (300 << 10, 3)] {
            for gap in (0..500).map(|blocks| blocks * BLOCK) {
                let (tries, moved) = run(gap, |count| (count + first) * bytes / BLOCK * BLOCK);
                assert_eq!(moved, gap, "{bytes} bytes a stream");
                assert!(bytes != 50_534 || tries <= 2, "{tries} tries for {gap}");
            }
        }
    }

    #[test]
    fn it_ends_where_streams_move_nothing_or_overshoot() {
        assert_eq!(run(0, |_| unreachable!()), (1, 0));
        assert!(run(BLOCK, |_| 0).0 <= MOST_TRIES + 1);
        assert!(run(BLOCK, |_| 8 * BLOCK).0 <= MOST_TRIES + 1);
    }
}
