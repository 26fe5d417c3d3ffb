//! Builds the libraries that are loaded into recorded programs, for the binary to embed. They export
//! names such as `dlsym` and `cuInit`, so nothing may link them, and they get a cargo run of their own.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Each package, with the variable through which the binary finds its library.
const LIBRARIES: [(&str, &str); 3] = [
    ("rewarp-shim", "REWARP_SHIM"),
    ("rewarp-standin-driver", "REWARP_STANDIN_DRIVER"),
    ("rewarp-standin-runtime", "REWARP_STANDIN_RUNTIME"),
];
const SOURCES: [&str; 8] = [
    "Cargo.lock",
    "Cargo.toml",
    "trace-format",
    "cuda/driver",
    "cuda/emulator",
    "cuda/image",
    "cuda/isa",
    "recorder",
];

fn main() {
    let variable = |name| env::var(name).expect("cargo sets this for build scripts");
    let workspace = Path::new(&variable("CARGO_MANIFEST_DIR")).join("..");
    let (out, profile, target) =
        (PathBuf::from(variable("OUT_DIR")), variable("PROFILE"), variable("TARGET"));
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. Checks, tests and builds share one folder this way.
    let folder = out.ancestors().nth(4).unwrap_or(&out).join("embedded");

    let mut cargo = Command::new(variable("CARGO"));
    cargo.current_dir(&workspace).args(["build", "--target", &target, "--target-dir"]).arg(&folder);
    cargo.args(LIBRARIES.iter().flat_map(|(package, _)| ["--package", package]));
    cargo.args((profile == "release").then_some("--release"));
    cargo.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_PROFILE_DEV_STRIP", "true");
    // A launch under a framework finds the caches cold, so the shim's code had better lie close together.
    cargo.env("CARGO_PROFILE_RELEASE_LTO", "fat").env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1");
    // Under clippy this would lint, and so rebuild, the libraries each time.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    assert!(cargo.status().expect("cannot run cargo").success(), "the embedded libraries do not build");

    for (package, name) in LIBRARIES {
        let file = format!("lib{}.so", package.replace('-', "_"));
        println!("cargo::rustc-env={name}={}", folder.join(&target).join(&profile).join(file).display());
    }
    let runtime = folder.join(&target).join(&profile).join("librewarp_standin_runtime.so");
    for major in [12, 13] {
        build_facade(&workspace, &runtime, major, &out);
    }
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
}

/// Makes `libcudart.so.MAJOR`, with the compiler that Rust links with.
fn build_facade(workspace: &Path, runtime: &Path, major: u32, out: &Path) {
    let name = format!("libcudart.so.{major}");
    std::fs::write(out.join("versions"), format!("{name} {{ global: *; }};"))
        .expect("cannot write to OUT_DIR");
    let mut cc = Command::new(env::var_os("RUSTC_LINKER").unwrap_or("cc".into()));
    cc.current_dir(out).args(["-shared", "-fPIC", "-nostdlib", &format!("-DMAJOR={major}"), "-o", &name]);
    cc.arg(format!("-Wl,-soname,{name},--version-script=versions,--no-as-needed"));
    cc.arg(workspace.join("cuda/emulator/standin-runtime/facade.c")).arg(runtime);
    assert!(cc.status().expect("cannot run cc").success(), "{name} does not build");
}
