//! A few hundred seeded changes to the inputs of each fuzz target.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rewarp_hostile::target;

const CASES: u32 = 400;
/// Lengths and counts that are too large, in binary and in text.
const EXTREMES: [&[u8]; 7] = [
    &[0],
    &[0xff; 4],
    &[0xfc, 0xff, 0xff, 0xff, 0x7f],
    &[0xfd, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff],
    b"18446744073709551615",
    b"-2147483648",
    &[b'('; 300],
];

#[derive(Clone, Debug)]
enum Change {
    Flip(u8),
    Overwrite(&'static [u8]),
    Insert(&'static [u8]),
    /// So many bytes from there go here.
    Copy(Index, usize),
    Truncate,
}

fn change() -> impl Strategy<Value = Change> {
    let extreme = || prop::sample::select(&EXTREMES[..]);
    prop_oneof![
        4 => (0..8u8).prop_map(Change::Flip),
        3 => extreme().prop_map(Change::Overwrite),
        1 => extreme().prop_map(Change::Insert),
        3 => (any::<Index>(), 1..16usize).prop_map(|(from, len)| Change::Copy(from, len)),
        1 => Just(Change::Truncate),
    ]
}

fn apply(bytes: &mut Vec<u8>, place: Index, change: Change) {
    let at = place.index(bytes.len());
    let overwrite =
        |bytes: &mut [u8], new: &[u8]| bytes[at..].iter_mut().zip(new).for_each(|(to, it)| *to = *it);
    match change {
        Change::Flip(bit) => bytes[at] ^= 1 << bit,
        Change::Overwrite(new) => overwrite(bytes, new),
        Change::Insert(new) => drop(bytes.splice(at..at, new.iter().copied())),
        Change::Copy(from, len) => {
            let new: Vec<_> = bytes[from.index(bytes.len())..].iter().copied().take(len).collect();
            overwrite(bytes, &new);
        }
        Change::Truncate => bytes.truncate(at + 1),
    }
}

fn survives(name: &str) {
    let target = target(name);
    let seeds = (target.seeds)();
    assert!(!seeds.is_empty());
    assert_eq!(seeds.iter().position(|seed| !(target.run)(seed)), None, "an unchanged seed was refused");

    let config =
        Config { cases: CASES, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let inputs = (any::<Index>(), prop::collection::vec((any::<Index>(), change()), 1..4));
    let accepted = std::cell::Cell::new(0);
    let outcome = TestRunner::new(config).run(&inputs, |(seed, changes)| {
        let mut input = seed.get(&seeds).clone();
        changes.into_iter().for_each(|(place, change)| apply(&mut input, place, change));
        accepted.update(|count| count + u32::from((target.run)(&input)));
        Ok(())
    });
    outcome.unwrap();
    // Otherwise the changes never got past the first check, or none of them was noticed.
    assert!((5..CASES).contains(&accepted.get()), "{} of {CASES} were accepted", accepted.get());
}

/// The command parses on its main thread, which has more stack than a test's.
fn with_main_stack(test: fn()) {
    std::thread::Builder::new().stack_size(8 << 20).spawn(test).unwrap().join().unwrap();
}

macro_rules! targets {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            with_main_stack(|| survives(stringify!($name)));
        }
    )*};
}

targets!(trace, fatbin, cubin, ptx, expression);

/// Random changes are too short to overflow a stack, or to make a slow parser matter.
#[test]
fn deep_nesting_and_huge_counts() {
    with_main_stack(nest_deeply);
}

fn nest_deeply() {
    let deep =
        |open: &str, core: &str, close: &str| [&open.repeat(50_000), core, &close.repeat(50_000)].concat();
    let in_kernel = |body: String| format!(".entry k() {{ .reg .b32 r; {body} }}");
    let refused = [
        format!(".global .b32 x = {};", deep("(", "1", ")")),
        format!(".global .b32 x = {};", deep("-", "1", "")),
        format!(".global .b32 x = {};", deep("1 ? 1 : ", "1", "")),
        format!(".global .b32 x{} = {};", deep("[1]", "", ""), deep("{", "1", "}")),
        ".global .b8 x[2][1 << 40] = {{1}, {2}};".to_owned(),
    ];
    let accepted = [
        in_kernel(deep("{", "ret;", "}")),
        in_kernel(format!("mov.b32 r, {};", deep("{", "r", "}"))),
        in_kernel(format!("ld.b32 r, {};", deep("[", "r", "]"))),
        in_kernel(format!("call {};", deep("(", "r", ")"))),
        in_kernel(".reg .b32 q<4000000000>; mov.b32 r, q3999999999;".to_owned()),
        format!(".entry _Z1k{}() {{ ret; }}", deep("P", "i", "")),
    ];
    let ptx = |text: &String| (target("ptx").run)(format!(".version 8.0 .target sm_80 {text}").as_bytes());
    assert_eq!(refused.iter().position(ptx), None);
    assert_eq!(accepted.iter().position(|text| !ptx(text)), None);

    let casts = [format!("(int{})0", deep("*", "", "")), format!("(a{})0", deep("<a", "", ">"))];
    let expressions = [deep("(", "1", ")"), deep("-", "1", ""), deep("(int)", "1", ""), deep("", "1", "+1")];
    assert!(!expressions.iter().chain(&casts).any(|text| (target("expression").run)(text.as_bytes())));
}
