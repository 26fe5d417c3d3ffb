//! What the hooks of C library functions share. They run in signal handlers, so nothing here allocates.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// Declares functions that give the C library's own, or another preloaded library's. A thread that is cancelled
/// unwinds through them.
macro_rules! next_functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        mod next {
            use super::*;
            $(pub fn $name() -> unsafe extern "C-unwind" fn($($type),*) -> $result {
                use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
                static FOUND: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
                // SAFETY: the name ends in NUL, and glibc has a function of that name and signature.
                unsafe {
                    if FOUND.load(Relaxed).is_null() {
                        FOUND.store(libc::dlsym(libc::RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast()), Relaxed);
                    }
                    std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C-unwind" fn($($type),*) -> $result>(FOUND.load(Relaxed))
                }
            })*

            /// `dlsym` is not safe in a signal handler.
            pub fn find_all() {
                $($name();)*
            }
        }
    };
}

pub(super) use next_functions;

pub fn keeping_errno<T>(action: impl FnOnce() -> T) -> T {
    // SAFETY: each thread has an `errno` for as long as it runs.
    unsafe {
        let errno = *libc::__errno_location();
        let result = action();
        *libc::__errno_location() = errno;
        result
    }
}

pub fn without_signals<T>(action: impl FnOnce() -> T) -> T {
    /// A panic too puts the mask back.
    struct Restore(libc::sigset_t);
    impl Drop for Restore {
        fn drop(&mut self) {
            super::masks::set(&self.0);
        }
    }
    let _before = Restore(block_signals());
    action()
}

/// Gives the mask before.
pub fn block_signals() -> libc::sigset_t {
    // SAFETY: zeros are a set, which the call fills.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        super::masks::set(&all)
    }
}

pub fn this_thread() -> u64 {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
}

/// A lock that a signal handler can ask for while its thread holds it.
pub struct Lock<T> {
    holder: AtomicU64,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder touches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    /// A handler may have jumped out of the holder.
    const PATIENCE: Duration = Duration::from_secs(10);
    const BROKEN: u64 = 1;

    pub const fn new(value: T) -> Self {
        Lock { holder: AtomicU64::new(0), value: UnsafeCell::new(value) }
    }

    /// `None` if this thread has it already, or it is never let go.
    pub fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> Option<R> {
        let (this, mut began) = (this_thread(), None);
        while let Err(holder) = self.holder.compare_exchange(0, this, Ordering::Acquire, Ordering::Relaxed) {
            if holder == this || holder == Self::BROKEN {
                return None;
            }
            if began.get_or_insert_with(Instant::now).elapsed() > Self::PATIENCE {
                let _ =
                    self.holder.compare_exchange(holder, Self::BROKEN, Ordering::Relaxed, Ordering::Relaxed);
            }
            let nap = libc::timespec { tv_sec: 0, tv_nsec: 20_000 };
            // SAFETY: the kernel only reads `nap`. The library's function would act on a cancellation.
            unsafe { libc::syscall(libc::SYS_nanosleep, &raw const nap, 0) };
        }
        // SAFETY: this thread is the holder.
        let result = action(unsafe { &mut *self.value.get() });
        self.holder.store(0, Ordering::Release);
        Some(result)
    }

    /// In a forked child, where its holder may not be.
    pub fn free_after_fork(&self) {
        self.holder.store(0, Ordering::Relaxed);
    }
}
