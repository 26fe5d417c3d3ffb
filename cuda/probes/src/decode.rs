//! Turns a log into a history. The log has only what each step wrote; addresses and stored values are
//! worked out by following the registers.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use rayon::prelude::*;
use rewarp_isa::sass::{self, Address, Condition, Flow, Register};
use rewarp_trace::history::{Access, AccessKind, Change, End, Space, Thread, Windows};
use rewarp_trace::{History, Span};

use crate::guard::{MAX_CLUSTER, WINDOW_LEN, cause};
use crate::kernel::Item;
use crate::record::Tag;
use crate::{Error, Kernel, Log, Plan};

type Entry = [u32; 4];
/// See [`Stream::drain`].
type Trim<'a> = dyn FnMut(&mut Thread) -> bool + 'a;

impl Kernel<'_> {
    /// `bytes` is the plan's log, or as much of its start as has entries. `cut_off` says why a thread that
    /// had room in the log did not reach its exit.
    pub fn history(&self, plan: &Plan, bytes: &[u8], cut_off: &End) -> Result<History, Error> {
        let log = plan.log.as_ref().ok_or(Error::Log)?;
        let rows = (log.limit() / log.row_len()) as usize;
        let (entries, _) = bytes[..bytes.len().min(log.limit() as usize)].as_chunks::<16>();
        let decode = |rank: u32| {
            let column = entries.iter().skip((rank - log.threads.start) as usize).step_by(log.threads.len());
            let words =
                column.map(|entry| std::array::from_fn(|word| u32::from_le_bytes(entry.as_chunks().0[word])));
            let own: Vec<Entry> = words.take_while(|entry| entry[0] != 0).collect();
            let mut decoder = Decoder::new(self, plan, log, rank % 32);
            decoder.run(&mut &own[..], &mut |_| true)?;
            Ok(decoder.finish(if own.len() == rows { &End::LogFull } else { cut_off }))
        };
        let threads = log.threads.clone().into_par_iter().map(decode).collect::<Result<_, Error>>()?;
        Ok(assemble(self, plan, log, threads))
    }
}

fn assemble(kernel: &Kernel<'_>, plan: &Plan, log: &Log, logged: Vec<Thread>) -> History {
    let own_shared = plan.windows.shared.start + u64::from(log.cluster_rank) * WINDOW_LEN;
    let windows = Windows { shared: Span::new(own_shared, WINDOW_LEN), ..plan.windows };
    let mut threads =
        vec![Thread { end: End::LogFull, ..Thread::default() }; plan.block_size.volume() as usize];
    threads.splice(log.threads.start as usize..log.threads.end as usize, logged);
    History { code: kernel.code.clone(), windows, threads }
}

/// Decodes the ring of a [`crate::Pass::Stream`] while the GPU writes it, and leaves zeros behind. The GPU
/// waits for those, so it must be drained until the launch is over.
pub struct Stream<'a> {
    decoder: Decoder<'a>,
    ring: &'a [[AtomicU32; 4]],
    read: usize,
    /// The start of a record whose end has not come yet.
    pending: Vec<Entry>,
    soundness: Result<(), Error>,
}

impl<'a> Stream<'a> {
    const BATCH: usize = 1 << 16;
    /// Entries may arrive this far out of order.
    const MARGIN: usize = 1024;

    pub fn new(kernel: &'a Kernel<'a>, plan: &'a Plan, ring: &'a [AtomicU32]) -> Result<Self, Error> {
        let log = plan.log.as_ref().ok_or(Error::Log)?;
        let decoder = Decoder::new(kernel, plan, log, log.threads.start % 32);
        Ok(Stream { decoder, ring: ring.as_chunks().0, read: 0, pending: Vec::new(), soundness: Ok(()) })
    }

    /// Decodes the entries that have come, and gives whether it has caught up. `trim` is called between
    /// steps; it may drop earlier ones, and says whether more are wanted.
    pub fn drain(&mut self, trim: &mut impl FnMut(&mut Thread) -> bool) -> bool {
        let (start, entry) = (self.read, |index: usize| &self.ring[index % self.ring.len()]);
        while self.read - start < Self::BATCH && entry(self.read)[0].load(Acquire) != 0 {
            self.pending.push(entry(self.read).each_ref().map(|word| word.load(Relaxed)));
            entry(self.read)[0].store(0, Relaxed);
            self.read += 1;
        }
        let mut rest = &self.pending[..];
        if self.decoder.ending.is_some() || self.soundness.is_err() {
            rest = &[];
        } else if entry(start + self.ring.len() - Self::MARGIN)[0].load(Acquire) != 0 {
            // Code with no loop and no call does not wait, and this much of it has come round.
            self.soundness = Err(Error::Overrun);
        } else {
            self.soundness = self.decoder.run(&mut rest, trim);
        }
        self.pending = rest.to_vec();
        self.read - start < Self::BATCH
    }

    pub fn finish(self, cut_off: &End) -> Result<History, Error> {
        let Decoder { kernel, plan, log, .. } = self.decoder;
        self.soundness.map(|()| assemble(kernel, plan, log, vec![self.decoder.finish(cut_off)]))
    }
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
    /// Set once no more entries count.
    ending: Option<End>,
}

