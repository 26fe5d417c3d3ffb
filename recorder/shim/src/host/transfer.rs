//! A copy that the program has asked for, in the one form that all of the driver's kinds can take.

use rewarp_driver::abi::{MEMORY_TYPE_ARRAY, Memcpy3D, Side3D};
use rewarp_trace::Rect;

use super::memory::Rows;

/// A call that the driver refuses may name any number.
const MAX_LAYERS: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Transfer(Memcpy3D);

/// One layer of a copy. An end in an array starts at 0.
#[derive(Clone, Copy)]
pub struct Layer {
    pub to: Rows,
    pub from: Rows,
}

impl Transfer {
    /// # Safety
    /// The program has given this copy to the driver, and so keeps its ends mapped until it has run.
    pub unsafe fn new(copy: impl Into<Memcpy3D>) -> Self {
        Transfer(copy.into())
    }

    /// `shadow` turns an end in an array into one in the shim's own copy of it, and is told whether that is written.
    pub fn in_shadows(self, mut shadow: impl FnMut(Side3D, bool) -> Option<Side3D>) -> Option<Self> {
        let mut end = |it: Side3D, is_to| {
            if it.memory_type == MEMORY_TYPE_ARRAY { shadow(it, is_to) } else { Some(it) }
        };
        Some(Transfer(Memcpy3D { to: end(self.0.to, true)?, from: end(self.0.from, false)?, ..self.0 }))
    }

    pub fn layers(&self) -> impl Iterator<Item = Layer> {
        let copy = &self.0;
        let end = |side: Side3D, z| {
            let (start, pitch) =
                if side.memory_type == MEMORY_TYPE_ARRAY { (0, 0) } else { copy.rows(side, z) };
            let pitch = if side.pitch == 0 && copy.height == 1 { 0 } else { pitch };
            // SAFETY: the promise of `new`. Shadows are mapped while their arrays live, and nothing is ever at 0.
            unsafe { Rows::new(Rect { start, width: copy.width, height: copy.height, pitch }) }
        };
        (0..copy.depth.min(MAX_LAYERS)).map(move |z| Layer { to: end(copy.to, z), from: end(copy.from, z) })
    }
}
