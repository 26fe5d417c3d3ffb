//! Looks at the thread that is making a launch. Nothing here waits for another of the program's threads.

pub mod nvtx;
pub mod python;
pub mod stacks;
pub mod unwind;

/// In characters. Longer names and paths are cut.
const MAX_TEXT: usize = 512;

fn text_of(codes: impl Iterator<Item = u32>) -> String {
    codes.take(MAX_TEXT).map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}
