//! Arrays, textures and surfaces. An array's true elements are plain memory at the recorded addresses. They
//! are copied into a real array before a launch, and back out if the launch could write to it.
//!
//! Those copies go through the host. For one from device memory the driver takes a texture handle for itself,
//! which may be one that the recording needs later.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use rewarp_driver::Driver;
use rewarp_driver::abi::{ArrayShape, Handle, Resource, ResourceView, Sampler};
use rewarp_trace::{Array, Span, Texture, TextureId, page};

use super::hashing::Hasher;
use crate::Error;
use crate::device::Objects;

/// The driver has no more handles than this.
const MAX_HANDLES: u64 = 1 << 20;
/// Handles that the driver may have used and freed for its own copies.
const SLACK: u64 = 4096;

#[derive(Default)]
pub struct Textures {
    /// By the start of the first level.
    arrays: BTreeMap<u64, RealArray>,
    textures: BTreeMap<TextureId, Texture>,
    /// Of all the handles so far. No more than this many are free.
    highest: u64,
}

struct RealArray {
    recorded: Array,
    handle: Handle,
    levels: Vec<Level>,
}

struct Level {
    span: Span,
    array: Handle,
    extent: [u64; 3],
    /// Of the pages that the array was filled from, unless a launch may have written to it since.
    hashes: Vec<u64>,
}

impl RealArray {
    fn new(driver: &Driver, recorded: &Array) -> Result<Self, Error> {
        let &Array { size, format, channels, flags, mipmapped, .. } = recorded;
        let shape = ArrayShape { size, format, channels, flags };
        let handle = match mipmapped {
            true => driver.create_mipmap(&shape, recorded.levels.len() as u32)?,
            false => driver.create_array(&shape)?,
        };
        let level = |(index, &span): (u32, &Span)| {
            let array = if mipmapped { driver.level_of(handle, index)? } else { handle };
            let extent = driver.shape_of(array)?.extent().filter(|it| it.iter().product::<u64>() == span.len);
            let extent = extent
                .ok_or_else(|| Error::Trace("an array's shape does not fit its memory".to_owned().into()))?;
            Ok(Level { span, array, extent, hashes: Vec::new() })
        };
        let levels = (0..).zip(&recorded.levels).map(level).collect::<Result<_, Error>>()?;
        Ok(RealArray { recorded: recorded.clone(), handle, levels })
    }
}

impl Textures {
    /// Makes the driver's objects those of the recording, with their present elements.
    pub fn bind(&mut self, driver: &Driver, hasher: &mut Hasher, wanted: Objects<'_>) -> Result<(), Error> {
        let is_gone = |start: &u64, real: &RealArray| wanted.arrays.get(start) != Some(&real.recorded);
        // A handle is hard to get back, so a texture stays until its handle or its array is needed.
        let gone: Vec<_> = self.arrays.iter().filter(|(start, real)| is_gone(start, real)).collect();
        let loses_array = |it: &Texture| {
            gone.iter().flat_map(|(_, real)| &real.levels).any(|level| level.span.start == it.source)
        };
        let is_replaced = |it: &Texture| {
            [false, true].iter().any(|&is_surface| {
                wanted.textures.get(&TextureId { is_surface, ..it.id }).is_some_and(|other| other != it)
            })
        };
        for (id, _) in self.textures.extract_if(.., |_, it| loses_array(it) || is_replaced(it)) {
            driver.destroy_texture(id.handle, id.is_surface)?;
        }
        for (_, real) in self.arrays.extract_if(.., |start, real| is_gone(start, real)) {
            driver.destroy_array(real.handle, real.recorded.mipmapped)?;
        }
        for texture in wanted.textures.values() {
            if !self.textures.contains_key(&texture.id) {
                self.create(driver, texture, wanted)?;
            }
        }
        if self.arrays.is_empty() { Ok(()) } else { self.fill_arrays(driver, hasher) }
    }

    fn fill_arrays(&mut self, driver: &Driver, hasher: &mut Hasher) -> Result<(), Error> {
        let levels: Vec<_> = self.arrays.values_mut().flat_map(|real| &mut real.levels).collect();
        let pages = levels.iter().flat_map(|level| level.span.pieces(page::SIZE));
        let mut hashes = hasher.hash(&pages.collect::<Vec<_>>(), None)?.into_iter();
        for level in levels {
            let now: Vec<_> = hashes.by_ref().take(level.span.pieces(page::SIZE).count()).collect();
            if level.hashes != now {
                driver.write_array(
                    level.array,
                    level.extent,
                    &driver.read(level.span.start, level.span.len)?,
                )?;
                level.hashes = now;
            }
        }
        Ok(())
    }

    /// Kernels hold the recorded handle, which no call can ask for. The driver gives out the free ones in an
    /// order of its own, so others are made, and kept, until that one comes.
    fn create(&mut self, driver: &Driver, texture: &Texture, wanted: Objects<'_>) -> Result<(), Error> {
        let source = match texture.kind {
            Resource::ARRAY | Resource::MIPMAP => self.array_for(driver, texture, wanted)?.0 as u64,
            _ => texture.source,
        };
        let resource = Resource { kind: texture.kind, source, layout: texture.layout, flags: 0 };
        let sampler = (!texture.id.is_surface).then_some(Sampler(texture.sampler));
        // A destroyed one's handle is free only once the driver has seen the GPU get that far.
        driver.synchronize(Handle::NULL)?;
        self.highest = self.highest.max(texture.id.handle);
        let (view, mut others) = (texture.view.map(ResourceView), Vec::new());
        while !self.textures.contains_key(&texture.id)
            && (others.len() as u64) < self.highest.min(MAX_HANDLES) + SLACK
        {
            match driver.create_texture(&resource, sampler.as_ref(), view.as_ref())? {
                handle if handle == texture.id.handle => {
                    self.textures.insert(texture.id, texture.clone());
                }
                other => others.push(other),
            }
        }
        self.highest = others.iter().copied().fold(self.highest, u64::max);
        others.into_iter().try_for_each(|other| driver.destroy_texture(other, texture.id.is_surface))?;
        let refusal =
            || format!("the driver does not give a texture its recorded handle, {}", texture.id.handle);
        self.textures.contains_key(&texture.id).then_some(()).ok_or_else(|| Error::Device(refusal()))
    }

    fn array_for(
        &mut self,
        driver: &Driver,
        texture: &Texture,
        wanted: Objects<'_>,
    ) -> Result<Handle, Error> {
        let level_in = |array: &Array| array.levels.iter().position(|level| level.start == texture.source);
        let found = wanted.arrays.iter().find_map(|(&start, array)| Some((start, array, level_in(array)?)));
        let (start, array, level) =
            found.ok_or_else(|| Error::Trace("a texture is on an unknown array".to_owned().into()))?;
        let real = match self.arrays.entry(start) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(RealArray::new(driver, array)?),
        };
        match texture.kind {
            Resource::MIPMAP if !array.mipmapped => {
                Err(Error::Trace("a texture's array has no levels".to_owned().into()))
            }
            Resource::MIPMAP => Ok(real.handle),
            _ => Ok(real.levels[level].array),
        }
    }

    /// After a launch that has completed.
    pub fn collect_surfaces(&mut self, driver: &Driver) -> Result<(), Error> {
        let is_written =
            |span: Span| self.textures.values().any(|it| it.id.is_surface && it.source == span.start);
        for level in
            self.arrays.values_mut().flat_map(|real| &mut real.levels).filter(|it| is_written(it.span))
        {
            level.hashes.clear();
            driver.write(level.span.start, &driver.read_array(level.array, level.extent)?)?;
        }
        Ok(())
    }
}
