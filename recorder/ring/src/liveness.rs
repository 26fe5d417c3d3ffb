//! How each end of a ring learns that the other is gone. The program holds no descriptor for it, so it may close or
//! replace any that it likes.

use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use memmap2::{Advice, Mmap, MmapOptions, MmapRaw};
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::{COLLECTOR, counter};

/// The kernel sets this bit in a robust mutex's first word when its holder ends.
const FUTEX_OWNER_DIED: u64 = 1 << 30;

/// The program's sign of life: a mapping of a locked, empty file. A lock lasts until the last reference to its open
/// file has gone, and a mapping is one. So it ends when the process exits or calls `exec`; forks do not inherit it.
pub struct ProgramAlive {
    _mapping: Mmap,
}

impl ProgramAlive {
    /// The file is for [`ProgramWatch::new`].
    pub fn new() -> io::Result<(Self, File)> {
        let file = File::from(memfd_create(c"rewarp-ring", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(1)?;
        file.lock()?;
        // SAFETY: nothing reads the mapping.
        let mapping = unsafe { MmapOptions::new().map(&file)? };
        mapping.advise(Advice::DontFork)?;
        Ok((ProgramAlive { _mapping: mapping }, file))
    }
}

pub struct ProgramWatch(File);

impl ProgramWatch {
    /// A descriptor that came over a socket shares the program's lock, so the file is opened anew.
    pub fn new(received: &File) -> io::Result<Self> {
        File::open(format!("/proc/self/fd/{}", received.as_raw_fd())).map(ProgramWatch)
    }

    pub fn is_gone(&self) -> bool {
        !matches!(self.0.try_lock(), Err(TryLockError::WouldBlock))
    }
}

/// The collector's sign of life: a thread that holds a robust mutex in the ring until this is dropped, or the
/// collector is killed. It never unlocks, since that would follow pointers that the program can write over.
pub struct CollectorAlive {
    holder: Option<(Sender<()>, JoinHandle<()>)>,
    _memory: Arc<MmapRaw>,
}

impl CollectorAlive {
    pub fn new(memory: Arc<MmapRaw>) -> io::Result<Self> {
        let ((keep, released), (tell, locked)) = (channel(), channel());
        let address = memory.as_mut_ptr() as usize + COLLECTOR;
        let holder = std::thread::Builder::new().spawn(move || {
            let mutex = address as *mut libc::pthread_mutex_t;
            // SAFETY: the mutex has a cache line of the mapping to itself, and the mapping outlives this thread.
            let error = unsafe {
                let mut attributes = std::mem::zeroed();
                libc::pthread_mutexattr_init(&mut attributes);
                libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
                libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
                match libc::pthread_mutex_init(mutex, &attributes) {
                    0 => libc::pthread_mutex_lock(mutex),
                    error => error,
                }
            };
            let _ = tell.send(error);
            let _ = released.recv();
        })?;
        let alive = CollectorAlive { holder: Some((keep, holder)), _memory: memory };
        match locked.recv().map_err(io::Error::other)? {
            0 => Ok(alive),
            error => Err(io::Error::from_raw_os_error(error)),
        }
    }

    pub fn has_ended(memory: &MmapRaw) -> bool {
        counter(memory, COLLECTOR).load(Ordering::Relaxed) & FUTEX_OWNER_DIED != 0
    }
}

impl Drop for CollectorAlive {
    fn drop(&mut self) {
        if let Some((keep, holder)) = self.holder.take() {
            drop(keep);
            let _ = holder.join();
        }
    }
}
