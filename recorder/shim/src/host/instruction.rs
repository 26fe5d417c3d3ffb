//! The little that has to be known of an x86-64 instruction that touches managed memory beside a running kernel.

/// A register, by its number in the instruction set.
pub type Register = u8;

const RAX: Register = 0;
const RSP: Register = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Instruction {
    /// It reads, changes and writes a word as one. Adding to `base` makes it use another word, and has no other effect.
    Atomic {
        base: Register,
        is_wide: bool,
        is_addition: bool,
    },
    /// `rep movs` or `rep stos`, which a single step takes only one element further.
    Repeated {
        is_copy: bool,
        element: u64,
        len: u64,
    },
    Other,
}

/// `byte` gives the instruction's bytes by their offset, and is asked only for those that it has.
pub fn decode(byte: impl Fn(u64) -> u8) -> Instruction {
    const LOCK: u8 = 0xf0;
    const REPEAT: u8 = 0xf3;
    const HALF: u8 = 0x66;
    let prefixes = (0..4).take_while(|&at| [LOCK, REPEAT, HALF].contains(&byte(at))).count() as u64;
    let has = |prefix| (0..prefixes).any(|at| byte(at) == prefix);
    let rex = Some(byte(prefixes)).filter(|it| it & 0xf0 == 0x40);
    let (at, rex) = (prefixes + u64::from(rex.is_some()), rex.unwrap_or(0));
    let (opcode, at) = match byte(at) {
        0x0f => (0x0f00 | u16::from(byte(at + 1)), at + 2),
        one => (one.into(), at + 1),
    };
    // Bit tests have no form for bytes; in every other pair of opcodes, the even one is that.
    let size = match () {
        () if opcode & 1 == 0 && opcode != 0x0fba => 1,
        () if rex & 8 != 0 => 8,
        () if has(HALF) => 2,
        () => 4,
    };
    match opcode {
        0xa4 | 0xa5 | 0xaa | 0xab if has(REPEAT) => {
            return Instruction::Repeated { is_copy: opcode < 0xaa, element: size, len: at };
        }
        // `xchg` is locked with no prefix. `cmpxchg16b` has no counterpart on most GPUs.
        0x86 | 0x87 => {}
        _ if has(LOCK) && opcode != 0x0fc7 => {}
        _ => return Instruction::Other,
    }
    let (mode, middle, low) = (byte(at) >> 6, byte(at) >> 3 & 7, byte(at) & 7);
    let (low, index) = match low {
        RSP => (byte(at + 1) & 7, Some(byte(at + 1) >> 3 & 7 | (rex & 2) << 2).filter(|&it| it != RSP)),
        _ => (low, None),
    };
    let has_register = !matches!(opcode, 0x80..=0x83 | 0xf6 | 0xf7 | 0xfe | 0xff | 0x0fba);
    let inputs = [
        index,
        has_register.then_some(middle | (rex & 4) << 1),
        matches!(opcode, 0x0fb0 | 0x0fb1).then_some(RAX),
    ];
    let base = low | (rex & 1) << 3;
    if mode == 0 && low == 5 || base == RSP || inputs.contains(&Some(base)) {
        return Instruction::Other;
    }
    let is_addition = matches!((opcode, middle), (0x01 | 0x29 | 0xff | 0x0fc1, _) | (0x81 | 0x83, 0 | 5));
    Instruction::Atomic { base, is_wide: size == 8, is_addition: is_addition && size >= 4 }
}

#[cfg(test)]
mod tests {
    use super::Instruction::*;
    use super::*;

    #[test]
    fn atomics_and_repeats_are_told_from_the_rest() {
        let atomic = |base, is_wide, is_addition| Atomic { base, is_wide, is_addition };
        let cases: [(&str, &[u8], Instruction); 16] = [
            ("lock addl $1, (%rbx)", &[0xf0, 0x83, 0x03, 1], atomic(3, false, true)),
            ("lock subq $3, 8(%r12)", &[0xf0, 0x49, 0x83, 0x6c, 0x24, 8, 3], atomic(12, true, true)),
            ("lock xadd %eax, (%rdx,%rcx,4)", &[0xf0, 0x0f, 0xc1, 0x04, 0x8a], atomic(2, false, true)),
            ("lock incl 0(%r13)", &[0xf0, 0x41, 0xff, 0x45, 0], atomic(13, false, true)),
            ("lock addw %ax, (%rdi)", &[0x66, 0xf0, 0x01, 0x07], atomic(7, false, false)),
            ("lock orb $0, (%rax)", &[0xf0, 0x80, 0x08, 0], atomic(0, false, false)),
            ("lock btsq $5, (%rdi)", &[0xf0, 0x48, 0x0f, 0xba, 0x2f, 5], atomic(7, true, false)),
            ("lock cmpxchg %rsi, (%rdi)", &[0xf0, 0x48, 0x0f, 0xb1, 0x37], atomic(7, true, false)),
            ("xchg %eax, (%rdi)", &[0x87, 0x07], atomic(7, false, false)),
            ("xchg %rdi, (%rdi)", &[0x48, 0x87, 0x3f], Other),
            ("lock cmpxchg %esi, (%rax)", &[0xf0, 0x0f, 0xb1, 0x30], Other),
            ("lock cmpxchg16b (%rdi)", &[0xf0, 0x48, 0x0f, 0xc7, 0x0f], Other),
            ("rep movsb", &[0xf3, 0xa4], Repeated { is_copy: true, element: 1, len: 2 }),
            ("rep stosq", &[0xf3, 0x48, 0xab], Repeated { is_copy: false, element: 8, len: 3 }),
            ("add %eax, (%rdi)", &[0x01, 0x07], Other),
            ("movss (%rdi), %xmm0", &[0xf3, 0x0f, 0x10, 0x07], Other),
        ];
        for (text, bytes, expected) in cases {
            assert_eq!(decode(|offset| bytes[offset as usize]), expected, "{text}");
        }
    }
}
