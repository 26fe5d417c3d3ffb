//! Follows a running process's environment, to which it may add secrets, as from a `.env` file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::{Secrets, WORD};

/// Bounds what a process can make the recorder read. The second is Linux's own limit for `execve`.
const MAX_VARIABLES: usize = 1 << 14;
const MAX_ENTRY_LEN: usize = 128 << 10;
/// A read never crosses a multiple of this, since the next page may be unmapped.
const READ_UNIT: u64 = 1024;

#[derive(Default)]
pub struct Environment {
    secrets: Arc<Secrets>,
    memory: Option<File>,
    /// The addresses of its entries, when they were last read.
    entries: Vec<u8>,
}

impl Environment {
    /// With the secrets that `process` started with, and those of the recorder, which a launcher may have passed on
    /// as arguments. The default has none, and learns none.
    pub fn of(process: u32) -> Self {
        let mut secrets = Secrets::of_this_process();
        let first = std::fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        first.split(|&byte| byte == 0).for_each(|entry| secrets.learn_entry(entry));
        Environment {
            secrets: secrets.into(),
            memory: File::open(format!("/proc/{process}/mem")).ok(),
            entries: Vec::new(),
        }
    }

    /// All that it has ever been seen to have. `environ` is the address of the C library's variable, or 0.
    pub fn secrets(&mut self, environ: u64) -> Arc<Secrets> {
        if let Some(memory) = &self.memory
            && let Some(entries) = read_entries(memory, environ).filter(|entries| *entries != self.entries)
        {
            let secrets = Arc::make_mut(&mut self.secrets);
            let addresses = entries.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
            let texts = addresses.filter_map(|address| read_terminated::<1>(memory, address, MAX_ENTRY_LEN));
            texts.for_each(|entry| secrets.learn_entry(&entry));
            self.entries = entries;
        }
        self.known_secrets()
    }

    /// Without another look at the process.
    pub fn known_secrets(&self) -> Arc<Secrets> {
        self.secrets.clone()
    }
}

fn read_entries(memory: &File, environ: u64) -> Option<Vec<u8>> {
    let mut table = [0; WORD];
    memory.read_exact_at(&mut table, environ).ok()?;
    read_terminated::<WORD>(memory, u64::from_ne_bytes(table), MAX_VARIABLES * WORD)
}

/// Items of `N` bytes, up to one of zeros.
fn read_terminated<const N: usize>(memory: &File, address: u64, limit: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < limit {
        let (done, next) = (bytes.len(), address.checked_add(bytes.len() as u64)?);
        bytes.resize(done + (READ_UNIT - next % READ_UNIT) as usize, 0);
        memory.read_exact_at(&mut bytes[done..], next).ok()?;
        if let Some(index) = bytes[done..].as_chunks::<N>().0.iter().position(|item| *item == [0; N]) {
            bytes.truncate(done + index * N);
            break;
        }
    }
    Some(bytes)
}
