//! The events of machine instructions.

use rewarp_trace::history::{AccessKind, Space};

use super::{AccessSemantics, MemoryEvent};
use crate::Barrier;
use crate::sass::{Access, Condition, Instruction, Register};
use crate::text::integer;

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
    integer(operand)?.try_into().ok()
}

impl Instruction {
    /// What a user would call an instruction whose accesses are not decoded.
    pub fn omission(&self) -> Option<&'static str> {
        Some(match self.opcode() {
            "UTMALDG" | "UTMASTG" | "UTMAREDG" => "tensor copies",
            "STAS" | "REDAS" => "asynchronous stores to other blocks",
            "UBLKCP" | "UBLKRED" if self.accesses.len() < 2 => "bulk copies between blocks",
            "TEX" | "TLD" | "TLD4" | "TXD" | "SULD" | "SUST" | "SURED" | "SUATOM" => "textures and surfaces",
            opcode
                if self.is_matrix_product()
                    && (opcode.starts_with("UTC") || self.is_asynchronous_product()) =>
            {
                "the operands of asynchronous matrix products"
            }
            _ => return None,
        })
    }

    /// `in_collective` if it lies between `WARPSYNC.COLLECTIVE` and `ENDCOLLECTIVE`.
    pub fn probe_points(&self, in_collective: bool) -> Vec<ProbePoint> {
        // ptxas pads with instructions that never run.
        if self.guard.is_some_and(|it| it.negated && it.register.constant_value().is_some()) {
            return Vec::new();
        }
        let operands = self.operands();
        let first = operands.first().copied().unwrap_or_default();
        let at_mbarrier = |point: ProbePoint| {
            let access = self.accesses.first().filter(|it| it.address.is_some());
            access.map(|it| ProbePoint { access: Some(Access { value: None, ..it.clone() }), ..point })
        };
        let signal = || at_mbarrier(early(MemoryEvent::Signal { is_own: !self.has("RED") }));
        match self.opcode() {
            "MEMBAR" => vec![early(MemoryEvent::Fence { is_wide: !self.has("CTA") })],
            "BAR" => {
                let is_whole = Barrier::of(&self.text, true).is_some_and(|it| it.is_for_whole_block());
                let barrier = (Register::parse(first), number(first).unwrap_or(0));
                let waits = !self.has("ARV");
                let arrival = ProbePoint { barrier, ..early(MemoryEvent::Arrive { waits, is_whole }) };
                [arrival].into_iter().chain(waits.then(|| late(MemoryEvent::Depart))).collect()
            }
            "UCGABAR_ARV" => vec![early(MemoryEvent::ClusterArrive)],
            "UCGABAR_WAIT" => vec![late(MemoryEvent::ClusterDepart)],
            "WARPSYNC" => vec![early(MemoryEvent::Gather), late(MemoryEvent::Part)],
            // Where ptxas knows that the warp is together, a NOP is all that is left of `__syncwarp()`.
            "NOP" | "SHFL" | "VOTE" | "VOTEU" | "MATCH" | "REDUX" | "CREDUX" | "ELECT" if !in_collective => {
                vec![early(MemoryEvent::Meet)]
            }
            "LDGDEPBAR" => vec![early(MemoryEvent::Commit)],
            "DEPBAR" if first == "SB0" => {
                vec![late(MemoryEvent::Drain(operands.get(1).and_then(|it| number(it)).unwrap_or(0)))]
            }
            "ARRIVES" => [early(MemoryEvent::Commit), early(MemoryEvent::Drain(0))]
                .into_iter()
                .chain(signal())
                .collect(),
            "SYNCS" | "ATOMS" if self.has("ARRIVE") => signal().into_iter().collect(),
            "SYNCS" if self.has("PHASECHK") => {
                let success = Condition::parse(first).filter(|it| it.register.constant_value().is_none());
                success
                    .and_then(|_| at_mbarrier(ProbePoint { condition: success, ..late(MemoryEvent::Await) }))
                    .into_iter()
                    .collect()
            }
            "SYNCS" => Vec::new(),
            _ => {
                let accesses = self.accesses.iter();
                let decoded = accesses.filter(|it| it.address.is_some() && it.space != Some(Space::Local));
                decoded.flat_map(|access| of_access(self, access)).collect()
            }
        }
    }
}

fn of_access(instruction: &Instruction, access: &Access) -> Vec<ProbePoint> {
    let &Access { kind, space, .. } = access;
    let is_copy = matches!(instruction.opcode(), "LDGSTS" | "UBLKCP" | "UBLKRED");
    let semantics = match kind {
        AccessKind::Store if is_copy && space == Some(Space::Shared) => {
            if access.count.is_some() {
                AccessSemantics::Bulk
            } else {
                AccessSemantics::Copy
            }
        }
        AccessKind::Atomic if instruction.has("SM") || instruction.has("CTA") => AccessSemantics::Narrow,
        AccessKind::Atomic if instruction.has("CAS") || instruction.has("CAST") => AccessSemantics::Swap,
        AccessKind::Atomic => AccessSemantics::Strong,
        _ if !is_copy && instruction.has("STRONG") && instruction.has("SYS") => AccessSemantics::Volatile,
        _ if !is_copy && (instruction.has("STRONG") || instruction.has("MMIO")) => AccessSemantics::Strong,
        _ => AccessSemantics::Plain,
    };
    let may_poll = !is_copy && (semantics != AccessSemantics::Plain || space != Some(Space::Global));
    let own = ProbePoint {
        is_late: kind == AccessKind::Load && may_poll,
        access: Some(access.clone()),
        ..early(MemoryEvent::Access { kind, space, semantics })
    };
    let answer = ProbePoint { event: MemoryEvent::Answer { space }, is_late: true, ..own.clone() };
    [own].into_iter().chain(instruction.opcode().starts_with("ATOM").then_some(answer)).collect()
}
