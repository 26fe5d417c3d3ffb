//! Which of an image's PTX the emulator runs.

use std::cmp::Reverse;

use crate::debug::embedded_ptx;
use crate::{Code, Error, all_code, code_for};

/// The emulator's device heap passes for a module variable of this name, so that it is recorded like one.
pub const HEAP_VARIABLE: &str = "<device heap>";

/// The PTX that comes closest to what a device of compute capability `sm` would run: that which its
/// machine code was compiled from, or else that for the nearest architecture, older ones first. `None` if
/// the image has machine code only.
pub fn ptx_for(image: &[u8], sm: u32) -> Result<Option<String>, Error> {
    let chosen = match code_for(image, sm) {
        Ok(Code::Ptx(text)) => return Ok(Some(text)),
        chosen => chosen.ok(),
    };
    let mut all = all_code(image)?;
    let wanted = all.iter().find(|(_, code)| Some(code) == chosen.as_ref()).map_or(sm, |(built, _)| *built);
    all.sort_by_key(|(built, code)| {
        (*built > wanted, built.abs_diff(wanted), Reverse(matches!(code, Code::Ptx(_))))
    });
    Ok(all.into_iter().find_map(|(_, code)| match code {
        Code::Ptx(text) => Some(text),
        Code::Cubin(cubin) => embedded_ptx(&cubin),
    }))
}
