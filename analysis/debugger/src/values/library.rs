//! The containers of `std::` and `cuda::std::`. Debug information leaves out their namespaces, so each is known by its
//! name together with the reserved names of its members. What does not fit is an ordinary record.

use rewarp_image::debug::{DebugInfo, Type};

use super::value::{array_of, float_type};

const MAX_FIELDS: usize = 256;
/// `dynamic_extent`
pub(crate) const DYNAMIC: u64 = u64::MAX;

/// A part of a record, at any depth.
#[derive(Clone, Debug)]
pub(crate) struct Field {
    pub ty: Type,
    pub offset: u64,
}

#[derive(Clone, Debug)]
pub(crate) enum Extent {
    Fixed(u64),
    Stored(Field),
}

#[derive(Clone, Debug)]
pub(crate) enum Container {
    Array(Field),
    /// A `span` or an `mdspan`. `is_by_column` if the first index runs fastest.
    View {
        pointer: Field,
        extents: Vec<Extent>,
        is_by_column: bool,
    },
    Optional {
        value: Field,
        engaged: Field,
    },
    Tuple(Vec<Field>),
    Complex([Field; 2]),
}

/// A member, with the name of the record that declares it.
pub(crate) struct Named<'a> {
    pub name: &'a str,
    pub owner: &'a str,
    pub field: Field,
}

/// All of them, nearest first, so that an element's own members come after the container's.
pub(crate) fn members<'a>(info: &'a DebugInfo, ty: &'a Type) -> Vec<Named<'a>> {
    let (mut all, mut records, mut next) = (Vec::new(), vec![(ty, 0u64)], 0);
    while let Some(&(ty, start)) = records.get(next).filter(|_| records.len() < MAX_FIELDS) {
        next += 1;
        let Type::Record { id, name: owner, .. } = ty else { continue };
        for member in &info.record(*id).members {
            let (name, offset) =
                (member.name.as_deref().unwrap_or_default(), start.saturating_add(member.offset));
            all.push(Named { name, owner, field: Field { ty: member.ty.clone(), offset } });
            let is_element = ["__value_", "_M_head_impl", "__val_", "_M_value"].contains(&name);
            records.extend((!is_element).then_some((&member.ty, offset)));
        }
    }
    all
}

/// The numbers among the arguments of the first template in `name`, from its `first` on.
pub(crate) fn numbers(name: &str, first: usize) -> Option<Vec<u64>> {
    let arguments = name.split_once('<')?.1.split(['>', '<']).next()?.split(',');
    arguments.skip(first).map(|it| it.trim().trim_end_matches(['U', 'L']).parse().ok()).collect()
}

pub(crate) fn container(info: &DebugInfo, ty: &Type) -> Option<Container> {
    let Type::Record { name, size, .. } = ty else { return None };
    let kind = name.split_once('<')?.0.rsplit("::").next()?;
    if !["array", "span", "mdspan", "optional", "tuple", "complex"].contains(&kind) {
        return None;
    }
    let all = members(info, ty);
    let named = |names: &[&str]| all.iter().find(|it| names.contains(&it.name)).map(|it| it.field.clone());
    let is_pointer = |field: &Field| matches!(field.ty, Type::Pointer(_));
    Some(match kind {
        "array" => Container::Array(named(&["__elems_", "_M_elems"])?),
        "span" => {
            let fixed = || {
                name.trim_end_matches(['>', 'U', 'L'])
                    .rsplit(',')
                    .next()?
                    .trim()
                    .parse()
                    .ok()
                    .map(Extent::Fixed)
            };
            let extents = vec![named(&["__size_", "_M_extent_value"]).map(Extent::Stored).or_else(fixed)?];
            Container::View {
                pointer: named(&["__data_", "_M_ptr"]).filter(is_pointer)?,
                extents,
                is_by_column: false,
            }
        }
        "mdspan"
            if name.contains("default_accessor")
                && (name.contains("layout_right,") || name.contains("layout_left,")) =>
        {
            let pointer = all.iter().find(|it| it.name == "__elem_" && is_pointer(&it.field))?.field.clone();
            let listed = all.iter().find(|it| it.owner.starts_with("__maybe_static_array<"));
            let listed = listed
                .map_or_else(|| numbers(name.split_once("extents")?.1, 1), |it| numbers(it.owner, 3))?;
            let mut stored = named(&["__vals_"]).into_iter().flat_map(|Field { ty, offset }| {
                let Type::Array { element, count } = ty else { return Vec::new() };
                let nth = |nth| Field {
                    ty: Type::clone(&element),
                    offset: offset.saturating_add(nth * element.size()),
                };
                (0..count.min(MAX_FIELDS as u64)).map(nth).collect()
            });
            let extents = listed.into_iter().map(|it| {
                if it == DYNAMIC { stored.next().map(Extent::Stored) } else { Some(Extent::Fixed(it)) }
            });
            Container::View {
                pointer,
                extents: extents.collect::<Option<_>>()?,
                is_by_column: name.contains("layout_left,"),
            }
        }
        "optional" => Container::Optional {
            value: named(&["__val_", "_M_value"])?,
            engaged: named(&["__engaged_", "_M_engaged"])?,
        },
        "tuple" => {
            let leaves = all.iter().filter(|it| ["__value_", "_M_head_impl"].contains(&it.name));
            let index = |it: &Named| it.owner.split_once('<')?.1.split_once("UL,")?.0.parse::<usize>().ok();
            let mut leaves =
                leaves.map(|it| Some((index(it)?, it.field.clone()))).collect::<Option<Vec<_>>>()?;
            leaves.sort_by_key(|&(index, _)| index);
            // An element of an empty type has no member, which would shift the others.
            let is_whole =
                !leaves.is_empty() && leaves.iter().enumerate().all(|(nth, &(index, _))| nth == index);
            Container::Tuple(is_whole.then(|| leaves.into_iter().map(|(_, field)| field).collect())?)
        }
        "complex" => match named(&["__re_"]).zip(named(&["__im_"])) {
            Some(parts) => Container::Complex(parts.into()),
            None => {
                named(&["_M_value"]).filter(|_| {
                    [8, 16].contains(size) && (name.contains("float") || name.contains("double"))
                })?;
                Container::Complex(
                    [0, size / 2]
                        .map(|offset| Field { ty: Type::Scalar(float_type(*size as u8 / 2)), offset }),
                )
            }
        },
        _ => return None,
    })
}

/// What a view with these extents has in memory.
pub(crate) fn array_of_view(pointer: &Type, extents: &[u64], is_by_column: bool) -> Option<Type> {
    let Type::Pointer(pointer) = pointer else { return None };
    let nest = |element, &count: &u64| array_of(element, count);
    let element = pointer.target.clone();
    Some(if is_by_column {
        extents.iter().fold(element, nest)
    } else {
        extents.iter().rev().fold(element, nest)
    })
}
