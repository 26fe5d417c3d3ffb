//! Memory accesses, one lane at a time: the path that finds faults and logs histories.

use rewarp_trace::Span;
use rewarp_trace::history::{AccessKind, Cause, Space};

use super::context::{Context, LANES, Source, Stop, activity};
use super::observe::Phase;
use crate::layout::{GRID_WORKSPACE, LOCAL_WINDOW, SHARED_WINDOW};

/// How an instruction's addresses are to be understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    Generic,
    Global,
    Shared,
    Local,
    /// A call's slots are in local memory, and a kernel's parameters at reserved global addresses.
    Param,
}

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub window: Window,
    pub base: Option<Source>,
    pub offset: u64,
    /// It counts from the current call's part of local memory.
    pub in_frame: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpaceAddress {
    pub space: Space,
    pub address: u64,
}

impl SpaceAddress {
    pub fn plus(self, offset: u64) -> SpaceAddress {
        SpaceAddress { address: self.address.wrapping_add(offset), ..self }
    }
}

impl Window {
    #[inline(always)]
    pub fn resolve(self, address: u64) -> SpaceAddress {
        let (high, low) = (address & !0xffff_ffff, address & 0xffff_ffff);
        let (space, address) = match (self, high) {
            (Window::Shared, _) | (Window::Generic, SHARED_WINDOW) => (Space::Shared, low),
            (Window::Local, _) | (Window::Generic, LOCAL_WINDOW) => (Space::Local, low),
            (Window::Param, 0) => (Space::Parameter, low),
            _ => (Space::Global, address),
        };
        SpaceAddress { space, address }
    }
}

