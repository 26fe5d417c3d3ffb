//! Pages that other processes can map: an anonymous file, which they open through `/proc`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use memmap2::MmapRaw;
use nix::sys::memfd::{MFdFlags, memfd_create};
use rewarp_driver::Status;
use rewarp_driver::abi::IpcHandle;

use crate::{Result, require};

pub struct SharedPages {
    pub file: File,
    pub pages: Arc<MmapRaw>,
}

impl SharedPages {
    pub fn new(len: u64) -> Result<Self> {
        let file =
            File::from(memfd_create("rewarp", MFdFlags::MFD_CLOEXEC).map_err(|_| Status::OUT_OF_MEMORY)?);
        file.set_len(len).map_err(|_| Status::OUT_OF_MEMORY)?;
        Self::map(file)
    }

    fn map(file: File) -> Result<Self> {
        let pages = Arc::new(MmapRaw::map_raw(&file).map_err(|_| Status::OUT_OF_MEMORY)?);
        Ok(SharedPages { file, pages })
    }

    pub fn open(process: u64, descriptor: u64) -> Result<Self> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        let is_ours = std::fs::read_link(&path).is_ok_and(|name| name.starts_with("/memfd:rewarp (deleted)"));
        require(is_ours, Status::INVALID_VALUE)?;
        Self::map(File::options().read(true).write(true).open(path).map_err(|_| Status::INVALID_VALUE)?)
    }

    fn inode(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.ino())
    }

    /// `details` are for the importer.
    pub fn handle(&self, details: [u64; 2]) -> IpcHandle {
        let words =
            [std::process::id().into(), self.file.as_raw_fd() as u64, self.inode(), details[0], details[1]];
        let mut handle = IpcHandle([0; 64]);
        handle.0[..40].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        handle
    }

    /// As with the driver, a process cannot open a handle of its own.
    pub fn from_handle(handle: IpcHandle) -> Result<(Self, [u64; 2])> {
        let word = |index: usize| u64::from_le_bytes(handle.0.as_chunks().0[index]);
        require(word(0) != std::process::id().into(), Status::INVALID_CONTEXT)?;
        let opened = Self::open(word(0), word(1))?;
        require(opened.inode() == word(2), Status::INVALID_VALUE).map(|()| (opened, [word(3), word(4)]))
    }
}
