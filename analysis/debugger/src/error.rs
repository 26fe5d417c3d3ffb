use rewarp_trace::Dim3;

/// The debugger stays where it was, and can go on, after any of these.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Replay(#[from] rewarp_replayer::Error),
    #[error(transparent)]
    Trace(#[from] rewarp_trace::Error),
    #[error("the trace has no launches")]
    NoLaunches,
    #[error(transparent)]
    DamagedHistory(#[from] rewarp_history::Damaged),
    #[error("there is no thread {index}: the block is {size}")]
    NoSuchThread { index: Dim3, size: Dim3 },
    #[error("thread {0} has no steps in the history: the launch ended before it began, or the log is full")]
    NoSteps(Dim3),
    #[error("there is no frame {number}: the stack has frames 0 to {outermost}")]
    NoSuchFrame { number: usize, outermost: usize },
    #[error("the outermost frame has no caller to finish in")]
    OutermostFrame,
    #[error("there is no breakpoint {0}")]
    NoSuchBreakpoint(u32),
    #[error("this code has no line information; build it with -G or -lineinfo")]
    NoLines,
    #[error("the launched code has no source file \"{0}\"")]
    NoSuchFile(String),
    #[error("{file} has no code at or after line {line}")]
    NoSuchLine { file: String, line: u32 },
    #[error("the launched code has no function \"{0}\"")]
    NoSuchFunction(String),
    #[error("{function} has no instruction at offset {offset:#x}")]
    NoSuchInstruction { function: String, offset: u64 },
    #[error("\"{0}\" is not a line, FILE:LINE, a function or *OFFSET")]
    BadLocation(String),
    #[error("this code has no register \"{0}\"")]
    NoSuchRegister(String),
    #[error("there is no variable \"{0}\" in this frame")]
    NoSuchVariable(String),
    #[error(
        "\"{name}\" is the constant at {place}, whose value nvcc leaves out of its debug information; ::{name} would name a global"
    )]
    OmittedConstant { name: String, place: String },
    #[error("this code has no information on variables; build it with -G, or use `info registers`")]
    NoVariables,
    #[error("there is no value ${0} yet")]
    NoSuchValue(usize),
    #[error("{ty} has no member \"{name}\"")]
    NoSuchMember { ty: String, name: String },
    #[error("cannot {action} a value of type {ty}")]
    WrongType { action: &'static str, ty: String },
    #[error("the value is not in addressable memory")]
    NoAddress,
    #[error("index {index} is outside {ty}")]
    OutOfBounds { index: i128, ty: String },
    #[error("cannot repeat a value {0} times")]
    BadCount(i128),
    #[error("a recording cannot call functions")]
    NoCalls,
    #[error("this launch's code has no type {0}")]
    NoSuchType(String),
    #[error("the kernel has no parameter {0}")]
    NoSuchParameter(usize),
    #[error("\"{0}\" cannot name a convenience variable")]
    ReservedName(String),
    #[error("the value is <{0}>")]
    NotKnown(crate::Unknown),
    #[error("\"{0}\" cannot change, so there is nothing to watch")]
    NothingToWatch(String),
    #[error("there is no block {index}: the grid is {size}")]
    NoSuchBlock { index: Dim3, size: Dim3 },
    #[error("the launch ran differently this time, and the thread does not come to that place")]
    PositionLost,
    #[error("division by zero")]
    DivisionByZero,
    #[error("syntax error: expected {expected}, found {found}")]
    Syntax { expected: &'static str, found: String },
    #[error("\"{name}\" has several meanings here, named {}", .meanings.join(", "))]
    Ambiguous { name: String, meanings: Vec<String> },
}

impl Error {
    pub(crate) const INTERRUPTED: Error = Error::Replay(rewarp_replayer::Error::Interrupted);

    pub fn is_interruption(&self) -> bool {
        matches!(self, Error::Replay(rewarp_replayer::Error::Interrupted))
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
