//! What format 2 adds: its events, hash points beside the events, directories and summaries.

use std::fs;
use std::path::Path;

use rewarp_trace::conditional::Step;
use rewarp_trace::*;
use tempfile::NamedTempFile;

const MEMORY: Span = Span::new(0x7f00_0000_0000, 3 * page::SIZE);
const STREAM: StreamId = StreamId(2);
const SECOND: Context = Context { id: ContextId(1), ordinal: 3, default_stream: STREAM };

fn launch(kernel: u32) -> Launch {
    let (grid, block, parameters) = (Dim3::new(4, 5, 6), Dim3::new(32, 1, 1), vec![7; 200]);
    Launch {
        kernel: KernelId(kernel),
        stream: STREAM,
        grid,
        block,
        shared_bytes: 0,
        parameters,
        cooperative: false,
        cluster: None,
    }
}

fn texture(source: u64) -> Event {
    let id = TextureId { handle: 1, is_surface: true };
    let texture = Texture { id, kind: 2, source, layout: [3; 15], sampler: [4; 26], view: Some([5; 14]) };
    Event::Object(Object::Texture(Box::new(texture)))
}

fn new_events() -> Vec<Event> {
    let (rect, data) = (Rect::from(MEMORY), Data::Inline(vec![1]));
    let array =
        Array { size: [1, 2, 3], format: 4, channels: 2, flags: 1, mipmapped: true, levels: vec![MEMORY] };
    let steps = vec![
        Step::Launch(Launch { parameters: vec![7], ..launch(0) }),
        Step::Copy { to: rect, from: rect },
        Step::Fill { to: rect, value: 9, element_size: 4 },
        Step::Jump(1),
        Step::JumpIf { condition: 2, value: 3, is_equal: true, to: 4 },
    ];
    let mut events = vec![
        Event::Context(SECOND),
        Event::Clock(1 << 50),
        Event::Share { span: MEMORY },
        Event::Exchange,
        Event::Object(Object::Array(array)),
        texture(MEMORY.start),
        Event::Object(Object::Destroyed(TextureId { handle: 1, is_surface: false })),
        Event::HostPointer { kernel: KernelId(0), address: 1 << 40, readable: true },
        Event::Conditional { steps, stream: STREAM },
        Event::Source { path: "a.cu".into(), text: data.clone() },
        Event::Moment,
        Event::Fence,
    ];
    let kinds = [MemoryKind::Managed, MemoryKind::Array, MemoryKind::Heap];
    events.extend(kinds.map(|kind| Event::Map { span: MEMORY, kind }));
    events.extend([Origin::Shared, Origin::Result].map(|origin| Event::Write {
        to: rect,
        data: data.clone(),
        origin,
    }));
    events
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn page_of(value: u8) -> Vec<u8> {
    vec![value; page::SIZE as usize]
}

/// Appends a moment, and a checkpoint whose three pages are filled with these bytes.
fn checkpoint(writer: &mut Writer, values: [u8; 3]) -> Position {
    let at = writer.position();
    writer.append(&Event::Moment).unwrap();
    writer.append(&Event::Launch(launch(1))).unwrap();
    let hashes = values.map(|value| page::hash(&page_of(value)).to_le_bytes());
    writer.add_hash_point(at, &[MEMORY], hashes.as_flattened(), None).unwrap();
    let filled = values.into_iter().filter(|&value| value != 0);
    let pages: Vec<_> = filled.map(|value| writer.store_chunk(&page_of(value)).unwrap()).collect();
    writer.add_hash_point(at, &[MEMORY], hashes.as_flattened(), Some(&pages)).unwrap();
    at
}

/// What [`run`] leaves in force.
fn fidelity() -> Vec<Event> {
    vec![
        Event::Map { span: MEMORY, kind: MemoryKind::Device },
        Event::Allocate { span: MEMORY, kind: MemoryKind::Device },
        Event::Context(SECOND),
        texture(MEMORY.start),
        Event::KernelAttribute { kernel: KernelId(1), attribute: 8, value: 2 },
        Event::Unsupported { call: "first".into() },
    ]
}

/// Writes a run with `launches` of kernel 0 before each of two checkpoints, and gives their places.
fn run(path: &Path, launches: u64) -> [Position; 2] {
    let mut writer = Writer::create(path).unwrap();
    let (gone, kind) = (Span::new(MEMORY.end(), 64), MemoryKind::Device);
    let image = writer.store(b"image").unwrap();
    let kernel = |name: &str| Event::Kernel(Kernel { module: ModuleId(0), name: name.into() });
    let mut events = vec![
        Event::Module(Module { image, variables: Vec::new(), functions: Vec::new() }),
        kernel("a"),
        kernel("b"),
        Event::Map { span: Span::between(MEMORY.start, gone.end()), kind },
        Event::KernelAttribute { kernel: KernelId(1), attribute: 8, value: 1 },
        Event::Allocate { span: gone, kind },
        Event::Share { span: gone },
        texture(gone.start),
    ];
    events.extend_from_slice(&fidelity()[1..]);
    let later = Event::Unsupported { call: "second".into() };
    events.extend([later, Event::Free { address: gone.start }, Event::Unmap { span: gone }]);
    events.iter().for_each(|event| writer.append(event).unwrap());
    let places = [[1, 2, 3], [1, 0, 4]].map(|values| {
        (0..launches).for_each(|_| writer.append(&Event::Launch(launch(0))).unwrap());
        checkpoint(&mut writer, values)
    });
    writer.append(&Event::Moment).unwrap();
    writer.flush().unwrap();
    places
}

/// The end of a run, from its second checkpoint on.
fn tail(launches: u64) -> (NamedTempFile, Position) {
    let (whole, tail) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
    let [_, at] = run(whole.path(), launches);
    let trace = Trace::open(whole.path()).unwrap();
    let mut writer = Writer::continuing(&trace, at, tail.path()).unwrap();
    writer.copy_hash_point(&trace, HashPointInfo { at, checkpoint: true }).unwrap();
    writer.copy_events(&trace, u64::MAX).unwrap();
    writer.rename(tail.path()).unwrap();
    (tail, at)
}

fn assert_is_tail(trace: &Trace, launches: u64) {
    let at = Position { event: 16 + 2 * launches + 2, launch: 2 * launches + 1 };
    assert_eq!((trace.start(), trace.damage(), trace.catalog().end.launch), (at, None, at.launch + 1));
    assert_eq!(trace.live_events(at).unwrap(), fidelity());
    assert_eq!(trace.tally(|_, _| false).unwrap(), (at, vec![2 * launches, 1]));
    assert_eq!(
        (trace.launch(at.launch - 1).unwrap(), trace.launch(at.launch).unwrap().unwrap().1),
        (None, launch(1))
    );
    assert_eq!(trace.bytes(&trace.catalog().modules[0].image).unwrap(), b"image");
    let pages = trace.checkpoint(at).unwrap().unwrap();
    let pages: Vec<_> = pages.iter().map(|(address, data)| (*address, trace.bytes(data).unwrap())).collect();
    assert!(pages == [(MEMORY.start, page_of(1)), (MEMORY.start + 2 * page::SIZE, page_of(4))]);
}

/// A failure here means that existing traces would be misread. `format-2.hex` has one event to a line, and then
/// a file that [`tail`] made.
#[test]
fn the_bytes_of_format_2_stay_as_they_are() {
    let encoded = |event: &Event| {
        let mut bytes = Vec::new();
        codec::encode(event, &mut bytes);
        hex(&bytes)
    };
    let mut lines: Vec<_> = include_str!("format-2.hex").lines().collect();
    let digits = lines.pop().unwrap();
    assert_eq!(new_events().iter().map(encoded).collect::<Vec<_>>(), lines);
    let bytes: Vec<_> =
        (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..][..2], 16).unwrap()).collect();
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    assert_is_tail(&Trace::open(file.path()).unwrap(), 3);
}

