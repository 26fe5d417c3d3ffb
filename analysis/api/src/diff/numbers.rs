//! Compares bytes as the numbers and pointers that they are.

use std::ops::Range;

use rewarp_origin::{Element, Type, Value};
use rewarp_trace::{Span, SpanSet, Trace};

use super::regions::Layout;
use super::{Both, Run, Values};
use crate::buffers::elements::{element_named, guess, number, numbers};

/// Types are guessed, and neighbours taken, in this many bytes. Frameworks cut their blocks no finer.
const WINDOW: usize = 512;
/// Fewer words than this do not tell a pair of 16-bit floats from a float32.
const LEAST_WORDS_FOR_HALVES: usize = 16;
/// Where Linux puts a program, its heap, its libraries and its stacks.
const HOST_ADDRESSES: Range<u64> = 0x5500 << 32..1 << 47;
const HOST_PAGE: u64 = 4096;
const BYTE: Element = Element { ty: Type::Unsigned, size: 1 };

/// Of the host's or of the device's.
pub fn may_be_address(word: u64) -> bool {
    (1 << 32..1 << 47).contains(&word)
}

pub fn are_host_addresses(words: Both<u64>) -> bool {
    HOST_ADDRESSES.contains(&words.a) && HOST_ADDRESSES.contains(&words.b)
}

/// What tells a pointer in memory from a number.
pub struct Pointers {
    addresses: Both<SpanSet>,
    /// The addresses of each function in both runs.
    functions: Vec<Both<u64>>,
}

impl Pointers {
    pub fn new(traces: Both<&Trace>) -> Self {
        let functions = traces.map(|it| it.catalog().modules.iter().flat_map(|it| &it.functions));
        let by_name: std::collections::HashMap<_, _> = functions.b.map(|it| (&it.name, it.address)).collect();
        let functions = functions.a.filter_map(|it| Some(Both { a: it.address, b: *by_name.get(&it.name)? }));
        Pointers {
            addresses: traces.map(|it| it.catalog().addresses.clone()),
            functions: functions.collect(),
        }
    }

    /// Whether it points into memory that the run ever mapped, or just past that.
    pub fn is_mapped(&self, run: Run, word: u64) -> bool {
        may_be_address(word) && self.addresses[run].overlapping(Span::new(word - 1, 2)).next().is_some()
    }

    /// With no layout, any two pointers do.
    pub fn agree(&self, words: Both<u64>, layout: Option<&Layout>) -> bool {
        if self.is_mapped(Run::A, words.a) && self.is_mapped(Run::B, words.b) {
            return layout.and_then(|it| it.corresponds(words)) != Some(false);
        }
        // Two integers can look like an address of the host's, but randomisation moves those by whole pages.
        let low_change = (words.a ^ words.b) & u64::from(u32::MAX);
        are_host_addresses(words) && low_change != 0 && low_change.is_multiple_of(HOST_PAGE)
            || self.functions.contains(&words)
    }
}

#[derive(Clone, Copy)]
pub struct Rule<'a> {
    pub pointers: &'a Pointers,
    pub layout: Option<&'a Layout>,
    pub tolerance: Option<f64>,
    /// If a kernel's signature gives it.
    pub element: Option<Element>,
}

#[derive(Default)]
pub struct Measure {
    /// How many differ at all, and the largest difference among the floats.
    pub values: u64,
    pub largest: f64,
    /// Of those beyond the tolerance: the first, and A's addresses of all, with short gaps closed.
    pub first: Option<Values>,
    pub places: Vec<Span>,
}

impl Measure {
    pub fn add(&mut self, later: Measure) {
        (self.values, self.largest) = (self.values + later.values, self.largest.max(later.largest));
        self.first = self.first.or(later.first);
        self.places.extend(later.places);
    }
}

fn guessed(bytes: Both<&[u8]>) -> Element {
    let words = bytes.a.chunks(4).filter(|it| it.iter().any(|&byte| byte != 0)).count();
    let padded = bytes.map(|it| [it, &[0; 8][..it.len().next_multiple_of(8) - it.len()]].concat());
    let name = guess([&padded.a[..], &padded.b[..]].into_iter(), "");
    let name = if name.ends_with("16") && words < LEAST_WORDS_FOR_HALVES { "float32" } else { name };
    element_named(name).map_or(BYTE, |it| it.0)
}

fn mean_size(bytes: &[u8], element: Element) -> f64 {
    let sizes = numbers(bytes, element).filter(|it| it.is_finite() && *it != 0.0).map(f64::abs);
    let (sum, count) = sizes.fold((0.0, 0.0), |(sum, count), it| (sum + it, count + 1.0));
    if count > 0.0 { sum / count } else { 0.0 }
}

