//! Other devices and other processes.

use std::collections::BTreeMap;
use std::sync::Mutex;

use rewarp_driver::Status;
use rewarp_driver::abi::{Handle, IpcHandle};
use rewarp_trace::Span;

use super::stream::EVENTS;
use super::{check_device, cuMemcpyDtoD_v2, get, put};
use crate::context::{self, current};
use crate::event::Event;
use crate::sharing::SharedPages;
use crate::space::space;
use crate::{Result, lock, require};

const ALREADY_ENABLED: Status = Status(704);
const NOT_ENABLED: Status = Status(705);

/// By address: each imported allocation's handle, and how often it is open.
static IMPORTS: Mutex<BTreeMap<u64, ([u8; 64], u32)>> = Mutex::new(BTreeMap::new());

pub fn cuDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32) -> Result {
    check_device(device).and(check_device(peer)).and_then(|()| put(can, (device != peer).into()))
}

pub fn cuCtxEnablePeerAccess(peer: Handle, _flags: u32) -> Result {
    let context = current()?;
    require(context::named(peer)?.device != context.device, Status::INVALID_DEVICE)?;
    require(lock(&context.peers).insert(peer), ALREADY_ENABLED)
}

pub fn cuCtxDisablePeerAccess(peer: Handle) -> Result {
    require(lock(&current()?.peers).remove(&peer), NOT_ENABLED)
}

/// It is ordered with all work in both contexts.
pub fn cuMemcpyPeer(to: u64, to_context: Handle, from: u64, from_context: Handle, size: usize) -> Result {
    [to_context, from_context].into_iter().try_for_each(|context| context::named(context)?.synchronize())?;
    cuMemcpyDtoD_v2(to, from, size).and_then(|()| current()?.synchronize())
}

pub fn cuIpcGetMemHandle(handle: *mut IpcHandle, address: u64) -> Result {
    if !space().is_exported(address) {
        // Its bytes are about to move. That is too dear for every allocation, so unlike the driver the emulator
        // gives handles after a fault too.
        context::synchronize_all().or_else(|status| require(status.is_fault(), status))?;
    }
    put(handle, space().export(address)?)
}

pub fn cuIpcOpenMemHandle(address: *mut u64, handle: IpcHandle, _flags: u32) -> Result {
    let (owner, mut imports) = (get(address).and(current())?.owner(), lock(&IMPORTS));
    imports.retain(|&start, _| space().find(start).is_some());
    if let Some((&start, (_, opened))) = imports.iter_mut().find(|(_, (known, _))| *known == handle.0) {
        *opened += 1;
        return put(address, start);
    }
    let (shared, [offset, len]) = SharedPages::from_handle(handle)?;
    let start = space().import(shared.pages, Span::new(offset, len), owner)?;
    imports.insert(start, (handle.0, 1));
    put(address, start)
}

pub use cuIpcOpenMemHandle as cuIpcOpenMemHandle_v2;

pub fn cuIpcCloseMemHandle(address: u64) -> Result {
    current()?.synchronize()?;
    let mut imports = lock(&IMPORTS);
    match imports.remove(&address).ok_or(Status::INVALID_VALUE)? {
        (_, 1) => space().free(address),
        (handle, opened) => drop(imports.insert(address, (handle, opened - 1))),
    }
    Ok(())
}

pub fn cuIpcGetEventHandle(handle: *mut IpcHandle, event: Handle) -> Result {
    put(handle, EVENTS.get(event)?.shared.as_ref().ok_or(Status::INVALID_HANDLE)?.handle([0; 2]))
}

pub fn cuIpcOpenEventHandle(event: *mut Handle, handle: IpcHandle) -> Result {
    put(event, EVENTS.add(Event::new(false, Some(SharedPages::from_handle(handle)?.0))))
}
