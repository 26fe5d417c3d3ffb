//! What a search finds is checked against histories, so that the same tests serve both devices.

use rewarp_replayer::{Finish, Moment, Search, Tap, Test, Watched, Word};
use rewarp_trace::history::{AccessKind, Cause, End, History, Space};
use rewarp_trace::{Ending, Span, SpanSet};

use crate::{BUFFER, Rig, index};

const EXITED: Ending = Ending::Exited(0);

/// Each word that a thread's steps wrote: the step, its instruction, the word's name and its value.
fn results(history: &History, thread: usize) -> Vec<(usize, u32, Word, u32)> {
    let (code, thread) = (&history.code, &history.threads[thread]);
    let written = thread.steps.iter().enumerate().flat_map(|(step, &at)| {
        code.instructions[at as usize].writes.iter().flat_map(move |&index| {
            (0..code.registers[index as usize].words() as u8)
                .map(move |word| (step, at, Word::Register { index, word }))
        })
    });
    written.zip(&thread.values).map(|((step, at, word), &value)| (step, at, word, value)).collect()
}

/// The halves of return addresses. Each run has its code in another place.
pub fn code_addresses(history: &History, thread: usize) -> Vec<u32> {
    let names_code = |at: u32| history.code.instructions[at as usize].text.contains("32@");
    results(history, thread).into_iter().filter(|it| names_code(it.1)).map(|it| it.3).collect()
}

fn word_at(number: u64) -> Span {
    Span::new(BUFFER.start + 4 * number, 4)
}

pub fn taps_see_what_a_history_has(level: &str) {
    let session = &mut Rig::new(level, &[("churn", 3, 40, 5)], EXITED).session;
    let history = &session.capture(0, index(1), index(0)).unwrap().history;
    assert_eq!(*session.code(0).unwrap(), history.code);
    let found = session
        .search(
            0,
            &Search {
                blocks: 1..2,
                limit: Search::MAX_HITS,
                ..Search::new(vec![Tap::before(Tap::EVERYWHERE)])
            },
        )
        .unwrap();
    let steps =
        (0..).zip(&history.threads).flat_map(|(rank, it)| it.steps.iter().map(move |&at| (index(rank), at)));
    assert!(found.hits.iter().map(|hit| (hit.thread, hit.instruction)).eq(steps));
    assert_eq!(found.blocks, [(index(1), found.hits.len() as u32)]);

    // A history has results for steps whose guard was false, too.
    let is_unguarded = |at: u32| !history.code.instructions[at as usize].text.starts_with('@');
    let expected: Vec<_> = results(history, 37).into_iter().filter(|&(_, at, ..)| is_unguarded(at)).collect();
    let addresses = code_addresses(history, 37);
    let mut taps: Vec<Tap> = Vec::new();
    for &(_, instruction, word, _) in &expected {
        let tests = vec![Test::within(Word::ThreadIndex(0), 37, 37), Test::within(Word::BlockIndex(0), 1, 1)];
        let tap = Tap { instruction, moment: Moment::After, tests, log: vec![word] };
        taps.extend((!taps.contains(&tap)).then_some(tap));
    }
    let found = session.search(0, &Search::new(taps)).unwrap();
    assert!(expected.len() > 100 && found.hits.len() == expected.len());
    for (hit, (_, at, _, value)) in found.hits.iter().zip(expected) {
        let text = &history.code.instructions[at as usize].text;
        assert!(
            hit.instruction == at && (hit.words == [value] || addresses.contains(&value)),
            "{text}: {hit:?}"
        );
    }
}

pub fn a_condition_picks_one_thread_of_the_grid(level: &str) {
    let session = &mut Rig::new(level, &[("scale", 64, 128, 1_000_003)], EXITED).session;
    let history = &session.capture(0, index(0), index(0)).unwrap().history;
    let (step, _, product, _) = *results(history, 2).iter().rfind(|it| it.3 == 2_000_006).unwrap();
    let instruction = history.threads[2].steps[step + 1];
    let mut threads = |test: Test| {
        let tap = Tap { tests: vec![test], log: vec![product], ..Tap::before(instruction) };
        let hits = session.search(0, &Search::new(vec![tap])).unwrap().hits;
        let found: Vec<_> = hits.iter().map(|hit| (hit.block.x * 128 + hit.thread.x, hit.words[0])).collect();
        assert!(found.iter().all(|&(thread, value)| value == thread.wrapping_mul(1_000_003)));
        found.into_iter().map(|(thread, _)| thread).collect::<Vec<_>>()
    };
    assert_eq!(threads(Test::within(product, 4_000_012_000, 4_000_012_000)), [4000]);
    let around_zero = threads(Test::within(product, -1_500_000_i32 as u32, 1_500_000));
    assert!([1, 4294, 4295, 4297].map(|it| around_zero.contains(&it)) == [true, true, true, false]);
    let (first, last) = (31 << 32 | 4_000_012_000, 31 << 32 | 4_001_012_003);
    let wide = Test { low: product, high: Some(Word::BlockIndex(0)), mask: u64::MAX, first, last };
    assert_eq!(threads(wide), [4000, 4001]);
    assert!(threads(Test { first: first + (1 << 32), last: last + (1 << 32), ..wide }).is_empty());
    assert_eq!(threads(Test { mask: 0xff << 32, first: 63 << 32, last: 63 << 32, ..wide })[0] / 128, 63);
}