/// As a share of their size, or of `scale`. `None` if no tolerance covers it.
pub fn distance(value: Both<Value>, scale: f64) -> Option<f64> {
    let Both { a, b } = value.map(number);
    match value.a.ty {
        Type::Float(_) if a == b || a.is_nan() && b.is_nan() => Some(0.0),
        Type::Float(_) => Some((a - b).abs() / a.abs().max(b.abs()).max(scale)).filter(|it| it.is_finite()),
        _ => None,
    }
}

impl Rule<'_> {
    /// Of bytes that lie at `start`, as far as both go. Only those at the offsets that `counts` accepts can differ.
    pub fn measure(&self, start: Both<u64>, bytes: Both<&[u8]>, counts: impl Fn(usize) -> bool) -> Measure {
        let (len, mut measure) = (bytes.a.len().min(bytes.b.len()), Measure::default());
        let is_pointer = |offset: usize| {
            let first = offset.checked_sub(((start.a + offset as u64) % 8) as usize);
            let words = bytes.map(|it| Some(u64::from_le_bytes(*it.get(first?..)?.first_chunk()?)));
            words.if_both().is_some_and(|words| self.pointers.agree(words, self.layout))
        };
        let differs =
            |offset: usize| bytes.a[offset] != bytes.b[offset] && counts(offset) && !is_pointer(offset);
        for window in (0..len).step_by(WINDOW).map(|it| it..len.min(it + WINDOW)) {
            let near = bytes.map(|it| &it[window.clone()]);
            if !near.differ() || !window.clone().any(differs) {
                continue;
            }
            let usual = self.element.unwrap_or_else(|| guessed(near));
            let scale = mean_size(near.a, usual);
            for offset in window.clone().step_by(usual.size.into()) {
                let place = offset..window.end.min(offset + usize::from(usual.size));
                if !place.clone().any(differs) {
                    continue;
                }
                let ty = if place.len() == usize::from(usual.size) { usual.ty } else { BYTE.ty };
                let value = bytes.map(|it| Value::of_bytes(&it[place.clone()], ty));
                let distance = distance(value, scale);
                (measure.values, measure.largest) =
                    (measure.values + 1, measure.largest.max(distance.unwrap_or(0.0)));
                if distance.zip(self.tolerance).is_none_or(|(distance, tolerance)| distance > tolerance) {
                    let address = start.map(|it| it + offset as u64);
                    measure.first.get_or_insert(Values {
                        address,
                        value,
                        is_type_guessed: self.element.is_none(),
                    });
                    let span = Span::new(address.a, place.len() as u64);
                    match measure.places.last_mut().filter(|it| span.start - it.end() < WINDOW as u64) {
                        Some(last) => *last = Span::between(last.start, span.end()),
                        None => measure.places.push(span),
                    }
                }
            }
        }
        measure
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCKS: Both<u64> = Both { a: 0x7f00_0000_0000, b: 0x7f55_0020_0000 };

    /// The offset of the first value beyond the tolerance.
    fn first_beyond(bytes: Both<Vec<u8>>, tolerance: Option<f64>) -> Option<u64> {
        let addresses = BLOCKS.map(|it| SpanSet::from_iter([Span::new(it, 4096)]));
        let pointers = &Pointers { addresses, functions: Vec::new() };
        let rule = Rule { pointers, layout: None, tolerance, element: None };
        rule.measure(Both::default(), bytes.as_ref().map(|it| &it[..]), |_| true).first.map(|it| it.address.a)
    }

    fn floats(change: impl Fn(usize, f32) -> f32) -> Both<Vec<u8>> {
        let values = || (0..300).map(|it| (it as f32).sin()).enumerate();
        Both {
            a: values().flat_map(|it| it.1.to_le_bytes()).collect(),
            b: values().flat_map(|(index, it)| change(index, it).to_le_bytes()).collect(),
        }
    }

    #[test]
    fn a_tolerance_covers_rounding_even_near_zero_but_no_nan() {
        assert_eq!(first_beyond(floats(|_, it| it + 1e-7), None), Some(0));
        assert_eq!(first_beyond(floats(|_, it| it + 1e-7), Some(1e-5)), None);
        assert_eq!(
            first_beyond(floats(|index, it| if index == 200 { it + 0.1 } else { it }), Some(1e-5)),
            Some(800)
        );
        assert_eq!(
            first_beyond(floats(|index, it| if index == 7 { f32::NAN } else { it }), Some(9.0)),
            Some(28)
        );
    }

    #[test]
    fn pointers_are_no_difference_and_integers_always_are() {
        assert_eq!(first_beyond(BLOCKS.map(|it| (it + 16).to_le_bytes().to_vec()), None), None);
        let tokens =
            |first: i32, second: i32| [first, second].iter().flat_map(|it| it.to_le_bytes()).collect();
        assert_eq!(first_beyond(Both { a: tokens(5, 30_000), b: tokens(5, 30_001) }, Some(0.5)), Some(4));
        assert_eq!(first_beyond(Both { a: tokens(5, 30_000), b: tokens(6, 30_000) }, Some(0.5)), Some(0));
    }
}
