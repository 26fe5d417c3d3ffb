//! Launches the kernel that sums memory for a sketch. It has a module of its own, which few programs ever need.

use crate::abi::Handle;
use crate::moves::{Move, Mover};
use crate::{CallError, Driver, Shape};

pub const PTX: &str = include_str!("sketch.ptx");
pub const KERNEL: &str = "sketch_span";
pub const THREADS: u32 = 1024;
const BYTES_PER_BLOCK: u64 = 1 << 20;

/// It belongs to one context.
#[derive(Clone, Copy)]
pub struct Sketcher {
    driver: &'static Driver,
    kernel: Handle,
    /// That of the [`Mover`], so that cancelling a batch cancels its sums too.
    control: u64,
}

impl Sketcher {
    /// Loading code may wait for the whole context, so that had better be idle.
    pub fn new(driver: &'static Driver, mover: &Mover) -> Result<Self, CallError> {
        let kernel = driver.function(driver.load_module(PTX.as_bytes())?, KERNEL)?;
        Ok(Sketcher { driver, kernel, control: mover.control })
    }

    /// Like a move, but what arrives is the sums. `from` and `len` are multiples of 4, and `len` is not 0.
    pub fn queue(&self, Move { from, to, len }: Move, batch: u64, stream: Handle) -> Result<(), CallError> {
        let parameters = [self.control, batch, from, len, to].map(u64::to_le_bytes);
        let shape = Shape::linear(len.div_ceil(BYTES_PER_BLOCK) as u32, THREADS);
        self.driver.launch(self.kernel, shape, stream, parameters.as_flattened())
    }
}
