//! The operands of each thread: edge values in all pairs, then seeded random ones.

pub const THREADS: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Integer { bits: u32 },
    Float { exponent: u32, fraction: u32 },
}

/// What fills an operand's 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    pub kind: Kind,
    /// Part of a matrix, in which one NaN would hide much else.
    pub tame: bool,
}

impl Kind {
    /// From a PTX type. A packed one has the kind of its elements.
    pub fn of(name: &str) -> Option<Kind> {
        let (exponent, fraction) = match name.trim_end_matches("x2") {
            "f16" => (5, 10),
            "bf16" => (8, 7),
            "f32" | "tf32" => (8, 23),
            "f64" => (11, 52),
            "e4m3" => (4, 3),
            "e5m2" => (5, 2),
            "pred" => return Some(Kind::Integer { bits: 8 }),
            name => return Some(Kind::Integer { bits: name.strip_prefix(['b', 's', 'u'])?.parse().ok()? }),
        };
        Some(Kind::Float { exponent, fraction })
    }

    pub fn bits(self) -> u32 {
        match self {
            Kind::Integer { bits } => bits,
            Kind::Float { exponent, fraction } => 1 + exponent + fraction,
        }
    }

    fn edges(self) -> Vec<u64> {
        let sign = 1u64 << (self.bits() - 1);
        let Kind::Float { exponent, fraction } = self else {
            let small =
                [0, 1, 2, 3, 7, 8, 15, 16, 24, 31, 32, 33, 63, 64, 65, 127, 128, 255, 256, -1, -2, -129];
            let large =
                [0x7fff, 0x8000, 0xffff, 0x80_0000, 0x100_0001, 0xffff_ffff, sign - 1, sign, sign + 1];
            return small.map(|value: i64| value as u64).into_iter().chain(large).collect();
        };
        let (unit, half) = (1u64 << fraction, 1u64 << (fraction - 1));
        let (one, infinity) = (((1 << (exponent - 1)) - 1) * unit, ((1 << exponent) - 1) * unit);
        let both_signs = [0, 1, unit - 1, unit, one - unit, one, one + half, infinity - 1, infinity];
        let nans =
            [infinity + 1, infinity + half, sign - 1, sign + infinity + half + 1, sign + infinity + half / 2];
        let others =
            [unit + 1, 2 * unit - 1, one - 1, one + 1, one + unit, one + unit + half / 2, infinity - unit];
        both_signs.into_iter().flat_map(|bits| [bits, bits | sign]).chain(nans).chain(others).collect()
    }

    fn random(self, random: &mut Random, style: usize, tame: bool) -> u64 {
        let Kind::Float { exponent, fraction } = self else {
            let shifted = random.next() >> (63 - random.below(self.bits().into()));
            return [random.next(), shifted, shifted.wrapping_neg(), random.below(70)][style % 4];
        };
        let (top, bias) = ((1i64 << exponent) - 1, (1i64 << (exponent - 1)) - 1);
        let (least, most) = match style % 8 {
            0 | 1 => (-2, 2),
            2 => (-10, 6),
            3 => (-27, 17),
            4 => (5, 65),
            5 => (-bias, fraction as i64 / 4 - bias),
            6 => (-152, 129),
            _ if tame => (-bias / 2 - 10, -bias / 2 + 2),
            _ => (-bias, bias + 1),
        };
        let (least, most) = ((least + bias).clamp(0, top - 1), (most + bias).clamp(0, top - i64::from(tame)));
        let field = least as u64 + random.below((most - least + 1) as u64);
        // Few bits, give or take one unit, make ties and near ties.
        let sparse = (random.next() << random.below(fraction.into()) << 1)
            .wrapping_add(random.below(4) / 2 * (2 * random.below(2)).wrapping_sub(1));
        let bits = if random.below(2) == 0 { random.next() } else { sparse };
        (random.below(2) << exponent | field) << fraction | bits & ((1 << fraction) - 1)
    }
}

/// xorshift64*.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 ^= self.0 >> 12;
        self.0 ^= self.0 << 25;
        self.0 ^= self.0 >> 27;
        self.0.wrapping_mul(0x2545_f491_4f6c_dd1d)
    }

    fn below(&mut self, limit: u64) -> u64 {
        (self.next() >> 16) % limit
    }
}

/// A 64-bit value for each operand of each thread, thread by thread. Narrower elements repeat to fill it.
pub fn generate(operands: &[Operand]) -> Vec<u64> {
    let (mut random, mut values) = (Random(0x5eed), Vec::new());
    let all_edges: Vec<_> = operands.iter().map(|operand| operand.kind.edges()).collect();
    for thread in 0..THREADS {
        for (index, (&Operand { kind, tame }, edges)) in operands.iter().zip(&all_edges).enumerate() {
            let element = |shift: u32| {
                let in_pairs = !tame && thread < 1024 && (operands.len() > 1 || thread < 32);
                let bits = if in_pairs && index < 2 && shift == 0 {
                    edges[(thread >> (5 * index)) % 32 % edges.len()]
                } else if in_pairs || tame && thread < 256 && random.below(8 << (thread / 64)) == 0 {
                    edges[random.below(edges.len() as u64) as usize]
                } else {
                    // A warp's operands share a style, but for those of every other warp after the second.
                    let own = if index >= 2 && !tame && thread / 256 % 2 == 1 {
                        random.below(8) as usize
                    } else {
                        0
                    };
                    kind.random(&mut random, thread / 32 + own, tame)
                };
                (bits & u64::MAX >> (64 - kind.bits())) << shift
            };
            values.push((0..64).step_by(kind.bits() as usize).map(element).fold(0, |all, bits| all | bits));
        }
    }
    values
}
