//! End-to-end tests of the `rewarp` command.

mod debugging;
mod emulator;
