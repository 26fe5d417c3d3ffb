//! The unit that runs each instruction, which decides how long it takes.
//!
//! The classes, like the figures in `latency.rs`, are those that NVIDIA gave to Mesa's NAK compiler for Turing and
//! Ampere. Where a comment says so they are read from ptxas's output instead.

use rewarp_isa::sass::{self, Flow};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Alu,
    Fma,
    /// `IMAD.WIDE`, whose two words are ready at different times.
    Wide,
    Half,
    /// Reads a 64-bit special register.
    Special,
    Double,
    /// `HFMA2.MMA`, which is timed like a double.
    TensorHalf,
    /// A matrix product, with its latency.
    Product(u8),
    Uniform,
    /// A move, load or vote into a uniform register.
    UniformMove,
    Queued(Queue),
    /// Branches and waits, which have read their registers when the warp goes on.
    Control,
}

/// Instructions of one queue finish in order, so ptxas lets one rely on the scoreboard of a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Arithmetic,
    Shared,
    Memory,
    Constant,
    Texture,
    Other,
}

impl Unit {
    pub fn of(effect: &sass::Instruction, sm: u32) -> Unit {
        use Queue::{Arithmetic, Constant, Memory, Other, Shared, Texture};
        match effect.opcode() {
            "BAR" => Unit::Queued(Shared),
            _ if !matches!(effect.flow, Flow::Next | Flow::OwnAddress) => Unit::Control,
            "IMAD" if effect.has("WIDE") => Unit::Wide,
            "IMAD" | "IMUL" | "FFMA" | "FADD" | "FMUL" | "FSWZADD" | "IDP" | "VIADD" => Unit::Fma,
            "HFMA2" if effect.has("MMA") => Unit::TensorHalf,
            "HADD2" | "HFMA2" | "HMUL2" | "HSET2" | "HSETP2" | "HMNMX2" => Unit::Half,
            "CS2R" if !effect.has("32") => Unit::Special,
            "LEPC" => Unit::Special,
            // ptxas leaves these to their scoreboards alone.
            "DMMA" if sm >= 90 => Unit::Queued(Arithmetic),
            "DADD" | "DFMA" | "DMUL" | "DMNMX" | "DSETP" if sm > 90 => Unit::Queued(Arithmetic),
            "DADD" | "DFMA" | "DMUL" | "DMNMX" | "DSETP" => Unit::Double,
            "HMMA" | "IMMA" | "BMMA" | "DMMA" => Unit::Product(product_latency(effect, sm)),
            "MUFU" | "F2F" | "F2I" | "I2F" | "FRND" | "FCHK" | "POPC" | "FLO" | "BREV" => {
                Unit::Queued(Arithmetic)
            }
            "LDS" | "STS" | "ATOMS" | "LDSM" | "STSM" | "SHFL" | "MOVM" => Unit::Queued(Shared),
            "LD" | "ST" | "LDG" | "STG" | "LDL" | "STL" | "ATOM" | "ATOMG" | "RED" | "REDG" | "LDGSTS"
            | "LDGDEPBAR" | "ARRIVES" | "CCTL" | "CCTLL" | "MEMBAR" | "QSPC" | "STAS" | "REDAS" => {
                Unit::Queued(Memory)
            }
            "LDC" | "LDCU" => Unit::Queued(Constant),
            "TEX" | "TLD" | "TLD4" | "TXD" | "TXQ" | "TMML" | "SULD" | "SUST" | "SURED" | "SUATOM"
            | "SUQUERY" => Unit::Queued(Texture),
            "S2R" | "S2UR" | "SYNCS" | "USETMAXREG" | "B2R" | "BMOV" | "MATCH" | "REDUX" => {
                Unit::Queued(Other)
            }
            // From sm_90 ptxas gives it no scoreboard.
            "R2UR" if sm < 90 => Unit::Queued(Other),
            "ULDC" | "UMOV" | "VOTEU" => Unit::UniformMove,
            opcode if opcode.starts_with('U') || opcode == "R2UR" => Unit::Uniform,
            _ => Unit::Alu,
        }
    }

    /// The queue in which its result takes a varying time on some chip that runs code for `sm`.
    ///
    /// NAK has every product wait for a scoreboard. ptxas 13 does not, from sm_80 on, so only probes are held to it.
    pub fn queue(self, is_double: bool, sm: u32, is_probed: bool) -> Option<Queue> {
        match self {
            Unit::Queued(queue) => Some(queue),
            Unit::Product(_) if is_double || sm < 80 || is_probed && sm != 90 => Some(Queue::Arithmetic),
            Unit::Double if sm != 90 => Some(Queue::Arithmetic),
            _ => None,
        }
    }
}

fn product_latency(effect: &sass::Instruction, sm: u32) -> u8 {
    let is_small = ["884", "8816", "8832", "88128"].iter().any(|shape| effect.has(shape));
    let is_double_rate = match effect.opcode() {
        "HMMA" => effect.has("16816") || effect.has("1688") && effect.has("TF32"),
        _ => effect.has("16864") || effect.has("16832") && !effect.has("S4") && !effect.has("U4"),
    };
    match () {
        () if sm < 80 && is_small => 10,
        () if sm < 80 => 14,
        () if effect.opcode() == "DMMA" => 25,
        () if is_small => 13,
        () if is_double_rate || effect.has("SP") => 24,
        () => 16,
    }
}
