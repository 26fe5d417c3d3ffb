//! Arrays, textures and surfaces. Only the driver knows an array's layout, so each has a *shadow*: pinned
//! memory, far from the program's, with its elements in plain rows. To the trace the shadow is the array.

use std::collections::HashMap;

use rewarp_driver::abi::{Handle, MEMORY_TYPE_DEVICE, Memcpy3D, Side3D};
use rewarp_driver::{CallError, HostBuffer};
use rewarp_trace::{ContextId, Span, page};

use super::gpu::{Context, Gpu};
use super::log::Log;
use crate::real::{driver, relaxed};

const SHADOWS: Span = Span::new(rewarp_driver::addresses::ARRAY_SHADOWS, 1 << 40);

#[derive(Default)]
pub struct Arrays {
    /// Plain arrays, and the levels of mipmapped ones.
    levels: HashMap<Handle, Level>,
    pub mipmaps: HashMap<Handle, Vec<Handle>>,
}

struct Level {
    context: ContextId,
    extent: [u64; 3],
    _shadow: HostBuffer,
    span: Span,
    /// Once there has been a surface on it, any launch may write to it.
    is_surface: bool,
    is_stale: bool,
}

impl Arrays {
    pub fn forget_context(&mut self, context: ContextId) {
        self.levels.retain(|_, level| level.context != context);
        self.mipmaps.retain(|_, levels| levels.iter().all(|level| self.levels.contains_key(level)));
    }

    /// Turns an end of a copy that is in an array into one in its shadow.
    pub fn in_shadow(&mut self, side: Side3D, is_written: bool) -> Option<Side3D> {
        let level = self.levels.get_mut(&side.array)?;
        level.is_stale |= is_written;
        let ([pitch, height, _], device) = (level.extent, level.span.start);
        Some(Side3D { memory_type: MEMORY_TYPE_DEVICE, device, pitch, height, ..side })
    }

    /// Queues copies that bring the shadows of a context's arrays up to date. That context is the current one.
    fn copy_out(&mut self, context: ContextId, stream: Handle) -> Result<(), CallError> {
        let mut changed = self.levels.iter_mut().filter(|(_, level)| level.context == context);
        changed.try_for_each(|(&array, level)| {
            if !std::mem::take(&mut level.is_stale) && !level.is_surface {
                return Ok(());
            }
            driver().copy_3d(&Memcpy3D::out_of(array, level.extent, level.span.start), stream)
        })
    }

    /// [`Arrays::copy_out`] for all contexts, waiting for it.
    pub fn settle(&mut self, gpu: &mut Gpu, log: &mut Log) {
        let contexts: Vec<_> = gpu.contexts.all.iter().map(|it| (it.id, it.handle)).collect();
        for (id, handle) in contexts {
            if self.levels.values().any(|it| it.context == id && (it.is_stale || it.is_surface)) {
                let copied =
                    Context::run(handle, || driver().on_new_stream(|stream| self.copy_out(id, stream)));
                let _ = copied.inspect_err(|&error| gpu.own_call_failed(error, log));
            }
        }
    }

    /// Gives a plain array, or a level of a mipmapped one, its shadow.
    pub fn add_level(&mut self, array: Handle, context: ContextId) -> Option<Span> {
        let extent = driver().shape_of(array).ok()?.extent()?;
        let len: u64 = extent.iter().product();
        let span = Span::new(self.room(len), len);
        let pinned_len = span.rounded_out(page::SIZE).len as usize;
        let shadow = relaxed(|| HostBuffer::at(driver(), span.start, pinned_len)).ok()?;
        self.levels.insert(
            array,
            Level { context, extent, _shadow: shadow, span, is_surface: false, is_stale: true },
        );
        Some(span)
    }

    pub fn shadow_of(&self, array: Handle) -> Option<Span> {
        self.levels.get(&array).map(|level| level.span)
    }

    pub fn remove_level(&mut self, array: Handle) {
        relaxed(|| self.levels.remove(&array));
    }

    /// For a new texture or surface. It gives the start of the first level's shadow.
    pub fn bind(&mut self, array: Handle, is_surface: bool) -> Option<u64> {
        let first = self.mipmaps.get(&array).and_then(|levels| levels.first());
        let level = self.levels.get_mut(first.unwrap_or(&array))?;
        level.is_surface |= is_surface;
        Some(level.span.start)
    }

    /// The lowest room of this size.
    fn room(&self, len: u64) -> u64 {
        let mut taken: Vec<_> =
            self.levels.values().map(|level| level.span.rounded_out(page::SIZE)).collect();
        taken.sort_by_key(|span| span.start);
        taken
            .iter()
            .fold(SHADOWS.start, |start, span| if start + len <= span.start { start } else { span.end() })
    }
}
