//! Functions that the driver calls on the host, in a stream's turn.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use rewarp_driver::abi::{Handle, HostNode};

use super::memory::Rows;
use crate::real::driver;

/// A function, with the data that it takes.
#[derive(Clone, Copy)]
pub struct Callback(HostNode);

impl Callback {
    /// # Safety
    /// The program has given it to the driver.
    pub unsafe fn of_program(node: HostNode) -> Self {
        Callback(node)
    }

    /// It serves for one call: one launch of a graph, or one place in a stream. Afterwards the work behind it has what
    /// was stored to managed memory.
    pub fn once<F: FnOnce() + Send + 'static>(action: F) -> Self {
        unsafe extern "C" fn run<F: FnOnce()>(action: *mut c_void) {
            // SAFETY: the box was given up for this one call.
            (unsafe { Box::from_raw(action.cast::<F>()) })();
            crate::pager::faults::after_host_function();
        }
        Callback(HostNode { function: Some(run::<F>), data: Box::into_raw(Box::new(action)) as usize })
    }

    pub fn call(self) {
        // SAFETY: the function takes this data.
        self.0.function.inspect(|function| unsafe { function(self.0.data as *mut c_void) });
    }

    /// False if the driver refuses.
    pub fn queue(self, stream: Handle) -> bool {
        // SAFETY: the function takes this data.
        let queue = |function| unsafe { driver().cuLaunchHostFunc(stream, function as _, self.0.data as _) };
        self.0.function.is_some_and(|function| queue(function).is_ok())
    }

    /// For later launches of a graph. False if the driver refuses.
    pub fn put_in(self, exec: Handle, node: Handle) -> bool {
        driver().set_host_function(exec, node, self.0).is_ok()
    }
}

/// Rows that a callback reads in a stream's turn. Freeing pinned memory waits for the streams.
#[derive(Clone)]
pub struct Reading(Arc<(Rows, OnceLock<Vec<u8>>)>);

impl Reading {
    pub fn of(rows: Rows) -> Self {
        Reading(Arc::new((rows, OnceLock::new())))
    }

    pub fn rows(&self) -> Rows {
        self.0.0
    }

    /// `None` if the stream has not got there.
    pub fn taken(&self) -> Option<&[u8]> {
        self.0.1.get().map(Vec::as_slice)
    }

    /// If the stream has not got there, they are read at once.
    pub fn now(&self) -> &[u8] {
        self.0.1.get_or_init(|| self.rows().bytes().into_owned())
    }
}
