//! The shim cannot be linked into a test, so this builds the module by itself, with its tests.

#[path = "../src/host/instruction.rs"]
mod instruction;
