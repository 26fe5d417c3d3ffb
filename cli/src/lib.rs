//! The `rewarp` command. It is a library so that the Python package can share its [`views`].

mod check;
mod choices;
mod debug;
mod diff;
mod doctor;
mod dump;
mod explain;
mod host;
mod info;
mod job;
mod log;
mod output;
mod pack;
mod progress;
mod quantities;
mod races;
mod record;
mod replay;
mod report;
mod rerun;
mod session;
pub mod views;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use rewarp_replayer::WORKER_ARGUMENT;

use choices::Launches;
use session::Replaying;

type Result<T = ExitCode> = std::result::Result<T, Box<dyn std::error::Error>>;

const EXIT_FINDING: u8 = 1;
const EXIT_ERROR: u8 = 2;

fn status(has_finding: bool) -> ExitCode {
    ExitCode::from(if has_finding { EXIT_FINDING } else { 0 })
}

/// A record-and-replay time-travel debugger for CUDA.
#[derive(Parser)]
#[command(version, after_help = "A launch L is a number, KERNEL#N, `last` or `fault`. All count from 0.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program and record what it does on the GPU
    Record(record::Arguments),
    /// Take a checkpoint of a running recording, and write a trace to debug while the program goes on
    Snapshot(record::snapshot::Arguments),
    /// Show the program, how it ended, what is in its trace and what is not
    Info {
        trace: PathBuf,
        #[arg(long)]
        json: bool,
    },
    /// List launches, copies and what the program printed
    Log {
        trace: PathBuf,
        /// Only launches of kernels with this in their name
        #[arg(long, value_name = "TEXT")]
        kernel: Option<String>,
        /// Only this operator, autograd node, module, NVTX range or FILE:LINE; only this step; or both
        #[arg(long, value_name = "NAME|@STEP|NAME@STEP", conflicts_with = "timeline")]
        only: Option<String>,
        /// Allocations, frees and the host's waits too
        #[arg(long, conflicts_with_all = ["kernel", "timeline"])]
        all: bool,
        /// Write them to a file that Perfetto opens, by stream
        #[arg(long, value_name = "FILE.json", conflicts_with = "json")]
        timeline: Option<PathBuf>,
        #[arg(long)]
        json: bool,
    },
    /// Run the recorded work again and compare it with the recording
    Replay {
        #[command(flatten)]
        replaying: Replaying,
        /// Only this launch, from the checkpoint before it to the hashes after it; L..L with --image or under
        /// cuda-gdb, compute-sanitizer or ncu
        #[arg(long, value_name = "L")]
        launch: Option<Launches>,
        /// Try the kernels of this cubin, fatbin, PTX or program on the recorded inputs, and show what changes
        #[arg(long, value_name = "FILE", conflicts_with = "chaos")]
        image: Option<PathBuf>,
        #[command(flatten)]
        chaos: replay::chaos::ChaosOption,
        #[arg(long)]
        json: bool,
    },
    /// Step through a launch, forwards and backwards
    Debug(debug::Arguments),
    /// Say what failed, where, and where the bad value came from; in a folder, across the ranks of its job
    Explain(explain::Arguments),
    /// Find overruns, reads of unwritten memory, and other mistakes that need not fault
    Check(check::Arguments),
    /// Find accesses that conflict and have no ordering between them
    Races(races::Arguments),
    /// Find where two runs first part, and why
    Diff(diff::Arguments),
    /// Write the allocations before or after a launch to a file that numpy reads
    Dump(dump::Arguments),
    /// Write one small file that replays some launches, and steps through them with no GPU
    Pack(pack::Arguments),
    /// Write one HTML page for a bug report: the explanation, a timeline, and plots of buffers
    Report(report::Arguments),
    /// Run the program again, with its GPU work answered from a trace
    Rerun(rerun::Arguments),
    /// Write a checkpoint of the host process as a core file that gdb opens
    Core(host::core::Arguments),
    /// Check that recording, replay and stepping work on this machine
    Doctor(doctor::Arguments),
    /// Serve an editor over the Debug Adapter Protocol, on standard input and output
    Dap,
    /// Print a script that completes rewarp's arguments in a shell
    Completions { shell: clap_complete::Shell },
    #[command(name = WORKER_ARGUMENT, hide = true)]
    Worker,
    #[command(name = rewarp_recorder::READER_ARGUMENT, hide = true)]
    Reader,
}

