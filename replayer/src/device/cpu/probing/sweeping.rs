//! Sweeps on the emulator.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Mutex;

use rewarp_emulator::{Observer, Options, Phase, Sight};
use rewarp_probes::{Flags, Moment, Search, Tap, Test, Word};
use rewarp_trace::history::Code;
use rewarp_trace::{KernelId, Trace};

use super::{Cpu, NO_PANIC, finish};
use crate::Error;
use crate::device::sweeping::with_idle_call;
use crate::device::{Call, Finish, Probing, Sweeping};

/// For each kernel, its latest search and the taps of each instruction.
pub type Armed = HashMap<KernelId, (Rc<Search>, Rc<[Vec<u32>]>)>;

impl Sweeping for Cpu {
    fn launch_flagging(
        &mut self,
        call: &Call<'_>,
        search: &Rc<Search>,
    ) -> Result<(Option<Flags>, Finish), Error> {
        let known = self.armed.get(&call.launch.kernel).filter(|(known, _)| known == search);
        let table = match known {
            Some((_, table)) => table.clone(),
            None => taps_by_instruction(search, &self.code(call)?)?.into(),
        };
        self.armed.insert(call.launch.kernel, (search.clone(), table.clone()));
        let flagger = Flagger { taps: &search.taps, table: &table, flags: Mutex::default() };
        let report = self.run(call, Options { observer: Some(&flagger), ..Options::default() })?;
        Ok((Some(flagger.flags.into_inner().expect(NO_PANIC)), finish(call, &report.ending)))
    }

    fn listing(&mut self, trace: &Trace, kernel: KernelId) -> Result<Code, Error> {
        with_idle_call(trace, kernel, |call| self.code(call))
    }
}

/// An instruction that is watched runs slowly, so those that cannot make a watched access are left out.
fn taps_by_instruction(search: &Search, code: &Code) -> Result<Vec<Vec<u32>>, Error> {
    let mut table = search.taps_by_instruction(code)?;
    for (taps, instruction) in table.iter_mut().zip(&code.instructions) {
        let instruction = rewarp_isa::ptx::Instruction::parse(&instruction.text);
        let may_access = instruction.may_access_memory();
        taps.retain(|&number| match search.taps[number as usize].moment {
            Moment::Access { reads, .. } => may_access && (reads || !instruction.is_load()),
            _ => true,
        });
    }
    Ok(table)
}

struct Flagger<'a> {
    taps: &'a [Tap],
    table: &'a [Vec<u32>],
    flags: Mutex<Flags>,
}

fn holds(test: &Test, sight: &Sight<'_>, thread: u32) -> Option<bool> {
    let word = |word| match word {
        Word::Register { index, word } => sight.register(thread, index, word).map(u64::from),
        _ => None,
    };
    Some(test.holds(test.high.map_or(Some(0), word)? << 32 | word(test.low)?))
}

impl Observer for Flagger<'_> {
    fn watches_block(&self, _: u64) -> bool {
        true
    }

    fn watches(&self, instruction: u32) -> bool {
        !self.table[instruction as usize].is_empty()
    }

    fn see(&self, sight: &Sight<'_>) {
        for tap in self.table[sight.instruction as usize].iter().map(|&number| &self.taps[number as usize]) {
            let applies = match sight.phase {
                Phase::Before => tap.moment == Moment::Before,
                Phase::Access(kind, span) => {
                    tap.moment.watched(kind).and_then(|it| it.intersection(span)).is_some()
                }
                Phase::After => tap.moment == Moment::After,
            };
            // A test that cannot be made must not hide a launch.
            let passes = |thread| tap.tests.iter().all(|test| holds(test, sight, thread) != Some(false));
            if applies && sight.threads().any(passes) {
                let flags = &mut *self.flags.lock().expect(NO_PANIC);
                *(if sight.phase == Phase::After { &mut flags.after } else { &mut flags.before }) = true;
            }
        }
    }
}
