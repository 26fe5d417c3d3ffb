//! The options of every command that replays, and what it shows while it does.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use rewarp_replayer::{Budget, Notice, Options, SavedHistories, Session};
use rewarp_trace::Trace;

use crate::Result;
use crate::choices::Device;
use crate::output::text::{count, size, tell};

#[derive(clap::Args)]
pub struct Replaying {
    trace: PathBuf,
    /// Where kernels run [default: the GPU where one fits]
    #[arg(long)]
    device: Option<Device>,
    /// Give up on a launch that runs for longer than this [default: 60s; 1s where a killed program was stuck]
    #[arg(long, value_name = "TIME", value_parser = crate::quantities::time)]
    timeout: Option<Duration>,
}

/// For the commands that examine as many launches as they can.
#[derive(clap::Args)]
pub struct TimeLimit {
    /// Stop after about this long, and say what is left [default: after as much work as takes about 120s]
    #[arg(long, value_name = "TIME", value_parser = crate::quantities::time)]
    time: Option<Duration>,
}

impl TimeLimit {
    pub fn budget(&self, session: &Session) -> Budget {
        self.time.map_or(session.budget(rewarp_races::USUAL_WORK), Budget::of_time)
    }
}

impl Replaying {
    pub fn open(&self) -> Result<Session> {
        self.open_with(SavedHistories::All)
    }

    pub fn open_with(&self, saved: SavedHistories) -> Result<Session> {
        self.open_at(&self.trace, saved, true)
    }

    /// A trace that was made from this one, whose device has been named already.
    pub fn open_derived(&self, path: &Path) -> Result<Session> {
        self.open_at(path, SavedHistories::All, false)
    }

    /// The NVIDIA tool that this process runs under, unless the emulator is wanted.
    pub fn tool(&self) -> Option<&'static str> {
        rewarp_replayer::tool().filter(|_| self.device != Some(Device::Cpu))
    }

    fn open_at(&self, path: &Path, saved: SavedHistories, names_device: bool) -> Result<Session> {
        let mut progress = None;
        let notify = Box::new(move |notice: Notice<'_>| match notice {
            Notice::Device(name) => {
                format!("replaying on {name}").lines().filter(|_| names_device).for_each(tell)
            }
            Notice::Warning(warning) => tell(warning),
            Notice::Progress { launch, total } => {
                progress.get_or_insert_with(|| Progress::new(launch)).reach(launch, total);
            }
            Notice::Done => progress = None,
        });
        let mut session = Session::open_with(
            path,
            Options { device: self.device.map(Device::kind), notify, ..Options::default() },
            saved,
        )?;
        self.timeout.into_iter().for_each(|timeout| session.set_timeout(timeout));
        session.before_probing_gpu(crate::doctor::prove);
        warn_of_damage(session.trace());
        Ok(session)
    }
}

/// A bar, which is drawn only on a terminal, and one line of estimate if the way is long.
struct Progress {
    bar: ProgressBar,
    /// The last time that replay was seen at its first launch, which is while it restores a checkpoint.
    first: (u64, Instant),
    last: (u64, Instant),
    has_estimated: bool,
}

impl Progress {
    /// The speed is measured for this long, and an estimate is given if more than the second is left.
    const SECONDS: (f64, f64) = (1.0, 3.0);
    /// Fewer than this are measured for the longer of those times.
    const LAUNCHES: u64 = 100;

    fn new(launch: u64) -> Self {
        let bar = ProgressBar::no_length().with_style(bar_style("launch {msg} {wide_bar} {eta} left"));
        let first = (launch, Instant::now());
        Progress { bar, first, last: first, has_estimated: false }
    }

    fn reach(&mut self, launch: u64, goal: u64) {
        if launch <= self.first.0 {
            self.first = (launch, Instant::now());
        }
        let (done, left) = (launch - self.first.0, goal.saturating_sub(launch));
        self.bar.set_message(format!("{launch}/{goal}"));
        self.bar.set_length((done + left).max(1));
        self.bar.set_position(done);
        let spent = self.first.1.elapsed().as_secs_f64();
        let (last, then) = std::mem::replace(&mut self.last, (launch, Instant::now()));
        // The first launches load their code, so lately it may have gone much faster.
        let lately = then.elapsed().as_secs_f64() / launch.saturating_sub(last) as f64;
        let seconds = left as f64 * lately.min(spent / done as f64);
        let is_measured =
            spent >= Self::SECONDS.0 && done >= Self::LAUNCHES || spent >= Self::SECONDS.1 && done > 0;
        if is_measured && seconds > Self::SECONDS.1 && !std::mem::replace(&mut self.has_estimated, true) {
            let estimate =
                format!("{} to replay, which will take about {seconds:.0} s", count(left, "more launch"));
            self.bar.suspend(|| tell(&estimate));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

pub fn bar_style(template: &'static str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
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
    crate::output::incomplete::warn(trace);
}
