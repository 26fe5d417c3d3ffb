//! The names of launches: `6273`, `bin_particles#3136`, `aten::div@295`, `last` and `fault`.

use std::collections::HashMap;
use std::str::FromStr;

use rewarp_image::debug::{full_name, short_name};
use rewarp_names::{Choice, Missing};
use rewarp_trace::{Event, KernelId, Launch, Position, Trace};

use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LaunchSpec {
    Number(u64),
    /// `kernel` may also be a [`Choice`].
    Nth {
        kernel: String,
        nth: u64,
    },
    Last,
    Fault,
}

impl FromStr for LaunchSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let spec = match (text.trim(), text.trim().rsplit_once('#')) {
            ("last", _) => Some(LaunchSpec::Last),
            ("fault", _) => Some(LaunchSpec::Fault),
            (_, Some((kernel, nth))) => {
                nth.parse().ok().map(|nth| LaunchSpec::Nth { kernel: kernel.into(), nth })
            }
            (text, None) if Choice::parse(text).step.is_some() => {
                Some(LaunchSpec::Nth { kernel: text.into(), nth: 0 })
            }
            (number, None) => number.parse().ok().map(LaunchSpec::Number),
        };
        spec.ok_or_else(|| {
            Error::NoSuchLaunch(format!(
                "`{text}` names no launch; give a number, KERNEL#N, NAME@STEP, `last` or `fault`"
            ))
        })
    }
}

/// Counts launches by short name, so the instances of a template count together, and each label names
/// exactly one launch.
pub struct Labels {
    /// For each kernel, its index in `groups`.
    group_of: Vec<usize>,
    groups: Vec<(String, u64)>,
}

impl Labels {
    /// For the launches from the trace's start on.
    pub fn new(trace: &Trace) -> Self {
        // Opening the trace has checked the frame that this reads.
        Self::after(trace, &trace.tally(|_, _| false).map_or(Vec::new(), |(_, launches)| launches))
    }

    /// For the launches from a place that is no later than `launch`, unless the trace begins later. It gives that place too.
    pub fn near(trace: &Trace, launch: u64) -> Result<(Position, Self), Error> {
        let (from, before) = trace.tally(|at, _| at.launch <= launch)?;
        Ok((from, Self::after(trace, &before)))
    }

    /// `launches` has those of each kernel so far.
    fn after(trace: &Trace, launches: &[u64]) -> Self {
        let (mut indices, mut groups) = (HashMap::new(), Vec::<(String, u64)>::new());
        let group_of = trace.catalog().kernels.iter().map(|kernel| {
            *indices.entry(short_name(&kernel.name)).or_insert_with_key(|name| {
                groups.push((name.clone(), 0));
                groups.len() - 1
            })
        });
        let group_of: Vec<_> = group_of.collect();
        group_of.iter().zip(launches).for_each(|(&group, count)| groups[group].1 += count);
        Labels { group_of, groups }
    }

    /// The name and number of the next launch. It must be told of every launch, in order.
    pub fn next(&mut self, kernel: KernelId) -> (&str, u64) {
        let (name, count) = &mut self.groups[self.group_of[kernel.0 as usize]];
        *count += 1;
        (name, *count - 1)
    }
}

fn launches(trace: &Trace, from: Position) -> impl Iterator<Item = Result<(u64, KernelId), Error>> {
    trace.lean_events(from.event).filter_map(|item| match item {
        Ok((at, Event::Launch(launch))) => Some(Ok((at.launch, launch.kernel))),
        Ok(_) => None,
        Err(error) => Some(Err(error.into())),
    })
}

pub(crate) fn no_such_number(trace: &Trace, number: u64) -> Error {
    Error::NoSuchLaunch(match (trace.start().launch, trace.catalog().end.launch) {
        (_, 0) => "the trace has no launches".into(),
        (first, end) if matches!(trace.pack(), Ok(Some(_))) => {
            format!("launch {number} is not in this pack, which has launches {first} to {}", end - 1)
        }
        (first, end) if first == end => format!("--keep-last or the size cap has dropped all {end} launches"),
        (first, end) if number < first => {
            format!(
                "--keep-last or the size cap has dropped launch {number}; the trace has launches {first} to {}",
                end - 1
            )
        }
        (first, end) => format!("there is no launch {number}; the trace has launches {first} to {}", end - 1),
    })
}

