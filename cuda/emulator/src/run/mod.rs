//! Running a launch: lanes make up warps, warps blocks, and blocks the grid.

mod access;
mod block;
mod context;
mod grid;
mod group;
mod log;
mod observe;
mod overlay;
mod parallel;
mod program;
mod spin;
mod transfer;
mod warp;

pub use access::{Address, SpaceAddress, Window};
pub use context::{CONSTANT, Context, LANES, Row, Source, Stop, Target, activity, lanes, lanes_where};
pub use grid::launch;
pub use group::STACK_OVERFLOW;
pub use observe::{Follower, Observer, Phase, Sight};
pub use parallel::Forecast;
pub use program::{Action, Barrier, Call, Callee, Collective, Control, Function, Op, Program, Reduction};
