//! What a session and its worker say to each other.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rewarp_probes::Search;
use rewarp_probes::journal::Coverage;
use rewarp_trace::history::Offender;
use rewarp_trace::{KernelId, Position, Span, SpanSet, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::device::{Accesses, DeviceKind, Finish, Focus, Logged};
use crate::engine::{EventPosition, Question};

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub trace: std::ffi::OsString,
    pub device: Option<DeviceKind>,
    pub timeout: Duration,
}

/// Each comment names the type of the answer.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// `Report`
    Verify(EventPosition),
    /// `Report`
    Retry(EventPosition),
    /// `Option<u64>`
    Varying(EventPosition, u64),
    /// `Option<(u64, Finish)>`
    RunTail,
    /// `Examination`
    Examine(u64),
    /// [`Offenders`]
    Offenders(u64),
    /// [`Probed`]
    Capture(u64, Focus),
    /// `ByteBuf`
    Read(u64, Span),
    /// `Code`
    Code(u64),
    /// `Option<Found>`
    Search { launch: u64, search: Search, faults: bool },
    /// `(Census, Finish)`
    Census(u64),
    /// `Swept`
    Sweep(Question),
    /// `ByteBuf`
    ReadAt(EventPosition, Span),
    /// `Vec<Span>`: the mapped pages that start at these addresses, which are in order.
    Pages(u64, Vec<u64>),
    /// `Vec<Result<Code, Error>>`
    Listings(Vec<KernelId>),
    /// `Option<(u32, u32)>`
    Gpu,
    /// `Option<Footprint>`
    Footprint { launch: u64, within: SpanSet, accesses: Accesses, faults: bool },
    /// `SpanSet`
    CompareWithLastState(u64),
    /// `SpanSet`
    MissingFromLastState(u64),
    /// `Option<(u64, Finish)>`
    TryOnLastState(std::ops::Range<u64>),
    /// `Option<Divergence>`
    DivergenceAt(u64),
    /// `Vec<Verdict>`
    VerifySpans(EventPosition, Vec<(Span, Option<crate::drift::Number>)>),
    /// `(Option<Journal>, Finish)`
    Journal { launch: u64, coverage: Coverage, faults: bool },
    /// [`ChaosRun`]
    RunWithChaos { launch: u64, seed: Option<u64>, watching: ChaosLogging },
}

/// What a shaken run logs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum ChaosLogging {
    Nothing,
    Offenders,
    Block(Focus),
}

#[derive(Serialize, Deserialize)]
pub struct ChaosRun {
    pub finish: Finish,
    pub pages: Vec<(u64, u64)>,
    pub meets_recording: bool,
    pub offenders: Vec<Offender>,
    pub logged: Option<Logged>,
}

impl Request {
    pub fn runs_launches(&self) -> bool {
        !matches!(self, Request::Gpu | Request::Code(_) | Request::Listings(_))
    }

    pub fn is_probed(&self) -> bool {
        matches!(
            self,
            Request::Offenders(_)
                | Request::Capture(..)
                | Request::Search { .. }
                | Request::Census(_)
                | Request::Journal { .. }
                | Request::RunWithChaos { .. }
                | Request::Footprint { .. }
        )
    }

    /// The launch that replay heads for, unless that is the trace's end.
    pub fn launch(&self) -> Option<u64> {
        use Request::*;
        match *self {
            Verify(_) | Retry(_) | Varying(..) | RunTail | Gpu => None,
            Pages(launch, _) | Journal { launch, .. } | RunWithChaos { launch, .. } => Some(launch),
            Footprint { launch, .. } => Some(launch),
            Sweep(ref question) => Some(question.last_launch),
            Listings(_) => None,
            CompareWithLastState(launch) | MissingFromLastState(launch) | DivergenceAt(launch) => {
                Some(launch)
            }
            TryOnLastState(ref launches) => Some(launches.end),
            ReadAt(at, _) | VerifySpans(at, _) => Some(Position::from(at).launch),
            Examine(launch) | Offenders(launch) | Capture(launch, _) | Read(launch, _) => Some(launch),
            Code(launch) | Search { launch, .. } | Census(launch) => Some(launch),
        }
    }
}

pub type Offenders = (Vec<Offender>, u64);

#[derive(Serialize, Deserialize)]
pub struct Probed {
    pub logged: Option<Logged>,
    pub finish: Finish,
    pub before: Vec<(u64, u64)>,
    pub after: Vec<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message<T> {
    /// The launch that has been reached.
    Progress(u64),
    Answer {
        result: Result<T, Error>,
        is_spent: bool,
    },
}

pub(super) fn send(mut socket: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    let mut bytes = vec![0; 8];
    codec::encode(value, &mut bytes);
    let len = bytes.len() as u64 - 8;
    bytes[..8].copy_from_slice(&len.to_le_bytes());
    socket.write_all(&bytes)
}

pub(super) fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let (mut len, mut bytes) = ([0; 8], Vec::new());
    socket.read_exact(&mut len)?;
    socket.take(u64::from_le_bytes(len)).read_to_end(&mut bytes)?;
    codec::decode(&mut &bytes[..]).map_err(io::Error::other)
}
