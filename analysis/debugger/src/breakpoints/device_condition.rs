//! A condition as a search can answer it: tests that the device makes itself, and words that it logs so that the
//! rest can be evaluated here. What a search cannot get is unknown, and a thread whose condition is unknown may hit.

use rewarp_image::debug::{Encoding, Location, Storage, Type, Variable};
use rewarp_replayer::{Hit, Tap, Test, Word};
use rewarp_trace::history::{Form, Windows};
use rewarp_trace::{Dim3, Launch, Span, SpanSet};

use crate::error::Result;
use crate::expression::{Bindings, Environment, Evaluator, Expression, Values};
use crate::history::memory::Outside;
use crate::history::program::Program;
use crate::unknown::{Byte, Unknown};
use crate::values::source::{Index, ValueSource};
use crate::values::value::{self, Area, Content, Number, Value};

/// Which register holds a variable can depend on the path taken, so each combination gets a plan, up to this many.
const MAX_PLANS: usize = 16;
/// Each variable has this many bytes of [`Area::Sampled`].
const SLOT: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub names: Environment<'a>,
    pub launch: &'a Launch,
    pub instruction: u32,
}

impl<'a> Site<'a> {
    /// With the names of the function at this level of the instruction.
    pub fn new(
        program: &'a Program,
        values: &'a Values,
        launch: &'a Launch,
        (instruction, level): (u32, usize),
    ) -> Self {
        let names = Environment::new(program, &program.places(instruction)[level].scopes, values);
        Site { names, launch, instruction }
    }
}

pub(crate) struct Plan {
    pub tests: Vec<Test>,
    pub log: Vec<Word>,
    condition: Expression,
    bindings: Bindings,
    slots: Vec<Slot>,
}

#[derive(Clone)]
enum Slot {
    Words(Vec<Word>),
    Stack { base: u32, offset: i64 },
}

struct Sample<'a> {
    site: Site<'a>,
    outside: &'a mut dyn Outside,
    mode: Mode<'a>,
}

enum Mode<'a> {
    /// No thread's values are known yet. `choice` picks among the locations, a digit for each variable.
    Planning { slots: Vec<Slot>, log: Vec<Word>, choice: usize, choices: usize },
    /// `read` collects the global memory that is read; with none, all of it is unknown.
    Judging { plan: &'a Plan, hit: &'a Hit, read: Option<&'a mut SpanSet> },
}

fn word_at(slots: &[Slot], address: u64) -> Option<(Word, u64)> {
    match slots.get((address / SLOT) as usize)? {
        Slot::Words(words) => Some((*words.get((address % SLOT / 4) as usize)?, address % 4)),
        &Slot::Stack { base, offset } => {
            let offset = i32::try_from(offset.checked_add((address % SLOT) as i64)?).ok()?;
            Some((Word::Local { base, offset: offset & !3 }, (offset & 3) as u64))
        }
    }
}

impl Plan {
    /// `None` if there would be too many.
    pub fn all(condition: &Expression, site: Site, outside: &mut dyn Outside) -> Result<Option<Vec<Plan>>> {
        let (first, count) = Plan::new(condition, site, outside, 0)?;
        if count > MAX_PLANS {
            return Ok(None);
        }
        let others = (1..count).map(|choice| Ok(Plan::new(condition, site, outside, choice)?.0));
        [Ok(first)].into_iter().chain(others).collect::<Result<_>>().map(Some)
    }

    fn new(
        condition: &Expression,
        site: Site,
        outside: &mut dyn Outside,
        choice: usize,
    ) -> Result<(Plan, usize)> {
        let mode = Mode::Planning { slots: Vec::new(), log: Vec::new(), choice, choices: 1 };
        let mut sample = Sample { site, outside, mode };
        let mut evaluator = Evaluator::new(&mut sample, site.names);
        let _ = evaluator.holds(condition)?;
        let mut ranges = Vec::new();
        find_ranges(condition, &mut evaluator, &mut ranges);
        let bindings = evaluator.used;
        let Mode::Planning { slots, log, choices, .. } = sample.mode else {
            unreachable!("the mode never changes")
        };
        let tests = ranges.into_iter().filter_map(|(address, size, first, last)| {
            let aligned =
                |address| word_at(&slots, address).filter(|&(_, byte)| byte == 0).map(|(word, _)| word);
            let high = if size == 8 { Some(aligned(address + 4)?) } else { None };
            let mask = u64::MAX >> (64 - 8 * size);
            let [first, last] = [first, last].map(|bound| bound as u64 & mask);
            Some(Test { low: aligned(address)?, high, mask, first, last })
        });
        Ok((Plan { tests: tests.collect(), log, condition: condition.clone(), bindings, slots }, choices))
    }

