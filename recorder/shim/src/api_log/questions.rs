//! A thread that polls gets the same answers again and again. Those are only counted, so polling takes no lock and
//! no room in the trace. A rerun keeps the same memory of answers, and so knows what a count stands for.

use std::cell::RefCell;

use rewarp_driver::Status;
use rustc_hash::FxHashMap;

use super::operation::{CallArgs, Operation, Subject};

const MAX_REMEMBERED: usize = 1 << 14;

thread_local! {
    static OWN: RefCell<Questions> = RefCell::default();
}

#[derive(Clone, Copy, PartialEq)]
pub struct Answer {
    pub status: Status,
    pub results: [u64; 2],
}

/// Those that the thread has asked since its last call of another kind, apart from launches.
#[derive(Default)]
pub struct Questions {
    answers: FxHashMap<(&'static str, Subject), Answer>,
    /// Since the last call that is in the trace.
    pub repeats: u64,
    /// In a rerun: how long the thread has polled for more than the recording accounts for.
    pub overtime: std::time::Duration,
    pub last_poll: Option<std::time::Instant>,
}

/// A thread that is exiting has no memory of answers.
pub fn with_own<T>(mut action: impl FnMut(&mut Questions) -> T) -> T {
    OWN.try_with(|own| action(&mut own.borrow_mut())).unwrap_or_else(|_| action(&mut Questions::default()))
}

fn subject(args: CallArgs) -> Option<(&'static str, Subject)> {
    if let Operation::Question { subject, .. } = args.operation {
        Some((args.function, subject))
    } else {
        None
    }
}

impl Questions {
    pub fn last_answer(&self, args: CallArgs) -> Option<Answer> {
        self.answers.get(&subject(args)?).copied()
    }

    /// For a stream or event that took the handle of an earlier one in the recording, and does not now.
    pub fn answer_to_like(&self, args: CallArgs) -> Option<Answer> {
        self.answers.iter().find(|((function, _), _)| *function == args.function).map(|(_, &answer)| answer)
    }

    /// The call is in the trace. Gives the repeats that came before it.
    pub fn note(&mut self, args: CallArgs, answer: Answer) -> u64 {
        if subject(args).is_none() || self.answers.len() == MAX_REMEMBERED {
            self.answers.clear();
        }
        self.answers.extend(subject(args).map(|subject| (subject, answer)));
        std::mem::take(&mut self.repeats)
    }
}
