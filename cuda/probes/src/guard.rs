//! The code that checks an instruction before it can fault, and the list of offenders that it writes.

use rewarp_isa::sass::encode::{self as op, Is, Op, PT, RZ};
use rewarp_isa::sass::{Access, Address, Condition, Flow, Register};
use rewarp_trace::Dim3;
use rewarp_trace::history::{Cause, Offender, Space};

use crate::code::code;
use crate::elf::words_of;
use crate::kernel::Site;
use crate::record::{ADDRESS, ENTRY, HELD, Probes, Tag};
use crate::{Guard, Log};

const GRANULE_BITS: u32 = 21;
pub const GRANULE: u64 = 1 << GRANULE_BITS;
/// User addresses have 47 bits.
pub const GRANULES: u32 = 1 << (47 - GRANULE_BITS);
/// A byte for each granule, and then a flag that ends every offender's wait.
pub const TABLE_LEN: u64 = RELEASED as u64 + 16;
const RELEASED: u32 = GRANULES;
const MILLISECOND_BITS: u32 = 20;

/// The list is a count, then the offenders, each a log entry and a place.
const OFFENDER_LEN: u32 = 32;
const MAX_OFFENDERS: u32 = 32_766;
pub const OFFENDER_LIST_LEN: usize = ((MAX_OFFENDERS + 2) * OFFENDER_LEN) as usize;

/// An offence is built in the entry registers, in the order in which it is logged.
const CAUSE: u8 = ENTRY + 1;
pub const TARGET: u8 = ENTRY + 2;
/// The pair that is free for working.
pub const WORK: u8 = ADDRESS;

const SPACES: [Space; 3] = [Space::Global, Space::Shared, Space::Local];
const UNMAPPED: u32 = 1;
const MISALIGNED: u32 = 4;
const BAD_CALL: u32 = 7;
const ASSERT: u32 = 8;
const TRAP: u32 = 9;
const STACK_OVERFLOW: u32 = 10;

/// Shared and local addresses have this many bits. Those above give a block's rank in its cluster.
pub const WINDOW_BITS: u32 = 24;
pub const WINDOW_LEN: u64 = 1 << WINDOW_BITS;
/// The shared memory of a cluster's blocks lies side by side, for at most this many.
pub const MAX_CLUSTER: u64 = 16;
const WINDOW_MASK: u32 = WINDOW_LEN as u32 - 1;
/// The stack's floor in a plain run is only estimated, so the check leaves this much room.
const STACK_TOLERANCE: u32 = 256;

fn code_of(first: u32, space: Space) -> u32 {
    first + SPACES.iter().position(|&known| known == space).unwrap_or(0) as u32
}

/// From the last three words of an [`Tag::Offence`] entry.
pub fn cause([code, low, high]: [u32; 3]) -> Option<Cause> {
    let address = u64::from(low) | u64::from(high) << 32;
    Some(match code {
        UNMAPPED..MISALIGNED => Cause::Unmapped { space: SPACES[(code - UNMAPPED) as usize], address },
        MISALIGNED..BAD_CALL => Cause::Misaligned { space: SPACES[(code - MISALIGNED) as usize], address },
        BAD_CALL => Cause::BadCall { target: address },
        ASSERT => Cause::Assert,
        TRAP => Cause::Trap,
        STACK_OVERFLOW => Cause::Other("a stack overflow".into()),
        _ => return None,
    })
}

/// Each listed thread's first offence, in order of block and thread, and how many threads offended.
pub fn read_offenders(list: &[u8]) -> (Vec<Offender>, u64) {
    let words = words_of(list);
    let count = words.first().copied().unwrap_or(0);
    let entries = words.as_chunks().0.iter().skip(1).take(count.min(MAX_OFFENDERS) as usize);
    let mut offenders: Vec<_> = entries
        .filter_map(|&[_, code, low, high, block_x, block_y, block_z, thread]| {
            let block = Dim3::new(block_x, block_y, block_z);
            let thread = Dim3::new(thread & 0x3ff, thread >> 10 & 0x3ff, thread >> 20);
            // The fault may have come between the two halves of an entry; the half with the cause is stored last.
            Some(Offender { block, thread, cause: cause([code, low, high])? })
        })
        .collect();
    offenders.sort_by_key(|it| [it.block, it.thread].map(|index| (index.z, index.y, index.x)));
    offenders.dedup_by_key(|it| (it.block, it.thread));
    let total = offenders.len() as u64 + u64::from(count.saturating_sub(MAX_OFFENDERS));
    (offenders, total)
}

/// What the checks need to know of the code around an instruction.
pub struct InstructionContext<'a> {
    pub section_len: usize,
    pub assert_slot: Option<u16>,
    /// The code may also run in grids that the kernel launches, whose threads are not the launch's offenders.
    pub launches_kernels: bool,
    /// The recorded address of every function that a pointer can lead to, if all are known.
    pub functions: Option<&'a [(usize, u64)]>,
}

