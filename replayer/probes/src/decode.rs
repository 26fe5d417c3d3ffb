//! Turns a log into a history. The log has only what each step wrote; addresses and stored values are
//! worked out by following the registers.

use rewarp_trace::history::{Access, AccessKind, Change, End, Space, Thread, Windows};
use rewarp_trace::{History, Span};

use crate::effect::{self, Address, Flow};
use crate::guard::{WINDOW_LEN, cause};
use crate::record::{Item, Tag};
use crate::register::{Condition, Register};
use crate::{Error, Kernel, Log, Plan};

/// The shared memory of a cluster's blocks lies side by side, for at most this many.
const MAX_CLUSTER: u64 = 16;

pub fn history(kernel: &Kernel<'_>, plan: &Plan, bytes: &[u8], cut_off: &End) -> Result<History, Error> {
    let log = plan.log.as_ref().ok_or(Error::Log)?;
    let own_shared = plan.windows.shared.start + u64::from(log.cluster_rank) * WINDOW_LEN;
    let windows = Windows { shared: Span::new(own_shared, WINDOW_LEN), ..plan.windows };
    let items: Vec<_> = kernel.sites.iter().map(|site| site.items_after()).collect();
    let rows = (log.limit() / log.row_len()) as usize;
    let (entries, _) = bytes[..bytes.len().min(log.limit() as usize)].as_chunks::<16>();

    let threads = (0..plan.block_size.volume() as u32).map(|rank| {
        if !log.threads.contains(&rank) {
            return Ok(Thread { end: End::LogFull, ..Thread::default() });
        }
        let column = entries.iter().skip((rank - log.threads.start) as usize).step_by(log.threads.len());
        let words =
            column.map(|entry| std::array::from_fn(|word| u32::from_le_bytes(entry.as_chunks().0[word])));
        let own: Vec<[u32; 4]> = words.take_while(|entry| entry[0] != 0).collect();
        let mut decoder = Decoder::new(kernel, plan, log, rank % 32);
        let offence = decoder.run(&own, &items)?;
        Ok(decoder.finish(offence, if own.len() == rows { &End::LogFull } else { cut_off }))
    });
    Ok(History { code: kernel.code.clone(), windows, threads: threads.collect::<Result<_, Error>>()? })
}

struct Decoder<'a> {
    kernel: &'a Kernel<'a>,
    plan: &'a Plan,
    log: &'a Log,
    lane: u32,
    registers: [Option<u32>; Register::COUNT],
    thread: Thread,
    /// The clock when the last step began, if its record after is still to come.
    awaiting: Option<u64>,
    /// The lengths of the values and accesses before the last step.
    before_last: (usize, usize),
}

impl<'a> Decoder<'a> {
    fn new(kernel: &'a Kernel<'a>, plan: &'a Plan, log: &'a Log, lane: u32) -> Self {
        let registers = [None; Register::COUNT];
        Decoder {
            kernel,
            plan,
            log,
            lane,
            registers,
            thread: Thread::default(),
            awaiting: None,
            before_last: (0, 0),
        }
    }

    /// Reads up to the end, or up to the thread's first offence.
    fn run(&mut self, mut entries: &[[u32; 4]], items: &[Vec<Item>]) -> Result<Option<End>, Error> {
        while let Some(&[header, first, second, third]) = entries.first() {
            let (tag, index) =
                Tag::of_header(header).filter(|(_, index)| *index < items.len()).ok_or(Error::Log)?;
            let site = &self.kernel.sites[index];
            let len = if tag == Tag::After { items[index].len().div_ceil(3) } else { 1 };
            let Some(record) = entries.split_off(..len.max(1)) else { break };
            match tag {
                Tag::Offence => {
                    return Ok(Some(End::Faulted(cause([first, second, third]).ok_or(Error::Log)?)));
                }
                Tag::Before => {
                    self.begin(index, first)?;
                    self.awaiting =
                        site.is_logged_after().then_some(u64::from(second) | u64::from(third) << 32);
                }
                Tag::After if !site.is_logged_before() => {
                    self.begin(index, first)?;
                    self.complete(index, &items[index], record, 0);
                }
                // A jump to the place where a call returns makes the record too, with no call before it.
                Tag::After => {
                    if let Some(began) =
                        self.awaiting.take_if(|_| self.thread.steps.last() == Some(&(index as u32)))
                    {
                        self.complete(index, &items[index], record, began);
                    }
                }
            }
        }
        Ok(None)
    }

    fn begin(&mut self, index: usize, lanes: u32) -> Result<(), Error> {
        if self.awaiting.is_some() {
            return Err(Error::Log);
        }
        let thread = &mut self.thread;
        let step = thread.steps.len() as u32;
        if let Some(&previous) = thread.steps.last() {
            let depth = thread.call_depth.last().map_or(0, |change| change.value);
            // ptxas also uses CALL as a long branch, which does not lead to the start of a function.
            match self.kernel.sites[previous as usize].effect.flow {
                Flow::Call { .. } if self.kernel.sites[index].starts_function => {
                    thread.call_depth.push(Change { step, value: depth + 1 });
                }
                Flow::Return { .. } if index != previous as usize + 1 => {
                    thread.call_depth.push(Change { step, value: depth.saturating_sub(1) });
                }
                _ => {}
            }
        }
        if thread.active_lanes.last().is_none_or(|change| change.value != lanes) {
            thread.active_lanes.push(Change { step, value: lanes });
        }
        thread.steps.push(index as u32);
        self.before_last = (thread.values.len(), thread.accesses.len());
        Ok(())
    }

