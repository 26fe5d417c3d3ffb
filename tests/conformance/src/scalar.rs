//! The forms that one thread runs by itself.

use crate::form::{Check, Form, expand};

/// Patterns of instructions, by signature (see [`Form::single`]).
const EXACT: &[(&str, &str)] = &[
    (
        "T T T",
        "{add,sub,div,rem,min,max}.{s,u}{16,32,64} {add,sub}.sat.s32 {add,min,max}.{s,u}16x2
         mul.{lo,hi}.{s,u}{16,32,64} mul24.{lo,hi}.{s,u}32 {min,max}.relu.{s32,s16x2}
         {and,or,xor}.{pred,b16,b32,b64} bmsk.{clamp,wrap}.b32 szext.{clamp,wrap}.{s,u}32
         {add,sub,mul}.{rn,rz,rm,rp}{,.ftz}{,.sat}.f32 div.{rn,rz,rm,rp}{,.ftz}.f32
         {add,sub,mul,div}.{rn,rz,rm,rp}.f64 {add,sub,mul}{,.ftz}{,.sat}.f16{,x2} {add,sub,mul}.bf16{,x2}
         {min,max}{,.ftz}{,.NaN}{,.xorsign.abs}.{f32,f16,f16x2} {min,max}{,.NaN}{,.xorsign.abs}.bf16{,x2}
         {min,max}.f64 copysign.f{32,64}",
    ),
    (
        "T T T T",
        "mad.{lo,hi}.{s,u}{16,32,64} mad24.{lo,hi}.{s,u}32 {mad,mad24}.hi.sat.s32 sad.{s,u}{16,32,64}
         shf.{l,r}.{clamp,wrap}.b32 prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16}
         dp4a.{s,u}32.{s,u}32 dp2a.{lo,hi}.{s,u}32.{s,u}32
         fma.{rn,rz,rm,rp}{,.ftz}{,.sat}.f32 fma.{rn,rz,rm,rp}.f64 mad.rn.f{32,64}
         fma.rn{,.ftz}{,.sat,.relu}.f16{,x2} fma.rn{,.relu}.bf16{,x2}
         v{add,sub,absdiff,min,max,avrg}{2,4}.{u32.u32.u32,s32.s32.s32}{,.sat,.add}
         vset{2,4}.{u32.u32,s32.s32}.{eq,lt,ge}{,.add}
         v{add,sub,absdiff,min,max}.{u32.u32.u32,s32.s32.s32}.add vsh{l,r}.u32.u32.u32.{clamp,wrap}.add",
    ),
    (
        "T T",
        "{abs,neg}.{s16,s32,s64,f64,bf16,bf16x2} {abs,neg}{,.ftz}.{f32,f16,f16x2} not.{pred,b16,b32,b64}
         cnot.b{16,32,64} brev.b{32,64} {sqrt,rcp}.{rn,rz,rm,rp}{.f32,.ftz.f32,.f64}",
    ),
    ("W T T", "mul.wide.{s,u}{16,32}"),
    ("W T T W", "mad.wide.{s,u}{16,32}"),
    ("T T u32", "shl.b{16,32,64} shr.{s,u}{16,32,64}"),
    ("u32 T", "{popc,clz}.b{32,64} bfind{,.shiftamt}.{s,u}{32,64}"),
    ("T T u32 u32", "bfe.{s,u}{32,64}"),
    ("T T T u32 u32", "bfi.b{32,64}"),
    ("T T T pred", "selp.{b16,b32,b64,f32,f64}"),
    ("F F F T", "slct.{b16,b32,b64}.{s32,f32} slct.ftz.b32.f32"),
    ("pred T", "testp.{finite,infinite,number,notanumber,normal,subnormal}.f{32,64}"),
    (
        "pred T T",
        "setp.{eq,ne,lt,le,gt,ge}.{s,u}{16,32,64} setp.{lo,ls,hi,hs}.u32
         setp.{eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}.{f32,ftz.f32,f64,f16,bf16} setp.lt.ftz.f16",
    ),
    (
        "F T T",
        "set.{lt,neu}.{u32,f32}.{f32,f64} set.le.{s32,f32}.{s16,u32,s64} set.ltu.{u16,u32}.f16
         set.gt.{f16,bf16}.{f32,s32} set.geu.{f16x2,u32}.f16x2 set.lt.{bf16x2,u32}.bf16x2 set.eq.ftz.u32.f32",
    ),
    ("F T T pred", "set.lt.{and,or,xor}.u32.s32"),
    (
        "F T",
        "cvt.{s,u}{8,16,32,64}.{s,u}{8,16,32,64} cvt.sat.{s,u}{8,16}.{s,u}{32,64} cvt.sat.{s32.u32,u32.s32}
         cvt.sat.{s64.u64,u64.s64,s32.s64,u32.u64,u32.s64,u64.s32,u16.s8,s8.u8}
         cvt.{rni,rzi,rmi,rpi}.{s,u}{8,16,32,64}.{f16,f32,f64} cvt.{rni,rzi,rmi,rpi}.{s,u}{16,32,64}.bf16
         cvt.{rmi,rpi}.ftz.{s,u}{32,64}.f32 cvt.{rn,rz,rm,rp}.{f16,bf16,f32,f64}.{s,u}{16,32,64}
         cvt.rn.{f16,f32,f64}.{s,u}8 cvt.rn.sat.f32.s32
         cvt.{rni,rzi,rmi,rpi}.{f16.f16,bf16.bf16,f32.f32,ftz.f32.f32,f64.f64} cvt{.ftz,.sat,.ftz.sat}.f32.f32
         cvt.sat.{f16.f16,f64.f64,f32.f16} cvt.{f32,f64}.{f16,bf16} cvt{,.ftz}.f64.f32 cvt.ftz.f32.bf16
         cvt.{rn,rz,rm,rp}.{f16,bf16}.{f32,f64} cvt.{rn,rz,rm,rp}{,.ftz}.f32.f64 cvt.{rp,rm}.ftz.{f16,bf16}.f32
         cvt.ftz.f32.f16 cvt.rpi.ftz.{s8,u16}.f32 cvt.rn.sat.{f16.s32,f16.f64,f64.s64}
         cvt.rn.sat.{f32.f64,f16.f32} cvt.rn.{f16.bf16,bf16.f16} cvt.{rn,rz}{.relu,.satfinite}.{f16,bf16}.f32
         cvt.{rna,rn,rz,rna.satfinite,rn.relu}.tf32.f32
         cvt.rn.satfinite{,.relu}.{e4m3,e5m2}x2.f16x2 cvt.rn{,.relu}.f16x2.{e4m3,e5m2}x2",
    ),
    ("F T T", "cvt.{rn,rz}{,.relu}{,.satfinite}.{f16,bf16}x2.f32 cvt.rn.satfinite{,.relu}.{e4m3,e5m2}x2.f32"),
    ("b32 T T", "cvt.pack.sat.{s,u}16.s32"),
    ("T s32 s32 T", "cvt.pack.sat.{s,u}{2,4,8}.s32.b32"),
];

