//! The file as readers see it: whole, cut short and damaged.

use std::collections::BTreeSet;
use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rewarp_trace::history::{self, Access, AccessKind, Capture, Cause, Change, End, Fault, Offender, Space};
use rewarp_trace::*;
use tempfile::NamedTempFile;

const SPAN: Span = Span::new(0x7f00_0000_0000, 300);
const RECT: Rect = Rect { start: SPAN.start, width: 3, height: 2, pitch: 64 };
const BLOCK: Dim3 = Dim3::new(1, 2, 3);
const STREAM: StreamId = StreamId(2);

fn launch(shared_bytes: u32) -> Launch {
    Launch {
        kernel: KernelId(0),
        stream: STREAM,
        grid: Dim3::new(4, 5, 6),
        block: Dim3::new(256, 1, 1),
        shared_bytes,
        parameters: vec![7, 8],
        cooperative: true,
        cluster: Some(BLOCK),
    }
}

/// Every variant, those of the inner enums included. `data` makes the bulk bytes of each.
fn every_event(mut data: impl FnMut() -> Data) -> Vec<Event> {
    let cuda_event = CudaEventId(9);
    let mut events = vec![
        Event::Program(Program { pid: 77, command: vec!["é x".into()], started: 1 << 33 }),
        Event::Device(DeviceInfo {
            name: "H".into(),
            sm: 90,
            driver_version: 13000,
            multiprocessors: 132,
            emulated: false,
        }),
        Event::Map { span: SPAN, kind: MemoryKind::Device },
        Event::Map { span: SPAN, kind: MemoryKind::Variable },
        Event::Allocate { span: SPAN, kind: MemoryKind::Pinned },
        Event::Module(Module {
            image: data(),
            variables: vec![Variable { name: "v".into(), span: SPAN, constant: true }],
            functions: vec![FunctionAddress { name: "f".into(), address: 16 }],
        }),
        Event::Kernel(Kernel { module: ModuleId(0), name: "k".into() }),
        Event::KernelAttribute { kernel: KernelId(0), attribute: 8, value: -1 },
        Event::Limit { limit: 2, value: 4096 },
        Event::Launch(launch(48)),
        Event::Read { from: RECT, data: data(), stream: Some(STREAM) },
        Event::Copy { to: RECT, from: SPAN.into(), stream: STREAM },
        Event::Fill { to: RECT, value: 0xabcd, element_size: 2, stream: STREAM },
        Event::Error { call: "e".into(), code: 700 },
        Event::Unsupported { call: "u".into() },
        Event::Saved { address: SPAN.start, data: data() },
        Event::HashPoint(HashPoint { spans: vec![SPAN], hashes: data(), checkpoint: true }),
        Event::Free { address: SPAN.start },
        Event::Unmap { span: SPAN },
    ];
    let origins = [Origin::Copy(STREAM), Origin::Leftover, Origin::Initializer, Origin::Host];
    events.extend(origins.map(|origin| Event::Write { to: RECT, data: data(), origin }));
    let orders = [
        Order::StreamCreated { stream: STREAM, blocking: true },
        Order::StreamDestroyed(STREAM),
        Order::CudaEventRecorded { cuda_event, stream: STREAM },
        Order::StreamWaits { stream: STREAM, cuda_event },
        Order::StreamFinished(STREAM),
        Order::CudaEventFinished(cuda_event),
        Order::DeviceFinished,
        Order::HostFunction(STREAM),
    ];
    events.extend(orders.map(Event::Order));
    events.extend(
        [Ending::Exited(-3), Ending::Signalled(11), Ending::Gone, Ending::Abandoned("a".into())]
            .map(Event::End),
    );
    events
}

