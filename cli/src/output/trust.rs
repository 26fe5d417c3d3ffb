//! How far each allocation can be trusted, in words and in JSON.

use rewarp_replayer::Trust;
use rewarp_trace::Span;
use rewarp_trace::history::Fidelity;
use serde_json::{Value, json};

use super::origins::hex;
use super::text;
use super::text::count;

const BUFFERS_SHOWN: usize = 8;

/// Such as `diverged (…)`.
pub fn describe(fidelity: &Fidelity) -> String {
    match text::fidelity(fidelity) {
        (word, Some(detail)) => format!("{word} ({detail})"),
        (word, None) => word.into(),
    }
}

pub fn add_to(entry: &mut Value, Trust { fidelity, drift, .. }: &Trust) {
    let (word, detail) = text::fidelity(fidelity);
    (entry["standing"], entry["detail"]) = (word.into(), detail.into());
    let drift = drift.as_ref().map(|(launch, it)| {
        json!({
            "before_launch": launch, "type": it.number.name(), "values": it.values, "nans": it.nans, "ulps": it.ulps,
            "absolute": it.absolute,
        })
    });
    entry["drift"] = drift.into();
}

/// Every buffer of the program's around one launch.
pub struct Buffers(pub Vec<(Span, Trust)>);

impl Buffers {
    fn with(&self, word: &str) -> impl Iterator<Item = &(Span, Trust)> {
        self.0.iter().filter(move |(_, trust)| text::fidelity(&trust.fidelity).0 == word)
    }

    /// A count of each kind, and then those that have diverged.
    pub fn lines(&self) -> Vec<String> {
        let counts =
            ["recorded", "verified", "replayed", "diverged"].map(|word| (word, self.with(word).count()));
        let counts: Vec<_> =
            counts.iter().filter(|it| it.1 > 0).map(|(word, count)| format!("{count} {word}")).collect();
        let diverged = self.with("diverged").take(BUFFERS_SHOWN).map(|(span, trust)| {
            format!("  the {} at {:#x}: {}", count(span.len, "byte"), span.start, describe(&trust.fidelity))
        });
        [format!("allocations: {}", counts.join(", "))].into_iter().chain(diverged).collect()
    }

    pub fn json(&self) -> Value {
        let entry = |(span, trust): &(Span, Trust)| {
            let mut entry = json!({ "address": hex(span.start), "bytes": span.len });
            add_to(&mut entry, trust);
            entry
        };
        self.0.iter().map(entry).collect()
    }
}
