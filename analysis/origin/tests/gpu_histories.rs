//! Defects in machine code, on the histories that the fixtures have from an H100.

use std::path::{Path, PathBuf};

use rewarp_origin::{Allocations, Examined, Misuse, Tracer};
use rewarp_replayer::Session;
use rewarp_trace::history::{History, Thread};
use rewarp_trace::{Dim3, SpanSet, Trace, Writer};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

fn examine(path: &Path) -> Vec<Examined> {
    let mut session = Session::open(path, Default::default()).unwrap();
    let trace = session.trace();
    let saved = (0..trace.catalog().end.launch)
        .flat_map(|launch| trace.saved_blocks(launch).into_iter().map(move |it| (launch, it)));
    let saved = Vec::from_iter(saved);
    let examine = |(launch, block): (u64, Dim3)| {
        let (unwritten, allocations) = (SpanSet::default(), Allocations::default());
        Tracer::new(&mut session)
            .examine_block(launch, (block, Dim3::default()), &unwritten, &allocations)
            .unwrap()
    };
    saved.into_iter().map(examine).collect()
}

#[test]
fn correct_use_of_shared_memory_shuffles_and_barriers_is_no_defect() {
    let (mut histories, mut arrays) = (0, 0);
    for path in fixtures().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        for examined in path.extension().filter(|&it| it == "rwp").map(|_| examine(&path)).unwrap_or_default()
        {
            assert!(examined.defects.is_empty(), "{}: {:#?}", path.display(), examined.defects);
            (histories, arrays) = (histories + 1, arrays + examined.shared_arrays.len());
        }
    }
    assert!(histories > 30 && arrays > 3, "{histories} histories with {arrays} arrays");
}

/// Of a launch's first block, once its history has been changed into that of a wrong program.
fn misuses(fixture: &str, launch: u64, spoil: impl Fn(&mut History)) -> Vec<Misuse> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("spoilt.rwp");
    std::fs::copy(fixtures().join(fixture), &path).unwrap();
    let trace = Trace::open(&path).unwrap();
    let mut capture = trace.saved_capture(launch, Dim3::default()).unwrap().unwrap();
    spoil(&mut capture.history);
    let mut writer = Writer::adding_to(&trace).unwrap();
    writer.save_capture(&capture).and_then(|()| writer.flush()).unwrap();
    drop(writer);
    examine(&path).into_iter().flat_map(|it| it.defects).map(|it| it.misuse).collect()
}

#[test]
fn an_array_that_is_declared_too_short_is_overrun() {
    let found = misuses("features-debug.rwp", 1, |history| {
        // The value and the size of the symbol `tile`.
        let symbol = [0x400u64, 256].map(u64::to_le_bytes).concat();
        let at = history.code.image.windows(16).position(|it| it == symbol).unwrap();
        history.code.image[at + 8..at + 16].copy_from_slice(&240u64.to_le_bytes());
    });
    let is_of_tile = |it: &Misuse| matches!(it, Misuse::Overrun { array, span, .. } if array.symbol.ends_with("4tile") && span.start >= 0x4f0);
    assert!(!found.is_empty() && found.iter().all(is_of_tile), "{found:#?}");
}

#[test]
fn a_lane_that_has_left_is_absent_from_a_shuffle() {
    for fixture in ["features-debug.rwp", "features-optimised.rwp"] {
        let found = misuses(fixture, 1, |history| {
            let shuffles = |&index: &u32| history.code.instructions[index as usize].text.contains("SHFL");
            let thread = &mut history.threads[3];
            let end = thread.steps.iter().position(shuffles).unwrap() as u32;
            let accesses = thread.accesses.iter().filter(|it| it.step < end).cloned().collect();
            *thread = Thread { steps: thread.steps[..end as usize].to_vec(), accesses, ..thread.clone() };
            thread.call_depth.retain(|it| it.step < end);
            thread.active_lanes.retain(|it| it.step < end);
        });
        assert!(matches!(found[..], [Misuse::AbsentLane { lane: 3, .. }]), "{fixture}: {found:#?}");
    }
}
