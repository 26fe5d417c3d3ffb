//! Managed allocations are served from pinned host memory. Both sides reach it at one address, and the
//! host's stores can be found by hashing it. Nothing is protected, so system calls can write to it, and
//! the program's signal handlers are left alone.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rewarp_driver::abi::Handle;
use rewarp_driver::addresses::MANAGED_VARIABLES;
use rewarp_driver::{HostBuffer, Status};
use rewarp_image::ManagedVariable;
use rewarp_trace::{Span, SpanMap, Variable, page};

use super::advice::Advice;
use crate::host::memory::Rows;
use crate::real::driver;
use crate::recording::{modules, with_recording};

/// Portable, and mapped for the device.
const FLAGS: u32 = 3;

/// By start. It is apart from the recording, which may stop before the program frees them.
fn served() -> MutexGuard<'static, SpanMap<Advice>> {
    static SERVED: Mutex<SpanMap<Advice>> = Mutex::new(SpanMap::new());
    SERVED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn allocate(size: usize) -> Result<Rows, Status> {
    let mut start = std::ptr::null_mut();
    // SAFETY: on success `start` has `size` bytes behind it.
    unsafe {
        driver().cuMemHostAlloc(&mut start, size, FLAGS).check("cuMemHostAlloc").map_err(|it| it.status)?;
        start.cast::<u8>().write_bytes(0, size);
    }
    let span = Span::new(start as u64, size as u64);
    served().insert(span, Advice::default());
    // SAFETY: it stays until the program frees it.
    Ok(unsafe { Rows::new(span) })
}

/// An image's code, changed to use served memory for its managed variables, and where each of them is.
type Served = (Vec<u8>, Vec<Variable>);

/// `None` if the image has no managed variables, or is one that the driver is going to refuse. `placed` has them
/// if another context has loaded the image already.
pub(super) fn serve_variables(
    image: &[u8],
    mut placed: Vec<Variable>,
) -> Result<Option<Served>, Box<dyn std::error::Error>> {
    static NEXT: AtomicU64 = AtomicU64::new(MANAGED_VARIABLES);
    let device = driver().current_device().unwrap_or(0);
    let (Ok(sm), Some(())) = (driver().architecture(device), with_recording(|_| ())) else { return Ok(None) };
    let Ok(code) = modules::code(image, sm) else { return Ok(None) };
    let variables = code.managed_variables().unwrap_or_default();
    if variables.is_empty() {
        return Ok(None);
    }
    // The driver too would make a context for them.
    if driver().current_context()? == Handle::NULL {
        driver().set_current_context(driver().retain_primary_context(device)?)?;
    }
    for ManagedVariable { name, size, initial } in variables {
        if placed.iter().any(|variable| variable.name == name) {
            continue;
        }
        let span = Span::new(NEXT.fetch_add(size.max(1).next_multiple_of(page::SIZE), Relaxed), size.max(1));
        let mut memory =
            HostBuffer::at(driver(), span.start, span.len.next_multiple_of(page::SIZE) as usize)?;
        memory.bytes()[..span.len as usize].iter_mut().zip(initial).for_each(|(to, byte)| *to = byte);
        served().insert(span, Advice::default());
        // Like the changed image, it is never freed.
        let memory = Box::leak(Box::new(memory));
        // SAFETY: the span is in that memory.
        with_recording(|recording| recording.serve_variable(unsafe { Rows::new(span) }, memory));
        placed.push(Variable { name, span, constant: false });
    }
    let addresses = placed.iter().map(|variable| (&*variable.name, variable.span.start)).collect();
    Ok(Some((code.with_managed_variables_at(&addresses)?, placed)))
}

/// `None` if the address is not that of a served allocation. One whose context is gone has been freed with
/// it, and its address may have been given out again.
pub(super) fn free(address: u64) -> Option<Status> {
    served().remove(address)?;
    // SAFETY: the driver checks that this is pinned memory of its own.
    Some(unsafe { driver().cuMemFreeHost(address as *mut c_void) })
        .filter(|&status| status != Status::INVALID_VALUE)
}

pub(super) fn allocation_at(address: u64) -> Option<Span> {
    served().span_at(address)
}

/// Gives `action` the advice of the allocation that `range` begins in, and the pages of `range`. `None` if it is not
/// served. The call is invalid if `range` leaves the allocation, or if `action` gives nothing.
pub(super) fn with_advice(
    range: Span,
    action: impl FnOnce(&mut Advice, Span) -> Option<()>,
) -> Option<Status> {
    const HOST_PAGE: u64 = 4096;
    let mut served = served();
    let allocation = served.span_at(range.start)?;
    // Natively, each allocation begins a page.
    let within = Span::new(range.start - allocation.start, range.len);
    let is_valid = range.len > 0 && range.len <= allocation.len.next_multiple_of(HOST_PAGE) - within.start;
    let done = is_valid.then(|| action(served.get_or_default(allocation), within.rounded_out(HOST_PAGE)));
    Some(done.flatten().map_or(Status::INVALID_VALUE, |()| Status::SUCCESS))
}