    fn complete(&mut self, index: usize, items: &[Item], record: &[[u32; 4]], began: u64) {
        let site = &self.kernel.sites[index];
        let word =
            |wanted: Item| items.iter().position(|&item| item == wanted).map(|at| record[at / 3][1 + at % 3]);
        let ended = word(Item::Clock)
            .map_or(began, |low| began.saturating_add(low.wrapping_sub(began as u32).into()));
        // Addresses and stored values come from the registers as they were, loaded values as they are now.
        let accesses = site.effect.accesses.iter().filter(|_| site.is_logged_before());
        let made: Vec<_> =
            accesses.filter_map(|it| Some((it, self.access(it, &site.effect, began, ended)?))).collect();

        for &clobbered in &self.kernel.code.instructions[index].clobbers {
            self.registers[clobbered as usize] = None;
        }
        for &register in &site.writes {
            let value = match register {
                Register::Predicate(number) => word(Item::Predicates).map(|bits| bits >> number & 1),
                Register::UniformPredicate(_) => word(Item::Value(register)).map(|bits| bits & 1),
                _ => word(Item::Value(register)),
            };
            self.registers[register.index() as usize] = value;
            self.thread.values.extend(value);
        }
        for (described, mut access) in made {
            if access.kind == AccessKind::Load {
                access.value = self.bytes(described);
            }
            self.thread.accesses.push(access);
        }
    }

    fn value(&self, register: Register) -> Option<u32> {
        register.constant_value().or_else(|| self.registers[register.index() as usize])
    }

    fn holds(&self, condition: Option<Condition>) -> Option<bool> {
        condition.map_or(Some(true), |it| Some((self.value(it.register)? != 0) != it.negated))
    }

    fn bytes(&self, access: &effect::Access) -> Option<[u8; 16]> {
        let mut bytes = [0; 16];
        for (word, to) in (0..).zip(bytes[..access.size as usize].chunks_mut(4)) {
            to.copy_from_slice(&self.value(access.value?.plus(word))?.to_le_bytes()[..to.len()]);
        }
        Some(bytes)
    }

    fn address(&self, address: Address) -> Option<u64> {
        let wide = |(register, is_wide): (Register, bool)| {
            let high = if is_wide { self.value(register.plus(1))? } else { 0 };
            Some(u64::from(self.value(register)?) | u64::from(high) << 32)
        };
        let scaled = wide(address.base)?.wrapping_mul(address.scale.into());
        Some(scaled.wrapping_add(address.uniform.map_or(Some(0), wide)?).wrapping_add_signed(address.offset))
    }

    /// `None` if the access was not made, or was to another block's shared memory.
    fn access(
        &self,
        access: &effect::Access,
        effect: &effect::Effect,
        began: u64,
        ended: u64,
    ) -> Option<Access> {
        let conditions = [effect.guard, access.condition].map(|condition| self.holds(condition));
        if conditions.contains(&Some(false)) || self.lane >= access.lanes {
            return None;
        }
        let address = access.address.and_then(|it| self.address(it)).filter(|_| !conditions.contains(&None));
        let Windows { shared, local } = self.plan.windows;
        let (space, address) = match (access.space, address) {
            (None, Some(generic)) if local.contains(generic) => (Space::Local, Some(generic - local.start)),
            (None, Some(generic)) if Span::new(shared.start, MAX_CLUSTER * WINDOW_LEN).contains(generic) => {
                (Space::Shared, Some(generic - shared.start))
            }
            (space, address) => (space.unwrap_or(Space::Global), address),
        };
        let start = match (space, address) {
            (Space::Global, _) | (_, None) => address,
            // An instruction for shared memory reaches only its own block's, whatever the upper bits say.
            (Space::Shared, Some(offset))
                if access.space.is_none() && offset / WINDOW_LEN != self.log.cluster_rank.into() =>
            {
                return None;
            }
            (_, Some(offset)) => Some(offset % WINDOW_LEN),
        };
        let size = u64::from(access.size);
        Some(Access {
            step: self.thread.steps.len() as u32 - 1,
            kind: access.kind,
            space,
            span: start.map(|start| Span::new(start - start % size, size)),
            value: self.bytes(access).filter(|_| start.is_some()),
            began,
            ended,
        })
    }

    fn finish(mut self, offence: Option<End>, cut_off: &End) -> Thread {
        let last = self.thread.steps.last().map(|&index| &self.kernel.sites[index as usize].effect);
        let exits = last.is_some_and(|last| last.flow == Flow::Exit && self.holds(last.guard) != Some(false));
        // An exit with a second condition is taken at its word only if the log had room for more.
        self.thread.end =
            offence.unwrap_or(if exits && *cut_off != End::LogFull { End::Exited } else { cut_off.clone() });
        if self.thread.end != End::Exited {
            self.thread.values.truncate(self.before_last.0);
            self.thread.accesses.truncate(self.before_last.1);
        }
        self.thread
    }
}
