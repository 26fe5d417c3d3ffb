//! A few hundred seeded changes to the inputs of each fuzz target.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rewarp_hostile::TARGETS;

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
    let target = TARGETS.iter().find(|target| target.name == name).unwrap();
    let seeds = (target.seeds)();
    assert!(seeds.iter().filter(|seed| (target.run)(seed)).count() > seeds.len() / 2);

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

macro_rules! targets {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            survives(stringify!($name));
        }
    )*};
}

targets!(trace, fatbin, cubin, ptx, expression);
