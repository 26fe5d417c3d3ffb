//! What format 3 adds: the real order of streams, the dialogue with the driver, packs, and the host.

use rewarp_trace::api_log::{ApiLog, Call, Delivery, Destination, HostThread, Request};
use rewarp_trace::history::Fidelity;
use rewarp_trace::host::{Channel, Checkpoint, Crash, Host, Mapping, Occasion, Signal, Thread};
use rewarp_trace::*;

const SPAN: Span = Span::new(0x7f00_0000_0000, 3);
const SIGNAL: Signal = Signal { number: 11, code: -6, address: 8, is_handled: true };

fn data() -> Data {
    Data::Inline(vec![1, 2])
}

fn concurrency() -> Vec<Concurrency> {
    let stream = StreamId(2);
    vec![
        Concurrency::Chaos(7),
        Concurrency::Mark { stream, is_start: true },
        Concurrency::Queued { pinned_source: Some(SPAN.start) },
        Concurrency::Delivered { back: 0, data: data() },
        Concurrency::Overwritten { back: 1 },
        Concurrency::Reached(vec![(0, Some(-5)), (1, None)]),
        Concurrency::Clear(stream),
        Concurrency::Joined(stream),
        Concurrency::Drained,
        Concurrency::Node { stream, after: vec![0, 3] },
        Concurrency::GraphEnd(stream),
    ]
}

fn api_log() -> Vec<ApiLog> {
    let held = Launch {
        kernel: KernelId(0),
        stream: StreamId(1),
        grid: Dim3::new(2, 3, 4),
        block: Dim3::new(5, 6, 7),
        shared_bytes: 8,
        parameters: vec![9],
        cooperative: false,
        cluster: None,
    };
    let requests = [
        Request::Plain,
        Request::Allocate { size: 1 },
        Request::Copy { to: 1, from: 2, size: 3 },
        Request::Fill { to: 1, value: 2, size: 3 },
    ];
    let deliveries = [Destination::OfCopy(1), Destination::Address(2)].map(|to| Delivery { ticket: 3, to });
    let call = |request| Call {
        function: "cu".into(),
        request,
        status: 4,
        results: [5, 6],
        deliveries: deliveries.into(),
    };
    let others = [
        ApiLog::Thread(HostThread::MAIN),
        ApiLog::Repeats(9),
        ApiLog::Held(held),
        ApiLog::Arrived { ticket: 3, data: data() },
        ApiLog::Left { address: 4, data: data(), owner: HostThread(5) },
        ApiLog::Withheld(SPAN),
    ];
    requests.map(call).map(ApiLog::Call).into_iter().chain(others).collect()
}

fn host() -> Vec<Host> {
    let stack = vec![(Frame::Native { object: "a.out".into(), address: 4 }, vec![Source::default()])];
    vec![
        Host::Output { channel: Channel::Stdout, bytes: vec![65] },
        Host::Omitted { channel: Channel::Stderr, bytes: 2 },
        Host::Missed("why".into()),
        Host::Crash(Box::new(Crash {
            at: Position { event: 2, launch: 1 },
            signal: SIGNAL,
            thread: 3,
            stack,
        })),
    ]
}

fn pack() -> Pack {
    Pack {
        run_launches: 7,
        left_out: SpanSet::from_iter([SPAN]),
        fidelity: Fidelity::Verified,
        starts_recorded: false,
        launches_before_error: Some(6),
        trial: Some(Trial { image: "a.cubin".into(), kernels: vec!["k".into()] }),
    }
}

fn checkpoint() -> Checkpoint {
    Checkpoint {
        occasion: Occasion::Signal(SIGNAL),
        threads: vec![Thread { id: 1, registers: [2; 27], float_registers: vec![3] }],
        auxiliary_vector: vec![4],
        mappings: vec![Mapping { span: SPAN, permissions: 5, file: Some((b"a.out".into(), 6)) }],
        pieces: vec![(SPAN, ChunkId([7; 16]))],
        unknown: vec![SPAN],
        notes: vec!["note".into()],
    }
}

fn line_of(value: &impl serde::Serialize) -> String {
    let mut bytes = Vec::new();
    codec::encode(value, &mut bytes);
    bytes.iter().map(|byte| format!("{byte:02x}")).chain(["\n".into()]).collect()
}

/// A failure here means that existing traces would be misread. `format-3.hex` has one value to a line.
#[test]
fn the_bytes_of_format_3_stay_as_they_are() {
    let events = (concurrency().into_iter().map(Event::Concurrency))
        .chain(api_log().into_iter().map(Event::ApiLog))
        .chain(host().into_iter().map(Event::Host))
        .chain([Event::Pack(Box::new(pack()))]);
    let others = [line_of(&checkpoint()), line_of(&(Occasion::Launch, Occasion::Request, Occasion::Fault))];
    let lines: String = events.map(|event| line_of(&event)).chain(others).collect();
    assert_eq!(lines, include_str!("format-3.hex"));
}
