//! The kernels of `tests/programs`, at the launches where their headers say that they fail.

use rewarp_emulator::{Ending, Options};
use rewarp_trace::history::{AccessKind, Cause, End, Offender, Space};

use crate::faults::fault;
use crate::rig::{BUILDS, OUT, Rig, compile, index, last_text, probing};

const A: u64 = OUT + (1 << 20);
const B: u64 = OUT + (2 << 20);
const C: u64 = OUT + (3 << 20);

fn each_build(program: &str) -> [Rig; 2] {
    BUILDS.map(|build| Rig::new(compile(&rewarp_toolkit::program(program), build)))
}

#[test]
fn illegal_access_late() {
    for rig in each_build("illegal_access_late.cu") {
        rig.put(OUT, [A, B, C, 64f32.to_bits().into()].map(u64::to_le_bytes));
        rig.put(B + 4 * 2741, [(-1f32 / 128.0).to_le_bytes()]);
        rig.launch("advect", [16, 256], &[OUT], Options::default());
        let report = rig.launch("bin_particles", [16, 256], &[OUT], probing(10));
        let cause = Cause::Unmapped { space: Space::Global, address: C + 0x3_ffff_fffc };
        assert_eq!(
            fault(report.ending),
            (700, vec![Offender { block: index(10), thread: index(181), cause: cause.clone() }])
        );
        assert_eq!(rig.ints(C, 1), [4096 - 32], "only the offender's warp is held");

        let history = report.history.unwrap();
        let [offender, neighbour, other] = [181, 180, 0].map(|rank| &history.threads[rank]);
        assert_eq!(
            [&offender.end, &neighbour.end, &other.end],
            [&End::Faulted(cause), &End::Killed, &End::Exited]
        );
        assert!(last_text(&history, offender).starts_with("atom.") && offender.steps == neighbour.steps);
        assert!(offender.values.contains(&(-0.007_812_5f32).to_bits()));
        assert!(
            other
                .accesses
                .iter()
                .any(|access| access.kind == AccessKind::Atomic && access.span.unwrap().start == C)
        );
        assert_eq!(offender.call_depth.last().map(|depth| depth.value), rig.module.ptx().debug.then_some(2));

        let last = &history.code.instructions[*offender.steps.last().unwrap() as usize];
        let ptx =
            rewarp_image::ptx::Module::parse(String::from_utf8(history.code.image.clone()).unwrap()).unwrap();
        let function = ptx.function(&history.code.functions[last.function as usize].container).unwrap();
        assert_eq!(ptx.body(function).unwrap().instructions[last.offset as usize].listing(), last.text);
    }
}

#[test]
fn hang_split_k() {
    for rig in each_build("hang_split_k.cu") {
        rig.put(B, [0, 64, 128, 192, 256, 320, 320, 448, 512].map(i32::to_le_bytes));
        let report = rig.launch("reduce_slices", [8, 32], &[OUT, A, B], probing(6));
        assert_eq!((report.ending, rig.ints(OUT, 2)), (Ending::Finished, vec![5, 2]));
        assert!((2_000_000_000..2_100_000_000).contains(&report.clock) && report.instructions < 1_000_000);
    }
}

#[test]
fn virtual_call_host_vtable() {
    for rig in each_build("virtual_call_host_vtable.cu") {
        rig.launch("build_scene", [1, 1], &[OUT, A, B, C], Options::default());
        assert_eq!(rig.launch("shade_pixels", [8, 128], &[OUT, 37], probing(6)).ending, Ending::Finished);
        assert_eq!(rig.ints(C + 4 * 776, 2), [2.25, 1f32 / 2.25].map(|value| value.to_bits() as i32));
        rig.put(B, [0x5555_0000_1000u64.to_le_bytes()]);
        let (code, offenders) = fault(rig.launch("shade_pixels", [8, 128], &[OUT, 137], probing(6)).ending);
        assert_eq!(
            (code, offenders.len(), offenders[0].block, offenders[0].thread),
            (700, 1, index(6), index(9))
        );
    }
}

#[test]
fn nan_masked_softmax() {
    for rig in each_build("nan_masked_softmax.cu") {
        rig.launch("load_batch", [1, 64], &[A, 1873], Options::default());
        rig.launch("mask_scores", [64, 32], &[B, OUT, A], Options::default());
        rig.launch("attention_softmax", [64, 32], &[C, B], probing(37));
        for (row, bits) in rig.ints(C, 64 * 32).chunks(32).enumerate() {
            let sum: f32 = bits.iter().map(|&bits| f32::from_bits(bits as u32)).sum();
            assert!(
                if row == 37 { sum.is_nan() } else { (sum - 1.0).abs() < 1e-5 },
                "row {row} sums to {sum}"
            );
        }
    }
}

#[test]
fn missing_syncthreads() {
    for rig in each_build("missing_syncthreads.cu") {
        let keys: Vec<i32> = (0..256).map(|at| at * 37 % 256).collect();
        rig.put(A, keys.iter().map(|key| key.to_le_bytes()));
        let ranks = |tile: u32| {
            rig.launch("rank_keys", [256 / tile, tile], &[OUT, A, 256], probing(0));
            rig.ints(OUT, 256)
        };
        assert!(ranks(32) == keys && ranks(128) != keys);
    }
}
