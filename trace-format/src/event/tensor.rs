//! The tensors that a framework keeps inside its allocator's memory.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Span, SpanMap};

/// One block of the allocator, which is the storage of a tensor and of all its views.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tensor {
    /// It may be longer than the elements need.
    pub block: Span,
    /// That of the tensor which the block was made for. Workspaces have none.
    pub layout: Option<Layout>,
    pub name: Option<TensorName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub dtype: DType,
    pub shape: Vec<u64>,
    /// In elements.
    pub strides: Vec<u64>,
}

/// A type of element, numbered as PyTorch's `ScalarType` is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DType(pub u8);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorName {
    /// Such as `layers.2.weight`, `layers.2.weight.grad` or `layers.2.weight.exp_avg`.
    pub path: String,
    pub role: TensorRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TensorRole {
    Parameter,
    Buffer,
    Gradient,
    OptimizerState,
    /// Of Kokkos, which tells only its label. It has an allocation to itself.
    View,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TensorChange {
    Made(Tensor),
    Freed(u64),
    /// A tensor begins at this address. It counts only if it takes all that was asked of a block, since a part of a
    /// flat buffer does not describe the buffer.
    Seen {
        address: u64,
        layout: Layout,
        name: Option<TensorName>,
    },
}

impl DType {
    /// Its name in PyTorch, and its size in bytes.
    pub fn describe(self) -> Option<(&'static str, u64)> {
        Some(match self.0 {
            0 => ("uint8", 1),
            1 => ("int8", 1),
            2 => ("int16", 2),
            3 => ("int32", 4),
            4 => ("int64", 8),
            5 => ("float16", 2),
            6 => ("float32", 4),
            7 => ("float64", 8),
            8 => ("complex32", 4),
            9 => ("complex64", 8),
            10 => ("complex128", 16),
            11 => ("bool", 1),
            15 => ("bfloat16", 2),
            23 => ("float8_e5m2", 1),
            24 => ("float8_e4m3fn", 1),
            25 => ("float8_e5m2fnuz", 1),
            26 => ("float8_e4m3fnuz", 1),
            27 => ("uint16", 2),
            28 => ("uint32", 4),
            29 => ("uint64", 8),
            44 => ("float8_e8m0fnu", 1),
            _ => return None,
        })
    }
}

impl Layout {
    /// From the first element's start to the last one's end. `None` for an unknown type, or numbers that make no sense.
    pub fn bytes(&self) -> Option<u64> {
        let (_, size) = self.dtype.describe().filter(|_| self.shape.len() == self.strides.len())?;
        let reach = |sum: u64, (len, stride): (&u64, &u64)| {
            sum.checked_add(len.checked_sub(1)?.checked_mul(*stride)?)
        };
        self.shape.iter().zip(&self.strides).try_fold(1, reach)?.checked_mul(size)
    }
}

/// Such as `float32[4, 512]`.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype.describe().map_or("unknown", |(name, _)| name), self.shape)
    }
}

impl Tensor {
    pub fn is_view(&self) -> bool {
        self.name.as_ref().is_some_and(|it| it.role == TensorRole::View)
    }

    pub fn is_workspace(&self) -> bool {
        self.layout.is_none() && !self.is_view()
    }

    /// The part of the block that was asked for.
    pub fn span(&self) -> Span {
        let bytes = self.layout.as_ref().and_then(Layout::bytes);
        Span::new(self.block.start, bytes.map_or(self.block.len, |it| it.min(self.block.len)))
    }
}

/// Such as `the float32[64, 3] parameter fc.weight`.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(layout) = &self.layout else {
            return match &self.name {
                Some(name) => write!(f, "the View {}", name.path),
                None => write!(f, "a workspace of {} bytes", self.block.len),
            };
        };
        let Some(TensorName { path, role }) = &self.name else {
            return write!(f, "the {layout} tensor at {:#x}", self.block.start);
        };
        let role = match role {
            TensorRole::Parameter => "parameter",
            TensorRole::Buffer => "buffer",
            TensorRole::Gradient => "gradient",
            TensorRole::OptimizerState => "optimiser state",
            TensorRole::View => "View",
        };
        write!(f, "the {layout} {role} {path}")
    }
}

/// The tensors that are alive at some moment.
#[derive(Clone, Debug, Default)]
pub struct Tensors(SpanMap<Tensor>);

impl Tensors {
    /// Gives the tensor that has been freed.
    pub fn apply(&mut self, change: TensorChange) -> Option<Tensor> {
        match change {
            TensorChange::Made(tensor) if tensor.block.start.checked_add(tensor.block.len).is_some() => {
                for stale in Vec::from_iter(self.0.overlapping(tensor.block)) {
                    self.0.remove(stale.start);
                }
                self.0.insert(tensor.block, tensor);
            }
            TensorChange::Made(_) => {}
            TensorChange::Freed(address) => return self.0.remove(address).map(|(_, tensor)| tensor),
            TensorChange::Seen { address, layout, name } => {
                let (block, tensor) = self.0.at_mut(address).filter(|(block, _)| block.start == address)?;
                let bytes = layout.bytes().filter(|&bytes| bytes <= block.len)?;
                let is_whole = match tensor.layout {
                    Some(_) => tensor.span().len == bytes,
                    // Only the call that made the block knows what was asked for, and it gives no name.
                    None => name.is_none(),
                };
                if is_whole {
                    (tensor.layout, tensor.name) = (Some(layout), name.or(tensor.name.take()));
                }
            }
        }
        None
    }

    /// The one whose block has this address.
    pub fn at(&self, address: u64) -> Option<&Tensor> {
        self.0.at(address).map(|(_, tensor)| tensor)
    }

    /// In order of address.
    pub fn iter(&self) -> impl Iterator<Item = &Tensor> {
        self.0.iter().map(|(_, tensor)| tensor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats(shape: &[u64], strides: &[u64]) -> Layout {
        Layout { dtype: DType(6), shape: shape.into(), strides: strides.into() }
    }

    #[test]
    fn a_part_of_a_flat_buffer_does_not_name_it() {
        let mut tensors = Tensors::default();
        let flat = Tensor { block: Span::new(512, 512), layout: Some(floats(&[12], &[1])), name: None };
        let name = Some(TensorName { path: "weight".into(), role: TensorRole::Parameter });
        tensors.apply(TensorChange::Made(flat.clone()));
        tensors.apply(TensorChange::Seen {
            address: 512,
            layout: floats(&[2, 3], &[3, 1]),
            name: name.clone(),
        });
        assert_eq!(tensors.at(1000), Some(&flat));
        let layout = floats(&[4, 3], &[1, 4]);
        tensors.apply(TensorChange::Seen { address: 512, layout: layout.clone(), name: name.clone() });
        assert_eq!(
            tensors.apply(TensorChange::Freed(512)),
            Some(Tensor { layout: Some(layout), name, ..flat })
        );
        assert_eq!(tensors.at(512), None);
    }

    #[test]
    fn a_layout_that_makes_no_sense_has_no_size() {
        assert_eq!(floats(&[], &[]).bytes(), Some(4));
        assert_eq!(floats(&[2, 3], &[8, 1]).bytes(), Some(44));
        for bad in [floats(&[2], &[]), floats(&[0], &[1]), floats(&[u64::MAX, 3], &[2, 1])] {
            assert_eq!(bad.bytes(), None);
        }
    }
}
