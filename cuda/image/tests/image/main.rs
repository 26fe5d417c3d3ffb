//! The crate on what nvcc really makes.

mod container;
mod debug;
mod scanning;
