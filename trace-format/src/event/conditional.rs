//! A graph's conditional node. The host never learns what its bodies ran, so the trace has them as a small
//! program, which replay runs. Their kernels have no launch numbers: they count as part of the launch before.

use serde::{Deserialize, Serialize};

use crate::{Event, Launch, Rect, Span, StreamId};

/// The conditions, as memory that the program never sees. A trace that has any maps it.
pub const CONDITIONS: Span = Span::new(0x2dc0_0000_0000, 64 << 10);

/// The word that holds a `CUgraphConditionalHandle`'s value.
pub fn place_of(condition: u64) -> Span {
    Span::new(CONDITIONS.start + condition.wrapping_mul(4) % CONDITIONS.len, 4)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Launch(Launch),
    Copy {
        to: Rect,
        from: Rect,
    },
    Fill {
        to: Rect,
        value: u32,
        element_size: u8,
    },
    /// Goes on at this index, or at the end if there is no such step.
    Jump(u32),
    /// Jumps if the condition's being `value` is `is_equal`.
    JumpIf {
        condition: u64,
        value: u32,
        is_equal: bool,
        to: u32,
    },
}

impl Step {
    /// The event that does the same, unless it is a jump.
    pub fn work(&self, stream: StreamId) -> Option<Event> {
        match *self {
            Step::Launch(ref launch) => Some(Event::Launch(launch.clone())),
            Step::Copy { to, from } => Some(Event::Copy { to, from, stream }),
            Step::Fill { to, value, element_size } => Some(Event::Fill { to, value, element_size, stream }),
            Step::Jump(_) | Step::JumpIf { .. } => None,
        }
    }
}
