//! Whether a call says the same as the recorded one, and how both read.

use std::ops::Range;
use std::sync::Arc;

use rewarp_driver::Status;
use rewarp_image::debug::{full_name, parameter_types, short_name};
use rewarp_trace::api_log::Request;
use rewarp_trace::{Data, Dim3, Launch};

use super::addresses::Mismatch;
use super::process::Stop;
use super::script::{Entry, Made};
use super::{Check, Rerun};

/// Longer uploads are taken for data, in which every byte counts.
const MAX_STRUCTURE: usize = 4096;

pub struct Kernel {
    pub symbol: Arc<str>,
    parameters: Vec<(Range<usize>, Kind)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Pointer,
    Float,
    Signed,
    Unsigned,
    /// Its symbol does not say, but it has the size of a number.
    Number,
    /// Its bytes may be padding, or members that nothing has set.
    Structure,
    /// A structure of a library's kind: from a template in a namespace, or of a type that is not named. Such often
    /// have whole arrays unset, so that any two runs differ.
    Opaque,
}

impl Kind {
    fn of(name: &str) -> Kind {
        match name {
            _ if name.trim_end_matches(" restrict").ends_with('*') => Kind::Pointer,
            "float" | "double" => Kind::Float,
            "char" | "signed char" | "short" | "int" | "long" | "long long" => Kind::Signed,
            _ if name == "bool" || name.starts_with("unsigned ") => Kind::Unsigned,
            _ if name.contains('<') && name.contains("::") => Kind::Opaque,
            _ => Kind::Structure,
        }
    }

    fn show(self, bytes: &[u8]) -> String {
        let word = bytes.iter().rev().fold(0, |word: u64, &byte| word << 8 | u64::from(byte));
        match (self, bytes.len()) {
            (Kind::Structure | Kind::Opaque, len) | (_, len @ (0 | 9..)) => format!("{{{len} bytes}}"),
            (Kind::Float, 4) => format!("{:?}", f32::from_bits(word as u32)),
            (Kind::Float, _) => format!("{:?}", f64::from_bits(word)),
            (Kind::Signed, len) => ((word << (64 - 8 * len)).cast_signed() >> (64 - 8 * len)).to_string(),
            (Kind::Unsigned, _) => word.to_string(),
            (Kind::Pointer | Kind::Number, _) => format!("{word:#x}"),
        }
    }
}

impl Kernel {
    pub fn new(symbol: &str, layout: &[Range<usize>]) -> Self {
        let types = parameter_types(&full_name(symbol));
        let kind = |index: usize, len| match len {
            _ if types.len() == layout.len() => Kind::of(&types[index]),
            4 | 8 if !symbol.starts_with("_Z") => Kind::Number,
            _ => Kind::Opaque,
        };
        let parameters =
            layout.iter().enumerate().map(|(index, it)| (it.clone(), kind(index, it.len()))).collect();
        Kernel { symbol: symbol.into(), parameters }
    }
}

/// The call that the program makes now. A launch's kernel is one of [`Rerun::kernels`].
#[derive(Clone, Copy)]
pub struct Now<'a> {
    pub function: &'static str,
    pub request: Request,
    pub launch: Option<&'a Launch>,
}

pub struct Difference {
    pub what: String,
    /// The least strict check that it fails.
    pub fails: Check,
}

impl Difference {
    fn in_bytes(what: &str, mismatch: Mismatch, both: [&[u8]; 2], base: usize, fails: Check) -> Self {
        let [recorded, now] = both.map(|bytes| {
            let word = bytes.iter().skip(mismatch.offset).take(8);
            word.map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(" ")
        });
        Difference {
            what: format!("{what} at byte {}: recorded {recorded}, now {now}", base + mismatch.offset),
            fails,
        }
    }
}

fn size_of(request: Request) -> Option<u64> {
    match request {
        Request::Plain => None,
        Request::Allocate { size } | Request::Copy { size, .. } | Request::Fill { size, .. } => Some(size),
    }
}

