//! The forms that threads run together, and those that fault.

use crate::form::{Check, Form, expand, types};
use crate::operands::Kind;
use crate::scalar::{Custom, customs};

const TOGETHER: &[Custom] = &[
    ("shfl.sync.{up,down,bfly,idx}.b32", "b32 b32 b32", "@ %R0|%P0, %r0, %r1, %r2, -1;
         @ %R1|%P1, %r0, %r1, 0x181f, -1;"),
    (
        "shfl.sync.bfly.b32 from two branches",
        "b32 b32",
        "?%p1 bra other; @ %R0, %r0, 1, 31, -1; bra done; other: @ %R0, %r1, 2, 31, -1; done:",
    ),
    (
        "vote.sync.{all,any,uni}.pred",
        "b32",
        "and.b32 %t0, %lane, 28; shl.b32 %t0, 15, %t0; @ %P0, %p0, -1; @ %P1, !%p0, %t0;",
    ),
    (
        "vote.sync.ballot.b32",
        "b32 b32",
        "@ %R0, %p0, -1; mov.b32 %R1, 0; ?%p0 @ %R1, !%p1, %R0; bar.warp.sync -1; activemask.b32 %R2;",
    ),
    ("match.any.sync.b32", "b32", "and.b32 %t0, %r0, 0x8003; @ %R0, %t0, -1;"),
    ("match.any.sync.b64", "b64", "and.b64 %u0, %x0, 0x300000001; @ %R0, %u0, -1;"),
    ("match.all.sync.b32", "b32 b32", "@ %R0|%P0, %r0, -1; @ %R1|%P1, %r1, -1;"),
    ("match.all.sync.b64", "b64 b64", "@ %R0|%P0, %x0, -1; @ %R1|%P1, %x1, -1;"),
    (
        "redux.sync.{add.s32,min.s32,min.u32,max.s32,max.u32,and.b32,or.b32,xor.b32}",
        "b32",
        "and.b32 %t0, %lane, 24; shl.b32 %t0, 255, %t0; @ %R0, %r0, -1; @ %R1, %r0, %t0;",
    ),
    ("elect.sync", "b32", "@ %R0|%P0, -1;"),
    ("bar.red", "b32 b32", "@.popc.u32 %R0, 0, %p0; @.and.pred %P0, 1, 64, %p1; @.or.pred %P1, 2, 64, !%p1;"),
    (
        "mov.u32 of lane masks",
        "b32",
        "@ %R0, %lanemask_eq; @ %R1, %lanemask_lt; @ %R2, %lanemask_le; @ %R3, %lanemask_gt;
         @ %R4, %lanemask_ge;",
    ),
    (
        "mbarrier",
        "b32",
        "@.init.shared.b64 [%s], 3; @.arrive.noComplete.shared.b64 %u0, [%s], 1; @.pending_count.b64 %R0, %u0;
         @.test_wait.shared.b64 %P0, [%s], %u0; @.arrive_drop.shared.b64 %u0, [%s];
         @.arrive.shared.b64 %u1, [%s];
         @.test_wait.shared.b64 %P1, [%s], %u1; @.test_wait.parity.shared.b64 %P2, [%s], 1;
         @.arrive.expect_tx.shared.b64 _, [%s], 16; @.arrive.shared.b64 _, [%s];
         @.test_wait.parity.shared.b64 %P3, [%s], 1; @.complete_tx.shared.b64 [%s], 16;
         @.test_wait.parity.shared.b64 %P4, [%s], 1;",
    ),
    ("bar.arrive", "b32",
        "and.b32 %t0, %id, 32; setp.eq.u32 %q, %t0, 0; mov.b32 %R0, 0; st.shared.b32 [%s], %r0;
         ?%q @ 1, 64; ?!%q bar.sync 1, 64; ?!%q ld.shared.b32 %R0, [%s+-2048];"),
    ("movmatrix.sync.aligned.m8n8.trans.b16", "~b32", "@ %R0, %r0;"),
];

/// `%x0` is 0 in the first thread, which the compiler cannot know.
const FAULTS: &[Custom] = &[
    ("ld{,.global}.b32 at null", "b64", "and.b64 %u0, %x0, 0xff0; @ %R0, [%u0];"),
    ("st.global.b32 at null", "b64", "and.b64 %u0, %x0, 0xff0; @ [%u0], 1;"),
    ("ld.global.b32 misaligned", "b64", "@ %R0, [%g+2];"),
    ("ld.global.v4.b32 misaligned", "b64", "@ {%R0, %R1, %R2, %R3}, [%g+8];"),
    ("ld.global.b32 misaligned at null", "b64", "and.b64 %u0, %x0, 0xff0; @ %R0, [%u0+1];"),
    ("atom.global.add.u32 misaligned", "b64", "@ %R0, [%g+2], 1;"),
    ("ld.volatile.shared.b32 misaligned", "b64", "@ %R0, [%s+2];"),
    ("ld.volatile.shared.b32 far out of range", "b64", "@ %R0, [%s+400000];"),
    ("ld.volatile.shared.b32 just out of range", "b64", "@ %R0, [%s+64];"),
    ("ld.volatile.shared.b32 a page out of range", "b64", "@ %R0, [%s+4096];"),
    ("ld.volatile.shared.b32 just below the start", "b64", "@ %R0, [%s+-4];"),
    ("ld.volatile.shared.b32 far below the start", "b64", "@ %R0, [%s+-2048];"),
    (
        "ld.local.b32 out of range",
        "b64",
        "{ .local .align 4 .b8 own[64]; mov.u64 %u1, own; and.b64 %u0, %x0, 12;
         add.u64 %u1, %u1, %u0; st.local.b32 [%u1], %r0; @ %R0, [%u1+1000000]; }",
    ),
    (
        "ld.local.b32 just out of range",
        "b64",
        "{ .local .align 4 .b8 own[64]; mov.u64 %u1, own; and.b64 %u0, %x0, 12;
         add.u64 %u1, %u1, %u0; st.local.b32 [%u1], %r0; @ %R0, [%u1+64]; }",
    ),
    (
        "ld.volatile.b32 out of shared memory",
        "b64",
        "cvt.u64.u32 %u0, %s; cvta.shared.u64 %u0, %u0; selp.b64 %u0, %u0, %g, %p0; @ %R0, [%u0+8192];",
    ),
    ("call without end", "b64", "@ (%R0), bottomless, (%r0);"),
    ("trap", "b64", "?%p0 @;"),
    (
        "call of __assertfail",
        "b64",
        "cvta.global.u64 %u0, text; setp.eq.u32 %q, %id, 5; ?%q @ __assertfail, (%u0, %u0, %r0, %u0, 1);",
    ),
    (
        "call of an unmapped address",
        "b64",
        "and.b64 %u0, %x0, 16; add.u64 %u0, %u0, 0x7ff000000000;
         { shape: .callprototype _ (); @ %u0, (), shape; }",
    ),
];

