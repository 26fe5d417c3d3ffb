//! The command line of `rewarp debug`.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command};
use rewarp_replayer::LaunchSpec;

use crate::session::Replaying;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pub(super) replaying: Replaying,
    /// [default: the launch that faulted or hung, or else the last]
    #[arg(long, value_name = "L")]
    pub(super) launch: Option<LaunchSpec>,
    #[command(flatten)]
    pub(super) chaos: crate::replay::chaos::ChaosOption,
    /// Step through plain runs, and not the histories that --chaos has added to the trace
    #[arg(long, conflicts_with = "chaos")]
    pub(super) plain: bool,
    /// Step through a trial of the kernels in this cubin, fatbin, PTX or program, on the recorded inputs
    #[arg(long, value_name = "FILE")]
    pub(super) image: Option<PathBuf>,
    /// Exit after the commands, or at the first that fails
    #[arg(long)]
    pub(super) batch: bool,
    #[command(flatten)]
    pub(super) opening: Openings,
}

pub(super) enum Opening {
    Command(String),
    File(PathBuf),
}

/// `-ex` and `-x` in the order in which they were given, which derived arguments would lose.
pub(super) struct Openings(pub Vec<Opening>);

impl clap::Args for Openings {
    fn augment_args(command: Command) -> Command {
        let line = Arg::new("ex").long("ex").value_name("COMMAND").allow_hyphen_values(true);
        let file = Arg::new("x")
            .short('x')
            .long("command")
            .value_name("FILE")
            .value_parser(clap::value_parser!(PathBuf));
        command
            .arg(line.action(ArgAction::Append).help("Run a command first; also spelled -ex, as in gdb"))
            .arg(file.action(ArgAction::Append).help("Run the commands in a file first"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Openings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let places = |id| matches.indices_of(id).into_iter().flatten();
        let lines = matches.get_many("ex").into_iter().flatten().cloned().map(Opening::Command);
        let files = matches.get_many("x").into_iter().flatten().cloned().map(Opening::File);
        let mut all: Vec<_> = places("ex").zip(lines).chain(places("x").zip(files)).collect();
        all.sort_by_key(|&(place, _)| place);
        Ok(Openings(all.into_iter().map(|(_, opening)| opening).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}