impl Now<'_> {
    /// Whether it is the same call, whatever its values.
    pub fn fits(&self, entry: &Entry, symbols: Symbols) -> bool {
        let shape = |it: &Launch| {
            (it.grid, it.block, it.shared_bytes, it.cooperative, it.cluster, it.parameters.len())
        };
        match (&entry.made, self.launch) {
            (Made::Launch(recorded), Some(now)) => {
                shape(recorded) == shape(now) && symbols.recorded(recorded) == symbols.live
            }
            (Made::Launch(_), None) => false,
            (Made::Call(recorded), launch) => {
                let has_failed = recorded.status != 0;
                recorded.function == self.function
                    && (launch.is_none() || has_failed)
                    && (size_of(recorded.request) == size_of(self.request)
                        || has_failed && recorded.request == Request::Plain)
            }
        }
    }
}

/// The symbols of the recorded kernels, and of the one that is being launched.
#[derive(Clone, Copy)]
pub struct Symbols<'a> {
    pub trace: &'a rewarp_trace::Trace,
    pub live: &'a str,
}

impl<'a> Symbols<'a> {
    fn recorded(self, launch: &Launch) -> &'a str {
        self.trace.catalog().kernels.get(launch.kernel.0 as usize).map_or("", |kernel| &kernel.name)
    }
}

fn show_request(function: &str, request: Request) -> String {
    let end = |address| if address == 0 { "an array".into() } else { format!("{address:#x}") };
    match request {
        Request::Plain => function.into(),
        Request::Allocate { size } => format!("{function} of {size} bytes"),
        Request::Copy { to, from, size } => {
            format!("{function} of {size} bytes from {} to {}", end(from), end(to))
        }
        Request::Fill { to, value, size } => format!("{function} of {size} bytes at {to:#x} with {value:#x}"),
    }
}

impl Rerun {
    /// The first of the worst, for a call that [`Now::fits`].
    pub(super) fn difference(&mut self, recorded: &Made, now: Now) -> Option<Difference> {
        let firm = |what: &str| Some(Difference { what: what.into(), fails: Check::Values });
        let is_same = |recorded, now| self.addresses.is_same_place(recorded, now);
        match (recorded, now.launch) {
            (Made::Launch(recorded), Some(now)) => self.difference_in_parameters(recorded, now),
            (Made::Launch(_), None) => None,
            (Made::Call(recorded), _) => match (recorded.request, now.request) {
                (Request::Copy { from, .. }, Request::Copy { from: now, .. }) if !is_same(from, now) => {
                    firm("the source differs")
                }
                (Request::Copy { to, .. }, Request::Copy { to: now, .. })
                | (Request::Fill { to, .. }, Request::Fill { to: now, .. })
                    if !is_same(to, now) =>
                {
                    firm("the destination differs")
                }
                (Request::Fill { value, .. }, Request::Fill { value: now, .. }) if value != now => {
                    firm("the value differs")
                }
                _ => None,
            },
        }
    }

    fn difference_in_parameters(&mut self, recorded: &Launch, now: &Launch) -> Option<Difference> {
        let mut worst = None::<Difference>;
        for (index, (place, kind)) in self.kernels.get(&now.kernel)?.parameters.iter().enumerate() {
            let both = [recorded.parameters.get(place.clone())?, now.parameters.get(place.clone())?];
            let mismatch = match (kind, both.map(<[u8; 8]>::try_from)) {
                (Kind::Pointer, [Ok(old), Ok(new)]) => {
                    let [old, new] = [old, new].map(u64::from_le_bytes);
                    self.addresses.learn(old, new);
                    (!self.addresses.is_same_place(old, new))
                        .then_some(Mismatch { offset: 0, may_be_padding: false })
                }
                // A class with no members takes one byte.
                (Kind::Structure | Kind::Opaque, _) if place.len() == 1 => None,
                _ => self.addresses.compare(both[0], both[1], place.start as u64),
            };
            let Some(mismatch) = mismatch else { continue };
            let what = format!("parameter {} differs", index + 1);
            let fails = match kind {
                Kind::Structure => Check::Structures,
                Kind::Opaque => Check::All,
                _ => return Some(Difference { what, fails: Check::Values }),
            };
            if worst.as_ref().is_none_or(|worst| fails < worst.fails) {
                worst = Some(Difference::in_bytes(&what, mismatch, both, 0, fails));
            }
        }
        worst
    }

