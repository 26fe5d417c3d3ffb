//! The device and the launches that a command is given.

use std::ops::RangeInclusive;
use std::str::FromStr;

use rewarp_replayer::{DeviceKind, LaunchSpec, Session};

use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Device {
    Gpu,
    /// The PTX emulator
    Cpu,
}

impl Device {
    pub fn kind(self) -> DeviceKind {
        if self == Device::Gpu { DeviceKind::Gpu } else { DeviceKind::Cpu }
    }
}

/// `L` or `L..L`, with both ends.
#[derive(Clone)]
pub struct Launches(LaunchSpec, Option<LaunchSpec>);

impl FromStr for Launches {
    type Err = rewarp_replayer::Error;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        // A kernel's whole signature may have `...` in it.
        let mut splits = text.match_indices("..").map(|(at, _)| (&text[..at], &text[at + 2..]));
        let range =
            splits.find_map(|(first, last)| Some(Launches(first.parse().ok()?, Some(last.parse().ok()?))));
        range.map_or_else(|| Ok(Launches(text.parse()?, None)), Ok)
    }
}

impl Launches {
    /// With none given, all that the trace has since its last hole.
    pub fn or_all(given: Option<&Launches>, session: &mut Session) -> Result<RangeInclusive<u64>> {
        let all = Launches(LaunchSpec::Number(session.whole_run().start.launch), Some(LaunchSpec::Last));
        let Launches(first, last) = given.unwrap_or(&all);
        Ok(session.resolve(first)?..=session.resolve(last.as_ref().unwrap_or(first))?)
    }

    pub fn single(self) -> Result<LaunchSpec> {
        match self {
            Launches(only, None) => Ok(only),
            _ => Err(
                "a range of launches is for --image and NVIDIA's tools; name one launch, or pack the range"
                    .into(),
            ),
        }
    }
}
