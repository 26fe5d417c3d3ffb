//! The program's memory and process, as the safe part of the shim needs them.
#![allow(unsafe_code)]

pub mod checkpoint;
mod libc_calls;
pub mod output;
pub mod signals;
pub mod stack;
mod transfers;

use std::ffi::{c_int, c_void};
use std::io;
use std::path::Path;
use std::thread::JoinHandle;
use std::time::Duration;

use rewarp_driver::abi::Handle;
use rewarp_ring::Producer;
use rewarp_ring::host::{VARIABLE, WITH_MEMORY};
use rewarp_trace::Span;

use crate::call;
use crate::recording::Recording;
pub use transfers::tell;

/// Host memory that the driver has pinned, or has just read or written for this very call.
pub fn bytes<'a>(span: Span) -> &'a [u8] {
    if span.len == 0 {
        return &[];
    }
    // SAFETY: callers pass only such memory, and use the slice before the hook returns.
    unsafe { std::slice::from_raw_parts(span.start as *const u8, span.len as usize) }
}

/// Whether `address` is in memory of the host's that the driver was never told of, such as `malloc`'s.
pub fn is_plain_memory(address: u64) -> bool {
    let mut byte = 0u8;
    let to = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let from = libc::iovec { iov_base: address as *mut libc::c_void, iov_len: 1 };
    // SAFETY: the kernel checks the address, and writes only to `byte`.
    let is_readable = || unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) } == 1;
    // Smaller numbers are more often sizes than addresses.
    (1 << 32..1 << 47).contains(&address)
        && !crate::interpose::driver().knows_address(address)
        && is_readable()
}

/// The start of the driver's own record of a function. No call tells a device function's address, but
/// that record holds it.
pub fn words_of(function: Handle) -> [u64; 32] {
    // SAFETY: the handle came from the driver, where it is a pointer to a structure of over 256 bytes.
    unsafe { (function.0 as *const [u64; 32]).read_unaligned() }
}

/// Starts a thread that never takes one of the program's signals.
pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<JoinHandle<T>> {
    libc_calls::without_signals(|| std::thread::Builder::new().name("rewarp".into()).spawn(work))
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

/// A program prints before it uses the GPU.
extern "C" fn at_load() {
    extern "C" fn in_child() {
        output::after_fork();
        signals::after_fork();
    }
    transfers::prepare();
    signals::prepare();
    if std::env::var_os(VARIABLE).is_some() {
        output::begin();
        // SAFETY: the shim is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}

/// AddressSanitizer refuses to start behind a preloaded library, which might hide its `malloc`. The shim does not.
/// `ASAN_OPTIONS` says the same for programs that define this function themselves.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"verify_asan_link_order=0:print_suppressions=0".as_ptr()
}

/// Rewarp's libraries keep some memory until the process ends. That must not fail the program's check for leaks.
#[unsafe(no_mangle)]
extern "C" fn __lsan_default_suppressions() -> *const std::ffi::c_char {
    c"leak:librewarp".as_ptr()
}

/// From now on the collector gets the process's output and crashes, if it wants them. `socket` is the collector's.
pub fn connect(ring: &mut Producer, socket: &Path) -> io::Result<()> {
    unsafe extern "C" {
        static environ: *const *const u8;
    }
    if std::env::var_os(VARIABLE).is_none() {
        return Ok(());
    }
    output::connect(ring.lane_of_output()?, ring.counters());
    ring.counters().set_environ((&raw const environ).addr() as u64);
    checkpoint::use_door(ring.counters(), socket);
    signals::watch();
    Ok(())
}

pub fn keeps_memory() -> bool {
    std::env::var_os(VARIABLE).is_some_and(|value| value == WITH_MEMORY)
}

/// Arranges for a last hash point at exit, for forked children to record nothing, and for the recording to be tended
/// while the program makes no calls.
pub fn watch_process() -> io::Result<()> {
    const TEND_EVERY: Duration = Duration::from_millis(20);
    const ROUNDS_PER_LOOK: u64 = 25;
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn in_child() {
        call::stop();
    }
    extern "C" fn at_exit(status: c_int, _: *mut c_void) {
        call::outside_hooks(|recording| recording.exiting(status & 0xff));
        signals::give_way();
    }
    // SAFETY: the shim is never unloaded. The runtime and the driver registered their exit handlers
    // earlier, so those run after this one.
    unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
        on_exit(at_exit, std::ptr::null_mut());
    }
    let tend = || {
        for round in 1u64.. {
            if call::with_recording(Recording::tend) != Some(true)
                || round % ROUNDS_PER_LOOK == 0 && is_last_thread()
            {
                break;
            }
            std::thread::sleep(TEND_EVERY);
        }
    };
    spawn(tend).map(drop)
}

/// A program whose `main` calls `pthread_exit` ends with its last thread. The first is still counted then.
fn is_last_thread() -> bool {
    let status = std::fs::read("/proc/self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t2\n")
}

/// The time since boot, to within a few milliseconds. It costs a launch a fraction of what `Instant::now` does.
#[inline]
pub fn coarse_clock() -> std::time::Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only fills `now`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &raw mut now) };
    std::time::Duration::new(now.tv_sec.cast_unsigned(), now.tv_nsec as u32)
}
