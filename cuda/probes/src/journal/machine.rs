//! The events of machine instructions.

use rewarp_trace::history::{AccessKind, Space};

use super::{AccessSemantics, MemoryEvent};
use crate::effect::{Access, Effect};
use crate::kernel::Site;
use crate::register::{Condition, Register};

/// One event of an instruction, with where its probe finds the details.
#[derive(Clone, Debug)]
pub struct ProbePoint {
    pub event: MemoryEvent,
    /// It is entered after the instruction.
    pub is_late: bool,
    pub access: Option<Access>,
    /// Of a barrier, the number is the sum of these.
    pub barrier: (Option<Register>, u32),
    /// Besides the guard, this must hold when it is entered.
    pub condition: Option<Condition>,
}

fn early(event: MemoryEvent) -> ProbePoint {
    ProbePoint { event, is_late: false, access: None, barrier: (None, 0), condition: None }
}

fn late(event: MemoryEvent) -> ProbePoint {
    ProbePoint { is_late: true, ..early(event) }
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

pub fn points(site: &Site, text: &str) -> Vec<ProbePoint> {
    let effect = &site.effect;
    // ptxas pads with instructions that never run.
    if effect.guard.is_some_and(|it| it.negated && it.register.constant_value().is_some()) {
        return Vec::new();
    }
    let rest = text.split_once(&effect.mnemonic).map_or("", |(_, rest)| rest);
    let operands: Vec<_> = rest.split(',').map(str::trim).collect();
    let at_mbarrier = |point: ProbePoint| {
        let access = effect.accesses.first().filter(|it| it.address.is_some());
        access.map(|it| ProbePoint { access: Some(Access { value: None, ..it.clone() }), ..point })
    };
    let signal = || at_mbarrier(early(MemoryEvent::Signal { is_own: !effect.has("RED") }));
    match effect.opcode() {
        "MEMBAR" => vec![early(MemoryEvent::Fence { is_wide: !effect.has("CTA") })],
        "BAR" => {
            let is_whole = operands.get(1).is_none_or(|it| Condition::parse(it).is_some());
            let barrier = (Register::parse(operands[0]), number(operands[0]).unwrap_or(0));
            let waits = !effect.has("ARV");
            let arrival = ProbePoint { barrier, ..early(MemoryEvent::Arrive { waits, is_whole }) };
            [arrival].into_iter().chain(waits.then(|| late(MemoryEvent::Depart))).collect()
        }
        "UCGABAR_ARV" => vec![early(MemoryEvent::ClusterArrive)],
        "UCGABAR_WAIT" => vec![late(MemoryEvent::ClusterDepart)],
        "WARPSYNC" => vec![early(MemoryEvent::Gather), late(MemoryEvent::Part)],
        // Where ptxas knows that the warp is together, a NOP is all that is left of `__syncwarp()`.
        "NOP" | "SHFL" | "VOTE" | "VOTEU" | "MATCH" | "REDUX" | "CREDUX" | "ELECT" if !site.in_collective => {
            vec![early(MemoryEvent::Meet)]
        }
        "LDGDEPBAR" => vec![early(MemoryEvent::Commit)],
        "DEPBAR" if operands[0] == "SB0" => {
            vec![late(MemoryEvent::Drain(operands.get(1).and_then(|it| number(it)).unwrap_or(0)))]
        }
        "ARRIVES" => {
            [early(MemoryEvent::Commit), early(MemoryEvent::Drain(0))].into_iter().chain(signal()).collect()
        }
        "SYNCS" | "ATOMS" if effect.has("ARRIVE") => signal().into_iter().collect(),
        "SYNCS" if effect.has("PHASECHK") => {
            let success = Condition::parse(operands[0]).filter(|it| it.register.constant_value().is_none());
            success
                .and_then(|_| at_mbarrier(ProbePoint { condition: success, ..late(MemoryEvent::Await) }))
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

fn of_access(effect: &Effect, access: &Access) -> Vec<ProbePoint> {
    let &Access { kind, space, .. } = access;
    let is_copy = matches!(effect.opcode(), "LDGSTS" | "UBLKCP" | "UBLKRED");
    let semantics = match kind {
        AccessKind::Store if is_copy && space == Some(Space::Shared) => {
            if access.count.is_some() {
                AccessSemantics::Bulk
            } else {
                AccessSemantics::Copy
            }
        }
        AccessKind::Atomic if effect.has("SM") || effect.has("CTA") => AccessSemantics::Narrow,
        AccessKind::Atomic if effect.has("CAS") || effect.has("CAST") => AccessSemantics::Swap,
        AccessKind::Atomic => AccessSemantics::Strong,
        _ if !is_copy && effect.has("STRONG") && effect.has("SYS") => AccessSemantics::Volatile,
        _ if !is_copy && (effect.has("STRONG") || effect.has("MMIO")) => AccessSemantics::Strong,
        _ => AccessSemantics::Plain,
    };
    let may_poll = !is_copy && (semantics != AccessSemantics::Plain || space != Some(Space::Global));
    let own = ProbePoint {
        is_late: kind == AccessKind::Load && may_poll,
        access: Some(access.clone()),
        ..early(MemoryEvent::Access { kind, space, semantics })
    };
    let answer = ProbePoint { event: MemoryEvent::Answer { space }, is_late: true, ..own.clone() };
    [own].into_iter().chain(effect.opcode().starts_with("ATOM").then_some(answer)).collect()
}
