//! The deeds of machine instructions.

use rewarp_trace::history::{AccessKind, Space};

use super::{Deed, Manner};
use crate::effect::{Access, Effect};
use crate::kernel::Site;
use crate::register::{Condition, Register};

/// One deed of an instruction, with where its probe finds the details.
#[derive(Clone, Debug)]
pub struct Duty {
    pub deed: Deed,
    /// It is entered after the instruction.
    pub is_late: bool,
    pub access: Option<Access>,
    /// Of a barrier, the number is the sum of these.
    pub barrier: (Option<Register>, u32),
    /// Besides the guard, this must hold when it is entered.
    pub condition: Option<Condition>,
}

fn early(deed: Deed) -> Duty {
    Duty { deed, is_late: false, access: None, barrier: (None, 0), condition: None }
}

fn late(deed: Deed) -> Duty {
    Duty { is_late: true, ..early(deed) }
}

fn number(operand: &str) -> Option<u32> {
    u32::from_str_radix(operand.strip_prefix("0x")?, 16).ok()
}

/// What a user would call an instruction whose accesses are not decoded.
pub fn omission(effect: &Effect) -> Option<&'static str> {
    Some(match effect.opcode() {
        "UTMALDG" | "UTMASTG" | "UTMAREDG" => "tensor copies",
        "STAS" | "REDAS" => "asynchronous stores to other blocks",
        "UBLKCP" | "UBLKRED" if effect.accesses.len() < 2 => "bulk copies between blocks",
        "TEX" | "TLD" | "TLD4" | "TXD" | "SULD" | "SUST" | "SURED" | "SUATOM" => "textures and surfaces",
        opcode
            if opcode.ends_with("MMA") && (opcode.starts_with("UTC") || effect.is_asynchronous_product()) =>
        {
            "the operands of asynchronous matrix products"
        }
        _ => return None,
    })
}

pub fn duties(site: &Site, text: &str) -> Vec<Duty> {
    let effect = &site.effect;
    // ptxas pads with instructions that never run.
    if effect.guard.is_some_and(|it| it.negated && it.register.constant_value().is_some()) {
        return Vec::new();
    }
    let rest = text.split_once(&effect.mnemonic).map_or("", |(_, rest)| rest);
    let operands: Vec<_> = rest.split(',').map(str::trim).collect();
    let at_mbarrier = |duty: Duty| {
        let access = effect.accesses.first().filter(|it| it.address.is_some());
        access.map(|it| Duty { access: Some(Access { value: None, ..it.clone() }), ..duty })
    };
    let signal = || at_mbarrier(early(Deed::Signal { is_own: !effect.has("RED") }));
    match effect.opcode() {
        "MEMBAR" => vec![early(Deed::Fence { is_wide: !effect.has("CTA") })],
        "BAR" => {
            let is_whole = operands.get(1).is_none_or(|it| Condition::parse(it).is_some());
            let barrier = (Register::parse(operands[0]), number(operands[0]).unwrap_or(0));
            let waits = !effect.has("ARV");
            let arrival = Duty { barrier, ..early(Deed::Arrive { waits, is_whole }) };
            [arrival].into_iter().chain(waits.then(|| late(Deed::Depart))).collect()
        }
        "UCGABAR_ARV" => vec![early(Deed::ClusterArrive)],
        "UCGABAR_WAIT" => vec![late(Deed::ClusterDepart)],
        "WARPSYNC" => vec![early(Deed::Gather), late(Deed::Part)],
        // Where ptxas knows that the warp is together, a NOP is all that is left of `__syncwarp()`.
        "NOP" | "SHFL" | "VOTE" | "VOTEU" | "MATCH" | "REDUX" | "CREDUX" | "ELECT" if !site.in_collective => {
            vec![early(Deed::Meet)]
        }
        "LDGDEPBAR" => vec![early(Deed::Commit)],
        "DEPBAR" if operands[0] == "SB0" => {
            vec![late(Deed::Drain(operands.get(1).and_then(|it| number(it)).unwrap_or(0)))]
        }
        "ARRIVES" => [early(Deed::Commit), early(Deed::Drain(0))].into_iter().chain(signal()).collect(),
        "SYNCS" | "ATOMS" if effect.has("ARRIVE") => signal().into_iter().collect(),
        "SYNCS" if effect.has("PHASECHK") => {
            let success = Condition::parse(operands[0]).filter(|it| it.register.constant_value().is_none());
            success
                .and_then(|_| at_mbarrier(Duty { condition: success, ..late(Deed::Await) }))
                .into_iter()
                .collect()
        }
        "SYNCS" => Vec::new(),
        _ => {
            let accesses = effect.accesses.iter();
            let decoded = accesses.filter(|it| it.address.is_some() && it.space != Some(Space::Local));
            decoded.flat_map(|access| of_access(effect, access)).collect()
        }
    }
}

fn of_access(effect: &Effect, access: &Access) -> Vec<Duty> {
    let &Access { kind, space, .. } = access;
    let is_copy = matches!(effect.opcode(), "LDGSTS" | "UBLKCP" | "UBLKRED");
    let manner = match kind {
        AccessKind::Store if is_copy && space == Some(Space::Shared) => {
            if access.count.is_some() {
                Manner::Bulk
            } else {
                Manner::Copy
            }
        }
        AccessKind::Atomic if effect.has("SM") || effect.has("CTA") => Manner::Narrow,
        AccessKind::Atomic if effect.has("CAS") || effect.has("CAST") => Manner::Swap,
        AccessKind::Atomic => Manner::Strong,
        _ if !is_copy && effect.has("STRONG") && effect.has("SYS") => Manner::Volatile,
        _ if !is_copy && (effect.has("STRONG") || effect.has("MMIO")) => Manner::Strong,
        _ => Manner::Plain,
    };
    let may_poll = !is_copy && (manner != Manner::Plain || space != Some(Space::Global));
    let own = Duty {
        is_late: kind == AccessKind::Load && may_poll,
        access: Some(access.clone()),
        ..early(Deed::Access { kind, space, manner })
    };
    let answer = Duty { deed: Deed::Answer { space }, is_late: true, ..own.clone() };
    [own].into_iter().chain(effect.opcode().starts_with("ATOM").then_some(answer)).collect()
}
