use std::ffi::c_void;
use std::ops::Range;

use rewarp_driver::abi::{
    Handle, LAUNCH_BUFFER, LAUNCH_BUFFER_SIZE, LAUNCH_END, LaunchAttribute, LaunchConfig,
};
use rewarp_driver::{Shape, Status};

use super::{read, slice};
use crate::call::{Call, with_recording};

type Pointers = *mut *mut c_void;

/// The parameter bytes, from a pointer to each parameter or from the one buffer that `extra` names.
fn pack(layout: &[Range<usize>], parameters: Pointers, extra: Pointers) -> Vec<u8> {
    let mut packed = vec![0; layout.last().map_or(0, |last| last.end)];
    if !parameters.is_null() {
        for (place, &value) in layout.iter().zip(slice(parameters, layout.len())) {
            packed[place.clone()].copy_from_slice(slice(value.cast(), place.len()));
        }
    } else if !extra.is_null() {
        let pairs = (0..).map(|index| extra.wrapping_add(2 * index));
        let pairs = pairs.take_while(|&pair| read(pair) as usize != LAUNCH_END);
        let value = |key| {
            pairs.clone().find(|&pair| read(pair) as usize == key).map(|pair| read(pair.wrapping_add(1)))
        };
        if let (Some(buffer), Some(size)) = (value(LAUNCH_BUFFER), value(LAUNCH_BUFFER_SIZE)) {
            let len = packed.len().min(read(size.cast::<usize>()));
            packed[..len].copy_from_slice(slice(buffer.cast(), len));
        }
    }
    packed
}

fn launch(
    call: Call,
    function: Handle,
    shape: Shape,
    stream: Handle,
    parameters: Pointers,
    extra: Pointers,
) -> Status {
    let mut made = None;
    with_recording(|recording| {
        // The kernel's inputs are taken first: once it is queued it may change them. So the parameters are
        // read before the driver has checked them, which it can only do by reading them too.
        let prepared = recording
            .prepare_launch(function, shape, call.stream(stream), |layout| pack(layout, parameters, extra));
        if made.insert((call.real)()).is_ok() {
            recording.launched(prepared);
        }
    });
    made.unwrap_or_else(call.real)
}

macro_rules! plain_launch {
    ($name:ident, $cooperative:literal $(, $extra:ident)?) => {
        pub fn $name(
            call: Call, function: Handle,
            grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
            shared_bytes: u32, stream: Handle, parameters: Pointers, $($extra: Pointers)?
        ) -> Status {
            let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
            let shape = Shape { grid, block, shared_bytes, cooperative: $cooperative, cluster: None };
            launch(call, function, shape, stream, parameters, [$($extra,)? std::ptr::null_mut()][0])
        }
    };
}

plain_launch!(cuLaunchKernel, false, extra);
plain_launch!(cuLaunchCooperativeKernel, true);

pub fn cuLaunchKernelEx(
    call: Call,
    config: *const LaunchConfig,
    function: Handle,
    parameters: Pointers,
    extra: Pointers,
) -> Status {
    let [config] = slice(config, 1) else { return (call.real)() };
    let attributes = slice(config.attributes, config.attribute_count as usize);
    let attribute = |id| attributes.iter().rfind(|attribute| attribute.id == id).map(|found| found.value);
    let shape = Shape {
        grid: config.grid,
        block: config.block,
        shared_bytes: config.shared_bytes,
        cooperative: attribute(LaunchAttribute::COOPERATIVE).is_some_and(|value| value[0] != 0),
        cluster: attribute(LaunchAttribute::CLUSTER)
            .map(|value| [value[0], value[1], value[2]])
            .filter(|size| size[0] != 0),
    };
    launch(call, function, shape, config.stream, parameters, extra)
}

pub fn cuLaunchHostFunc(call: Call, stream: Handle, _function: *mut c_void, _data: *mut c_void) -> Status {
    call.enqueue(stream, |recording, stream| recording.host_function(stream))
}

pub fn cuStreamAddCallback(
    call: Call,
    stream: Handle,
    function: *mut c_void,
    data: *mut c_void,
    _flags: u32,
) -> Status {
    cuLaunchHostFunc(call, stream, function, data)
}