/// The distance between neighbouring `f32` values near this one.
fn ulp(value: f64) -> f64 {
    let size = (value as f32).abs().min(f32::MAX.next_down());
    f64::from(size.next_up() - size)
}

fn power(exponent: f64) -> f64 {
    exponent.exp2()
}

/// The bounds are those of the PTX manual. It gives none for `rcp.approx.ftz.f64` and the `rsqrt` of `f64`.
fn approximate() -> Vec<(&'static str, Check)> {
    use std::f64::consts::PI;
    vec![
        ("rcp.approx{,.ftz}.f32", Check::Within(|_, result| Some(ulp(result)))),
        ("div.{approx,full}{,.ftz}.f32", Check::Within(|_, result| Some(2.0 * ulp(result)))),
        ("sqrt.approx{,.ftz}.f32", Check::Within(|_, result| Some(result.abs() * power(-23.0)))),
        ("rsqrt.approx{,.ftz}.f32", Check::Within(|_, result| Some(result.abs() * power(-22.9)))),
        ("ex2.approx{,.ftz}.f32", Check::Within(|_, result| Some(2.0 * ulp(result)))),
        ("tanh.approx.f32", Check::Within(|_, result| Some(result.abs() * power(-11.0)))),
        ("lg2.approx{,.ftz}.f32", Check::Within(|_, result| Some(result.abs().max(1.0) * power(-22.0)))),
        (
            "{sin,cos}.approx{,.ftz}.f32",
            Check::Within(|[a, _], _| match a.abs() {
                size if size <= 2.0 * PI || !size.is_finite() => Some(power(-20.5)),
                size => (size <= 100.0 * PI).then(|| power(-14.7)),
            }),
        ),
        (
            "ex2.approx.f16{,x2}",
            Check::Within(|_, result| Some((result.abs() * power(-9.9)).max(power(-24.0)))),
        ),
        ("ex2.approx.ftz.bf16{,x2}", Check::Within(|_, result| Some(result.abs() * power(-7.0)))),
        ("tanh.approx.f16{,x2}", Check::Within(|_, _| Some(power(-10.987)))),
        ("tanh.approx.bf16{,x2}", Check::Within(|_, _| Some(power(-8.0)))),
        // One unit in the last place of the high word, and of the whole.
        ("{rcp,rsqrt}.approx.ftz.f64", Check::Within(|_, result| Some(result.abs() * power(-20.0)))),
        ("rsqrt.approx.f64", Check::Within(|_, result| Some(result.abs() * power(-52.0)))),
    ]
}

