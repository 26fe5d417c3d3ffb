use std::ffi::{CStr, c_char};

use rewarp_driver::Status;

use crate::state::{LAST_ERROR, driver};

// The codes that only the runtime has.
pub const INVALID_CONFIGURATION: Status = Status(9);
pub const INVALID_PITCH: Status = Status(12);
pub const INVALID_SYMBOL: Status = Status(13);
pub const INVALID_DIRECTION: Status = Status(21);
pub const INVALID_FUNCTION: Status = Status(98);

const UNRECOGNIZED: &CStr = c"unrecognized error code";

/// A kernel's fault cannot be cleared.
#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> Status {
    let last = LAST_ERROR.get();
    if last.is_fault() { last } else { LAST_ERROR.replace(Status::SUCCESS) }
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> Status {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(error: Status) -> *const c_char {
    let own = match error {
        INVALID_CONFIGURATION => c"invalid configuration argument",
        INVALID_PITCH => c"invalid pitch argument",
        INVALID_SYMBOL => c"invalid device symbol",
        INVALID_DIRECTION => c"invalid copy direction for memcpy",
        INVALID_FUNCTION => c"invalid device function",
        _ => UNRECOGNIZED,
    };
    let (driver, mut text) = (driver(false), std::ptr::null());
    call!(driver.cuGetErrorString(error.0, &mut text)).map_or(own.as_ptr(), |()| text)
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(error: Status) -> *const c_char {
    let name = match error.0 {
        0 => c"cudaSuccess",
        1 => c"cudaErrorInvalidValue",
        2 => c"cudaErrorMemoryAllocation",
        3 => c"cudaErrorInitializationError",
        9 => c"cudaErrorInvalidConfiguration",
        12 => c"cudaErrorInvalidPitchValue",
        13 => c"cudaErrorInvalidSymbol",
        21 => c"cudaErrorInvalidMemcpyDirection",
        46 => c"cudaErrorDevicesUnavailable",
        98 => c"cudaErrorInvalidDeviceFunction",
        101 => c"cudaErrorInvalidDevice",
        200 => c"cudaErrorInvalidKernelImage",
        201 => c"cudaErrorDeviceUninitialized",
        209 => c"cudaErrorNoKernelImageForDevice",
        218 => c"cudaErrorInvalidPtx",
        301 => c"cudaErrorFileNotFound",
        400 => c"cudaErrorInvalidResourceHandle",
        401 => c"cudaErrorIllegalState",
        500 => c"cudaErrorSymbolNotFound",
        600 => c"cudaErrorNotReady",
        700 => c"cudaErrorIllegalAddress",
        702 => c"cudaErrorLaunchTimeout",
        704 => c"cudaErrorPeerAccessAlreadyEnabled",
        705 => c"cudaErrorPeerAccessNotEnabled",
        710 => c"cudaErrorAssert",
        712 => c"cudaErrorHostMemoryAlreadyRegistered",
        713 => c"cudaErrorHostMemoryNotRegistered",
        714 => c"cudaErrorHardwareStackError",
        715 => c"cudaErrorIllegalInstruction",
        716 => c"cudaErrorMisalignedAddress",
        717 => c"cudaErrorInvalidAddressSpace",
        718 => c"cudaErrorInvalidPc",
        719 => c"cudaErrorLaunchFailure",
        720 => c"cudaErrorCooperativeLaunchTooLarge",
        800 => c"cudaErrorNotPermitted",
        801 => c"cudaErrorNotSupported",
        900 => c"cudaErrorStreamCaptureUnsupported",
        901 => c"cudaErrorStreamCaptureInvalidated",
        902 => c"cudaErrorStreamCaptureMerge",
        903 => c"cudaErrorStreamCaptureUnmatched",
        904 => c"cudaErrorStreamCaptureUnjoined",
        905 => c"cudaErrorStreamCaptureIsolation",
        907 => c"cudaErrorCapturedEvent",
        910 => c"cudaErrorGraphExecUpdateFailure",
        999 => c"cudaErrorUnknown",
        _ => UNRECOGNIZED,
    };
    name.as_ptr()
}
