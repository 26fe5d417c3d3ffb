//! Traces from other people: damaged ones, spiteful ones, old ones, and ones with odd names.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rewarp_trace::history::Capture;
use rewarp_trace::{Data, Dim3, Ending, Event, MemoryKind, Rect, Span, StreamId, Trace, Writer};
use twox_hash::XxHash3_64;

use crate::support::*;

const FAULT: (u64, Dim3) = (3, Dim3::new(2, 0, 0));
const STEPPING: &[&str] =
    &["debug", "--batch", "-ex", "reverse-next", "-ex", "bt full", "-ex", "disassemble"];

/// With at most 2 GiB of address space and 10 s of processor time, which does not depend on what else is running.
fn capped(command: &[&str], trace: &Path) -> Run {
    let mut shell = Command::new("sh");
    shell.args(["-c", "ulimit -v 2097152 && ulimit -t 10 && exec timeout 120 \"$@\"", "sh"]);
    shell.arg(env!("CARGO_BIN_EXE_rewarp")).args(command).arg(trace.file_name().unwrap());
    // A GPU's driver takes more address space than that.
    Run::of(shell.current_dir(trace.parent().unwrap()).env("CUDA_VISIBLE_DEVICES", ""))
}

/// Each event with its bulk bytes, or `None` if those cannot be read.
fn contents(trace: &Trace) -> Vec<Option<Event>> {
    let inlined = |mut event: Event| {
        if let Some(data) = event.data_mut() {
            *data = Data::Inline(trace.bytes(data).ok()?);
        }
        Some(event)
    };
    trace.events(0).map(|item| inlined(item.ok()?.1)).collect()
}

/// A copy of a fixture with its fault and that history, with changes.
fn forge(
    path: &Path,
    mut change: impl FnMut(Event, &mut Writer) -> Vec<Event>,
    alter: impl Fn(&mut Capture),
) {
    let (trace, mut writer) =
        (Trace::open(&fixture("device_assert-debug")).unwrap(), Writer::create(path).unwrap());
    for event in contents(&trace) {
        change(event.unwrap(), &mut writer).iter().for_each(|event| writer.append(event).unwrap());
    }
    let mut capture = trace.saved_capture(FAULT.0, FAULT.1).unwrap().unwrap();
    alter(&mut capture);
    writer.save_capture(&capture).unwrap();
    writer.save_fault(&trace.saved_fault().unwrap().unwrap()).unwrap();
    writer.flush().unwrap();
}

/// Half are cut short, and half have from one to three bits flipped.
fn try_damaged_copies(name: &str, (launch, block): (u64, Dim3), copies: usize) {
    let commands: [&[&str]; 9] = [
        &["info"],
        &["log"],
        &["log", "--json"],
        &["replay"],
        STEPPING,
        &["explain"],
        &["dump", "--launch", "0", "-o", "out.npz"],
        &["pack", "--launch", "0", "-o", "out.rwp"],
        &["report", "-o", "out.html"],
    ];
    let folder = tempfile::tempdir().unwrap();
    let (path, bytes) = (folder.path().join("copy.rwp"), fs::read(fixture(name)).unwrap());
    fs::write(&path, &bytes).unwrap();
    let whole = Trace::open(&fixture(name)).unwrap();
    let (events, capture) = (contents(&whole), whole.saved_capture(launch, block).unwrap());
    let expected = commands.map(|command| capped(command, &path));
    assert!(expected.iter().all(|run| run.status.success()), "{expected:?}");

    let mut state = bytes.len() as u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (state >> 33) as usize % limit
    };
    let mut noticed = 0;
    for number in 0..copies {
        let (mut copy, is_cut) = (bytes.clone(), number % 2 == 0);
        match is_cut {
            true => copy.truncate(below(bytes.len())),
            false => (0..=below(3)).for_each(|_| copy[below(bytes.len())] ^= 1 << below(8)),
        }
        fs::write(&path, copy).unwrap();
        if let Ok(trace) = Trace::open(&path) {
            let read = contents(&trace);
            assert!(read.len() <= events.len(), "copy {number}");
            let is_true = |(read, event): (&Option<Event>, _)| {
                // A hash point's frame comes after its moment, and may be lost with what follows that.
                matches!(read, None | Some(Event::Moment)) || read == event
            };
            assert!(read.iter().zip(&events).all(is_true), "copy {number}");
            let saved = trace.saved_capture(launch, block).ok().flatten();
            assert!(saved.is_none() || saved == capture, "copy {number}");
        }

        let (run, expected) =
            (capped(commands[number % commands.len()], &path), &expected[number % commands.len()]);
        let page = folder.path().join("out.html");
        let said = [&*run.errors, &run.out, &fs::read_to_string(&page).unwrap_or_default()].concat();
        fs::write(page, "").unwrap();
        let tells_why = ["damaged", "not a rewarp trace", "trace format"].iter().any(|it| said.contains(it));
        assert!(
            matches!(run.status.code(), Some(0 | 2)) && !run.errors.contains("panic"),
            "copy {number}: {run:?}"
        );
        // A file that is cut between two frames is a whole trace of a shorter run.
        let is_shorter = is_cut && Trace::open(&path).is_ok_and(|trace| trace.damage().is_none());
        assert!(tells_why || is_shorter || run.out == expected.out, "copy {number}: {run:?}");
        noticed += usize::from(tells_why);
    }
    assert!(noticed > copies / 2, "only {noticed} were noticed");
}

