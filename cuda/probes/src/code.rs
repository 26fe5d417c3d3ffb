//! Writes a run of machine code as a listing.

use rewarp_isa::sass::encode::Op;

/// A `Vec<Op>` of its parts in order, each an instruction or any number of them.
macro_rules! code {
    ($($part:expr),* $(,)?) => {{
        let mut code = Vec::new();
        $(crate::code::Part::append_to($part, &mut code);)*
        code
    }};
}

pub(crate) use code;

/// `Item` only keeps the two implementations apart.
pub trait Part<Item> {
    fn append_to(self, code: &mut Vec<Op>);
}

impl Part<()> for Op {
    fn append_to(self, code: &mut Vec<Op>) {
        code.push(self);
    }
}

impl<I: IntoIterator<Item = Op>> Part<Op> for I {
    fn append_to(self, code: &mut Vec<Op>) {
        code.extend(self);
    }
}
