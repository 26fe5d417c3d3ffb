//! The options of every command that replays, and what it shows while it does.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use rewarp_replayer::{DeviceKind, Notice, Options, Session};
use rewarp_trace::Trace;

use crate::Result;
use crate::text::{size, tell};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Device {
    Gpu,
    /// The PTX emulator
    Cpu,
}

#[derive(clap::Args)]
pub struct Replaying {
    trace: PathBuf,
    /// Where kernels run [default: the GPU where one fits]
    #[arg(long)]
    device: Option<Device>,
    /// Give up on a launch that runs for longer than this [default: 60; 1 where a killed program was stuck]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

fn seconds(text: &str) -> std::result::Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("it must be a positive number")
}

impl Replaying {
    pub fn open(self) -> Result<Session> {
        let mut bar = None;
        let notify = Box::new(move |notice: Notice<'_>| match notice {
            Notice::Device(name) => tell(&format!("replaying on {name}")),
            Notice::Warning(warning) => tell(warning),
            Notice::Progress { launch, total } => {
                bar.get_or_insert_with(|| progress_bar(total)).set_position(launch)
            }
            Notice::Done => bar.take().iter().for_each(ProgressBar::finish_and_clear),
        });
        let device =
            self.device.map(|device| if device == Device::Gpu { DeviceKind::Gpu } else { DeviceKind::Cpu });
        let mut session =
            Session::open(&self.trace, Options { device, timeout: Duration::from_secs(60), notify })?;
        self.timeout.into_iter().for_each(|timeout| session.set_timeout(timeout));
        session.before_probing_gpu(crate::doctor::prove);
        warn_of_damage(session.trace());
        Ok(session)
    }
}

/// It draws only on a terminal.
fn progress_bar(launches: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("launch {pos}/{len} {wide_bar} {elapsed}")
        .expect("the template is valid");
    ProgressBar::new(launches).with_style(style)
}

pub fn open_trace(path: &Path) -> Result<Trace> {
    let trace = Trace::open(path)?;
    warn_of_damage(&trace);
    Ok(trace)
}

fn warn_of_damage(trace: &Trace) {
    if let Some(damage) = trace.damage() {
        tell(&format!(
            "{}; using the part before that, and ignoring the last {}",
            damage.cause,
            size(damage.ignored_bytes)
        ));
    }
}