#[test]
fn five_hundred_damaged_traces_of_format_1_give_the_intact_part_or_an_error() {
    try_damaged_copies("device_assert-optimised", FAULT, 500);
}

#[test]
fn five_hundred_damaged_traces_of_format_2_give_the_intact_part_or_an_error() {
    try_damaged_copies("walk_calls-debug", (0, Dim3::default()), 500);
}

#[test]
fn what_is_past_a_limit_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("large.rwp");
    let repeated = |writer: &mut Writer, len: u64| Data::Chunks {
        len,
        chunks: vec![writer.store_chunk(&[0; 1 << 16]).unwrap(); (len >> 16) as usize],
    };
    for complaint in ["1,024 threads", "1 GiB", "64 MiB"] {
        let enlarge = |mut event: Event, writer: &mut Writer| {
            match (&mut event, complaint) {
                (Event::Launch(launch), "1,024 threads") => launch.block = Dim3::new(u32::MAX, u32::MAX, 2),
                (Event::Module(module), "1 GiB") => module.image = repeated(writer, 8 << 30),
                (Event::End(_), "64 MiB") => {
                    event = Event::Source { path: "a".into(), text: repeated(writer, 8 << 30) }
                }
                _ => {}
            }
            vec![event]
        };
        forge(&path, enlarge, |_| {});
        let run = capped(&["replay"], &path);
        assert!(run.errors.contains(complaint) && matches!(run.status.code(), Some(0 | 2)), "{run:?}");
    }

    let text_of_3_gib = [0xfc, 0, 0, 0, 0xc0, b'a'];
    let error = rewarp_trace::codec::decode::<String>(&mut &text_of_3_gib[..]).unwrap_err();
    assert!(error.to_string().contains("Limit"), "{error}");
}

#[test]
fn a_small_file_cannot_cost_much_time() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("small.rwp");
    let is_refused = |complaint: &str| {
        assert!(path.metadata().unwrap().len() < 8 << 10);
        for command in ["info", "log", "replay"] {
            let run = capped(&[command], &path);
            assert!(run.errors.contains(complaint) && run.status.code().is_some(), "{run:?}");
        }
    };
    // A fence is one byte.
    let fences = |frames: u64, each: u64| {
        let mut payload = Vec::new();
        rewarp_trace::codec::encode(&Event::Fence, &mut payload);
        let stored = zstd::bulk::compress(&payload.repeat(each as usize), 1).unwrap();
        let mut file = [&rewarp_trace::MAGIC[..], &3_u32.to_le_bytes()].concat();
        for frame in 0..frames {
            let words = [1, stored.len() as u32, each as u32].map(u32::to_le_bytes);
            let rest = [frame * each, 0, XxHash3_64::oneshot(&stored)].map(u64::to_le_bytes);
            let header = [words.as_flattened(), rest.as_flattened()].concat();
            file.extend(
                [&header[..], &(XxHash3_64::oneshot(&header) as u32).to_le_bytes(), &stored].concat(),
            );
        }
        fs::write(&path, file).unwrap();
    };
    fences(1, 64 << 20);
    is_refused("a frame has 67108864 bytes");
    fences(60, 2 << 20);
    is_refused("more events follow the last summary");

    let (span, mut writer) = (Span::new(1 << 45, 1 << 40), Writer::create(&path).unwrap());
    let to = Rect { start: span.start, width: 1, height: 1 << 39, pitch: 2 };
    writer.append(&Event::Map { span, kind: MemoryKind::Device }).unwrap();
    writer.append(&Event::Fill { to, value: 1, element_size: 1, stream: StreamId(0) }).unwrap();
    writer.flush().unwrap();
    is_refused("over 2³² rows");
}

