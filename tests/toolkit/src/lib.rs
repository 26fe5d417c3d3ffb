//! Finds or fetches the CUDA compiler, and builds CUDA sources with a cache under `target/`.
//!
//! ```no_run
//! let source = rewarp_toolkit::program("illegal_access_late.cu");
//! let cubin = rewarp_toolkit::build(&source, &["-G", "-cubin", "-arch=sm_90"]);
//! ```
//!
//! This is test support: every failure panics with its cause, so no test is skipped in silence.

mod assemblers;

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

pub use assemblers::Assembler;

const WHEELS: [&str; 3] = [
    "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.2",
    "nvidia-cuda-nvdisasm==13.2.86",
    "nvidia-cuda-cuobjdump==13.2.86",
];

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is in tests/toolkit")
}

/// A source file of `tests/programs`.
pub fn program(name: &str) -> PathBuf {
    workspace().join("tests/programs").join(name)
}

/// A tool of the CUDA toolkit, from beside the `nvcc` on `PATH`, or else from NVIDIA's wheels.
pub fn tool(name: &str) -> PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let folder = FOLDER.get_or_init(|| match which::which("nvcc").and_then(which::CanonicalPath::new) {
        Ok(nvcc) => nvcc.as_path().with_file_name(""),
        Err(_) => fetch_compiler(),
    });
    folder.join(name)
}

fn fetch_compiler() -> PathBuf {
    let root = fetch_wheels("cuda13", &WHEELS).join("nvidia/cu13");
    // The wheels lack the two links that nvcc's link step expects. Another test may have made them.
    for (target, link) in [("lib", "lib64"), ("libcudart.so.13", "lib/libcudart.so")] {
        let made = symlink(target, root.join(link));
        assert!(root.join(link).exists(), "cannot link {link} in {}: {made:?}", root.display());
    }
    root.join("bin")
}

/// Installs wheels, once, in `target/toolkit/NAME`, and returns that folder.
pub fn fetch_wheels(name: &str, wheels: &[&str]) -> PathBuf {
    produce(&workspace().join("target/toolkit").join(name), |folder| {
        eprintln!("fetching {} with pip", wheels.join(", "));
        let pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--upgrade", "--target"];
        run(Command::new("python3").args(pip).arg(folder).args(wheels));
    })
}

/// Runs `nvcc FLAGS SOURCE` and returns what it made: a program, a cubin or PTX, as the flags say.
pub fn build(source: &Path, flags: &[&str]) -> PathBuf {
    let nvcc = tool("nvcc");
    let text = fs::read(source).unwrap_or_else(|error| panic!("{}: {error}", source.display()));
    let mut key = blake3::Hasher::new();
    key.update(&text).update(format!("{nvcc:?}{source:?}{flags:?}").as_bytes());
    for line in String::from_utf8_lossy(&text).lines() {
        let header = line.strip_prefix("#include \"").and_then(|rest| rest.split('"').next());
        key.update(&header.and_then(|name| fs::read(source.with_file_name(name)).ok()).unwrap_or_default());
    }
    let key = key.finalize();
    let stem = source.file_stem().expect("a source file has a name").to_string_lossy();
    produce(&workspace().join(format!("target/cuda/{stem}-{}", &key.to_hex()[..12])), |output| {
        run(Command::new(&nvcc).arg(source).args(flags).arg("-o").arg(output));
    })
}

/// [`build`] for a source that a test holds as text.
pub fn build_text(file_name: &str, text: &str, flags: &[&str]) -> PathBuf {
    build(&source_file(file_name, text), flags)
}

/// A file under `target/` with this text.
pub fn source_file(file_name: &str, text: &str) -> PathBuf {
    let folder = format!("target/cuda/source-{}", &blake3::hash(text.as_bytes()).to_hex()[..12]);
    produce(&workspace().join(folder).join(file_name), |path| {
        fs::write(path, text).expect("cannot write a source file under target/");
    })
}

/// Makes `path` unless it is there. A lock and a rename keep parallel tests from seeing half of it.
fn produce(path: &Path, make: impl FnOnce(&Path)) -> PathBuf {
    fs::create_dir_all(path.parent().expect("it is under target/")).expect("cannot write to target/");
    let lock = File::create(path.with_added_extension("lock")).expect("cannot write to target/");
    lock.lock().expect("cannot lock a file under target/");
    if !path.exists() {
        let partial = path.with_added_extension("partial");
        make(&partial);
        fs::rename(partial, path).expect("cannot rename a file under target/");
    }
    path.to_owned()
}

fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
}
