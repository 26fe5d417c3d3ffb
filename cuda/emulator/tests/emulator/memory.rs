//! Mapping, and the placing of a module's symbols.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicI32, Ordering};

use rewarp_emulator::{Error, Memory, Module, Options, Placement};
use rewarp_trace::history::Cause;
use rewarp_trace::{FunctionAddress, Span, Variable};

use crate::faults::fault;
use crate::rig::{OUT, Rig};

#[test]
fn accesses_cross_mappings_and_stop_at_holes() {
    let memory = Memory::new();
    memory.map(Span::new(1001, 4)).unwrap();
    memory.map(Span::new(1005, 64 << 30)).unwrap();
    assert!(matches!(memory.map(Span::new(990, 12)), Err(Error::CannotMap { .. })));
    memory.fill(Span::new(1001, 9), &[1, 2, 3]).unwrap();
    memory.copy(1003, Span::new(1001, 6)).unwrap();
    memory.unmap(Span::new(1010, 2));
    assert!(matches!(memory.write(1008, &[9; 4]), Err(Error::Unmapped(1010))));
    let mut bytes = [0; 9];
    memory.read(1001, &mut bytes).unwrap();
    assert_eq!(bytes, [1, 2, 1, 2, 3, 1, 2, 3, 3]);
    assert!(memory.is_mapped(Span::new(1012, 60 << 30)) && !memory.is_mapped(Span::new(u64::MAX, 2)));
}

#[test]
fn a_kernel_and_the_host_signal_each_other_through_host_memory() {
    static CELLS: [AtomicI32; 3] = [const { AtomicI32::new(0) }; 3];
    let ([_, rig], address) = (Rig::each_build("cooperation.cu"), CELLS.as_ptr().expose_provenance() as u64);
    // SAFETY: a static lives for ever, and atomics may be written through any pointer.
    unsafe { rig.memory.map_host(Span::new(address, 12)) }.unwrap();
    std::thread::scope(|scope| {
        let kernel = scope.spawn(|| rig.launch("wait_for_flag", [1, 1], &[address], Options::default()));
        while CELLS[2].load(Ordering::SeqCst) == 0 && !kernel.is_finished() {
            std::thread::yield_now();
        }
        CELLS[0].store(6, Ordering::SeqCst);
    });
    assert_eq!(CELLS[1].load(Ordering::SeqCst), 7);
}

const POINTERS: &str = "
    .func (.param .b32 r) one() { st.param.b32 [r], 1; }
    .func (.param .b32 r) two() { st.param.b32 [r], 2; }
    .global .u64 changed = one;
    .global .u64 _ZTV1A[2] = {one, two};
    .entry k(.param .u64 out, .param .u64 pointer) { .reg .b64 p, f; .reg .b32 v; .param .b32 r;
        ld.param.u64 p, [out]; ld.param.u64 f, [pointer];
        shape: .callprototype (.param .b32 _) _ (); call (r), f, (), shape;
        ld.param.b32 v, [r]; st.u32 [p], v; mov.u64 f, two; st.u32 [p+4], f; }";

fn placed(functions: &[FunctionAddress], initialize: bool) -> Rig {
    let variable = |name: &str, offset, len| Variable {
        name: name.into(),
        span: Span::new(OUT + offset, len),
        constant: false,
    };
    let (rig, variables) =
        (Rig::from_text(POINTERS), [variable("changed", 64, 8), variable("_ZTV1A", 72, 16)]);
    let placement = Placement { variables: &variables, functions, initialize };
    Rig { module: Module::load(rig.module.ptx().clone(), &rig.memory, placement).unwrap(), ..rig }
}

#[test]
fn functions_take_the_addresses_that_they_are_given() {
    let rig = placed(&[FunctionAddress { name: "two".into(), address: 0x5000 }], true);
    rig.launch("k", [1, 1], &[OUT, 0x5000], Options::default());
    assert_eq!((rig.ints(OUT, 2), rig.ints(OUT + 80, 2)), (vec![2, 0x5000], vec![0x5000, 0]));
    let (_, offenders) = fault(rig.launch("k", [1, 1], &[OUT, 0x5010], Options::default()).ending);
    assert_eq!(offenders[0].cause, Cause::BadCall { target: 0x5010 });
}

#[test]
fn recorded_vtables_show_the_values_of_function_pointers() {
    let rig = placed(&[], false);
    rig.put(OUT + 64, [16u64, 8, 16].map(u64::to_le_bytes));
    for (pointer, result) in [(8, 1), (16, 2)] {
        rig.launch("k", [1, 1], &[OUT, pointer], Options::default());
        assert_eq!(rig.ints(OUT, 2), [result, 16]);
    }
}
