//! `tests/gpu/run.py` itself, with checks and tools that need no GPU.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

/// Runs a copy of the runner beside these modules of checks. Returns its status and all that it printed.
fn run(case: &str, modules: &[&str]) -> (Option<i32>, String) {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpu-runner").join(case);
    let (gpu, sources) = (root.join("gpu"), Path::new(env!("CARGO_MANIFEST_DIR")).join("../gpu"));
    for folder in [&gpu, &root.join("programs")] {
        std::fs::create_dir_all(folder).unwrap();
    }
    for name in ["run.py", "harness.py", "fidelity.py"] {
        std::fs::write(gpu.join(name), std::fs::read(sources.join(name)).unwrap()).unwrap();
    }
    for (number, module) in modules.iter().enumerate() {
        std::fs::write(gpu.join(format!("checks_{number}.py")), module).unwrap();
    }
    for tool in ["rewarp", "nvcc", "nvidia-smi"] {
        std::fs::write(root.join(tool), "#!/bin/sh\necho 'none, 9.0, 0'\n").unwrap();
        std::fs::set_permissions(root.join(tool), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let driver = format!("int cuInit(int flags) {{ return {}; }}", if case == "lost" { 100 } else { 0 });
    std::fs::write(root.join("driver.c"), driver).unwrap();
    let built = Command::new("cc")
        .args(["-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"])
        .current_dir(&root)
        .status();
    assert!(built.unwrap().success());
    let path = format!("{}:{}", root.display(), std::env::var("PATH").unwrap());
    let output = Command::new("python3")
        .arg("-B")
        .arg(gpu.join("run.py"))
        .env("PATH", path)
        .env("LD_LIBRARY_PATH", &root)
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn no_check_is_dropped() {
    let raising = "import sys\nFAULTING = ['trap-*']\nCHECKS = {
        'trap-stops': lambda check: next(iter(())), 'trap-passes': lambda check: None,
        'exits': lambda check: sys.exit(0), 'passes': lambda check: None}";
    let (status, text) = run("raising", &[raising]);
    assert_eq!(status, Some(1), "{text}");
    for part in ["FAILED trap-stops", "ok     trap-passes", "FAILED exits", "2 passed, 2 failed"] {
        assert!(text.contains(part), "{part}: {text}");
    }

    let (status, text) = run("namesakes", &["CHECKS = {'same': lambda check: None}"; 2]);
    assert!(status == Some(2) && text.contains("more than one check is named same"), "{text}");
}

#[test]
fn nothing_more_is_run_once_the_driver_does_not_start() {
    let checks = "FAULTING = ['*']\nCHECKS = {'fails': lambda check: 1 / 0, 'next': lambda check: None}";
    let (status, text) = run("lost", &[checks]);
    assert!(status == Some(1) && text.contains("not run, since the driver no longer starts"), "{text}");
}
