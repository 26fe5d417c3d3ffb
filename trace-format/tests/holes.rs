//! Traces that have lost some inputs, and long ones that are not read event by event.

use std::ops::Range;
use std::path::Path;

use rewarp_trace::*;

const STEPS: u64 = 4000;
const ALLOCATES: u64 = 1234;
const FREES: u64 = 2345;

/// Each step has an input of its own and a launch, and there is a summary about every 500 steps.
fn run(path: &Path) -> Trace {
    let (mut writer, span) = (Writer::create(path).unwrap(), Span::new(1 << 32, 4096));
    let module =
        Module { image: writer.store(b"code").unwrap(), variables: Vec::new(), functions: Vec::new() };
    let kernel = Kernel { module: ModuleId(0), name: "step".into() };
    for event in [Event::Map { span, kind: MemoryKind::Device }, Event::Module(module), Event::Kernel(kernel)]
    {
        writer.append(&event).unwrap();
    }
    for step in 0..STEPS {
        let (data, one) = (writer.store(&step.to_le_bytes()).unwrap(), Dim3::new(1, 1, 1));
        let input = Event::Write { to: Span::new(span.start, 8).into(), data, origin: Origin::Host };
        let launch = Launch {
            kernel: KernelId(0),
            stream: StreamId(0),
            grid: one,
            block: one,
            shared_bytes: 0,
            parameters: vec![step as u8; 4096],
            cooperative: false,
            cluster: None,
        };
        let change = match step {
            ALLOCATES => Some(Event::Allocate { span, kind: MemoryKind::Device }),
            FREES => Some(Event::Free { address: span.start }),
            _ => None,
        };
        [input, Event::Launch(launch)].iter().chain(&change).for_each(|event| writer.append(event).unwrap());
    }
    writer.flush().unwrap();
    Trace::open(path).unwrap()
}

fn events(trace: &Trace) -> Vec<(Position, Event)> {
    trace.lean_events(0).map(Result::unwrap).collect()
}

fn copy(trace: &Trace, holes: &[Range<u64>], path: &Path) -> Trace {
    let after = |launch: u64| match launch.checked_sub(1) {
        Some(before) => Position { event: trace.launch(before).unwrap().unwrap().0.event + 1, launch },
        None => Position::default(),
    };
    let mut writer = Writer::continuing(trace, trace.start(), path).unwrap();
    writer.add_holes(&Vec::from_iter(holes.iter().map(|it| after(it.start)..after(it.end)))).unwrap();
    writer.copy_events(trace, trace.catalog().end.event).unwrap();
    writer.rename(path).unwrap();
    Trace::open(path).unwrap()
}

#[test]
fn a_hole_keeps_its_events_and_code_and_loses_its_inputs() {
    let folder = tempfile::tempdir().unwrap();
    let (path, whole) = (folder.path().join("cut.rwp"), run(&folder.path().join("whole.rwp")));
    let once = copy(&whole, &[0..2600, 3000..3100], &path);
    let twice = copy(&once, &[3050..3200, 3900..3950], &path);
    assert!(twice.damage().is_none() && events(&twice) == events(&whole));
    let stretches: Vec<_> = twice.stretches().map(|it| it.start.launch..it.end.launch).collect();
    assert_eq!(stretches, [2600..3000, 3200..3900, 3950..STEPS]);
    for (at, mut event) in events(&twice) {
        let is_kept = matches!(event, Event::Module(_)) || stretches.iter().any(|it| it.contains(&at.launch));
        assert!(event.data_mut().is_none_or(|data| twice.bytes(data).is_ok() == is_kept), "{at:?}");
    }
}

#[test]
fn events_that_allocate_are_found_without_reading_the_others() {
    let folder = tempfile::tempdir().unwrap();
    let trace = run(&folder.path().join("whole.rwp"));
    let ranges = trace.allocating_events(trace.catalog().end.event).unwrap();
    for (at, event) in events(&trace) {
        let counts = matches!(event, Event::Map { .. } | Event::Allocate { .. } | Event::Free { .. });
        assert!(!counts || ranges.iter().any(|it| it.contains(&at.event)), "{at:?} is not in {ranges:?}");
    }
    assert!(
        ranges.iter().map(|it| it.end - it.start).sum::<u64>() < trace.catalog().end.event * 2 / 3,
        "{ranges:?}"
    );
}
