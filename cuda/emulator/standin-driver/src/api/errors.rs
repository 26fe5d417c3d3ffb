use std::ffi::c_char;

use rewarp_driver::Status;

use super::put;
use crate::{Result, require};

macro_rules! errors {
    ($($code:literal $name:ident $text:literal)*) => {
        /// The driver's own words, since programs print them and scripts look for them.
        fn describe(error: u32) -> Option<[&'static str; 2]> {
            match error {
                0 => Some(["CUDA_SUCCESS\0", "no error\0"]),
                $($code => Some([concat!("CUDA_ERROR_", stringify!($name), "\0"), concat!($text, "\0")]),)*
                _ => None,
            }
        }
    };
}

errors! {
    1 INVALID_VALUE "invalid argument"
    2 OUT_OF_MEMORY "out of memory"
    3 NOT_INITIALIZED "initialization error"
    46 DEVICE_UNAVAILABLE "CUDA-capable device(s) is/are busy or unavailable"
    101 INVALID_DEVICE "invalid device ordinal"
    200 INVALID_IMAGE "device kernel image is invalid"
    201 INVALID_CONTEXT "invalid device context"
    209 NO_BINARY_FOR_GPU "no kernel image is available for execution on the device"
    218 INVALID_PTX "a PTX JIT compilation failed"
    301 FILE_NOT_FOUND "file not found"
    400 INVALID_HANDLE "invalid resource handle"
    401 ILLEGAL_STATE "the operation cannot be performed in the present state"
    500 NOT_FOUND "named symbol not found"
    600 NOT_READY "device not ready"
    700 ILLEGAL_ADDRESS "an illegal memory access was encountered"
    702 LAUNCH_TIMEOUT "the launch timed out and was terminated"
    704 PEER_ACCESS_ALREADY_ENABLED "peer access is already enabled"
    705 PEER_ACCESS_NOT_ENABLED "peer access has not been enabled"
    710 ASSERT "device-side assert triggered"
    712 HOST_MEMORY_ALREADY_REGISTERED "part or all of the requested memory range is already mapped"
    713 HOST_MEMORY_NOT_REGISTERED "pointer does not correspond to a registered memory region"
    714 HARDWARE_STACK_ERROR "hardware stack error"
    715 ILLEGAL_INSTRUCTION "an illegal instruction was encountered"
    716 MISALIGNED_ADDRESS "misaligned address"
    717 INVALID_ADDRESS_SPACE "operation not supported on global/shared address space"
    718 INVALID_PC "invalid program counter"
    719 LAUNCH_FAILED "unspecified launch failure"
    720 COOPERATIVE_LAUNCH_TOO_LARGE "too many blocks in cooperative launch"
    800 NOT_PERMITTED "operation not permitted"
    801 NOT_SUPPORTED "operation not supported"
    900 STREAM_CAPTURE_UNSUPPORTED "operation not permitted when stream is capturing"
    901 STREAM_CAPTURE_INVALIDATED "operation failed due to a previous error during capture"
    902 STREAM_CAPTURE_MERGE "operation would result in a merge of separate capture sequences"
    903 STREAM_CAPTURE_UNMATCHED "capture was not ended in the same stream as it began"
    904 STREAM_CAPTURE_UNJOINED "capturing stream has unjoined work"
    905 STREAM_CAPTURE_ISOLATION "dependency created on uncaptured work in another stream"
    907 CAPTURED_EVENT "operation not permitted on an event last recorded in a capturing stream"
    910 GRAPH_EXEC_UPDATE_FAILURE "the graph update was not performed because it included changes which violated constraints specific to instantiated graph update"
    999 UNKNOWN "unknown error"
}

fn give(to: *mut *const c_char, text: Option<&'static str>) -> Result {
    put(to, text.map_or(std::ptr::null(), |text| text.as_ptr().cast()))?;
    require(text.is_some(), Status::INVALID_VALUE)
}

pub fn cuGetErrorName(error: u32, name: *mut *const c_char) -> Result {
    give(name, describe(error).map(|[name, _]| name))
}

pub fn cuGetErrorString(error: u32, text: *mut *const c_char) -> Result {
    give(text, describe(error).map(|[_, text]| text))
}
