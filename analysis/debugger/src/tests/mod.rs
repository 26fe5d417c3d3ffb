//! Tests on histories that are written out by hand, and on ones from the emulator.

mod emulated;
mod expressions;
mod machine;
mod memory;
mod stepping;

use std::rc::Rc;
use std::sync::Arc;

use rewarp_trace::history::*;
use rewarp_trace::{Dim3, KernelId, Launch, Span, StreamId, Variable};

use crate::breakpoints::breakpoint::Breakpoints;
use crate::breakpoints::matcher::{BreakpointMatcher, Report};
use crate::error::Result;
use crate::expression::{Environment, Evaluator, Values, parse};
use crate::history::block::Block;
use crate::history::memory::{Memory, Outside};
use crate::history::program::Program;
use crate::history::timeline::{Point, Timeline};
use crate::movement::stepping::Movement;
use crate::values::source::View;
use crate::{Direction, Format, Motion, Stop, StopConditions};

const WINDOWS: Windows = Windows { shared: Span::new(1 << 40, 1 << 24), local: Span::new(2 << 40, 1 << 24) };

fn instruction(function: u32, offset: u32, text: &str) -> Instruction {
    let barrier = text.starts_with("BAR");
    Instruction { function, offset, text: text.into(), writes: Vec::new(), clobbers: Vec::new(), barrier }
}

/// One function, with no debug information.
fn machine_code(texts: &[&str]) -> Code {
    Code {
        form: Form::Sass { sm: 90 },
        image: Vec::new(),
        registers: Vec::new(),
        functions: vec![Function { name: "kernel".into(), container: "kernel".into() }],
        instructions: (0..).zip(texts).map(|(index, text)| instruction(0, index * 16, text)).collect(),
    }
}

fn thread(steps: &[u32]) -> Thread {
    Thread { steps: steps.to_vec(), ..Thread::default() }
}

fn changes(pairs: &[(u32, u32)]) -> Vec<Change> {
    pairs.iter().map(|&(step, value)| Change { step, value }).collect()
}

/// Block 0 of `blocks`, with two warps. The threads that are not given have no steps.
fn block(code: Code, blocks: u32, given: Vec<(usize, Thread)>) -> Result<Block> {
    let mut threads = vec![Thread::default(); 64];
    given.into_iter().for_each(|(rank, thread)| threads[rank] = thread);
    let memory = Excerpt { address: 0x1000, bytes: vec![7; 16] };
    launched(History { code, windows: WINDOWS, threads }, blocks, Vec::new(), memory, Vec::new())
}

fn launched(
    history: History,
    blocks: u32,
    parameters: Vec<u8>,
    memory: Excerpt,
    variables: Vec<Variable>,
) -> Result<Block> {
    let launch = Launch {
        kernel: KernelId(0),
        stream: StreamId(0),
        grid: Dim3::new(blocks, 1, 1),
        block: Dim3::new(32, history.threads.len() as u32 / 32, 1),
        shared_bytes: 0,
        parameters,
        cooperative: false,
        cluster: None,
    };
    let (fidelity, outcome) = (Fidelity::Recorded, Outcome::Identical);
    let capture =
        Capture { launch: 0, block: Dim3::default(), history, fidelity, outcome, memory: vec![memory] };
    let program = Program::new(&capture.history.code, variables)?;
    Block::new(Rc::new(program), Arc::new(capture), launch, None)
}

struct NoDevice;

impl Outside for NoDevice {
    fn before(&mut self, _: Span) -> Result<Vec<u8>, crate::history::memory::Gap> {
        Err(crate::history::memory::Gap { read: Vec::new(), cause: "no device".to_owned() })
    }
}

fn with_memory<T>(block: &Block, rank: usize, step: u32, work: impl FnOnce(Memory) -> T) -> T {
    work(Memory::new(block.thread(rank), step, &mut NoDevice))
}

fn with_matcher<T>(
    block: &Block,
    set: &mut Breakpoints,
    work: impl FnOnce(&mut BreakpointMatcher) -> T,
) -> T {
    work(&mut BreakpointMatcher::new(block, set, (&mut NoDevice, &Values::default()), &mut Report::default()))
}

/// One movement from the innermost frame shown and the selected one.
fn travel(
    timeline: Timeline,
    from: (Point, Point),
    motion: Motion,
    direction: Direction,
    set: &mut Breakpoints,
) -> (Point, Stop) {
    let mut journey = Movement::new(timeline, from, motion, direction);
    let end = with_matcher(timeline.block, set, |matcher| journey.walk(timeline, from.0.step, matcher));
    end.unwrap().unwrap_or((timeline.edge(direction), direction.running_out()))
}

/// The text of a value or of an error, in a frame of the stack whose top is at `step`.
fn print(block: &Block, rank: usize, (step, frame): (u32, Point), text: &str, format: Format) -> String {
    let (timeline, values, outside) = (block.thread(rank), &Values::default(), &mut NoDevice);
    let mut view = View::new(timeline, (step, frame.step), outside);
    let names = Environment { program: block, scopes: &timeline.place(frame).scopes, values, fixed: &[] };
    let mut evaluator = Evaluator::new(&mut view, names);
    let value = parse(text, &block.info).and_then(|expression| evaluator.evaluate(&expression));
    value.map_or_else(|error| error.to_string(), |value| evaluator.show(value, format).1)
}

#[test]
fn a_history_that_points_outside_itself_is_refused() {
    let complaint = |code, thread| block(code, 1, vec![(0, thread)]).err().unwrap().to_string();
    assert!(complaint(machine_code(&["EXIT"]), thread(&[1])).contains("no instruction"));
    let mut code = machine_code(&["EXIT"]);
    code.instructions[0].writes.push(0);
    assert!(complaint(code, thread(&[0])).contains("register"));
    let unsorted = Thread { call_depth: changes(&[(2, 1), (1, 0)]), ..thread(&[0; 3]) };
    assert!(complaint(machine_code(&["EXIT"]), unsorted).contains("out of order"));
}

#[test]
fn damaged_debug_information_leaves_the_instructions() {
    let code = Code { image: b"not a cubin".to_vec(), ..machine_code(&["EXIT"]) };
    let block = block(code, 1, vec![(0, thread(&[0]))]).unwrap();
    assert!(block.info_error.is_some());
    assert_eq!(block.places(0)[0].line, None);
}
