//! Probes every kernel that a library has for one architecture, and inspects the result.

mod ledger;
mod survey;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use ledger::Ledger;

/// Probes every kernel of some libraries, has nvdisasm read each probed cubin, and looks for hazards. It exits with 1
/// if nvdisasm or a probe fails.
#[derive(Parser)]
struct Arguments {
    /// Shared libraries, programs, fatbins or cubins. With none, it only prints the totals so far.
    libraries: Vec<PathBuf>,
    /// Take the cubins that were built for this compute capability.
    #[arg(long, default_value_t = 80)]
    sm: u32,
    /// Each kernel's result is added to this file, as a line of JSON. A run goes on from what is there.
    #[arg(long)]
    results: PathBuf,
    /// Take only every Nth cubin.
    #[arg(long, value_name = "N", default_value = "1")]
    every: std::num::NonZeroUsize,
    /// Start at this cubin of each library, so that several runs can share the work.
    #[arg(long, value_name = "N", default_value_t = 0)]
    from: usize,
}

fn run(arguments: &Arguments) -> Result<bool, Box<dyn Error>> {
    let about = |path: &PathBuf, error| format!("{}: {error}", path.display());
    let mut ledger = Ledger::open(&arguments.results).map_err(|error| about(&arguments.results, error))?;
    for path in &arguments.libraries {
        let is_wanted = |cubin| cubin >= arguments.from && cubin % arguments.every == 0;
        survey::library(path, arguments.sm, is_wanted, &mut ledger).map_err(|error| about(path, error))?;
    }
    Ok(ledger.print_totals())
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(is_well) => ExitCode::from(u8::from(!is_well)),
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(2)
        }
    }
}
