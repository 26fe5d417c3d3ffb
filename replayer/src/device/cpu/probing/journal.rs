//! Keeps a journal on the emulator.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use rewarp_emulator::{Observer, Options, Phase, Sight};
use rewarp_probes::journal::{AccessSemantics, Coverage, Entry, EventSite, Journal, MemoryEvent};
use rewarp_trace::history::{AccessKind, Code, Space};

use super::{Cpu, NO_PANIC, finish};
use crate::Error;
use crate::device::{Call, Finish, Probing};

/// Above all global addresses.
const SHARED_WINDOW: u64 = 1 << 62;
/// A loop may have been unrolled.
const KEPT_POLLS: usize = 128;

/// Each with its lane.
type Accesses = Vec<(AccessKind, u32, Entry)>;

struct Keeper<'a> {
    code: &'a Code,
    coverage: Coverage,
    /// By instruction, each with the number of its act.
    events: Vec<Vec<(u32, MemoryEvent)>>,
    pages: Mutex<Pages>,
    is_full: AtomicBool,
}

struct Pages {
    journal: Journal,
    /// Of the instruction under way.
    pending: Accesses,
    /// The block and first thread that were last entered, and their latest instructions that may be polls. One that
    /// finds the same again, with nothing else in between, is not entered.
    poller: (u64, Option<u32>),
    polls: Vec<(u32, Accesses)>,
}

impl Pages {
    fn is_repeat(&mut self, sight: &Sight<'_>) -> bool {
        let poller = (sight.block(), sight.threads().next());
        let may_poll = !self.pending.is_empty() && self.pending.iter().all(|it| it.0 != AccessKind::Store);
        if std::mem::replace(&mut self.poller, poller) != poller
            || !may_poll
            || self.polls.len() == KEPT_POLLS
        {
            self.polls.clear();
        }
        let is_known = self.polls.iter().any(|poll| (poll.0, &poll.1) == (sight.instruction, &self.pending));
        if may_poll && !is_known {
            self.polls.push((sight.instruction, self.pending.clone()));
        }
        is_known
    }
}

pub fn keep(cpu: &mut Cpu, call: &Call<'_>, coverage: Coverage) -> Result<(Journal, Finish), Error> {
    let (code, mut sites) = (&cpu.code(call)?, Vec::new());
    let mut events = Vec::new();
    for (instruction, listed) in (0..).zip(&code.instructions) {
        let own = rewarp_isa::ptx::Instruction::parse(&listed.text)
            .events()
            .into_iter()
            .filter(|event| coverage.shared || !event.is_of_shared());
        let own: Vec<_> = (sites.len() as u32..).zip(own).collect();
        sites.extend(own.iter().map(|&(_, event)| EventSite { instruction, event }));
        events.push(own);
    }
    let pages = Mutex::new(Pages {
        journal: Journal::of_ptx(sites, SHARED_WINDOW),
        pending: Vec::new(),
        poller: (0, None),
        polls: Vec::new(),
    });
    let keeper = Keeper { code, coverage, events, pages, is_full: AtomicBool::new(false) };
    let options = Options { observer: Some(&keeper), cancel: Some(&keeper.is_full), ..Options::default() };
    let ending = cpu.run(call, options)?.ending;
    let mut journal = keeper.pages.into_inner().expect(NO_PANIC).journal;
    journal.is_cut_short = keeper.is_full.into_inner();
    // A run that was cancelled leaves the device fit for use.
    let finish = if journal.is_cut_short { Finish::Completed } else { finish(call, &ending) };
    Ok((journal, finish))
}