pub fn local_memory_is_logged(level: &str) {
    let session = &mut Rig::new(level, &[("churn", 1, 8, 1)], EXITED).session;
    let history = &session.capture(0, index(0), index(0)).unwrap().history;
    let (thread, results) = (&history.threads[6], results(history, 6));
    let is_sum = |value: Option<[u8; 16]>| value.is_some_and(|value| value[..4] == 6_u32.to_le_bytes());
    let stores = thread.accesses.iter().filter(|it| it.space == Space::Local && it.kind == AccessKind::Store);
    let store = stores.rev().find(|it| is_sum(it.value)).unwrap();
    let (step, address) = (store.step as usize, store.span.unwrap().start as u32);
    // Any register will do as the base, such as the latest to be written.
    let &(.., Word::Register { index: base, .. }, value) =
        results.iter().rfind(|it| it.0 < step && matches!(it.2, Word::Register { word: 0, .. })).unwrap()
    else {
        panic!("results are in registers")
    };
    let log = vec![Word::Local { base, offset: address.wrapping_sub(value).cast_signed() }];
    let tests = vec![Test::within(Word::ThreadIndex(0), 6, 6)];
    let tap = Tap { instruction: thread.steps[step], moment: Moment::After, tests, log };
    assert_eq!(session.search(0, &Search::new(vec![tap])).unwrap().hits.last().unwrap().words, [6]);
}

pub fn a_full_list_still_counts_every_block(level: &str) {
    let session = &mut Rig::new(level, &[("scale", 50, 96, 1)], EXITED).session;
    let found =
        session.search(0, &Search { blocks: 10..70, limit: 7, ..Search::new(vec![Tap::before(0)]) }).unwrap();
    assert_eq!((found.hits.len(), found.total), (7, 40 * 96));
    assert!(found.blocks.into_iter().eq((10..50).map(|block| (index(block), 96))));
}

pub fn accesses_are_found_in_other_blocks_and_launches(level: &str) {
    let launches = [
        ("bump", 4, 32, 9),
        ("scale", 8, 64, 0),
        ("bump", 4, 32, 9),
        ("bump", 4, 32, 200),
        ("bump", 4, 32, 1),
    ];
    let session = &mut Rig::new(level, &launches, EXITED).session;
    // `scale` stores the zeros that are there already, and leaves out every third word.
    let writes = |span| Watched { span, reads: false, writes: true };
    let found = session.accesses(1, writes(Span::new(word_at(200).start + 3, 1))).unwrap();
    let [hit] = &found.hits[..] else { panic!("{found:?}") };
    assert_eq!(
        (hit.block, hit.thread, hit.access),
        (index(3), index(8), Some((AccessKind::Store, Some(word_at(200)))))
    );
    assert_eq!(session.accesses(1, writes(word_at(201))).unwrap().total, 0);
    assert_eq!(session.accesses(1, Watched { reads: true, writes: false, span: BUFFER }).unwrap().total, 0);

    let mut find = |launches, word, backwards| {
        session.find_access(launches, writes(word_at(word)), backwards).unwrap().map(|(launch, _)| launch)
    };
    assert_eq!(
        [find(0..5, 9, false), find(1..5, 9, false), find(0..5, 9, true)],
        [Some(0), Some(2), Some(2)]
    );
    assert_eq!([find(0..3, 200, true), find(0..5, 3, true)], [Some(1), None]);

    let others = session.written_by_others(1, index(0), Span::between(word_at(62).start, word_at(68).start));
    assert_eq!(others.unwrap(), SpanSet::from_iter([64, 65, 67].map(word_at)));
}

pub fn a_launch_that_faults_is_searched(level: &str) {
    let session = &mut Rig::new(level, &[("wild", 6, 32, 1)], EXITED).session;
    let found = session.accesses(0, Watched { span: word_at(5 * 32), reads: false, writes: true }).unwrap();
    assert_eq!((found.finish, &found.blocks[..]), (Finish::Faulted(700), &[(index(5), 1)][..]));
    let offender = &session.capture(0, index(1), index(1)).unwrap().history.threads[1];
    assert_eq!(offender.end, End::Faulted(Cause::Unmapped { space: Space::Global, address: 0x2_c000_0000 }));
}

pub fn a_bad_search_is_refused(level: &str) {
    let session = &mut Rig::new(level, &[("scale", 1, 1, 1)], EXITED).session;
    let log = vec![Word::Register { index: 1 << 20, word: 0 }];
    for (tap, complaint) in
        [(Tap::before(1 << 20), "unknown instruction"), (Tap { log, ..Tap::before(0) }, "unknown register")]
    {
        let error = session.search(0, &Search::new(vec![tap])).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
    assert_eq!(session.search(0, &Search::new(vec![Tap::before(0)])).unwrap().total, 1);
}
