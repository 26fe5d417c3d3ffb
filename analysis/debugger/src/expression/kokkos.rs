//! `view(i, j)`, for a `Kokkos::View`. Up to Kokkos 4.6 one has a `ViewOffset`, and since then the mapping of an `mdspan`.
//! Both are known by the names of their members. A View that fits neither is refused.

use rewarp_image::debug::{DebugInfo, Type};

use super::evaluate::{Evaluator, wrong_type};
use crate::error::{Error, Result};
use crate::values::library::{DYNAMIC, Field, Named, members, numbers};
use crate::values::value::Value;

/// With no more than these among its arguments, a View has the GPU's usual layout.
const PLAIN_ARGUMENTS: [&str; 6] = ["Kokkos", "Cuda", "CudaSpace", "CudaUVMSpace", "Device", "MemoryTraits"];

pub(super) fn has_views(info: &DebugInfo) -> bool {
    info.named_types().iter().any(|(_, ty)| arguments_of(ty).is_some())
}

fn arguments_of(ty: &Type) -> Option<&str> {
    let Type::Record { name, .. } = ty else { return None };
    name.trim_start_matches("Kokkos::").strip_prefix("View<")
}

/// In elements, for extents of which the first runs fastest. `leading` stands for that one, with its padding.
fn strides_from_left(extents: &[u64], leading: Option<u64>) -> Vec<u64> {
    let extents = extents.iter().enumerate().map(|(nth, &it)| leading.filter(|_| nth == 0).unwrap_or(it));
    extents.scan(1u64, |next, it| Some(std::mem::replace(next, next.wrapping_mul(it)))).collect()
}

fn strides_from_right(extents: &[u64], leading: Option<u64>) -> Vec<u64> {
    let reversed = Vec::from_iter(extents.iter().rev().copied());
    strides_from_left(&reversed, leading).into_iter().rev().collect()
}

/// Whether the first index runs fastest, if a View's arguments or its stride tell. Typedefs may hide the layout's name.
fn is_left(arguments: &str, extents: &[u64], stride: Option<u64>) -> Option<bool> {
    let others = arguments.split_once(',').map_or("", |(_, others)| others);
    let mut words = others
        .split(|it: char| !it.is_alphanumeric() && it != '_')
        .filter(|it| it.starts_with(|it: char| !it.is_ascii_digit()));
    let Some((&first, rest)) = extents.split_first().filter(|_| extents.len() > 1) else { return Some(true) };
    match words.find(|word| !PLAIN_ARGUMENTS.contains(word)) {
        None | Some("LayoutLeft") => Some(true),
        Some("LayoutRight") => Some(false),
        Some(_) => {
            let row = rest.iter().try_fold(1u64, |product, &it| product.checked_mul(it))?;
            let (may_be_left, may_be_right) = (stride? >= first, stride? >= row);
            (may_be_left != may_be_right).then_some(may_be_left)
        }
    }
}

fn named<'a>(all: &'a [Named<'a>], name: &str) -> Option<&'a Named<'a>> {
    all.iter().find(|it| it.name == name)
}

