use std::ffi::c_void;

use rewarp_driver::abi::{Handle, LaunchConfig};
use rewarp_driver::{Shape, Status, raw};

use super::arguments::slice;
use crate::api_log::Operation;
use crate::call::Undecoded;
use crate::recording::Recording;
use crate::recording::launches::Prepared;

type Pointers = *mut *mut c_void;

unsafe fn launch(
    call: Undecoded,
    function: Handle,
    shape: Shape,
    stream: Handle,
    parameters: Pointers,
    extra: Pointers,
) -> Status {
    let python = crate::caller::python::interpreter();
    // The kernel's inputs are taken first: once it is queued it may change them. So the parameters are read
    // before the driver has checked them, which it can only do by reading them too.
    let pack = &|layout: &[_], packed: &mut _| raw::pack_parameters(layout, parameters, extra, packed);
    call.serve_on(stream, Operation::Launch { function, shape, pack }, |call| {
        call.await_exchange(stream, Some(function));
        call.locked_between(
            |recording| recording.prepare_launch(function, shape, call.stream(stream), pack),
            |recording, prepared, status| {
                if status.is_ok() {
                    match (&prepared, python) {
                        (Prepared::Nothing, Some(python)) => {
                            recording.captured(function, call.stream(stream), pack, python)
                        }
                        _ => recording.sites.note_caller(python, &mut recording.log),
                    }
                    recording.launched(prepared);
                } else if !status.is_fault() {
                    recording.refused(prepared);
                }
                recording.keep_results(status.is_ok());
                recording.work_queued();
            },
        )
    })
}

macro_rules! plain_launch {
    ($name:ident, $cooperative:literal $(, $extra:ident)?) => {
        pub unsafe fn $name(
            call: Undecoded, function: Handle,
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

pub unsafe fn cuLaunchKernelEx(
    call: Undecoded,
    config: *const LaunchConfig,
    function: Handle,
    parameters: Pointers,
    extra: Pointers,
) -> Status {
    let [config] = slice(config, 1) else {
        let (shape, pack) = (Shape::default(), &|_: &[_], _: &mut _| {});
        return call.serve(Operation::Launch { function: Handle::NULL, shape, pack }, |call| (call.real)());
    };
    let shape = raw::shape(config);
    launch(call, function, shape, config.stream, parameters, extra)
}

pub fn cuLaunchHostFunc(
    call: Undecoded,
    stream: Handle,
    _function: *mut c_void,
    _data: *mut c_void,
) -> Status {
    call.serve_on(stream, Operation::HostFunction, |call| call.enqueue(stream, Recording::host_function))
}

pub use cuStreamAddCallback as cuLaunchHostFunc_v2;

pub fn cuStreamAddCallback(
    call: Undecoded,
    stream: Handle,
    function: *mut c_void,
    data: *mut c_void,
    _flags: u32,
) -> Status {
    cuLaunchHostFunc(call, stream, function, data)
}
