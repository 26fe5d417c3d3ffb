//! Takes images out of programs, and entries out of fatbins.

use super::{FATBIN_HEADER_LEN, FATBIN_MAGIC, entries, number};
use crate::Error;
use crate::cubin::Cubin;

const MACHINE_CUDA: [u8; 2] = 190_u16.to_le_bytes();

/// The image with only what a device of compute capability `sm` runs, and the newest PTX that it could run. It stays
/// whole if that device has no code in it.
pub fn narrowed(image: &[u8], sm: u32) -> Result<Vec<u8>, Error> {
    let all = if image.starts_with(&FATBIN_MAGIC) { entries(image)? } else { Vec::new() };
    let best = |is_cubin| {
        let fit = all.iter().filter(|entry| entry.runs_on(sm) && entry.is_cubin == is_cubin);
        fit.rev().max_by_key(|entry| entry.preference()).map_or(&[][..], |entry| entry.whole)
    };
    let body = [best(true), best(false)].concat();
    if body.is_empty() {
        return Ok(image.to_vec());
    }
    let header_len = (FATBIN_HEADER_LEN as u16).to_le_bytes();
    Ok([&image[..6], &header_len, &(body.len() as u64).to_le_bytes(), &body].concat())
}

/// The fatbins of a program, a shared library or an object file. Any other file is taken for an image itself.
pub fn images_in(file: &[u8]) -> Result<Vec<&[u8]>, Error> {
    if !file.starts_with(&object::elf::ELFMAG) || file.get(18..20) == Some(&MACHINE_CUDA) {
        return Ok(vec![file]);
    }
    let (program, mut images) = (Cubin::parse(file)?, Vec::new());
    let mut rest = program.data_of(program.section_named(".nv_fatbin"));
    while let Some(start) = rest.iter().position(|&byte| byte != 0) {
        let header = rest[start..].get(..FATBIN_HEADER_LEN).filter(|it| it.starts_with(&FATBIN_MAGIC));
        let len = header.map(|it| number(it, 8, 8).saturating_add(number(it, 6, 2)) as usize);
        let parts = len.filter(|&len| len > 0).and_then(|len| rest[start..].split_at_checked(len));
        let (image, after) = parts.ok_or(Error::Fatbin("it is shorter than its headers say"))?;
        images.push(image);
        rest = after;
    }
    Ok(images)
}
