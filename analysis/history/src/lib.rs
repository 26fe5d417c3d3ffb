//! One block's history, indexed by thread, by time and by address. The debugger and `origin` both read histories
//! through it, so they agree on what a register holds and on which access came first.
//!
//! A history comes from a trace, which may be damaged. [`Program::new`] and [`Block::new`] check it once, and
//! everything else then indexes into it without checking.

mod accesses;
mod barriers;
mod block;
mod order;
mod program;
mod registers;
mod timeline;

pub use accesses::{AccessId, AccessIndex};
pub use block::Block;
pub use order::WARP_SIZE;
pub use program::{Program, Programs};
pub use registers::Write;
pub use timeline::{Activation, Timeline};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the history is damaged: {0}")]
pub struct Damaged(pub &'static str);

fn require(holds: bool, complaint: &'static str) -> Result<(), Damaged> {
    holds.then_some(()).ok_or(Damaged(complaint))
}