fn capture() -> Capture {
    let code = history::Code {
        form: history::Form::Sass { sm: 90 },
        image: vec![1],
        registers: vec![history::Register { name: "R4".into(), bits: 32 }],
        functions: vec![history::Function { name: "f".into(), container: "k".into() }],
        instructions: vec![history::Instruction {
            function: 0,
            offset: 16,
            text: "LDS".into(),
            writes: vec![0],
            clobbers: vec![],
            barrier: true,
        }],
    };
    let thread = history::Thread {
        steps: vec![0, 0],
        values: vec![u32::MAX],
        active_lanes: vec![Change { step: 0, value: 5 }],
        call_depth: vec![Change { step: 1, value: 1 }],
        accesses: vec![Access {
            step: 0,
            kind: AccessKind::Atomic,
            space: Space::Shared,
            span: Some(Span::new(8, 4)),
            value: Some([3; 16]),
            began: 1,
            ended: 2,
        }],
        end: End::Faulted(Cause::Misaligned { space: Space::Local, address: 3 }),
    };
    Capture {
        launch: 0,
        block: BLOCK,
        history: History {
            code,
            windows: history::Windows { shared: SPAN, local: Span::new(1, 2) },
            threads: vec![thread],
        },
        fidelity: history::Fidelity::Replayed("r".into()),
        outcome: history::Outcome::SameFault,
        memory: vec![history::Excerpt { address: 64, bytes: vec![9] }],
    }
}

fn fault() -> Fault {
    let offender = Offender { block: BLOCK, thread: Dim3::new(7, 0, 0), cause: Cause::Assert };
    Fault { launch: 0, code: 710, offenders: vec![offender], offender_count: 40 }
}

fn written(write: impl FnOnce(&mut Writer)) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let mut writer = Writer::create(file.path()).unwrap();
    write(&mut writer);
    writer.flush().unwrap();
    file
}

fn open(bytes: &[u8]) -> Result<Trace, Error> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Trace::open(file.path())
}

/// A file of many frames, and its events with their bulk bytes inline.
fn sample() -> (Vec<u8>, Vec<Event>) {
    let mut count = 0;
    let events = every_event(|| {
        count += 1;
        Data::Inline(vec![count; if count == 3 { page::SIZE as usize + 5 } else { count.into() }])
    });
    let file = written(|writer| {
        for group in events.chunks(4) {
            for mut event in group.iter().cloned() {
                if let Some(data) = event.data_mut()
                    && let Data::Inline(bytes) = data
                {
                    *data = writer.store(bytes).unwrap();
                }
                writer.append(&event).unwrap();
            }
            writer.flush().unwrap();
        }
        writer.save_capture(&capture()).unwrap();
        writer.save_fault(&fault()).unwrap();
    });
    (fs::read(&file).unwrap(), events)
}

fn inlined(trace: &Trace) -> Vec<Result<Event, Error>> {
    let inline = |(_, mut event): (Position, Event)| {
        if let Some(data) = event.data_mut() {
            *data = Data::Inline(trace.bytes(data)?);
        }
        Ok(event)
    };
    trace.events(0).map(|item| inline(item.unwrap())).collect()
}

#[test]
fn callers_keep_their_bytes_and_are_checked() {
    use rewarp_trace::{Caller, Frame, FrameId, NvtxRange, Site, SiteId, Source};
    let source = Source { function: Some("f".into()), file: None, line: Some(7) };
    let events = [
        (Caller::Frame(Frame::Native { object: "o".into(), address: 9 }), "0000016f09"),
        (Caller::Frame(Frame::Python(source.clone())), "0001010166000107"),
        (Caller::Site(Site { native: vec![FrameId(0)], python: vec![FrameId(1)] }), "0101000101"),
        (Caller::At(Some(SiteId(0))), "020100"),
        (Caller::Inside(vec![NvtxRange { domain: None, name: "r".into() }]), "0301000172"),
        (Caller::Names { frame: FrameId(0), sources: vec![source] }, "040001010166000107"),
    ]
    .map(|(caller, bytes)| {
        let event = Event::Caller(caller);
        assert_eq!(encoded(&event), format!("15{bytes}"));
        event
    });
    let is_damaged = |events: &[Event]| {
        let file = written(|writer| events.iter().for_each(|event| writer.append(event).unwrap()));
        Trace::open(file.path()).unwrap().damage().is_some()
    };
    assert!(!is_damaged(&events));
    assert!([2, 3, 5].into_iter().all(|alone| is_damaged(&events[alone..=alone])));
}