    pub fn may_hold(
        &self,
        site: Site,
        hit: &Hit,
        outside: &mut dyn Outside,
        read: Option<&mut SpanSet>,
    ) -> bool {
        let mut sample = Sample { site, outside, mode: Mode::Judging { plan: self, hit, read } };
        let mut evaluator = Evaluator::new(&mut sample, Environment { fixed: &self.bindings, ..site.names });
        !matches!(evaluator.holds(&self.condition), Ok(Ok(false)))
    }
}

/// The address and size of a sampled integer, and the first and last value that it may have.
type Range = (u64, u32, i128, i128);

/// Of the parts that must all hold, those that compare a thread's integer with one that is the same for all.
fn find_ranges(condition: &Expression, evaluator: &mut Evaluator, ranges: &mut Vec<Range>) {
    let Expression::Binary(sign, operands) = condition else { return };
    if *sign == "&&" {
        return operands.iter().for_each(|operand| find_ranges(operand, evaluator, ranges));
    }
    let (Ok(left), Ok(right)) = (evaluator.evaluate(&operands[0]), evaluator.evaluate(&operands[1])) else {
        return;
    };
    let mirrored = sign.replace('<', "(").replace('>', "<").replace('(', ">");
    ranges
        .extend(range(evaluator, &left, sign, &right).or_else(|| range(evaluator, &right, &mirrored, &left)));
}

fn range(evaluator: &mut Evaluator, own: &Value, sign: &str, common: &Value) -> Option<Range> {
    let Content::At(Area::Sampled, address) = own.content else { return None };
    let (scalar, other) = (value::scalar_of(&own.ty)?, value::scalar_of(&common.ty)?);
    let Number::Integer(bound) = Number::decode(&other, evaluator.bits(common).ok()?) else { return None };
    let width = Some(u32::from(scalar.size) * 8).filter(|&width| width <= 64)?;
    let (min, max) = match scalar.encoding {
        // C would compare as unsigned, which puts the negative values last.
        Encoding::Signed if other.encoding == Encoding::Unsigned && !["==", "!="].contains(&sign) => {
            return None;
        }
        Encoding::Signed => (-1i128 << (width - 1), (1 << (width - 1)) - 1),
        Encoding::Unsigned => (0, (1 << width) - 1),
        _ => return None,
    };
    let (first, last) = match sign {
        _ if !(min..=max).contains(&bound) => return None,
        "==" => (bound, bound),
        "!=" => (bound + 1, bound - 1),
        "<" if bound > min => (min, bound - 1),
        "<=" => (min, bound),
        ">" if bound < max => (bound + 1, max),
        ">=" => (bound, max),
        _ => return None,
    };
    Some((address, width / 8, first, last))
}

