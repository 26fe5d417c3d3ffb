//! Indexing, which the standard libraries' containers do with functions that a debugger cannot call.

use super::evaluate::{Evaluator, wrong_type};
use crate::error::{Error, Result};
use crate::values::library::{Container, Extent, Field, array_of_view, container};
use crate::values::value::Value;

impl Evaluator<'_> {
    pub(super) fn indexed(&mut self, whole: Value, mut indices: Vec<Value>) -> Result<Value> {
        let part = |it: &Field| whole.part(it.ty.clone(), it.offset);
        let container = container(&self.names.program.info, &whole.ty);
        let rank = if let Some(Container::View { extents, .. }) = &container { extents.len() } else { 1 };
        if indices.len() != rank {
            return Err(wrong_type("use that many indices on", &whole.ty));
        }
        let elements = match container {
            Some(Container::Array(elements)) => part(&elements),
            Some(Container::View { pointer, extents, is_by_column }) => {
                let counts = extents.iter().map(|it| match it {
                    Extent::Fixed(count) => Ok(*count),
                    Extent::Stored(field) => self.bits(&part(field)).map(|it| it as u64),
                });
                let counts = counts.collect::<Result<Vec<_>, _>>().map_err(Error::NotKnown)?;
                let array = array_of_view(&pointer.ty, &counts, is_by_column)
                    .zip(self.target(&part(&pointer), Ok(0)));
                let (ty, first) = array.ok_or_else(|| wrong_type("look through", &whole.ty))?;
                if is_by_column {
                    indices.reverse();
                }
                first.part(ty, 0)
            }
            Some(Container::Optional { value, engaged }) => {
                let count = self.bits(&part(&engaged)).map_err(Error::NotKnown)?.min(1);
                return self.field_at(&whole, &[value][..count as usize], &indices[0]);
            }
            Some(Container::Tuple(fields)) => return self.field_at(&whole, &fields, &indices[0]),
            Some(Container::Complex(parts)) => return self.field_at(&whole, &parts, &indices[0]),
            None => whole,
        };
        indices.iter().try_fold(elements, |whole, index| self.element(whole, index))
    }

    fn field_at(&mut self, whole: &Value, fields: &[Field], index: &Value) -> Result<Value> {
        let index = self.operand(index)?.integer("index with")?.map_err(Error::NotKnown)?;
        let field = usize::try_from(index).ok().and_then(|it| fields.get(it));
        let field = field.ok_or_else(|| Error::OutOfBounds { index, ty: whole.ty.to_string() })?;
        Ok(whole.part(field.ty.clone(), field.offset))
    }
}
