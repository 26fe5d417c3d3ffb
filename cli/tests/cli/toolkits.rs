//! Drivers and runtimes other than CUDA 13.0's, and the GPUs of a cluster, with the stand-ins posing as them.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rewarp_toolkit::{build, build_text, fetch_wheels, program};
use rewarp_trace::Trace;
use serde_json::Value;

use crate::support::*;
use crate::watchdog::Watchdog;

/// The newest that can be had. Its functions include all but one of driver 595's.
const NEWEST_HEADERS: &str = "nvidia-cuda-runtime==13.5.76";
const RECORD: &str = "rewarp record --device cpu -o run.rwp";
const EXCLUSIVE: &str = "export REWARP_EMULATED_EXCLUSIVE=$PWD/tmp XDG_CACHE_HOME=$PWD/cache;";

fn folder_with(program: &std::path::Path) -> Folder {
    let folder = Folder::new();
    std::os::unix::fs::symlink(program, folder.path("program")).unwrap();
    folder
}

#[track_caller]
fn assert_verified(folder: &Folder, launches: u64) {
    let (trace, report) = (Trace::open(&folder.path("run.rwp")).unwrap(), replay(&folder.path("run.rwp")));
    assert!(trace.catalog().unsupported.is_empty(), "{:?}", trace.catalog().unsupported);
    assert!(report["standing"] == "verified" && report["launches_verified"] == launches, "{report:#}");
}

#[test]
fn every_function_of_the_newest_headers_has_a_class() {
    let headers = fetch_wheels("newest-headers", &[NEWEST_HEADERS]).join("nvidia/cu13/include");
    // This declares each symbol under its own name, the older versions too.
    let mut gcc = Command::new("gcc");
    let output = gcc.args(["-E", "-P", "-D__CUDA_API_VERSION_INTERNAL"]).arg(headers.join("cuda.h")).output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    let declared = text.split("CUresult ").filter_map(|rest| Some(rest.split_once('(')?.0.trim()));
    let names: BTreeSet<_> =
        declared.filter(|it| it.starts_with("cu") && !it.starts_with("cuGetProcAddress")).collect();
    let unknown: Vec<_> = names.iter().filter(|name| rewarp_driver::class_of(name).is_none()).collect();
    assert!(names.len() > 670 && unknown.is_empty(), "of {}: {unknown:?}", names.len());
}

#[test]
fn copies_and_host_functions_of_cuda_13_2_are_recorded_and_rerun() {
    let headers = fetch_wheels("newest-headers", &[NEWEST_HEADERS]).join("nvidia/cu13/include");
    let driver_header = format!("-DDRIVER_HEADER=\"{}\"", headers.join("cuda.h").display());
    let folder = folder_with(&build(&program("newest_calls.c"), &["-cudart", "none", &driver_header]));
    let plain = folder.run(&format!("REWARP_EMULATED_DRIVER=13.5 {RECORD} ./program"), 0);
    assert_eq!(plain.out, "2 4 12 14\n", "{plain:#?}");
    assert_verified(&folder, 1);
    let rerun = folder.run("REWARP_EMULATED_DRIVER=13.5 rewarp rerun run.rwp -- ./program", 0);
    assert_eq!(rerun.out, plain.out);
}

#[test]
fn the_modules_of_a_cuda_11_runtime_share_their_managed_variables() {
    let folder = folder_with(&shared("managed_variables.cu", DEBUG));
    let settings = "REWARP_EMULATED_DRIVER=11.8 REWARP_EMULATED_DEVICES=2";
    assert_eq!(folder.run(&format!("{settings} {RECORD} ./program devices"), 0).out, "ok\n");
    assert_verified(&folder, 2);
}

