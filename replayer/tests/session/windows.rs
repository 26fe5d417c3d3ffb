use std::collections::BTreeMap;

use rewarp_replayer::{Part, Window};
use rewarp_trace::Ending;
use rewarp_trace::history::{AccessKind, End, Form, Outcome};

use crate::{Rig, index};

const THREAD: u32 = 33;

/// All that a debugger can show of a thread before a step.
#[derive(Debug, Default, PartialEq)]
struct State {
    /// The instruction that each call is at, outermost first.
    stack: Vec<u32>,
    /// By depth of call, in PTX.
    registers: BTreeMap<(usize, u32), Vec<u32>>,
    memory: BTreeMap<(u8, u64), u8>,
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
        state.registers.retain(|&(owner, _), _| owner <= depth);
        for &register in code.instructions[at as usize].writes.iter().filter(|_| step < end) {
            let value = values.by_ref().take(code.registers[register as usize].words()).collect();
            state.registers.insert((if code.form == Form::Ptx { depth } else { 0 }, register), value);
        }
    }
    for store in thread.accesses.iter().filter(|it| it.step < end && it.kind != AccessKind::Load) {
        let (span, value) = (store.span.unwrap(), store.value.unwrap());
        state.memory.extend((span.start..span.end()).map(|address| (store.space as u8, address)).zip(value));
    }
    state.lanes = thread.active_lanes.iter().rfind(|it| it.step <= end).unwrap().value;
    state
}

pub fn a_window_shows_the_state_that_the_whole_thread_has(level: &str) {
    let session = &mut Rig::new(level, &[("churn", 2, 40, 100)], Ending::Exited(0)).session;
    let whole = session.window(0, index(1), index(THREAD), Part::Last, None).unwrap();
    let len = whole.capture.history.threads[THREAD as usize].steps.len() as u64;
    assert!(len > 5000 && (whole.lead, whole.first_step) == (0, 0));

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
            assert_eq!(state(&window, step), state(&whole, step), "{part:?}, step {step}");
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
