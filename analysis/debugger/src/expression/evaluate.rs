//! The value of an expression in one frame. What depends on an unknown value is unknown for the same reason.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use rewarp_image::debug::{Member, ScopeId, Type, Variable, Window};
use rewarp_trace::Span;

use super::arithmetic::{self, Operand};
use super::syntax::Expression;
use crate::error::{Error, Result};
use crate::history::program::Program;
use crate::unknown::{Byte, Unknown};
use crate::values::source::ValueSource;
use crate::values::value::{self, Area, Content, Number, Value, integer_type};

/// More than any block's shared memory. Of a larger value, only the start is shown.
const MAX_READ: u64 = 256 << 10;
const MAX_BASE_CLASSES: usize = 1000;

pub(crate) type Bindings = Vec<(String, Value)>;

#[derive(Clone, Copy)]
pub(crate) struct Environment<'a> {
    pub program: &'a Program,
    /// Outermost first.
    pub scopes: &'a [ScopeId],
    pub values: &'a Values,
    /// These names stand for these values, whatever the scopes say.
    pub fixed: &'a [(String, Value)],
}

impl<'a> Environment<'a> {
    pub fn new(program: &'a Program, scopes: &'a [ScopeId], values: &'a Values) -> Self {
        Environment { program, scopes, values, fixed: &[] }
    }

    /// Innermost first.
    pub fn locals(self) -> impl Iterator<Item = &'a Variable> {
        self.scopes.iter().rev().flat_map(move |&scope| self.program.info.variables(scope))
    }
}

/// `$1`, `$2` and so on, and the convenience variables; each with the program that defines its type.
#[derive(Default)]
pub(crate) struct Values {
    pub earlier: Vec<(Value, Rc<Program>)>,
    pub named: HashMap<String, (Value, Rc<Program>)>,
}

pub(crate) struct Evaluator<'a> {
    pub source: &'a mut dyn ValueSource,
    pub names: Environment<'a>,
    /// What each name has stood for so far, apart from those that were fixed.
    pub used: Bindings,
    /// Whether one of those is a variable of the frame, or a member of its `this`.
    pub has_used_frame: bool,
    /// While it is set, no memory is read.
    wants_type_only: bool,
}

pub(super) fn wrong_type(action: &'static str, ty: &Type) -> Error {
    Error::WrongType { action, ty: ty.to_string() }
}

impl<'a> Evaluator<'a> {
    pub fn new(source: &'a mut dyn ValueSource, names: Environment<'a>) -> Self {
        Evaluator { source, names, used: Vec::new(), has_used_frame: false, wants_type_only: false }
    }

