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

pub use alloca::{ARENA_BYTES, uses_arena};
pub use decoder::{Constants, Scope};
pub use frame::Frame;

use crate::run::{Context, Source, Stop, Target};
use decoder::Decoder;

/// Acts for the lanes in `Context::mask`. If it fails, it has changed nothing that can be seen.
pub type Action = Box<dyn Fn(&mut Context) -> Result<(), Stop> + Send + Sync>;

pub struct Op {
    pub action: Option<Action>,
    /// Takes effect after the action.
    pub control: Control,
    /// The predicate's row, and all ones if it is negated.
    pub guard: Option<(u32, u32)>,
    /// Index in the program.
    pub function: u32,
    /// See [`crate::flow`].
    pub rank: u32,
    /// Lanes may be waiting here for others to catch up.
    pub joins: bool,
    pub caveats: u8,
    /// Indices of the function's registers.
    pub writes: Vec<u32>,
}

pub enum Control {
    Next,
    /// Goes on to the next instruction once the warp has slept.
    Pause,
    Branch(u32),
    Table(Source, Vec<u32>),
    Call(Box<Call>),
    Return,
    Exit,
    Collective(Box<Collective>),
    Barrier(Box<Barrier>),
    Unsupported,
}

pub struct Call {
    pub callee: Callee,
    /// Fetches the results that go to registers.
    pub epilogue: Option<Action>,
    pub results: Vec<u32>,
}

#[derive(Clone, Copy)]
pub enum Callee {
    /// Index in the program.
    Direct(usize),
    Indirect(Source),
}

/// An instruction at which lanes of a warp wait for each other.
pub struct Collective {
    pub members: Source,
    /// What each lane shows the others.
    pub value: Source,
    pub finish: Option<Action>,
}

/// Gives a barrier's result from the numbers of true and false votes.
pub type Reduction = fn([u32; 2]) -> u32;

pub struct Barrier {
    pub number: Source,
    pub threads: Option<Source>,
    pub waits: bool,
    pub vote: Source,
    pub result: Option<(Target, Reduction)>,
}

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
