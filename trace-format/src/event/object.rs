//! Arrays, textures and surfaces. Their descriptions are the driver's structures, as words.

use serde::{Deserialize, Serialize};

use crate::Span;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Object {
    /// It lasts until its levels are unmapped.
    Array(Array),
    Texture(Box<Texture>),
    Destroyed(TextureId),
}

/// An array's layout is the driver's secret, so the trace has each level as plain memory, row after row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Array {
    /// In elements. A dimension that it lacks is 0.
    pub size: [u64; 3],
    /// A `CUarray_format`.
    pub format: u32,
    pub channels: u32,
    pub flags: u32,
    pub mipmapped: bool,
    pub levels: Vec<Span>,
}

/// It names one texture or surface within a context, until that is destroyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TextureId {
    /// What kernels are given.
    pub handle: u64,
    pub is_surface: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Texture {
    pub id: TextureId,
    /// A `CUresourcetype`.
    pub kind: u32,
    /// The address of its elements: for an array, the start of a level.
    pub source: u64,
    /// What follows the address in `CUDA_RESOURCE_DESC`.
    pub layout: [u64; 15],
    /// `CUDA_TEXTURE_DESC`; zeros for a surface.
    pub sampler: [u32; 26],
    /// `CUDA_RESOURCE_VIEW_DESC`
    pub view: Option<[u64; 14]>,
}