#[test]
fn text_from_a_trace_stays_text() {
    const SPITE: &str = "\x1b]0;spite\x07\x1b[2J\r\u{9b}\u{202e}";
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("spite.rwp");
    let spoil = |mut event: Event, _: &mut Writer| {
        let mut more = Vec::new();
        match &mut event {
            Event::Program(program) => program.command.push(SPITE.into()),
            Event::Device(device) => device.name += SPITE,
            Event::Kernel(kernel) => kernel.name = SPITE.into(),
            Event::Error { call, .. } => *call += SPITE,
            Event::Module(module) => {
                let Data::Inline(image) = &module.image else { unreachable!() };
                let files = rewarp_image::debug::source_files(&rewarp_image::code_for(image, 90).unwrap());
                let text = Data::Inline(format!("{SPITE}\n").repeat(99).into());
                more.extend(
                    files.unwrap().into_iter().map(|it| Event::Source { path: it.path, text: text.clone() }),
                );
            }
            Event::End(ending) => {
                *ending = Ending::Abandoned(SPITE.into());
                more.push(Event::Unsupported { call: SPITE.into() });
            }
            _ => {}
        }
        [more, vec![event]].concat()
    };
    forge(&path, spoil, |capture| {
        capture.fidelity = rewarp_trace::history::Fidelity::Replayed(SPITE.into());
        capture.history.code.instructions.iter_mut().for_each(|it| it.text += SPITE);
    });
    let listing = ["debug", "--batch", "-ex", "list", "-ex", "info cuda kernels"];
    let packing = ["pack", "--launch", "fault", "-o", "out.rwp"];
    for command in
        [&["info"], &["log"], &["replay"], &["explain"], &["check"], &["races"], STEPPING, &listing, &packing]
    {
        let run = capped(command, &path);
        let all = run.out + &run.errors;
        assert!(all.contains("spite\\u{7}"), "{command:?}: {all}");
        assert!(!all.contains(['\x1b', '\x07', '\r', '\u{9b}', '\u{202e}']), "{command:?}: {all:?}");
    }
}

#[test]
fn a_source_that_is_a_pipe_or_a_device_is_not_read() {
    let folder = tempfile::tempdir().unwrap();
    let (trace, source) = (folder.path().join("run.rwp"), folder.path().join("device_assert.cu"));
    fs::copy(fixture("device_assert-debug"), &trace).unwrap();
    let is_left_alone = || {
        assert!(capped(STEPPING, &trace).errors.contains("cannot find"));
        assert!(capped(&["explain"], &trace).status.success());
        assert!(capped(&["info"], &source).errors.contains("not a rewarp trace"));
        fs::remove_file(&source).unwrap();
    };
    nix::unistd::mkfifo(&source, nix::sys::stat::Mode::S_IRWXU).unwrap();
    is_left_alone();
    std::os::unix::fs::symlink("/dev/zero", &source).unwrap();
    is_left_alone();
}

