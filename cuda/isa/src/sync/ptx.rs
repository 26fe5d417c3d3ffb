//! The events of PTX instructions.

use rewarp_trace::history::AccessKind::{Atomic, Load, Store};
use rewarp_trace::history::Space;

use super::{AccessSemantics, MemoryEvent};
use crate::Barrier;
use crate::ptx::Instruction;

/// Modifiers that ptxas turns into a strong access.
const STRONG: [&str; 8] = ["relaxed", "acquire", "release", "acq_rel", "cg", "ca", "cv", "wt"];

impl Instruction {
    /// What it does, in order. All addresses count as generic.
    pub fn events(&self) -> Vec<MemoryEvent> {
        let (has, operands) = (|modifier| self.text.has(modifier), self.text.operands());
        let access = |kind, semantics| MemoryEvent::Access { kind, space: None, semantics };
        let semantics = match (has("volatile"), STRONG.into_iter().any(has)) {
            (true, _) => AccessSemantics::Volatile,
            (_, true) => AccessSemantics::Strong,
            _ => AccessSemantics::Plain,
        };
        let fence = MemoryEvent::Fence { is_wide: !has("cta") };
        let released = |events: &[MemoryEvent]| {
            (has("release") || has("acq_rel")).then_some(fence).iter().chain(events).copied().collect()
        };
        match self.text.opcode() {
            "ld" | "st" if has("local") || has("param") || has("const") => Vec::new(),
            "ld" | "ldu" | "ldmatrix" => vec![access(Load, semantics)],
            "st" | "stmatrix" => released(&[access(Store, semantics)]),
            "wmma" if has("load") => vec![access(Load, semantics)],
            "wmma" if has("store") => vec![access(Store, semantics)],
            opcode @ ("atom" | "red") => {
                let semantics = match (has("cta") && !has("shared"), has("cas")) {
                    (true, _) => AccessSemantics::Narrow,
                    (_, true) => AccessSemantics::Swap,
                    _ => AccessSemantics::Strong,
                };
                let answer = MemoryEvent::Answer { space: None };
                released(&[access(Atomic, semantics), answer][..if opcode == "atom" { 2 } else { 1 }])
            }
            "membar" | "fence" if !has("proxy") => vec![fence],
            "bar" | "barrier" if has("warp") => vec![MemoryEvent::Gather, MemoryEvent::Part],
            "shfl" | "vote" | "match" | "redux" | "elect" => vec![MemoryEvent::Gather, MemoryEvent::Part],
            "bar" | "barrier" if has("arrive") => vec![MemoryEvent::Arrive { waits: false, is_whole: false }],
            "bar" | "barrier" => {
                let is_whole = Barrier::of(&self.text, false).is_some_and(|it| it.is_for_whole_block());
                vec![MemoryEvent::Arrive { waits: true, is_whole }, MemoryEvent::Depart]
            }
            "mbarrier" if has("arrive") || has("arrive_drop") => vec![MemoryEvent::Signal { is_own: true }],
            "mbarrier" if has("test_wait") || has("try_wait") => vec![MemoryEvent::Await],
            "cp" if has("prefetch") => Vec::new(),
            "cp" if has("bulk") && has("mbarrier") => {
                let copy = MemoryEvent::Access {
                    kind: Store,
                    space: Some(Space::Shared),
                    semantics: AccessSemantics::Bulk,
                };
                vec![access(Load, AccessSemantics::Plain), copy]
            }
            "cp" if has("bulk") && has("bulk_group") => {
                vec![access(Load, AccessSemantics::Plain), access(Store, AccessSemantics::Plain)]
            }
            "cp" if has("bulk") => Vec::new(),
            "cp" if has("commit_group") => vec![MemoryEvent::Commit],
            "cp" if has("wait_group") => {
                vec![MemoryEvent::Drain(operands.first().and_then(|it| it.parse().ok()).unwrap_or(0))]
            }
            "cp" if has("wait_all") => vec![MemoryEvent::Commit, MemoryEvent::Drain(0)],
            "cp" if has("mbarrier") => {
                vec![MemoryEvent::Commit, MemoryEvent::Drain(0), MemoryEvent::Signal { is_own: true }]
            }
            "cp" => vec![access(Load, AccessSemantics::Plain), access(Store, AccessSemantics::Copy)],
            _ => Vec::new(),
        }
    }
}
