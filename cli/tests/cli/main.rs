//! End-to-end tests of the `rewarp` command.

mod emulator;
