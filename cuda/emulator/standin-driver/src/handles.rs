//! Handles are numbers that are never reused, so a stale one is an error and not another object.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;

use crate::{Result, lock};

pub struct Handles<T>(Mutex<BTreeMap<usize, Arc<T>>>);

pub fn fresh() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    Handle(NEXT.fetch_add(0x10, Ordering::Relaxed))
}

impl<T> Handles<T> {
    pub const fn new() -> Self {
        Handles(Mutex::new(BTreeMap::new()))
    }

    pub fn add(&self, object: impl Into<Arc<T>>) -> Handle {
        let handle = fresh();
        self.set(handle, object);
        handle
    }

    pub fn set(&self, handle: Handle, object: impl Into<Arc<T>>) {
        lock(&self.0).insert(handle.0, object.into());
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        lock(&self.0).get(&handle.0).cloned().ok_or(Status::INVALID_HANDLE)
    }

    pub fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        lock(&self.0).remove(&handle.0).ok_or(Status::INVALID_HANDLE)
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        lock(&self.0).values().cloned().collect()
    }
}
