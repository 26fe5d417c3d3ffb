use std::fmt;

/// A `CUresult`. Open, so that the codes of newer drivers survive.
#[repr(transparent)]
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u32);

macro_rules! statuses {
    ($($name:ident = $code:literal, $meaning:literal;)*) => {
        impl Status {
            $(pub const $name: Status = Status($code);)*

            /// What went wrong, in words. It needs no driver, so that a trace reads the same anywhere.
            pub fn meaning(self) -> Option<&'static str> {
                match self.0 {
                    $($code => Some($meaning),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    SUCCESS = 0, "no error";
    INVALID_VALUE = 1, "invalid argument";
    OUT_OF_MEMORY = 2, "out of memory";
    NOT_INITIALIZED = 3, "driver not initialised";
    DEINITIALIZED = 4, "driver shutting down";
    STUB_LIBRARY = 34, "the driver library is a stub";
    DEVICE_UNAVAILABLE = 46, "the device is busy or unavailable";
    NO_DEVICE = 100, "no CUDA device";
    INVALID_DEVICE = 101, "invalid device number";
    INVALID_IMAGE = 200, "invalid kernel image";
    INVALID_CONTEXT = 201, "invalid context";
    NO_BINARY_FOR_GPU = 209, "no kernel image for this GPU";
    ECC_UNCORRECTABLE = 214, "uncorrectable ECC error";
    INVALID_PTX = 218, "PTX does not compile";
    UNSUPPORTED_PTX_VERSION = 222, "PTX is newer than the driver";
    FILE_NOT_FOUND = 301, "file not found";
    INVALID_HANDLE = 400, "invalid handle";
    NOT_FOUND = 500, "symbol not found";
    NOT_READY = 600, "not ready";
    ILLEGAL_ADDRESS = 700, "illegal memory access";
    LAUNCH_OUT_OF_RESOURCES = 701, "too many resources requested for launch";
    LAUNCH_TIMEOUT = 702, "launch timed out";
    ASSERT = 710, "device-side assert";
    HARDWARE_STACK_ERROR = 714, "hardware stack error";
    ILLEGAL_INSTRUCTION = 715, "illegal instruction";
    MISALIGNED_ADDRESS = 716, "misaligned address";
    INVALID_ADDRESS_SPACE = 717, "operation not supported on this address space";
    INVALID_PC = 718, "invalid program counter";
    LAUNCH_FAILED = 719, "launch failure";
    COOPERATIVE_LAUNCH_TOO_LARGE = 720, "too many blocks in a cooperative launch";
    NOT_PERMITTED = 800, "operation not permitted";
    NOT_SUPPORTED = 801, "operation not supported";
    DRIVER_MISMATCH = 803, "the driver library and kernel module do not match";
    UNKNOWN = 999, "unknown error";
}

impl Status {
    pub fn is_ok(self) -> bool {
        self == Status::SUCCESS
    }

    /// Whether a kernel caused it. The context is then lost, and every later call returns it too.
    pub fn is_fault(self) -> bool {
        matches!(self.0, 700 | 702 | 710 | 714..=719)
    }

    pub fn check(self, call: &'static str) -> Result<(), CallError> {
        if self.is_ok() { Ok(()) } else { Err(CallError { call, status: self }) }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.meaning() {
            Some(meaning) => write!(f, "{meaning} (CUDA error {})", self.0),
            None => write!(f, "CUDA error {}", self.0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {status}")]
pub struct CallError {
    pub call: &'static str,
    pub status: Status,
}
