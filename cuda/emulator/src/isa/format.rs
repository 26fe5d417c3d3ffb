//! Floating-point formats, and rounding to them.
//!
//! Every format fits in an `f64`, with at least two bits to spare unless it is `f64` itself. So a result
//! is computed there, rounded to odd if it is not exact, and then rounded once to its own format.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub exponent_bits: u32,
    pub fraction_bits: u32,
    /// Unused bits below the fraction.
    padding: u32,
    /// Without them, only the last code of the top exponent is not a number.
    infinities: bool,
}

const fn ieee(exponent_bits: u32, fraction_bits: u32) -> Format {
    Format { exponent_bits, fraction_bits, padding: 0, infinities: true }
}

pub const F16: Format = ieee(5, 10);
pub const BF16: Format = ieee(8, 7);
pub const TF32: Format = Format { padding: 13, ..ieee(8, 10) };
pub const F32: Format = ieee(8, 23);
pub const F64: Format = ieee(11, 52);
pub const E4M3: Format = Format { infinities: false, ..ieee(4, 3) };
pub const E5M2: Format = ieee(5, 2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Nearest,
    /// Ties away from zero.
    Away,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn from_name(name: &str) -> Option<Rounding> {
        Some(match name {
            "rn" => Rounding::Nearest,
            "rna" => Rounding::Away,
            "rz" => Rounding::Zero,
            "rm" => Rounding::Down,
            "rp" => Rounding::Up,
            _ => return None,
        })
    }

    #[inline(always)]
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Rounding::Nearest => value.round_ties_even(),
            Rounding::Away => value.round(),
            Rounding::Zero => value.trunc(),
            Rounding::Down => value.floor(),
            Rounding::Up => value.ceil(),
        }
    }

    /// A magnitude without its lowest `dropped` bits, of which there are 1 to 63.
    #[inline(always)]
    pub fn shorten(self, magnitude: u64, dropped: u32, negative: bool) -> u64 {
        let (kept, rest, half) =
            (magnitude >> dropped, magnitude & !(u64::MAX << dropped), 1 << (dropped - 1));
        let up = match self {
            Rounding::Nearest => rest + (kept & 1) > half,
            Rounding::Away => rest >= half,
            Rounding::Zero => false,
            Rounding::Down => negative && rest > 0,
            Rounding::Up => !negative && rest > 0,
        };
        kept + u64::from(up)
    }
}

/// For exponents of normal `f64` numbers.
#[inline(always)]
pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Format {
    #[inline(always)]
    pub fn sign(self) -> u64 {
        1 << (self.exponent_bits + self.fraction_bits + self.padding)
    }

    /// The NaN that a GPU makes in every format but `f64`.
    #[inline(always)]
    pub fn nan(self) -> u64 {
        (self.sign() - 1) >> self.padding << self.padding
    }

    /// The exponent of the smallest normal number.
    #[inline(always)]
    pub fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// The code after that of the largest finite number, without padding.
    #[inline(always)]
    fn overflow(self) -> u64 {
        let all = (1 << (self.exponent_bits + self.fraction_bits)) - 1;
        if self.infinities { all >> self.fraction_bits << self.fraction_bits } else { all }
    }

    pub fn largest(self) -> f64 {
        self.value((self.overflow() - 1) << self.padding)
    }

    #[inline(always)]
    pub fn value(self, bits: u64) -> f64 {
        match self {
            F64 => return f64::from_bits(bits),
            F32 => return f32::from_bits(bits as u32).into(),
            _ => {}
        }
        let code = (bits & (self.sign() - 1)) >> self.padding;
        let magnitude = if code < self.overflow() {
            let field = (code >> self.fraction_bits).max(1) - 1;
            let scale = field as i32 + self.least_exponent() - self.fraction_bits as i32;
            (code - (field << self.fraction_bits)) as i64 as f64 * power_of_two(scale)
        } else if code == self.overflow() && self.infinities {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits & self.sign() == 0 { magnitude } else { -magnitude }
    }

    /// Makes a subnormal number a zero of the same sign.
    #[inline(always)]
    pub fn flush(self, bits: u64) -> u64 {
        if (bits & (self.sign() - 1)) >> (self.fraction_bits + self.padding) == 0 {
            bits & self.sign()
        } else {
            bits
        }
    }

    #[inline(always)]
    pub fn round(self, value: f64, rounding: Rounding) -> u64 {
        if self == F64 {
            return value.to_bits();
        }
        if value.is_nan() {
            return self.nan();
        }
        let (negative, magnitude) = (value.is_sign_negative(), value.abs().to_bits());
        let field = (magnitude >> 52).max(1);
        let (significand, exponent) = (magnitude - ((field - 1) << 52), field as i32 - 1023);
        let above_least = exponent - self.least_exponent();
        let dropped = (52 - self.fraction_bits + (-above_least).max(0) as u32).min(63);
        // A carry out of the fraction, and the leading one itself, both add to the exponent field.
        let code = ((above_least.max(0) as u64) << self.fraction_bits)
            + rounding.shorten(significand, dropped, negative);
        let stays_finite = value.is_finite() && rounding.shorten(3, 2, negative) == 0;
        let code = code.min(self.overflow() - u64::from(stays_finite));
        code << self.padding | if negative { self.sign() } else { 0 }
    }
}

/// `a + b`, rounded to odd. Where that is an exact zero, its sign is the one that `rounding` gives.
#[inline(always)]
pub fn sum_to_odd(a: f64, b: f64, rounding: Rounding) -> f64 {
    let sum = a + b;
    if sum == 0.0 && rounding == Rounding::Down {
        return -(-a - b);
    }
    let from_b = sum - a;
    let error = (a - (sum - from_b)) + (b - from_b);
    if !sum.is_finite() || error == 0.0 {
        return sum;
    }
    f64::from_bits((sum.to_bits() - u64::from((error < 0.0) != (sum < 0.0))) | 1)
}
