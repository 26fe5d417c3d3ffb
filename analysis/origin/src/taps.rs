//! The taps that tell whether a launch computes a wanted value, and whether it stores one.

use std::collections::BTreeSet;

use rewarp_isa::dataflow::{DecodedInstruction, Kind, Operand, Source, Special};
use rewarp_replayer::{Moment, Tap, Test, Word};
use rewarp_trace::Span;
use rewarp_trace::history::{Code, Space};

use crate::value::{Float, Type, Value, Wanted};

/// The NaNs that the GPU makes in 16 bits, and the one that software rounding to bf16 makes.
const SHORT_NANS: [(Float, u64); 3] = [(Float::Half, 0x7fff), (Float::Brain, 0x7fff), (Float::Brain, 0x7fc0)];

pub struct Taps {
    pub stores: Vec<Tap>,
    pub results: Vec<Tap>,
    /// The types that the stored values may have.
    pub types: Vec<Type>,
    /// Some results cannot be tapped.
    pub has_hidden_results: bool,
}

/// A word of a register, and where a value's top bits lie in it.
#[derive(Clone, Copy)]
struct Lane {
    word: Word,
    shift: u32,
}

/// Of a double, only the high word is tested.
fn top_bits(float: Float, bits: u64) -> u64 {
    if float == Float::Double { bits >> 32 } else { bits }
}

fn sign(float: Float) -> u64 {
    top_bits(float, float.encode(-0.0))
}

impl Lane {
    fn within(self, mask: u64, first: u64, last: u64) -> Test {
        let [mask, first, last] = [mask, first, last].map(|it| it << self.shift);
        Test { low: self.word, high: None, mask, first, last }
    }

    fn is(self, float: Float, wanted: Wanted) -> Option<Test> {
        let (size, infinity) = (sign(float) - 1, top_bits(float, float.encode(f64::INFINITY)));
        match wanted {
            Wanted::Nan => Some(self.within(size, infinity + 1, size)),
            Wanted::Infinity => Some(self.within(size, infinity, infinity)),
            Wanted::Number(number) => {
                let (exact, bits) = (float.encode(number), top_bits(float, float.encode(number)));
                let fits = Value::new(exact, float.size(), Type::Float(float)).is(wanted);
                fits.then(|| self.within(size | sign(float), bits, bits))
            }
            Wanted::Integer(_) => None,
        }
    }

    fn is_not(self, float: Float, wanted: Wanted) -> Option<Test> {
        self.is(float, wanted).map(|it| Test { first: it.last + 1, last: it.first.wrapping_sub(1), ..it })
    }
}

/// The places for a value of this type in `size` bytes of these registers.
fn lanes(code: &Code, registers: &[u32], size: u64, float: Float) -> Vec<Lane> {
    let words = registers.iter().flat_map(|&index| {
        let bits = code.registers.get(index as usize).map_or(0, |it| it.bits);
        (0..if bits > 1 { bits.div_ceil(32) as u8 } else { 0 })
            .map(move |word| Word::Register { index, word })
    });
    let (words, unit) = (words.collect::<Vec<_>>(), u64::from(float.size()));
    let tops = (0..size / unit).map(|nth| nth * unit + if float == Float::Double { 4 } else { 0 });
    tops.filter_map(|top| Some(Lane { word: *words.get(top as usize / 4)?, shift: top as u32 % 4 * 8 }))
        .collect()
}

/// What a wanted value may be stored as. An infinity often becomes a NaN first.
pub fn outcomes(wanted: Wanted) -> impl Iterator<Item = Wanted> {
    [wanted].into_iter().chain((wanted == Wanted::Infinity).then_some(Wanted::Nan))
}

impl Taps {
    pub fn new(code: &Code, decoded_instructions: &[DecodedInstruction], wanted: Wanted) -> Taps {
        let computed: BTreeSet<_> =
            decoded_instructions.iter().filter_map(DecodedInstruction::float_result).collect();
        let mut floats = computed.clone();
        // Rounding to bf16 can be done with integer instructions.
        floats.extend(computed.get(&Float::Single).map(|_| Float::Brain));
        // Such a kernel sends its results out through shared memory.
        let stores_in_bulk = decoded_instructions.iter().any(|it| it.is(Special::BulkStore));

        let (mut stores, mut results) = (Vec::new(), Vec::new());
        for (index, decoded) in (0..).zip(decoded_instructions) {
            if matches!(decoded.kind, Kind::Store | Kind::Atomic { .. })
                && decoded.inner_space.is_none_or(|space| space == Space::Shared && stores_in_bulk)
            {
                let anywhere = Moment::Access { span: Span::new(0, u64::MAX), reads: false, writes: true };
                let moment = if decoded.inner_space.is_some() { Moment::Before } else { anywhere };
                let tests =
                    outcomes(wanted).flat_map(|it| stored_tests(code, decoded, (&floats, &computed), it));
                stores.extend(tests.map(|tests| Tap { moment, tests, ..Tap::before(index) }));
            }
            let tests = result_tests(code, decoded_instructions, index as usize, wanted);
            results.extend(tests.into_iter().map(|tests| Tap {
                moment: Moment::After,
                tests,
                ..Tap::before(index)
            }));
        }
        let types = match wanted {
            Wanted::Integer(_) => vec![Type::Untyped],
            _ => floats.into_iter().rev().map(Type::Float).collect(),
        };
        let has_hidden_results = decoded_instructions.iter().any(|it| it.is(Special::ProductWait))
            || matches!(wanted, Wanted::Integer(_));
        Taps { stores, results, types, has_hidden_results }
    }
}