#[test]
fn a_trace_can_begin_at_a_checkpoint_however_far_in() {
    for launches in [0, 30_000] {
        assert_is_tail(&Trace::open(tail(launches).0.path()).unwrap(), launches);
    }
}

#[test]
fn summaries_give_what_a_pass_over_the_events_would() {
    let file = NamedTempFile::new().unwrap();
    let [first, second] = run(file.path(), 30_000);
    let trace = Trace::open(file.path()).unwrap();
    let counts: Vec<_> = trace.catalog().kernels.iter().map(|kernel| kernel.launches).collect();
    assert_eq!((counts, trace.catalog().unsupported.len()), (vec![60_000, 2], 2));
    assert_eq!([first, second].map(|at| trace.live_events(at).unwrap()), [fidelity(), fidelity()]);
    let (near, before) = trace.tally(|at, _| at.launch <= 50_000).unwrap();
    assert!(
        (35_000..=50_000).contains(&near.launch) && before == [near.launch - 1, 1],
        "{near:?} {before:?}"
    );
    assert!(trace.live_events(Position { launch: 5, ..second }).is_err());
}

#[test]
fn hash_points_beside_the_events_are_read_in_their_places() {
    let file = NamedTempFile::new().unwrap();
    let [first, second] = run(file.path(), 0);
    let trace = Trace::open(file.path()).unwrap();
    let brief = |item: Result<(Position, Event), Error>| match item.unwrap() {
        (at, Event::Saved { address, data }) => Some((
            at,
            format!("page {} is {}", (address - MEMORY.start) / page::SIZE, trace.bytes(&data).unwrap()[9]),
        )),
        (at, Event::HashPoint(hash_point)) => Some((at, format!("checkpoint {}", hash_point.checkpoint))),
        (_, Event::Moment) => Some((Position::default(), "no cut".into())),
        _ => None,
    };
    let [early, late] = [first, second].map(|at| move |text: &str| (at, text.to_owned()));
    let (hash_point, none) = ("checkpoint true", (Position::default(), "no cut".to_owned()));
    let lean: Vec<_> = trace.lean_events(0).filter_map(brief).collect();
    assert_eq!(lean, [early(hash_point), late(hash_point), none.clone()]);
    let (pages, changes) = (
        ["page 0 is 1", "page 1 is 2", "page 2 is 3", hash_point],
        ["page 2 is 4", "page 1 is 0", hash_point],
    );
    let expected = [&pages.map(early)[..], &changes.map(late), &[none]].concat();
    assert_eq!(trace.events(0).filter_map(brief).collect::<Vec<_>>(), expected);
}

