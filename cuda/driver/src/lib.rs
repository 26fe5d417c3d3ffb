//! The CUDA driver API, declared once ([`driver_functions!`]), and its loading.
//!
//! ```no_run
//! let driver = rewarp_driver::Driver::load()?;
//! driver.init()?;
//! println!("{}", driver.describe(0)?.name);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod abi;
pub mod addresses;
mod arrays;
mod calls;
mod contexts;
mod entries;
mod functions;
pub mod graph;
pub mod heap;
pub mod loaders;
pub mod moves;
pub mod pages;
pub mod paging;
pub mod raw;
mod sharing;
pub mod sketches;
mod spilling;
pub mod staging;
mod status;
mod table;
pub mod timing;

pub use calls::{Description, HostBuffer, Shape};
pub use functions::{Class, Driver, LIBRARY, LoadError, class_of};
pub use status::{CallError, Status};
