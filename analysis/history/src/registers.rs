//! What a thread's registers held. A register is an index into the code's list of them.

use rewarp_trace::history::Form;

use crate::Timeline;

#[derive(Clone, Copy)]
pub struct Write {
    pub step: u32,
    pub bits: u16,
    /// `u16::MAX` for one of its instruction's `clobbers`.
    slot: u16,
    /// Where it is in the thread's values; past their end if the history does not have it.
    first_word: u32,
}

impl Write {
    /// Which of its instruction's `writes` it is. `None` for one of its `clobbers`, whose value is not logged.
    pub fn slot(self) -> Option<u16> {
        Some(self.slot).filter(|&slot| slot != u16::MAX)
    }
}

impl<'a> Timeline<'a> {
    /// In order of step. They include those of steps whose guard was false, which log the old value.
    pub fn writes(self, register: u32) -> &'a [Write] {
        let Some(&number) = self.program.register_aliases.get(register as usize) else { return &[] };
        &self.indices.writes.get_or_init(|| self.index_writes())[number as usize]
    }

    fn index_writes(self) -> Vec<Vec<Write>> {
        let (registers, numbers) = (&self.program.code().registers, &self.program.register_aliases);
        let (mut writes, mut next_word) = (vec![Vec::new(); registers.len()], 0u32);
        for step in 0..self.len() {
            let mut add = |register: u32, slot, first_word| {
                let write = Write { step, bits: registers[register as usize].bits, slot, first_word };
                writes[numbers[register as usize] as usize].push(write);
            };
            let instruction = self.instruction(step);
            instruction.clobbers.iter().for_each(|&register| add(register, u16::MAX, u32::MAX));
            for (slot, &register) in (0..u16::MAX).zip(&instruction.writes) {
                add(register, slot, next_word);
                next_word = next_word.saturating_add(registers[register as usize].words() as u32);
            }
        }
        writes
    }

    /// Latest first.
    fn writes_before(self, register: u32, step: u32) -> impl Iterator<Item = Write> + use<'a> {
        let writes = self.writes(register);
        writes[..writes.partition_point(|write| write.step < step)].iter().rev().copied()
    }

    /// The earlier writes by the activation that this step is in, latest first.
    pub fn own_writes(self, register: u32, step: u32) -> impl Iterator<Item = Write> + use<'a> {
        let activation = self.activation(step);
        self.writes_before(register, step)
            .take_while(move |write| write.step >= activation.start)
            .filter(move |write| self.activation(write.step) == activation)
    }

    /// The earlier writes that this step can see, latest first. In PTX each call has registers of its own.
    pub fn visible_writes(self, register: u32, step: u32) -> impl Iterator<Item = Write> + use<'a> {
        let is_ptx = self.program.code().form == Form::Ptx;
        let own = is_ptx.then(|| self.own_writes(register, step));
        let all = (!is_ptx).then(|| self.writes_before(register, step));
        own.into_iter().flatten().chain(all.into_iter().flatten())
    }

    /// What a register holds at this step, if the history has it.
    pub fn value(self, register: u32, step: u32) -> Option<u128> {
        self.written(self.visible_writes(register, step).next()?)
    }

    /// The local address at which the stack variables of this step's function begin. `depot` is as in
    /// [`rewarp_image::debug::Location::Stack`].
    pub fn stack_variables(self, depot: i64, step: u32) -> Option<u64> {
        if self.program.code().form == Form::Ptx {
            return Some(self.value(*self.program.register_numbers.get("%SPL")?, step)? as u64);
        }
        // A kernel begins by loading it.
        let pointer = self.program.stack_pointer()?;
        let on_entry = self.writes_before(pointer, self.activation(step).start).next();
        let write = on_entry.or(self.writes(pointer).first().copied())?;
        Some((self.written(write)? as u64).wrapping_add_signed(depot))
    }

    /// What this step wrote to a register.
    pub fn result(self, register: u32, step: u32) -> Option<u128> {
        self.written(self.writes_before(register, step + 1).next().filter(|write| write.step == step)?)
    }

    pub fn written(self, write: Write) -> Option<u128> {
        let rest = self.thread.values.get(write.first_word as usize..)?;
        let words = rest.get(..usize::from(write.bits).div_ceil(32))?;
        let value = words.iter().rfold(0, |high, &word| high << 32 | u128::from(word));
        Some(value & !u128::MAX.unbounded_shl(write.bits.into()))
    }
}
