//! The language and its libraries, built for debugging and for speed.

use rewarp_emulator::{Caveat, Options};

use crate::rig::{OUT, Rig, probing};

/// Checks two blocks of 128 threads: plain, with another seed, and probed, which takes other paths.
fn expect(file: &str, kernel: &str, expected: impl Fn(i32) -> i32) {
    let expected: Vec<_> = (0..256).map(expected).collect();
    for rig in Rig::each_build(file) {
        for options in [Options::default(), Options { seed: 7, ..Options::default() }, probing(1)] {
            let debug = rig.module.ptx().debug;
            assert_eq!(rig.results(kernel, [2, 128], options)[..256], expected, "debug: {debug}");
        }
    }
}

#[test]
fn recursion() {
    expect("language.cu", "recursion", |rank| (0..rank % 13).fold((0, 1), |(a, b), _| (b, a + b)).0);
}

#[test]
fn virtual_calls_on_the_heap() {
    expect("language.cu", "virtual_calls", |rank| if rank % 3 == 0 { -rank } else { rank * rank });
}

#[test]
fn structures_by_value() {
    expect("language.cu", "structures", |rank| 10 * (1 + rank % 5) - 3 + rank);
}

#[test]
fn generic_pointers_to_every_space() {
    let fetched = |rank: i32| [7, 200, 1000 + ((rank % 128) ^ 33), 2001, rank][rank as usize % 5];
    expect("language.cu", "spaces", |rank| fetched(rank) * if rank % 2 == 0 { 2 } else { -1 });
}

#[test]
fn alloca_in_repeated_calls() {
    expect("language.cu", "stack_arrays", |rank| 20 * (0..rank % 9 + 1).sum::<i32>());
}

#[test]
fn the_maths_library() {
    expect("language.cu", "mathematics", |rank| {
        (1000.0 * (f64::from(0.37f32.mul_add(rank as f32, 0.1)) / 16.0).exp()) as i32
    });
}

#[test]
fn lanes_come_together_after_a_loop() {
    expect("cooperation.cu", "reconverging", |_| -1);
}

#[test]
fn lanes_meet_from_different_calls() {
    expect("cooperation.cu", "meeting_in_branches", |rank| {
        if rank % 2 == 1 { (rank - 1) * 3 + 1 } else { (rank + 1) * 2 + 2 }
    });
}

#[test]
fn cub_and_thrust() {
    expect("libraries.cu", "cub_sort", |rank| rank % 128 - 64);
    expect("libraries.cu", "cub_scan", |rank| if rank % 128 == 0 { 64 } else { (0..=rank % 128).sum() });
    expect("libraries.cu", "thrust_sort", |rank| rank + 7);
}

#[test]
fn cooperative_groups() {
    expect("libraries.cu", "tiles", |rank| {
        6408 + if rank % 4 == 1 { 10000 * (rank % 32 / 4 + 1) } else { 0 }
    });
    expect("libraries.cu", "grid_sync", |rank| 255 - rank);
}

#[test]
fn asynchronous_copies_and_barriers() {
    expect("libraries.cu", "async_copies", |rank| 127 + 3 * (rank / 128 * 128));
}

#[test]
fn wmma() {
    let cell = |at: i32| 1 + (0..16).map(|k| (at / 16 * 16 + k) % 7 * ((k * 16 + at % 16) % 5)).sum::<i32>();
    expect("libraries.cu", "tensor_cores", cell);
}

#[test]
fn printf_formats_as_c_does() {
    for rig in Rig::each_build("language.cu") {
        let expected = "block 0 thread 0\nblock 0 thread 1\n\
            \x20 -42|7    |+005|0xff|1099511627776|-1|z|    te|%|   9\n\
            1.500000|-0003.14|1.234568e+04|0.0001|1e+10|1.5E-07|2|0x1.8p-1|-inf|0x10\n\
            block 1 thread 0\nblock 1 thread 1\n";
        assert_eq!(rig.listen("printing", [2, 32], probing(0)).1, expected);
        assert_eq!(rig.ints(OUT, 1), [10]);
    }
}

#[test]
fn malloc_runs_out_and_free_gives_back() {
    for rig in Rig::each_build("language.cu") {
        assert_eq!(rig.results("exhaust_heap", [1, 1], Options::default()), [7, 7]);
        let heap = Some(rewarp_trace::Span::new(OUT + (4 << 20), 4 << 20));
        assert_eq!(rig.results("exhaust_heap", [1, 1], Options { heap, ..Options::default() }), [3, 3]);
    }
}

#[test]
fn registers_as_parameters_and_branch_tables() {
    let rig = Rig::from_text(
        ".func (.reg .b64 sum) plus(.reg .b32 a, .reg .b64 b) { cvt.u64.u32 sum, a; add.u64 sum, sum, b; }
         .entry k(.param .u64 out) { .reg .b32 t, n; .reg .b64 p; .reg .v2 .b32 v;
            mov.u32 t, %tid.x; ld.param.u64 p, [out]; shl.b32 n, t, 2; call (p), plus, (n, p);
            mov.v2.b32 v, {10, 20}; and.b32 t, t, 1; table: .branchtargets even, odd; brx.idx t, table;
            even: st.u32 [p], v.x; ret;
            odd: st.u32 [p], v.y; }",
    );
    assert_eq!(rig.results("k", [1, 3], probing(0)), [10, 20, 10, 0]);
}

#[test]
fn caveats_name_only_what_ran() {
    let rig = Rig::from_text(
        ".entry k(.param .u32 mode) { .reg .f32 a, b; .reg .b32 m; .reg .pred p; ld.param.u32 m, [mode];
            mul.f32 a, a, a; add.rn.f32 b, a, a;
            setp.eq.u32 p, m, 1; @p add.f32 b, a, b;
            setp.eq.u32 p, m, 2; @p ex2.approx.f32 b, b; }",
    );
    let caveats = [0, 1, 2].map(|mode| rig.launch("k", [1, 1], &[mode], Options::default()).caveats);
    assert_eq!(caveats, [vec![], vec![Caveat::Fusion], vec![Caveat::Approximation]]);
}
