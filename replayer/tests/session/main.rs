//! Searches, windows and hangs, through a [`Session`]. With `REWARP_TEST_DEVICE=gpu` they run on the GPU.
//! Away from the checkout, `REWARP_TEST_PTX=probed` names `probed-O2.ptx` and `probed-G.ptx`, built from `probed.cu`.

mod hangs;
mod searches;
mod windows;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use rewarp_replayer::{DeviceKind, Options, Session, WORKER_ARGUMENT};
use rewarp_toolkit::{build, program};
use rewarp_trace::{Data, Dim3, Ending, Event, Kernel, KernelId, Launch, MemoryKind, Module, ModuleId};
use rewarp_trace::{Span, StreamId, Writer};

const BUFFER: Span = Span::new(0x7100_0000_0000, 2 << 20);

macro_rules! tests {
    ($($test:path,)*) => { [$((stringify!($test), $test as fn(&str)),)*] };
}

fn main() -> ExitCode {
    if std::env::args().nth(1).is_some_and(|word| word == WORKER_ARGUMENT) {
        return rewarp_replayer::serve();
    }
    let tests = tests![
        searches::taps_see_what_a_history_has,
        searches::a_condition_picks_one_thread_of_the_grid,
        searches::local_memory_is_logged,
        searches::a_full_list_still_counts_every_block,
        searches::accesses_are_found_in_other_blocks_and_launches,
        searches::a_launch_that_faults_is_searched,
        searches::a_bad_search_is_refused,
        windows::a_window_shows_the_state_that_the_whole_thread_has,
        windows::runs_that_differ_are_not_joined,
        windows::the_end_of_millions_of_steps_is_reached,
        hangs::a_killed_recording_shows_who_spins,
        hangs::an_interrupt_is_survived,
    ];
    let trials = tests.into_iter().flat_map(|(name, test)| {
        ["-O2", "-G"].map(|level| {
            Trial::test(format!("{name} ({level})"), move || {
                test(level);
                Ok(())
            })
        })
    });
    // Some of them fault or spin, which would disturb others on the same GPU.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn index(x: u32) -> Dim3 {
    Dim3::new(x, 0, 0)
}

/// A trace of launches of `probed.cu`: each a kernel, blocks, threads and its number.
struct Rig {
    session: Session,
    _trace: tempfile::TempDir,
}

impl Rig {
    fn new(level: &str, launches: &[(&str, u32, u32, u32)], ending: Ending) -> Rig {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("probed.rwp");
        let built = std::env::var("REWARP_TEST_PTX").map(|start| format!("{start}{level}.ptx").into());
        let ptx = built.unwrap_or_else(|_| build(&program("probed.cu"), &["-ptx", level]));
        let image = Data::Inline(std::fs::read(ptx).unwrap());
        let mut events = vec![
            Event::Map { span: BUFFER, kind: MemoryKind::Device },
            Event::Module(Module { image, variables: Vec::new(), functions: Vec::new() }),
        ];
        for (number, &(name, blocks, threads, argument)) in (0..).zip(launches) {
            events.push(Event::Kernel(Kernel { module: ModuleId(0), name: name.into() }));
            events.push(Event::Launch(Launch {
                kernel: KernelId(number),
                stream: StreamId(0),
                grid: Dim3::new(blocks, 1, 1),
                block: Dim3::new(threads, 1, 1),
                shared_bytes: 0,
                parameters: [&BUFFER.start.to_le_bytes()[..], &argument.to_le_bytes()].concat(),
                cooperative: false,
                cluster: None,
            }));
        }
        let mut writer = Writer::create(&path).unwrap();
        events.into_iter().chain([Event::End(ending)]).for_each(|event| writer.append(&event).unwrap());
        writer.flush().unwrap();

        let on_gpu = std::env::var("REWARP_TEST_DEVICE").is_ok_and(|device| device == "gpu");
        let device = Some(if on_gpu { DeviceKind::Gpu } else { DeviceKind::Cpu });
        let options = Options { device, ..Options::default() };
        Rig { session: Session::open(&path, options).unwrap(), _trace: folder }
    }
}