    pub fn evaluate(&mut self, expression: &Expression) -> Result<Value> {
        let value = match expression {
            Expression::Literal(value) => value.clone(),
            Expression::Name(name) => self.look_up(name)?,
            Expression::Member(whole, name) => {
                let whole = self.evaluate(whole)?;
                self.member(whole, name)?
            }
            Expression::Index(whole, indices) => {
                let whole = self.evaluate(whole)?;
                let indices = indices.iter().map(|it| self.evaluate(it)).collect::<Result<Vec<_>>>()?;
                self.indexed(whole, indices)?
            }
            Expression::Call(view, indices) => {
                let view = self.evaluate(view).map_err(|error| match error {
                    Error::NoSuchVariable(_) | Error::NoSuchMember { .. } => Error::NoCalls,
                    other => other,
                })?;
                let indices = indices.iter().map(|it| self.evaluate(it)).collect::<Result<Vec<_>>>()?;
                self.called(&view, &indices)?
            }
            Expression::Unary(sign, operand) => match (*sign, self.evaluate(operand)?) {
                ("*", pointer) => self.indexed(pointer, vec![Value::from_bits(int(), Ok(0))])?,
                ("&", value) => self.address_of(value)?,
                (sign, value) => arithmetic::unary(sign, &self.operand(&value)?)?,
            },
            Expression::Binary(sign @ ("&&" | "||"), operands) => {
                let decisive = Ok(*sign == "||");
                arithmetic::truth(match self.holds(&operands[0])? {
                    left if left == decisive => left,
                    Ok(_) => self.holds(&operands[1])?,
                    unknown => {
                        self.holds(&operands[1]).ok().filter(|right| *right == decisive).unwrap_or(unknown)
                    }
                })
            }
            Expression::Binary("@", operands) => {
                let first = self.evaluate(&operands[0])?;
                // The count is part of the type.
                let before = std::mem::take(&mut self.wants_type_only);
                let repeated = self.evaluate(&operands[1]).and_then(|count| self.repeated(first, &count));
                self.wants_type_only = before;
                repeated?
            }
            Expression::Conditional(operands) => match self.holds(&operands[0])? {
                Ok(holds) => {
                    let (chosen, other) = if holds { (1, 2) } else { (2, 1) };
                    let chosen = self.evaluate(&operands[chosen])?;
                    match (&chosen.ty, self.type_of(&operands[other])) {
                        (Type::Scalar(own), Ok(Type::Scalar(other)))
                            if (own.encoding, own.size) != (other.encoding, other.size) =>
                        {
                            let common = Type::Scalar(arithmetic::common(own, &other));
                            self.cast(chosen, &common)?
                        }
                        _ => chosen,
                    }
                }
                Err(why) => {
                    Value::unknown(&self.evaluate(&operands[1]).and(self.evaluate(&operands[2]))?.ty, why)
                }
            },
            Expression::Cast(ty, operand) => {
                let value = self.evaluate(operand)?;
                self.cast(value, ty)?
            }
            Expression::SizeOf(operand) => {
                let size = self.type_of(operand)?.size();
                Value::from_bits(Type::Scalar(integer_type(8, false)), Ok(size.into()))
            }
            Expression::Binary(sign, operands) => {
                let (left, right) = (self.evaluate(&operands[0])?, self.evaluate(&operands[1])?);
                self.binary(sign, self.decayed(left)?, self.decayed(right)?)?
            }
        };
        Ok(self.referent(value))
    }

    /// For an operand that C does not evaluate.
    fn type_of(&mut self, expression: &Expression) -> Result<Type> {
        let before = std::mem::replace(&mut self.wants_type_only, true);
        let value = self.evaluate(expression);
        self.wants_type_only = before;
        value.map(|it| it.ty)
    }

    pub fn holds(&mut self, expression: &Expression) -> Result<Result<bool, Unknown>> {
        let value = self.evaluate(expression)?;
        Ok(self.operand(&self.decayed(value)?)?.is_true())
    }

    pub fn bytes(&mut self, value: &Value) -> Vec<Byte> {
        let len = value.ty.size().min(MAX_READ);
        match &value.content {
            Content::Bytes(bytes) => bytes.clone(),
            Content::Unknown(why) => vec![Err(*why); len as usize],
            Content::At(Area::Parameters, start) => {
                let parameters = &self.source.launch().parameters;
                let byte = |index| parameters.get(start.checked_add(index)? as usize).copied();
                (0..len).map(|index| byte(index).ok_or(Unknown::Unreadable)).collect()
            }
            Content::At(_, start) if self.wants_type_only || start.checked_add(len).is_none() => {
                vec![Err(Unknown::Unreadable); len as usize]
            }
            Content::At(area, start) => self.source.read(*area, Span::new(*start, len)),
        }
    }

    pub fn bits(&mut self, value: &Value) -> Result<u128, Unknown> {
        value::bits(&self.bytes(value), value.ty.size())
    }

    /// `first@count`.
    fn repeated(&mut self, first: Value, count: &Value) -> Result<Value> {
        if matches!(first.content, Content::Bytes(_)) {
            return Err(Error::NoAddress);
        }
        let (count, content) = match self.operand(count)?.integer("count with")? {
            Ok(count) => {
                (u64::try_from(count).ok().filter(|&it| it > 0).ok_or(Error::BadCount(count))?, first.content)
            }
            Err(why) => (1, Content::Unknown(why)),
        };
        Ok(Value { ty: Type::Array { element: first.ty.into(), count }, content })
    }

