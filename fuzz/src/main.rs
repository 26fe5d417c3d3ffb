//! Fuzzes the target that `FUZZ_TARGET` names, after adding its seeds to the folder `FUZZ_CORPUS`.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use rewarp_hostile::{Target, target};

static TARGET: LazyLock<&Target> =
    LazyLock::new(|| target(&std::env::var("FUZZ_TARGET").expect("fuzz/run sets FUZZ_TARGET")));

fn write_seeds() {
    let corpus = std::env::var_os("FUZZ_CORPUS").expect("fuzz/run sets FUZZ_CORPUS");
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).expect("cannot write a seed");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});
