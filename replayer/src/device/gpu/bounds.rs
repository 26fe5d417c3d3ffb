//! Tells compute-sanitizer where the recorded allocations end. Replay maps whole blocks, so it would take an overrun
//! for a valid access. The way to tell it is NVTX's memory extension (`nvToolsExtMem.h`), which has no library: a
//! program hands the tool a table to fill with functions.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::os::unix::ffi::OsStringExt;

use nix::libc;
use rewarp_trace::{Span, SpanSet};

const NVTX_VERSION: u16 = 3;
const MEMORY_MODULE: u16 = 1;
const MEMORY_LAYOUT: u16 = 0x102;
const SUBALLOCATOR: u32 = 1;
const VIRTUAL_ADDRESSES: u32 = 1;

/// A domain or a heap. Zero is the default domain.
type Handle = usize;

#[repr(C)]
struct Functions {
    register_heap: Option<unsafe extern "C" fn(Handle, *const Heap) -> Handle>,
    unregister_heap: Option<unsafe extern "C" fn(Handle, Handle)>,
    reset_heap: usize,
    register_regions: Option<unsafe extern "C" fn(Handle, *const Regions)>,
    others: [usize; 59],
}

#[repr(C)]
struct Segment {
    id: usize,
    slots: usize,
    functions: *mut Functions,
}

#[repr(C)]
struct Module {
    version: u16,
    size: u16,
    id: u16,
    layout: u16,
    segment_count: usize,
    segments: *mut Segment,
    unused: [usize; 2],
}

/// The length, and then the start.
type Range = [u64; 2];

#[repr(C)]
struct Heap {
    layout: u16,
    size: u16,
    reserved: u32,
    usage: u32,
    kind: u32,
    range_size: usize,
    range: *const Range,
    label: [u64; 2],
}

#[repr(C)]
struct Regions {
    layout: u16,
    size: u16,
    kind: u32,
    heap: Handle,
    count: usize,
    range_size: usize,
    ranges: *const Range,
    handles: *mut Handle,
}

pub struct Bounds {
    functions: &'static Functions,
    allocations: SpanSet,
    heaps: Vec<Handle>,
}

impl Bounds {
    /// `None` unless a tool that has the extension is listening.
    pub fn of(allocations: SpanSet) -> Option<Bounds> {
        let path = CString::new(std::env::var_os("NVTX_INJECTION64_PATH")?.into_vec()).ok()?;
        let (register_heap, unregister_heap, register_regions) = Default::default();
        let blank =
            Functions { register_heap, unregister_heap, reset_heap: 0, register_regions, others: [0; 59] };
        let functions = Box::leak(Box::new(blank));
        let mut segment = Segment { id: 1, slots: size_of::<Functions>() / size_of::<usize>(), functions };
        let mut module = Module {
            version: NVTX_VERSION,
            size: size_of::<Module>() as u16,
            id: MEMORY_MODULE,
            layout: MEMORY_LAYOUT,
            segment_count: 1,
            segments: &raw mut segment,
            unused: [0; 2],
        };
        // SAFETY: the user's tool has named the library, and NVTX gives its entry point this signature. The library is
        // never closed, and the table is never freed.
        let is_ready = unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY).as_mut()?;
            let entry = libc::dlsym(library, c"InitializeInjectionNvtxExtension".as_ptr());
            std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn(*mut Module) -> c_int>>(entry)?(
                &raw mut module,
            ) != 0
        };
        is_ready.then_some(Bounds { functions, allocations, heaps: Vec::new() })
    }

    /// Until [`Bounds::lift`], only allocations may be accessed in those of `pieces` that have any.
    pub fn impose(&mut self, pieces: impl Iterator<Item = Span>, block: u64) {
        let Functions {
            register_heap: Some(register_heap), register_regions: Some(register_regions), ..
        } = *self.functions
        else {
            return;
        };
        let blocks: SpanSet = self.allocations.iter().map(|it| it.rounded_out(block)).collect();
        for span in
            pieces.flat_map(|piece| blocks.overlapping(piece).filter_map(move |it| it.intersection(piece)))
        {
            let parts = self.allocations.overlapping(span).filter_map(|it| it.intersection(span));
            let ranges: Vec<Range> = parts.map(|it| [it.len, it.start]).collect();
            let (layout, kind, range_size, range) =
                (MEMORY_LAYOUT, VIRTUAL_ADDRESSES, size_of::<Range>(), &[span.len, span.start]);
            let size = size_of::<Heap>() as u16;
            let heap = Heap {
                layout,
                size,
                reserved: 0,
                usage: SUBALLOCATOR,
                kind,
                range_size,
                range,
                label: [0; 2],
            };
            // SAFETY: the structures are as NVTX declares them, and they outlive the calls.
            unsafe {
                let (heap, size, handles) =
                    (register_heap(0, &heap), size_of::<Regions>() as u16, std::ptr::null_mut());
                let (count, ranges) = (ranges.len(), ranges.as_ptr());
                register_regions(
                    0,
                    &Regions { layout, size, kind, heap, count, range_size, ranges, handles },
                );
                self.heaps.push(heap);
            }
        }
    }

    /// Replay's own copies cover whole blocks.
    pub fn lift(&mut self) {
        for (heap, unregister) in self.heaps.drain(..).zip(self.functions.unregister_heap.iter().cycle()) {
            // SAFETY: the tool gave this handle.
            unsafe { unregister(0, heap) };
        }
    }
}
