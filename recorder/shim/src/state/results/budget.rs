//! What results may cost. Times are in seconds since the recording began.

/// Of the disk's rate.
const SHARE_OF_DISK: f64 = 1.0 / 8.0;
const BURST_BYTES: f64 = (12 << 20) as f64;
/// Spans up to this size may use all of the budget, so that larger ones never crowd out a residual.
const SMALL_BYTES: u64 = 4096;
const MAX_BYTES: u64 = 4 << 20;
/// The first pause, how each grows on the last, and the longest.
const PAUSES: (f64, f64, f64) = (2.0, 4.0, 300.0);
/// Of the tail's time, what results that probably repeat may take; and how many seconds' worth of that in advance.
const FOR_DOUBTFUL: (f64, f64) = (0.25, 1.0);
/// Such results are taken from the start if a launch's cost less than this, and else once they have fitted for this long.
const TRIAL: (f64, f64) = (5e-6, 0.5);
/// The share of the time that studies may take, and how many seconds in advance: for kernels that have had a rounder, and
/// for the others.
const FOR_STUDIES: [(f64, f64); 2] = [(0.02, 2.0), (0.002, 0.5)];

/// An allowance that comes at a steady rate, and can be saved up to a limit.
#[derive(Default)]
pub struct Allowance {
    /// When all that has been spent is paid for.
    paid: f64,
}

impl Allowance {
    /// Spends nothing if that would take more than `advance` ahead of time.
    pub fn spend(&mut self, cost: f64, rate: f64, advance: f64, now: f64) -> bool {
        let paid = self.paid.max(now) + cost / rate;
        let is_affordable = paid - now <= advance / rate;
        if is_affordable {
            self.paid = paid;
        }
        is_affordable
    }

    /// For a cost that is known only afterwards.
    fn owe(&mut self, cost: f64, rate: f64, now: f64) {
        self.paid = self.paid.max(now) + cost / rate;
    }
}

/// Results with gaps are of little use, so what outran its budget rests, for longer each time.
#[derive(Default)]
pub struct Pause {
    until: f64,
    length: f64,
}

impl Pause {
    pub fn begin(&mut self, now: f64) {
        let (first, growth, longest) = PAUSES;
        self.length = (self.length * growth).clamp(first, longest);
        self.until = now + self.length;
    }

    pub fn is_on(&self, now: f64) -> bool {
        now < self.until
    }
}

/// For the tail's results that probably repeat. Their cost is counted whether or not they are taken, so that those which
/// cannot keep within it are never begun.
#[derive(Default)]
pub struct Doubtful {
    allowance: Allowance,
    fits_since: Option<f64>,
}

impl Doubtful {
    pub fn admits(&mut self, seconds: f64, share: f64, now: f64) -> bool {
        let rate = FOR_DOUBTFUL.0 * share;
        if !self.allowance.spend(seconds, rate, FOR_DOUBTFUL.1 * rate, now) {
            self.fits_since = None;
            return false;
        }
        now - *self.fits_since.get_or_insert(now) >= TRIAL.1 || seconds < TRIAL.0
    }
}

#[derive(Default)]
pub struct DiskBudget {
    allowance: Allowance,
    pause: Pause,
    /// During the pause, spans of this size and above stay off the disk.
    refused: u64,
}

impl DiskBudget {
    /// A span that is only guessed to be written gets less, and is no reason to pause.
    pub fn admits(&mut self, len: u64, is_learned: bool, now: f64, disk_rate: u64) -> bool {
        if len > MAX_BYTES || self.pause.is_on(now) && len >= self.refused {
            return false;
        }
        let share = match len {
            ..=SMALL_BYTES => 1.0,
            _ if is_learned => 0.75,
            _ => 0.5,
        };
        let is_admitted =
            self.allowance.spend(len as f64, SHARE_OF_DISK * disk_rate as f64, share * BURST_BYTES, now);
        if !is_admitted && is_learned && len > SMALL_BYTES {
            if !self.pause.is_on(now) {
                self.pause.begin(now);
            }
            self.refused = len;
        }
        is_admitted
    }
}

/// Sketches have a share of the disk to themselves, since one gap among them loses the rest of a run.
#[derive(Default)]
pub struct SketchBudget {
    disk: Allowance,
    /// As in [`FOR_STUDIES`], with the index of the one that the latest study draws on.
    studies: ([Allowance; 2], usize),
    pause: Pause,
}

impl SketchBudget {
    pub fn admits(&mut self, len: u64, now: f64, disk_rate: u64) -> bool {
        self.disk.spend(len as f64, SHARE_OF_DISK * disk_rate as f64, BURST_BYTES, now)
    }

    pub fn admits_study(&mut self, is_promising: bool, now: f64) -> bool {
        let (allowances, index) = &mut self.studies;
        *index = usize::from(!is_promising);
        let (share, advance) = FOR_STUDIES[*index];
        !self.pause.is_on(now) && allowances[*index].spend(0.0, share, advance, now)
    }

    /// The GPU has stood idle between these times. Waiting for it to get there cost nothing.
    pub fn studied(&mut self, began: f64, now: f64) {
        let (allowances, index) = &mut self.studies;
        allowances[*index].owe(now - began, FOR_STUDIES[*index].0, now);
    }

    /// The GPU did not fall idle.
    pub fn study_failed(&mut self, now: f64) {
        self.pause.begin(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a second's launches, one every 200 µs, have their results taken.
    fn admitted(seconds: f64) -> usize {
        let mut doubtful = Doubtful::default();
        (0..5000).filter(|&step| doubtful.admits(seconds, 0.1, f64::from(step) * 200e-6)).count()
    }

    #[test]
    fn doubtful_results_that_cannot_fit_are_never_begun() {
        assert_eq!([admitted(200e-6), admitted(1e-6)], [0, 5000]);
    }
}
