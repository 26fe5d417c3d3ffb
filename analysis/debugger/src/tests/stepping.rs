use super::*;
use crate::Direction::{Forward, Reverse};
use crate::breakpoints::matcher::Origin;

/// `kernel` calls `twice`, has `inner` inlined in its line 12, and calls the toolkit in line 13.
const PTX: &str = r#".version 8.0 .target sm_80
    .file 1 "/src/a.cu"
    .file 2 "/cuda/bin/../include/atomics.h"
    .entry kernel() {
        .loc 1 10 0 nop;
        .loc 1 11 0 nop; call; nop;
        .loc 1 12 0
        .loc 1 2 0, function_name .debug_str, inlined_at 1 12 0 nop;
        .loc 1 3 0, function_name .debug_str, inlined_at 1 12 0 nop;
        .loc 1 12 0 nop;
        .loc 1 13 0 nop; call;
        .loc 1 14 0 ret;
    }
    .func twice() { .loc 1 6 0 nop; .loc 1 7 0 ret; }
    .func atomic() { .loc 2 100 0 nop; .loc 2 101 0 ret; }
    .section .debug_str { .b8 105, 110, 110, 101, 114, 0 }"#;

fn program() -> Block {
    let functions = [("kernel", 10), ("twice", 2), ("atomic", 2)];
    let instructions = (0..)
        .zip(functions)
        .flat_map(|(function, (_, len))| (0..len).map(move |ordinal| instruction(function, ordinal, "nop")));
    let code = Code {
        form: Form::Ptx,
        image: PTX.into(),
        registers: Vec::new(),
        functions: functions.map(|(name, _)| Function { name: name.into(), container: name.into() }).into(),
        instructions: instructions.collect(),
    };
    let whole = Thread {
        call_depth: changes(&[(3, 1), (5, 0), (11, 1), (13, 0)]),
        active_lanes: changes(&[(0, 0b101)]),
        ..thread(&[0, 1, 2, 10, 11, 3, 4, 5, 6, 7, 8, 12, 13, 9])
    };
    let threads = vec![(0, whole.clone()), (1, thread(&[0, 9])), (2, whole)];
    block(code, 1, threads).unwrap()
}

fn at(step: u32, level: usize) -> Point {
    Point { step, level }
}

fn line(block: &Block, point: Point) -> u32 {
    block.thread(0).place(point).line.unwrap().number
}

/// Where one motion stops, over and over, until the thread's steps run out.
fn stops(
    block: &Block,
    from: Point,
    motion: Motion,
    direction: Direction,
    set: &mut Breakpoints,
) -> Vec<Point> {
    let next = |&point: &Point| match travel(block.thread(0), (point, point), motion, direction, set) {
        (_, Stop::End | Stop::Start) => None,
        (point, _) => Some(point),
    };
    std::iter::successors(Some(from), next).collect()
}

fn breakpoints(block: &Block, locations: &[&str]) -> Breakpoints {
    let mut set = Breakpoints::default();
    for location in locations {
        set.add(block.find_target(location, 0, block.places(0)[0].line).unwrap(), StopConditions::default());
    }
    set
}

#[test]
fn stepping_back_visits_the_same_lines_as_stepping_on() {
    let (block, none) = (program(), &mut Breakpoints::default());
    for (motion, lines) in
        [(Motion::Step, &[11, 6, 7, 12, 2, 3, 13, 14][..]), (Motion::Next, &[11, 12, 13, 14])]
    {
        let mut forward = stops(&block, block.thread(0).first_line(), motion, Forward, none);
        assert_eq!(forward.iter().map(|&point| line(&block, point)).collect::<Vec<_>>(), lines);
        forward.reverse();
        assert_eq!(stops(&block, forward[0], motion, Reverse, none), forward);
    }
}

#[test]
fn movement_starts_from_the_selected_frame() {
    let block = program();
    let (in_toolkit, caller) = (at(12, 0), at(10, 0));
    let go = |selected, motion, direction| {
        travel(block.thread(0), (in_toolkit, selected), motion, direction, &mut Breakpoints::default()).0
    };
    assert_eq!(go(caller, Motion::Next, Reverse), at(9, 0));
    assert_eq!(go(caller, Motion::Step, Reverse), at(9, 0));
    assert_eq!(line(&block, go(in_toolkit, Motion::Step, Reverse)), 100);
    assert_eq!(go(caller, Motion::NextInstruction, Reverse), caller);
}

#[test]
fn finish_leaves_real_and_inlined_calls_both_ways() {
    let block = program();
    let finish = |from, direction| {
        travel(block.thread(0), (from, from), Motion::Finish, direction, &mut Breakpoints::default()).0
    };
    assert_eq!([finish(at(3, 0), Forward), finish(at(4, 0), Reverse)], [at(5, 0), at(2, 0)]);
    assert_eq!([finish(at(6, 1), Forward), finish(at(7, 1), Reverse)], [at(8, 0), at(6, 0)]);
}

#[test]
fn breakpoints_stop_once_a_line_and_inside_calls_that_are_passed_over() {
    let block = program();
    let set = &mut breakpoints(&block, &["10", "a.cu:4", "12", "inner", "*atomic+1"]);
    let hits = [at(1, 0), at(3, 0), at(6, 0), at(6, 1), at(12, 0)];
    assert_eq!(stops(&block, at(0, 0), Motion::Continue, Forward, set)[1..], hits);
    assert!(stops(&block, at(13, 0), Motion::Continue, Reverse, set)[1..].iter().rev().eq(&hits));
    assert_eq!(
        travel(block.thread(0), (at(1, 0), at(1, 0)), Motion::Next, Forward, set),
        (at(3, 0), Stop::Breakpoint(2))
    );
}

#[test]
fn another_threads_hit_is_found_unless_it_was_made_together() {
    let block = program();
    let set = &mut breakpoints(&block, &["twice"]);
    let mut next = |rank, step| {
        let origin = Some(Origin { rank, step, level: 0, is_hit: false });
        let hit = with_matcher(&block, set, |matcher| matcher.next_hit(&block, origin, Forward, 0).unwrap());
        hit.map(|hit| (hit.rank, hit.step, hit.numbers))
    };
    assert_eq!([next(1, 0), next(0, 3)], [Some((0, 3, vec![1])), None]);
}

#[test]
fn a_place_that_the_code_lacks_is_refused() {
    let block = program();
    for (location, complaint) in [
        ("15", "no code at or after line 15"),
        ("b.cu:1", "no source file"),
        ("thrice", "no function"),
        ("*99", "0x63"),
    ] {
        let error = block.find_target(location, 0, block.places(0)[0].line).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}