pub(crate) fn get(trace: &Trace, number: u64) -> Result<(Position, Launch), Error> {
    let (at, launch) = trace.launch(number)?.ok_or_else(|| no_such_number(trace, number))?;
    Ok((at, launch))
}

pub fn label(trace: &Trace, wanted: u64) -> Result<String, Error> {
    let (from, mut labels) = Labels::near(trace, wanted)?;
    for item in launches(trace, from).take_while(|_| from.launch <= wanted) {
        let (number, kernel) = item?;
        let (name, nth) = labels.next(kernel);
        if number == wanted {
            return Ok(format!("{name}#{nth}"));
        }
    }
    Err(no_such_number(trace, wanted))
}

/// `name` is a kernel's short name, its symbol, its whole signature, or its name without namespaces.
fn kernels_named(trace: &Trace, name: &str) -> Vec<bool> {
    let kernels = &trace.catalog().kernels;
    let exactly = |symbol: &str| symbol == name || short_name(symbol) == name || full_name(symbol) == name;
    let mut matches: Vec<_> = kernels.iter().map(|kernel| exactly(&kernel.name)).collect();
    if !matches.contains(&true) {
        matches =
            kernels.iter().map(|kernel| short_name(&kernel.name).ends_with(&format!("::{name}"))).collect();
    }
    matches
}

fn find_chosen(trace: &Trace, text: &str, choice: &Choice, kernels: &[bool], nth: u64) -> Result<u64, Error> {
    choice.find(trace, nth, |kernel| kernels[kernel.0 as usize])?.map_err(|missing| {
        Error::NoSuchLaunch(match missing {
            Missing::Step(None) => {
                "this trace has no steps; they are counted in PyTorch's training loops".into()
            }
            Missing::Step(Some(last)) => format!("there is no `{text}`; the last step is {last}"),
            Missing::Launch(0) if choice.step.is_some() => {
                format!("no launch is `{text}`; `rewarp log --only @STEP` lists a step's")
            }
            Missing::Launch(count @ 1..) => {
                format!("there is no {text}#{nth}; its launches are #0 to #{}", count - 1)
            }
            Missing::Start if choice.step.is_some() => {
                format!("the trace does not begin before `{text}`, so its launches cannot be counted")
            }
            Missing::Start | Missing::Launch(0) => {
                let others = if missing == Missing::Start {
                    "and other names need @STEP in a trace that lacks its start"
                } else {
                    "and `rewarp log` the other names"
                };
                format!("no kernel named `{text}` was launched; `rewarp info` lists the kernels, {others}")
            }
        })
    })
}

pub(crate) fn find(trace: &Trace, name: &str, nth: u64) -> Result<u64, Error> {
    let choice = Choice::parse(name);
    let matches = kernels_named(trace, choice.name.as_deref().unwrap_or_default());
    if choice.step.is_some() || !matches.contains(&true) {
        return find_chosen(trace, name, &choice, &matches, nth);
    }
    let among =
        |launches: &[u64]| launches.iter().zip(&matches).filter(|it| *it.1).map(|it| it.0).sum::<u64>();
    let (from, before) = trace.tally(|_, launches| among(launches) <= nth)?;
    let mut seen = among(&before);
    if nth < seen {
        let cause = if trace.pack()?.is_some() { "packing" } else { "--keep-last or the size cap" };
        return Err(Error::NoSuchLaunch(format!(
            "{cause} has dropped {name}#{nth}, and all before {name}#{seen}"
        )));
    }
    for item in launches(trace, from) {
        let (number, kernel) = item?;
        if matches[kernel.0 as usize] {
            if seen == nth {
                return Ok(number);
            }
            seen += 1;
        }
    }
    Err(Error::NoSuchLaunch(match seen {
        0 => format!("no kernel named `{name}` was launched; `rewarp info` lists the kernels"),
        _ => format!("there is no {name}#{nth}; its launches are #0 to #{}", seen - 1),
    }))
}
