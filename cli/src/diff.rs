//! `rewarp diff`

use std::io::Write;
use std::path::{Path, PathBuf};

use rewarp_analysis::diff::{Both, Diff, Options, diff};
use rewarp_replayer::{SavedHistories, Session};

use crate::output::comparison;
use crate::output::text::{Results, print};
use crate::session::{Replaying, TimeLimit};
use crate::{Result, status};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    replaying: Replaying,
    /// The trace of run B; the first is of run A
    other: PathBuf,
    /// Pass over floats that differ by at most this share of their size, such as 1e-5, and show how the difference grew
    #[arg(long, value_name = "X", value_parser = tolerance, allow_negative_numbers = true)]
    tolerance: Option<f64>,
    #[command(flatten)]
    time: TimeLimit,
    #[arg(long)]
    json: bool,
}

pub fn tolerance(text: &str) -> std::result::Result<f64, &'static str> {
    let number = text.parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
    number.ok_or("give a share that is not negative, such as 1e-5")
}

/// With the session of the other trace.
pub fn compare(
    replaying: &Replaying,
    session: &mut Session,
    other: &Path,
    options: Options,
) -> Result<(Diff, Session)> {
    let mut other = replaying.open_at(other, SavedHistories::WithoutChaos, false)?;
    Ok((diff(session, &mut other, options)?, other))
}

pub fn run(Arguments { replaying, other, tolerance, time, json }: Arguments) -> Result {
    let mut session = replaying.open_with(SavedHistories::WithoutChaos)?;
    let options = Options { tolerance, growth: false, time: time.time };
    let (found, other) = compare(&replaying, &mut session, &other, options)?;
    let traces = Both { a: session.trace(), b: other.trace() };
    if json {
        writeln!(Results, "{:#}", comparison::json(traces, &found, tolerance))?;
    } else {
        print(comparison::lines(traces, &found, tolerance, true))?;
    }
    Ok(status(found.parting.is_some()))
}
