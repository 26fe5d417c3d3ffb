use std::sync::atomic::Ordering;

use rewarp_replayer::{Error, Part};
use rewarp_trace::Ending;
use rewarp_trace::history::{AccessKind, End, Outcome};

use crate::{BUFFER, Rig, index};

const SIGINT: i32 = 2;

pub fn a_killed_recording_shows_who_spins(level: &str) {
    let launches = [("bump", 4, 32, 9), ("stall", 8, 64, 5), ("bump", 4, 32, 9)];
    let session = &mut Rig::new(level, &launches, Ending::Signalled(SIGINT)).session;
    let hang = session.hang().unwrap().unwrap();
    let running: Vec<_> = hang.running.iter().map(|it| (it.block, it.threads, it.thread)).collect();
    assert_eq!((hang.launch, hang.finished, hang.not_started), (1, 6, 0));
    assert_eq!(running, [6, 7].map(|block| (index(block), 1, index(2))));
    assert_eq!(session.running(0).unwrap(), None);

    session.set_window_steps(100);
    let window = session.window(1, index(7), index(2), Part::Last, None).unwrap();
    let thread = &window.capture.history.threads[2];
    assert_eq!((&thread.end, &window.capture.outcome), (&End::TimedOut, &Outcome::Unfinished));
    assert!(thread.steps[window.lead as usize..].contains(&hang.running[1].instruction));
    let poll =
        thread.accesses.iter().rfind(|it| it.span.is_some_and(|span| span.start == BUFFER.start)).unwrap();
    assert_eq!((poll.kind, poll.value.unwrap()[0]), (AccessKind::Load, 5));
}

pub fn an_interrupt_is_survived(level: &str) {
    let launches = [("bump", 4, 32, 9), ("churn", 1, 1, u32::MAX)];
    let session = &mut Rig::new(level, &launches, Ending::Exited(0)).session;
    // The check of the first launch runs on into the second, until that is out of time.
    let (short, long) = (std::time::Duration::from_secs(2), std::time::Duration::from_secs(60));
    session.set_timeout(short);
    session.capture(0, index(0), index(0)).unwrap();
    session.set_timeout(long);
    let flag = session.interrupt_flag();
    let pressed = std::thread::spawn(move || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        flag.store(true, Ordering::Relaxed);
    });
    assert!(matches!(session.capture(1, index(0), index(0)), Err(Error::Interrupted)));
    pressed.join().unwrap();
    session.interrupt_flag().store(false, Ordering::Relaxed);
    session.set_timeout(short);
    assert_eq!(session.capture(0, index(3), index(5)).unwrap().outcome, Outcome::Identical);
}