/// Alternatives, each of tests that must all hold.
fn stored_tests(
    code: &Code,
    store: &DecodedInstruction,
    (floats, computed): (&BTreeSet<Float>, &BTreeSet<Float>),
    wanted: Wanted,
) -> Vec<Vec<Test>> {
    let mut tests = Vec::new();
    if let Wanted::Integer(integer) = wanted {
        for source in &store.sources {
            let low = Value::new(integer as u64, source.size, Type::Untyped);
            let mask = Value::new(u64::MAX, source.size.min(4), Type::Untyped).bits;
            let lane = lanes(code, source.registers(), 4, Float::Single).pop().filter(|_| low.is(wanted));
            tests.extend(lane.map(|lane| vec![lane.within(mask, low.bits & mask, low.bits & mask)]));
            tests.extend(
                (source.operand == Operand::Immediate(Some(low.bits)) && low.is(wanted)).then(Vec::new),
            );
        }
        return tests;
    }
    for &float in floats {
        for source in stored_as(store, float) {
            let is_packed = source.size > 2 && float.size() == 2;
            if source.float().is_some_and(|it| it != float) || is_packed && !computed.contains(&float) {
                continue;
            }
            for lane in lanes(code, source.registers(), source.size.into(), float) {
                // The low half of a float would often pass for any NaN.
                if is_packed && wanted == Wanted::Nan {
                    let exact = SHORT_NANS.iter().filter(|it| it.0 == float);
                    tests.extend(exact.map(|&(_, bits)| vec![lane.within(0x7fff, bits, bits)]));
                } else {
                    tests.extend(lane.is(float, wanted).map(|test| vec![test]));
                }
            }
        }
    }
    tests
}

/// A store's data, with words joined where the type is wider than they are.
pub fn stored_as(store: &DecodedInstruction, float: Float) -> Vec<Source> {
    if float != Float::Double || store.sources.iter().any(|it| it.size != 4) {
        return store.sources.clone();
    }
    let pairs = store.sources.as_chunks::<2>().0.iter().filter(|[low, _]| !low.registers().is_empty());
    let join = |[low, high]: &[Source; 2]| Source {
        operand: Operand::Registers([low.registers(), high.registers()].concat()),
        size: 8,
        ..low.clone()
    };
    pairs.map(join).collect()
}

/// The result is wanted, and no source is, as far as the instruction leaves its sources to be seen.
fn result_tests(
    code: &Code,
    decoded_instructions: &[DecodedInstruction],
    index: usize,
    wanted: Wanted,
) -> Vec<Vec<Test>> {
    let (decoded, writes) = (&decoded_instructions[index], &code.instructions[index].writes);
    let float = match decoded.result {
        _ if decoded.kind == Kind::Select && wanted == Wanted::Infinity => {
            let condition = decoded.condition.map(|it| it.register);
            let mut earlier = code.instructions[..index].iter().zip(decoded_instructions).rev();
            let comparison =
                earlier.find(|(it, _)| condition.is_some_and(|register| it.writes.contains(&register)));
            comparison.filter(|(_, it)| it.tests_for_zero()).map(|_| Float::Single)
        }
        _ => decoded.float_result().filter(|_| !matches!(decoded.kind, Kind::Opaque(_))),
    };
    let Some(float) = float else { return Vec::new() };
    let is_wanted = |it: &Source| matches!(it.operand, Operand::Immediate(Some(bits)) if Value::new(bits, it.size, it.ty).is(wanted));
    if decoded.kind == Kind::Arithmetic && decoded.sources.iter().any(is_wanted) {
        return Vec::new();
    }
    let is_kept = |it: &&Source| {
        decoded.kind == Kind::Arithmetic && it.registers().iter().all(|it| !writes.contains(it))
    };
    let good_sources = decoded.sources.iter().filter(is_kept).filter_map(|source| {
        let float = source.float().filter(|it| it.size() == source.size && source.offset == 0)?;
        lanes(code, source.registers(), source.size.into(), float).pop()?.is_not(float, wanted)
    });
    let good_sources: Vec<_> = good_sources.collect();
    let size = writes
        .iter()
        .filter_map(|&it| code.registers.get(it as usize))
        .map(|it| u64::from(it.bits / 8))
        .sum();
    let results = lanes(code, writes, size, float).into_iter().filter_map(|lane| lane.is(float, wanted));
    results.map(|test| [&[test], &good_sources[..]].concat()).collect()
}
