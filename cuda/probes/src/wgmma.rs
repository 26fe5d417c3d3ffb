//! A warpgroup's matrix products, which read and write their registers long after they are issued.
//!
//! In probed code each wait for products waits for all of them, which the GPU may do anyway. So a product's
//! results are logged at the first wait that it can reach.

use std::collections::{BTreeSet, HashSet};

use rewarp_isa::sass::encode::{LEN, Op};
use rewarp_isa::sass::{self, Register};

/// For each instruction of a section, the registers whose results have arrived once it has run.
pub fn arrivals(all_decoded: &[sass::Instruction], ops: &[Op], sm: u32) -> Vec<BTreeSet<Register>> {
    let mut arrivals = vec![BTreeSet::new(); all_decoded.len()];
    for (start, product) in all_decoded.iter().enumerate().filter(|(_, it)| it.is_asynchronous_product()) {
        // Each place comes with whether the product's group has been closed: a wait covers only such groups.
        let (mut pending, mut seen) = (vec![(start, false)], HashSet::new());
        while let Some((at, is_closed)) = pending.pop() {
            let Some(decoded) = all_decoded.get(at).filter(|_| seen.insert((at, is_closed))) else {
                continue;
            };
            if decoded.waits_for_products() && is_closed {
                arrivals[at].extend(&product.writes);
                continue;
            }
            let is_closed = is_closed || decoded.is_asynchronous_product() && ops[at].closes_group();
            if decoded.is_direct_branch() {
                pending.extend(usize::try_from(ops[at].target(sm, at * LEN)).map(|to| (to / LEN, is_closed)));
            }
            if decoded.may_fall_through() {
                pending.push((at + 1, is_closed));
            }
        }
    }
    arrivals
}
