//! The code that keeps a journal, and the memory that it fills.
//!
//! That is a slot with a counter and a flag, and then the journal's slots. One lane takes slots for its warp with an
//! atomic addition, which is what puts all warps in one order.

use rewarp_image::cubin::attributes;
use rewarp_isa::sass::Access;
use rewarp_isa::sass::encode::{self as op, Is, Op, PT, RZ};
use rewarp_isa::sync::ProbePoint;
use rewarp_trace::Dim3;
use rewarp_trace::history::{AccessKind, Space, Windows};

use super::{AccessSemantics, Coverage, EventSite, Journal, MemoryEvent, SLOT_LEN, WARP_BITS};
use crate::code::code;
use crate::elf::words_of;
use crate::guard::{MAX_CLUSTER, TARGET, WINDOW_BITS, WORK};
use crate::kernel::Site;
use crate::record::{ADDRESS, BLOCK_SLOT, ENTRY, HELD, Probes, THREAD_RANK};
use crate::tap::{HIT, IS_HIT, miss, require_within};
use crate::{Error, Kernel};

/// The most that one event takes.
const EVENT_SLOTS: u32 = 33;
const MAX_SLOTS: u32 = 1 << 24;
const FULL_FLAG: u32 = 4;
/// Offsets into the scratch memory, where a history has its cursor. The first word is zero once the thread has found
/// the journal full; the second says whether [`HELD`] has an entry.
const IS_ON: u32 = 0;
const HOLDS: u32 = 4;
const ATTRIBUTE_CLUSTER_SIZE: u8 = 0x3d;

/// How one run of one kernel keeps its journal.
pub struct Keeper {
    coverage: Coverage,
    grid: Dim3,
    address: u64,
    /// By instruction, each with the number of its [`EventSite`].
    points: Vec<Vec<(u32, ProbePoint)>>,
    /// It has no slots yet.
    journal: Journal,
}

impl Keeper {
    /// `address` is a multiple of 4 GiB, with [`Keeper::size`] zeroed bytes.
    pub fn new(kernel: &Kernel<'_>, coverage: Coverage, grid: Dim3, address: u64) -> Result<Keeper, Error> {
        if grid.volume() > u32::MAX.into() {
            return Err(Error::Search("it covers more than 4 billion blocks"));
        }
        let mut journal =
            Journal { is_machine_code: true, cluster: cluster_size(kernel), ..Journal::default() };
        let mut all = Vec::new();
        for (instruction, site) in (0..).zip(&kernel.sites) {
            let mut own = site.decoded.probe_points(site.in_collective);
            own.retain(|point| coverage.shared || !point.event.is_of_shared());
            let first = journal.sites.len() as u32;
            journal.sites.extend(own.iter().map(|point| EventSite { instruction, event: point.event }));
            all.push((first..).zip(own).collect());
            journal.omissions.extend(site.decoded.omission().map(String::from));
        }
        journal.omissions.sort();
        journal.omissions.dedup();
        let coverage = Coverage { slots: coverage.slots.min(MAX_SLOTS - 2 * EVENT_SLOTS), ..coverage };
        Ok(Keeper { coverage, grid, address, points: all, journal })
    }

    /// At most 256 MiB.
    pub fn size(&self) -> u64 {
        u64::from(1 + self.coverage.slots + EVENT_SLOTS) * SLOT_LEN as u64
    }

    /// `read` gives the bytes at an offset into its memory.
    pub fn finish<E>(
        &self,
        shared_window: u64,
        mut read: impl FnMut(u64, u64) -> Result<Vec<u8>, E>,
    ) -> Result<Journal, E> {
        let taken = u32::from_le_bytes(read(0, 4)?.as_chunks().0[0]);
        let len = u64::from(taken.min(self.coverage.slots)) * SLOT_LEN as u64;
        let slots = if len == 0 { Vec::new() } else { read(SLOT_LEN as u64, len)? };
        Ok(Journal {
            slots,
            shared_window,
            is_cut_short: taken > self.coverage.slots,
            ..self.journal.clone()
        })
    }
}

