//! A call's arguments, found by the names that the table gives them. Pointers among them are used only as the
//! driver uses them; that is the reason for every `unsafe` block.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;

use rewarp_driver::abi::*;
use rewarp_driver::{Shape, raw};
use rewarp_trace::api_log::Request;
use rewarp_trace::{Rect, Span};

use super::Role;
use crate::hooks::{answer, read, slice};

pub trait Word {
    fn word(self) -> u64;
}

macro_rules! words {
    ($($type:ty),*) => {$(
        impl Word for $type {
            fn word(self) -> u64 {
                self as u64
            }
        }
    )*};
}

words!(u8, u16, u32, i32, u64, usize);

impl<T> Word for *const T {
    fn word(self) -> u64 {
        self as u64
    }
}

impl<T> Word for *mut T {
    fn word(self) -> u64 {
        self as u64
    }
}

impl Word for Handle {
    fn word(self) -> u64 {
        self.0 as u64
    }
}

impl Word for IpcHandle {
    fn word(self) -> u64 {
        0
    }
}

#[derive(Clone, Copy)]
pub struct CallArgs<'a> {
    pub function: &'static str,
    pub role: Role,
    pub names: &'static [&'static str],
    pub words: &'a [u64],
}

/// One layer of a copy. An end in an array starts at 0.
#[derive(Clone, Copy)]
pub struct Layer {
    pub to: Rect,
    pub from: Rect,
}

pub fn layers_of(copy: Memcpy3D) -> Vec<Layer> {
    /// A call that the driver refuses may name any number.
    const MAX_LAYERS: u64 = 1 << 20;
    let end = |side: Side3D, z| {
        let (start, pitch) = if side.memory_type == MEMORY_TYPE_ARRAY { (0, 0) } else { copy.rows(side, z) };
        Rect { start, width: copy.width, height: copy.height, pitch }
    };
    (0..copy.depth.min(MAX_LAYERS)).map(|z| Layer { to: end(copy.to, z), from: end(copy.from, z) }).collect()
}

