//! A warpgroup's matrix products, which read and write their registers long after they are issued.
//!
//! In probed code each wait for products waits for all of them, which the GPU may do anyway. So a product's
//! results are logged at the first wait that it can reach.

use std::collections::{BTreeSet, HashSet};

use crate::effect::{Effect, Flow};
use crate::encode::{LEN, Op};
use crate::register::Register;

/// For each instruction of a section, the registers whose results have arrived once it has run.
pub fn arrivals(effects: &[Effect], ops: &[Op], sm: u32) -> Vec<BTreeSet<Register>> {
    let mut arrivals = vec![BTreeSet::new(); effects.len()];
    for (start, product) in effects.iter().enumerate().filter(|(_, it)| it.is_asynchronous_product()) {
        // Each place comes with whether the product's group has been closed: a wait covers only such groups.
        let (mut pending, mut seen) = (vec![(start, false)], HashSet::new());
        while let Some((at, is_closed)) = pending.pop() {
            let Some(effect) = effects.get(at).filter(|_| seen.insert((at, is_closed))) else { continue };
            if effect.waits_for_products() && is_closed {
                arrivals[at].extend(&product.writes);
                continue;
            }
            let is_closed = is_closed || effect.is_asynchronous_product() && ops[at].closes_group();
            if effect.opcode() == "BRA" {
                pending.extend(usize::try_from(ops[at].target(sm, at * LEN)).map(|to| (to / LEN, is_closed)));
            }
            let leaves = matches!(effect.flow, Flow::Exit | Flow::Return { .. }) || effect.mnemonic == "BRA";
            if !leaves || effect.guard.is_some() || effect.second_guard.is_some() {
                pending.push((at + 1, is_closed));
            }
        }
    }
    arrivals
}
