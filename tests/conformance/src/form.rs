//! A form is a few instructions, wrapped in a kernel that feeds them operands and stores their results.

use std::fmt::Write;

use crate::operands::{Kind, Operand};

pub const BLOCK: usize = 64;
/// Of global and of shared memory, for each thread.
pub const SCRATCH: usize = 64;

pub const HEADER: &str = ".version 8.5\n.target sm_90\n.address_size 64
.extern .func __assertfail(.param .b64 a, .param .b64 b, .param .b32 c, .param .b64 d, .param .b64 e);
.func (.param .b32 sum) bottomless(.param .b32 n) { .reg .b32 a, b; .reg .pred p; ld.param.b32 a, [n];
    add.u32 b, a, 1; setp.ne.u32 p, b, 1000000; @p call (b), bottomless, (b); mad.lo.u32 b, b, b, a;
    st.param.b32 [sum], b; ret; }
.global .b8 text[2] = {120, 0};\n";

/// What the manual allows between a result and the exact value.
#[derive(Clone, Copy)]
pub enum Check {
    Exact,
    /// The largest error, given the operands and the result; `None` where the manual promises nothing.
    Within(fn(operands: [f64; 2], result: f64) -> Option<f64>),
    /// Only the launch's error code counts.
    Fault,
}

/// In `body`, operand N is `%xN`, `%rN`, `%hN` or `%pN` by width (64, 32, 16, predicate), and result N is
/// the same in capitals. `%s` and `%g` point to the thread's shared and global scratch memory, `%w` to its
/// warp's shared scratch, and `%lane` is its lane. `%t0` to `%t31`, `%u0` to `%u7` (64-bit) and `%q` are free.
pub struct Form {
    pub name: String,
    pub body: String,
    pub operands: Vec<Operand>,
    pub check: Check,
}

/// Expands `a{b,c}` to `ab` and `ac`.
pub fn expand(pattern: &str) -> Vec<String> {
    let Some((before, rest)) = pattern.split_once('{') else { return vec![pattern.to_owned()] };
    let (choices, after) = rest.split_once('}').expect("a pattern closes its braces");
    choices.split(',').flat_map(|choice| expand(&format!("{before}{choice}{after}"))).collect()
}

/// The types among an instruction's modifiers.
pub fn types(instruction: &str) -> Vec<&str> {
    instruction.split('.').filter(|modifier| Kind::of(modifier).is_some() && *modifier != "b4e").collect()
}

/// The letter of the registers that hold a type.
pub fn letter(ty: &str) -> char {
    match Kind::of(ty).expect("a type").bits() * if ty.ends_with("x2") { 2 } else { 1 } {
        _ if ty == "pred" => 'p',
        ..=16 => 'h',
        17..=32 => 'r',
        _ => 'x',
    }
}

impl Form {
    pub fn new(name: &str, types: &[&str], body: &str) -> Form {
        let operands = types.iter().map(|ty| {
            let kind = Kind::of(ty.trim_start_matches('~')).unwrap_or_else(|| panic!("{ty} is not a type"));
            Operand { kind, tame: ty.starts_with('~') }
        });
        Form {
            name: name.to_owned(),
            body: body.to_owned(),
            operands: operands.collect(),
            check: Check::Exact,
        }
    }

    /// One instruction. The signature lists the types of its result and operands, where `T` is the last
    /// type that it names, `F` the first, and `W` twice as wide as the last.
    pub fn single(instruction: &str, signature: &str) -> Form {
        let named = types(instruction);
        let wide = format!("b{}", 2 * Kind::of(named[named.len() - 1]).expect("a type").bits());
        let resolve = |ty| match ty {
            "T" => named[named.len() - 1],
            "F" => named[0],
            "W" => &wide,
            other => other,
        };
        let all: Vec<_> = signature.split(' ').map(resolve).collect();
        let operands: String = (0..).zip(&all[1..]).map(|(n, ty)| format!(", %{}{n}", letter(ty))).collect();
        let body = format!("{instruction} %{}0{operands};", letter(all[0]).to_ascii_uppercase());
        Form::new(instruction, &all[1..], &body)
    }

    /// The result registers that the body uses, in the order in which they are stored.
    fn results(&self) -> Vec<String> {
        let words = self.body.split(|c: char| !c.is_ascii_alphanumeric() && c != '%');
        let mut results: Vec<_> =
            words.filter(|word| ["%X", "%R", "%H", "%P"].iter().any(|p| word.starts_with(p))).collect();
        results.sort_by_key(|name| (name.as_bytes()[1], name.len(), *name));
        results.dedup();
        results.into_iter().map(str::to_owned).collect()
    }

    /// The 32-bit words that each thread stores.
    pub fn words(&self) -> usize {
        self.results().iter().map(|name| 1 + usize::from(name.starts_with("%X"))).sum()
    }

    pub fn kernel(&self, name: &str) -> String {
        let mut text = format!(
            ".entry {name}(.param .u64 operands, .param .u64 results, .param .u64 scratch) {{
            .reg .b64 %x<32>, %X<8>, %u<8>, %in, %out, %g;
            .reg .b32 %r<32>, %R<16>, %t<32>, %id, %s, %w, %lane;
            .reg .b16 %h<32>, %H<8>; .reg .pred %p<32>, %P<8>, %q; .shared .align 128 .b8 area[{}];
            mov.u32 %t0, %tid.x; mov.u32 %t1, %ctaid.x; mad.lo.u32 %id, %t1, {BLOCK}, %t0;
            mov.u32 %lane, %laneid;
            mov.u32 %s, area; mad.lo.u32 %s, %t0, {SCRATCH}, %s; mad.lo.s32 %w, %lane, -{SCRATCH}, %s;
            ld.param.u64 %g, [scratch]; mad.wide.u32 %g, %id, {SCRATCH}, %g;
            ld.param.u64 %in, [operands]; mad.wide.u32 %in, %id, {}, %in;
            ld.param.u64 %out, [results]; mad.wide.u32 %out, %id, {}, %out;\n",
            BLOCK * SCRATCH,
            8 * self.operands.len(),
            4 * self.words(),
        );
        let mut line = |line: String| writeln!(text, "{line}").expect("a string has room");
        for n in 0..self.operands.len() {
            line(format!(
                "ld.global.b64 %x{n}, [%in+{}]; cvt.u32.u64 %r{n}, %x{n}; cvt.u16.u64 %h{n}, %x{n};",
                8 * n
            ));
            line(format!("and.b32 %t0, %r{n}, 1; setp.ne.u32 %p{n}, %t0, 0;"));
        }
        line(self.body.clone());
        let mut offset = 0;
        for result in self.results() {
            let (prepare, words): (_, &[_]) = match &result[1..2] {
                "X" => (format!("mov.b64 {{%t0, %t1}}, {result};"), &["%t0", "%t1"]),
                "R" => (format!("mov.b32 %t0, {result};"), &["%t0"]),
                "H" => (format!("cvt.u32.u16 %t0, {result};"), &["%t0"]),
                _ => (format!("selp.u32 %t0, 1, 0, {result};"), &["%t0"]),
            };
            line(prepare);
            for word in words {
                line(format!("st.global.b32 [%out+{offset}], {word};"));
                offset += 4;
            }
        }
        text + "ret; }\n"
    }
}
