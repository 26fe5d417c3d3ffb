//! The shim against a made-up driver, for functions that it cannot record or has never heard of.

use rewarp_toolkit::build_text;

use crate::support::*;

/// Its arguments fill the integer registers, a vector register and the stack.
const DRIVER: &str = r#"
int cuInit(unsigned flags) { return 0; }
static int sum(long a, long b, long c, long d, long e, long f, long g, double h) {
    return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h;
}
int cuFromTheFuture(long a, long b, long c, long d, long e, long f, long g, double h) { return sum(a, b, c, d, e, f, g, h); }
int cuGraphicsMapResources(long a, long b, long c, long d, long e, long f, long g, double h) { return -sum(a, b, c, d, e, f, g, h); }
"#;

const PROGRAM: &str = r#"
#include <dlfcn.h>
#include <stdio.h>
typedef int (*Function)(long, long, long, long, long, long, long, double);
int main() {
    printf("%d ", dlsym(RTLD_DEFAULT, "cuInit") != NULL);
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    printf("%d ", dlsym(driver, "cuMemAlloc_v2") != NULL);
    printf("%d ", ((Function)dlsym(driver, "cuFromTheFuture"))(1, 2, 3, 4, 5, 6, 7, 0.5));
    printf("%d\n", ((Function)dlsym(driver, "cuGraphicsMapResources"))(1, 2, 3, 4, 5, 6, 7, 0.5));
}
"#;

#[test]
fn unknown_and_unsupported_calls_run_unchanged_and_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let driver = build_text("driver.c", DRIVER, &["-cudart", "none", "-shared", "-Xcompiler", "-fPIC"]);
    std::fs::copy(driver, folder.path().join("libcuda.so.1")).unwrap();
    let program = build_text("caller.c", PROGRAM, &["-cudart", "none"]);
    let rewarp = |command| {
        let mut rewarp = rewarp();
        rewarp.arg(command).current_dir(&folder).env("LD_LIBRARY_PATH", folder.path());
        rewarp
    };

    let recorded = Run::of(rewarp("record").args(["--device", "gpu", "-o", "run.rwp"]).arg(program));
    assert_eq!(recorded.out, "0 0 144 -144\n", "{recorded:#?}");
    assert!(
        recorded.errors.contains("lacks the effect of: cuFromTheFuture, cuGraphicsMapResources"),
        "{recorded:#?}"
    );
    let info = Run::of(rewarp("info").arg("run.rwp"));
    assert!(info.out.contains("not recorded  cuFromTheFuture; 1 time"), "{info:#?}");
}
