//! Takes one instruction apart: its modifiers, and its operands as rows and addresses.

use std::collections::HashMap;

use rewarp_image::ptx::{Body, Instruction, Operand, Space};

use super::format::{F64, Rounding};
use super::frame::{Frame, Home, SharedLayout};
use super::special;
use super::types::Type;
use crate::Caveat;
use crate::module::Loaded;
use crate::run::{Action, Address, CONSTANT, Context, Control, LANES, Op, Row, Source, Stop, Target, Window};

/// What the names in a function mean.
pub struct Scope<'a> {
    pub module: &'a Loaded,
    /// From a function's index in the module to that in the program.
    pub indices: &'a HashMap<usize, usize>,
    pub shared: &'a SharedLayout,
    pub body: &'a Body<'a>,
    pub frame: &'a Frame,
    pub function: usize,
    pub entry: u32,
}

/// Immediate values, each spread over a row. The first is zero.
pub struct Constants {
    pub rows: Vec<Row>,
    indices: HashMap<u32, u32>,
}

impl Constants {
    pub fn new() -> Constants {
        Constants { rows: vec![[0; LANES]], indices: HashMap::from([(0, 0)]) }
    }
}

pub struct Decoder<'a> {
    pub scope: &'a Scope<'a>,
    pub instruction: &'a Instruction<'a>,
    pub control: Control,
    pub writes: Vec<u32>,
    constants: &'a mut Constants,
    /// Those not yet understood.
    modifiers: Vec<&'a str>,
    actions: Vec<Action>,
    /// The next free scratch row. Scratch rows live for one instruction.
    rows: u32,
    caveats: u8,
}

impl<'a> Decoder<'a> {
    pub fn new(scope: &'a Scope<'a>, constants: &'a mut Constants, instruction: &'a Instruction<'a>) -> Self {
        Decoder {
            scope,
            instruction,
            control: Control::Next,
            writes: Vec::new(),
            constants,
            modifiers: instruction.modifiers.clone(),
            actions: Vec::new(),
            rows: scope.frame.rows,
            caveats: 0,
        }
    }

    pub fn finish(mut self, understood: bool) -> Op {
        let row = |operand: &Operand| self.register(operand).map(|(row, _)| row);
        let guard = self.instruction.guard.as_ref().map(|guard| match guard {
            Operand::Not(predicate) => row(predicate).map(|row| (row, !0)),
            predicate => row(predicate).map(|row| (row, 0)),
        });
        if !understood || !self.modifiers.is_empty() || guard == Some(None) {
            (self.control, self.actions, self.writes) = (Control::Unsupported, Vec::new(), Vec::new());
        }
        let (action, function) = (self.take_action(), self.scope.function as u32);
        let Decoder { control, caveats, writes, .. } = self;
        Op { action, control, guard: guard.flatten(), function, rank: 0, joins: false, caveats, writes }
    }

    pub fn rows(&self) -> u32 {
        self.rows
    }

    pub fn emit(&mut self, action: impl Fn(&mut Context) -> Result<(), Stop> + Send + Sync + 'static) {
        self.push(Box::new(action));
    }

    pub fn push(&mut self, action: Action) {
        self.actions.push(action);
    }

    /// All that was emitted so far, as one action.
    pub fn take_action(&mut self) -> Option<Action> {
        let mut actions = std::mem::take(&mut self.actions);
        match actions.len() {
            0 | 1 => actions.pop(),
            _ => Some(Box::new(move |context| actions.iter().try_for_each(|action| action(context)))),
        }
    }

    pub fn caveat(&mut self, caveat: Caveat) {
        self.caveats |= caveat.bit();
    }

