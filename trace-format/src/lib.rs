//! The trace file: what a program did ([`Event`]), what a block did ([`History`]), and how both are
//! stored. `docs/trace-format.md` describes the bytes.
//!
//! ```
//! use rewarp_trace::{Ending, Event, Trace, Writer};
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("run.rwp");
//! let mut writer = Writer::create(&path)?;
//! writer.append(&Event::End(Ending::Exited(0)))?;
//! writer.flush()?;
//! assert_eq!(Trace::open(&path)?.catalog().ending, Some(Ending::Exited(0)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The order of fields and of enum variants in this crate *is* the format. New variants go last.

mod batch;
mod catalog;
pub mod codec;
mod concurrency;
pub mod conditional;
pub mod dialogue;
mod draft;
mod error;
mod event;
mod events;
mod frame;
mod geometry;
pub mod history;
pub mod host;
mod index;
mod invocation;
mod object;
mod pack;
pub mod page;
pub mod precedence;
mod reader;
mod results;
mod scratch;
mod site;
mod source;
mod summary;
mod trigger;
mod writer;

pub use catalog::{Catalog, CutInfo, Gap, KernelInfo, Position, Tally};
pub use concurrency::Concurrency;
pub use draft::{Draft, check_replaceable, link_new};
pub use error::Error;
pub use event::*;
pub use events::Events;
pub use frame::{MAGIC, VERSION};
pub use geometry::{Dim3, Rect, Span, SpanSet};
pub use history::History;
pub use invocation::{Invocation, Job};
pub use object::{Array, Object, Texture, TextureId};
pub use pack::{Pack, Trial};
pub use reader::{Damage, Trace};
pub use results::{Results, ResultsBatch};
pub use scratch::Scratch;
pub use site::{Caller, Frame, NvtxRange, Site, Sites, Source};
pub use source::held_path;
pub use trigger::{LastPage, LastState, Progress, Tail, Trigger, TriggerCause};
pub use writer::Writer;
