//! The recorder's own kernels (`cuda/driver/src/hash.ptx`), done natively. Emulated, they would use up its
//! time budget, and the trace would get few checkpoints.

use rewarp_driver::Status;
use rewarp_emulator::{Error, Launch};
use rewarp_trace::{Span, page};

use crate::Result;
use crate::space::MEMORY;

pub fn run(kernel: &str, launch: &Launch) -> Result {
    let list = u64::from_le_bytes(*launch.parameters.first_chunk().ok_or(Status::INVALID_VALUE)?);
    let mut buffer = vec![0; page::SIZE as usize];
    let mut entries = (0..launch.grid.volume()).map(|block| list + 24 * block);
    let done = entries.try_for_each(|entry| -> std::result::Result<(), Error> {
        let mut words = [[0; 8]; 3];
        MEMORY.read(entry, words.as_flattened_mut())?;
        let [address, len, other] = words.map(u64::from_le_bytes);
        if kernel == "copy_pages" {
            return MEMORY.copy(other, Span::new(address, len));
        }
        MEMORY.read(address, &mut buffer[..len as usize])?;
        MEMORY.write(entry + 16, &page::hash(&buffer[..len as usize]).to_le_bytes())
    });
    done.map_err(|_| Status::ILLEGAL_ADDRESS)
}
