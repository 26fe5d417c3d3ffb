//! Variables of machine code from an H100, as a window and a search get them.

use rewarp_replayer::{Hit, Word};
use rewarp_trace::Trace;

use super::*;
use crate::breakpoints::device_condition::{Plan, Site};

fn saved(name: &str) -> Block {
    let trace = Trace::open(&rewarp_toolkit::workspace().join(format!("tests/fixtures/{name}.rwp"))).unwrap();
    let capture = Arc::new(trace.saved_capture(0, Dim3::default()).unwrap().unwrap());
    let program = Rc::new(Program::new(&capture.history.code, Vec::new()).unwrap());
    Block::new(program, capture, trace.launch(0).unwrap().unwrap().1, None).unwrap()
}

#[test]
fn a_search_is_asked_for_the_words_that_hold_a_variable() {
    let block = saved("walk_memory-debug");
    let (timeline, values, mut lines) = (block.thread(5), &Values::default(), 0);
    for step in (0..timeline.len()).filter(|&step| timeline.beginnings(step).line == 0) {
        let (frame, instruction) = (Point { step, level: 0 }, timeline.index(step));
        let names =
            Environment { program: &block, scopes: &timeline.place(frame).scopes, values, fixed: &[] };
        let site = Site { names, launch: block.launch(), instruction };
        for name in ["t", "width"] {
            let Ok(value) = print(&block, 5, (step, frame), name, Format::Natural).parse::<u64>() else {
                continue;
            };
            let condition = parse(&format!("{name} == {value}"), &block.info).unwrap();
            let plans = Plan::all(&condition, site, &mut NoDevice).unwrap().unwrap();
            let read = |word: &Word| match *word {
                Word::Register { index, .. } => {
                    timeline.register(&block.code().registers[index as usize].name, step).unwrap_or(0) as u32
                }
                _ => panic!("{name} is in a register"),
            };
            let passes = |plan: &Plan| {
                let (block, thread, words) =
                    (Dim3::default(), Dim3::new(5, 0, 0), plan.log.iter().map(read).collect());
                let hit = Hit { tap: 0, instruction, block, thread, words, access: None, arrival: 0 };
                plan.tests.iter().all(|test| (test.first..=test.last).contains(&read(&test.low).into()))
                    && plan.may_hold(site, &hit, &mut NoDevice, None)
            };
            assert!(plans.iter().any(passes), "{name} at step {step}");
            assert!(
                name != "t" || plans.iter().all(|plan| plan.tests.len() == 1),
                "the device tests t at step {step}"
            );
            lines += 1;
        }
    }
    assert!(lines > 20, "{lines}");
}

#[test]
fn a_window_has_each_variable_that_is_still_needed_and_no_wrong_one() {
    let (whole, mut window, mut known) = (saved("walk_calls-debug"), saved("walk_calls-debug"), Vec::new());
    let timeline = whole.thread(0);
    for step in (1..timeline.len()).filter(|&step| timeline.beginnings(step).line != usize::MAX) {
        window.history.lead = step;
        for frame in timeline.stack(timeline.innermost(step)) {
            for variable in timeline.place(frame).scopes.iter().flat_map(|&scope| whole.info.variables(scope))
            {
                let [truth, seen] =
                    [&whole, &window].map(|it| print(it, 0, (step, frame), &variable.name, Format::Natural));
                // A compiler may give a variable its register a little before the assignment.
                assert!(
                    seen == truth || seen.starts_with('<') || truth.starts_with('<'),
                    "{} at {step}: {seen}, not {truth}",
                    variable.name
                );
                known.extend((variable.name == "n").then_some(seen == truth));
            }
        }
    }
    assert!(known.len() > 10 && known.iter().all(|&is_known| is_known), "{known:?}");
}
