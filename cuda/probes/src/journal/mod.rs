//! A journal: what the warps of many blocks did to memory and to each other, in one run and in one order. It is the
//! same for machine code and for PTX.
//!
//! What may let another warp go on is entered before it happens, and what may wait for another warp is entered
//! after. So whatever the kernel ordered is in that order here, and any start of a journal is a journal too.

mod writing;

use rewarp_trace::history::{AccessKind, Space};
use rewarp_trace::{Dim3, Span};
use serde::{Deserialize, Serialize};

use crate::guard::{MAX_CLUSTER, WINDOW_LEN};
pub use rewarp_isa::sync::{AccessSemantics, MemoryEvent};
pub use writing::Keeper;

const SLOT_LEN: usize = 16;
const WARP_BITS: u32 = 8;

/// What a journal is to hold.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// The blocks whose ranks are under `head`, or at least `tail`.
    pub head: u32,
    pub tail: u32,
    /// Loads and stores of shared memory too.
    pub shared: bool,
    /// It ends after this many. An event takes one, and one more for each lane's address.
    pub slots: u32,
    /// Plain loads that begin in these are left out. Only for a journal with no shared memory.
    pub unread: [Span; 5],
}

impl Coverage {
    /// All blocks, and all that they do.
    pub fn whole(slots: u32) -> Coverage {
        Coverage { head: 0, tail: 0, shared: true, slots, unread: [Span::new(0, 0); 5] }
    }

    /// The spans in which this event is left out.
    pub fn gaps_for(&self, event: MemoryEvent) -> impl Iterator<Item = Span> {
        let applies = matches!(
            event,
            MemoryEvent::Access { kind: AccessKind::Load, semantics: AccessSemantics::Plain, .. }
        );
        self.unread.into_iter().filter(move |span| applies && span.len > 0)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct EventSite {
    /// Index into [`rewarp_trace::history::Code::instructions`].
    pub instruction: u32,
    pub event: MemoryEvent,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Journal {
    pub sites: Vec<EventSite>,
    /// The generic address of shared memory.
    pub shared_window: u64,
    /// The size of a cluster, if the kernel itself states one.
    pub cluster: Option<Dim3>,
    /// Machine code marks no access of shared memory as volatile.
    pub is_machine_code: bool,
    /// The kinds of instruction in the kernel whose accesses are not here.
    pub omissions: Vec<String>,
    pub is_cut_short: bool,
    #[serde(with = "serde_bytes")]
    slots: Vec<u8>,
}

/// An event of some lanes of a warp.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// Index into [`Journal::sites`].
    pub site: u32,
    pub event: MemoryEvent,
    pub lanes: u32,
    /// By rank.
    pub block: u32,
    pub warp: u32,
    pub barrier: u32,
    entries: &'a [[u8; SLOT_LEN]],
}

/// One lane's part in an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub address: u64,
    /// Equal for stores of equal bytes.
    pub value: u32,
    pub len: u32,
}

/// Where an entry's address leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Global(u64),
    /// With the rank in the cluster of the block that owns it, if the access can reach another's.
    Shared {
        offset: u32,
        owner: Option<u32>,
    },
}

impl Location {
    /// Within its space.
    #[inline]
    pub fn address(self) -> u64 {
        match self {
            Location::Global(address) => address,
            Location::Shared { offset, .. } => offset.into(),
        }
    }

    #[inline]
    pub fn shared(address: u32, is_own: bool) -> Self {
        let owner = (!is_own).then_some(address / WINDOW_LEN as u32);
        Location::Shared { offset: address % WINDOW_LEN as u32, owner }
    }
}

#[inline]
fn words(slot: &[u8; SLOT_LEN]) -> [u32; 4] {
    let all = u128::from_le_bytes(*slot);
    [all as u32, (all >> 32) as u32, (all >> 64) as u32, (all >> 96) as u32]
}

impl Record<'_> {
    /// Each with its lane.
    #[inline]
    pub fn entries(&self) -> impl Iterator<Item = (u32, Entry)> {
        let mut rest = self.lanes;
        self.entries.iter().map(move |slot| {
            let (lane, [low, high, value, len]) = (rest.trailing_zeros(), words(slot));
            rest &= rest.wrapping_sub(1);
            (lane, Entry { address: u64::from(high) << 32 | u64::from(low), value, len })
        })
    }
}

impl Journal {
    /// An empty one, for [`Journal::push`].
    pub fn of_ptx(sites: Vec<EventSite>, shared_window: u64) -> Journal {
        Journal { sites, shared_window, ..Journal::default() }
    }

    pub fn slots(&self) -> u32 {
        (self.slots.len() / SLOT_LEN) as u32
    }

    /// `entries` has one for each of the lanes, if the event has any.
    #[inline]
    pub fn push(&mut self, site: u32, [block, warp, lanes]: [u32; 3], barrier: u32, entries: &[Entry]) {
        let entries =
            entries.iter().map(|it| [it.address as u32, (it.address >> 32) as u32, it.value, it.len]);
        for slot in [[site + 1, lanes, block, warp | barrier << WARP_BITS]].into_iter().chain(entries) {
            self.slots.extend_from_slice(slot.map(u32::to_le_bytes).as_flattened());
        }
    }

    /// Up to the first that a fault has left unwritten.
    #[inline]
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        let mut rest = self.slots.as_chunks().0;
        std::iter::from_fn(move || {
            let [site, lanes, block, warp] = words(rest.split_off_first()?);
            let site = site.checked_sub(1)?;
            let event = self.sites.get(site as usize)?.event;
            let entries =
                rest.split_off(..if event.has_entries() { lanes.count_ones() as usize } else { 0 })?;
            let (warp, barrier) = (warp % 32, (warp >> WARP_BITS) % 16);
            Some(Record { site, event, lanes, block, warp, barrier, entries })
        })
    }

    #[inline]
    pub fn location(&self, space: Option<Space>, address: u64) -> Location {
        match (space, address.wrapping_sub(self.shared_window)) {
            (Some(Space::Shared), _) => Location::shared(address as u32, true),
            (None, within) if within < MAX_CLUSTER * WINDOW_LEN => Location::shared(within as u32, false),
            _ => Location::Global(address),
        }
    }
}
