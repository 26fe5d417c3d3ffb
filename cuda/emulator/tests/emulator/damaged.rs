//! PTX comes from traces, so text that ptxas would refuse must never make the emulator panic.

use std::time::Duration;

use rewarp_emulator::{Launch, Memory, Module, Options, Placement, Probe};
use rewarp_image::ptx;
use rewarp_trace::Span;

use crate::rig::{OUT, Rig, index, line};

const ROUNDS: usize = 100;
const ODD_WORDS: [&str; 16] = [
    "b128",
    "pred",
    "b1",
    "f64",
    "u8",
    "s64",
    "f16x2",
    "e4m3",
    "v4",
    "_",
    "{}",
    "-1",
    "0x7fffffffffffffff",
    "4000000000",
    "",
    "local",
];

/// Whether the damaged text still ran.
fn try_to_run(text: String, kernel: &str) -> bool {
    let memory = Memory::new();
    memory.map(Span::new(OUT, 1 << 20)).unwrap();
    let Ok(ptx) = ptx::Module::parse(text) else { return false };
    let parameters = [OUT, OUT, OUT + 64, 64, 0, 0].map(u64::to_le_bytes);
    let launch = Launch {
        grid: line(2),
        block: line(128),
        shared_bytes: 16 << 10,
        parameters: parameters.as_flattened(),
        cooperative: true,
    };
    let probe = Some(Probe { block: index(1), warp: None, budget: 1 << 16 });
    let options = Options { time_limit: Some(Duration::from_millis(5)), probe, ..Options::default() };
    Module::load(ptx, &memory, Placement::default())
        .and_then(|module| module.kernel(kernel)?.run(&launch, &options))
        .is_ok()
}

#[test]
fn swapping_words_gives_errors_or_other_results() {
    let [_, language] = Rig::each_build("language.cu");
    let kernels = ["virtual_calls", "structures", "spaces", "printing", "stack_arrays"];
    let mut cases = kernels.map(|kernel| (language.module.ptx().text(), kernel)).to_vec();
    cases.extend([
        (include_str!("../triton/matmul.ptx"), "matmul"),
        (include_str!("../triton/layer_norm.ptx"), "layer_norm"),
    ]);
    let (mut state, mut ran) = (1u64, 0);
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % limit
    };
    for (text, kernel) in cases {
        let start = text.find(&format!(".entry {kernel}")).unwrap();
        let own = &text[start..start + text[start..].find("ret;").unwrap()];
        let words: Vec<_> = own
            .split(|c: char| !c.is_alphanumeric() && !"%_$".contains(c))
            .filter(|w| !w.is_empty())
            .collect();
        for _ in 0..ROUNDS {
            let word = words[below(words.len())];
            let other =
                if below(2) == 0 { words[below(words.len())] } else { ODD_WORDS[below(ODD_WORDS.len())] };
            let at = word.as_ptr().addr() - text.as_ptr().addr();
            ran += usize::from(try_to_run([&text[..at], other, &text[at + word.len()..]].concat(), kernel));
        }
    }
    assert!(ran > ROUNDS, "only {ran} damaged kernels ran");
}
