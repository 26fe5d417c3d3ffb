//! The values of expressions as numbers, for programs that drive the debugger.

use rewarp_image::debug::{Encoding, Scalar};

use crate::Debugger;
use crate::error::Result;
use crate::values::value::{Number, scalar_of};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Numeric {
    Boolean(bool),
    /// Or a pointer, a character or an enumerator.
    Integer(i128),
    Float(f64),
}

impl Numeric {
    pub(crate) fn decode(scalar: &Scalar, bits: u128) -> Self {
        match Number::decode(scalar, bits) {
            Number::Integer(it) if scalar.encoding == Encoding::Boolean => Numeric::Boolean(it != 0),
            Number::Integer(it) => Numeric::Integer(it),
            Number::Float(it) => Numeric::Float(it),
        }
    }
}

impl Debugger {
    /// Of a C expression in the selected frame. `None` for a record or an array, and for a value that is not known.
    pub fn numeric(&mut self, text: &str) -> Result<Option<Numeric>> {
        let (numeric, _) = self.with_value(text, |evaluator, value| {
            let value = evaluator.referent(value);
            Ok(scalar_of(&value.ty)
                .and_then(|scalar| Some(Numeric::decode(&scalar, evaluator.bits(&value).ok()?))))
        })?;
        Ok(numeric)
    }
}
