//! A bar, which is drawn only on a terminal, and a line of estimate if replay's way is long.

use std::collections::VecDeque;
use std::time::Instant;

use indicatif::ProgressBar;
use rewarp_replayer::Reached;

use crate::output::text::{count, tell};
use crate::session::bar_style;

/// The speed is measured for at least the first of these many seconds, and over no more than the second.
const WINDOW: (f64, f64) = (1.0, 10.0);
/// Fewer launches than this are measured for the longer time.
const FEW_LAUNCHES: (u64, f64) = (100, 3.0);
/// No estimate is told with fewer seconds left.
const WORTH_TELLING: f64 = 3.0;
/// An estimate is told again once it is off by this factor.
const TOLERANCE: f64 = 2.0;

pub struct Progress {
    bar: ProgressBar,
    began: Instant,
    first: u64,
    pace: Pace,
}

impl Progress {
    pub fn new(launch: u64) -> Self {
        let bar = ProgressBar::no_length().with_style(bar_style("launch {msg} {wide_bar} {prefix}"));
        Progress { bar, began: Instant::now(), first: launch, pace: Pace::default() }
    }

    pub fn reach(&mut self, reached: Reached, goal: u64) {
        let (launch, now) = (reached.launch, self.began.elapsed().as_secs_f64());
        self.first = self.first.min(launch);
        let (done, left) = (launch - self.first, goal.saturating_sub(launch));
        let seconds = self.pace.seconds_for(left, reached, now);
        self.bar.set_message(format!("{launch}/{goal}"));
        self.bar.set_prefix(seconds.map_or(String::new(), |seconds| format!("{seconds:.0} s left")));
        self.bar.set_length((done + left).max(1));
        self.bar.set_position(done);
        if let Some(seconds) = seconds.filter(|&seconds| self.pace.is_news(seconds, now)) {
            let estimate =
                format!("{} to replay, which will take about {seconds:.0} s", count(left, "more launch"));
            self.bar.suspend(|| tell(&estimate));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// Times are in seconds.
#[derive(Default)]
struct Pace {
    /// Oldest first, since replay last did something that it will not do again.
    samples: VecDeque<(Reached, f64)>,
    /// When the latest estimate was told, and what it said.
    told: Option<(f64, f64)>,
}

impl Pace {
    /// `None` until replay is in its stride. Restoring a checkpoint and loading a kernel's code each take as long as
    /// thousands of launches, and a stretch with new kernels, such as autotuning, says little of the loop after it.
    fn seconds_for(&mut self, left: u64, reached: Reached, now: f64) -> Option<f64> {
        let is_setting_out = self.samples.front().is_some_and(|(first, _)| reached.launch <= first.launch);
        let is_steady =
            |(last, _): &(Reached, f64)| last.kernels == reached.kernels && last.launch <= reached.launch;
        if is_setting_out || !self.samples.back().is_some_and(is_steady) {
            self.samples.clear();
        }
        self.samples.push_back((reached, now));
        while self
            .samples
            .get(1)
            .is_some_and(|&(next, then)| now - then >= WINDOW.1 && next.launch < reached.launch)
        {
            self.samples.pop_front();
        }
        let &(first, then) = self.samples.front()?;
        let (done, spent) = (reached.launch - first.launch, now - then);
        let least = if done < FEW_LAUNCHES.0 { FEW_LAUNCHES.1 } else { WINDOW.0 };
        (spent >= least).then(|| left as f64 * spent / done as f64)
    }

    /// Both estimates are taken from the time of the earlier, so that small errors near the end do not count.
    fn is_news(&mut self, seconds: f64, now: f64) -> bool {
        let is_off = |(then, said): (f64, f64)| {
            now - then >= WINDOW.1 && !(1.0 / TOLERANCE..TOLERANCE).contains(&((now - then + seconds) / said))
        };
        let is_news = seconds > WORTH_TELLING && self.told.is_none_or(is_off);
        if is_news {
            self.told = Some((now, seconds));
        }
        is_news
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each phase is its tenths of a second, and the launches and new kernels in each of those. Gives each estimate
    /// that is told, as a multiple of the time that was really left.
    fn errors(phases: &[(u64, u64, usize)]) -> Vec<f64> {
        let ticks: Vec<_> = phases
            .iter()
            .flat_map(|&(ticks, launches, kernels)| (0..ticks).map(move |_| (launches, kernels)))
            .collect();
        let (goal, mut pace, mut reached) =
            (ticks.iter().map(|tick| tick.0).sum::<u64>(), Pace::default(), Reached::default());
        let told = ticks.iter().zip(1..).filter_map(|(&(launches, kernels), tick)| {
            reached = Reached { launch: reached.launch + launches, kernels: reached.kernels + kernels };
            let (now, end) = (f64::from(tick) / 10.0, ticks.len() as f64 / 10.0);
            let seconds = pace.seconds_for(goal - reached.launch, reached, now)?;
            pace.is_news(seconds, now).then(|| (10.0 * seconds / (end - now)).round() / 10.0)
        });
        told.collect()
    }

    #[test]
    fn restoring_and_autotuning_do_not_count_towards_the_pace() {
        assert_eq!(errors(&[(200, 0, 0), (150, 12, 3), (110, 10_000, 0)]), [1.0]);
    }

    #[test]
    fn an_estimate_that_proves_wrong_is_put_right() {
        for (early, late) in [(100, 1000), (1000, 100)] {
            let errors = errors(&[(50, early, 0), (1000, late, 0)]);
            assert!(
                (2..=3).contains(&errors.len()) && (0.5..2.0).contains(&errors[errors.len() - 1]),
                "{errors:?}"
            );
        }
    }

    #[test]
    fn a_short_way_gets_no_estimate() {
        assert_eq!(errors(&[(35, 1000, 0)]), [0.0; 0]);
    }
}