impl Context<'_> {
    /// What is added to the base register.
    #[inline(always)]
    pub fn displacement(&self, address: &Address) -> u64 {
        address.offset.wrapping_add(if address.in_frame { self.stack.into() } else { 0 })
    }

    pub fn place(&self, address: &Address, lane: usize) -> SpaceAddress {
        let base = address.base.map_or(0, |base| self.value(base, lane));
        address.window.resolve(base.wrapping_add(self.displacement(address)))
    }

    /// Each lane's place, provided that no active lane would fault there.
    pub fn locate(&mut self, address: &Address, size: u64) -> Result<[SpaceAddress; LANES], Stop> {
        let (bases, displacement) =
            (self.values(address.base.unwrap_or(Source::ZERO)), self.displacement(address));
        let places = bases.map(|base| address.window.resolve(base.wrapping_add(displacement)));
        self.fault_lanes(|context, lane| context.fault_at(places[lane], size, size))?;
        Ok(places)
    }

    /// `align` is a power of two.
    #[inline]
    pub fn fault_at(
        &mut self,
        SpaceAddress { space, address }: SpaceAddress,
        size: u64,
        align: u64,
    ) -> Option<Cause> {
        if address & (align - 1) != 0 {
            return Some(Cause::Misaligned { space, address });
        }
        let mapped = match space {
            Space::Global => self.global.is_mapped(address, size),
            Space::Shared => address.saturating_add(size) <= self.block.shared.len() as u64,
            Space::Local | Space::Parameter => self.reach_local(address.saturating_add(size)),
        };
        (!mapped).then_some(Cause::Unmapped { space, address })
    }

    /// Whether local memory goes up to `end`. Its rows are made when they are first touched.
    #[inline(always)]
    pub fn reach_local(&mut self, end: u64) -> bool {
        let (reachable, rows) = (end <= self.stack_end.into(), end.div_ceil(4) as usize);
        if reachable && rows > self.warp.local.len() {
            self.warp.local.resize(rows, [0; LANES]);
        }
        reachable
    }

    /// Notes an access that may be part of a wait: volatile, atomic, or with a memory order.
    #[inline(always)]
    pub fn communicate(&mut self, place: SpaceAddress) -> Result<(), Stop> {
        if place.space == Space::Global {
            self.in_turn()?;
            let host = self.global.bytes(place.address, 1).is_some_and(|bytes| bytes.host);
            self.activity |= activity::LOOKED_OUT | if host { activity::POLLED_HOST } else { 0 };
        }
        Ok(())
    }

    #[inline(always)]
    pub fn note_poll(&mut self, place: SpaceAddress) {
        self.activity |= activity::POLLED;
        self.polled = self.polled.wrapping_add(place.address.wrapping_mul(place.address | 1));
    }

    #[inline(always)]
    pub fn note_write(&mut self, space: Space) {
        self.activity |= match space {
            Space::Global => activity::WROTE | activity::PROGRESSED,
            Space::Shared => activity::WROTE,
            Space::Local | Space::Parameter => 0,
        };
    }

    /// The place must have passed [`Context::fault_at`], here and in the methods below.
    #[inline]
    pub fn read(&mut self, lane: usize, place: SpaceAddress, into: &mut [u8]) {
        self.peek(lane, place, into);
        self.log_access(lane, AccessKind::Load, place, into);
    }

    /// A read that the history does not show.
    #[inline(always)]
    pub fn peek(&mut self, lane: usize, place: SpaceAddress, into: &mut [u8]) {
        let start = place.address as usize;
        match place.space {
            Space::Global => {
                self.global.read(place.address, into);
                if let Some(overlay) = &mut self.overlay {
                    overlay.read(place.address, into);
                }
            }
            Space::Shared => into.copy_from_slice(&self.block.shared[start..start + into.len()]),
            Space::Local | Space::Parameter => {
                for (byte, at) in into.iter_mut().zip(start..) {
                    *byte = self.warp.local[at / 4][lane].to_le_bytes()[at % 4];
                }
            }
        }
    }

    #[inline]
    pub fn write(&mut self, lane: usize, place: SpaceAddress, from: &[u8]) {
        self.poke(lane, place, from);
        self.note_write(place.space);
        self.log_access(lane, AccessKind::Store, place, from);
    }

    #[inline(always)]
    fn poke(&mut self, lane: usize, place: SpaceAddress, from: &[u8]) {
        let start = place.address as usize;
        match (place.space, &mut self.overlay) {
            (Space::Global, Some(overlay)) => overlay.write(place.address, from),
            (Space::Global, None) => self.global.write(place.address, from),
            (Space::Shared, _) => self.block.shared[start..start + from.len()].copy_from_slice(from),
            (Space::Local | Space::Parameter, _) => {
                for (&byte, at) in from.iter().zip(start..) {
                    let (word, shift) = (&mut self.warp.local[at / 4][lane], at % 4 * 8);
                    *word = *word & !(0xff << shift) | u32::from(byte) << shift;
                }
            }
        }
    }

    /// An atomic change. Returns what was there.
    #[inline(always)]
    pub fn update(
        &mut self,
        lane: usize,
        place: SpaceAddress,
        size: usize,
        change: impl Fn(u128) -> u128,
    ) -> u128 {
        let change = |old| change(old) & u128::MAX >> (128 - 8 * size);
        let (old, new) = if place.space == Space::Global {
            self.global.update(place.address, size, change)
        } else {
            let mut old = [0; 16];
            self.peek(lane, place, &mut old[..size]);
            let new = change(u128::from_le_bytes(old));
            self.poke(lane, place, &new.to_le_bytes()[..size]);
            (u128::from_le_bytes(old), new)
        };
        self.note_poll(place);
        if new != old {
            self.note_write(place.space);
        }
        self.log_access(lane, AccessKind::Atomic, place, &new.to_le_bytes()[..size]);
        old
    }

    #[inline(always)]
    fn log_access(&mut self, lane: usize, kind: AccessKind, place: SpaceAddress, bytes: &[u8]) {
        if self.block.watched.is_some() && matches!(place.space, Space::Global | Space::Shared) {
            let phase = Phase::Access(kind, Span::new(place.address, bytes.len() as u64));
            self.show_with(phase, 1 << lane, |observer, sight| {
                if place.space == Space::Global {
                    observer.see(sight);
                }
                observer.see_bytes(sight, place.space, bytes);
            });
        }
        // Like a GPU's constant bank, the launch's own region is not memory that a history follows.
        if let Some(log) = &mut self.block.log
            && place.address >> 32 != GRID_WORKSPACE >> 32
        {
            log.access(self.warp.index, lane, kind, place, bytes, self.tally.steps);
        }
    }
}
