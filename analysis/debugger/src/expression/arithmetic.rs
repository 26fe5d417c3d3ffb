//! C's operators on numbers, with its usual conversions.

use rewarp_image::debug::{Encoding, Scalar, Type};

use crate::error::{Error, Result};
use crate::unknown::Unknown;
use crate::values::value::{Number, Value, float_type, integer_type};

pub(super) struct Operand {
    pub scalar: Scalar,
    pub number: Result<Number, Unknown>,
}

impl Operand {
    fn is_float(&self) -> bool {
        is_float(&self.scalar)
    }

    fn converted(&self, scalar: &Scalar) -> Result<Number, Unknown> {
        self.number.map(|number| Number::decode(scalar, number.encode(scalar)))
    }

    pub fn integer(&self, action: &'static str) -> Result<Result<i128, Unknown>> {
        if self.is_float() {
            return Err(Error::WrongType { action, ty: self.scalar.name.to_string() });
        }
        Ok(self.number.map(|number| number.encode(&self.scalar) as i128))
    }

    pub fn is_true(&self) -> Result<bool, Unknown> {
        self.number.map(|number| number.as_float() != 0.0)
    }
}

fn is_float(scalar: &Scalar) -> bool {
    matches!(scalar.encoding, Encoding::Float | Encoding::BrainFloat)
}

fn promoted(scalar: &Scalar) -> Scalar {
    match scalar.size {
        size if is_float(scalar) => float_type(if size < 8 { 4 } else { 8 }),
        ..4 => integer_type(4, true),
        size => integer_type(size, scalar.encoding == Encoding::Signed),
    }
}

/// The type to which C converts two operands.
pub(super) fn common(left: &Scalar, right: &Scalar) -> Scalar {
    let rank = |scalar: &Scalar| (is_float(scalar), scalar.size, scalar.encoding == Encoding::Unsigned);
    std::cmp::max_by_key(promoted(left), promoted(right), rank)
}

pub(super) fn truth(holds: Result<bool, Unknown>) -> Value {
    Value::from_bits(Type::scalar("bool", Encoding::Boolean, 1), holds.map(u128::from))
}

pub(super) fn value(scalar: Scalar, number: Result<Number, Unknown>) -> Value {
    let bits = number.map(|number| number.encode(&scalar));
    Value::from_bits(Type::Scalar(scalar), bits)
}

pub(super) fn unary(sign: &str, operand: &Operand) -> Result<Value> {
    let number = match sign {
        "!" => return Ok(truth(operand.is_true().map(|holds| !holds))),
        "~" => operand.integer("complement")?.map(|integer| Number::Integer(!integer)),
        "-" => operand.number.map(|number| match number {
            Number::Integer(integer) => Number::Integer(integer.wrapping_neg()),
            Number::Float(float) => Number::Float(-float),
        }),
        _ => operand.number,
    };
    Ok(value(promoted(&operand.scalar), number))
}

pub(super) fn binary(sign: &str, left: &Operand, right: &Operand) -> Result<Value> {
    if ["%", "&", "|", "^", "<<", ">>"].contains(&sign) {
        let action = "apply an integer operator to";
        let _ = (left.integer(action)?, right.integer(action)?);
    }
    let scalar = match sign {
        "<<" | ">>" => promoted(&left.scalar),
        _ => common(&left.scalar, &right.scalar),
    };
    let operands = left.converted(&scalar).and_then(|left| Ok((left, right.converted(&scalar)?)));
    if ["==", "!=", "<", "<=", ">", ">="].contains(&sign) {
        return Ok(truth(operands.map(|operands| match operands {
            (Number::Integer(left), Number::Integer(right)) => compare(sign, left, right),
            (left, right) => compare(sign, left.as_float(), right.as_float()),
        })));
    }
    let number = match operands {
        Ok((_, Number::Integer(0))) if ["/", "%"].contains(&sign) => return Err(Error::DivisionByZero),
        Ok((Number::Integer(left), Number::Integer(right))) => {
            Ok(Number::Integer(on_integers(sign, left, right)))
        }
        operands => {
            operands.map(|(left, right)| Number::Float(on_floats(sign, left.as_float(), right.as_float())))
        }
    };
    Ok(value(scalar, number))
}

fn compare<T: PartialOrd>(sign: &str, left: T, right: T) -> bool {
    match sign {
        "==" => left == right,
        "!=" => left != right,
        "<" => left < right,
        "<=" => left <= right,
        ">" => left > right,
        _ => left >= right,
    }
}

fn on_integers(sign: &str, left: i128, right: i128) -> i128 {
    let count = u32::try_from(right).unwrap_or(u32::MAX);
    match sign {
        "+" => left.wrapping_add(right),
        "-" => left.wrapping_sub(right),
        "*" => left.wrapping_mul(right),
        "/" => left.wrapping_div(right),
        "%" => left.wrapping_rem(right),
        "&" => left & right,
        "|" => left | right,
        "^" => left ^ right,
        "<<" => left.unbounded_shl(count),
        _ => left.unbounded_shr(count),
    }
}

/// A `double` has enough digits for these to round to the right `float` too.
fn on_floats(sign: &str, left: f64, right: f64) -> f64 {
    match sign {
        "+" => left + right,
        "-" => left - right,
        "*" => left * right,
        _ => left / right,
    }
}
