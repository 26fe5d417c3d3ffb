//! Copies what the program prints to the collector. The bytes still go straight to its own descriptors, so it sees
//! the terminal or pipe that it would, and needs no collector to print.
//!
//! `transfers` replaces `write`. Stdio calls glibc's own through a table, whose entry is replaced. What waits in
//! `stdout`'s buffer is sent before the next event, so text is where it was printed and not where it was flushed.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use rewarp_ring::host::{Printed, SharedCounters};
use rewarp_ring::{Kind, Producer};

use super::libc_calls::{Lock, keeping_errno};

/// The front of glibc's `FILE`, which its ABI fixes.
#[repr(C)]
struct Stream {
    reading: [usize; 4],
    write_base: AtomicUsize,
    write_end: AtomicUsize,
}

unsafe extern "C-unwind" {
    safe static _IO_2_1_stdout_: Stream;
    fn _IO_file_write(stream: *const Stream, bytes: *const u8, len: isize) -> isize;
    fn ftrylockfile(stream: *const Stream) -> c_int;
    fn funlockfile(stream: *const Stream);
}

const MESSAGE_BYTES: usize = 64 << 10;
/// Kept until the process first uses the GPU.
const EARLY_BYTES: usize = 1 << 20;

static IS_ON: AtomicBool = AtomicBool::new(false);
static LANE: Lock<Option<(Producer, SharedCounters)>> = Lock::new(None);
static EARLY: Lock<Early> = Lock::new(Early { bytes: [0; EARLY_BYTES], used: 0, omitted: [0; 2] });
/// How much of `stdout`'s buffer has been sent. It changes under that stream's lock.
static AHEAD: AtomicUsize = AtomicUsize::new(0);

/// Each text follows a word: its length, doubled, and 1 if it is of stderr.
struct Early {
    bytes: [u8; EARLY_BYTES],
    used: usize,
    omitted: [u64; 2],
}

impl Early {
    fn add(&mut self, is_stderr: bool, text: &[u8]) {
        let header = ((text.len() as u32) << 1 | u32::from(is_stderr)).to_ne_bytes();
        match self.bytes.get_mut(self.used..self.used + header.len() + text.len()) {
            Some(room) if self.omitted == [0; 2] => {
                room[..header.len()].copy_from_slice(&header);
                room[header.len()..].copy_from_slice(text);
                self.used += room.len();
            }
            _ => self.omitted[usize::from(is_stderr)] += text.len() as u64,
        }
    }

    fn send(&self, lane: &mut (Producer, SharedCounters)) {
        let mut rest = &self.bytes[..self.used];
        while let Some((header, after)) = rest.split_first_chunk() {
            let header = u32::from_ne_bytes(*header);
            let (text, after) = after.split_at(header as usize >> 1);
            send_text(lane, header & 1 == 1, text, 0);
            rest = after;
        }
        for (is_stderr, omitted) in [false, true].into_iter().zip(self.omitted).filter(|it| it.1 > 0) {
            send_text(lane, is_stderr, &[], omitted);
        }
    }
}

pub fn begin() {
    IS_ON.store(true, Relaxed);
    replace_stdio_write();
}

pub fn connect(lane: Producer, counters: SharedCounters) {
    LANE.with(|slot| EARLY.with(|early| early.send(slot.insert((lane, counters)))));
}

/// A child that is forked before the GPU is used may get a trace of its own.
pub fn after_fork() {
    LANE.free_after_fork();
    EARLY.free_after_fork();
    IS_ON.fetch_and(LANE.with(|lane| lane.is_none()) == Some(true), Relaxed);
    EARLY.with(|early| (early.used, early.omitted) = (0, [0; 2]));
}

fn send_text((lane, counters): &mut (Producer, SharedCounters), is_stderr: bool, text: &[u8], omitted: u64) {
    if lane
        .send_joined(Kind::Chunk, &Printed { mark: counters.mark(), is_stderr, omitted }.bytes(), text)
        .is_err()
    {
        IS_ON.store(false, Relaxed);
    }
}