/// Patterns, operand types, and a body in which `@` is the expanded pattern.
pub type Custom = (&'static str, &'static str, &'static str);

const CUSTOM: &[Custom] = &[
    (
        "{add,sub}.cc.u32",
        "u32 u32",
        "@ %R0, %r0, %r1; addc.u32 %R1, 0, 0; @ %R0, %r0, %r1;
         subc.u32 %R2, 0, 0;",
    ),
    ("{add,sub}c.cc.u32", "u32 u32 u32", "add.cc.u32 %R0, %r2, %r2; @ %R1, %r0, %r1; addc.u32 %R2, 0, 0;"),
    ("{add,sub}c.cc.u64", "u64 u64 u64", "sub.cc.u64 %X0, %x2, %x0; @ %X1, %x0, %x1; subc.u64 %X2, 0, 0;"),
    (
        "mad{,c}.{lo,hi}.cc.{s,u}32",
        "u32 u32 u32",
        "add.cc.u32 %R0, %r2, %r1; @ %R1, %r0, %r1, %r2; addc.u32 %R2, 0, 0;",
    ),
    (
        "madc.{lo,hi}.cc.u64",
        "u64 u64 u64",
        "add.cc.u64 %X0, %x2, %x1; @ %X1, %x0, %x1, %x2;
         addc.u64 %X2, 0, 0;",
    ),
    (
        "lop3.b32",
        "b32 b32 b32",
        "@ %R0, %r0, %r1, %r2, 0x96; @ %R1, %r0, %r1, %r2, 0xca;
         @ %R2, %r0, %r1, %r2, 0x1b;",
    ),
    ("fns.b32", "b32 b32 s32", "and.b32 %t0, %r1, 31; rem.s32 %t1, %r2, 9; @ %R0, %r0, %t0, %t1;"),
    ("setp.lt.{and,or,xor}.{s32,f32}", "f32 f32 pred", "@ %P0|%P1, %r0, %r1, !%p2;"),
    ("setp.{lt,geu}.f16x2", "f16 f16", "@ %P0|%P1, %r0, %r1;"),
    ("setp.{lt,geu}.bf16x2", "bf16 bf16", "@ %P0|%P1, %r0, %r1;"),
    ("cvt.{s8.s32,s16.u8,u16.s8,rzi.s8.f32} into 32 bits", "b32", "@ %R0, %r0;"),
    ("mov.b64", "b64 b64", "@ {%H0, %H1, %H2, %H3}, %x0; @ %X0, {%h1, %H3, %h0, %H1}; @ {_, %R0}, %x1;"),
    ("mov.b32", "b32 b32", "@ {%H0, %H1}, %r0; @ %R0, {%H1, %h1};"),
    // ptxas 13.0 takes the upper half of this result for zero when it is not, so it is packed instead.
    ("set.ltu.f16.f16", "f16 f16", "@ %h2, %h0, %h1; mov.b32 %R0, {%h2, %h2};"),
    ("vadd.s32.s32.u32.sat", "b32 b32", "@ %R0, %r0.b1, %r1.h1; @ %R1, %r0.h0, %r1.b3;"),
    (
        "atom.add.u32 on local memory",
        "b32 b32",
        "{ .local .align 4 .b8 own[4]; cvta.local.u64 %u0, own; selp.b64 %u0, %u0, %g, %p0;
         st.b32 [%u0], %r0; @ %R0, [%u0], %r1; ld.b32 %R1, [%u0]; }",
    ),
    (
        "atom.global.{v2.f32.add,v2.f16x2.add.noftz,v2.bf16x2.max.noftz,v2.f16x2.min.noftz}",
        "f32 f32 f32",
        "st.global.v2.b32 [%g], {%r0, %r2}; @ {%R0, %R1}, [%g], {%r1, %r0};
         ld.volatile.global.b64 %X0, [%g];",
    ),
    (
        "atom.global.cas.b128",
        "b64 b64 b64",
        "{ .reg .b128 old, a, b; st.global.v2.b64 [%g], {%x0, %x0}; mov.b128 a, {%x0, %x1};
         mov.b128 b, {%x2, 7};
         @ old, [%g], a, b; mov.b128 {%X0, %X1}, old; ld.volatile.global.v2.b64 {%X2, %X3}, [%g]; }",
    ),
    (
        "cp.async.bulk",
        "b64 b64",
        "st.global.v2.b64 [%g], {%x0, %x1}; mbarrier.init.shared.b64 [%s+32], 1; fence.proxy.async;
         mbarrier.arrive.expect_tx.shared.b64 %u0, [%s+32], 16;
         @.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%g], 16, [%s+32]; mov.b32 %t0, 0;
         wait: add.u32 %t0, %t0, 1; mbarrier.test_wait.shared.b64 %q, [%s+32], %u0;
         setp.gt.or.u32 %q, %t0, 100000, %q; ?!%q bra wait; ld.shared.b64 %X0, [%s+8];
         @.global.shared::cta.bulk_group [%g+16], [%s], 16; @.commit_group; @.wait_group 0;
         ld.volatile.global.b64 %X1, [%g+16];",
    ),
    ("vsub4.s32.s32.s32.sat with selectors", "b32 b32 b32", "@ %R0.b31, %r0.b7130, %r1.b0426, %r2;"),
    ("ld.global.{s,u}{8,16,32}", "b64", "st.global.b64 [%g], %x0; @ %X0, [%g+4]; @ %R0, [%g];"),
    (
        "ld.shared.v4.{s,u}8",
        "b32 b32",
        "st.shared.v4.b16 [%s], {%h0, %h1, %h1, %h0}; st.shared.v2.u8 [%s+2], {%h0, %h1};
         @ {%H0, %H1, %H2, %H3}, [%s];",
    ),
    (
        "cp.async.ca.shared.global",
        "b64 b64 u32",
        "st.global.v2.b64 [%g], {%x0, %x1}; membar.gl; rem.u32 %t0, %r2, 17; @ [%s], [%g], 16, %t0;
         cp.async.wait_all; ld.shared.v2.b64 {%X0, %X1}, [%s];",
    ),
];

