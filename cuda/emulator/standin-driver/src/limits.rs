//! What the device says of itself. Sizes are an H100's, so that programs choose the same launches.

use rewarp_emulator::MULTIPROCESSORS;

pub const NAME: &str = "rewarp emulator";
pub const SM: u32 = 90;
pub const MOST_MEMORY_BYTES: u64 = 80 << 30;

pub const BLOCK_THREADS: u32 = 1024;
pub const BLOCK_SHARED_BYTES: u32 = 48 << 10;
pub const BLOCK_SHARED_BYTES_ON_REQUEST: u32 = 227 << 10;
const RESERVED_SHARED_BYTES: u32 = 1024;
const MULTIPROCESSOR_THREADS: u32 = 2048;
const MULTIPROCESSOR_BLOCKS: u32 = 32;
const MULTIPROCESSOR_SHARED_BYTES: u32 = 228 << 10;

/// By `CUlimit`: stack, `printf` buffer, heap, two for device-side launches, and two for the L2 cache.
pub const CONTEXT_DEFAULTS: [u64; 7] = [1024, 1 << 20, 8 << 20, 2, 2048, 64, 0];
pub const HEAP_LIMIT: usize = 2;

/// By `CUdevice_attribute`. What the emulator lacks, such as textures and clusters, reads as 0.
pub fn attribute(attribute: i32) -> u32 {
    match attribute {
        1..=3 => BLOCK_THREADS,
        4 => 64,
        5 | 11 => i32::MAX as u32, // grid width, pitch
        6 | 7 => 65535,
        8 => BLOCK_SHARED_BYTES,
        9 | 12 | 82 => 65536, // constant bytes, registers
        10 | 51 => 32,        // warp size, pitch alignment
        13 | 36 => 1_000_000, // clock rates in kHz: `%clock64` counts nanoseconds
        14 | 30 => 512,       // alignments
        16 => MULTIPROCESSORS,
        37 => 5120,     // memory bus width
        38 => 50 << 20, // L2 cache
        39 => MULTIPROCESSOR_THREADS,
        40 | 87 => 2, // copy engines, cost of doubles
        75 => SM / 10,
        76 => SM % 10,
        81 => MULTIPROCESSOR_SHARED_BYTES,
        97 => BLOCK_SHARED_BYTES_ON_REQUEST,
        106 => MULTIPROCESSOR_BLOCKS,
        111 => RESERVED_SHARED_BYTES,
        // Overlap, mapped host memory, concurrent kernels, unified addresses, priorities, L1 caches, managed
        // memory, preemption, registered memory, cooperative launches, virtual memory and its export, pools, stream
        // memory operations, IPC events.
        15 | 19 | 31 | 41 | 78..=80 | 83 | 89..=91 | 95 | 99 | 102 | 103 | 115 | 122 | 123 | 125 => 1,
        _ => 0,
    }
}

/// How many such blocks one multiprocessor holds at once.
pub fn resident_blocks(threads: u64, shared_bytes: u64) -> u32 {
    let by_threads = u64::from(MULTIPROCESSOR_THREADS) / threads.max(1).next_multiple_of(32);
    let by_shared =
        u64::from(MULTIPROCESSOR_SHARED_BYTES) / shared_bytes.saturating_add(RESERVED_SHARED_BYTES.into());
    by_threads.min(by_shared).min(MULTIPROCESSOR_BLOCKS.into()) as u32
}