    /// Compares bytes that the host gives the GPU at `address`. `is_sure` if they should be the same.
    pub(super) fn difference_in_input(
        &mut self,
        what: &str,
        (recorded, now): (&Data, &[u8]),
        address: u64,
        is_sure: bool,
    ) -> Result<Option<Difference>, Stop> {
        let (mut done, mut first) = (0, None);
        for piece in self.trace.pieces(recorded) {
            let piece = piece?;
            let Some(part) = now.get(done..done + piece.len()) else { break };
            if let Some(mismatch) = self.addresses.compare(&piece, part, address.wrapping_add(done as u64)) {
                let is_sure = is_sure && !(mismatch.may_be_padding && now.len() <= MAX_STRUCTURE);
                let fails = if is_sure { Check::Values } else { Check::Structures };
                first
                    .get_or_insert_with(|| Difference::in_bytes(what, mismatch, [&piece, part], done, fails));
            }
            done += piece.len();
        }
        Ok(first)
    }

    fn show_launch(&self, symbol: &str, launch: &Launch) -> String {
        let dim = |Dim3 { x, y, z }| format!("({x},{y},{z})");
        let shared =
            if launch.shared_bytes > 0 { format!(", {}", launch.shared_bytes) } else { String::new() };
        let cluster = launch.cluster.map_or(String::new(), |size| format!(", cluster {}", dim(size)));
        let known = self.kernels.values().find(|kernel| *kernel.symbol == *symbol);
        let values = known.map_or("...".into(), |kernel| {
            let show = |(place, kind): &(Range<usize>, Kind)| {
                kind.show(launch.parameters.get(place.clone()).unwrap_or_default())
            };
            kernel.parameters.iter().map(show).collect::<Vec<_>>().join(", ")
        });
        format!(
            "{}<<<{}, {}{shared}{cluster}>>>({values})",
            short_name(symbol),
            dim(launch.grid),
            dim(launch.block)
        )
    }

    pub(super) fn symbol_of(&self, now: Now) -> &str {
        now.launch.and_then(|launch| self.kernels.get(&launch.kernel)).map_or("", |kernel| &kernel.symbol)
    }

    pub(super) fn show_now(&self, now: Now) -> String {
        match now.launch {
            Some(launch) => self.show_launch(self.symbol_of(now), launch),
            None => show_request(now.function, now.request),
        }
    }

    pub(super) fn show_recorded(&self, recorded: &Made) -> String {
        match recorded {
            Made::Launch(launch) => {
                self.show_launch(Symbols { trace: self.trace, live: "" }.recorded(launch), launch)
            }
            Made::Call(call) if call.status == 0 => show_request(&call.function, call.request),
            Made::Call(call) => {
                format!("{}, which gave: {}", show_request(&call.function, call.request), Status(call.status))
            }
        }
    }

    /// Instances of a template have the same short name.
    pub(super) fn show_signatures(&self, recorded: &Made, now: Now) -> Vec<String> {
        let (Made::Launch(launch), live) = (recorded, self.symbol_of(now)) else { return Vec::new() };
        let recorded = Symbols { trace: self.trace, live }.recorded(launch);
        let are_alike = recorded != live && short_name(recorded) == short_name(live);
        let lines =
            [format!("the kernel was {}", full_name(recorded)), format!("and is now {}", full_name(live))];
        lines.into_iter().filter(|_| are_alike).collect()
    }
}
