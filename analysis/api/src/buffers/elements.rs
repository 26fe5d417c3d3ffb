//! What a buffer's bytes are, as numbers. A trace does not say, so it is guessed from how they look.

use rewarp_origin::{Element, Float, Type, Value};

/// In bytes.
const SAMPLE: usize = 1 << 18;

/// The types that a buffer's elements can be taken as: numpy's name, C's name, and numpy's code.
const ELEMENTS: [(&str, &str, &str, Type, u8); 12] = [
    ("uint8", "unsigned char", "|u1", Type::Unsigned, 1),
    ("int8", "char", "|i1", Type::Signed, 1),
    ("uint16", "unsigned short", "<u2", Type::Unsigned, 2),
    ("int16", "short", "<i2", Type::Signed, 2),
    ("uint32", "unsigned", "<u4", Type::Unsigned, 4),
    ("int32", "int", "<i4", Type::Signed, 4),
    ("uint64", "unsigned long", "<u8", Type::Unsigned, 8),
    ("int64", "long", "<i8", Type::Signed, 8),
    ("float16", "half", "<f2", Type::Float(Float::Half), 2),
    // numpy has no such type, so it gets the bits.
    ("bfloat16", "bf16", "<u2", Type::Float(Float::Brain), 2),
    ("float32", "float", "<f4", Type::Float(Float::Single), 4),
    ("float64", "double", "<f8", Type::Float(Float::Double), 8),
];

/// With numpy's code for it.
pub fn element_named(name: &str) -> Result<(Element, &'static str), String> {
    let known = ELEMENTS.iter().find(|it| it.0 == name || it.1 == name);
    known
        .map(|&(_, _, code, ty, size)| (Element { ty, size }, code))
        .ok_or_else(|| format!("\"{name}\" is none of {}", ELEMENTS.map(|it| it.0).join(", ")))
}

pub fn numbers(bytes: &[u8], element: Element) -> impl Iterator<Item = f64> {
    bytes.chunks_exact(element.size.into()).map(move |it| number(Value::of_bytes(it, element.ty)))
}

pub fn number(value: Value) -> f64 {
    let integer = || if value.ty == Type::Signed { value.signed() as f64 } else { value.bits as f64 };
    value.lanes().next().unwrap_or_else(integer)
}

/// Whether nine in ten of the words that are not zero pass; `None` if all are zero.
fn mostly(words: impl Iterator<Item = u32>, passes: impl Fn(u32) -> bool) -> Option<bool> {
    let (good, all) =
        words.filter(|&it| it != 0).fold((0, 0), |(good, all), it| (good + u32::from(passes(it)), all + 1));
    (all > 0).then_some(10 * good >= 9 * all)
}

/// numpy's name for the type. The kernel's `signature` decides between the two kinds of 16-bit float, if it names one.
pub fn guess<'a>(states: impl Iterator<Item = &'a [u8]>, signature: &str) -> &'static str {
    let words = states.flat_map(|bytes| bytes[..bytes.len().min(SAMPLE) / 8 * 8].as_chunks().0);
    let words: Vec<_> = words.map(|word| u32::from_le_bytes(*word)).collect();
    let [all, low, high] =
        [(0, 1), (0, 2), (1, 2)].map(|(first, step)| words.iter().copied().skip(first).step_by(step));
    let is_small = |word: u32| word.cast_signed().unsigned_abs() < 1 << 22;
    // The exponents of everyday numbers, of NaNs and of infinities.
    let is_usual = |high_byte: u32| matches!(high_byte & 0x7f, 0x28..=0x50 | 0x7f);
    let is_half = |word: u32| matches!(word >> 8 & 0x7f, 0x18..=0x58 | 0x7c | 0x7e | 0x7f);
    let is_double = |word: u32| matches!(word >> 20 & 0x7ff, 0x3c0..=0x440 | 0x7ff);
    let halves = || all.clone().map(|word| word & 0xffff);
    if mostly(all.clone(), is_small) == Some(true) {
        let is_wide = words.len() >= 16
            && low.zip(high).all(|(low, high)| high == (low.cast_signed() >> 31).cast_unsigned());
        return if is_wide { "int64" } else { "int32" };
    }
    if mostly(high, is_double) == Some(true) && mostly(low, |it| is_usual(it >> 24)) != Some(true) {
        return "float64";
    }
    // The low half of a float32 is noise, or ends in zeros.
    let is_numeric = |it: u32| is_half(it) && it != 0xffff;
    if mostly(halves(), is_numeric) == Some(true) && mostly(halves(), |it| it & 0xff == 0) == Some(false) {
        let signature = signature.to_lowercase();
        let looks_brain = mostly(halves(), |it| matches!(it >> 8 & 0x7f, 0x3b..=0x43 | 0x7f)) == Some(true);
        let is_brain = ["bfloat", "bf16"].iter().any(|it| signature.contains(it))
            || !signature.contains("half") && looks_brain;
        return if is_brain { "bfloat16" } else { "float16" };
    }
    if mostly(all, |it| is_usual(it >> 24)) == Some(false) { "uint32" } else { "float32" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everyday_buffers_are_told_apart() {
        let values = || (1..2000).map(|it| f64::from(it).sin() * 3.0);
        let of = |bytes: Vec<u8>| guess([&bytes[..]].into_iter(), "kernel(void*)");
        assert_eq!(of(values().flat_map(f64::to_le_bytes).collect()), "float64");
        assert_eq!(of(values().flat_map(|it| (it as f32).to_le_bytes()).collect()), "float32");
        assert_eq!(
            of(values().flat_map(|it| ((it * 64.0).round() as f32 / 128.0).to_le_bytes()).collect()),
            "float32"
        );
        assert_eq!(
            of([f32::NAN, 0.0].repeat(50).iter().flat_map(|it| it.to_le_bytes()).collect()),
            "float32"
        );
        assert_eq!(
            of(values().flat_map(|it| (((it as f32).to_bits() >> 16) as u16).to_le_bytes()).collect()),
            "bfloat16"
        );
        assert_eq!(of(values().flat_map(|it| ((it * 99.0) as i32).to_le_bytes()).collect()), "int32");
        assert_eq!(of(values().flat_map(|it| ((it * 99.0) as i64).to_le_bytes()).collect()), "int64");
    }
}
