//! The part of Kokkos's tools interface that tells the labels of Views. `caller/kokkos.rs` has the rest.

use std::ffi::c_char;

use rewarp_trace::{Caller, Event, Span, Tensor, TensorChange, TensorName, TensorRole};

use crate::caller::nvtx::read;
use crate::mode;
use crate::recording::outside_hooks;

/// `Kokkos_Profiling_SpaceHandle`: the name of a memory space.
#[repr(C)]
struct Space([u8; 64]);

/// Kokkos gives the start of the allocation, and the size of the elements. They come last, after its own header.
fn note(Space(space): Space, start: u64, size: u64, change: impl FnOnce(Span) -> TensorChange) {
    // With memory only on the host, there may be no trace.
    if !space.starts_with(b"Cuda") || size == 0 || mode::is_rerun() {
        return;
    }
    outside_hooks(|recording| {
        if let Some(whole) =
            recording.memory.allocation_at(start).filter(|it| it.start == start && it.len >= size)
        {
            let change = change(Span::new(whole.end() - size, size));
            recording.log.event(Event::Caller(Caller::Tensors(vec![change])));
        }
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kokkosp_allocate_data(space: Space, label: *const c_char, start: u64, size: u64) {
    note(space, start, size, |block| {
        // SAFETY: Kokkos passes a string.
        let name = TensorName { path: unsafe { read::<false>(label.cast()) }, role: TensorRole::View };
        TensorChange::Made(Tensor { block, layout: None, name: Some(name) })
    });
}

/// It comes before the memory is freed.
#[unsafe(no_mangle)]
extern "C" fn kokkosp_deallocate_data(space: Space, _label: *const c_char, start: u64, size: u64) {
    note(space, start, size, |block| TensorChange::Freed(block.start));
}
