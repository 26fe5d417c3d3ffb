//! The recorder's own kernels (`hash.ptx` and `sketch.ptx` in `cuda/driver/src`), done natively. Emulated, they would
//! use up its time budget, and the trace would get few checkpoints.

use rewarp_driver::Status;
use rewarp_emulator::{Error, Launch};
use rewarp_trace::{Span, page, sketch};

use crate::Result;
use crate::space::MEMORY;

pub fn run(kernel: &str, launch: &Launch) -> Result {
    if kernel == "move_spans" {
        return move_spans(launch.parameters).map_err(|_| Status::ILLEGAL_ADDRESS);
    }
    if kernel == rewarp_driver::sketches::KERNEL {
        return sketch_span(launch.parameters).map_err(|_| Status::ILLEGAL_ADDRESS);
    }
    if kernel == "find_nonzero" {
        return find_nonzero(launch).map_err(|_| Status::ILLEGAL_ADDRESS);
    }
    let mut parameters = [[0; 8]; 3];
    parameters.as_flattened_mut().iter_mut().zip(launch.parameters).for_each(|(to, from)| *to = *from);
    let [list, staging, room] = parameters.map(u64::from_le_bytes);
    let (mut buffer, mut taken) = (vec![0; page::SIZE as usize], 0);
    let mut entries = (0..launch.grid.volume()).map(|block| list + 24 * block);
    let done = entries.try_for_each(|entry| -> std::result::Result<(), Error> {
        let mut words = [[0; 8]; 3];
        MEMORY.read(entry, words.as_flattened_mut())?;
        let [address, len, other] = words.map(u64::from_le_bytes);
        if kernel == "copy_pages" {
            return MEMORY.copy(other, Span::new(address, len));
        }
        let bytes = &mut buffer[..len as usize];
        MEMORY.read(address, bytes)?;
        let hash = page::hash(bytes);
        if hash != other && hash != page::ZERO_HASH && taken < room {
            taken += 1;
            MEMORY.write(staging + taken * page::SIZE, bytes)?;
            MEMORY.write(entry + 12, &(taken as u32).to_le_bytes())?;
        }
        MEMORY.write(entry + 16, &hash.to_le_bytes())
    });
    done.map_err(|_| Status::ILLEGAL_ADDRESS)
}

fn words_of(parameters: &[u8]) -> Vec<u64> {
    parameters.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect()
}

fn find_nonzero(launch: &Launch) -> std::result::Result<(), Error> {
    let [address, found] = words_of(launch.parameters)[..] else { return Ok(()) };
    let mut bytes = vec![0; (launch.grid.volume() * rewarp_driver::pages::SCANNED_LEN) as usize];
    MEMORY.read(address, &mut bytes)?;
    MEMORY.write(found, &u32::from(bytes.iter().fold(0, |all, byte| all | byte) != 0).to_le_bytes())
}

fn is_cancelled(control: u64, batch: u64) -> std::result::Result<bool, Error> {
    let mut first_wanted = [0; 8];
    MEMORY.read(control, &mut first_wanted)?;
    Ok(batch < u64::from_le_bytes(first_wanted))
}

fn sketch_span(parameters: &[u8]) -> std::result::Result<(), Error> {
    let [control, batch, from, len, to] = words_of(parameters)[..] else { return Ok(()) };
    let span = Span::new(from, if is_cancelled(control, batch)? { 0 } else { len });
    sketch::groups_of(span).zip((to..).step_by(sketch::SUMS_LEN)).try_for_each(|(group, to)| {
        let mut bytes = vec![0; group.len as usize];
        MEMORY.read(group.start, &mut bytes)?;
        MEMORY.write(to, &sketch::sums_of(&bytes))
    })
}

fn move_spans(parameters: &[u8]) -> std::result::Result<(), Error> {
    let words = words_of(parameters);
    let Some((&[control, stamp, batch, count], moves)) = words.split_first_chunk() else { return Ok(()) };
    if !is_cancelled(control, batch)? {
        let mut moves = moves.as_chunks().0.iter().take(count as usize);
        moves.try_for_each(|&[from, to, len]| MEMORY.copy(to, Span::new(from, len)))?;
    }
    if stamp == 0 { Ok(()) } else { MEMORY.write(stamp, &(batch as u32).to_le_bytes()) }
}
