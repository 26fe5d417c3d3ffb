//! The parameter in which two launches differ. Padding is in none, and pointers to the same place are equal.

use std::ops::Range;

use rewarp_image::debug::{full_name, parameter_types};
use rewarp_origin::{Element, Float, Type, Value};
use rewarp_trace::{Launch, Span, SpanSet};

use super::memory::Runs;
use super::numbers::{are_host_addresses, distance};
use super::regions::Layout;
use super::{Both, Reason, Run};
use crate::buffers::elements::guess;

/// Which bytes of a structure count. Its padding, and the members that a kernel has no use for, can hold anything.
#[derive(Clone, Copy)]
pub enum Members<'a> {
    None,
    /// Nor any other parameter that is no pointer.
    Pointers,

    /// As [`rewarp_origin::Contrast::parameters_read`] has them.
    Read(&'a [(Option<u32>, SpanSet)]),
    /// As [`rewarp_origin::Fork::Parameter`] has it.
    Used(Option<u32>, u32, Element),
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

/// Code reads a `bool` or a `char` with the rest of its word.
fn may_be_padding(word: Both<&[u8]>) -> bool {
    let is_float = |it: &[u8]| {
        Value::of_bytes(it, Type::Float(Float::Single))
            .lanes()
            .all(|it| it == 0.0 || (1e-12..1e12).contains(&it.abs()))
    };
    word.a[0] == word.b[0] && !(is_float(word.a) && is_float(word.b))
}

/// Of a member's word, if it has a whole one.
fn guessed(word: Option<Both<&[u8]>>) -> Element {
    match word.map(|it| guess([&[it.a, it.b].concat()[..]].into_iter(), "")) {
        Some(name) if name.contains("float") => Element::float(Float::Single),
        Some(_) => Element { ty: Type::Signed, size: 4 },
        None => Element { ty: Type::Unsigned, size: 1 },
    }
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
            let is_in = |offset: usize, parameter: Option<u32>, span: Span| {
                let start = parameter.map_or(Some(0), |it| (it as usize == number).then_some(place.start));
                start.is_some_and(|start| span.contains((offset - start) as u64))
            };
            let counts = |offset| match members {
                Members::None => is_plain,
                Members::Pointers => true,
                Members::Read(read) => {
                    read.iter().any(|it| it.1.iter().any(|span| is_in(offset, it.0, span)))
                }
                Members::Used(parameter, start, element) => {
                    is_in(offset, parameter, Span::new(start.into(), 1).rounded_out(element.size.into()))
                }
            };
            for offset in
                place.clone().filter(|&it| counts(it) && bytes(it..it + 1).is_some_and(|it| it.differ()))
            {
                let word = offset / 8 * 8;
                let words = bytes(word..word + 8).filter(|_| place.start <= word && word + 8 <= place.end);
                let words = words.map(|it| it.map(|it| Value::of_bytes(it, Type::Untyped).bits));
                let pointers = &self.pairing.pointers;
                let is_pointer =
                    words.is_some_and(|it| Run::BOTH.iter().any(|&run| pointers.is_mapped(run, it[run])));
                if words.is_some_and(|it| pointers.agree(it, layout) || !is_pointer && are_host_addresses(it))
                {
                    continue;
                }
                let member = bytes(offset / 4 * 4..offset / 4 * 4 + 4).filter(|_| place.len() >= 4);
                let element = match (declared, members) {
                    _ if is_pointer => Element { ty: Type::Untyped, size: 8 },
                    (_, Members::Pointers) => continue,
                    (Some(element), _) => element,
                    (_, Members::Read(_)) if member.is_some_and(may_be_padding) => continue,
                    (_, Members::Used(.., element)) if element.ty != Type::Untyped => element,
                    _ => guessed(member),
                };
                let start = (offset - offset % usize::from(element.size)).max(place.start);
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
