//! `process_vm_readv` and `process_vm_writev` on another recorded process's managed memory, as MPI makes them for large
//! messages. Linux fails them on a closed page, so the owner does the copy, over a socket.
//!
//! The owner first has the asker read a secret from its memory, so that nobody gets more than Linux would give them. Only
//! a rank listens, since that takes a thread.

use std::ffi::c_ulong;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use libc::{iovec, pid_t};
use rewarp_driver::addresses::MANAGED;
use rewarp_trace::Span;

use super::bounce::{self, Direction};
use super::libc_calls::{keeping_errno, next_functions};
use super::{masks, spawn};
use crate::pager;

next_functions! {
    fn process_vm_readv(process: pid_t, local: *const iovec, locals: c_ulong, remote: *const iovec, remotes: c_ulong, flags: c_ulong) -> isize;
    fn process_vm_writev(process: pid_t, local: *const iovec, locals: c_ulong, remote: *const iovec, remotes: c_ulong, flags: c_ulong) -> isize;
}

const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];
const PATIENCE: Duration = Duration::from_secs(30);
/// For the secret, which anyone may be asked for.
const PATIENCE_FOR_PROOF: Duration = Duration::from_secs(2);

type Secret = [u8; 16];

fn address_of(process: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("rewarp-managed-{process}"))
}

pub fn listen() {
    let is_rank = RANK_VARIABLES.iter().any(|name| std::env::var_os(name).is_some());
    let listener =
        is_rank.then(|| address_of(std::process::id()).and_then(|it| UnixListener::bind_addr(&it)));
    if let Some(Ok(listener)) = listener {
        let _ = spawn(move || {
            masks::unblock_faults();
            listener.incoming().map_while(Result::ok).for_each(|asker| _ = answer(asker));
        });
    }
}

fn word(socket: &mut UnixStream) -> io::Result<u64> {
    let mut bytes = [0; 8];
    socket.read_exact(&mut bytes).map(|()| u64::from_le_bytes(bytes))
}

fn be_patient(socket: &UnixStream, patience: Duration) -> io::Result<()> {
    socket.set_read_timeout(Some(patience)).and(socket.set_write_timeout(Some(patience)))
}

fn answer(mut asker: UnixStream) -> io::Result<()> {
    let (mut secret, mut proof) = (Secret::default(), Secret::default());
    std::fs::File::open("/dev/urandom")?.read_exact(&mut secret)?;
    be_patient(&asker, PATIENCE_FOR_PROOF)?;
    asker.write_all(&(std::hint::black_box(&secret).as_ptr() as u64).to_le_bytes())?;
    asker.read_exact(&mut proof)?;
    be_patient(&asker, PATIENCE)?;
    let (start, len, is_store) = (word(&mut asker)?, word(&mut asker)?, word(&mut asker)? != 0);
    let chunk = pager::with(|pager| pager.chunk_at(start)).filter(|_| proof == secret);
    chunk.filter(|it| it.covers(Span::new(start, len))).ok_or(io::ErrorKind::PermissionDenied)?;
    // SAFETY: the memory is mapped, and the program has asked for this access.
    let bytes = unsafe { std::slice::from_raw_parts_mut(start as *mut u8, len as usize) };
    // The shim's own system calls go through its hooks too.
    if is_store {
        asker.read_exact(bytes).and_then(|()| asker.write_all(&[0; 8]))
    } else {
        asker.write_all(bytes)
    }
}

/// Copies between `own` and as many bytes at `start` in the other process.
fn ask(process: pid_t, start: u64, own: &mut [u8], direction: Direction) -> io::Result<()> {
    let (mut owner, mut proof) =
        (UnixStream::connect_addr(&address_of(process.cast_unsigned())?)?, Secret::default());
    be_patient(&owner, PATIENCE)?;
    let [to, from] = [proof.as_mut_ptr() as u64, word(&mut owner)?]
        .map(|it| iovec { iov_base: it as _, iov_len: proof.len() });
    // SAFETY: the kernel checks the other's address, and writes only to `proof`.
    if unsafe { next::process_vm_readv()(process, &to, 1, &from, 1, 0) } < 0 {
        return Err(io::Error::last_os_error());
    }
    let request = [start, own.len() as u64, (direction == Direction::Out).into()].map(u64::to_le_bytes);
    owner.write_all(&[&proof, request.as_flattened()].concat())?;
    match direction {
        Direction::In => owner.read_exact(own),
        Direction::Out => owner.write_all(own).and_then(|()| word(&mut owner).map(drop)),
    }
}

/// # Safety
/// The arguments are those of the call that `real` makes.
unsafe fn transfer(
    process: pid_t,
    (local, locals): (*const iovec, c_ulong),
    (remote, remotes): (*const iovec, c_ulong),
    direction: Direction,
    real: impl Fn(*const iovec, c_ulong, *const iovec, c_ulong) -> isize,
) -> isize {
    // SAFETY: the caller's promise. Each piece lies within one of the program's own parts on either side.
    unsafe {
        let list = |first: *const iovec, count| match count {
            1..=1024 if !first.is_null() => std::slice::from_raw_parts(first, count as usize),
            _ => &[],
        };
        let is_managed = |part: &iovec| MANAGED.contains(&(part.iov_base as u64));
        let plainly = |own: *const iovec, count, other, others| {
            bounce::parts(own, count as usize, direction, |own| real(own, count, other, others))
        };
        if !list(remote, remotes).iter().any(is_managed) {
            return plainly(local, locals, remote, remotes);
        }
        let filled = |first, count| {
            Vec::from_iter(list(first, count).iter().rev().filter(|it| it.iov_len > 0).copied())
        };
        let (mut own, mut other, mut moved) = (filled(local, locals), filled(remote, remotes), 0);
        while let Some((here, there)) = own.last().zip(other.last()) {
            let len = here.iov_len.min(there.iov_len);
            let [here, there] = [here, there].map(|&it| iovec { iov_len: len, ..it });
            let bytes = std::slice::from_raw_parts_mut(here.iov_base.cast(), len);
            let is_answered = is_managed(&there)
                && keeping_errno(|| ask(process, there.iov_base as u64, bytes, direction).is_ok());
            let done = if is_answered { len as isize } else { plainly(&here, 1, &there, 1) };
            if done != len as isize {
                return if moved > 0 { moved + done.max(0) } else { done };
            }
            moved += done;
            for parts in [&mut own, &mut other] {
                let rest = parts.pop().filter(|it| it.iov_len > len);
                parts.extend(
                    rest.map(|it| iovec { iov_base: it.iov_base.byte_add(len), iov_len: it.iov_len - len }),
                );
            }
        }
        moved
    }
}

macro_rules! hooks {
    ($($name:ident: $direction:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            process: pid_t, local: *const iovec, locals: c_ulong, remote: *const iovec, remotes: c_ulong, flags: c_ulong,
        ) -> isize {
            // SAFETY: the program's own call, or parts of it.
            unsafe {
                let real = |local, locals, remote, remotes| next::$name()(process, local, locals, remote, remotes, flags);
                transfer(process, (local, locals), (remote, remotes), Direction::$direction, real)
            }
        }
    )*};
}

hooks! {
    process_vm_readv: In;
    process_vm_writev: Out;
}

pub fn prepare() {
    next::find_all();
}
