//! A launch's raw arguments, read as the driver reads them.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::slice::from_raw_parts;

use crate::Shape;
use crate::abi::{LAUNCH_BUFFER, LAUNCH_BUFFER_SIZE, LAUNCH_END, LaunchAttribute, LaunchConfig};

/// The parameter bytes, from a pointer to each parameter or from the one buffer that `extra` names.
///
/// # Safety
/// The pointers are as `cuLaunchKernel` takes them for a kernel with this layout.
pub unsafe fn parameter_bytes(
    layout: &[Range<usize>],
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Vec<u8> {
    let mut packed = Vec::new();
    // SAFETY: the same contract.
    unsafe { pack_parameters(layout, parameters, extra, &mut packed) };
    packed
}

/// [`parameter_bytes`] into a buffer that is at hand.
///
/// # Safety
/// The same as for that.
pub unsafe fn pack_parameters(
    layout: &[Range<usize>],
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
    packed: &mut Vec<u8>,
) {
    packed.clear();
    packed.resize(layout.last().map_or(0, |last| last.end), 0);
    // SAFETY: the caller's promise.
    unsafe {
        if !parameters.is_null() {
            for (place, &value) in layout.iter().zip(from_raw_parts(parameters, layout.len())) {
                packed[place.clone()].copy_from_slice(from_raw_parts(value.cast(), place.len()));
            }
        } else if !extra.is_null() {
            let pairs = (0..).map(|index| extra.add(2 * index));
            let pairs = pairs.take_while(|pair| pair.read() as usize != LAUNCH_END);
            let value = |key| Some(pairs.clone().find(|pair| pair.read() as usize == key)?.add(1).read());
            if let (Some(buffer), Some(size)) = (value(LAUNCH_BUFFER), value(LAUNCH_BUFFER_SIZE)) {
                let len = packed.len().min(size.cast::<usize>().read_unaligned());
                std::ptr::copy(buffer.cast(), packed.as_mut_ptr(), len);
            }
        }
    }
}

/// # Safety
/// `config` is as `cuLaunchKernelEx` takes it.
pub unsafe fn shape(config: &LaunchConfig) -> Shape {
    let count = if config.attributes.is_null() { 0 } else { config.attribute_count as usize };
    // SAFETY: the caller's promise.
    let attributes = (0..count).map(|index| unsafe { config.attributes.add(index).read() });
    let attribute = |id| attributes.clone().rfind(|attribute| attribute.id == id).map(|found| found.value);
    Shape {
        grid: config.grid,
        block: config.block,
        shared_bytes: config.shared_bytes,
        cooperative: attribute(LaunchAttribute::COOPERATIVE).is_some_and(|value| value[0] != 0),
        cluster: attribute(LaunchAttribute::CLUSTER)
            .map(|value| [value[0], value[1], value[2]])
            .filter(|size| size[0] != 0),
    }
}
