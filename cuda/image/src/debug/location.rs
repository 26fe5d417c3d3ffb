//! Location expressions. gimli cannot evaluate them: a register's number spells its PTX name.

use gimli::Reader as _;

use super::sections::{Reader, Sections};

/// Values of `DW_AT_address_class`, from the PTX writer's guide to interoperability.
pub(super) mod class {
    pub const CONSTANT: u64 = 4;
    pub const LOCAL: u64 = 6;
    pub const PARAMETER: u64 = 7;
    pub const SHARED: u64 = 8;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// A PTX register, such as `%r2`.
    Register(String),
    /// Memory at this offset from the generic address in a PTX register.
    Indirect {
        register: String,
        offset: i64,
    },
    /// At `offset` in the function's stack variables. In machine code, those begin `depot` bytes from
    /// where the stack pointer was on entry.
    Stack {
        depot: i64,
        offset: u64,
    },
    /// At this offset in the launch's parameters.
    Parameter(u64),
    /// `address` holds for machine code only.
    Shared {
        symbol: String,
        address: u64,
    },
    /// Inside a `__device__` or `__constant__` variable.
    Module {
        symbol: String,
        offset: u64,
        constant: bool,
    },
    Constant(i128),
    /// An expression of a form that nvcc has not been seen to emit.
    Unsupported,
}

/// What a variable's entry says about its locations.
pub(super) struct Context<'a> {
    pub sections: &'a Sections,
    pub class: u64,
    pub symbol: &'a str,
}

impl Context<'_> {
    pub fn decode(&self, mut expression: Reader) -> Location {
        let mut location = Location::Unsupported;
        while !expression.is_empty() {
            match self.apply(location, &mut expression) {
                Ok(Location::Unsupported) | Err(_) => return Location::Unsupported,
                Ok(next) => location = next,
            }
        }
        location
    }

    fn apply(&self, so_far: Location, input: &mut Reader) -> gimli::Result<Location> {
        Ok(match (gimli::DwOp(input.read_u8()?), so_far) {
            (gimli::DW_OP_nop, location) | (gimli::DW_OP_stack_value, location @ Location::Constant(_)) => {
                location
            }
            (gimli::DW_OP_regx, Location::Unsupported) => Location::Register(register_name(input)?),
            (gimli::DW_OP_bregx, Location::Unsupported) => {
                Location::Indirect { register: register_name(input)?, offset: input.read_sleb128()? }
            }
            (gimli::DW_OP_deref, Location::Register(register)) => Location::Indirect { register, offset: 0 },
            (gimli::DW_OP_fbreg, Location::Unsupported) => {
                Location::Stack { depot: input.read_sleb128()?, offset: 0 }
            }
            (gimli::DW_OP_addr, Location::Unsupported) => self.at_address(input.read_u64()?),
            (gimli::DW_OP_constu, Location::Unsupported) => Location::Constant(input.read_uleb128()?.into()),
            (gimli::DW_OP_consts, Location::Unsupported) => Location::Constant(input.read_sleb128()?.into()),
            (gimli::DW_OP_plus_uconst, mut location) => match &mut location {
                Location::Stack { offset, .. }
                | Location::Parameter(offset)
                | Location::Module { offset, .. } => {
                    *offset = offset.wrapping_add(input.read_uleb128()?);
                    location
                }
                _ => Location::Unsupported,
            },
            _ => Location::Unsupported,
        })
    }

    fn at_address(&self, address: u64) -> Location {
        match (self.class, self.sections.locate(address)) {
            (class::LOCAL, Some((_, offset))) => Location::Stack { depot: 0, offset: offset.into() },
            (class::PARAMETER, None) => {
                Location::Parameter(address.wrapping_sub(self.sections.parameter_base))
            }
            (class::SHARED, anchored) => {
                let symbol = anchored.map_or(self.symbol, |(symbol, _)| symbol).to_owned();
                Location::Shared { symbol, address: (address as u32).into() }
            }
            (class::PARAMETER, Some(_)) | (_, None) => Location::Unsupported,
            (class, Some((symbol, offset))) => Location::Module {
                symbol: symbol.to_owned(),
                offset: offset.into(),
                constant: class == class::CONSTANT,
            },
        }
    }
}

/// The name's bytes as one LEB128 number, which is longer than 64 bits from `%rd100000` on.
fn register_name(input: &mut Reader) -> gimli::Result<String> {
    let mut number = 0u128;
    for shift in (0..u128::BITS).step_by(7) {
        let byte = input.read_u8()?;
        number |= u128::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(number.to_be_bytes().into_iter().filter(|&byte| byte != 0).map(char::from).collect());
        }
    }
    Err(gimli::Error::BadUnsignedLeb128)
}
