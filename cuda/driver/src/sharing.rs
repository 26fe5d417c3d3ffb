//! Handles through which a second process reads a program's device memory, after a fault too. The safety rules are
//! those of `calls`.
//!
//! Plain memory needs its handle before the fault. Virtual memory and pools can be exported afterwards, if they were
//! made exportable. A pool never again gives back memory whose pointer has been exported, so that waits for the end.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::abi::*;
use crate::calls::{call, get};
use crate::{CallError, Driver};

type Result<T> = std::result::Result<T, CallError>;

const LAZY_PEER_ACCESS: u32 = 1;

fn exported(export: impl FnOnce(*mut c_void) -> Result<()>) -> Result<OwnedFd> {
    let mut file = -1;
    // SAFETY: on success the driver has made this descriptor for the caller.
    export((&raw mut file).cast()).map(|()| unsafe { OwnedFd::from_raw_fd(file) })
}

fn as_handle(file: BorrowedFd) -> *mut c_void {
    file.as_raw_fd() as usize as *mut c_void
}

fn exportable(device: i32) -> MemProperties {
    MemProperties {
        kind: ALLOCATION_PINNED,
        handle_kinds: HANDLE_FILE_DESCRIPTOR,
        location_kind: LOCATION_DEVICE,
        location: device,
        ..Default::default()
    }
}

impl Driver {
    pub fn device_uuid(&self, device: i32) -> Result<[u8; 16]> {
        // Only the second form tells the parts of a partitioned GPU apart.
        get!(self.cuDeviceGetUuid_v2(device))
    }

    pub fn export_plain(&self, address: u64) -> Result<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        call!(self.cuIpcGetMemHandle(&mut handle, address)).map(|()| handle)
    }

    pub fn import_plain(&self, handle: IpcHandle) -> Result<u64> {
        get!(self.cuIpcOpenMemHandle_v2(handle, LAZY_PEER_ACCESS))
    }

    /// [`Driver::map`] with memory that [`Driver::export_virtual`] takes.
    pub fn map_exportable(&self, device: i32, address: u64, size: u64) -> Result<()> {
        self.map_with(&exportable(device), device, address, size)
    }

    /// Reserves addresses near `hint`.
    pub fn reserve_near(&self, hint: u64, size: u64) -> Result<u64> {
        get!(self.cuMemAddressReserve(size as usize, 0, hint, 0))
    }

    pub fn free_reservation(&self, address: u64, size: u64) -> Result<()> {
        call!(self.cuMemAddressFree(address, size as usize))
    }

    /// The memory that is mapped at `address`.
    pub fn export_virtual(&self, address: u64) -> Result<OwnedFd> {
        let memory: u64 = get!(self.cuMemRetainAllocationHandle(address as *mut c_void))?;
        let file = exported(|file| {
            call!(self.cuMemExportToShareableHandle(file, memory, HANDLE_FILE_DESCRIPTOR, 0))
        });
        let _ = call!(self.cuMemRelease(memory));
        file
    }

    /// Maps it, and gives its address.
    pub fn import_virtual(&self, file: BorrowedFd, size: u64, device: i32) -> Result<u64> {
        let memory = get!(self.cuMemImportFromShareableHandle(as_handle(file), HANDLE_FILE_DESCRIPTOR))?;
        let address = self.reserve_near(0, size)?;
        self.map_handle(memory, device, address, size).map(|()| address)
    }

    pub fn default_pool(&self, device: i32) -> Result<Handle> {
        get!(self.cuDeviceGetDefaultMemPool(device))
    }

    pub fn current_pool(&self, device: i32) -> Result<Handle> {
        get!(self.cuDeviceGetMemPool(device))
    }

    pub fn create_exportable_pool(&self, device: i32) -> Result<Handle> {
        let properties = PoolProperties { front: exportable(device), reserved: [0; 7] };
        get!(self.cuMemPoolCreate(&properties))
    }

    pub fn export_pool(&self, pool: Handle) -> Result<OwnedFd> {
        exported(|file| call!(self.cuMemPoolExportToShareableHandle(file, pool, HANDLE_FILE_DESCRIPTOR, 0)))
    }

    pub fn import_pool(&self, file: BorrowedFd) -> Result<Handle> {
        get!(self.cuMemPoolImportFromShareableHandle(as_handle(file), HANDLE_FILE_DESCRIPTOR, 0))
    }

    /// After its pool has been exported.
    pub fn export_pooled(&self, address: u64) -> Result<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        call!(self.cuMemPoolExportPointer(&mut handle, address)).map(|()| handle)
    }

    pub fn import_pooled(&self, pool: Handle, mut handle: IpcHandle) -> Result<u64> {
        get!(self.cuMemPoolImportPointer(pool, &mut handle))
    }
}