    fn cast(&mut self, value: Value, ty: &Type) -> Result<Value> {
        let is_reference = matches!(ty, Type::Pointer(pointer) if pointer.reference);
        let value = match (ty, &value.ty) {
            (Type::Pointer(pointer), from) if is_reference => {
                return Ok(value.part(pointer.target.clone(), self.shift(from, &pointer.target)));
            }
            (Type::Record { .. }, from) if let Some(offset) = self.base_offset(from, ty) => {
                return Ok(value.part(ty.clone(), offset));
            }
            (Type::Record { .. } | Type::Array { .. }, from)
                if matches!(value.content, Content::At(..)) || from.size() == ty.size() =>
            {
                return Ok(value.part(ty.clone(), 0));
            }
            _ => self.decayed(value)?,
        };
        let scalar = value::scalar_of(ty).ok_or_else(|| wrong_type("cast to", ty))?;
        let mut bits = self.operand(&value)?.number.map(|number| number.encode(&scalar));
        // An address in a window is counted from that window's start.
        if let (Type::Pointer(to), Type::Pointer(_)) = (ty, &value.ty)
            && let Some(Value { content: Content::At(area, address), .. }) = self.target(&value, Ok(0))
        {
            bits = match (to.window, area) {
                (Window::Shared, Area::Shared) | (Window::Local, Area::Local { .. }) => Ok(address.into()),
                (Window::Generic, _) => self.generic_address(area, address).map(u128::from),
                _ => bits,
            };
        }
        if let (Type::Pointer(to), Type::Pointer(from)) = (ty, &value.ty)
            && (from.window != Window::Generic || self.bits(&value) != Ok(0))
        {
            let shift = self.shift(&from.target, &to.target);
            bits = bits.map(|address| (address as u64).wrapping_add(shift).into());
        }
        Ok(Value::from_bits(ty.clone(), bits))
    }

    /// Where a base class lies in a class that derives from it, at any remove.
    fn base_offset(&self, derived: &Type, base: &Type) -> Option<u64> {
        let Type::Record { name: wanted, .. } = base else { return None };
        self.base_where(derived, |name| name == &**wanted).map(|(_, offset)| offset)
    }

    /// The class itself, or its nearest base, that has such a name.
    fn base_where(&self, derived: &Type, is_wanted: impl Fn(&str) -> bool) -> Option<(Type, u64)> {
        let mut records = VecDeque::from([(derived, 0u64)]);
        for _ in 0..MAX_BASE_CLASSES {
            let (ty @ Type::Record { id, name, .. }, offset) = records.pop_front()? else { continue };
            if is_wanted(name) {
                return Some((ty.clone(), offset));
            }
            let bases = self.names.program.info.record(*id).members.iter().filter(|it| it.name.is_none());
            records.extend(bases.map(|it| (&it.ty, offset.wrapping_add(it.offset))));
        }
        None
    }

    /// What a cast from one class to another adds to an address, modulo 2⁶⁴.
    fn shift(&self, from: &Type, to: &Type) -> u64 {
        self.base_offset(from, to).or_else(|| self.base_offset(to, from).map(u64::wrapping_neg)).unwrap_or(0)
    }

    pub(super) fn operand(&mut self, value: &Value) -> Result<Operand> {
        let scalar = value::scalar_of(&value.ty).ok_or_else(|| wrong_type("compute with", &value.ty))?;
        Ok(Operand { number: self.bits(value).map(|bits| Number::decode(&scalar, bits)), scalar })
    }

    /// What a pointer points at, `index` elements on.
    pub fn target(&mut self, value: &Value, index: Result<i128, Unknown>) -> Option<Value> {
        let Type::Pointer(pointer) = &value.ty else { return None };
        let address = self.bits(value).and_then(|bits| Ok(advance(bits as u64, index?, &pointer.target)));
        let content = address.map_or_else(Content::Unknown, |address| match pointer.window {
            Window::Generic if let Some(windows) = self.source.windows() => {
                Content::at_generic(windows, address)
            }
            Window::Generic => Content::At(Area::Global, address),
            Window::Shared => Content::At(Area::Shared, address),
            Window::Local => Content::At(Area::Local { since: 0 }, address),
        });
        Some(Value { ty: pointer.target.clone(), content })
    }

