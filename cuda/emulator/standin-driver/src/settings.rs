//! What the environment asks the stand-in to be: how many devices it has, how large they are, and how old a driver it is.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use rewarp_driver::Status;
use rewarp_driver::timing::CHAOS_VARIABLE;

use crate::limits::MOST_MEMORY_BYTES;
use crate::{Result, explain};

pub const MAX_DEVICES: usize = 8;
const DRIVER_VERSIONS: RangeInclusive<i32> = 11060..=13050;
const DEFAULT_DRIVER_VERSION: i32 = 13000;

fn setting(variable: &str, default: i32, expected: &str, parse: fn(&str) -> Option<i32>) -> Result<i32> {
    let Some(text) = std::env::var_os(variable).filter(|text| !text.is_empty()) else { return Ok(default) };
    let refuse = || explain(Status::INVALID_VALUE, format!("{variable} is {text:?}, and must be {expected}"));
    text.to_str().map(str::trim).and_then(parse).ok_or_else(refuse)
}

pub static DEVICES: LazyLock<Result<i32>> = LazyLock::new(|| {
    let parse = |text: &str| text.parse().ok().filter(|count| (1..=MAX_DEVICES as i32).contains(count));
    setting("REWARP_EMULATED_DEVICES", 1, "a number from 1 to 8", parse)
});

/// Of each device, in bytes.
pub static MEMORY_BYTES: LazyLock<Result<u64>> = LazyLock::new(|| {
    const MOST: i32 = (MOST_MEMORY_BYTES >> 20) as i32;
    let parse = |text: &str| text.parse().ok().filter(|mib| (2..=MOST).contains(mib));
    setting("REWARP_EMULATED_MEMORY", MOST, "a number of MiB from 2 to 81920", parse)
        .map(|mib| (mib as u64 & !1) << 20)
});

pub static DRIVER_VERSION: LazyLock<Result<i32>> = LazyLock::new(|| {
    setting("REWARP_EMULATED_DRIVER", DEFAULT_DRIVER_VERSION, "a CUDA version from 11.6 to 13.5", |text| {
        let (major, minor) = text.split_once('.')?;
        let [major, minor] = [major, minor].map(|part| part.parse::<u8>().ok().map(i32::from));
        Some(major? * 1000 + minor.filter(|&minor| minor < 10)? * 10)
            .filter(|it| DRIVER_VERSIONS.contains(it))
    })
});

/// For the order of warps. Replay is told the seed of `--chaos`, but not the other one. With that, atomics come in
/// another order in replay, as they do on a GPU.
pub static SEED: LazyLock<u64> = LazyLock::new(|| {
    let seed = |variable| std::env::var(variable).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
    seed(CHAOS_VARIABLE) ^ seed("REWARP_EMULATED_ORDER")
});

/// The first CUDA version with this function, as `cudaTypedefs.h` has it, or 0 for those that every driver
/// and caller since CUDA 11.0 knows. Only functions that have a signature in the table are listed.
pub fn introduced(function: &str) -> i32 {
    match function {
        "cuCtxCreate_v3" => 11040,
        "cuStreamWaitValue32_v2"
        | "cuStreamWaitValue64_v2"
        | "cuStreamWriteValue32_v2"
        | "cuStreamWriteValue64_v2"
        | "cuStreamBatchMemOp_v2"
        | "cuGraphBatchMemOpNodeGetParams"
        | "cuGraphExecBatchMemOpNodeSetParams" => 11070,
        // The header has 11.6, but the function was published with clusters.
        "cuLaunchKernelEx" => 11080,
        "cuGetProcAddress_v2"
        | "cuGraphAddKernelNode_v2"
        | "cuGraphExecKernelNodeSetParams_v2"
        | "cuGraphExecUpdate_v2"
        | "cuGraphInstantiateWithParams"
        | "cuGraphKernelNodeGetParams_v2" => 12000,
        "cuMemAdvise_v2" | "cuMemPrefetchAsync_v2" | "cuGraphAddNode" | "cuGraphExecNodeSetParams" => 12020,
        "cuFuncGetName"
        | "cuKernelGetName"
        | "cuGraphAddNode_v2"
        | "cuGraphConditionalHandleCreate"
        | "cuGraphGetEdges_v2"
        | "cuStreamBeginCaptureToGraph" => 12030,
        "cuFuncGetParamInfo"
        | "cuKernelGetParamInfo"
        | "cuModuleEnumerateFunctions"
        | "cuModuleGetFunctionCount"
        | "cuLibraryEnumerateKernels"
        | "cuLibraryGetKernelCount" => 12040,
        "cuCtxCreate_v4" | "cuKernelGetLibrary" => 12050,
        "cuEventElapsedTime_v2" | "cuMemcpyBatchAsync" => 12080,
        "cuCtxGetDevice_v2" | "cuCtxSynchronize_v2" | "cuMemcpyBatchAsync_v2" => 13000,
        "cuLaunchHostFunc_v2" | "cuMulticastBindMem_v2" | "cuMulticastBindAddr_v2" => 13010,
        "cuMemcpyWithAttributesAsync" | "cuMemcpy3DWithAttributesAsync" | "cuGraphNodeGetParams" => 13020,
        "cuStreamBeginRecaptureToGraph" => 13030,
        "cuGraphAddNode_v3" | "cuGraphNodeSetParams_v2" => 13040,
        _ if function.starts_with("cuLibrary") || function.starts_with("cuKernel") => 12000,
        _ if function.starts_with("cuMulticast") => 12010,
        _ => 0,
    }
}

/// Whether the driver that the stand-in poses as is older than this function.
pub fn hides(function: &str) -> bool {
    DRIVER_VERSION.is_ok_and(|version| version < introduced(function))
}
