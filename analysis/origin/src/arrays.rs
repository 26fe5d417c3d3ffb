//! Arrays in shared or local memory, and the search for those that an address was computed from.

use std::collections::{HashSet, VecDeque};

use rewarp_trace::Span;
use rewarp_trace::history::Space;
use serde::Serialize;

use crate::block::{At, Block};
use crate::flow::{Node, Part};

/// How far behind an address its array is looked for.
const NEAR_NODES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Array {
    /// Mangled, if it is a shared one.
    pub symbol: String,
    /// In PTX a shared one's start is 0 until a history tells it. Dynamic shared memory has no length.
    pub span: Span,
}

pub struct BehindAddress<T> {
    pub bases: Vec<T>,
    /// It may lead to any array.
    pub has_loaded_pointer: bool,
    /// The search stopped before it had seen all that goes into the address.
    pub is_partial: bool,
}

impl Block {
    /// Goes back from the address of the access at `at`, as far as the steps for which `named` gives a base.
    pub fn bases_of_address<T>(&self, at: At, named: impl Fn(Node) -> Option<T>) -> BehindAddress<T> {
        let start = Node { at, part: Part::Address };
        let (mut pending, mut seen) = (VecDeque::from([start]), HashSet::from([start]));
        let (mut bases, mut has_loaded_pointer) = (Vec::new(), false);
        while let Some(node) = pending.pop_front().filter(|_| seen.len() < NEAR_NODES) {
            let is_loaded = node != start
                && self.accesses(node.at).iter().any(|it| matches!(it.space, Space::Global | Space::Shared));
            if is_loaded {
                has_loaded_pointer |= self.own_value(node).is_some_and(|it| it.size == 8);
            } else if let Some(base) = named(node) {
                bases.push(base);
            } else {
                let nodes = self.inputs(node, None).into_iter().filter_map(|it| it.node());
                pending.extend(nodes.filter(|&it| seen.insert(it)));
            }
        }
        BehindAddress { bases, has_loaded_pointer, is_partial: seen.len() >= NEAR_NODES }
    }
}
