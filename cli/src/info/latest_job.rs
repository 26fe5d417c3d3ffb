//! Which of a folder's traces are of its latest job. A smaller job, or one whose ranks do not all reach the GPU, replaces
//! only some of the traces of the job before it.

use std::time::{Duration, SystemTime};

use rewarp_trace::{Invocation, Job, Trace};

/// How long after one rank has ended another of the same job may still begin: if their launcher has named the job, and
/// if each only has a recorder of its own.
const SKEW_IN_NAMED_JOB: Duration = Duration::from_secs(600);
const SKEW: Duration = Duration::from_secs(5);

/// When a process ran, and in which job.
pub struct Lifetime {
    began: SystemTime,
    ended: SystemTime,
    invocation: Option<Invocation>,
}

impl Lifetime {
    /// `None` for a trace with no times.
    pub fn of(trace: &Trace) -> Option<Self> {
        let (catalog, invocation) = (trace.catalog(), trace.invocation().ok().flatten());
        let time = |micros| SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(micros));
        let first_call = catalog.program.as_ref().map(|it| it.started.saturating_mul(1_000_000));
        let began = time(invocation.as_ref().map(|it| it.began).or(first_call)?)?;
        let ended = match catalog.ending {
            Some(_) => catalog.clock.and_then(time).unwrap_or(began),
            None if rewarp_recorder::is_being_recorded(trace) => SystemTime::now(),
            None => trace.path().metadata().and_then(|it| it.modified()).ok()?,
        };
        Some(Lifetime { began, ended: ended.max(began), invocation })
    }

    fn job(&self) -> Option<&Job> {
        self.invocation.as_ref()?.job.as_ref()
    }

    /// `later` began no earlier than this.
    fn is_of_same_job(&self, later: &Lifetime) -> bool {
        let skew = match (self.job(), later.job()) {
            _ if self.began == later.began => return true,
            (Some(one), Some(other)) if one.ranks != other.ranks || one.id != other.id => return false,
            (Some(job), Some(_)) if job.has_recorder_per_rank => {
                if job.id.is_some() {
                    SKEW_IN_NAMED_JOB
                } else {
                    SKEW
                }
            }
            // An older trace tells only when its process first used the GPU.
            _ if later.invocation.is_none() => SKEW,
            _ => Duration::ZERO,
        };
        later.began.duration_since(self.ended).unwrap_or_default() <= skew
    }
}

/// For each, whether it is known to be of an earlier job than the one that began last.
pub fn left_over(lifetimes: &[Option<&Lifetime>]) -> Vec<bool> {
    let mut known: Vec<_> =
        lifetimes.iter().enumerate().filter_map(|(index, it)| Some((index, (*it)?))).collect();
    known.sort_by_key(|(_, lifetime)| std::cmp::Reverse(lifetime.began));
    let (mut is_left_over, mut latest_job) = (vec![false; lifetimes.len()], Vec::new());
    for (index, lifetime) in known {
        if latest_job.is_empty() || latest_job.iter().rev().any(|&later| lifetime.is_of_same_job(later)) {
            latest_job.push(lifetime);
        } else {
            is_left_over[index] = true;
        }
    }
    is_left_over
}
