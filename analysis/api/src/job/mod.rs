//! Answers about a job whose ranks have a trace each: which rank made a value, and who waited for whom.
//!
//! No trace names the peer that an input came from, so each way between two ranks is inferred, and says from what. Only one
//! trace is open at a time, since a job may have more ranks than a process has descriptors, or a GPU has room for.

mod arrival;
mod messages;
mod peers;
pub mod waiting;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rewarp_origin::{Action, Chain, End, Tracer, Value, Wanted};
use rewarp_replayer::{Error as ReplayError, RunPosition, Session};
use rewarp_trace::api_log::CallSite;
use rewarp_trace::{Origin, Trace, TriggerCause};
use serde::Serialize;

use crate::{Error, Result};
use arrival::Arrival;

const MAX_HOPS: usize = 64;
/// A value that is neither a NaN nor an infinity has no place where it was made, and could be followed for ever.
const MAX_ORDINARY_HOPS: usize = 3;

#[derive(Clone, Debug, Serialize)]
pub struct Rank {
    pub number: u32,
    pub path: PathBuf,
}

#[derive(Default, Serialize)]
pub struct Followed {
    /// Each one's value goes into the one before it.
    pub hops: Vec<Hop>,
    /// The other ranks whose events were read, and those that were replayed.
    pub searched: BTreeSet<u32>,
    pub replayed: BTreeSet<u32>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Hop {
    pub rank: Rank,
    pub way: Way,
    /// From where the value left that rank, unless `is_first_nan`.
    pub chain: Chain,
    /// The way back within the rank was too long or is not known, so the chain is that of the rank's first NaN.
    pub is_first_nan: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum Way {
    /// The rank copied so many bytes to its host that are as those around the value. So did each of `rivals`, later.
    Message { before_launch: u64, call: Option<CallSite>, equal_bytes: u64, rivals: Vec<u32> },
    /// It left the value at the same offset in memory that it shares.
    Shared { address: u64 },
    /// It gave the value to its launch of the same kernel and number; with no address, it had made a NaN by then.
    Collective { label: String, address: Option<u64> },
    /// It read back a NaN after fewer launches than any other rank.
    FirstToRead,
}

/// Opens a rank's trace.
pub type Open<'a> = &'a mut dyn FnMut(&Path) -> Result<Session, ReplayError>;

struct Follower<'a> {
    ranks: &'a [Rank],
    open: Open<'a>,
    found: Followed,
}

/// Where a value was, in a rank whose session is open.
struct Source {
    session: Session,
    rank: usize,
    way: Way,
    /// `None` if only the rank is known.
    place: Option<(RunPosition, u64, Value)>,
}

fn is_special(value: Value) -> bool {
    value.lanes().any(|it| !it.is_finite())
}

/// It goes on from `chain`, which explains the rank with index `start`. With none, it looks for a rank that met a NaN.
pub fn follow(ranks: &[Rank], start: usize, chain: Option<&Chain>, open: Open<'_>) -> Result<Followed> {
    let mut follower = Follower { ranks, open: &mut |path| open(path), found: Followed::default() };
    match follower.run(start, chain.cloned()) {
        Err(error @ Error::Replay(ReplayError::Interrupted)) => return Err(error),
        Err(error) => follower.found.notes.push(format!("the value could not be followed further: {error}")),
        Ok(()) => {}
    }
    Ok(follower.found)
}

/// The index of the rank that read back a NaN after the fewest launches.
pub fn first_to_read_nan(ranks: &[Rank]) -> Option<usize> {
    let launches = |rank: &Rank| {
        let triggers = Trace::open(&rank.path).ok()?.triggers().ok()?;
        triggers.iter().find(|it| it.cause == TriggerCause::Nan).map(|it| it.at.launch)
    };
    ranks.iter().enumerate().filter_map(|(index, it)| Some((launches(it)?, index))).min().map(|it| it.1)
}

impl Follower<'_> {
    /// Nearest first, and the last rank is next to the first.
    fn neighbours(&self, rank: usize) -> impl Iterator<Item = usize> + use<> {
        let count = self.ranks.len();
        (1..count).map(move |nth| {
            (if nth % 2 == 1 { rank + nth.div_ceil(2) } else { rank + count - nth / 2 }) % count
        })
    }

    /// A trace that does not open must not hide the others.
    fn trace(&mut self, rank: usize) -> Option<Trace> {
        self.found.searched.insert(self.ranks[rank].number);
        let trace = Trace::open(&self.ranks[rank].path);
        trace
            .inspect_err(|error| {
                self.found.notes.push(format!("rank {} was not searched: {error}", self.ranks[rank].number))
            })
            .ok()
    }

    fn session(&mut self, rank: usize) -> Result<Session> {
        self.found.replayed.insert(self.ranks[rank].number);
        Ok((self.open)(&self.ranks[rank].path)?)
    }

    fn run(&mut self, mut rank: usize, mut chain: Option<Chain>) -> Result<()> {
        if chain.is_none()
            && let Some(reader) = first_to_read_nan(self.ranks).filter(|&it| it != rank)
        {
            let source =
                Source { session: self.session(reader)?, rank: reader, way: Way::FirstToRead, place: None };
            (rank, chain) = (reader, self.enter(source)?);
        }
        let (mut seen, mut ordinary) = (BTreeSet::new(), 0);
        while let Some(last) = chain.take().filter(|it| it.defects.is_empty()) {
            let trace = Trace::open(&self.ranks[rank].path)?;
            let Some(arrival) = Arrival::at_end_of(&trace, &last)? else { break };
            if !is_special(arrival.value) {
                ordinary += 1;
                if last.overflow().is_some() {
                    break;
                }
            }
            if ordinary > MAX_ORDINARY_HOPS || seen.len() == MAX_HOPS || !seen.insert((rank, arrival.at)) {
                self.found
                    .notes
                    .push("the value may have come through more ranks, which were not looked at".into());
                break;
            }
            let source = match arrival.origin {
                Origin::Shared => self.sharer(rank, &trace, &arrival)?,
                Origin::Result => self.contributor(rank, &trace, &arrival)?,
                _ => self.sender(rank, &trace, &arrival)?,
            };
            let Some(source) = source else {
                self.found.notes.push(format!(
                    "no rank was found to have given rank {} that value",
                    self.ranks[rank].number
                ));
                break;
            };
            (rank, chain) = (source.rank, self.enter(source)?);
        }
        Ok(())
    }

    /// Adds its hop, and gives its chain.
    fn enter(&mut self, Source { mut session, rank, way, place }: Source) -> Result<Option<Chain>> {
        let mut tracer = Tracer::new(&mut session);
        let own = place
            .map(|(before, address, value)| tracer.origin_of_memory(before, address, value))
            .transpose()?;
        let is_lost = |chain: &Chain| {
            let is_nan =
                chain.links.last().and_then(|it| it.value).is_none_or(|it| it.lanes().any(f64::is_nan));
            let has_arrived = chain
                .links
                .last()
                .is_some_and(|it| it.place().is_none() && matches!(it.action, Action::Stores(..)));
            is_nan
                && chain.overflow().is_none()
                && !has_arrived
                && matches!(chain.end, End::Unfinished | End::Unknown(_))
        };
        let first = if own.as_ref().is_none_or(is_lost) { tracer.find(Wanted::Nan)?.first } else { None };
        let is_first_nan = first.is_some();
        let chain = first.map(|it| it.chain).or(own);
        let hop = |chain| Hop { rank: self.ranks[rank].clone(), way, chain, is_first_nan };
        self.found.hops.extend(chain.clone().map(hop));
        Ok(chain)
    }
}
