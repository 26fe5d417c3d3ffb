//! Asks when a stream gets somewhere, and holds streams up. The safety rules are those of `calls`.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::time::Duration;

use crate::abi::Handle;
use crate::calls::{call, get};
use crate::{CallError, Driver, HostBuffer, Shape, Status};

type Result<T> = std::result::Result<T, CallError>;

/// Gives the shim and the stand-in driver the seed of `record --chaos`.
pub const CHAOS_VARIABLE: &str = "REWARP_CHAOS";

const DELAY_PTX: &str = ".version 7.0
.target sm_52
.address_size 64
.visible .entry rewarp_delay(.param .u64 nanoseconds)
{
    .reg .pred %p;
    .reg .b64 %end, %now;
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
WAIT:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %p, %now, %end;
    @%p bra WAIT;
    ret;
}";

impl Driver {
    pub fn create_timed_event(&self) -> Result<Handle> {
        get!(self.cuEventCreate(0))
    }

    pub fn create_untimed_event(&self) -> Result<Handle> {
        const DISABLE_TIMING: u32 = 2;
        get!(self.cuEventCreate(DISABLE_TIMING))
    }

    pub fn destroy_event(&self, event: Handle) -> Result<()> {
        call!(self.cuEventDestroy_v2(event))
    }

    pub fn await_event(&self, event: Handle) -> Result<()> {
        call!(self.cuEventSynchronize(event))
    }

    pub fn record_event(&self, event: Handle, stream: Handle) -> Result<()> {
        call!(self.cuEventRecord(event, stream))
    }

    pub fn has_reached(&self, event: Handle) -> Result<bool> {
        match call!(self.cuEventQuery(event)) {
            Err(error) if error.status == Status::NOT_READY => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// `None` until both have been reached. It has 24 bits of precision, and is negative if `to` came first.
    pub fn nanoseconds_between(&self, from: Handle, to: Handle) -> Result<Option<i64>> {
        match get!(self.cuEventElapsedTime(from, to)) {
            Err(error) if error.status == Status::NOT_READY => Ok(None),
            other => other.map(|ms: f32| Some((f64::from(ms) * 1e6).round() as i64)),
        }
    }

    /// Loads a module's kernels now, if it has at most so many. Loading one at its first launch waits for the GPU.
    pub fn load_kernels(&self, module: Handle, most: u32) -> Result<()> {
        let count = Some(self.kernel_count(module, false)).filter(|&count| count <= most).unwrap_or(0);
        let mut functions = vec![Handle::NULL; count as usize];
        if count > 0 {
            call!(self.cuModuleEnumerateFunctions(functions.as_mut_ptr(), count, module))?;
        }
        let mut names = functions.into_iter().filter_map(|function| self.identify(function));
        names.try_for_each(|(_, name)| self.function(module, &name).map(drop))
    }

    /// Queues a copy to a part of `to`. Dropping the buffer waits for it.
    pub fn download(&self, to: &mut HostBuffer, part: Range<usize>, from: u64, stream: Handle) -> Result<()> {
        let bytes = &mut to.bytes()[part];
        call!(self.cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), stream))
    }
}

/// Holds up one stream of the context that was current when it was made, and no other.
#[derive(Clone, Copy)]
pub enum Delayer {
    /// One thread that watches the clock.
    Kernel(Handle),
    /// For the emulator, where each stream runs its own host functions. NVIDIA's driver has one thread for all.
    HostFunction,
}

impl Delayer {
    /// A first launch may wait for the whole context, so this makes one.
    pub fn kernel(driver: &Driver) -> Result<Self> {
        let delayer =
            Delayer::Kernel(driver.function(driver.load_module(DELAY_PTX.as_bytes())?, "rewarp_delay")?);
        driver.on_new_stream(|stream| delayer.delay(driver, stream, Duration::ZERO)).map(|()| delayer)
    }

    pub fn delay(self, driver: &Driver, stream: Handle, time: Duration) -> Result<()> {
        extern "C" fn sleep(nanoseconds: usize) {
            std::thread::sleep(Duration::from_nanos(nanoseconds as u64));
        }
        let nanoseconds = time.as_nanos() as u64;
        match self {
            Delayer::Kernel(kernel) => {
                driver.launch(kernel, Shape::linear(1, 1), stream, &nanoseconds.to_le_bytes())
            }
            Delayer::HostFunction => {
                call!(driver.cuLaunchHostFunc(stream, sleep as *mut c_void, nanoseconds as *mut c_void))
            }
        }
    }
}
