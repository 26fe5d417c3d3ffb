//! `rewarp replay` under cuda-gdb, compute-sanitizer or ncu. A worker, which the tool does not see, packs the launches;
//! this process then runs those and nothing else.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rewarp_replayer::{Error, Extent, Packing, VISIBLE_VARIABLE};
use rewarp_trace::Scratch;

use super::trial::TrialTrace;
use crate::Result;
use crate::choices::Launches;
use crate::output::text::{launches, tell};
use crate::session::Replaying;

/// The recorded addresses collide with a new process's own about once in seventy starts. This counts the starts.
const STARTS_VARIABLE: &str = "REWARP_STARTS";
const STARTS: u32 = 4;

pub fn run(
    tool: &str,
    replaying: &Replaying,
    launch: Option<Launches>,
    image: Option<&Path>,
    json: bool,
) -> Result {
    let mut source = replaying.open()?;
    let (range, folder) = (Launches::or_all(launch.as_ref(), &mut source)?, Scratch::new()?);
    let (mut session, folder) = match image {
        Some(image) => {
            let trial = TrialTrace::of(replaying, &mut source, range, image)?;
            trial.heading()?.iter().for_each(|line| tell(line));
            (trial.session, trial.folder)
        }
        None if launch.is_none() && source.trace().holes().is_empty() => (replaying.open()?, folder),
        None => {
            let (mut packing, path) = (Packing::default(), folder.path().join("launch.rwp"));
            packing.histories = Some(Vec::new());
            packing.all_architectures = true;
            packing.memory = if source.trace().pack()?.is_some() { Extent::All } else { Extent::Allocations };
            let (packed, mut draft) = source.pack(range.clone(), &packing, &path)?;
            if packed.mismatch.is_some() {
                packing.memory = Extent::All;
                draft = source.pack(range, &packing, &path)?.1;
            }
            draft.replace(&path)?;
            (replaying.open_derived(&path)?, folder)
        }
    };
    // Its worker holds GPU memory.
    drop(source);
    let range = launches(session.trace().start().launch..session.trace().catalog().end.launch);
    tell(&format!("running {range} in this process, for {tool}"));
    if tool == "compute-sanitizer" {
        tell("memory is mapped in blocks of 2 MiB, so memcheck misses an overrun that stays inside one");
    }
    let starts = std::env::var(STARTS_VARIABLE).ok().and_then(|it| it.parse().ok()).unwrap_or(1);
    match session.replay_here() {
        Err(error @ (Error::AddressesTaken(_) | Error::SeveralGpus(_))) if starts < STARTS => {
            drop(folder);
            let mut again = Command::new(std::env::current_exe()?);
            if let Error::SeveralGpus(chosen) = error {
                again.env(VISIBLE_VARIABLE, chosen);
            }
            Err(again
                .args(std::env::args_os().skip(1))
                .env(STARTS_VARIABLE, (starts + 1).to_string())
                .exec()
                .into())
        }
        Err(error @ Error::StuckUnderTool { .. }) => {
            drop((session, folder));
            tell(&error.to_string());
            signal_hook::low_level::exit(2)
        }
        report => crate::replay::show(&session, &report?, json),
    }
}
