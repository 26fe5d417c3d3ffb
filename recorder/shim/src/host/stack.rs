//! Gives the shim a stack of its own in threads and fibers that have little.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;

use crate::caller::unwind::{InnermostFrame, thread_stack};

/// With less than this left, a call goes to the other stack.
const NEEDED_BYTES: u64 = 512 << 10;
const GUARD_BYTES: usize = 4096;

thread_local! {
    /// The stack pointers at which a call has room. It is empty until the thread's first call.
    static ROOMY: Cell<(u64, u64)> = const { Cell::new((0, 0)) };
    /// While the thread is on the other stack: where it left its own. Null if that is a fiber's.
    static LEFT_AT: Cell<*const InnermostFrame> = const { Cell::new(std::ptr::null()) };
    static KEPT: Option<Stack> = Stack::new();
}

/// Memory for a stack, above a page that faults.
pub struct Stack(*mut c_void);

impl Stack {
    pub const BYTES: usize = 1 << 20;

    pub fn new() -> Option<Self> {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the memory is new.
        unsafe {
            let start = libc::mmap(null_mut(), Self::BYTES, access, kind | libc::MAP_STACK, -1, 0);
            (start != libc::MAP_FAILED).then(|| {
                libc::mprotect(start, GUARD_BYTES, libc::PROT_NONE);
                Stack(start)
            })
        }
    }

    pub fn start(&self) -> *mut c_void {
        self.0
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: it is this value's own mapping, and no frame is on it.
        unsafe { libc::munmap(self.0, Self::BYTES) };
    }
}

/// Runs `action` where it cannot overflow the stack. Calls must not nest.
#[inline(always)]
pub fn with_room<T>(action: impl FnOnce() -> T) -> T {
    let (mut action, mut result) = (Some(action), None);
    let (here, (low, high)) = (&raw const result as u64, ROOMY.get());
    let mut run = || result = action.take().map(|action| action());
    if (low..high).contains(&here) {
        run()
    } else {
        elsewhere(&mut run)
    }
    result.expect("the action has run")
}

/// The innermost frame on the thread's own stack, for a thread that [`with_room`] has moved.
pub fn left_at() -> Option<InnermostFrame> {
    // SAFETY: it is set only while the frame that holds it is waiting for the other stack.
    unsafe { LEFT_AT.get().as_ref() }.cloned()
}

/// [`with_room`] for a signal handler that has interrupted such a call.
pub fn on_new<T>(action: impl FnOnce() -> T) -> T {
    let (mut action, mut result) = (Some(action), None);
    let mut action: &mut dyn FnMut() = &mut || result = action.take().map(|action| action());
    match Stack::new() {
        // SAFETY: the stack is new, and its end is aligned.
        Some(stack) => unsafe {
            call_on((&raw mut action).cast(), run, stack.0.wrapping_byte_add(Stack::BYTES))
        },
        None => action(),
    }
    result.expect("the action has run")
}

extern "C" fn run(action: *mut c_void) {
    // SAFETY: both callers of `call_on` pass such a reference.
    unsafe { (*action.cast::<&mut dyn FnMut()>())() }
}

#[inline(never)]
fn elsewhere(mut action: &mut dyn FnMut()) {
    let (own, top) = (thread_stack(), InnermostFrame::here());
    ROOMY.set((own.start + NEEDED_BYTES, own.end));
    if top.as_ref().is_some_and(|top| top.rsp >= own.start + NEEDED_BYTES) {
        return action();
    }
    // A thread that is exiting has lost the one that it kept.
    let kept = KEPT.try_with(|kept| kept.as_ref().map(Stack::start)).ok().flatten();
    let passing = kept.is_none().then(Stack::new).flatten();
    let Some(start) = kept.or(passing.as_ref().map(Stack::start)) else { return action() };
    LEFT_AT.set(top.as_ref().map_or(std::ptr::null(), std::ptr::from_ref));
    // SAFETY: calls do not nest, so the stack is free; and its end is aligned.
    unsafe { call_on((&raw mut action).cast(), run, start.wrapping_byte_add(Stack::BYTES)) };
    LEFT_AT.set(std::ptr::null());
}

/// Calls `function(argument)` with the stack pointer at `end`. Unwinders find the way back through `rbp`.
#[unsafe(naked)]
unsafe extern "C" fn call_on(argument: *mut c_void, function: extern "C" fn(*mut c_void), end: *mut c_void) {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, rdx",
        "call rsi",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    )
}
