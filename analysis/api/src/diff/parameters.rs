//! The parameter in which two launches differ. Padding is in none, and pointers to the same place are equal.

use std::ops::Range;

use rewarp_image::debug::{full_name, parameter_types};
use rewarp_origin::{Element, Float, Type, Value};
use rewarp_trace::{Launch, Span, SpanSet};

use super::memory::Runs;
use super::numbers::{are_host_addresses, distance};
use super::regions::Layout;
use super::{Both, Reason, Run};
use crate::buffers::elements::{element_named, guess};

/// Which bytes of a structure count. Its padding, and the members that a kernel has no use for, can hold anything.
#[derive(Clone, Copy)]
pub enum Members<'a> {
    None,
    /// As [`rewarp_origin::Contrast::parameters_read`] has them.
    Read(&'a [(Option<u32>, SpanSet)]),
}

/// Of a parameter that is one number.
fn element_of(name: &str, size: usize) -> Option<Element> {
    let is_integer = |word| ["unsigned", "signed", "bool", "char", "short", "int", "long"].contains(&word);
    let ty = match name {
        "float" => Type::Float(Float::Single),
        "double" => Type::Float(Float::Double),
        _ if !name.split(' ').all(is_integer) => return None,
        _ if name.starts_with("unsigned") => Type::Unsigned,
        _ => Type::Signed,
    };
    Some(Element { ty, size: u8::try_from(size).ok().filter(|it| (1..=8).contains(it))? })
}

impl Runs<'_> {
    /// With a layout, pointers to other places differ too.
    pub fn other_parameter(
        &self,
        launch: &Both<Launch>,
        members: Members<'_>,
        layout: Option<&Layout>,
        tolerance: Option<f64>,
    ) -> Option<Reason> {
        let places = Both::of(|run| self.sessions[run].parameter_places(launch[run].kernel)).if_both();
        let places: Vec<Range<usize>> = places.filter(|it| !it.differ())?.a;
        let types =
            parameter_types(&full_name(&self.sessions.a.trace().catalog().kernel(launch.a.kernel).name));
        let bytes =
            |range: Range<usize>| Both::of(|run: Run| launch[run].parameters.get(range.clone())).if_both();
        for (number, place) in places.iter().enumerate() {
            let name = types.get(number).filter(|_| types.len() == places.len());
            let declared = name.and_then(|name| element_of(name, place.len()));
            let is_plain = declared.is_some() || name.is_some_and(|it| it.ends_with('*'));
            let counts = |offset: usize| match members {
                Members::None => is_plain,
                Members::Read(read) => read.iter().any(|(parameter, spans)| {
                    let start =
                        parameter.map_or(Some(0), |it| (it as usize == number).then_some(place.start));
                    start.is_some_and(|start| spans.covers(Span::new((offset - start) as u64, 1)))
                }),
            };
            for offset in
                place.clone().filter(|&it| counts(it) && bytes(it..it + 1).is_some_and(|it| it.differ()))
            {
                let word = offset / 8 * 8;
                let words = bytes(word..word + 8).filter(|_| place.start <= word && word + 8 <= place.end);
                let words = words.map(|it| it.map(|it| Value::of_bytes(it, Type::Untyped).bits));
                let is_pointer = words.is_some_and(|it| self.pairing.pointers.agree(it, None));
                if words.is_some_and(|it| {
                    self.pairing.pointers.agree(it, layout) || !is_pointer && are_host_addresses(it)
                }) {
                    continue;
                }
                let member = (offset / 4 * 4).max(place.start);
                let (start, element) = match declared {
                    _ if is_pointer => (word, Element { ty: Type::Untyped, size: 8 }),
                    Some(element) => (place.start, element),
                    None => {
                        let size = (place.end - member).min(4);
                        let twice = bytes(member..member + size).map(|it| [it.a, it.b].concat())?;
                        let guessed = element_named(guess([&twice[..]].into_iter(), "")).ok()?.0;
                        let is_float = matches!(guessed.ty, Type::Float(_)) && size == 4;
                        (
                            member,
                            Element {
                                ty: if is_float { Type::Float(Float::Single) } else { Type::Signed },
                                size: size as u8,
                            },
                        )
                    }
                };
                let values = bytes(start..start + usize::from(element.size))?
                    .map(|it| Value::of_bytes(it, element.ty));
                if distance(values, 0.0)
                    .zip(tolerance)
                    .is_none_or(|(distance, tolerance)| distance > tolerance)
                {
                    return Some(Reason::Parameter { number, offset: start - place.start, values });
                }
            }
        }
        None
    }
}