    pub fn referent(&mut self, value: Value) -> Value {
        let is_reference = matches!(&value.ty, Type::Pointer(pointer) if pointer.reference);
        is_reference.then(|| self.target(&value, Ok(0))).flatten().unwrap_or(value)
    }

    pub(super) fn element(&mut self, whole: Value, index: &Value) -> Result<Value> {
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

    pub fn member(&mut self, whole: Value, name: &str) -> Result<Value> {
        let whole = self.target(&whole, Ok(0)).unwrap_or(whole);
        if let Some((class, name)) = name.rsplit_once("::")
            && let Some((base, offset)) =
                self.base_where(&whole.ty, |it| it.split('<').next() == class.rsplit("::").next())
        {
            return self.member(whole.part(base, offset), name);
        }
        // With no debug information, a vector type is an array.
        if let Type::Array { element, count: count @ 1..=4 } = &whole.ty
            && let Some(index) = ["x", "y", "z", "w"][..*count as usize].iter().position(|&axis| axis == name)
        {
            return Ok(whole.part(Type::clone(element), index as u64 * element.size()));
        }
        let mut records = VecDeque::from([whole.clone()]);
        for _ in 0..MAX_BASE_CLASSES {
            let Some(record @ Value { ty: Type::Record { id, .. }, .. }) = records.pop_front() else { break };
            for member in &self.names.program.info.record(id).members {
                match &member.name {
                    None if member.bits.is_none() => records.push_back(self.member_value(&record, member)),
                    Some(known) if known == name => {
                        let part = self.member_value(&record, member);
                        // C computes with a bit field as an `int` if that holds all its values.
                        let is_promoted = matches!(part.ty, Type::Scalar(_))
                            && part.ty.size() >= 4
                            && member.bits.is_some_and(|(_, width)| width < 32);
                        return Ok(if is_promoted { part.part(int(), 0) } else { part });
                    }
                    _ => {}
                }
            }
        }
        Err(Error::NoSuchMember { ty: whole.ty.to_string(), name: name.to_owned() })
    }

    /// A bit field is read now, since it has no address.
    pub fn member_value(&mut self, record: &Value, member: &Member) -> Value {
        let part = record.part(member.ty.clone(), member.offset);
        let Some(field) = member.bits else { return part };
        Value::from_bits(member.ty.clone(), value::bit_field(member, field, &self.bytes(&part)))
    }

    pub fn generic_address(&self, area: Area, address: u64) -> Result<u64, Unknown> {
        let windows = self.source.windows().ok_or(Unknown::NotLogged);
        match area {
            Area::Shared => Ok(windows?.shared.start.wrapping_add(address)),
            Area::Local { .. } => Ok(windows?.local.start.wrapping_add(address)),
            _ => Ok(address),
        }
    }

    fn address_of(&self, value: Value) -> Result<Value> {
        let address = match value.content {
            Content::At(Area::Parameters | Area::Sampled, _) | Content::Bytes(_) => {
                return Err(Error::NoAddress);
            }
            Content::At(area, address) => self.generic_address(area, address),
            Content::Unknown(why) => Err(why),
        };
        Ok(Value::from_bits(Type::pointer_to(value.ty), address.map(u128::from)))
    }

    /// An array as a pointer to its first element.
    pub fn decayed(&self, value: Value) -> Result<Value> {
        match &value.ty {
            Type::Array { element, .. } => self.address_of(value.part(Type::clone(element), 0)),
            _ => Ok(value),
        }
    }

    fn binary(&mut self, sign: &str, mut left: Value, right: Value) -> Result<Value> {
        if let (Type::Pointer(from), Type::Pointer(to)) = (&left.ty, &right.ty)
            && self.shift(&from.target, &to.target) != 0
        {
            left = self.cast(left, &right.ty)?;
        }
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

pub(super) fn int() -> Type {
    Type::Scalar(integer_type(4, true))
}

fn advance(address: u64, count: i128, element: &Type) -> u64 {
    address.wrapping_add((count as u64).wrapping_mul(element.size().max(1)))
}