impl CallArgs<'_> {
    pub fn find(self, name: &str) -> Option<u64> {
        self.names.iter().zip(self.words).find(|(known, _)| **known == name).map(|(_, &word)| word)
    }

    /// 0 if the function has no such argument.
    pub fn get(self, name: &str) -> u64 {
        self.find(name).unwrap_or(0)
    }

    pub fn handle(self, name: &str) -> Handle {
        Handle(self.get(name) as usize)
    }

    fn list<'a, T>(self, name: &str, len: u64) -> &'a [T] {
        slice(self.get(name) as *const T, len as usize)
    }

    fn config<'a>(self) -> Option<&'a LaunchConfig> {
        self.list("config", 1).first()
    }

    pub fn stream(self) -> Handle {
        self.config().map_or(self.handle("stream"), |config| config.stream)
    }

    pub fn shape(self) -> Shape {
        let size = |names: [&str; 3]| names.map(|name| self.get(name) as u32);
        match self.config() {
            // SAFETY: see the module's header.
            Some(config) => unsafe { raw::shape(config) },
            None => Shape {
                grid: size(["grid_x", "grid_y", "grid_z"]),
                block: size(["block_x", "block_y", "block_z"]),
                shared_bytes: self.get("shared_bytes") as u32,
                cooperative: self.function == "cuLaunchCooperativeKernel",
                cluster: None,
            },
        }
    }

    pub fn parameters(self, layout: &[Range<usize>]) -> Vec<u8> {
        let [parameters, extra] = ["parameters", "extra"].map(|name| self.get(name) as *mut *mut c_void);
        // SAFETY: see the module's header.
        unsafe { raw::parameter_bytes(layout, parameters, extra) }
    }

    /// Whether a copy to pageable memory may still be under way when the call returns.
    pub fn delivers_late(self) -> bool {
        self.function.contains("Batch") || self.function.contains("WithAttributes")
    }

    /// Whether memory that kernels could reach may stay the program's after this call, as registered memory does.
    pub fn leaves_memory_to_host(self) -> bool {
        self.function == "cuMemHostUnregister" || self.role == Role::Teardown
    }

    /// Of a copy.
    pub fn layers(self) -> Vec<Layer> {
        let linear =
            |to, from, size| Layer { to: Span::new(to, size).into(), from: Span::new(from, size).into() };
        // As in `cuMemcpyAtoH`, `cuMemcpyHtoA` and `cuMemcpy2D`. A search of the whole name would slow each copy.
        let kind = self.function.trim_start_matches("cuMemcpy");
        if self.find("sizes").is_some() {
            let [to, from, sizes] = ["to", "from", "sizes"].map(|name| self.list(name, self.get("count")));
            to.iter().zip(from).zip(sizes).map(|((&to, &from), &size)| linear(to, from, size)).collect()
        } else if self.find("boxes").is_some() {
            self.list::<BoxCopy>("boxes", 1).iter().flat_map(|&copy| layers_of(copy.into())).collect()
        } else if kind.starts_with("2D") {
            self.list::<Memcpy2D>("copy", 1).iter().flat_map(|&copy| layers_of(copy.into())).collect()
        } else if kind.starts_with("3D") {
            self.list::<Memcpy3D>("copy", 1).iter().flat_map(|&copy| layers_of(copy)).collect()
        } else {
            let end = |name, is_array| if is_array { 0 } else { self.get(name) };
            let (to, from) = (end("to", kind.get(1..4) == Some("toA")), end("from", kind.starts_with("Ato")));
            vec![linear(to, from, self.get("size"))]
        }
    }

    /// Of a memset.
    pub fn fill(self) -> MemsetNode {
        let kind = self.function.trim_start_matches("cuMemsetD").trim_start_matches("2D");
        let bits = [(16, "16"), (32, "32")].into_iter().find(|(_, name)| kind.starts_with(name));
        MemsetNode {
            start: self.get("to"),
            pitch: self.get("pitch"),
            value: self.get("value") as u32,
            element_size: bits.map_or(1, |(bits, _)| bits / 8),
            width: self.find("count").unwrap_or(self.get("width")),
            height: self.find("height").unwrap_or(1),
        }
    }

    pub fn memory_operations(self) -> Vec<MemOp> {
        if self.function.starts_with("cuStreamWriteValue") {
            let kind = if self.function.contains("32") { MemOp::WRITE_32 } else { MemOp::WRITE_64 };
            return vec![MemOp {
                kind,
                address: self.get("address"),
                value: self.get("value"),
                ..MemOp::default()
            }];
        }
        self.list("operations", self.get("count")).to_vec()
    }

    /// `layers` are those of a copy.
    pub fn request(self, layers: &[Layer]) -> Request {
        match (self.role, layers) {
            (Role::Allocate, _) if self.find("address").is_some() => Request::Allocate {
                size: self.find("size").unwrap_or(self.get("width").saturating_mul(self.get("height"))),
            },
            (Role::Copy, [Layer { to, from }, ..]) => {
                let size = layers.iter().fold(0, |sum, layer| layer.to.size().saturating_add(sum));
                Request::Copy { to: to.start, from: from.start, size }
            }
            (Role::Fill, _) => {
                let MemsetNode { start, value, element_size, width, height, .. } = self.fill();
                let size = width.saturating_mul(height).saturating_mul(element_size.into());
                Request::Fill { to: start, value: value.into(), size }
            }
            _ => Request::Plain,
        }
    }

    /// After the call has succeeded. For an allocation they are its start and length; a handle has no length.
    pub fn results(self) -> [u64; 2] {
        let stored = |name| self.list::<u64>(name, 1).first().copied();
        match (self.role, self.find("milliseconds")) {
            (Role::Allocate, _) if ["cuMemHostRegister_v2", "cuMemMap"].contains(&self.function) => {
                [self.get("address"), self.get("size")]
            }
            (Role::Allocate, _) => [
                ["address", "texture", "surface", "condition"].into_iter().find_map(stored).unwrap_or(0),
                stored("pitch").map_or(self.get("size"), |pitch| pitch * self.get("height")),
            ],
            (Role::Question, Some(time)) => [read(time as *const u32).into(), 0],
            (Role::Question, None) => ["free", "total"].map(|name| stored(name).unwrap_or(0)),
            _ => [0; 2],
        }
    }

    /// Answers a question in the driver's place.
    pub fn store(self, [first, second]: [u64; 2]) {
        answer(self.get("milliseconds") as *mut u32, first as u32);
        answer(self.get("free") as *mut u64, first);
        answer(self.get("total") as *mut u64, second);
    }
}
