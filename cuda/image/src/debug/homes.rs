//! `.nv_debug_info_reg_sass`: where machine code keeps each PTX register.

use std::collections::HashMap;
use std::ops::Range;

use gimli::Reader as _;

use super::Error;
use super::lines::PtxLines;
use super::sections::Sections;

/// An instruction in `offsets` that writes `storage` writes this word of the PTX register.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Home {
    /// Which 32 bits, from the lowest.
    pub word: u32,
    pub storage: Storage,
    pub offsets: Range<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Storage {
    /// `R4`, `P0`, `UR6` or `UP0`, from this bit up.
    Register { name: String, shift: u32 },
    /// Local memory, at this offset from what a register holds, or from 0.
    Spilled { base: Option<String>, offset: u32 },
}

impl Storage {
    /// The classes are those of `CUDBGRegClass` in `cudadebugger.h`.
    fn decode(code: u32) -> Option<Storage> {
        let number = code & 0xff_ffff;
        let register = |prefix, number, shift| Storage::Register { name: format!("{prefix}{number}"), shift };
        Some(match code >> 24 {
            2 => register("P", number, 0),
            4 => register("R", number / 2, number % 2 * 16),
            5 => register("R", number, 0),
            6 => Storage::Spilled { base: None, offset: number },
            7 => Storage::Spilled { base: Some(format!("R{}", number >> 16)), offset: number & 0xffff },
            9 => register("UP", number, 0),
            10 => register("UR", number / 2, number % 2 * 16),
            11 => register("UR", number, 0),
            _ => return None,
        })
    }
}

pub(super) fn read(
    sections: &Sections,
    ptx_lines: &PtxLines,
) -> Result<HashMap<String, HashMap<String, Vec<Home>>>, Error> {
    let mut input = sections.reader(".nv_debug_info_reg_sass");
    let mut containers = HashMap::new();
    while !input.is_empty() {
        let container = input.read_null_terminated_slice()?.to_string_lossy().into_owned();
        let mut registers = HashMap::<_, Vec<_>>::new();
        for _ in 0..input.read_u32()? {
            let (word, name) = (input.read_u32()?, input.read_null_terminated_slice()?);
            let (code, offsets) = (input.read_u32()?, input.read_u32()?..input.read_u32()?);
            // ptxas expands a division and the like from PTX of its own, whose registers have the same
            // names as the program's. Those never outlive the PTX instruction, and variables always do.
            let [first, last] = [offsets.start, offsets.end].map(|offset| ptx_lines.line(&container, offset));
            if let Some(storage) = Storage::decode(code).filter(|_| first.is_none() || first != last) {
                let homes = registers.entry(name.to_string_lossy().into_owned()).or_default();
                homes.push(Home { word, storage, offsets });
            }
        }
        containers.insert(container, registers);
    }
    Ok(containers)
}
