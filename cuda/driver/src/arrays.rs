//! Safe forms of the calls on arrays, textures and surfaces. The header of `calls` holds here too.
#![allow(unsafe_code)]

use crate::abi::*;
use crate::calls::{call, get};
use crate::{CallError, Driver};

type Result<T> = std::result::Result<T, CallError>;

impl Memcpy3D {
    /// From a whole array, of this [`ArrayShape::extent`], to plain rows.
    pub fn out_of(array: Handle, [width, height, depth]: [u64; 3], address: u64) -> Self {
        let to = Side3D { pitch: width, height, ..Side3D::linear(MEMORY_TYPE_UNIFIED, address) };
        Memcpy3D { from: Side3D::in_array(array, 0), to, width, height, depth }
    }

    fn to_host(array: Handle, extent: [u64; 3], rows: *const u8) -> Self {
        let copy = Self::out_of(array, extent, rows as u64);
        Memcpy3D { to: Side3D { memory_type: MEMORY_TYPE_HOST, ..copy.to }, ..copy }
    }

    fn reversed(self) -> Self {
        Memcpy3D { from: self.to, to: self.from, ..self }
    }
}

impl Driver {
    pub fn create_array(&self, shape: &ArrayShape) -> Result<Handle> {
        get!(self.cuArray3DCreate_v2(shape))
    }

    pub fn create_mipmap(&self, shape: &ArrayShape, levels: u32) -> Result<Handle> {
        get!(self.cuMipmappedArrayCreate(shape, levels))
    }

    pub fn destroy_array(&self, array: Handle, mipmapped: bool) -> Result<()> {
        if mipmapped { call!(self.cuMipmappedArrayDestroy(array)) } else { call!(self.cuArrayDestroy(array)) }
    }

    pub fn level_of(&self, mipmap: Handle, level: u32) -> Result<Handle> {
        get!(self.cuMipmappedArrayGetLevel(mipmap, level))
    }

    pub fn shape_of(&self, array: Handle) -> Result<ArrayShape> {
        get!(self.cuArray3DGetDescriptor_v2(array))
    }

    /// Neither end may be in pageable memory of the host's.
    pub fn copy_3d(&self, copy: &Memcpy3D, stream: Handle) -> Result<()> {
        call!(self.cuMemcpy3DAsync_v2(copy, stream))
    }

    /// `elements` has plain rows, and the size that `extent` gives.
    pub fn write_array(&self, array: Handle, extent: [u64; 3], elements: &[u8]) -> Result<()> {
        assert_eq!(elements.len() as u64, extent.iter().product::<u64>());
        call!(self.cuMemcpy3D_v2(&Memcpy3D::to_host(array, extent, elements.as_ptr()).reversed()))
    }

    pub fn read_array(&self, array: Handle, extent: [u64; 3]) -> Result<Vec<u8>> {
        let mut elements = vec![0; extent.iter().product::<u64>() as usize];
        call!(self.cuMemcpy3D_v2(&Memcpy3D::to_host(array, extent, elements.as_mut_ptr()))).map(|()| elements)
    }

    /// With no sampler it makes a surface.
    pub fn create_texture(
        &self,
        resource: &Resource,
        sampler: Option<&Sampler>,
        view: Option<&ResourceView>,
    ) -> Result<u64> {
        match sampler {
            Some(sampler) => {
                get!(self.cuTexObjectCreate(
                    resource,
                    sampler,
                    view.map_or(std::ptr::null(), std::ptr::from_ref)
                ))
            }
            None => get!(self.cuSurfObjectCreate(resource)),
        }
    }

    pub fn destroy_texture(&self, handle: u64, is_surface: bool) -> Result<()> {
        if is_surface {
            call!(self.cuSurfObjectDestroy(handle))
        } else {
            call!(self.cuTexObjectDestroy(handle))
        }
    }
}
