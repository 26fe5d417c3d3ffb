//! Types, state spaces, and declarations of variables.

use super::Result;
use super::cursor::Cursor;
use super::data::Data;
use super::types::{Kind, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    Register,
    Global,
    Const,
    Shared,
    Local,
    Param,
}

impl Space {
    /// From a modifier without its dot, such as `shared::cta`.
    pub fn from_name(name: &str) -> Option<Space> {
        Some(match name.split_once("::").map_or(name, |(space, _)| space) {
            "reg" => Space::Register,
            "global" | "tex" => Space::Global,
            "const" => Space::Const,
            "shared" => Space::Shared,
            "local" => Space::Local,
            "param" => Space::Param,
            _ => return None,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    pub name: String,
    pub space: Space,
    /// Of one element.
    pub element: Type,
    /// In bytes; 0 for an array of no stated length, such as dynamic shared memory.
    pub size: u64,
    /// A power of two.
    pub align: u64,
    /// `.extern`: declared here, defined elsewhere.
    pub external: bool,
    pub managed: bool,
    /// Bytes past its end are zero.
    pub initializer: Option<Data>,
}

impl Variable {
    /// `__constant__` variables count.
    pub fn is_in_global_memory(&self) -> bool {
        matches!(self.space, Space::Global | Space::Const)
    }
}

/// What the names of one declaration share.
pub(super) struct Specifiers {
    pub space: Space,
    pub element: Type,
    /// The length of a `.v2` or `.v4`, else 1.
    pub vector: u64,
    align: u64,
    managed: bool,
}

impl Cursor<'_> {
    /// What follows the state space in a declaration, up to the first name.
    pub(super) fn specifiers(&mut self, space: Space) -> Result<Specifiers> {
        let (mut element, mut vector, mut align, mut managed) = (None, 1, None, false);
        // What follows `.ptr` describes the memory pointed to.
        let mut pointer = false;
        while let Some(word) = self.dotted() {
            match word {
                "align" if pointer => drop(self.count::<u64>()?),
                "align" => align = Some(self.count::<u64>()?),
                "ptr" => pointer = true,
                "v2" => vector = 2,
                "v4" => vector = 4,
                "v8" => vector = 8,
                "attribute" => {
                    managed |= self.rest().trim_start_matches(['(', ' ']).starts_with(".managed");
                    self.enclosed(b'(', b')')?;
                }
                _ => element = element.or(Type::from_name(word)),
            }
        }
        let element = element.ok_or_else(|| self.expected("a type"))?;
        let align = align.unwrap_or(element.bytes() * vector);
        if !align.is_power_of_two() || align > 1 << 30 {
            return Err(self.error(format!("{align} is not an alignment")));
        }
        Ok(Specifiers { space, element, vector, align, managed })
    }

    /// A name with its dimensions and initialiser.
    pub(super) fn declarator(&mut self, specifiers: &Specifiers) -> Result<Variable> {
        let &Specifiers { space, element, vector, align, managed } = specifiers;
        let name = self.expect_name()?.to_owned();
        let mut lengths = Vec::new();
        while self.eat("[") {
            lengths.push(if self.peek() == Some(b']') { 0 } else { self.integer()? as u64 });
            self.expect("]")?;
        }
        lengths.extend((vector > 1).then_some(vector));
        // The size of the variable, of a row, and so on down to an element.
        let mut sizes = vec![element.bytes()];
        for &length in lengths.iter().rev() {
            let size = sizes[sizes.len() - 1].checked_mul(length).filter(|&size| size < 1 << 48);
            sizes.push(size.ok_or_else(|| self.error(format!("{name} is too large")))?);
        }
        sizes.reverse();
        let (mut size, mut initializer) = (sizes[0], None);
        if self.eat("=") {
            if element.kind == Kind::Opaque {
                self.enclosed(b'{', b'}')?;
            } else {
                let data = self.initializer(element, &sizes)?;
                let given = data.bytes.len() as u64;
                if size == 0 {
                    size = given.next_multiple_of(sizes.get(1).map_or(1, |&row| row.max(1)));
                } else if given > size {
                    return Err(self.error(format!("{name} has more values than room")));
                }
                initializer = Some(data);
            }
        }
        Ok(Variable { name, space, element, size, align, external: false, managed, initializer })
    }
}
