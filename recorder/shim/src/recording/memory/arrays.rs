//! Arrays, textures and surfaces. Only the driver knows an array's layout, so each has a *shadow*: pinned
//! memory, far from the program's, with its elements in plain rows. To the trace the shadow is the array.

use std::collections::HashMap;

use rewarp_driver::abi::{
    ArrayShape, Handle, MEMORY_TYPE_ARRAY, MEMORY_TYPE_DEVICE, Memcpy3D, Resource, ResourceView, Sampler,
    Side3D,
};
use rewarp_driver::{CallError, HostBuffer};
use rewarp_trace::{ContextId, Event, MemoryKind, Object, Origin, Span, Texture, TextureId, page};

use crate::interpose::driver;
use crate::recording::Recording;

const SHADOWS: Span = Span::new(rewarp_driver::addresses::ARRAY_SHADOWS, 1 << 40);

#[derive(Default)]
pub struct Arrays {
    /// Plain arrays, and the levels of mipmapped ones.
    levels: HashMap<Handle, Level>,
    mipmaps: HashMap<Handle, Vec<Handle>>,
}

struct Level {
    context: ContextId,
    extent: [u64; 3],
    shadow: HostBuffer,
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
        if side.memory_type != MEMORY_TYPE_ARRAY {
            return Some(side);
        }
        let level = self.levels.get_mut(&side.array)?;
        level.is_stale |= is_written;
        let ([pitch, height, _], device) = (level.extent, level.span.start);
        Some(Side3D { memory_type: MEMORY_TYPE_DEVICE, device, pitch, height, ..side })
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

impl Recording {
    /// `levels` is `None` for a plain array.
    pub fn create_array(&mut self, handle: Handle, shape: ArrayShape, levels: Option<u32>) {
        if !self.enter_context() {
            return;
        }
        let arrays = match levels {
            // The driver makes at least one level, and no more than the size allows.
            Some(count) => {
                (0..count.max(1)).map_while(|level| driver().level_of(handle, level).ok()).collect()
            }
            None => vec![handle],
        };
        let spans: Vec<_> = arrays.iter().map_while(|&array| self.add_level(array)).collect();
        if spans.len() < arrays.len() {
            arrays.into_iter().for_each(|array| self.destroy_array(array));
            return self.unsupported("an array that is sparse, has a video format or is too large to copy");
        }
        self.arrays.mipmaps.extend(levels.map(|_| (handle, arrays)));
        self.settle_arrays();
        self.log_contents(&spans, Origin::Leftover);
        let ArrayShape { size, format, channels, flags } = shape;
        let array =
            rewarp_trace::Array { size, format, channels, flags, mipmapped: levels.is_some(), levels: spans };
        self.log.event(Event::Object(Object::Array(array)));
    }

    fn add_level(&mut self, array: Handle) -> Option<Span> {
        let (context, extent) = (self.contexts.active()?.id, driver().shape_of(array).ok()?.extent()?);
        let len: u64 = extent.iter().product();
        let span = Span::new(self.arrays.room(len), len);
        let pinned_len = span.rounded_out(page::SIZE).len as usize;
        let shadow = crate::recording::relaxed(|| HostBuffer::at(driver(), span.start, pinned_len)).ok()?;
        let level = Level { context, extent, shadow, span, is_surface: false, is_stale: true };
        self.arrays.levels.insert(array, level);
        self.map_region(span, MemoryKind::Array);
        self.note_allocation(span, MemoryKind::Array);
        Some(span)
    }

    pub fn destroy_array(&mut self, handle: Handle) {
        for array in self.arrays.mipmaps.remove(&handle).unwrap_or_else(|| vec![handle]) {
            if let Some(start) = self.arrays.levels.get(&array).map(|level| level.shadow.address()) {
                self.free(start);
                crate::recording::relaxed(|| self.arrays.levels.remove(&array));
            }
        }
    }

    /// Queues copies that bring the shadows of a context's arrays up to date. That context is the current one.
    pub(crate) fn copy_arrays_out(&mut self, context: ContextId, stream: Handle) -> Result<(), CallError> {
        let mut changed = self.arrays.levels.iter_mut().filter(|(_, level)| level.context == context);
        changed.try_for_each(|(&array, level)| {
            if !std::mem::take(&mut level.is_stale) && !level.is_surface {
                return Ok(());
            }
            driver().copy_3d(&Memcpy3D::out_of(array, level.extent, level.span.start), stream)
        })
    }

    /// [`Recording::copy_arrays_out`] for all contexts, waiting for it.
    pub(crate) fn settle_arrays(&mut self) {
        let contexts: Vec<_> = self.contexts.all.iter().map(|it| (it.id, it.handle)).collect();
        for (id, handle) in contexts {
            if self.arrays.levels.values().any(|it| it.context == id && (it.is_stale || it.is_surface)) {
                let copied = crate::recording::contexts::Context::run(handle, || {
                    driver().on_new_stream(|stream| self.copy_arrays_out(id, stream))
                });
                let _ = copied.inspect_err(|&error| self.own_call_failed(error));
            }
        }
    }

    /// With no sampler it is a surface.
    pub fn create_texture(
        &mut self,
        handle: u64,
        resource: Resource,
        sampler: Option<Sampler>,
        view: Option<ResourceView>,
    ) {
        let array = Handle(resource.source as usize);
        let source = match resource.kind {
            Resource::ARRAY | Resource::MIPMAP => {
                let first = self.arrays.mipmaps.get(&array).and_then(|levels| levels.first());
                self.arrays.levels.get_mut(first.unwrap_or(&array)).map(|level| {
                    level.is_surface |= sampler.is_none();
                    level.span.start
                })
            }
            _ => Some(resource.source),
        };
        let Some(source) = source.filter(|_| self.enter_context()) else {
            return self.unsupported("a texture or surface on an array that is not recorded");
        };
        // A kernel that has the handle reads this memory with no pointer to it.
        if resource.kind >= Resource::LINEAR {
            self.reach_from_everywhere(source);
        }
        self.log.event(Event::Object(Object::Texture(Box::new(Texture {
            id: TextureId { handle, is_surface: sampler.is_none() },
            kind: resource.kind,
            source,
            layout: if resource.kind >= Resource::LINEAR { resource.layout } else { [0; 15] },
            sampler: sampler.map_or([0; 26], |sampler| sampler.0),
            view: view.map(|view| view.0),
        }))));
    }

    pub fn destroy_texture(&mut self, handle: u64, is_surface: bool) {
        if self.enter_context() {
            self.release_held();
            self.log.event(Event::Object(Object::Destroyed(TextureId { handle, is_surface })));
        }
    }
}
