//! Expressions, and what the debugger shows of a saved history.

use std::cell::RefCell;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rewarp_debugger::{Debugger, Error, Format, StopConditions, WatchKind};
use rewarp_replayer::{LaunchSpec, Options, Session};

use crate::fixture;

/// An interrupted session starts no worker, so it knows only what the trace has saved.
fn open(path: &Path) -> Result<Debugger, Error> {
    let options = Options { device: None, timeout: Duration::from_secs(1), notify: Box::new(|_| {}) };
    let session = Session::open(path, options)?;
    session.interrupt_flag().store(true, Ordering::Relaxed);
    Debugger::open(session, Some(&LaunchSpec::Number(0)))
}

fn steps(debugger: &Debugger) -> u64 {
    debugger.capture().history.threads[0].steps.len() as u64
}

pub fn look_around(path: &Path) {
    let Ok(mut debugger) = open(path) else { return };
    for quarter in 0..4 {
        let _ = debugger.go_to_step(0, Default::default(), steps(&debugger) * quarter / 3 * 99 / 100);
        let _ = (debugger.registers(), debugger.threads(), debugger.listing(None), debugger.spin());
        debugger.raw_arguments();
        for frame in 0..debugger.frame_count().min(4) {
            let _ = debugger.frame(frame).map(|frame| frame.signature());
            let _ = (debugger.arguments(frame), debugger.locals(frame));
        }
    }
}

/// Each is halfway through its kernel.
fn debuggers() -> [Debugger; 3] {
    ["walk_classes-debug", "walk_numbers-debug", "walk_memory-debug"].map(|name| {
        let mut debugger = open(&fixture(name)).unwrap();
        debugger.go_to_step(0, Default::default(), steps(&debugger) / 2).unwrap();
        debugger.select_frame(debugger.frame_count() - 1).unwrap();
        debugger
    })
}

pub fn expression(input: &[u8]) -> bool {
    thread_local!(static DEBUGGERS: RefCell<[Debugger; 3]> = RefCell::new(debuggers()));
    let text = &String::from_utf8_lossy(input);
    let is_accepted = |debugger: &mut Debugger| {
        let _ = (debugger.peek(text, Format::Natural), debugger.peek(text, Format::Hexadecimal));
        let _ = (debugger.locate(text), debugger.find_line(text).map(drop), debugger.type_definition(text));
        if let Ok(number) = debugger
            .add_watchpoint(text, WatchKind::Change, false, StopConditions::default())
            .map(|it| it.number)
        {
            debugger.delete_breakpoint(number).unwrap();
        }
        debugger.type_name(text).is_ok()
    };
    DEBUGGERS.with_borrow_mut(|debuggers| debuggers.each_mut().map(is_accepted).contains(&true))
}

pub fn expression_seeds() -> Vec<Vec<u8>> {
    let general = [
        "1 + 2 * 3 / 4 % 5 - 0x6ul << 07 >> 0b1",
        "1.5e3f > 2. || 'a' <= '\\n' && !0 ? ~1 ^ 2 | 3 & 4 : -5 != +6",
        "sizeof(unsigned long long) + sizeof threadIdx.x",
        "static_cast<double>(blockDim.x) == (const float)$R0",
        "*(short (*)[2][3])$arg0",
        "((char *)$arg0)[1]@4",
        "reinterpret_cast<int **>($pc) - 1",
    ];
    let mut seeds = Vec::from(general.map(String::from));
    for mut debugger in debuggers() {
        let frame = debugger.frame_count() - 1;
        for variables in [debugger.arguments(frame), debugger.locals(frame)] {
            for (name, _) in variables.unwrap().values {
                let uses = [name.clone(), format!("*&{name}"), format!("{name}[1]")];
                let members = debugger.names_in(&name).into_iter().map(|member| format!("{name}.{member}"));
                seeds.extend(uses.into_iter().chain(members));
            }
        }
    }
    seeds.into_iter().map(String::into_bytes).filter(|seed| expression(seed)).collect()
}