impl Sample<'_> {
    fn place(&mut self, slot: Option<Slot>, ty: &Type) -> Value {
        let (Mode::Planning { slots, .. }, Some(slot)) = (&mut self.mode, slot) else {
            return Value::unknown(ty, Unknown::NotLogged);
        };
        slots.push(slot);
        Value { ty: ty.clone(), content: Content::At(Area::Sampled, (slots.len() as u64 - 1) * SLOT) }
    }

    /// In PTX, each function has registers of its own by the same names. Those that it writes are its own.
    fn register_index(&self, name: &str) -> Option<u32> {
        let program = self.site.names.program;
        let (code, function) = (program.code(), program.instruction(self.site.instruction).function);
        if code.form != Form::Ptx {
            return program.register_numbers.get(name).copied().filter(|_| name.starts_with('R'));
        }
        let own = code.instructions.iter().filter(|instruction| instruction.function == function);
        own.flat_map(|it| &it.writes).copied().find(|&index| code.registers[index as usize].name == name)
    }

    fn whole_register(&self, name: &str) -> Option<Slot> {
        let index = self.register_index(name)?;
        let words = 0..self.site.names.program.code().registers[index as usize].words().min(4) as u8;
        Some(Slot::Words(words.map(|word| Word::Register { index, word }).collect()))
    }

    fn slot(&self, location: &Location, ty: &Type) -> Option<Slot> {
        let (program, at) = (self.site.names.program, self.site.instruction);
        let here = program.instruction(at);
        match (location, program.code().form) {
            (Location::Register(name), Form::Ptx) => self.whole_register(name),
            (Location::Register(name), _) => {
                let homes = program.homes(at, name);
                let words = (0..ty.size().div_ceil(4).min(4) as u32).map(|word| {
                    // A home begins at the instruction that writes it.
                    let mut live = homes.iter().filter(|it| {
                        it.word == word && (it.offsets.start + 1..=it.offsets.end).contains(&here.offset)
                    });
                    let storage = &live.next()?.storage;
                    let Storage::Register { name, shift: 0 } = storage else { return None };
                    let index =
                        self.register_index(name).filter(|_| live.all(|other| other.storage == *storage))?;
                    Some(Word::Register { index, word: 0 })
                });
                words.collect::<Option<_>>().map(Slot::Words)
            }
            (&Location::Stack { offset, .. }, Form::Ptx) => {
                Some(Slot::Stack { base: self.register_index("%SPL")?, offset: offset.try_into().ok()? })
            }
            (&Location::Stack { depot, offset }, _) => {
                let own = (0..at).filter(|&index| program.instruction(index).function == here.function);
                let mut changes = own.filter_map(|index| match program.decoded(index) {
                    rewarp_isa::Instruction::Sass(instruction) => instruction.stack_change(),
                    rewarp_isa::Instruction::Ptx(_) => None,
                });
                let (first, None) = (changes.next()?, changes.next()) else { return None };
                let offset = depot.checked_add_unsigned(first?.checked_add(offset)?)?;
                Some(Slot::Stack { base: self.register_index("R1")?, offset })
            }
            _ => None,
        }
    }

    fn sampled(&mut self, address: u64) -> Option<u8> {
        let axis = |Dim3 { x, y, z }: Dim3, axis: u8| [x, y, z][usize::from(axis)];
        match &mut self.mode {
            Mode::Planning { slots, log, .. } => {
                let (word, _) = word_at(slots, address)?;
                let is_index = matches!(word, Word::ThreadIndex(_) | Word::BlockIndex(_));
                log.extend((!is_index && !log.contains(&word) && log.len() < Tap::MAX_WORDS).then_some(word));
                None
            }
            Mode::Judging { plan, hit, .. } => {
                let (word, byte) = word_at(&plan.slots, address)?;
                let bits = match word {
                    Word::ThreadIndex(it) => axis(hit.thread, it),
                    Word::BlockIndex(it) => axis(hit.block, it),
                    _ => *hit.words.get(plan.log.iter().position(|logged| *logged == word)?)?,
                };
                Some(bits.to_le_bytes()[byte as usize])
            }
        }
    }
}

impl ValueSource for Sample<'_> {
    fn launch(&self) -> &Launch {
        self.site.launch
    }

    fn outside(&mut self) -> &mut dyn Outside {
        self.outside
    }

    fn windows(&self) -> Option<Windows> {
        None
    }

    fn instruction(&self) -> u32 {
        self.site.instruction
    }

    fn index(&mut self, index: Index) -> Value {
        let word = if index == Index::Thread { Word::ThreadIndex } else { Word::BlockIndex };
        self.place(Some(Slot::Words((0..3).map(word).collect())), &Type::uint3())
    }

    fn variable(&mut self, variable: &Variable) -> Value {
        let (program, ty) = (self.site.names.program, &variable.ty);
        let is_usable = |location: &Location| {
            self.slot(location, ty).is_some() || program.fixed_content(location, ty).is_ok()
        };
        let offset = program.instruction(self.site.instruction).offset;
        let listed = variable.locations.iter().find(|(offsets, _)| offsets.contains(&offset));
        let mut locations: Vec<_> =
            listed.map(|(_, location)| location).filter(|it| is_usable(it)).into_iter().collect();
        for (_, location) in &variable.locations {
            if !locations.is_empty() && !locations.contains(&location) && is_usable(location) {
                locations.push(location);
            }
        }
        let (Mode::Planning { choice, choices, .. }, count @ 1..) = (&mut self.mode, locations.len()) else {
            return Value::unknown(ty, Unknown::NotLogged);
        };
        let location = locations[*choice % count];
        (*choice, *choices) = (*choice / count, choices.saturating_mul(count));
        match program.fixed_content(location, ty) {
            Ok(content) => Value { ty: ty.clone(), content },
            Err(_) => self.place(self.slot(location, ty), ty),
        }
    }

    fn register(&mut self, name: &str, ty: Type) -> Value {
        self.place(self.whole_register(name), &ty)
    }

    fn read(&mut self, area: Area, span: Span) -> Vec<Byte> {
        let bytes = match (area, &mut self.mode) {
            (Area::Sampled, _) => {
                return (span.start..span.end())
                    .map(|it| self.sampled(it).ok_or(Unknown::NotLogged))
                    .collect();
            }
            (Area::Constant, Mode::Judging { .. }) => self.outside.before(span).ok(),
            (Area::Global, Mode::Judging { read: Some(read), .. }) => {
                self.outside.before(span).ok().inspect(|_| read.insert(span))
            }
            _ => None,
        };
        let Some(bytes) = bytes else { return vec![Err(Unknown::NotLogged); span.len as usize] };
        bytes.into_iter().map(Ok).collect()
    }
}
