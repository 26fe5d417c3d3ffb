//! What the emulator refuses. A kernel's own failure is not an error but an [`crate::Ending`].

use rewarp_image::ptx;
use rewarp_trace::Span;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("address {0:#x} is not mapped")]
    Unmapped(u64),
    #[error("cannot map {} bytes at {:#x}: {reason}", span.len, span.start)]
    CannotMap { span: Span, reason: String },
    #[error(transparent)]
    Ptx(#[from] ptx::Error),
    #[error("the module has no kernel named {0:?}")]
    NoSuchKernel(String),
    /// A GPU would refuse it too, with `CUDA_ERROR_INVALID_VALUE`.
    #[error("cannot launch {kernel:?}: {reason}")]
    InvalidLaunch { kernel: String, reason: String },
    /// The launch stopped part-way.
    #[error("kernel {kernel:?} reached {instruction:?} at PTX line {line}, which the emulator cannot run")]
    Unsupported { kernel: String, instruction: String, line: u32 },
}
