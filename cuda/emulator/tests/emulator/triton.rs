//! What Triton emits; `tests/triton/kernels.py` makes it.

use rewarp_emulator::Ending;
use rewarp_image::ptx;

use crate::rig::{OUT, Rig, probing};

const A: u64 = OUT + (1 << 20);
const B: u64 = OUT + (2 << 20);

/// A small integer, which `bf16` holds exactly.
fn input(at: usize) -> f32 {
    (at * 7 % 11) as f32 - 4.0
}

/// Runs two programs on two inputs with elements of `N` bytes, and returns so many results.
fn run<const N: usize>(name: &str, text: &str, size: u64, count: usize) -> Vec<f32> {
    let rig = Rig::new(ptx::Module::parse(text).unwrap());
    for address in [A, B] {
        rig.put(address, (0..8192).map(|at| *input(at).to_le_bytes().last_chunk::<N>().unwrap()));
    }
    let arguments = if name == "matmul" { [OUT, A, B, size, 0, 0] } else { [OUT, A, size, 0, 0, 0] };
    assert_eq!(rig.launch(name, [2, 128], &arguments, probing(1)).ending, Ending::Finished);
    rig.ints(OUT, count).into_iter().map(|bits| f32::from_bits(bits as u32)).collect()
}

fn assert_rows(results: &[f32], function: impl Fn(&[f32], f32) -> f32) {
    let inputs: Vec<_> = (0..results.len()).map(input).collect();
    for (at, result) in results.iter().enumerate() {
        let expected = function(&inputs[at / 208 * 208..][..208], inputs[at]);
        assert!((result - expected).abs() <= 1e-5 * expected.abs(), "{result} at {at} is not {expected}");
    }
}

#[test]
fn matmul() {
    let cell = |at: usize| (0..128).map(|k| input(at / 64 * 128 + k) * input(k * 64 + at % 64)).sum::<f32>();
    let results = run::<2>("matmul", include_str!("../triton/matmul.ptx"), 128, 64 * 64);
    assert_eq!(results, (0..64 * 64).map(cell).collect::<Vec<_>>());
}

#[test]
fn softmax() {
    let results = run::<4>("softmax", include_str!("../triton/softmax.ptx"), 208, 2 * 208);
    assert_rows(&results, |row, own| own.exp() / row.iter().map(|value| value.exp()).sum::<f32>());
}

#[test]
fn layer_norm() {
    let results = run::<2>("layer_norm", include_str!("../triton/layer_norm.ptx"), 208, 2 * 208);
    assert_rows(&results, |row, own| {
        let mean = row.iter().sum::<f32>() / 208.0;
        (own - mean) / (row.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / 208.0).sqrt()
    });
}
