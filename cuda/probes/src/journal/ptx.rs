//! The deeds of PTX instructions.

use rewarp_trace::history::AccessKind::{Atomic, Load, Store};
use rewarp_trace::history::Space;

use super::{Deed, Manner};

/// Modifiers that ptxas turns into a strong access.
const STRONG: [&str; 8] = ["relaxed", "acquire", "release", "acq_rel", "cg", "ca", "cv", "wt"];

/// What an instruction does, in order. All addresses count as generic.
pub fn ptx_deeds(text: &str) -> Vec<Deed> {
    let unguarded = text.strip_prefix('@').and_then(|rest| rest.split_once(' ')).map_or(text, |(_, it)| it);
    let (mnemonic, operands) = unguarded.split_once(' ').unwrap_or((unguarded, ""));
    let parts: Vec<_> = mnemonic.trim_end_matches(';').split('.').map(|it| it.split("::").next()).collect();
    let has = |modifier: &str| parts.contains(&Some(modifier));
    let operands: Vec<_> = operands.trim_end_matches(';').split(',').map(str::trim).collect();
    let access = |kind, manner| Deed::Access { kind, space: None, manner };
    let manner = match (has("volatile"), STRONG.into_iter().any(has)) {
        (true, _) => Manner::Volatile,
        (_, true) => Manner::Strong,
        _ => Manner::Plain,
    };
    let fence = Deed::Fence { is_wide: !has("cta") };
    let released = |deeds: &[Deed]| {
        (has("release") || has("acq_rel")).then_some(fence).iter().chain(deeds).copied().collect()
    };
    match parts[0].unwrap_or_default() {
        "ld" | "st" if has("local") || has("param") || has("const") => Vec::new(),
        "ld" | "ldu" | "ldmatrix" => vec![access(Load, manner)],
        "st" | "stmatrix" => released(&[access(Store, manner)]),
        "wmma" if has("load") => vec![access(Load, manner)],
        "wmma" if has("store") => vec![access(Store, manner)],
        opcode @ ("atom" | "red") => {
            let manner = match (has("cta") && !has("shared"), has("cas")) {
                (true, _) => Manner::Narrow,
                (_, true) => Manner::Swap,
                _ => Manner::Strong,
            };
            let answer = Deed::Answer { space: None };
            released(&[access(Atomic, manner), answer][..if opcode == "atom" { 2 } else { 1 }])
        }
        "membar" | "fence" if !has("proxy") => vec![fence],
        "bar" | "barrier" if has("warp") => vec![Deed::Gather, Deed::Part],
        "shfl" | "vote" | "match" | "redux" | "elect" => vec![Deed::Gather, Deed::Part],
        "bar" | "barrier" if has("arrive") => vec![Deed::Arrive { waits: false, is_whole: false }],
        "bar" | "barrier" => {
            let is_whole = operands.len() == if has("red") { 3 } else { 1 };
            vec![Deed::Arrive { waits: true, is_whole }, Deed::Depart]
        }
        "mbarrier" if has("arrive") || has("arrive_drop") => vec![Deed::Signal { is_own: true }],
        "mbarrier" if has("test_wait") || has("try_wait") => vec![Deed::Await],
        "cp" if has("prefetch") => Vec::new(),
        "cp" if has("bulk") && has("mbarrier") => {
            let copy = Deed::Access { kind: Store, space: Some(Space::Shared), manner: Manner::Bulk };
            vec![access(Load, Manner::Plain), copy]
        }
        "cp" if has("bulk") && has("bulk_group") => {
            vec![access(Load, Manner::Plain), access(Store, Manner::Plain)]
        }
        "cp" if has("bulk") => Vec::new(),
        "cp" if has("commit_group") => vec![Deed::Commit],
        "cp" if has("wait_group") => vec![Deed::Drain(operands[0].parse().unwrap_or(0))],
        "cp" if has("wait_all") => vec![Deed::Commit, Deed::Drain(0)],
        "cp" if has("mbarrier") => vec![Deed::Commit, Deed::Drain(0), Deed::Signal { is_own: true }],
        "cp" => vec![access(Load, Manner::Plain), access(Store, Manner::Copy)],
        _ => Vec::new(),
    }
}
