//! Host memory at a device's addresses, for when the device has none left. The safety rules are those of `calls`.
#![allow(unsafe_code)]

use crate::abi::{ALLOCATION_PINNED, MemProperties};
use crate::calls::{call, get};
use crate::{CallError, Driver};

const LOCATION_HOST_NODE: i32 = 3;

impl Driver {
    /// [`Driver::map`] with the host's memory. It needs CUDA 12.2.
    pub fn map_from_host(&self, device: i32, address: u64, size: u64) -> Result<(), CallError> {
        let properties = MemProperties {
            kind: ALLOCATION_PINNED,
            location_kind: LOCATION_HOST_NODE,
            ..Default::default()
        };
        self.map_with(&properties, device, address, size)
    }

    pub(crate) fn map_with(
        &self,
        properties: &MemProperties,
        device: i32,
        address: u64,
        size: u64,
    ) -> Result<(), CallError> {
        self.map_handle(get!(self.cuMemCreate(size as usize, properties, 0))?, device, address, size)
    }

    /// The mapping takes the place of the handle.
    pub(crate) fn map_handle(
        &self,
        memory: u64,
        device: i32,
        address: u64,
        size: u64,
    ) -> Result<(), CallError> {
        let size = size as usize;
        let mapped = call!(self.cuMemMap(address, size, 0, memory, 0));
        call!(self.cuMemRelease(memory)).and(mapped)?;
        self.allow_access(device, address, size as u64)
    }
}
