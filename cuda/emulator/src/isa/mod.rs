//! Decodes each instruction, once, to a closure that runs it for a whole warp.
//!
//! Decoding returns `None` for anything that it does not fully understand, down to a single unknown
//! modifier. Such an instruction stops the launch if a thread reaches it.

mod alloca;
mod atomic;
mod bits;
mod collective;
mod compare;
mod control;
mod convert;
mod decoder;
mod float;
mod format;
mod fragment;
mod frame;
mod integer;
mod lanes;
mod matrix;
mod mbarrier;
mod moves;
mod registers;
mod special;
mod tensor;
mod transfer;
mod types;
mod video;

use rewarp_image::ptx::Instruction;

pub use alloca::ARENA_BYTES;
pub use decoder::{Constants, Scope};
pub use frame::{Frame, SharedLayout, uses_arena};

use crate::run::{Action, Op};
use decoder::Decoder;

/// A function's instructions and the `ret` that its end implies; its prologue; and the rows of its frame.
pub fn decode(scope: &Scope, constants: &mut Constants) -> (Vec<Op>, Option<Action>, u32) {
    let implied = Instruction {
        text: "ret",
        line: 0,
        location: None,
        guard: None,
        opcode: "ret",
        modifiers: vec![],
        operands: vec![],
    };
    let mut decoder = Decoder::new(scope, constants, &implied);
    let prologue = control::prologue(&mut decoder).and_then(|()| decoder.take_action());
    let mut rows = decoder.rows();
    let ops = scope.body.instructions.iter().chain([&implied]).map(|instruction| {
        let mut decoder = Decoder::new(scope, constants, instruction);
        let understood = dispatch(&mut decoder).is_some();
        rows = rows.max(decoder.rows());
        decoder.finish(understood)
    });
    (ops.collect(), prologue, rows)
}

fn dispatch(d: &mut Decoder) -> Option<()> {
    let float = d.peek_type().is_some_and(|ty| ty.format().is_some());
    match d.opcode() {
        "add" | "sub" | "mul" | "mad" | "fma" | "div" | "sqrt" | "rcp" if float => float::arithmetic(d),
        "min" | "max" if float => float::extreme(d),
        "abs" | "neg" | "copysign" if float => float::sign(d),
        "rsqrt" | "sin" | "cos" | "lg2" | "ex2" | "tanh" => float::approximate(d),
        "add" | "sub" | "addc" | "subc" => integer::add(d),
        "mul" | "mad" | "madc" | "mul24" | "mad24" => integer::multiply(d),
        "div" | "rem" => integer::divide(d),
        "min" | "max" => integer::extreme(d),
        "abs" | "neg" | "sad" => integer::magnitude(d),
        "dp2a" | "dp4a" => integer::dot(d),
        "and" | "or" | "xor" | "not" | "cnot" | "lop3" => bits::logic(d),
        "shl" | "shr" | "shf" => bits::shift(d),
        "popc" | "clz" | "brev" | "bfind" | "fns" => bits::count(d),
        "bfe" | "bfi" | "bmsk" | "szext" => bits::field(d),
        "prmt" => bits::permute(d),
        "setp" | "set" => compare::compare(d),
        "selp" | "slct" => compare::select(d),
        "testp" => compare::classify(d),
        "cvt" => convert::convert(d),
        "mov" => moves::copy(d),
        "cvta" | "isspacep" => moves::between_spaces(d),
        "ld" | "ldu" => transfer::load(d),
        "st" => transfer::store(d),
        "cp" => transfer::copy_async(d),
        "membar" | "fence" => transfer::fence(d),
        "prefetch" | "prefetchu" | "applypriority" | "discard" | "createpolicy" | "pmevent"
        | "setmaxnreg" | "griddepcontrol" => transfer::hint(d),
        "atom" | "red" => atomic::atomic(d),
        "mbarrier" => mbarrier::operation(d),
        "shfl" => collective::shuffle(d),
        "vote" | "match" | "redux" | "elect" => collective::poll(d),
        "activemask" => collective::active_mask(d),
        "bar" | "barrier" => collective::barrier(d),
        "bra" | "brx" | "ret" | "exit" | "trap" | "brkpt" => control::jump(d),
        "call" => control::call(d),
        "alloca" | "stacksave" | "stackrestore" => alloca::operation(d),
        "nanosleep" => control::sleep(d),
        "ldmatrix" | "stmatrix" | "movmatrix" => matrix::rearrange(d),
        "mma" => matrix::mma(d),
        "wmma" => matrix::wmma(d),
        _ => video::operation(d),
    }
}