impl Evaluator<'_> {
    /// All the integers inside a member, in order. There are none if it is absent.
    fn integers(&mut self, view: &Value, member: Option<&Named>) -> Result<Vec<u64>> {
        let Some(Named { field: whole, .. }) = member else { return Ok(Vec::new()) };
        let inner = members(&self.names.program.info, &whole.ty).into_iter().map(|it| it.field);
        let mut found = Vec::new();
        for Field { ty, offset } in inner.chain([Field { offset: 0, ..whole.clone() }]) {
            let (element, count) = match ty {
                Type::Array { element, count } => (Type::clone(&element), count.min(8)),
                other => (other, 1),
            };
            for nth in (0..count).filter(|_| matches!(element, Type::Scalar(_))) {
                let at = whole.offset.wrapping_add(offset).wrapping_add(nth * element.size());
                found.push((at, self.bits(&view.part(element.clone(), at)).map_err(Error::NotKnown)? as u64));
            }
        }
        found.sort_unstable();
        Ok(found.into_iter().map(|(_, value)| value).collect())
    }

    /// The name of the member's type has the fixed ones, from its argument `first` on.
    fn extents(&mut self, view: &Value, member: Option<&Named>, first: usize) -> Result<Option<Vec<u64>>> {
        let mut stored = self.integers(view, member)?.into_iter();
        let listed = member.and_then(|it| match it.field.ty.to_string() {
            name if name.ends_with("<>") => Some(Vec::new()),
            name => numbers(&name, first),
        });
        let extent = |it| if it == 0 || it == DYNAMIC { stored.next() } else { Some(it) };
        Ok(listed.and_then(|listed| listed.into_iter().map(extent).collect()))
    }

    fn strides_of_offset(
        &mut self,
        view: &Value,
        all: &[Named],
        arguments: &str,
    ) -> Result<Option<Vec<u64>>> {
        let stored = self.integers(view, named(all, "m_stride"))?;
        if named(all, "S0").is_some() {
            return Ok(Some(stored));
        }
        let stride = stored.first().copied();
        Ok(self.extents(view, named(all, "m_dim"), 0)?.and_then(|extents| {
            if is_left(arguments, &extents, stride)? {
                return Some(strides_from_left(&extents, stride));
            }
            let mut strides = strides_from_right(&extents, None);
            strides[0] = stride.unwrap_or(strides[0]);
            Some(strides)
        }))
    }

    fn strides_of_mapping(&mut self, view: &Value, all: &[Named], base: &str) -> Result<Option<Vec<u64>>> {
        let strides_of = match () {
            () if base.contains("layout_left_padded") => strides_from_left,
            () if base.contains("layout_right_padded") => strides_from_right,
            () if base.contains("layout_stride") => {
                return self.integers(view, named(all, "m_t2_val")).map(Some);
            }
            () => return Ok(None),
        };
        let leading = self.integers(view, named(all, "padded_stride"))?.first().copied();
        let extents = self.extents(view, named(all, "exts"), 1)?;
        Ok(extents.filter(|it| leading.is_some() || it.len() < 2).map(|it| strides_of(&it, leading)))
    }

    /// In elements.
    fn offset_in(&mut self, view: &Value, all: &[Named], handle: &Named, indices: &[Value]) -> Result<i128> {
        let strides = match handle.name {
            "m_ptr" => self.strides_of_mapping(view, all, handle.owner)?,
            _ => self.strides_of_offset(view, all, arguments_of(&view.ty).unwrap_or_default())?,
        };
        let strides = strides.ok_or_else(|| wrong_type("tell the layout of", &view.ty))?;
        if strides.len() != indices.len() {
            return Err(wrong_type("use that many indices on", &view.ty));
        }
        indices.iter().zip(strides).try_fold(0i128, |offset, (index, stride)| {
            let index = self.operand(index)?.integer("index with")?.map_err(Error::NotKnown)?;
            Ok(offset.wrapping_add(index.wrapping_mul(stride.into())))
        })
    }

    pub(super) fn called(&mut self, view: &Value, indices: &[Value]) -> Result<Value> {
        let info = &self.names.program.info;
        let all = members(info, &view.ty);
        let handle = named(&all, "m_impl_handle").or_else(|| named(&all, "m_ptr"));
        let handle = handle.filter(|_| arguments_of(&view.ty).is_some()).ok_or(Error::NoCalls)?;
        // A breakpoint's condition is checked where its values are not known yet, so those are no error.
        let offset = match self.offset_in(view, &all, handle, indices) {
            Err(Error::NotKnown(why)) => Err(why),
            other => Ok(other?),
        };
        // The handle of a counted, atomic or read-only View has the pointer inside.
        let handle = view.part(handle.field.ty.clone(), handle.field.offset);
        let inside = members(info, &handle.ty);
        let inner = ["m_handle", "m_ptr", "ptr"].iter().find_map(|name| named(&inside, name));
        let pointer = inner.map_or(handle.clone(), |it| handle.part(it.field.ty.clone(), it.field.offset));
        self.target(&pointer, offset).ok_or_else(|| wrong_type("look through", &view.ty))
    }
}