    pub fn opcode(&self) -> &'a str {
        self.instruction.opcode
    }

    /// Takes the first modifier that has a meaning.
    pub fn take<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, found) = self.modifiers.iter().enumerate().find_map(|(i, m)| Some((i, meaning(m)?)))?;
        self.modifiers.remove(index);
        Some(found)
    }

    /// Takes the modifiers of caching and ordering. Returns whether the access is meant to communicate.
    /// One thread runs all of a launch's communicating blocks, so no order needs more than that.
    pub fn take_ordering(&mut self) -> bool {
        let strong =
            self.one_of(&["volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "cv"]).is_some();
        self.ignore(|modifier| {
            let hints =
                ["weak", "mmio", "nc", "ca", "cg", "cs", "lu", "wb", "wt", "cta", "cluster", "gpu", "sys"];
            hints.contains(&modifier) || modifier.starts_with("L1::") || modifier.starts_with("L2::")
        });
        strong
    }

    pub fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.take(|modifier| names.contains(&modifier).then_some(modifier))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    /// Takes modifiers that change nothing here.
    pub fn ignore(&mut self, harmless: impl Fn(&str) -> bool) {
        self.modifiers.retain(|modifier| !harmless(modifier));
    }

    pub fn take_type(&mut self) -> Option<Type> {
        self.take(Type::from_name)
    }

    pub fn take_integer(&mut self) -> Option<Type> {
        self.take_type().filter(|ty| ty.is_integer() && ty.bits >= 8 && ty.count == 1)
    }

    pub fn peek_type(&self) -> Option<Type> {
        self.modifiers.iter().find_map(|modifier| Type::from_name(modifier))
    }

    pub fn take_rounding(&mut self) -> Option<Rounding> {
        self.take(Rounding::from_name)
    }

    /// No instruction that runs sees another block's shared memory, so `::cluster` means the same as `::cta`.
    pub fn take_window(&mut self) -> Window {
        self.take(|modifier| Space::from_name(modifier).map(window)).unwrap_or(Window::Generic)
    }

    pub fn operands(&self) -> &'a [Operand<'a>] {
        &self.instruction.operands
    }

    pub fn operand(&self, index: usize) -> Option<&'a Operand<'a>> {
        self.operands().get(index)
    }

    /// The first row of a register, and how many it has.
    pub fn register(&self, operand: &Operand) -> Option<(u32, u32)> {
        let Operand::Register(index) = operand else { return None };
        let (row, bits) = self.scope.frame.registers[*index as usize];
        Some((row, bits.div_ceil(32).into()))
    }

    /// Like [`Decoder::register`], for one that the instruction writes.
    pub fn written(&mut self, operand: &Operand) -> Option<(u32, u32)> {
        if let Operand::Register(index) = operand {
            self.writes.push(*index);
        }
        self.register(operand).or((*operand == Operand::Sink).then_some((Target::DISCARD, 1)))
    }

    pub fn scratch(&mut self) -> Target {
        self.rows += 1;
        Target::row(self.rows - 1)
    }

    pub fn wide_scratch(&mut self) -> Target {
        Target { low: self.scratch().low, high: self.scratch().low }
    }

    pub fn constant(&mut self, value: u64) -> Source {
        let Constants { rows, indices } = &mut *self.constants;
        let [low, high] = [value as u32, (value >> 32) as u32].map(|word| {
            CONSTANT
                | *indices.entry(word).or_insert_with(|| {
                    rows.push([word; LANES]);
                    rows.len() as u32 - 1
                })
        });
        Source { low, high }
    }

    pub fn target_of(&mut self, operand: &Operand) -> Option<Target> {
        match (operand, self.register(operand)) {
            (Operand::Vector(only), _) if only.len() == 1 => self.target_of(&only[0]),
            (_, Some((low, 2..))) => self.written(operand).map(|_| Target { low, high: low + 1 }),
            _ => self.written(operand).map(|(row, _)| Target::row(row)),
        }
    }

    /// The first operand.
    pub fn target(&mut self) -> Option<Target> {
        self.target_of(self.operand(0)?)
    }

    /// The first operand, `d` or `d|p`.
    pub fn target_pair(&mut self) -> Option<(Target, Option<Target>)> {
        match self.operand(0)? {
            Operand::Pair(pair) => Some((self.target_of(&pair[0])?, Some(self.target_of(&pair[1])?))),
            _ => Some((self.target()?, None)),
        }
    }

    pub fn source_of(&mut self, operand: &Operand, ty: Type) -> Option<Source> {
        let source = match operand {
            Operand::Register(_) => {
                let (low, rows) = self.register(operand)?;
                if rows > 1 { Source { low, high: low + 1 } } else { Source::row(low) }
            }
            Operand::Vector(only) if only.len() == 1 => self.source_of(&only[0], ty)?,
            Operand::Integer(value) if ty == Type::PRED => self.constant((*value != 0).into()),
            Operand::Integer(value) => match ty.format().filter(|_| ty.bits >= 32) {
                Some(format) => self.constant(format.round(*value as f64, Rounding::Nearest)),
                None => self.constant(*value as u64),
            },
            Operand::Single(bits) if ty.format() == Some(F64) => {
                self.constant(f64::from(f32::from_bits(*bits)).to_bits())
            }
            Operand::Single(bits) => self.constant((*bits).into()),
            Operand::Double(value) if ty.bits == 64 => self.constant(value.to_bits()),
            Operand::Double(value) => {
                self.constant(ty.format().or(Type::F32.format())?.round(*value, Rounding::Nearest))
            }
            Operand::Not(predicate) => {
                let (predicate, negated) = (self.source_of(predicate, ty)?, self.scratch());
                self.words(negated, [predicate], |[p]| p ^ 1);
                negated.into()
            }
            Operand::Offset(base, offset) => {
                let (base, offset, sum) =
                    (self.source_of(base, Type::B64)?, self.constant(*offset as u64), self.wide_scratch());
                self.scalar(sum, [base, offset], |[a, b]| a.wrapping_add(b));
                sum.into()
            }
            _ => match self.home(operand) {
                Some((_, Home::Fixed(address))) => self.constant(address),
                Some((_, Home::Stack(offset))) => {
                    self.uniform(move |context| u64::from(context.stack) + offset)
                }
                None => special::read(self, operand)?,
            },
        };
        Some(if ty.width() > 32 { source } else { Source::row(source.low) })
    }

    pub fn source(&mut self, index: usize, ty: Type) -> Option<Source> {
        self.source_of(self.operand(index)?, ty)
    }

    /// All the operands after the first, which must be as many as the types.
    pub fn typed_sources<const N: usize>(&mut self, types: [Type; N]) -> Option<[Source; N]> {
        let operands = self.operands().get(1..).filter(|operands| operands.len() == N)?;
        let sources = operands.iter().zip(types).map(|(operand, ty)| self.source_of(operand, ty));
        sources.collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    pub fn sources<const N: usize>(&mut self, ty: Type) -> Option<[Source; N]> {
        self.typed_sources([ty; N])
    }

    /// A value that is the same for all lanes, but not known until the instruction runs.
    pub fn uniform(&mut self, value: impl Fn(&Context) -> u64 + Send + Sync + 'static) -> Source {
        let target = self.wide_scratch();
        self.emit(move |context| {
            let value = value(context);
            context.set_row(target.low, &[value as u32; LANES]);
            context.set_row(target.high, &[(value >> 32) as u32; LANES]);
            Ok(())
        });
        target.into()
    }

    /// The space and the address of a variable.
    pub fn home(&self, operand: &Operand) -> Option<(Window, Home)> {
        let Scope { module, shared, body, frame, function, .. } = self.scope;
        let (space, home, in_shared) = match operand {
            Operand::Variable(index) => {
                let in_shared = shared.of_functions.get(&(*function, *index as usize));
                (body.variables[*index as usize].space, frame.homes.get(index).copied(), in_shared)
            }
            Operand::Symbol(name) => {
                let &(index, address) = module.variables.get(*name)?;
                (module.ptx.variables[index].space, address.map(Home::Fixed), shared.of_module.get(&index))
            }
            _ => return None,
        };
        match space {
            Space::Shared => Some((Window::Shared, Home::Fixed(*in_shared.unwrap_or(&shared.dynamic_start)))),
            _ => Some((window(space), home?)),
        }
    }

    pub fn address(&mut self, index: usize, window: Window) -> Option<Address> {
        let Operand::Address(base, offset) = self.operand(index)? else { return None };
        let fixed = |window, start: u64, in_frame| Address {
            window,
            base: None,
            offset: start.wrapping_add_signed(*offset),
            in_frame,
        };
        // A variable is in its own space even when the instruction names none.
        Some(match (self.home(base), &**base) {
            (Some((window, Home::Fixed(start))), _) => fixed(window, start, false),
            (Some((window, Home::Stack(start))), _) => fixed(window, start, true),
            (None, Operand::Integer(start)) => fixed(window, *start as u64, false),
            (None, Operand::Register(_)) => {
                Address { base: Some(self.source_of(base, Type::B64)?), ..fixed(window, 0, false) }
            }
            _ => return None,
        })
    }
}

fn window(space: Space) -> Window {
    match space {
        Space::Shared => Window::Shared,
        Space::Local => Window::Local,
        Space::Param => Window::Param,
        Space::Global | Space::Const | Space::Register => Window::Global,
    }
}