#[test]
fn damage_to_a_tail_or_a_directory_never_gives_wrong_data() {
    let (file, at) = tail(3);
    let longer = NamedTempFile::new().unwrap();
    let mut writer = Writer::copy_of(&Trace::open(file.path()).unwrap(), longer.path()).unwrap();
    let listed: Vec<_> = (0..10).map(|value| (writer.store(&[value; 9]).unwrap(), vec![value; 9])).collect();
    writer.rename(longer.path()).unwrap();
    let whole = fs::read(&longer).unwrap();
    let flipped =
        |place: usize| [&whole[..place], &[whole[place] ^ 1 << (place % 8)], &whole[place + 1..]].concat();
    let read = |bytes: &[u8]| {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        let trace = Trace::open(file.path()).ok()?;
        let chunks =
            listed.iter().filter_map(|(data, bytes)| trace.bytes(data).ok().map(|it| assert_eq!(it, *bytes)));
        let is_whole = chunks.count() == listed.len() && trace.damage().is_none();
        assert!(trace.live_events(at).ok().is_none_or(|events| events == fidelity()));
        let pages = trace.checkpoint(at).ok()??;
        let pages = pages.iter().map(|(_, data)| trace.bytes(data).ok()).collect::<Option<Vec<_>>>()?;
        assert!(pages == [page_of(1), page_of(4)]);
        trace.bytes(&trace.catalog().modules[0].image).ok().filter(|_| is_whole)
    };
    assert!(read(&whole).is_some());
    for place in 12..whole.len() {
        assert!(read(&whole[..place]).is_none() && read(&flipped(place)).is_none(), "byte {place}");
    }
}
