//! A fatal signal or `_exit`, whose handler may take no lock. It leaves the saving to the tending thread, and waits.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rewarp_trace::TriggerCause;

use crate::wait::within;

/// For the tending thread to begin, which needs the lock; and in all.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(45));

static STATE: AtomicU8 = AtomicU8::new(DISARMED);
const DISARMED: u8 = 0;
const ARMED: u8 = 1;
const BEGUN: u8 = 2;
/// The causes that can be asked for, each with its state.
const ASKED: [(TriggerCause, u8); 2] = [(TriggerCause::Signal, 3), (TriggerCause::FailingExit, 4)];

fn advance(from: u8, to: u8) -> bool {
    STATE.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
}

/// There is now something to save.
pub fn arm() {
    advance(DISARMED, ARMED);
}

/// It also lets a waiting handler go on.
pub fn disarm() {
    STATE.store(DISARMED, SeqCst);
}

/// Safe in a signal's handler: it allocates nothing and takes no lock.
pub fn request(cause: TriggerCause) {
    let Some(&(_, asked)) = ASKED.iter().find(|(known, _)| *known == cause) else { return };
    if advance(ARMED, asked) && within(PATIENCE.0, || STATE.load(SeqCst) != asked) {
        within(PATIENCE.1, || STATE.load(SeqCst) != BEGUN);
    }
}

pub fn take_request() -> Option<TriggerCause> {
    ASKED.into_iter().find(|&(_, asked)| advance(asked, BEGUN)).map(|(cause, _)| cause)
}
