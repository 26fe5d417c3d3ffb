//! How far the emulator's results lie from a GPU's, where their arithmetic can differ.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

/// It covers all recorded bytes that were compared, from the first divergence on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Drift {
    /// What the launches used that a GPU computes in its own way.
    pub causes: BTreeSet<String>,
    /// How many values differ. None may be known, where the trace has only hashes.
    pub values: u64,
    /// The largest difference in units in the last place.
    pub ulps: u64,
    /// The largest difference in value, among those that are finite.
    pub absolute: f64,
    /// How often replay went on from a checkpoint in place of its own results.
    pub corrections: u64,
}

// `absolute` is never NaN.
impl Eq for Drift {}

impl Drift {
    /// Both are the same part of one allocation, which begins at `address`.
    pub(crate) fn measure(&mut self, address: u64, recorded: &[u8], replayed: &[u8]) {
        let width = if address.is_multiple_of(8) && holds_doubles(recorded) { 8 } else { 4 };
        for (recorded, replayed) in recorded.chunks(width).zip(replayed.chunks(width)).filter(|(a, b)| a != b)
        {
            let [(rank, value), (other_rank, other)] = [recorded, replayed].map(|bytes| float(bytes, width));
            self.values += 1;
            self.ulps = self.ulps.max(rank.abs_diff(other_rank));
            if (value - other).is_finite() {
                self.absolute = self.absolute.max((value - other).abs());
            }
        }
    }
}

/// Memory has no types. But the low half of a double, read as a float, is absurdly large or small every
/// other time, and real floats hardly ever are.
fn holds_doubles(bytes: &[u8]) -> bool {
    let low_halves = bytes.as_chunks::<4>().0.iter().step_by(2).map(|half| f32::from_le_bytes(*half).abs());
    let (usual, absurd): (Vec<_>, Vec<_>) =
        low_halves.filter(|size| size.is_normal()).partition(|size| (1e-20..1e20).contains(size));
    let is_double =
        |word: &[u8; 8]| *word == [0; 8] || (1e-100..1e100).contains(&f64::from_le_bytes(*word).abs());
    3 * absurd.len() > usual.len() && bytes.as_chunks().0.iter().all(is_double)
}

/// Its place among all floats of that width, and its value.
fn float(bytes: &[u8], width: usize) -> (i64, f64) {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let sign = 1 << (8 * width - 1);
    let rank = (bits & !sign).cast_signed();
    let value = if width == 8 { f64::from_bits(bits) } else { f32::from_bits(bits as u32).into() };
    (if bits & sign == 0 { rank } else { -rank }, value)
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let causes: Vec<_> = self.causes.iter().map(String::as_str).collect();
        write!(
            f,
            "The emulator can differ from a GPU here, since the kernels use {}. ",
            causes.join("; and ")
        )?;
        match self {
            Drift { values: 0, .. } => write!(f, "Hashes do not tell by how much")?,
            Drift { values, ulps, absolute, .. } => {
                write!(
                    f,
                    "Read as floats, {values} values differ, by at most {ulps} ULP and {absolute:.1e}"
                )?;
            }
        }
        match self.corrections {
            0 => Ok(()),
            count => write!(f, ". Replay went on from the recorded state at {count} checkpoints"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measured<const N: usize>(recorded: &[[u8; N]], replayed: &[[u8; N]]) -> (u64, u64, f64) {
        let mut drift = Drift::default();
        drift.measure(0, recorded.as_flattened(), replayed.as_flattened());
        (drift.values, drift.ulps, drift.absolute)
    }

    #[test]
    fn floats_are_measured_across_zero_and_past_nan() {
        let tiny = f32::from_bits(1);
        let recorded = [1.0, 2.0, tiny, 5.0].map(f32::to_le_bytes);
        let replayed = [1.0f32.next_up(), 2.0, -tiny, 5.0].map(f32::to_le_bytes);
        assert_eq!(measured(&recorded, &replayed), (2, 2, f32::EPSILON.into()));
        assert_eq!(measured(&[f32::NAN.to_le_bytes()], &[[0; 4]]).2, 0.0);
    }

    #[test]
    fn doubles_are_told_from_floats() {
        let recorded: Vec<_> = (1..64).map(|n| 1.0 + f64::from(n).sqrt().fract()).collect();
        let bytes =
            |change: fn(f64) -> f64| recorded.iter().map(|&it| change(it).to_le_bytes()).collect::<Vec<_>>();
        assert_eq!(measured(&bytes(|it| it), &bytes(f64::next_up)), (63, 1, f64::EPSILON));
    }
}
