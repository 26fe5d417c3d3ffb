//! An address as an element of a tensor.

use std::fmt;

use rewarp_trace::{Layout, Tensor};
use serde::Serialize;

/// It counts in the tensor that the memory was allocated for, of which an operator may have had a view.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Element {
    pub tensor: Tensor,
    /// In a View, whose layout is not known, it counts bytes.
    pub index: Vec<u64>,
}

impl Element {
    /// `None` for an address between the elements or after them, or in a block that has no layout.
    pub fn of(tensor: &Tensor, address: u64) -> Option<Element> {
        if tensor.is_view() && tensor.block.contains(address) {
            return Some(Element { tensor: tensor.clone(), index: vec![address - tensor.block.start] });
        }
        let layout =
            tensor.layout.as_ref().filter(|it| it.bytes().is_some() && tensor.span().contains(address))?;
        let mut rest = (address - tensor.block.start) / layout.dtype.describe()?.1;
        let mut index = vec![0; layout.shape.len()];
        let mut order =
            Vec::from_iter((0..index.len()).filter(|&it| layout.shape[it] > 1 && layout.strides[it] > 0));
        order.sort_by_key(|&it| std::cmp::Reverse(layout.strides[it]));
        for dimension in order {
            index[dimension] = (rest / layout.strides[dimension]).min(layout.shape[dimension] - 1);
            rest -= index[dimension] * layout.strides[dimension];
        }
        (rest == 0).then(|| Element { tensor: tensor.clone(), index })
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index[..] {
            [byte] if self.tensor.is_view() => write!(f, "byte {byte} of {}", self.tensor),
            [] => write!(f, "{}", self.tensor),
            _ => write!(f, "element {:?} of {}", self.index, self.tensor),
        }
    }
}

/// A tensor's elements with its last index running fastest, given its memory. `None` if that is too small to hold them
/// side by side.
pub fn in_index_order(layout: &Layout, memory: Vec<u8>) -> Option<Vec<u8>> {
    let ((_, size), bytes) =
        (layout.dtype.describe()?, layout.bytes().filter(|&it| it == memory.len() as u64)?);
    let len = layout.shape.iter().try_fold(size, |len, &it| len.checked_mul(it)).filter(|&it| it <= bytes)?;
    let mut dimensions =
        Vec::from_iter(layout.shape.iter().zip(&layout.strides).filter(|(len, _)| **len > 1));
    // The last dimensions may be one run of bytes.
    let mut run = size;
    while let Some((len, _)) = dimensions.pop_if(|(_, stride)| **stride * size == run) {
        run *= len;
    }
    if run == bytes {
        return Some(memory);
    }
    let runs = (0..len / run).map(|mut rest| {
        let offsets = dimensions.iter().rev().map(|&(len, stride)| {
            let index = rest % len;
            rest /= len;
            index * stride * size
        });
        &memory[offsets.sum::<u64>() as usize..][..run as usize]
    });
    Some(runs.flatten().copied().collect())
}

#[cfg(test)]
mod tests {
    use rewarp_trace::{DType, Span};

    use super::*;

    fn index(shape: &[u64], strides: &[u64], element: u64) -> Option<Vec<u64>> {
        let layout = Some(Layout { dtype: DType(4), shape: shape.into(), strides: strides.into() });
        let tensor = Tensor { block: Span::new(1 << 20, 1 << 20), layout, name: None };
        Element::of(&tensor, (1 << 20) + 8 * element + 3).map(|it| it.index)
    }

    #[test]
    fn an_index_follows_the_strides() {
        assert_eq!(index(&[4, 512], &[512, 1], 2 * 512 + 77), Some(vec![2, 77]));
        assert_eq!(index(&[2, 3, 4, 5], &[60, 1, 15, 3], 60 + 2 + 15 + 12), Some(vec![1, 2, 1, 4]));
        assert_eq!(index(&[3, 1, 2], &[2, 2, 1], 5), Some(vec![2, 0, 1]));
        assert_eq!(index(&[], &[], 0), Some(vec![]));
    }

    #[test]
    fn elements_come_in_the_order_of_their_indices() {
        let ordered = |shape: &[u64], strides: &[u64], len| {
            in_index_order(
                &Layout { dtype: DType(0), shape: shape.into(), strides: strides.into() },
                (0..len).collect(),
            )
        };
        assert_eq!(ordered(&[2, 3], &[3, 1], 6), Some(vec![0, 1, 2, 3, 4, 5]));
        assert_eq!(ordered(&[2, 1, 3], &[1, 9, 2], 6), Some(vec![0, 2, 4, 1, 3, 5]));
        assert_eq!(ordered(&[2, 2], &[4, 1], 6), Some(vec![0, 1, 4, 5]));
        assert_eq!(ordered(&[1 << 40, 2], &[0, 1], 2), None);
    }

    #[test]
    fn padding_is_no_element() {
        assert_eq!(index(&[4, 6], &[8, 1], 7), None);
        assert_eq!(index(&[4, 6], &[8, 1], 30), None);
        assert_eq!(index(&[4], &[], 0), None);
    }
}
