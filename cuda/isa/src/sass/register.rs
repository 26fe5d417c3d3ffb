//! A thread's registers, and their numbers in a history.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Register {
    General(u8),
    Predicate(u8),
    Uniform(u8),
    UniformPredicate(u8),
}

type File = (&'static str, fn(u8) -> Register, u8);

/// Each file's prefix, and its size. The register after the last reads as zero or true. Before sm_100
/// there are only 63 uniform registers.
const FILES: [File; 4] = [
    ("R", Register::General, 255),
    ("P", Register::Predicate, 7),
    ("UR", Register::Uniform, 80),
    ("UP", Register::UniformPredicate, 7),
];

impl Register {
    pub const COUNT: usize = 255 + 7 + 80 + 7;

    /// `R4`, `UP0`, `RZ` or `PT`.
    pub fn parse(name: &str) -> Option<Register> {
        FILES.iter().find_map(|&(prefix, make, size)| match name.strip_prefix(prefix)? {
            "Z" | "T" => Some(make(size)),
            number => number.parse().ok().filter(|&number| number < size).map(make),
        })
    }

    fn parts(self) -> (usize, u8) {
        match self {
            Register::General(number) => (0, number),
            Register::Predicate(number) => (1, number),
            Register::Uniform(number) => (2, number),
            Register::UniformPredicate(number) => (3, number),
        }
    }

    pub fn number(self) -> u8 {
        self.parts().1
    }

    pub fn is_predicate(self) -> bool {
        matches!(self, Register::Predicate(_) | Register::UniformPredicate(_))
    }

    pub fn constant_value(self) -> Option<u32> {
        let (file, number) = self.parts();
        (number == FILES[file].2).then_some(self.is_predicate().into())
    }

    /// The register `count` places on, which holds a higher word of a wide value.
    pub fn plus(self, count: u8) -> Register {
        let (file, number) = self.parts();
        FILES[file].1(number.saturating_add(count).min(FILES[file].2))
    }

    /// Its index in [`Register::table`]. Constants have none.
    pub fn index(self) -> u32 {
        let (file, number) = self.parts();
        FILES[..file].iter().map(|&(_, _, size)| u32::from(size)).sum::<u32>() + u32::from(number)
    }

    /// The inverse of [`Register::index`].
    pub fn at(index: u32) -> Register {
        let mut all = FILES.iter().flat_map(|&(_, make, size)| (0..size).map(make));
        all.nth(index as usize).expect("the index is one of the table's")
    }

    pub fn table() -> Vec<rewarp_trace::history::Register> {
        let all = FILES
            .iter()
            .flat_map(|&(prefix, make, size)| (0..size).map(move |number| (prefix, make(number))));
        all.map(|(prefix, register)| rewarp_trace::history::Register {
            name: format!("{prefix}{}", register.number()),
            bits: if register.is_predicate() { 1 } else { 32 },
        })
        .collect()
    }
}

/// A predicate as an instruction names it: `P0` or `!P0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition {
    pub register: Register,
    pub negated: bool,
}

impl Condition {
    pub fn parse(text: &str) -> Option<Condition> {
        let register =
            Register::parse(text.trim_start_matches('!')).filter(|register| register.is_predicate())?;
        Some(Condition { register, negated: text.starts_with('!') })
    }
}