fn cluster_size(kernel: &Kernel<'_>) -> Option<Dim3> {
    let name = format!(".nv.info.{}", kernel.code.functions.first()?.container);
    let info = kernel.cubin.sections[kernel.cubin.section_named(&name)?].data;
    let (_, at) = attributes(info).find(|(attribute, _)| *attribute == ATTRIBUTE_CLUSTER_SIZE)?;
    let &[x, y, z] = words_of(&info[at]).first_chunk()?;
    Some(Dim3::new(x, y, z))
}

impl Probes<'_> {
    /// Notes each thread's block and rank, and leaves P0 true in the covered blocks, unless the journal is full.
    pub fn journal_prologue(self, keeper: &Keeper) -> Vec<Op> {
        let Coverage { head, tail, .. } = keeper.coverage;
        code![
            self.rank(op::SR_THREAD, self.plan.block_size, 0),
            op::store_local(self.at(THREAD_RANK), ENTRY, 1),
            op::set(ENTRY, 1),
            op::store_local(self.at(IS_ON), ENTRY, 1),
            self.rank(op::SR_BLOCK, keeper.grid, 0),
            op::set_pair(ADDRESS, keeper.address + u64::from(FULL_FLAG)),
            op::store_local(self.at(BLOCK_SLOT), ENTRY, 1),
            op::load_global_byte(self.sm, ENTRY + 1, ADDRESS),
            op::test(0, ENTRY + 1, Is::Equal, 0, PT),
            op::add(ENTRY, ENTRY, head.wrapping_neg()),
            op::test(0, ENTRY, Is::AtLeast, tail.saturating_sub(head), 0),
        ]
    }

    pub fn journal_before(self, keeper: &Keeper, index: usize, site: &Site) -> Vec<Op> {
        let mut code = Vec::new();
        for (number, point) in
            keeper.points[index].iter().filter(|(_, it)| !it.is_late || it.access.is_some())
        {
            let check = code![
                op::load_local(IS_HIT, 1, self.at(IS_ON)),
                self.require(site.decoded.guard),
                point.access.iter().flat_map(|access| self.hold_entry(keeper, site, point.event, access)),
            ];
            let action = if point.is_late { Vec::new() } else { self.enter(keeper, *number, point) };
            code.extend(self.where_hit(check, action));
        }
        code
    }

    pub fn journal_after(self, keeper: &Keeper, index: usize, site: &Site) -> Vec<Op> {
        let mut code = Vec::new();
        for (number, point) in keeper.points[index].iter().filter(|(_, it)| it.is_late) {
            let (flag, guard) =
                if point.access.is_some() { (HOLDS, None) } else { (IS_ON, site.decoded.guard) };
            let check = code![
                op::load_local(IS_HIT, 1, self.at(flag)),
                self.require(guard.into_iter().chain(point.condition)),
            ];
            code.extend(self.where_hit(check, self.enter(keeper, *number, point)));
        }
        code
    }

    /// Puts the lane's entry at [`HELD`], and misses if it has none.
    fn hold_entry(self, keeper: &Keeper, site: &Site, event: MemoryEvent, access: &Access) -> Vec<Op> {
        let mut code = self.require(access.condition);
        if access.lanes < 32 {
            code.extend([
                op::special(WORK, op::SR_LANE),
                op::test(0, WORK, Is::AtLeast, access.lanes, PT),
                miss(),
            ]);
        }
        let fetch_address = |access: &Access| access.address.map_or(Vec::new(), |it| self.fetch_address(it));
        let semantics = match event {
            MemoryEvent::Access { semantics, .. } => semantics,
            _ => AccessSemantics::Plain,
        };
        match (semantics, access.value.filter(|_| access.kind == AccessKind::Store)) {
            // Copies from one place store the same.
            (AccessSemantics::Copy, _) => {
                code.extend(code![fetch_address(&site.decoded.accesses[0]), op::copy(WORK, TARGET)]);
            }
            (AccessSemantics::Bulk, _) => {
                let uniform = access.address.and_then(|it| it.uniform);
                code.extend(uniform.map(|(to, _)| self.fetch(WORK, to.plus(1))));
            }
            (_, Some(first)) => {
                code.extend([
                    self.fetch(WORK, first),
                    op::and(WORK, WORK, u32::MAX >> (32 - 8 * access.size.min(4))),
                ]);
                for word in 1..access.size as u8 / 4 {
                    code.push(self.fetch(WORK + 1, first.plus(word)));
                    code.push(op::multiply_add(WORK, WORK, 0x9e37_79b1, WORK + 1));
                }
            }
            (_, None) => code.push(op::load_local(WORK, 1, self.at(THREAD_RANK))),
        }
        let len = match access.count {
            Some(count) => self.fetch_bulk_len(WORK + 1, count, access.size).to_vec(),
            None => vec![op::set(WORK + 1, access.size)],
        };
        code.extend(code![
            len,
            op::store_local(self.at(HELD + 8), WORK, 2),
            fetch_address(access),
            // The low bits of a copy's address count the bytes that it fills with zeros.
            op::and(TARGET, TARGET, !(access.size - 1)),
            op::store_local(self.at(HELD), TARGET, 2),
        ]);

        for gap in keeper.coverage.gaps_for(event) {
            code.extend(require_within(gap.end(), gap.start.wrapping_sub(1)));
        }

        let skips_shared = !keeper.coverage.shared && access.kind != AccessKind::Atomic;
        let Windows { local, shared } = self.plan.windows;
        for (space, window, count) in [(Space::Local, local, 1), (Space::Shared, shared, MAX_CLUSTER)] {
            if access.space.is_none() && (space == Space::Local || skips_shared) {
                code.extend([
                    op::shift_wide(WORK, TARGET, WINDOW_BITS),
                    op::add(WORK, WORK, ((window.start >> WINDOW_BITS) as u32).wrapping_neg()),
                    op::test(0, WORK, Is::Below, count as u32, PT),
                    miss(),
                ]);
            }
        }
        code.push(op::store_local(self.at(HOLDS), IS_HIT, 1));
        code
    }

    /// Enters an event of the lanes in which [`HIT`] is true. What does not fit goes to slots that nobody reads.
    fn enter(self, keeper: &Keeper, event_site: u32, point: &ProbePoint) -> Vec<Op> {
        let [first, lanes, leader, warp] = [ENTRY, ENTRY + 1, ENTRY + 2, ENTRY + 3];
        let (leads, is_full, room) = (0, 2, keeper.coverage.slots);
        let mut code = code![
            op::ballot(lanes, HIT),
            if point.access.is_some() { op::count_ones(first, lanes) } else { op::set(first, 0) },
            op::add(first, first, 1),
            op::highest_one(leader, lanes),
            op::special(warp, op::SR_LANE),
            op::compare(leads, warp, Is::Equal, leader, PT),
            op::set_pair(ADDRESS, keeper.address),
            op::fetch_add(self.sm, first, ADDRESS, first).when(leads, true),
            op::shuffle(first, first, leader),
            op::test(is_full, first, Is::AtLeast, room, PT),
            op::set(leader, 1),
            op::store_global(self.sm, ADDRESS, FULL_FLAG, leader, 1).when(is_full, true),
            op::store_local(self.at(IS_ON), RZ, 1).when(is_full, true),
            op::minimum(self.sm, first, first, room),
            op::multiply_add(ADDRESS, first, SLOT_LEN as u32, RZ),
            op::load_local(leader, 1, self.at(THREAD_RANK)),
            op::set(warp, 0),
            op::shift_wide(warp, leader, 5),
            point.barrier.0.map_or(op::set(first, point.barrier.1), |register| self.fetch(first, register)),
            op::multiply_add(warp, first, 1 << WARP_BITS, warp),
            op::load_local(leader, 1, self.at(BLOCK_SLOT)),
            op::set(first, event_site + 1),
            op::store_global(self.sm, ADDRESS, SLOT_LEN as u32, ENTRY, 4).when(leads, true),
        ];
        if point.access.is_some() {
            code.extend([
                op::special(first, op::SR_LOWER_LANES),
                op::and_register(first, first, lanes),
                op::count_ones(first, first),
                op::multiply_add(ADDRESS, first, SLOT_LEN as u32, ADDRESS),
                op::load_local(ENTRY, 4, self.at(HELD)),
                op::store_global(self.sm, ADDRESS, 2 * SLOT_LEN as u32, ENTRY, 4).when(HIT, true),
            ]);
        }
        code
    }
}