pub fn customs(table: &[Custom]) -> impl Iterator<Item = Form> {
    table.iter().flat_map(|(pattern, types, body)| {
        expand(pattern).into_iter().map(|name| {
            let instruction = name.split(' ').next().unwrap_or_default();
            // A guard is written `?p`.
            Form::new(
                &name,
                &types.split_whitespace().collect::<Vec<_>>(),
                &body.replace('@', instruction).replace('?', "@"),
            )
        })
    })
}

/// Each thread changes a cell of its own, since the order of threads is not defined.
fn atomic(instruction: &str) -> Form {
    let ty = *crate::form::types(instruction).last().expect("a type");
    let (own, (space, cell)) = (
        crate::form::letter(ty),
        if instruction.contains("shared") { ("shared", "%s") } else { ("global", "%g") },
    );
    let (result, third) = (
        own.to_ascii_uppercase(),
        if instruction.contains("cas") { format!(", %{own}2") } else { String::new() },
    );
    let old = if instruction.starts_with("atom") { format!("%{result}0, ") } else { String::new() };
    // ptxas 13.0 gives a packed shared atomic the wrong half of an operand that was cut from 64 bits.
    let reload = if ty.ends_with("x2") { "ld.volatile.global.b32 %r1, [%in+8];" } else { "" };
    let body = format!(
        "{reload} st.{space}.b64 [{cell}], %x0; {instruction} {old}[{cell}], %{own}1{third};
         ld.volatile.{space}.b64 %X1, [{cell}];"
    );
    Form::new(instruction, &[ty; 3], &body)
}

const ATOMIC: &str = "atom.{global,shared}.{add,min,max}.{u32,s32,u64} atom.{global,shared}.{min,max}.s64
    atom.{global,shared}.{and,or,xor,exch,cas}.b{32,64} atom.{global,shared}.{inc,dec}.u32 atom.{global,shared}.cas.b16
    {atom,red}.{global,shared}.add.{f32,f64,noftz.f16,noftz.f16x2,noftz.bf16,noftz.bf16x2} red.global.max.s32";

pub fn forms() -> Vec<Form> {
    let all = |patterns: &'static str| patterns.split_whitespace().flat_map(expand);
    let exact =
        EXACT.iter().flat_map(|(signature, patterns)| all(patterns).map(|i| Form::single(&i, signature)));
    let bounded = approximate().into_iter().flat_map(|(pattern, check)| {
        all(pattern).map(move |i| Form {
            check,
            ..Form::single(&i, if i.starts_with("div") { "T T T" } else { "T T" })
        })
    });
    exact
        .chain(bounded)
        .chain(customs(CUSTOM))
        .chain(all(ATOMIC).map(|instruction| atomic(&instruction)))
        .collect()
}
