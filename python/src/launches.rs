//! Lists a stretch of launches. A run repeats a few kinds of launch, so each kind becomes a Python object only once.

use std::ops::Range;

use pyo3::prelude::*;
use rewarp::views::Follower;
use rewarp_image::debug::{full_name, short_name};
use rewarp_replayer::Labels;
use rewarp_trace::{Caller, Event, KernelId, Launch, NvtxRange, SiteId, Trace};
use rustc_hash::FxHashMap;
use serde_json::json;

use crate::errors::Result;
use crate::objects::{Index, index};

/// A launch must pass every test. A text must be in the name.
#[derive(FromPyObject)]
pub struct Filter {
    kernel: Vec<String>,
    place: Vec<String>,
    nvtx: Vec<String>,
    stream: Vec<u32>,
}

/// The fields of `rewarp.launches.Kind`, in its order.
#[derive(IntoPyObject)]
struct Kind(String, String, Index, Index, u32, u32, Option<String>, Vec<String>);

/// The lists other than `kinds` have an item for each launch.
#[derive(Default, IntoPyObject)]
pub struct Batch {
    numbers: Vec<u64>,
    nths: Vec<u64>,
    kind_indices: Vec<usize>,
    kinds: Vec<Kind>,
}

/// What takes long to work out, for a kernel and a call site.
struct Names {
    kernel: String,
    place: Option<String>,
    is_wanted: bool,
}

fn has_all<'a>(wanted: &[String], names: impl Iterator<Item = &'a String> + Clone) -> bool {
    wanted.iter().all(|text| names.clone().any(|name| name.contains(text)))
}

fn range_name(NvtxRange { domain, name }: &NvtxRange) -> String {
    domain.as_ref().map_or(name.clone(), |domain| format!("{domain}:{name}"))
}

fn names_of(trace: &Trace, kernel: KernelId, follower: &mut Follower, filter: &Filter) -> Names {
    let (symbol, mut fields) = (&trace.catalog().kernel(kernel).name, json!({}));
    follower.add_to(&mut fields, kernel);
    let place = fields["place"].as_str().map(str::to_owned);
    let is_wanted = has_all(&filter.kernel, [symbol, &full_name(symbol)].into_iter())
        && has_all(&filter.place, place.iter());
    Names { kernel: short_name(symbol), place, is_wanted }
}

pub fn list(trace: &Trace, wanted: Range<u64>, filter: &Filter) -> Result<Batch> {
    let ((from, mut labels), mut follower) =
        (Labels::near(trace, wanted.start)?, Follower::new(trace.catalog()));
    let (mut batch, mut site, mut ranges) = (Batch::default(), None::<SiteId>, 0);
    let (mut names, mut kinds) = (FxHashMap::default(), FxHashMap::default());
    let mut known_ranges = FxHashMap::from_iter([(Vec::new(), 0)]);
    let mut range_names = vec![Vec::new()];
    for item in trace.events_with_callers(from)? {
        let (number, Launch { kernel, grid, block, shared_bytes, stream, .. }) = match item? {
            (at, _) if at.launch >= wanted.end => break,
            (at, Event::Launch(launch)) => (at.launch, launch),
            (_, Event::Caller(caller)) => {
                match &caller {
                    Caller::At(next) => site = *next,
                    Caller::Inside(next) => {
                        ranges = *known_ranges
                            .entry(Vec::from_iter(next.iter().map(range_name)))
                            .or_insert_with_key(|it| {
                                range_names.push(it.clone());
                                range_names.len() - 1
                            })
                    }
                    _ => {}
                }
                follower.note(caller);
                continue;
            }
            _ => continue,
        };
        let nth = labels.next(kernel).1;
        if number < wanted.start {
            continue;
        }
        let kind =
            kinds.entry((kernel, site, ranges, grid, block, shared_bytes, stream)).or_insert_with(|| {
                let Names { kernel: name, place, is_wanted } = &*names
                    .entry((kernel, site))
                    .or_insert_with(|| names_of(trace, kernel, &mut follower, filter));
                let nvtx = &range_names[ranges];
                let passes = *is_wanted
                    && has_all(&filter.nvtx, nvtx.iter())
                    && filter.stream.iter().all(|&it| it == stream.0);
                passes.then(|| {
                    let symbol = trace.catalog().kernel(kernel).name.clone();
                    let (grid, block) = (index(grid), index(block));
                    batch.kinds.push(Kind(
                        name.clone(),
                        symbol,
                        grid,
                        block,
                        shared_bytes,
                        stream.0,
                        place.clone(),
                        nvtx.clone(),
                    ));
                    batch.kinds.len() - 1
                })
            });
        if let Some(kind) = *kind {
            batch.numbers.push(number);
            batch.nths.push(nth);
            batch.kind_indices.push(kind);
        }
    }
    Ok(batch)
}
