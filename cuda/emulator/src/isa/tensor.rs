//! The sums of products that tensor cores compute, as an H100 does.

use super::float::fused;
use super::format::{F16, F64, Format, Rounding, power_of_two, sum_to_odd};
use super::types::Type;

/// The bits below the largest term's leading one that the adder keeps; lower bits are cut off.
const ADDER_FRACTION_BITS: i32 = 25;

#[derive(Clone, Copy)]
pub enum Arithmetic {
    /// `width` is how many products go through the adder at once.
    Float {
        rounding: Rounding,
        width: usize,
    },
    Integer {
        saturate: bool,
    },
    /// Counts the bits of `a ^ b`, or else of `a & b`.
    Bits {
        xor: bool,
    },
}

/// A number, and the exponent that its encoding has.
#[derive(Clone, Copy)]
struct Term {
    value: f64,
    exponent: i32,
}

fn term(format: Format, bits: u64) -> Term {
    let value = format.value(bits);
    let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(format.least_exponent());
    // A zero takes no part in the alignment.
    Term { value, exponent: if value == 0.0 { -4096 } else { exponent } }
}

/// `mma` has no 8-bit floats on an H100. ptxas widens them to `f16`, sums the first two of every four
/// elements and then the others, and adds C last.
fn terms(format: Format, matrix: &[u64], depth: usize, eight_bits: bool) -> Vec<Term> {
    if !eight_bits {
        return matrix.iter().map(|&bits| term(format, bits)).collect();
    }
    let halves = matrix.chunks(depth).flat_map(|line| [line, &line[2..]]);
    let reordered = halves.flat_map(|half| half.chunks(2).step_by(2).flatten());
    reordered.map(|&bits| term(F16, F16.round(format.value(bits), Rounding::Nearest))).collect()
}

/// One pass through the adder: exact products, aligned to the largest term, cut, summed, and rounded once.
fn pass(a: &[Term], b: &[Term], c: Term, result: Format) -> u64 {
    let products =
        || a.iter().zip(b).map(|(a, b)| Term { value: a.value * b.value, exponent: a.exponent + b.exponent });
    let (rough, largest) =
        products().fold((c.value, c.exponent), |(sum, most), p| (sum + p.value, most.max(p.exponent)));
    if !rough.is_finite() {
        return result.round(rough, Rounding::Nearest);
    }
    let unit = largest.max(-133) - ADDER_FRACTION_BITS;
    let scale = power_of_two(-unit);
    let sum: i64 = products().chain([c]).map(|term| (term.value * scale) as i64).sum();
    let value = sum as f64 * power_of_two(unit);
    match result {
        F16 if value.abs() <= power_of_two(-25) => 0,
        F16 => result.round(value, Rounding::Nearest),
        _ if value.abs() >= power_of_two(128) => result.round(value, Rounding::Nearest),
        _ => result.round(value, Rounding::Zero),
    }
}

/// `A * transpose(B) + C`, where each line of A and of B has `depth` elements. The types are those of A,
/// B, C and the result.
pub fn multiply(arithmetic: Arithmetic, types: [Type; 4], depth: usize, [a, b, c]: [&[u64]; 3]) -> Vec<u64> {
    let columns = b.len() / depth;
    // Where the lines of A and of B that make a cell lie.
    let line = |number: usize| number * depth..(number + 1) * depth;
    let (of_a, of_b) = (|cell: usize| line(cell / columns), |cell: usize| line(cell % columns));
    let pairs = |cell: usize| a[of_a(cell)].iter().copied().zip(b[of_b(cell)].iter().copied());
    let cells = c.iter().copied().enumerate();
    match (arithmetic, types.map(Type::format)) {
        (Arithmetic::Float { rounding, .. }, [Some(F64), ..]) => {
            cells.map(|(cell, c)| pairs(cell).fold(c, |sum, (a, b)| fused(rounding, [a, b, sum]))).collect()
        }
        (Arithmetic::Float { width, .. }, [Some(left), Some(right), Some(addend), Some(result)]) => {
            let eight_bits = types[0].bits == 8;
            let (a, b) = (terms(left, a, depth, eight_bits), terms(right, b, depth, eight_bits));
            let dot = |cell, c| {
                let passes = a[of_a(cell)].chunks(width).zip(b[of_b(cell)].chunks(width));
                let add = |(format, sum), (a, b)| (result, pass(a, b, term(format, sum), result));
                passes.fold((addend, c), add).1
            };
            let then_add = |cell, c| {
                let sum = sum_to_odd(result.value(dot(cell, 0)), addend.value(c), Rounding::Nearest);
                result.round(sum, Rounding::Nearest)
            };
            cells.map(|(cell, c)| if eight_bits { then_add(cell, c) } else { dot(cell, c) }).collect()
        }
        (Arithmetic::Bits { xor }, _) => cells
            .map(|(cell, c)| c + pairs(cell).map(|(a, b)| if xor { a ^ b } else { a & b }).sum::<u64>())
            .collect(),
        _ => {
            let saturate = matches!(arithmetic, Arithmetic::Integer { saturate: true });
            let dot = |(cell, c)| {
                let products = pairs(cell)
                    .map(|(a, b)| (types[0].integer(a) as i64).wrapping_mul(types[1].integer(b) as i64));
                let sum = types[2].integer(c) + i128::from(products.fold(0, i64::wrapping_add));
                (if saturate { types[3].saturate(sum) } else { sum }) as u64
            };
            cells.map(dot).collect()
        }
    }
}
