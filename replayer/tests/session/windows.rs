use std::collections::BTreeMap;

use rewarp_replayer::{Part, Window};
use rewarp_trace::Ending;
use rewarp_trace::history::{AccessKind, End, Form, Outcome, Space};

use crate::searches::code_addresses;
use crate::{Rig, index};

const THREAD: u32 = 33;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    /// In PTX each depth of call has its own.
    Register {
        depth: usize,
        index: u32,
        word: usize,
    },
    Memory {
        space: u8,
        address: u64,
    },
}

/// All that a debugger can show of a thread before a step.
#[derive(Default)]
struct State {
    /// The instruction that each call is at, outermost first.
    stack: Vec<u32>,
    words: BTreeMap<Place, u32>,
    lanes: u32,
}

fn state(window: &Window, step: u64) -> State {
    let history = &window.capture.history;
    let (code, thread) = (&history.code, &history.threads[THREAD as usize]);
    let (end, mut values) = (window.lead + (step - window.first_step) as u32, thread.values.iter().copied());
    let mut state = State::default();
    for (step, &at) in (0..=end).zip(&thread.steps) {
        let depth = thread.call_depth.iter().rfind(|it| it.step <= step).map_or(0, |it| it.value as usize);
        assert!(depth <= state.stack.len(), "a call is missing");
        state.stack.truncate(depth);
        state.stack.push(at);
        state
            .words
            .retain(|place, _| matches!(*place, Place::Register { depth: owner, .. } if owner <= depth));
        let depth = if code.form == Form::Ptx { depth } else { 0 };
        for &index in code.instructions[at as usize].writes.iter().filter(|_| step < end) {
            let words = (0..code.registers[index as usize].words()).map(|word| Place::Register {
                depth,
                index,
                word,
            });
            state.words.extend(words.zip(values.by_ref()));
        }
    }
    for store in thread.accesses.iter().filter(|it| it.step < end && it.kind != AccessKind::Load) {
        let words = store
            .span
            .unwrap()
            .pieces(4)
            .map(|it| Place::Memory { space: store.space as u8, address: it.start });
        state
            .words
            .extend(words.zip(store.value.unwrap().as_chunks().0.iter().map(|it| u32::from_le_bytes(*it))));
    }
    state.lanes = thread.active_lanes.iter().rfind(|it| it.step <= end).unwrap().value;
    state
}

pub fn a_window_shows_the_state_that_the_whole_thread_has(level: &str) {
    let session = &mut Rig::new(level, &[("churn", 2, 40, 100)], Ending::Exited(0)).session;
    let whole = session.window(0, index(1), index(THREAD), Part::Last, None).unwrap();
    let len = whole.capture.history.threads[THREAD as usize].steps.len() as u64;
    assert!(len > 5000 && (whole.lead, whole.first_step) == (0, 0));
    let addresses = code_addresses(&whole.capture.history, THREAD as usize);

    session.set_window_steps(200);
    let mut left = None;
    let middles = (1..8).map(|part| Part::Around(len * part / 8));
    for part in [Part::First, Part::Around(199)]
        .into_iter()
        .chain(middles)
        .chain([Part::Last, Part::Around(len - 200)])
    {
        let window = session.window(0, index(1), index(THREAD), part, left.as_ref()).unwrap();
        let thread = &window.capture.history.threads[THREAD as usize];
        let end = window.first_step + thread.steps.len() as u64 - u64::from(window.lead);
        assert!(!window.disagrees && window.capture.outcome == Outcome::Identical, "{part:?}");
        assert!(window.lead < 1000 && (200..=201).contains(&(end - window.first_step)), "{part:?}");
        match part {
            Part::First => assert_eq!((window.first_step, &thread.end), (0, &End::LogFull)),
            Part::Around(step) => assert_eq!((window.first_step, &thread.end), (step - 100, &End::LogFull)),
            Part::Last => assert_eq!((end, &thread.end), (len, &End::Exited)),
        }
        for step in [window.first_step, window.first_step + 77, end - 1] {
            let [ours, theirs] = [&window, &whole].map(|it| state(it, step));
            assert_eq!(
                (ours.stack, ours.lanes, ours.words.len()),
                (theirs.stack, theirs.lanes, theirs.words.len())
            );
            for (place, value) in theirs.words.iter().filter(|(_, value)| !addresses.contains(value)) {
                assert_eq!(ours.words.get(place), Some(value), "{part:?}, step {step}: {place:?}");
            }
        }
        left = Some(window);
    }
}

pub fn runs_that_differ_are_not_joined(level: &str) {
    let session =
        &mut Rig::new(level, &[("scale", 128, 64, 1), ("churn", 2, 40, 100)], Ending::Exited(0)).session;
    session.set_window_steps(1000);
    // The same thread of another block takes the same branches, and loads other values.
    let other = session.window(1, index(0), index(THREAD), Part::Around(2000), None).unwrap();
    for part in [Part::Around(2499), Part::Last] {
        assert!(session.window(1, index(1), index(THREAD), part, Some(&other)).unwrap().disagrees);
        assert!(!session.window(1, index(0), index(THREAD), part, Some(&other)).unwrap().disagrees);
    }
}

pub fn the_end_of_millions_of_steps_is_reached(level: &str) {
    let rounds = if level == "-G" { 8_000 } else { 40_000 };
    let session =
        &mut Rig::new(level, &[("churn", 1, 2, rounds), ("bump", 1, 1, 0)], Ending::Exited(0)).session;
    session.set_window_steps(1 << 16);
    let window = session.window(0, index(0), index(1), Part::Last, None).unwrap();
    let thread = &window.capture.history.threads[1];
    assert!(window.first_step > 1_000_000 && thread.steps.len() < 70_000, "{}", window.first_step);
    assert_eq!((&thread.end, &window.capture.outcome), (&End::Exited, &Outcome::Identical));
    let store = thread.accesses.iter().rfind(|it| it.space == Space::Global).unwrap();
    assert_eq!(session.read(1, store.span.unwrap()).unwrap(), store.value.unwrap()[..4]);
}
