use rewarp_trace::history::AccessKind::{Atomic, Load, Store};
use rewarp_trace::history::Space::{Global, Local, Shared};

use super::*;
use crate::unknown::{Byte, Caveat, Unknown};

const ADDRESS: u64 = 0x1000;
/// Of [`code`].
const BARRIER: u32 = 1;

fn code() -> Code {
    machine_code(&["NOP", "BAR.SYNC"])
}

fn access(step: u32, kind: AccessKind, space: Space, value: u8, (began, ended): (u64, u64)) -> Access {
    Access { step, kind, space, span: Some(Span::new(ADDRESS, 1)), value: Some([value; 16]), began, ended }
}

/// An access that only tells the time.
fn tick(step: u32, time: u64) -> Access {
    access(step, Load, Local, 0, (time, time + 1))
}

fn making(accesses: Vec<Access>) -> Thread {
    Thread { accesses, ..thread(&[0; 4]) }
}

/// The byte at each step of thread 0.
fn seen(block: &Block, space: Space) -> Vec<Byte> {
    let at = |step| with_memory(block, 0, step, |mut memory| memory.common(space, Span::new(ADDRESS, 1))[0]);
    (0..block.thread(0).len()).map(at).collect()
}

fn caveats(block: &Block, step: u32, address: u64) -> Vec<Caveat> {
    with_memory(block, 0, step, |mut memory| {
        memory.common(Global, Span::new(address, 1));
        memory.caveats
    })
}

#[test]
fn clocks_order_another_warps_store_or_leave_it_undecided() {
    let watcher = making(vec![tick(0, 10), tick(1, 30)]);
    let block =
        block(code(), 1, vec![(0, watcher), (32, making(vec![access(0, Store, Shared, 5, (20, 25))]))]);
    assert_eq!(
        seen(&block.unwrap(), Shared),
        [Err(Unknown::NotYetSet), Err(Unknown::Unordered), Ok(5), Ok(5)]
    );
}

#[test]
fn barriers_order_stores_without_a_clock() {
    let stores = vec![access(0, Store, Shared, 1, (1, 2)), access(3, Store, Shared, 2, (8, 9))];
    let steps = [0, BARRIER, BARRIER, 0];
    let block =
        block(code(), 1, vec![(0, thread(&steps)), (32, Thread { accesses: stores, ..thread(&steps) })]);
    let unordered = Err(Unknown::Unordered);
    assert_eq!(seen(&block.unwrap(), Shared), [unordered, unordered, Ok(1), unordered]);
}

#[test]
fn lanes_in_lockstep_see_each_others_stores() {
    let lane = |accesses| Thread { active_lanes: changes(&[(0, 0b111)]), ..making(accesses) };
    let store = |value| lane(vec![access(1, Store, Global, value, (3, 3))]);
    let one = block(code(), 1, vec![(0, lane(Vec::new())), (1, store(9))]);
    assert_eq!(seen(&one.unwrap(), Global), [Ok(7), Ok(7), Ok(9), Ok(9)]);
    let rivals = block(code(), 1, vec![(0, lane(Vec::new())), (1, store(9)), (2, store(8))]);
    assert_eq!(seen(&rivals.unwrap(), Global)[2], Err(Unknown::Contended));
}

#[test]
fn what_atomics_left_in_shared_memory_is_taken_from_the_next_load() {
    let after_atomics = |space, then| {
        let atomic = Access { value: None, ..access(0, Atomic, space, 0, (1, 2)) };
        let lane = |accesses| Thread { active_lanes: changes(&[(0, 0b11)]), ..making(accesses) };
        let reader = lane(vec![atomic.clone(), access(2, then, space, 4, (5, 6))]);
        seen(&block(code(), 2, vec![(0, reader), (1, lane(vec![atomic]))]).unwrap(), space)[1]
    };
    assert_eq!(after_atomics(Shared, Load), Ok(4));
    assert_eq!([after_atomics(Shared, Store), after_atomics(Global, Load)], [Err(Unknown::NotLogged); 2]);
}

#[test]
fn a_load_that_disagrees_shows_that_another_block_wrote() {
    let block = block(code(), 2, vec![(0, making(vec![access(1, Load, Global, 3, (1, 2))]))]).unwrap();
    let changed = Err(Unknown::ChangedOutside);
    assert_eq!(seen(&block, Global), [changed, changed, Ok(3), Ok(3)]);
}

#[test]
fn only_the_threads_own_access_is_free_of_doubt() {
    let own = || (0, making(vec![access(1, Load, Global, 7, (1, 2))]));
    let among_others = block(code(), 2, vec![own()]).unwrap();
    assert_eq!([0, 2].map(|step| caveats(&among_others, step, ADDRESS)), [vec![Caveat::OtherBlocks], vec![]]);
    assert_eq!(caveats(&among_others, 0, 16), [Caveat::Unreadable("no device".into())]);
    assert_eq!(caveats(&block(code(), 1, vec![own()]).unwrap(), 0, ADDRESS), []);
    let cut_short = block(code(), 1, vec![own(), (40, Thread { end: End::LogFull, ..thread(&[]) })]);
    assert_eq!(caveats(&cut_short.unwrap(), 0, ADDRESS), [Caveat::UnloggedSteps]);
}

#[test]
fn a_store_that_is_not_decoded_hides_memory_until_it_is_loaded() {
    let anywhere = Access { span: None, ..access(0, Store, Global, 0, (1, 2)) };
    let block = block(code(), 1, vec![(0, making(vec![anywhere, access(2, Load, Global, 4, (3, 4))]))]);
    assert_eq!(
        seen(&block.unwrap(), Global),
        [Ok(7), Err(Unknown::NotLogged), Err(Unknown::NotLogged), Ok(4)]
    );
}

#[test]
fn a_stack_variable_does_not_show_what_an_earlier_call_left() {
    let block = block(code(), 1, vec![(0, making(vec![access(0, Store, Local, 6, (1, 2))]))]).unwrap();
    let read = |since| with_memory(&block, 0, 3, |memory| memory.local(Span::new(ADDRESS, 1), since)[0]);
    assert_eq!([read(0), read(2)], [Ok(6), Err(Unknown::NotYetSet)]);
}

#[test]
fn lanes_correspond_again_after_diverging() {
    let code = machine_code(&["ISETP", "@P0 BRA", "FADD", "FMUL", "BSYNC", "EXIT"]);
    let long = Thread { active_lanes: changes(&[(0, 3), (2, 1), (4, 3)]), ..thread(&[0, 1, 2, 3, 4, 5]) };
    let short = Thread { active_lanes: changes(&[(0, 3)]), ..thread(&[0, 1, 4, 5]) };
    let block = block(code, 1, vec![(0, long), (1, short)]).unwrap();
    let there: Vec<_> = (0..6).map(|step| block.thread(0).corresponding(step, *block.thread(1))).collect();
    assert_eq!(there, [0, 1, 2, 2, 2, 3]);
}

#[test]
fn another_warp_corresponds_in_the_same_round_of_a_loop_with_a_barrier() {
    let steps = [0, BARRIER].repeat(3);
    let block = block(code(), 1, vec![(0, thread(&steps)), (32, thread(&steps))]).unwrap();
    assert!((0..6).all(|step| block.thread(0).corresponding(step, *block.thread(32)) == step));
}
