//! What the hooks know of the managed memory that the pager serves: its variables, and the program's advice.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rewarp_driver::abi::Handle;
use rewarp_driver::{CallError, Status};
use rewarp_image::ManagedVariable;
use rewarp_trace::{Span, SpanMap, Variable};

use super::advice::Advice;
use crate::host::memory::Rows;
use crate::pager::{self, PAGE};
use crate::real::driver;
use crate::recording::{managed, modules, with_recording};

/// By allocation. It is apart from the recording, which may stop before the program frees them.
fn advice() -> MutexGuard<'static, SpanMap<Advice>> {
    static ADVICE: Mutex<SpanMap<Advice>> = Mutex::new(SpanMap::new());
    ADVICE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// With `initial`, it is a variable.
pub(super) fn allocate(size: u64, initial: Option<&[u8]>) -> Result<Span, CallError> {
    // SAFETY: it stays until the program frees it.
    let span = managed::allocate(size, initial, |span| unsafe { Rows::new(span) })?;
    // An earlier allocation may have had the address.
    advice().remove(span.start);
    Ok(span)
}

/// `None` if the address is not managed.
pub(super) fn free(address: u64) -> Option<Status> {
    managed::free(address).inspect(|status| drop(status.is_ok().then(|| advice().remove(address))))
}

/// An image's code, changed to use served memory for its managed variables, and where each of them is.
type Served = (Vec<u8>, Vec<Variable>);

/// `None` if the image has no managed variables, or is one that the driver is going to refuse. `placed` has them
/// if another context has loaded the image already.
pub(super) fn serve_variables(
    image: &[u8],
    mut placed: Vec<Variable>,
) -> Result<Option<Served>, Box<dyn std::error::Error>> {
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
        if placed.iter().all(|variable| variable.name != name) {
            placed.push(Variable { name, span: allocate(size.max(1), Some(&initial))?, constant: false });
        }
    }
    let addresses = placed.iter().map(|variable| (&*variable.name, variable.span.start)).collect();
    Ok(Some((code.with_managed_variables_at(&addresses)?, placed)))
}

/// With its context, unless it is a variable.
pub(super) fn allocation_at(address: u64) -> Option<(Span, Option<Handle>)> {
    pager::may_hold(address).then(|| pager::with(|pager| pager.allocation_at(address)))?
}

/// Gives `action` the advice of the allocation that `range` begins in, and the pages of `range`. `None` if it is not
/// served. The call is invalid if `range` leaves the allocation, or if `action` gives nothing.
pub(super) fn with_advice(
    range: Span,
    action: impl FnOnce(&mut Advice, Span) -> Option<()>,
) -> Option<Status> {
    let (allocation, _) = allocation_at(range.start)?;
    let is_valid = range.len > 0 && range.len <= allocation.rounded_out(PAGE).end() - range.start;
    let done = is_valid.then(|| action(advice().get_or_default(allocation), range.rounded_out(PAGE)));
    Some(done.flatten().map_or(Status::INVALID_VALUE, |()| Status::SUCCESS))
}