/// # Safety
/// The bytes must be readable.
unsafe fn keep(is_stderr: bool, bytes: *const u8, len: usize) {
    // SAFETY: the caller's promise.
    for text in unsafe { std::slice::from_raw_parts(bytes, len) }.chunks(MESSAGE_BYTES) {
        LANE.with(|lane| match lane {
            Some(lane) => send_text(lane, is_stderr, text, 0),
            None => drop(EARLY.with(|early| early.add(is_stderr, text))),
        });
    }
}

/// # Safety
/// The kernel must just have written `len` of these bytes, if that is positive.
pub(super) unsafe fn keep_written(file: c_int, bytes: *const u8, len: isize) {
    if matches!(file, libc::STDOUT_FILENO | libc::STDERR_FILENO) && len > 0 && IS_ON.load(Relaxed) {
        keeping_errno(|| {
            catch_up();
            // SAFETY: the caller's promise.
            unsafe { keep(file == libc::STDERR_FILENO, bytes, len as usize) };
        });
    }
}

/// The start and length of what `stdout` has not yet flushed.
fn buffered() -> (usize, usize) {
    let start = _IO_2_1_stdout_.write_base.load(Relaxed);
    (start, _IO_2_1_stdout_.write_end.load(Relaxed).saturating_sub(start))
}

/// Sends what is new in `stdout`'s buffer. With nothing new it costs three loads.
#[inline]
pub fn catch_up() {
    if buffered().1 != AHEAD.load(Relaxed) && IS_ON.load(Relaxed) {
        send_buffered();
    }
}

#[cold]
fn send_buffered() {
    // SAFETY: the stream is never freed, and its buffer stays as it is under its lock.
    unsafe {
        if ftrylockfile(&_IO_2_1_stdout_) == 0 {
            let (start, len) = buffered();
            let ahead = AHEAD.swap(len, Relaxed);
            if len > ahead {
                keep(false, (start + ahead) as *const u8, len - ahead);
            }
            funlockfile(&_IO_2_1_stdout_);
        }
    }
}

unsafe extern "C-unwind" fn stdio_write(stream: *const Stream, bytes: *const u8, len: isize) -> isize {
    // SAFETY: glibc's own arguments, and the stream is locked.
    unsafe {
        let written = _IO_file_write(stream, bytes, len);
        if !std::ptr::eq(stream, &_IO_2_1_stdout_) {
            keep_written(keeping_errno(|| libc::fileno(stream.cast_mut().cast())), bytes, written);
        } else if IS_ON.load(Relaxed) {
            let ahead = AHEAD.swap(0, Relaxed);
            if written > ahead as isize {
                keeping_errno(|| keep(false, bytes.add(ahead), written as usize - ahead));
            }
        }
        written
    }
}

/// Glibc checks where a stream's table is, so the stream cannot be given another.
fn replace_stdio_write() {
    const WRITE: usize = 15;
    const PAGE: usize = 4096;
    for table in [c"_IO_file_jumps", c"_IO_wfile_jumps"] {
        // SAFETY: the table has 21 entries, and this one is changed only if it is the function that it should be. Its
        // page stays writable, since it may have been.
        unsafe {
            let table = libc::dlsym(libc::RTLD_NEXT, table.as_ptr()).cast::<*mut c_void>();
            let entry = table.wrapping_add(WRITE);
            let page = entry.map_addr(|address| address & !(PAGE - 1)).cast();
            if !table.is_null()
                && *entry == _IO_file_write as *mut c_void
                && libc::mprotect(page, PAGE, libc::PROT_READ | libc::PROT_WRITE) == 0
            {
                *entry = stdio_write as *mut c_void;
            }
        }
    }
}

/// Lets what the program has printed come before a message, unless it is printing now.
pub fn flush() {
    // SAFETY: it is glibc's own stream, and a `Stream` is the front of a `FILE`.
    unsafe {
        if ftrylockfile(&_IO_2_1_stdout_) == 0 {
            libc::fflush((&raw const _IO_2_1_stdout_).cast_mut().cast());
            funlockfile(&_IO_2_1_stdout_);
        }
    }
}
