//! The value of an expression in one frame. What depends on an unknown value is unknown for the same reason.

use std::collections::VecDeque;

use rewarp_image::debug::{Type, Variable, Window};
use rewarp_trace::history::Space;
use rewarp_trace::{Dim3, Span};

use super::arithmetic::{self, Operand};
use super::syntax::Expression;
use crate::breakpoint::ends_with_part;
use crate::error::{Error, Result};
use crate::format::{self, Format};
use crate::memory::Memory;
use crate::timeline::{Point, Timeline};
use crate::value::{self, Area, Byte, Content, Doubt, Number, Unknown, Value, float_type, integer_type};

/// More than any block's shared memory. Of a larger value, only the start is shown.
const MAX_READ: u64 = 256 << 10;
const MAX_BASE_CLASSES: usize = 1000;

pub(crate) struct Evaluator<'a> {
    pub memory: Memory<'a>,
    pub frame: Point,
    /// `$1`, `$2` and so on.
    pub earlier: &'a [Value],
}

fn wrong_type(action: &'static str, ty: &Type) -> Error {
    Error::WrongType { action, ty: ty.to_string() }
}

impl<'a> Evaluator<'a> {
    fn timeline(&self) -> Timeline<'a> {
        self.memory.timeline
    }

    /// The value with its bytes read, so that it no longer depends on the position, and its text.
    pub fn show(&mut self, value: Value, format: Format) -> (Value, String) {
        let value = match value.ty {
            Type::Array { count: 0, .. } => self.decayed(value.clone()).unwrap_or(value),
            _ => value,
        };
        let bytes = self.bytes(&value);
        let text = match value.content {
            Content::Unknown(why) => format!("<{why}>"),
            _ => format::render(&self.timeline().block.info, &value.ty, &bytes, format),
        };
        (Value { ty: value.ty, content: Content::Bytes(bytes) }, text)
    }

    pub fn evaluate(&mut self, expression: &Expression) -> Result<Value> {
        let value = match expression {
            Expression::Literal(value) => value.clone(),
            Expression::Name(name) => self.named(name)?,
            Expression::Dollar(name) => self.dollar(name)?,
            Expression::Member(whole, name) => {
                let whole = self.evaluate(whole)?;
                self.member(whole, name)?
            }
            Expression::Index(operands) => {
                let (whole, index) = (self.evaluate(&operands[0])?, self.evaluate(&operands[1])?);
                self.element(whole, &index)?
            }
            Expression::Unary(sign, operand) => match (*sign, self.evaluate(operand)?) {
                ("*", pointer) => self.element(pointer, &Value::from_bits(int(), Ok(0)))?,
                ("&", value) => self.address_of(value)?,
                (sign, value) => arithmetic::unary(sign, &self.operand(&value)?)?,
            },
            Expression::Binary(sign @ ("&&" | "||"), operands) => {
                let mut holds = Ok(*sign == "&&");
                for operand in operands.iter() {
                    if holds == Ok(*sign == "&&") {
                        let value = self.evaluate(operand)?;
                        holds = self.operand(&value)?.is_true();
                    }
                }
                arithmetic::truth(holds)
            }
            Expression::Binary(sign, operands) => {
                let (left, right) = (self.evaluate(&operands[0])?, self.evaluate(&operands[1])?);
                self.binary(sign, self.decayed(left)?, self.decayed(right)?)?
            }
        };
        Ok(self.referent(value))
    }

    pub fn variable(&mut self, variable: &Variable) -> Value {
        if self.timeline().may_be_outdated(variable, self.frame.step) {
            self.memory.doubt(Doubt::UnlistedAssignment);
        }
        self.referent(self.timeline().variable(variable, self.frame.step))
    }

    fn bytes(&mut self, value: &Value) -> Vec<Byte> {
        let len = value.ty.size().min(MAX_READ);
        let (area, span) = match &value.content {
            Content::Bytes(bytes) => return bytes.clone(),
            Content::Unknown(why) => return vec![Err(*why); len as usize],
            Content::At(area, address) => (area, Span::new(*address, len)),
        };
        match *area {
            Area::Global => self.memory.common(Space::Global, span),
            Area::Shared => self.memory.common(Space::Shared, span),
            Area::Constant => self.memory.constant(span),
            Area::Local { since } => self.memory.local(span, since),
            Area::Parameters => {
                let parameters = &self.timeline().block.launch.parameters;
                let byte = |address| parameters.get(address as usize).copied().ok_or(Unknown::Unreadable);
                (span.start..span.end()).map(byte).collect()
            }
        }
    }

    fn bits(&mut self, value: &Value) -> Result<u128, Unknown> {
        value::bits(&self.bytes(value), value.ty.size())
    }

    fn operand(&mut self, value: &Value) -> Result<Operand> {
        let scalar = value::scalar_of(&value.ty).ok_or_else(|| wrong_type("compute with", &value.ty))?;
        Ok(Operand { number: self.bits(value).map(|bits| Number::decode(&scalar, bits)), scalar })
    }

    fn named(&mut self, name: &str) -> Result<Value> {
        let (timeline, block) = (self.timeline(), self.timeline().block);
        let scopes = &timeline.place(self.frame).scopes;
        let local = |name: &str| {
            scopes
                .iter()
                .flat_map(|&scope| block.info.variables(scope))
                .rfind(|variable| variable.name == name)
        };
        if let Some(variable) = local(name) {
            return Ok(self.variable(variable));
        }
        if let Some(this) = local("this").map(|this| self.variable(this))
            && let Ok(member) = self.member(this, name)
        {
            return Ok(member);
        }
        let (name, variables) = (name.trim_start_matches("::"), block.info.module_variables());
        let in_namespace = || variables.iter().find(|variable| ends_with_part(&variable.name, name, "::"));
        let index = match name {
            "threadIdx" => block.launch.block.index_of(timeline.rank as u64),
            "blockIdx" => block.capture.block,
            "blockDim" => block.launch.block,
            "gridDim" => block.launch.grid,
            "warpSize" => return Ok(Value::from_bits(int(), Ok(32))),
            "true" | "false" => return Ok(arithmetic::truth(Ok(name == "true"))),
            _ => match variables.iter().find(|variable| variable.name == name).or_else(in_namespace) {
                Some(variable) => return Ok(self.variable(variable)),
                None if let Some(enumerator) = self.enumerator(name) => return Ok(enumerator),
                None if scopes.is_empty() => return Err(Error::NoVariables),
                None => return Err(Error::NoSuchVariable(name.to_owned())),
            },
        };
        let Dim3 { x, y, z } = index;
        Ok(Value::from_bits(Type::uint3(), Ok(u128::from(z) << 64 | u128::from(y) << 32 | u128::from(x))))
    }

    fn enumerator(&self, name: &str) -> Option<Value> {
        self.timeline().block.info.enumerations().iter().find_map(|enumeration| {
            let (_, value) =
                enumeration.enumerators.iter().find(|(known, _)| ends_with_part(known, name, "::"))?;
            Some(Value::from_bits(Type::Enumeration(enumeration.clone()), Ok(*value as u128)))
        })
    }

    fn dollar(&mut self, name: &str) -> Result<Value> {
        let timeline = self.timeline();
        if let Some(number) =
            if name.is_empty() { Some(self.earlier.len().max(1)) } else { name.parse().ok() }
        {
            let value = usize::checked_sub(number, 1).and_then(|index| self.earlier.get(index));
            return value.cloned().ok_or(Error::NoSuchValue(number));
        }
        if name == "pc" {
            let offset = timeline.instruction(self.frame.step).offset;
            return Ok(Value::from_bits(Type::pointer_to(Type::Void), Ok(offset.into())));
        }
        let register = timeline.block.find_register(name)?;
        let size = register.bits.div_ceil(8).clamp(1, 16) as u8;
        // nvcc's names are the only sign of a PTX register's type that a history has.
        let is_float = register.name.starts_with("%f") && [4, 8].contains(&size);
        let scalar =
            if is_float { float_type(size) } else { integer_type(if size == 1 { 4 } else { size }, true) };
        Ok(Value::from_bits(Type::Scalar(scalar), timeline.register(&register.name, self.frame.step)))
    }

    /// What a pointer points at, `index` elements on.
    fn target(&mut self, value: &Value, index: Result<i128, Unknown>) -> Option<Value> {
        let Type::Pointer(pointer) = &value.ty else { return None };
        let address = self.bits(value).and_then(|bits| Ok(advance(bits as u64, index?, &pointer.target)));
        let content = address.map_or_else(Content::Unknown, |address| match pointer.window {
            Window::Generic => self.timeline().generic(address),
            Window::Shared => Content::At(Area::Shared, address),
            Window::Local => Content::At(Area::Local { since: 0 }, address),
        });
        Some(Value { ty: pointer.target.clone(), content })
    }

    fn referent(&mut self, value: Value) -> Value {
        let is_reference = matches!(&value.ty, Type::Pointer(pointer) if pointer.reference);
        is_reference.then(|| self.target(&value, Ok(0))).flatten().unwrap_or(value)
    }

    fn element(&mut self, whole: Value, index: &Value) -> Result<Value> {
        let index = self.operand(index)?.integer("index with")?;
        let Type::Array { element, count } = &whole.ty else {
            let target = self.target(&whole, index).filter(|target| target.ty != Type::Void);
            return target.ok_or_else(|| wrong_type("look through", &whole.ty));
        };
        let ty = Type::clone(element);
        match index {
            Err(why) => Ok(Value { ty, content: Content::Unknown(why) }),
            // In memory, an index out of bounds shows what the program would get.
            Ok(index)
                if matches!(whole.content, Content::Bytes(_))
                    && !(0..i128::from(*count)).contains(&index) =>
            {
                Err(Error::OutOfBounds { index, ty: whole.ty.to_string() })
            }
            Ok(index) => Ok(whole.part(ty, advance(0, index, element))),
        }
    }

    fn member(&mut self, whole: Value, name: &str) -> Result<Value> {
        let whole = self.target(&whole, Ok(0)).unwrap_or(whole);
        let mut records = VecDeque::from([whole.clone()]);
        for _ in 0..MAX_BASE_CLASSES {
            let Some(record @ Value { ty: Type::Record { id, .. }, .. }) = records.pop_front() else { break };
            for member in &self.timeline().block.info.record(id).members {
                let part = record.part(member.ty.clone(), member.offset);
                match (&member.name, member.bits) {
                    (None, None) => records.push_back(part),
                    (Some(known), None) if known == name => return Ok(part),
                    (Some(known), Some(field)) if known == name => {
                        let bits = value::bit_field(member, field, &self.bytes(&part));
                        return Ok(Value::from_bits(part.ty, bits));
                    }
                    _ => {}
                }
            }
        }
        Err(Error::NoSuchMember { ty: whole.ty.to_string(), name: name.to_owned() })
    }

    fn address_of(&self, value: Value) -> Result<Value> {
        let windows = self.timeline().block.capture.history.windows;
        let address = match value.content {
            Content::At(Area::Global | Area::Constant, address) => Ok(address),
            Content::At(Area::Shared, address) => Ok(windows.shared.start.wrapping_add(address)),
            Content::At(Area::Local { .. }, address) => Ok(windows.local.start.wrapping_add(address)),
            Content::Unknown(why) => Err(why),
            Content::At(Area::Parameters, _) | Content::Bytes(_) => return Err(Error::NoAddress),
        };
        Ok(Value::from_bits(Type::pointer_to(value.ty), address.map(u128::from)))
    }

    /// An array as a pointer to its first element.
    fn decayed(&self, value: Value) -> Result<Value> {
        match &value.ty {
            Type::Array { element, .. } => self.address_of(value.part(Type::clone(element), 0)),
            _ => Ok(value),
        }
    }

    fn binary(&mut self, sign: &str, left: Value, right: Value) -> Result<Value> {
        let (first, second) = (self.operand(&left)?, self.operand(&right)?);
        let action = "add to a pointer";
        match (sign, &left.ty, &right.ty) {
            ("-", Type::Pointer(pointer), Type::Pointer(_)) => {
                let (to, from) = (first.integer(action)?, second.integer(action)?);
                let distance = to.and_then(|to| Ok((to - from?) / i128::from(pointer.target.size().max(1))));
                Ok(arithmetic::value(integer_type(8, true), distance.map(Number::Integer)))
            }
            ("+", Type::Pointer(_), Type::Pointer(_)) => Err(wrong_type(action, &right.ty)),
            ("+", _, Type::Pointer(_)) => self.binary(sign, right, left),
            ("+" | "-", Type::Pointer(pointer), _) => {
                let count = second
                    .integer(action)?
                    .map(|count| if sign == "-" { count.wrapping_neg() } else { count });
                let address =
                    self.bits(&left).and_then(|bits| Ok(advance(bits as u64, count?, &pointer.target)));
                Ok(Value::from_bits(left.ty.clone(), address.map(u128::from)))
            }
            _ => arithmetic::binary(sign, &first, &second),
        }
    }
}

fn int() -> Type {
    Type::Scalar(integer_type(4, true))
}

fn advance(address: u64, count: i128, element: &Type) -> u64 {
    address.wrapping_add((count as u64).wrapping_mul(element.size().max(1)))
}
