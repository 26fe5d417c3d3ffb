//! Builds of the programs in `tests/programs`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use rewarp_toolkit::{build, build_text, program};

pub const DEBUG: &[&str] = &["-arch=sm_90", "-g", "-G"];
pub const OPTIMISED: &[&str] = &["-arch=sm_90", "-O2", "-lineinfo"];
const TABLE: &str = include_str!("../../../../cuda/driver/src/table.rs");

pub fn shared(name: &str, flags: &[&str]) -> PathBuf {
    build(&program(name), &[&["-cudart", "shared"], flags].concat())
}

/// A debug build that may call the driver. The wheels have no `libcuda` to link with, so one is made
/// that has the names and nothing else.
pub fn linked(source: &str) -> PathBuf {
    if !["contexts.cu", "habits.cu", "orderings.cu", "particles.cu", "ranks.cu"].contains(&source) {
        return shared(source, DEBUG);
    }
    let words = TABLE.split(|c: char| !c.is_alphanumeric() && c != '_');
    let names: BTreeSet<_> = words.filter(|word| rewarp_driver::class_of(word).is_some()).collect();
    let text = names.iter().map(|name| ["void ", name, "(void) {}\n"].concat()).collect::<String>();
    let flags = ["-cudart", "none", "-shared", "-Xcompiler", "-fPIC", "-Xlinker=-soname,libcuda.so.1"];
    let library = format!("-Xlinker={}", build_text("libcuda.c", &text, &flags).display());
    shared(source, &[DEBUG, &[&library]].concat())
}
