//! Managed variables, and kernels that may wait.

use std::collections::HashMap;
use std::process::Command;

use rewarp_image::cubin::Cubin;
use rewarp_image::{Code, all_code};
use rewarp_toolkit::{build, build_text, program, tool};

/// As the GPU checks build `managed_variables.cu`.
const BUILDS: [&[&str]; 3] =
    [&["-O2", "-lineinfo", "-arch=sm_90"], &["-g", "-G", "-arch=sm_90"], &["-arch=compute_75"]];

fn accepted_by(name: &str, flags: &[&str], file: &str, bytes: &[u8]) -> String {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(file);
    std::fs::write(&path, bytes).unwrap();
    let output = Command::new(tool(name)).args(flags).arg(path).output().unwrap();
    assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn code_with_its_managed_variables_moved_has_none_left() {
    let places = [("step", 0x7f12_3450_0000), ("table", 0x7f12_3451_0000), ("total", 0x7f12_3452_0000)];
    let addresses: HashMap<_, u64> = places.into_iter().chain([("chosen", 0x7f12_3453_0000)]).collect();
    for flags in BUILDS {
        let fatbin =
            std::fs::read(build(&program("managed_variables.cu"), &[flags, &["-fatbin"]].concat())).unwrap();
        for (_, code) in all_code(&fatbin).unwrap() {
            let variables = code.managed_variables().unwrap();
            assert_eq!(variables.len(), addresses.len(), "{flags:?}: {variables:?}");
            let table = variables.iter().find(|it| it.name == "table").unwrap();
            assert_eq!((table.size, &table.initial[..9]), (1024, &[1, 0, 0, 0, 2, 0, 0, 0, 3][..]));

            let moved = code.with_managed_variables_at(&addresses).unwrap();
            assert_eq!(all_code(&moved).unwrap()[0].1.managed_variables().unwrap(), []);
            if let Code::Ptx(_) = code {
                let text = String::from_utf8_lossy(&moved);
                assert!(!text.contains("(.managed)"), "{flags:?}");
                assert!(addresses.values().all(|it| text.contains(&it.to_string())), "{flags:?}");
                accepted_by("ptxas", &["-arch=sm_90", "-o", "/dev/null"], "moved.ptx", &moved);
            } else {
                let listing = accepted_by("nvdisasm", &[], "moved.cubin", &moved);
                assert!(!listing.contains("MANAGED"), "{flags:?}");
                let code = accepted_by("nvdisasm", &["-c"], "moved.cubin", &moved);
                assert!(!code.contains("(table)"), "{flags:?}: {code}");
            }
        }
    }
}

#[test]
fn a_kernel_may_wait_only_if_it_can_see_another_writer() {
    let source = r#"
        __device__ __noinline__ int poll(volatile int *flag) { return *flag; }
        extern "C" {
        __global__ void plain(int *to, const int *from) { to[threadIdx.x] = from[threadIdx.x] + 1; }
        __global__ void read_only(int *to, const int *__restrict__ from) { *to = from[threadIdx.x]; }
        __global__ void spins(volatile int *flag) { while (!*flag) {} }
        __global__ void swaps(int *lock) { while (atomicCAS(lock, 0, 1)) {} }
        __global__ void calls(int *flag) { while (!poll(flag)) {} }
        __global__ void acquires(int *flag) {
            for (int seen = 0; !seen;) asm volatile("ld.acquire.sys.b32 %0, [%1];" : "=r"(seen) : "l"(flag));
        }
        }"#;
    for flags in [&["-arch=sm_80"][..], &["-arch=sm_90"], &["-arch=sm_90", "-G"]] {
        let fatbin = std::fs::read(build_text("waits.cu", source, &[flags, &["-fatbin"]].concat())).unwrap();
        for (_, code) in all_code(&fatbin).unwrap() {
            let kernels = ["plain", "read_only", "spins", "swaps", "calls", "acquires"];
            let waiting: Vec<_> = kernels.into_iter().filter(|it| code.may_wait(it).unwrap()).collect();
            assert_eq!(waiting, kernels[2..], "{flags:?}, PTX: {}", matches!(code, Code::Ptx(_)));
        }
    }
}

const CALLS: &str = r#"
    __device__ int table[4];
    extern "C" {
    __device__ __noinline__ void *take() { return malloc(8); }
    __device__ __noinline__ int look(int index) { return table[index]; }
    __global__ void direct(void **to) { *to = malloc(8); }
    __global__ void through_a_call(void **to) { *to = take(); }
    __global__ void gives_back(void **from) { free(*from); }
    __global__ void looks(int *to) { *to = look(*to); }
    }"#;

#[test]
fn a_kernel_may_use_the_heap_only_if_its_calls_lead_there() {
    for flags in [&["-arch=sm_80"][..], &["-arch=sm_90"], &["-arch=sm_90", "-G"]] {
        let fatbin = std::fs::read(build_text("calls.cu", CALLS, &[flags, &["-fatbin"]].concat())).unwrap();
        for (_, code) in all_code(&fatbin).unwrap() {
            let kernels = ["direct", "through_a_call", "gives_back", "looks"];
            let users: Vec<_> = kernels.into_iter().filter(|it| code.may_use_heap(it).unwrap()).collect();
            assert_eq!(users, kernels[..3], "{flags:?}, PTX: {}", matches!(code, Code::Ptx(_)));
        }
    }
}

#[test]
fn resolved_calls_and_variables_disassemble_with_their_addresses() {
    for arch in ["-arch=sm_80", "-arch=sm_90"] {
        let bytes = std::fs::read(build_text("calls.cu", CALLS, &[arch, "-G", "-cubin"])).unwrap();
        let cubin = Cubin::parse(&bytes).unwrap();
        let symbol = |name| cubin.symbols.iter().position(|symbol| symbol.name == name).unwrap();
        let addresses = [(symbol("look"), 0x7f12_3456_7a80), (symbol("table"), 0x7e55_1bcd_ef00)];
        let resolved = cubin.resolve(&addresses.into()).unwrap();
        let code = accepted_by("nvdisasm", &["-c"], "resolved.cubin", &resolved);
        assert!(!code.contains("`(look)") && !code.contains("(table)"), "{arch}: {code}");
        for expected in ["CALL.ABS.NOINC 0x7f1234567a80", ", 0x1bcdef00", ", 0x7e55"] {
            assert!(code.contains(expected), "{arch}: no {expected} in {code}");
        }
    }
}