#[test]
fn odd_paths_and_windows_line_ends_work_and_traces_are_private() {
    let top = tempfile::tempdir().unwrap();
    let folder = top.path().join("mes données: 跟踪 (2)");
    fs::create_dir(&folder).unwrap();
    let source = rewarp_toolkit::program("device_assert.cu");
    fs::copy(rewarp_toolkit::build(&source, &["-g", "-G", "-cudart", "shared"]), folder.join("né ü"))
        .unwrap();
    let script = "\u{feff}# à Windows\r\n\r\nprint blockIdx.x\r\nsave \"kept ß.rwp\"\r\n";
    fs::write(folder.join("étapes 1.gdb"), script).unwrap();
    let rewarp = |arguments: &[&str]| {
        let mut shell = Command::new("sh");
        shell.args(["-c", "umask 0 && exec \"$@\"", "sh", env!("CARGO_BIN_EXE_rewarp")]).args(arguments);
        Run::of(shell.current_dir(&folder).env("TMPDIR", &folder))
    };

    rewarp(&["record", "--device", "cpu", "-o", "ein Lauf é.rwp", "--", "./né ü"]);
    let run = rewarp(&["debug", "ein Lauf é.rwp", "--device", "cpu", "--batch", "-x", "étapes 1.gdb"]);
    assert!(run.status.success() && run.out.contains("$1 = 2\n"), "{run:?}");
    assert!(rewarp(&["info", "kept ß.rwp"]).out.contains("né ü"));
    let outputs = [("pack", "p ø.rwp"), ("dump", "d ø.npz"), ("report", "r ø.html")];
    for (command, name) in outputs {
        let launch: &[_] = if command == "report" { &[] } else { &["--launch", "0"] };
        let run = rewarp(&[&[command, "ein Lauf é.rwp", "--device", "cpu", "-o", name], launch].concat());
        assert!(run.status.success(), "{run:?}");
    }
    for name in outputs.map(|(_, name)| name).into_iter().chain(["ein Lauf é.rwp", "kept ß.rwp"]) {
        assert_eq!(fs::metadata(folder.join(name)).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

/// Each trace of format 1, with the numbers of its launches and of its saved histories. Never change these.
const GOLDEN: [(&str, u64, usize); 11] = [
    ("device_assert-debug", 4, 2),
    ("device_assert-optimised", 4, 2),
    ("features-debug", 12, 5),
    ("features-optimised", 12, 5),
    ("features-separate", 12, 5),
    ("illegal_access_late-debug", 7000, 1),
    ("illegal_access_late-jit-debug", 7000, 1),
    ("illegal_access_late-optimised", 7000, 1),
    ("rounding-optimised", 3, 1),
    ("virtual_call-debug", 139, 3),
    ("virtual_call-optimised", 139, 3),
];

#[test]
fn traces_of_format_1_open_whole() {
    for (name, launches, histories) in GOLDEN {
        let trace = Trace::open(&fixture(name)).unwrap();
        assert_eq!((fs::read(fixture(name)).unwrap()[8], trace.damage()), (1, None), "{name}");
        let events: Vec<_> = contents(&trace).into_iter().map(Option::unwrap).collect();
        let launched = events.iter().filter(|event| matches!(event, Event::Launch(_))).count();
        assert_eq!((launched as u64, trace.catalog().end.launch), (launches, launches), "{name}");
        let places = (0..launches).flat_map(|launch| (0..16).map(move |x| (launch, Dim3::new(x, 0, 0))));
        let saved = places.filter_map(|(launch, block)| trace.saved_capture(launch, block).unwrap());
        assert_eq!((saved.count(), trace.saved_captures()), (histories, histories), "{name}");
        assert!(trace.saved_fault().is_ok() && trace.catalog().ending.is_some(), "{name}");
    }
}

#[test]
fn completions_name_the_commands_and_their_options() {
    let script = "source <(\"$0\" completions bash); COMP_WORDS=(rewarp debug --la); COMP_CWORD=2; \
                  _rewarp rewarp --la debug; echo \"${COMPREPLY[@]}\"";
    assert_eq!(
        Run::of(Command::new("bash").args(["-c", script, env!("CARGO_BIN_EXE_rewarp")])).out,
        "--launch\n"
    );
    for shell in ["zsh", "fish"] {
        let run = Run::of(rewarp().args(["completions", shell]));
        assert!(
            run.out.contains("keep-last") && !run.out.contains(rewarp_replayer::WORKER_ARGUMENT),
            "{run:?}"
        );
    }
}