#[test]
fn everything_comes_back() {
    let (bytes, events) = sample();
    let trace = open(&bytes).unwrap();
    assert_eq!(trace.damage(), None);
    assert_eq!(inlined(&trace).into_iter().map(Result::unwrap).collect::<Vec<_>>(), events);
    assert_eq!(trace.saved_capture(0, BLOCK).unwrap(), Some(capture()));
    assert_eq!(trace.saved_capture(0, Dim3::new(1, 3, 2)).unwrap(), None);
    assert_eq!(trace.saved_fault().unwrap(), Some(fault()));
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn encoded(value: &impl serde::Serialize) -> String {
    let mut bytes = Vec::new();
    codec::encode(value, &mut bytes);
    hex(&bytes)
}

/// A failure here means that existing traces would be misread. `format-1.hex` has one value to a line, and
/// then a file too small for compression to change.
#[test]
fn the_bytes_of_format_1_stay_as_they_are() {
    let mut forms = [Data::Inline(vec![1, 2]), Data::Chunks { len: 3, chunks: vec![ChunkId([4; 16])] }]
        .into_iter()
        .cycle();
    let mut lines: Vec<_> = every_event(|| forms.next().unwrap()).iter().map(encoded).collect();
    let file = written(|writer| {
        writer.store(b"abc").unwrap();
        writer.append(&Event::End(Ending::Exited(1))).unwrap();
    });
    let mut bytes = fs::read(&file).unwrap();
    bytes[8] = 1;
    assert_eq!(open(&bytes).unwrap().catalog().ending, Some(Ending::Exited(1)));
    lines.extend([encoded(&capture()), encoded(&fault()), hex(&bytes)]);
    lines.push(hex(&page::hash(b"eleven byte").to_le_bytes()));
    assert_eq!(lines, include_str!("format-1.hex").lines().collect::<Vec<_>>());
}

#[test]
fn a_file_cut_anywhere_holds_the_first_events_with_all_their_bytes() {
    let (bytes, events) = sample();
    let mut counts = Vec::new();
    for len in 0..=bytes.len() {
        let Ok(trace) = open(&bytes[..len]) else {
            assert!(len < 12, "only a cut in the file's header is refused, not one at {len}");
            continue;
        };
        let read: Vec<_> = inlined(&trace).into_iter().map(Result::unwrap).collect();
        assert!(events.starts_with(&read), "cut at {len}");
        let ignored = trace.damage().map_or(0, |damage| damage.ignored_bytes as usize);
        assert_eq!(trace.intact_len() as usize + ignored, len);
        counts.push(read.len());
    }
    counts.dedup();
    assert_eq!(counts, (0..events.len()).step_by(4).chain([events.len()]).collect::<Vec<_>>());
}

#[test]
fn a_flipped_bit_is_noticed_and_never_gives_wrong_data() {
    let (mut bytes, events) = sample();
    for at in 0..bytes.len() {
        bytes[at] ^= 1 << (at % 8);
        if let Ok(trace) = open(&bytes) {
            let (read, saved, found) = (inlined(&trace), trace.saved_capture(0, BLOCK), trace.saved_fault());
            let is_noticed = trace.damage().is_some()
                || read.iter().any(Result::is_err)
                || saved.is_err()
                || found.is_err();
            // The header has no checksum, and the frames read the same under an earlier version's number.
            let is_whole = at == 8 && read.len() == events.len();
            assert!((is_noticed || is_whole) && read.len() <= events.len(), "byte {at}");
            assert!(
                read.iter().zip(&events).all(|(got, put)| got.as_ref().ok().is_none_or(|got| got == put)),
                "byte {at}"
            );
            assert!(saved.ok().flatten().is_none_or(|it| it == capture()), "byte {at}");
            assert!(found.ok().flatten().is_none_or(|it| it == fault()), "byte {at}");
        }
        bytes[at] ^= 1 << (at % 8);
    }
}

#[test]
fn equal_pages_are_stored_once() {
    let mut noise = vec![0; page::SIZE as usize];
    blake3::Hasher::new().finalize_xof().fill(&mut noise);
    let [once, often] = [1, 5].map(|copies| {
        let file =
            written(|writer| (0..copies).for_each(|_| drop(writer.store(&noise.repeat(copies)).unwrap())));
        fs::metadata(&file).unwrap().len()
    });
    assert!(once > page::SIZE && often == once, "{once} and {often}");
}

#[test]
fn launches_and_events_are_found_in_any_frame() {
    let mut events = every_event(Data::default);
    events.retain(|event| matches!(event, Event::Module(_) | Event::Kernel(_)));
    for number in 0..20 {
        events.extend((0..number % 7).map(|address| Event::Free { address }));
        events.push(Event::Launch(launch(number as u32)));
    }
    let file = written(|writer| {
        for group in events.chunks(3) {
            group.iter().for_each(|event| writer.append(event).unwrap());
            writer.flush().unwrap();
        }
    });
    let trace = Trace::open(file.path()).unwrap();
    for first in 0..events.len() + 2 {
        let read =
            trace.events(first as u64).map(Result::unwrap).map(|(at, event)| (at.event as usize, event));
        assert!(read.eq(events.iter().cloned().enumerate().skip(first)), "from {first}");
    }
    for number in 0..20 {
        let (at, found) = trace.launch(number).unwrap().unwrap();
        assert_eq!((at.launch, &found), (number, &launch(number as u32)));
        assert_eq!(events[at.event as usize], Event::Launch(found));
    }
    assert_eq!(trace.launch(20).unwrap(), None);
}

#[test]
fn an_event_that_names_what_was_never_declared_ends_the_trace() {
    let file = written(|writer| writer.append(&Event::Launch(launch(0))).unwrap());
    let trace = Trace::open(file.path()).unwrap();
    assert!(trace.damage().unwrap().cause.contains("unknown kernel"));
    assert_eq!(trace.events(0).count(), 0);
}

#[test]
fn other_files_and_newer_formats_are_refused() {
    for bytes in [&b""[..], b"\x7fELF and so on and on", b"REWARP\n\x01\0\0\0\0", b"REWARP\r\n\0\0\0\0"] {
        assert!(matches!(open(bytes), Err(Error::NotATrace(_))), "{bytes:?}");
    }
    let newer = [&b"REWARP\r\n"[..], &(VERSION + 1).to_le_bytes()].concat();
    assert!(matches!(open(&newer), Err(Error::NewerVersion { found, .. }) if found == VERSION + 1));
}

#[test]
fn a_page_hash_tells_every_bit_and_its_place() {
    for len in [0, 1, 8, 13, page::SIZE as usize] {
        assert_eq!(page::hash(&vec![0; len]), page::ZERO_HASH);
    }
    let with_bit =
        |bit: usize| page::hash(&std::array::from_fn::<u8, 29, _>(|at| u8::from(at == bit / 8) << (bit % 8)));
    let hashes: BTreeSet<_> = (0..29 * 8).map(with_bit).chain([page::ZERO_HASH]).collect();
    assert_eq!(hashes.len(), 29 * 8 + 1);
}

fn addresses(span: Span) -> std::ops::Range<u64> {
    span.start..span.end()
}

fn small_span() -> impl Strategy<Value = Span> {
    (0..40_u64, 0..12_u64).prop_map(|(start, len)| Span::new(start, len))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_span_set_is_a_set_of_addresses(steps in prop::collection::vec((any::<bool>(), small_span(), small_span()), 1..30)) {
        let (mut set, mut model) = (SpanSet::default(), BTreeSet::new());
        for (inserts, span, asked) in steps {
            if inserts {
                set.insert(span);
                model.extend(addresses(span));
            } else {
                set.remove(span);
                model.retain(|&address| !span.contains(address));
            }
            let members: Vec<_> = set.iter().collect();
            prop_assert!(set.iter().flat_map(addresses).eq(model.iter().copied()));
            prop_assert!(members.is_sorted_by(|a, b| a.end() < b.start) && members.iter().all(|it| it.len > 0));
            let missing: Vec<_> = addresses(asked).filter(|address| !model.contains(address)).collect();
            prop_assert_eq!(set.covers(asked), missing.is_empty());
            prop_assert!(set.missing(asked).into_iter().flat_map(addresses).eq(missing));
            prop_assert!(set.overlapping(asked).eq(members.into_iter().rev().filter(|it| it.intersection(asked).is_some())));
        }
    }
}
