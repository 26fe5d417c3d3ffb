//! The addresses that the emulator keeps for itself. They lie above those of any process or GPU.

/// No caller's mapping reaches this.
pub const RESERVED: u64 = 0xf000 << 32;

/// The generic addresses of shared and local memory. The high word tells the window.
pub const SHARED_WINDOW: u64 = 0xf001 << 32;
pub const LOCAL_WINDOW: u64 = 0xf002 << 32;
pub const WINDOW_BYTES: u64 = 1 << 32;

/// What the driver gives a cooperative launch for its grid barrier. The kernel's parameters follow it.
pub const GRID_WORKSPACE: u64 = 0xf003 << 32;
pub const PARAMETERS: u64 = GRID_WORKSPACE + 256;

/// Device functions that the caller gave no address are here, 16 bytes apart.
pub const FUNCTIONS: u64 = 0xf004 << 32;

/// The heap of a module whose launches were given none.
pub const PRIVATE_HEAP: u64 = 0xf005 << 32;
pub const PRIVATE_HEAP_BYTES: u64 = 8 << 20;

/// Module variables that the caller gave no address.
pub const PRIVATE_VARIABLES: u64 = 0xf006 << 32;

/// As on an H100, a block's own shared memory follows a part that the system reserves.
pub const RESERVED_SHARED: u64 = 1024;
pub const MAX_SHARED: u64 = 228 << 10;
pub const MULTIPROCESSORS: u32 = 132;
