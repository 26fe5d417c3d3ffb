//! Exclusive-process mode, in which a device refuses a context to every process but the one that has one.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// Names a folder. The processes that are given the same one share their devices, in that mode.
pub const VARIABLE: &str = "REWARP_EMULATED_EXCLUSIVE";

/// Keeps other processes off a device until the process's last claim on it is dropped.
#[derive(Default)]
pub struct Claim {
    _lock: Option<Arc<File>>,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("another process has the device")]
    Taken,
    #[error("{VARIABLE} is {0:?}, and must be a folder that can be written to: {1}")]
    Setting(PathBuf, std::io::Error),
}

/// `None` unless that mode is on.
pub fn folder() -> Option<PathBuf> {
    std::env::var_os(VARIABLE).filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

pub fn claim(device: i32) -> Result<Claim, Refusal> {
    static HELD: Mutex<BTreeMap<i32, Weak<File>>> = Mutex::new(BTreeMap::new());
    let Some(folder) = folder() else { return Ok(Claim::default()) };
    let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(lock) = held.get(&device).and_then(Weak::upgrade) {
        return Ok(Claim { _lock: Some(lock) });
    }
    let file = File::create(folder.join(format!("device-{device}")));
    match file.map_err(TryLockError::Error).and_then(|file| file.try_lock().map(|()| Arc::new(file))) {
        Ok(lock) => {
            held.insert(device, Arc::downgrade(&lock));
            Ok(Claim { _lock: Some(lock) })
        }
        Err(TryLockError::WouldBlock) => Err(Refusal::Taken),
        Err(TryLockError::Error(cause)) => Err(Refusal::Setting(folder, cause)),
    }
}