/// Sets the cause where P0 is true.
fn blame(cause: u32) -> Op {
    op::set(CAUSE, cause).when(0, true)
}

impl Probes<'_> {
    /// Code for before the instruction; none if it cannot fault.
    pub fn guard(
        self,
        guard: &Guard,
        log: Option<&Log>,
        index: usize,
        site: &Site,
        around: &InstructionContext<'_>,
    ) -> Vec<Op> {
        let accesses =
            site.decoded.accesses.iter().filter(|access| access.lanes == 32 && access.count.is_none());
        let checks =
            accesses.filter_map(|it| Some((self.check_access(guard, site, it, it.address?), it.condition)));

        let mut code = Vec::new();
        for (check, condition) in checks.chain(self.check_flow(site, around).map(|check| (check, None))) {
            let mut body = code![op::set(CAUSE, 0), check];
            if around.launches_kernels {
                body.extend(code![self.test_host_grid(WORK), op::set(CAUSE, 0).when(0, false)]);
            }
            body.extend(self.restore_predicates());
            for Condition { register, negated } in site.decoded.guard.into_iter().chain(condition) {
                // Only uniform instructions have uniform guards, and their accesses are not checked.
                if let Register::Predicate(number) = register {
                    body.push(op::set(CAUSE, 0).when(number, negated));
                }
            }
            body.push(op::test(0, CAUSE, Is::Unequal, 0, PT));
            body.extend(self.if_any(0, self.report(guard, log, index)));
            code.extend(self.borrowing_predicates(body));
        }
        code
    }

    fn fetch_pair(self, to: u8, (register, is_wide): (Register, bool)) -> [Op; 2] {
        let high = if is_wide { self.fetch(to + 1, register.plus(1)) } else { op::set(to + 1, 0) };
        [self.fetch(to, register), high]
    }

    /// Into the pair at [`TARGET`]. It changes P0 and the [`WORK`] pair.
    pub fn fetch_address(self, address: Address) -> Vec<Op> {
        let add_uniform = |uniform| code![self.fetch_pair(WORK, uniform), op::add_wide(TARGET, WORK)];
        code![
            self.fetch_pair(TARGET, address.base),
            op::multiply_add(TARGET, TARGET, address.scale, RZ),
            address.uniform.map(add_uniform).unwrap_or_default(),
            op::set_pair(WORK, address.offset.cast_unsigned()),
            op::add_wide(TARGET, WORK),
        ]
    }

    fn check_access(self, guard: &Guard, site: &Site, access: &Access, address: Address) -> Vec<Op> {
        if site.decoded.guard.is_some_and(|it| matches!(it.register, Register::UniformPredicate(_))) {
            return Vec::new();
        }
        let mut code = self.fetch_address(address);
        let windows = self.plan.windows;
        match access.space {
            Some(space @ (Space::Shared | Space::Local)) => {
                code.extend(code![op::set(TARGET + 1, 0), self.check_range(guard, space, PT)]);
            }
            space => {
                code.extend([
                    op::shift_wide(WORK, TARGET, GRANULE_BITS),
                    op::test(0, TARGET + 1, Is::AtLeast, GRANULES >> (32 - GRANULE_BITS), PT),
                    op::set(WORK, 0).when(0, true),
                    op::set(WORK + 1, (guard.table >> 32) as u32),
                    op::load_global_byte(self.sm, WORK, WORK),
                    op::test(0, WORK, Is::Equal, 0, PT),
                    blame(code_of(UNMAPPED, Space::Global)),
                ]);
                for (inner, window) in [(Space::Shared, windows.shared), (Space::Local, windows.local)] {
                    if space.is_none() {
                        code.extend(code![
                            op::shift_wide(WORK, TARGET, WINDOW_BITS),
                            op::test(1, WORK, Is::Equal, (window.start >> WINDOW_BITS) as u32, PT),
                            self.check_range(guard, inner, 1),
                        ]);
                    }
                }
            }
        }
        if !site.decoded.fills_with_zeros() {
            let misaligned = code_of(MISALIGNED, access.space.unwrap_or(Space::Global));
            code.extend([
                op::and(WORK, TARGET, access.size - 1),
                op::test(0, WORK, Is::Unequal, 0, PT),
                blame(misaligned),
            ]);
        }
        code
    }

    /// Checks a shared or local address, in the lanes where predicate `applies` is true.
    fn check_range(self, guard: &Guard, space: Space, applies: u8) -> Vec<Op> {
        let is_outside = match space {
            Space::Shared => vec![op::test(0, WORK, Is::AtLeast, guard.shared_limit, applies)],
            _ => vec![
                op::special(WORK + 1, op::SR_STACK_FLOOR),
                op::add(WORK + 1, WORK + 1, self.plan.extra_stack.saturating_sub(STACK_TOLERANCE)),
                op::compare(0, WORK, Is::Below, WORK + 1, applies),
            ],
        };
        code![op::and(WORK, TARGET, WINDOW_MASK), is_outside, blame(code_of(UNMAPPED, space))]
    }

    fn check_flow(self, site: &Site, around: &InstructionContext<'_>) -> Option<Vec<Op>> {
        let (relative, callee) = match site.decoded.flow {
            Flow::Trap if site.checks_stack => return Some(vec![op::set(CAUSE, STACK_OVERFLOW)]),
            Flow::Trap => return Some(vec![op::set(CAUSE, TRAP)]),
            Flow::Call { .. } if site.calls_assert => return Some(vec![op::set(CAUSE, ASSERT)]),
            Flow::Call { relative, through: Some(callee) } => (relative, callee),
            _ => return None,
        };
        let mut code = self.fetch_pair(TARGET, (callee, true)).to_vec();
        if site.calls_driver {
            let handler = op::constant(WORK, 4, around.assert_slot?);
            code.extend([handler, op::compare(0, TARGET, Is::Equal, WORK, PT), blame(ASSERT)]);
        } else if relative {
            code.extend([op::test(0, TARGET, Is::AtLeast, around.section_len as u32, PT), blame(BAD_CALL)]);
            code.extend([op::test(0, TARGET + 1, Is::Unequal, 0, PT), blame(BAD_CALL)]);
        } else {
            code.push(op::set(CAUSE, BAD_CALL));
            for &(_, address) in around.functions? {
                code.extend([op::test(0, TARGET, Is::Equal, address as u32, PT), blame(0)]);
            }
        }
        Some(code)
    }

    /// Lists and logs the lanes where P0 is true, and makes the warp wait.
    fn report(self, guard: &Guard, log: Option<&Log>, index: usize) -> Vec<Op> {
        let offence = self.at(HELD);
        let mut offender = code![
            op::set(ENTRY, Tag::Offence.header(index)),
            op::store_local(offence, ENTRY, 4),
            log.into_iter().flat_map(|log| self.append(log)),
            op::set(ADDRESS, 0),
            op::set(ADDRESS + 1, (guard.list >> 32) as u32),
            op::set(ENTRY, 1),
            op::fetch_add(self.sm, ADDRESS, ADDRESS, ENTRY),
            op::minimum(self.sm, ADDRESS, ADDRESS, MAX_OFFENDERS),
            op::multiply_add(ADDRESS, ADDRESS, OFFENDER_LEN, RZ),
            op::set(ENTRY + 3, 0),
        ];
        for (register, shift) in op::SR_THREAD.into_iter().zip([0, 10, 20]) {
            offender.extend([
                op::special(ENTRY, register),
                op::multiply_add(ENTRY + 3, ENTRY, 1 << shift, ENTRY + 3),
            ]);
        }
        offender.extend(code![
            (ENTRY..).zip(op::SR_BLOCK).map(|(to, register)| op::special(to, register)),
            op::store_global(self.sm, ADDRESS, OFFENDER_LEN + 16, ENTRY, 4),
            op::load_local(ENTRY, 4, offence),
            op::store_global(self.sm, ADDRESS, OFFENDER_LEN, ENTRY, 4),
        ]);

        // It spins, since sleeping would let the warp's other lanes pass the point at which they wait for
        // these. The first to stop waiting ends the wait of all, because an assert does not end the launch.
        let now = [op::nanoseconds(TARGET), op::shift_wide(TARGET, TARGET, MILLISECOND_BITS)];
        let poll = code![
            now,
            op::set(WORK, RELEASED),
            op::load_global_byte(self.sm, WORK, WORK),
            op::test(0, WORK, Is::Equal, 0, PT),
            op::compare(0, TARGET, Is::Below, ENTRY, 0),
        ];
        code![
            offender.into_iter().map(|op| op.when(0, true)),
            now,
            op::add(ENTRY, TARGET, if log.is_some() { guard.focus_hold_ms } else { guard.hold_ms }),
            op::set(WORK + 1, (guard.table >> 32) as u32),
            self.repeat_while(0, poll),
            op::set(WORK, RELEASED),
            op::set(ENTRY, 1),
            op::store_global(self.sm, WORK, 0, ENTRY, 1),
            // The enlarged stack would forgive an overflow, so it gets the fault that a plain run has.
            op::test(0, CAUSE, Is::Equal, code_of(UNMAPPED, Space::Local), PT),
            op::store_local(0, RZ, 1).when(0, true),
        ]
    }
}
