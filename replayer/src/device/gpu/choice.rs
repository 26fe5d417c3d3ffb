//! Which GPU replay takes, of several. A worker then sees only that one, because the driver keeps low addresses for
//! each visible GPU: with more of them than the recording had, those would cover its pools and virtual memory.

use rewarp_driver::Driver;
use rewarp_trace::Trace;

use crate::Error;

pub const VISIBLE_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";
/// A GPU with this much of its memory free is taken to be nobody's.
const IDLE_PERCENT: u64 = 90;

/// Fails with [`Error::SeveralGpus`] unless the process sees just one.
pub fn require_one(driver: &Driver, trace: &Trace) -> Result<(), Error> {
    let (count, visible) = (driver.device_count()?, std::env::var(VISIBLE_VARIABLE).ok());
    if count <= 1 || visible.as_ref().is_some_and(|list| !list.contains(',')) {
        return Ok(());
    }
    let recorded = trace.catalog().device.as_ref().map(|device| device.sm);
    let fits = |ordinal| driver.architecture(ordinal).ok() == recorded;
    let ordinal = choose(count, fits, |ordinal| driver.memory_of(ordinal).ok());
    Err(Error::SeveralGpus(name_of(ordinal, visible.as_deref())))
}

/// Of the GPUs that fit, or else of all: the first that is idle, or else the one with most room. `memory` gives the free
/// and total bytes of one that can be used. It is slow, so it is asked no more than is needed.
fn choose(count: i32, fits: impl Fn(i32) -> bool, mut memory: impl FnMut(i32) -> Option<(u64, u64)>) -> i32 {
    let any_fits = (0..count).any(&fits);
    let mut best = None;
    for ordinal in (0..count).filter(|&ordinal| !any_fits || fits(ordinal)) {
        let room = memory(ordinal);
        if room.is_some_and(|(free, total)| free >= total / 100 * IDLE_PERCENT) {
            return ordinal;
        }
        let free = room.map(|(free, _)| free);
        if best.is_none_or(|(_, most)| free > most) {
            best = Some((ordinal, free));
        }
    }
    best.map_or(0, |(ordinal, _)| ordinal)
}

/// The value of [`VISIBLE_VARIABLE`] that leaves this one of the GPUs that are `visible` now.
fn name_of(ordinal: i32, visible: Option<&str>) -> String {
    let listed = visible.and_then(|list| list.split(',').nth(ordinal as usize));
    listed.map_or_else(|| ordinal.to_string(), |name| name.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each GPU is whether it fits, and its free share if it can be used. Gives the choice, and those that were asked.
    fn choice(gpus: &[(bool, Option<u64>)]) -> (i32, Vec<i32>) {
        let mut asked = Vec::new();
        let memory = |ordinal: i32| {
            asked.push(ordinal);
            gpus[ordinal as usize].1.map(|free| (free, 100))
        };
        (choose(gpus.len() as i32, |ordinal| gpus[ordinal as usize].0, memory), asked)
    }

    #[test]
    fn an_idle_gpu_of_the_recorded_architecture_is_taken() {
        let gpus = [(false, Some(99)), (true, Some(40)), (true, None), (true, Some(98)), (true, Some(99))];
        assert_eq!(choice(&gpus), (3, vec![1, 2, 3]));
    }

    #[test]
    fn with_none_idle_the_emptiest_is_taken() {
        assert_eq!(choice(&[(true, None), (true, Some(10)), (true, Some(60)), (false, Some(99))]).0, 2);
        assert_eq!(choice(&[(false, Some(10)), (false, Some(60))]).0, 1);
        assert_eq!(choice(&[(false, Some(99)), (true, None), (true, None)]).0, 1);
    }

    #[test]
    fn the_choice_stays_among_the_gpus_that_the_user_may_use() {
        assert_eq!(name_of(1, None), "1");
        assert_eq!(name_of(1, Some("6, 4,5")), "4");
        assert_eq!(name_of(0, Some("GPU-8932f937,GPU-1c0d")), "GPU-8932f937");
    }
}
