//! The first kernel that is tried: a loop, shared memory and a barrier, in a grid of several blocks.

use rewarp_driver::abi::Handle;
use rewarp_driver::{Driver, Shape};
use rewarp_replayer::{Part, Session, Watched};
use rewarp_trace::history::{AccessKind, Capture, End, Fidelity, Outcome, Space};
use rewarp_trace::{Dim3, Span};

use super::require;
use crate::Result;

pub const BLOCKS: u32 = 4;
pub const THREADS: u32 = 64;
const ROUNDS: u32 = 100;
/// The thread that is looked at.
pub const BLOCK: Dim3 = Dim3::new(2, 0, 0);
pub const THREAD: Dim3 = Dim3::new(37, 0, 0);

/// What a thread computes, round by round.
fn sequence(number: u32) -> impl Iterator<Item = u32> {
    let next = |x: &u32| Some(x.wrapping_mul(3).wrapping_add(1));
    std::iter::successors(Some(number), next).skip(1).take(ROUNDS as usize)
}

fn stored_by(number: u32) -> [u8; 4] {
    sequence(number ^ (THREADS - 1)).last().unwrap_or_default().to_le_bytes()
}

/// In the recorded program.
pub fn launch(driver: &Driver) -> Result<()> {
    let module = driver.load_module(include_bytes!("sample.ptx"))?;
    let (function, (results, len)) =
        (driver.function(module, "sample")?, driver.variable(module, "results")?);
    driver.launch(function, Shape::linear(BLOCKS, THREADS), Handle::NULL, &ROUNDS.to_le_bytes())?;
    let is_right = driver.read(results, len)?.into_iter().eq((0..BLOCKS * THREADS).flat_map(stored_by));
    require(is_right, || "the kernel's results are wrong".into())
}

pub fn replay(session: &mut Session) -> Result<String> {
    match session.replay(None)?.fidelity {
        Fidelity::Recorded | Fidelity::Verified => {
            Ok("its results are bit-identical at the recorded addresses".into())
        }
        Fidelity::Replayed(why) | Fidelity::Diverged(why) => Err(why.into()),
    }
}

/// Where the thread that is looked at stores its result.
fn place(session: &Session) -> Result<Span> {
    let mut variables = session.trace().catalog().modules.iter().flat_map(|module| &module.variables);
    let results =
        variables.find(|variable| variable.name == "results").ok_or("the trace lacks a variable")?;
    Ok(Span::new(results.span.start + 4 * u64::from(BLOCK.x * THREADS + THREAD.x), 4))
}

/// The thread's last steps store the right value in the right place, and the probes changed no result.
fn require_ending(capture: &Capture, place: Span) -> Result<()> {
    require(capture.outcome == Outcome::Identical, || format!("with probes: {:?}", capture.outcome))?;
    let thread = &capture.history.threads[THREAD.x as usize];
    let store = thread.accesses.iter().rfind(|it| (it.kind, it.space) == (AccessKind::Store, Space::Global));
    let found = store.and_then(|it| Some((it.span?, *it.value?.first_chunk()?)));
    let expected = (place, stored_by(BLOCK.x * THREADS + THREAD.x));
    require(thread.end == End::Exited && found == Some(expected), || {
        format!("the history ends as {:?} with the store {found:?}, not {expected:?}", thread.end)
    })
}

pub fn step(session: &mut Session) -> Result<String> {
    let capture = session.capture(0, BLOCK, THREAD)?;
    require_ending(&capture, place(session)?)?;
    for (number, thread) in (BLOCK.x * THREADS..).zip(&capture.history.threads) {
        let mut logged = thread.values.iter();
        let has_all = sequence(number).all(|value| logged.any(|&logged| logged == value));
        require(has_all, || format!("the history of thread {number} lacks values that it computed"))?;
    }
    let steps: usize = capture.history.threads.iter().map(|thread| thread.steps.len()).sum();
    Ok(format!("{steps} logged steps hold the right values, and the probes change no result"))
}

pub fn search(session: &mut Session) -> Result<String> {
    let found = session.accesses(0, Watched { span: place(session)?, reads: false, writes: true })?;
    let writers: Vec<_> = found.hits.iter().map(|hit| (hit.block, hit.thread)).collect();
    require(writers == [(BLOCK, THREAD)], || format!("a word with one writer has these: {writers:?}"))?;
    Ok("the one thread of the grid that wrote a word is found".into())
}

pub fn windows(session: &mut Session) -> Result<String> {
    session.set_window_steps(ROUNDS);
    let window = session.window(0, BLOCK, THREAD, Part::Last, None)?;
    require_ending(&window.capture, place(session)?)?;
    require(window.first_step > 0, || "the last window begins at the first step".into())?;
    Ok("the end of a long thread is reached".into())
}