fn list(prefix: &str, range: std::ops::Range<u32>) -> String {
    format!("{{{}}}", range.map(|n| format!("%{prefix}{n}")).collect::<Vec<_>>().join(", "))
}

fn bits(ty: &str) -> u32 {
    Kind::of(ty).expect("a type").bits()
}

fn shape(instruction: &str) -> [u32; 3] {
    let name =
        instruction.split('.').find(|part| part.starts_with('m') && part.contains('k')).expect("a shape");
    let sizes: Vec<_> = name.split(['m', 'n', 'k']).filter_map(|digits| digits.parse().ok()).collect();
    sizes.try_into().expect("three sizes")
}

/// The registers of a fragment of so many elements.
fn count(elements: u32, ty: &str) -> u32 {
    elements / 32 * bits(ty) / bits(ty).max(32)
}

fn mma(instruction: &str) -> Form {
    let ([m, n, k], named) = (shape(instruction), types(instruction));
    let (own, result) = if named[0] == "f64" { ("x", "X") } else { ("r", "R") };
    let (mut operands, mut body) =
        (Vec::new(), format!("{instruction} {}", list(result, 0..count(m * n, named[0]))));
    for (elements, ty) in [(m * k, named[1]), (n * k, named[2]), (m * n, named[3])] {
        let first = operands.len() as u32;
        operands
            .extend((0..count(elements, ty)).map(|_| format!("~{}", if bits(ty) < 8 { "b32" } else { ty })));
        body += &format!(", {}", list(own, first..operands.len() as u32));
    }
    Form::new(instruction, &operands.iter().map(String::as_str).collect::<Vec<_>>(), &(body + ";"))
}

const MMA: &str = "m16n8k{8,16}.row.col.{f16.f16.f16.f16,f32.f16.f16.f32,f32.bf16.bf16.f32}
    m16n8k{4,8}.row.col.f32.tf32.tf32.f32 {m8n8k4,m16n8k4,m16n8k8,m16n8k16}.row.col.f64.f64.f64.f64
    m8n8k4.row.col.{rz,rp}.f64.f64.f64.f64 {m8n8k16,m16n8k16,m16n8k32}.row.col{,.satfinite}.s32.{s8.s8,u8.s8}.s32
    {m8n8k32,m16n8k32,m16n8k64}.row.col.s32.{s4.s4,u4.s4}.s32 m16n8k32.row.col.f32.{e4m3.e4m3,e5m2.e4m3,e5m2.e5m2}.f32
    {m8n8k128,m16n8k128,m16n8k256}.row.col.s32.b1.b1.s32.{xor,and}.popc";

