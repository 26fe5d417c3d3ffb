//! Stream-ordered allocation. A freed allocation keeps its bytes, and is handed out again to work that comes
//! after the free. It goes back to the device when the host waits for the free.

use std::sync::{Arc, Mutex};

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_trace::Span;

use crate::context::Context;
use crate::handles::Handles;
use crate::space::{Kind, Owner, space};
use crate::stream::Ticket;
use crate::{Result, lock};

pub static POOLS: Handles<Pool> = Handles::new();

#[derive(Default)]
pub struct Pool {
    /// How many freed bytes it keeps when the host waits.
    pub threshold: Mutex<u64>,
}

struct Freed {
    /// With its padding.
    taken: Span,
    owner: Owner,
    moment: Ticket,
}

static FREED: Mutex<Vec<Freed>> = Mutex::new(Vec::new());

pub fn default_of(device: i32) -> Handle {
    let handle = Handle(0x200 + 0x10 * device as usize);
    if POOLS.get(handle).is_err() {
        POOLS.set(handle, Pool::default());
    }
    handle
}

pub fn allocate(context: &Context, pool: Handle, stream: Handle, size: u64) -> Result<u64> {
    let (now, owner) = (context.stream(stream)?.end(), Owner { group: pool, ..context.owner() });
    let mut freed = lock(&FREED);
    let is_ready = |it: &Freed| it.owner == owner && (now.follows(&it.moment) || it.moment.is_done());
    let fitting = (0..freed.len()).filter(|&at| freed[at].taken.len >= size && is_ready(&freed[at]));
    let Some(best) = fitting.min_by_key(|&at| freed[at].taken.len) else {
        return space().allocate(size, Kind::Device, owner);
    };
    let start = freed.remove(best).taken.start;
    space().resize(start, size);
    Ok(start)
}

pub fn free(context: &Arc<Context>, stream: Handle, address: u64) -> Result {
    let moment = context.enqueue(stream, |_| Ok(()))?;
    let mut freed = lock(&FREED);
    let is_twice = freed.iter().any(|it| it.taken.start == address);
    let found = space().device_allocation(address).filter(|_| !is_twice);
    let (taken, owner) = found.ok_or(Status::INVALID_VALUE)?;
    // Work that was queued before the free may still name any of its bytes.
    space().resize(address, taken.len);
    freed.push(Freed { taken, owner, moment });
    Ok(())
}

/// Gives back the chosen ones whose time has come, until each pool has no more than it may keep.
fn release(is_chosen: impl Fn(&Freed) -> bool, kept: impl Fn(&Pool) -> u64) {
    let mut freed = lock(&FREED);
    for at in (0..freed.len()).rev() {
        let group = freed[at].owner.group;
        let held = || freed.iter().filter(|it| it.owner.group == group).map(|it| it.taken.len).sum::<u64>();
        let kept = POOLS.get(group).map_or(0, |pool| kept(&pool));
        if is_chosen(&freed[at]) && freed[at].moment.is_done() && (kept == 0 || held() > kept) {
            space().free(freed.remove(at).taken.start);
        }
    }
}

pub fn host_waited_for(tickets: &[Ticket]) {
    release(|freed| tickets.iter().any(|it| it.follows(&freed.moment)), |pool| *lock(&pool.threshold));
}

pub fn host_waited_for_all_of(context: Handle) {
    release(|freed| freed.owner.context == context, |pool| *lock(&pool.threshold));
}

pub fn trim(pool: Handle, kept: u64) {
    release(|freed| freed.owner.group == pool, |_| kept);
}

pub fn forget_context(context: Handle) {
    lock(&FREED).retain(|freed| freed.owner.context != context);
}
