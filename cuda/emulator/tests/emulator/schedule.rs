//! Progress, determinism and time.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use rewarp_emulator::{Ending, Options};
use rewarp_trace::history::End;

use crate::rig::{OUT, Rig, index, probing};

fn seeded(seed: u64, threads: usize) -> Options<'static> {
    Options { seed, threads, ..Options::default() }
}

#[test]
fn threads_that_wait_for_each_other_make_progress() {
    for rig in Rig::each_build("cooperation.cu") {
        for seed in [0, 1] {
            assert_eq!(rig.results("spin_lock", [5, 70], seeded(seed, 0))[..2], [0, 350]);
            assert_eq!(rig.results("backward_chain", [12, 64], seeded(seed, 0))[0], 112);
        }
    }
}

#[test]
fn the_clock_does_not_jump_while_a_block_works() {
    for rig in Rig::each_build("cooperation.cu") {
        assert_eq!(rig.results("watched_scan", [2, 1], Options::default()), [1, 1, 1]);
    }
}

#[test]
fn the_seed_alone_decides_the_order() {
    for rig in Rig::each_build("cooperation.cu") {
        let tickets = |options| rig.results("tickets", [40, 256], options);
        assert_eq!(tickets(seeded(1, 1)), tickets(seeded(1, 4)));
        assert_eq!(tickets(seeded(1, 1)), tickets(Options { seed: 1, ..probing(3) }));
        assert_ne!(tickets(seeded(1, 1)), tickets(seeded(2, 1)));
        assert!(tickets(seeded(0, 4))[1..].is_sorted());
    }
}

#[test]
fn more_cores_change_nothing_even_in_a_race() {
    for kernel in ["independent", "racing"] {
        let outcomes = [1, 3].map(|threads| {
            Rig::each_build("cooperation.cu").map(|rig| {
                let report = rig.launch(kernel, [200, 100], &[OUT], seeded(0, threads));
                (report.ending, report.instructions, report.clock, rig.ints(OUT, 20_000))
            })
        });
        assert!(outcomes[0] == outcomes[1], "{kernel}");
        assert!(outcomes[0][0].3 == outcomes[0][1].3 && outcomes[0][0].3[19_999] != 0, "{kernel}");
    }
}

#[test]
fn launches_on_two_threads_see_each_other() {
    for rig in Rig::each_build("cooperation.cu") {
        std::thread::scope(|scope| {
            scope.spawn(|| rig.launch("wait_for_flag", [1, 1], &[OUT], Options::default()));
            rig.launch("set_flag", [1, 1], &[OUT], Options::default());
        });
        assert_eq!(rig.ints(OUT, 2), [41, 42]);
    }
}

#[test]
fn an_endless_kernel_stops_at_its_limit_or_when_cancelled() {
    let [rig, _] = Rig::each_build("cooperation.cu");
    let limited = Options { time_limit: Some(Duration::from_millis(20)), ..probing(0) };
    let report = rig.launch("wait_for_flag", [1, 1], &[OUT], limited);
    assert_eq!((report.ending, &report.history.unwrap().threads[0].end), (Ending::TimedOut, &End::TimedOut));
    let cancelled = Options { cancel: Some(&AtomicBool::new(true)), ..Options::default() };
    let limited = Options { probe: None, ..limited };
    for options in [limited, cancelled] {
        assert_eq!(rig.launch("endless", [1 << 30, 64], &[OUT], options).ending, Ending::TimedOut);
    }
}

#[test]
fn a_deadlock_ends_the_launch() {
    for rig in Rig::each_build("cooperation.cu") {
        let report = rig.launch("crossed_barriers", [2, 64], &[OUT], probing(1));
        assert_eq!(report.ending, Ending::Deadlocked { block: index(0) });
        let history = report.history.unwrap();
        assert!(
            history
                .threads
                .iter()
                .all(|t| history.code.instructions[*t.steps.last().unwrap() as usize].barrier)
        );
    }
}
