//! Arrays, textures and surfaces as they come and go.

use rewarp_driver::abi::{ArrayShape, Handle, Resource, ResourceView, Sampler};
use rewarp_trace::{Event, MemoryKind, Object, Origin, Span, Texture, TextureId};

use super::Recording;
use crate::real::driver;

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
            return self
                .log
                .unsupported("an array that is sparse, has a video format or is too large to copy");
        }
        self.arrays.mipmaps.extend(levels.map(|_| (handle, arrays)));
        self.arrays.settle(&mut self.gpu, &mut self.log);
        self.gpu.log_contents(&spans, Origin::Leftover, &mut self.log);
        let ArrayShape { size, format, channels, flags } = shape;
        let array =
            rewarp_trace::Array { size, format, channels, flags, mipmapped: levels.is_some(), levels: spans };
        self.log.event(Event::Object(Object::Array(array)));
    }

    fn add_level(&mut self, array: Handle) -> Option<Span> {
        let span = self.arrays.add_level(array, self.gpu.contexts.active()?.id)?;
        self.map_region(span, MemoryKind::Array);
        self.note_allocation(span, MemoryKind::Array);
        Some(span)
    }

    pub fn destroy_array(&mut self, handle: Handle) {
        for array in self.arrays.mipmaps.remove(&handle).unwrap_or_else(|| vec![handle]) {
            if let Some(shadow) = self.arrays.shadow_of(array) {
                self.free(shadow.start);
                self.arrays.remove_level(array);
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
            Resource::ARRAY | Resource::MIPMAP => self.arrays.bind(array, sampler.is_none()),
            _ => Some(resource.source),
        };
        let Some(source) = source.filter(|_| self.enter_context()) else {
            return self.log.unsupported("a texture or surface on an array that is not recorded");
        };
        // A kernel that has the handle reads this memory with no pointer to it.
        if resource.kind >= Resource::LINEAR {
            self.inputs().reach_from_everywhere(source);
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
            self.inputs().release_held();
            self.log.event(Event::Object(Object::Destroyed(TextureId { handle, is_surface })));
        }
    }
}