impl<'a> Decoder<'a> {
    fn new(kernel: &'a Kernel<'a>, plan: &'a Plan, log: &'a Log, lane: u32) -> Self {
        Decoder {
            kernel,
            plan,
            log,
            lane,
            registers: [None; Register::COUNT],
            thread: Thread::default(),
            awaiting: None,
            before_last: (0, 0),
            ending: None,
        }
    }

    /// Takes whole records, up to the thread's first offence.
    fn run(&mut self, entries: &mut &[Entry], trim: &mut Trim) -> Result<(), Error> {
        while let Some(&[header, first, second, third]) = entries.first().filter(|_| self.ending.is_none()) {
            let (tag, index) = Tag::of_header(header).ok_or(Error::Log)?;
            let site = self.kernel.sites.get(index).ok_or(Error::Log)?;
            let len = if tag == Tag::After { site.items.len().div_ceil(3) } else { 1 };
            let Some(record) = entries.split_off(..len.max(1)) else { break };
            match tag {
                Tag::Offence => {
                    self.ending = Some(End::Faulted(cause([first, second, third]).ok_or(Error::Log)?))
                }
                Tag::Before => {
                    self.begin(index, first, trim)?;
                    self.awaiting =
                        site.is_logged_after().then_some(u64::from(second) | u64::from(third) << 32);
                }
                Tag::After if !site.is_logged_before() => {
                    self.begin(index, first, trim)?;
                    self.complete(index, record, 0);
                }
                // A jump to the place where a call returns makes the record too, with no call before it.
                Tag::After => {
                    if let Some(began) =
                        self.awaiting.take_if(|_| self.thread.steps.last() == Some(&(index as u32)))
                    {
                        self.complete(index, record, began);
                    }
                }
            }
        }
        Ok(())
    }

    fn begin(&mut self, index: usize, lanes: u32, trim: &mut Trim) -> Result<(), Error> {
        if self.awaiting.is_some() {
            return Err(Error::Log);
        }
        if !trim(&mut self.thread) {
            self.ending = Some(End::LogFull);
        }
        let thread = &mut self.thread;
        let step = thread.steps.len() as u32;
        if let Some(&previous) = thread.steps.last() {
            let depth = thread.call_depth.last().map_or(0, |change| change.value);
            // ptxas also uses CALL as a long branch, which does not lead to the start of a function.
            match self.kernel.sites[previous as usize].decoded.flow {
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

    fn complete(&mut self, index: usize, record: &[Entry], began: u64) {
        let site = &self.kernel.sites[index];
        let word = |wanted: Item| {
            site.items.iter().position(|&item| item == wanted).map(|at| record[at / 3][1 + at % 3])
        };
        let ended = word(Item::Clock)
            .map_or(began, |low| began.saturating_add(low.wrapping_sub(began as u32).into()));
        // Addresses and stored values come from the registers as they were, loaded values as they are now.
        let accesses = if site.is_logged_before() { &site.decoded.accesses[..] } else { &[] };
        let mut loaded = None;
        for described in accesses {
            if let Some(access) = self.access(described, site.decoded.guard, [began, ended]) {
                loaded = loaded
                    .or((access.kind == AccessKind::Load).then_some((described, self.thread.accesses.len())));
                self.thread.accesses.push(access);
            }
        }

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
        if let Some((described, at)) = loaded {
            self.thread.accesses[at].value = self.bytes(described);
        }
    }

    fn value(&self, register: Register) -> Option<u32> {
        register.constant_value().or_else(|| self.registers[register.index() as usize])
    }

    fn holds(&self, condition: Option<Condition>) -> Option<bool> {
        condition.map_or(Some(true), |it| Some((self.value(it.register)? != 0) != it.negated))
    }

    fn bytes(&self, access: &sass::Access) -> Option<[u8; 16]> {
        let (mut bytes, first) = ([0; 16], access.value?);
        for (word, to) in (0..).zip(bytes[..access.size as usize].chunks_mut(4)) {
            to.copy_from_slice(&self.value(first.plus(word))?.to_le_bytes()[..to.len()]);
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
        access: &sass::Access,
        guard: Option<Condition>,
        [began, ended]: [u64; 2],
    ) -> Option<Access> {
        let conditions = [guard, access.condition].map(|condition| self.holds(condition));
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
        let (size, count) = (u64::from(access.size), access.count.map_or(Some(1), |it| self.value(it)));
        let span =
            |(start, count): (u64, u32)| Span::new(start - start % size, size * u64::from(count as u16));
        let (step, value) =
            (self.thread.steps.len() as u32 - 1, self.bytes(access).filter(|_| start.is_some()));
        Some(Access { step, kind: access.kind, space, span: start.zip(count).map(span), value, began, ended })
    }

    fn finish(mut self, cut_off: &End) -> Thread {
        let last = self.thread.steps.last().map(|&index| &self.kernel.sites[index as usize].decoded);
        let exits = last.is_some_and(|last| {
            last.flow == Flow::Exit
                && [last.guard, last.second_guard].iter().all(|&it| self.holds(it) != Some(false))
        });
        // An exit whose condition is not known is taken at its word only if the log had room for more.
        let natural = if exits && *cut_off != End::LogFull { End::Exited } else { cut_off.clone() };
        self.thread.end = self.ending.take().unwrap_or(natural);
        if self.thread.end != End::Exited {
            self.thread.values.truncate(self.before_last.0);
            self.thread.accesses.truncate(self.before_last.1);
        }
        self.thread
    }
}