/// Fills the warp's shared scratch with eight operands, and then runs the body.
fn over_shared(name: &str, ty: &str, body: &str) -> Form {
    let fill: String = (0..8).map(|n| format!("st.shared.b64 [%s+{}], %x{n}; ", 8 * n)).collect();
    let ty = format!("~{}", if bits(ty) < 8 { "b32" } else { ty });
    Form::new(name, &[ty.as_str(); 8], &format!("{fill} bar.warp.sync -1; {body}"))
}

fn matrix_move(instruction: &str) -> Form {
    let count = [1, 2, 4].into_iter().find(|n| instruction.contains(&format!(".x{n}"))).expect("a count");
    let line = "mul.lo.u32 %t0, %lane, 7; and.b32 %t0, %t0, 31; mad.lo.u32 %t0, %t0, 64, %w;";
    let body = match instruction.starts_with("ld") {
        true => format!("{line} {instruction} {}, [%t0+16];", list("R", 0..count)),
        false => format!(
            "{line} {instruction} [%t0], {}; bar.warp.sync -1; ld.shared.v4.b32 {}, [%s];",
            list("r", 3..3 + count),
            list("R", 0..4)
        ),
    };
    over_shared(instruction, "b32", &body)
}

/// `SHAPE.LAYOUT.LAYOUT.ACCUMULATOR.INPUT`. Shows A, B and the product as they lie in registers, then in memory.
fn wmma(name: &str) -> Vec<Form> {
    let [size, left, right, sum, input] = name.split('.').collect::<Vec<_>>()[..] else {
        panic!("{name} has five parts")
    };
    let [m, n, k] = shape(size);
    let [a, b] = [m * k, n * k].map(|elements| if input == "f16" { 8 } else { count(elements, input) });
    let (c, (own, result)) = (count(m * n, sum), if sum == "f64" { ("u", "X") } else { ("t", "R") });
    let load = |part, layout, ty, registers: &str, offset| {
        format!("wmma.load.{part}.sync.aligned.{layout}.{size}.shared.{ty} {registers}, [%w+{offset}];")
    };
    let (a_list, b_list, c_list) = (list(own, 0..a), list(own, a..a + b), list(own, a + b..a + b + c));
    let named = if input == "f16" { format!("{sum}.{sum}") } else { format!("{sum}.{input}.{input}.{sum}") };
    let tail = if input == "b1" { ".xor.popc" } else { "" };
    let product = format!(
        "{} {} {} wmma.mma{tail}.sync.aligned.{left}.{right}.{size}.{named} {}, {a_list}, {b_list}, {c_list};
         bar.warp.sync -1; wmma.store.d.sync.aligned.{right}.{size}.shared.{sum} [%w], {}; bar.warp.sync -1;
         ld.shared.v2.b64 {{%X6, %X7}}, [%s+16];",
        load("a", left, input, &a_list, 0),
        load("b", right, input, &b_list, 1024),
        load("c", left, sum, &c_list, 512),
        list(result, 0..c),
        list(result, 0..c),
    );
    let bodies = [
        ("a", load("a", left, input, &list(result, 0..a), 0)),
        ("b", load("b", right, input, &list(result, 0..b), 0)),
        ("mma", product),
    ];
    bodies.iter().map(|(part, body)| over_shared(&format!("wmma.{part}.{name}"), input, body)).collect()
}

const WMMA: &str = "{m16n16k16,m8n32k16,m32n8k16}.{row.col,col.row}.{f32.f16,f16.f16,f32.bf16,s32.s8}
    m16n16k8.{row.col,col.row}.f32.tf32 m8n8k4.{row.col,col.row}.f64.f64 m8n8k32.row.col.s32.s4 m8n8k128.row.col.s32.b1";

pub fn forms() -> Vec<Form> {
    let all = |patterns: &'static str| patterns.split_whitespace().flat_map(expand);
    let mut forms: Vec<_> = customs(TOGETHER).collect();
    forms.extend(all(MMA).map(|rest| mma(&format!("mma.sync.aligned.{rest}"))));
    forms
        .extend(all("{ld,st}matrix.sync.aligned.m8n8.x{1,2,4}{,.trans}.shared.b16").map(|i| matrix_move(&i)));
    forms.extend(all(WMMA).flat_map(|name| wmma(&name)));
    forms.extend(customs(FAULTS).map(|form| Form { check: Check::Fault, ..form }));
    forms
}