/// clap has no long options with one dash, and gdb's users type two such.
fn arguments() -> Vec<OsString> {
    let mut words: Vec<_> = std::env::args_os().collect();
    if words.get(1).is_some_and(|command| command == "debug" || command == "rerun") {
        let own = words.iter_mut().take_while(|word| *word != "--");
        for word in own.filter(|word| *word == "-ex" || *word == "-batch") {
            *word = OsString::from_iter(["-".as_ref(), word.as_os_str()]);
        }
    }
    words
}

fn run(command: Command) -> Result {
    // These pass signals on to a program, or have no files.
    if !matches!(command, Command::Record(_) | Command::Rerun(_) | Command::Worker) {
        output::interruption::clean_up_at_signals()?;
    }
    match command {
        Command::Record(arguments) => record::run(arguments),
        Command::Snapshot(arguments) => record::snapshot::run(arguments),
        Command::Info { trace, json } => info::run(&trace, json),
        Command::Log { trace, kernel, timeline: Some(file), .. } => {
            log::timeline::run(&trace, kernel.as_deref(), &file)
        }
        Command::Log { trace, kernel, only, all, json, .. } => {
            log::run(&trace, kernel.as_deref(), only.as_deref(), all, json)
        }
        Command::Replay {
            replaying,
            launch: Some(launch),
            chaos: replay::chaos::ChaosOption { chaos: Some(seed) },
            json,
            ..
        } => replay::chaos::run(&mut replaying.open()?, &launch.single()?, seed, json),
        Command::Replay { replaying, launch, image, json, .. } => match (replaying.tool(), image) {
            (Some(tool), image) => replay::under_tool::run(tool, &replaying, launch, image.as_deref(), json),
            (None, Some(image)) => replay::trial::run(&replaying, launch, &image, json),
            (None, None) => replay::run(replaying.open()?, launch.map(Launches::single).transpose()?, json),
        },
        Command::Report(arguments) => report::run(arguments),
        Command::Pack(arguments) => pack::run(arguments),
        Command::Debug(arguments) => debug::run(arguments),
        Command::Core(arguments) => host::core::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Explain(arguments) => explain::run(arguments),
        Command::Check(arguments) => check::run(arguments),
        Command::Races(arguments) => races::run(arguments),
        Command::Diff(arguments) => diff::run(arguments),
        Command::Dump(arguments) => dump::run(arguments),
        Command::Dap => debug::dap::serve(),
        Command::Completions { shell } => print_completions(shell),
        Command::Rerun(arguments) => rerun::run(arguments),
        Command::Reader => Ok(rewarp_recorder::serve_reader()),
        Command::Worker => Ok(rewarp_replayer::serve()),
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result {
    // The generator offers hidden commands too, and panics if it cannot write.
    let (all, mut script) = (Arguments::command(), Vec::new());
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = clap::Command::new("rewarp").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    clap_complete::generate(shell, &mut command, "rewarp", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

fn is_broken_pipe(error: &(dyn std::error::Error + 'static)) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn main() -> ExitCode {
    let command = Arguments::parse_from(arguments()).command;
    // These have no findings, so they may stop once the reader has seen enough. The others write to `output::text::Results`.
    let only_prints = matches!(
        command,
        Command::Info { .. } | Command::Log { .. } | Command::Completions { .. } | Command::Dap
    );
    run(command).unwrap_or_else(|error| {
        if only_prints && is_broken_pipe(&*error) {
            return ExitCode::SUCCESS;
        }
        output::text::tell(&error.to_string());
        ExitCode::from(EXIT_ERROR)
    })
}