impl Keeper<'_> {
    fn enter(
        &self,
        journal: &mut Journal,
        sight: &Sight<'_>,
        site: u32,
        lanes: u32,
        barrier: u32,
        entries: &[Entry],
    ) {
        let Some(thread) = sight.threads().next().filter(|_| lanes != 0) else { return };
        if journal.slots() >= self.coverage.slots {
            return self.is_full.store(true, Ordering::Relaxed);
        }
        journal.push(site, [sight.block() as u32, thread / 32, lanes], barrier, entries);
    }

    /// A lane may make several accesses in one instruction, and has one entry in each record.
    fn enter_accesses(&self, pages: &mut Pages, sight: &Sight<'_>, site: u32, event: MemoryEvent) {
        let (wanted, is_bulk) = match event {
            MemoryEvent::Access { kind, semantics, .. } => (kind, semantics == AccessSemantics::Bulk),
            _ => (AccessKind::Atomic, false),
        };
        let first_thread = sight.threads().next().unwrap_or(0) / 32 * 32;
        let result = self.code.instructions[sight.instruction as usize].writes.first();
        let has_failed =
            |lane| result.is_some_and(|&it| sight.register(first_thread + lane, it, 0) == Some(0));
        let mut rounds: Vec<(u32, Vec<Entry>)> = Vec::new();
        for &(kind, lane, mut entry) in &pages.pending {
            let is_left_out = self.coverage.gaps_for(event).any(|gap| gap.contains(entry.address));
            if kind != wanted || is_left_out || event == MemoryEvent::Await && has_failed(lane) {
                continue;
            }
            if is_bulk {
                let signal = pages.pending.iter().find(|it| (it.0, it.1) == (AccessKind::Atomic, lane));
                entry.value = signal.map_or(0, |it| it.2.address as u32);
            }
            match rounds.iter_mut().find(|(lanes, _)| *lanes >> lane == 0) {
                Some((lanes, entries)) => {
                    *lanes |= 1 << lane;
                    entries.push(entry);
                }
                None => rounds.push((1 << lane, vec![entry])),
            }
        }
        for (lanes, entries) in rounds {
            self.enter(&mut pages.journal, sight, site, lanes, 0, &entries);
        }
    }
}

impl Observer for Keeper<'_> {
    fn watches_block(&self, block: u64) -> bool {
        block < self.coverage.head.into() || block >= self.coverage.tail.into()
    }

    fn watches(&self, instruction: u32) -> bool {
        !self.events[instruction as usize].is_empty()
    }

    fn see(&self, sight: &Sight<'_>) {
        if let Phase::Access(..) = sight.phase {
            return;
        }
        let pages = &mut *self.pages.lock().expect(NO_PANIC);
        if sight.phase == Phase::After && sight.lanes() != 0 && pages.is_repeat(sight) {
            return;
        }
        for &(site, event) in &self.events[sight.instruction as usize] {
            match (sight.phase, event) {
                (_, MemoryEvent::Arrive { .. }) | (Phase::After, MemoryEvent::Gather) => {}
                (Phase::After, _) if event.has_entries() => self.enter_accesses(pages, sight, site, event),
                (Phase::After, _) | (_, MemoryEvent::Gather) => {
                    self.enter(&mut pages.journal, sight, site, sight.lanes(), 0, &[])
                }
                _ => {}
            }
        }
        pages.pending.clear();
    }

    fn see_bytes(&self, sight: &Sight<'_>, space: Space, bytes: &[u8]) {
        let Phase::Access(kind, span) = sight.phase else { return };
        if span.len == 0 || space == Space::Shared && kind != AccessKind::Atomic && !self.coverage.shared {
            return;
        }
        let address = span.start + if space == Space::Shared { SHARED_WINDOW } else { 0 };
        let value =
            bytes.iter().fold(0_u32, |digest, &byte| (digest ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        let entry = Entry { address, value, len: span.len as u32 };
        self.pages.lock().expect(NO_PANIC).pending.push((kind, sight.lanes().trailing_zeros(), entry));
    }

    fn see_arrival(&self, sight: &Sight<'_>, barrier: u32) {
        if let Some(&(site, _)) = self.events[sight.instruction as usize].first() {
            self.enter(
                &mut self.pages.lock().expect(NO_PANIC).journal,
                sight,
                site,
                sight.lanes(),
                barrier,
                &[],
            );
        }
    }
}
