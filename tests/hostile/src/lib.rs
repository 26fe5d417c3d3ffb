//! Feeds any bytes to each parser of untrusted input, and uses all that comes out. No input may make one panic,
//! hang or exhaust memory. `fuzz/run` looks for one that does; this crate's test tries a seeded few.

mod debugging;
mod frames;
mod images;
mod traces;

use std::path::PathBuf;

pub struct Target {
    pub name: &'static str,
    /// Whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    /// Made from the fixtures.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

static TARGETS: [Target; 5] = [
    Target { name: "trace", run: traces::run, seeds: traces::seeds },
    Target { name: "fatbin", run: images::fatbin, seeds: images::fatbin_seeds },
    Target { name: "cubin", run: images::cubin, seeds: images::cubin_seeds },
    Target { name: "ptx", run: images::ptx, seeds: images::ptx_seeds },
    Target { name: "expression", run: debugging::expression, seeds: debugging::expression_seeds },
];

pub fn target(name: &str) -> &'static Target {
    TARGETS.iter().find(|target| target.name == name).expect("there is no such target")
}

fn fixture(name: &str) -> PathBuf {
    rewarp_toolkit::workspace().join(format!("tests/fixtures/{name}.rwp"))
}