/// It launches a kernel that it loaded behind the shim's back, and then waits for its input to end. It can first
/// give the stand-in's table of loaders a size that no driver's has.
const SECRETIVE: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#define CALL(scope, name, ...) ((int (*)())dlsym(scope, #name))(__VA_ARGS__)
int main() {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *module, *kernel;
    unsigned long *table, id[2] = {0x4ae7f45b6cfbd56b, 0xf99dfd1239d98789};
    if (getenv("SPOIL_TABLE") && CALL(driver, cuGetExportTable, &table, id) == 0) {
        mprotect((void *)((unsigned long)table & -4096), 4096, PROT_READ | PROT_WRITE);
        table[0] = 16;
    }
    const char *ptx = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry k() { ret; }";
    int status = CALL(driver, cuInit, 0) | CALL(driver, cuDevicePrimaryCtxRetain, &context, 0);
    status |= CALL(driver, cuCtxSetCurrent, context);
    void *(*real_dlsym)(void *, const char *) = dlvsym(RTLD_DEFAULT, "dlsym", "GLIBC_2.2.5");
    status |= ((int (*)())real_dlsym(driver, "cuModuleLoadData"))(&module, ptx);
    status |= CALL(driver, cuModuleGetFunction, &kernel, module, "k");
    for (int i = 0; i < 3; ++i) status |= CALL(driver, cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
    getchar();
    return status;
}
"#;

/// The first line that `record` writes while the program still runs, and the rest.
fn said_at_once(folder: &Folder, line: &str) -> (String, Vec<String>) {
    let _watchdog = Watchdog::start();
    let mut record = folder.shell(line).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(record.stderr.take().unwrap()).lines().map(Result::unwrap);
    let first = lines.next().unwrap();
    drop(record.stdin.take());
    let rest = lines.collect();
    assert!(record.wait().unwrap().success(), "{first} {rest:?}");
    (first, rest)
}

#[test]
fn record_says_at_once_that_it_cannot_see_launches() {
    let folder = folder_with(&build_text("secretive.c", SECRETIVE, &["-cudart", "none"]));
    let (first, rest) = said_at_once(&folder, &format!("{RECORD} ./program"));
    assert!(first.contains("launches a kernel whose code was not seen"), "{first}");
    assert!(!rest.iter().any(|line| line.contains("whose code was not seen")), "{rest:?}");

    let (first, _) = said_at_once(&folder, &format!("SPOIL_TABLE=1 {RECORD} ./program"));
    assert!(first.contains("the driver's table of loaders has an unexpected size, 16"), "{first}");

    let (first, _) = said_at_once(&folder, &format!("{RECORD} env -u LD_PRELOAD ./program"));
    assert!(first.contains("(program) uses CUDA without the recorder"), "{first}");

    let checked = folder.run("rewarp doctor --device cpu ./program", 1);
    assert!(
        checked.out.contains("FAILED runtime 0 launches; not recorded: a launch of a kernel"),
        "{checked:#?}"
    );
}

#[test]
fn an_exclusive_device_refuses_a_second_process() {
    let folder = folder_with(&build_text("secretive.c", SECRETIVE, &["-cudart", "none"]));
    folder.run(&format!("{RECORD} ./pass launches 0 3"), 0);
    // The first program says that its launch was not seen once it has its context, and holds that until its input ends.
    let script = format!(
        "{EXCLUSIVE} mkfifo hold; rewarp record --device cpu -o other.rwp ./program <hold 2>&1 |
         (exec 3>hold; read said; rewarp replay run.rwp; echo $?; rewarp record --device cpu -o second.rwp ./pass launches 0 3;
          exec 3>&-; cat >/dev/null)"
    );
    let run = folder.run(&script, 0);
    assert!(run.errors.contains("exclusive-process mode, and another process has it"), "{run:#?}");
    assert!(run.out.starts_with("2\n") && run.out.ends_with("status 46\n"), "{run:#?}");
}

#[test]
fn debug_pack_and_the_first_use_check_work_on_an_exclusive_device() {
    let folder = folder_with(&shared("device_assert.cu", OPTIMISED));
    folder.run(&format!("{EXCLUSIVE} {RECORD} ./fail"), 1);
    let debug = format!("{EXCLUSIVE} rewarp debug --batch -ex reverse-step -ex 'launch 2' -ex step");
    let (first, second) =
        (folder.run(&format!("{debug} run.rwp"), 0), folder.run(&format!("{debug} run.rwp"), 0));
    assert!(first.errors.contains("checks this GPU first") && !first.errors.contains("failed"), "{first:#?}");
    assert!(!second.errors.contains("checks this GPU first"), "{second:#?}");
    assert!(first.out.contains("launch 3 check_sorted#3 block (2,0,0) thread (5,0,0)"), "{first:#?}");
    assert_eq!(first.out, second.out);

    folder.run(&format!("{EXCLUSIVE} rewarp pack run.rwp --launch 2..3 -o case.rwp"), 0);
    assert!(folder.run(&format!("{debug} case.rwp"), 0).out.contains("launch 2 check_sorted#2"));
    let tried =
        folder.run(&format!("{EXCLUSIVE} rewarp replay run.rwp --launch 2 --image ./program --json"), 0);
    assert!(serde_json::from_str::<Value>(&tried.out).unwrap()["failure"].is_null(), "{tried:#?}");
}

/// Makes the folder's `libcuda.so.1` of this source.
fn put_before_standin(folder: &Folder, source: &str) {
    // The stand-in gets another name, so that it can lie behind a library of its own name.
    let (mut standin, name) = (std::fs::read(env!("REWARP_STANDIN_DRIVER")).unwrap(), b"libcuda.so.1");
    let at = standin.windows(name.len()).position(|it| it == name).unwrap();
    standin[at + name.len() - 1] = b'0';
    std::fs::write(folder.path("libcuda.so.0"), standin).unwrap();
    std::fs::copy(program(source), folder.path("driver.c")).unwrap();
    folder.run("gcc -shared -fPIC driver.c ./libcuda.so.0 -o libcuda.so.1", 0);
}

/// It has sketches too, so the GPU's way of repairing is compared with the emulator's.
#[test]
fn a_full_card_keeps_a_restore_point_with_the_hosts_help() {
    let folder = folder_with(&shared("rounded_sums.cu", &[OPTIMISED, &["-DNDEBUG"]].concat()));
    folder.run(&format!("REWARP_EMULATED_ORDER=7 {RECORD} ./program 3 1100000"), 0);
    drop_checkpoints(&folder.path("run.rwp"));
    put_before_standin(&folder, "mapping_driver.c");
    let dump = |device: &str| format!("rewarp dump run.rwp --launch 11 --device {device} -o {device}.npz");
    folder.run(&dump("cpu"), 0);
    // Replay leaves 4 GiB free, and the program has 18 MiB.
    let settings = "unset CUDA_VISIBLE_DEVICES; LD_LIBRARY_PATH=$PWD FREE_MIB=4100 MAPPINGS=mappings";
    let run = folder.run(&format!("{settings} {} && cmp cpu.npz gpu.npz && cat mappings", dump("gpu")), 0);
    assert_in_order(&run.out, &["State before launch 11: verified", "device 4\nhost 14\n"]);
}

/// Many launches of one kernel, which replay queues where it can. Launch 50 faults.
const LATE_FAULT: &str = r#"
__global__ void store(int *to) { *to = 1; }
int main() {
    int *good;
    cudaMalloc(&good, 4);
    for (int i = 0; i < 60; ++i) store<<<1, 1>>>(i == 50 ? (int *)0x123456789000 : good);
    return cudaDeviceSynchronize() != cudaErrorIllegalAddress;
}
"#;

#[test]
fn a_fault_is_blamed_on_its_launch_with_a_driver_that_cannot_count_them() {
    let folder = folder_with(&build_text("late_fault.cu", LATE_FAULT, &["-cudart", "shared", "-arch=sm_90"]));
    folder.run(&format!("{RECORD} ./program"), 0);
    put_before_standin(&folder, "replayable_driver.c");
    // With several devices, the worker is also started again with one.
    for (version, devices) in [("11.6", 1), ("13.0", 3)] {
        let settings = format!("REWARP_EMULATED_DRIVER={version} REWARP_EMULATED_DEVICES={devices}");
        let line = format!(
            "unset CUDA_VISIBLE_DEVICES; LD_LIBRARY_PATH=$PWD {settings} rewarp replay run.rwp --device gpu --json"
        );
        let report: Value = serde_json::from_str(&folder.run(&line, 0).out).unwrap();
        assert_eq!(report["failure"]["launch"], 50, "{version}: {report:#}");
    }
}
