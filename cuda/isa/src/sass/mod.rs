//! Machine code: what an instruction does to control flow, to memory and to registers, read from nvdisasm's text.

mod bits;
pub mod encode;
mod register;
mod results;

use rewarp_trace::history::{AccessKind, Space};

use crate::text::{Text, integer};
pub use encode::{LEN, Op};
pub use register::{Condition, Register};

#[derive(Clone, Debug, Default)]
pub struct Instruction {
    pub(crate) text: Text,
    pub guard: Option<Condition>,
    pub flow: Flow,
    /// Besides the guard, this must hold for a branch or an exit to be taken.
    pub second_guard: Option<Condition>,
    pub accesses: Vec<Access>,
    /// For a call, none: the callee's own steps tell what it changes.
    pub writes: Vec<Register>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flow {
    #[default]
    Next,
    /// It may wait for other threads, and has no result.
    Wait,
    /// A wait for the whole block.
    Barrier,
    /// `BRA`, and `BSSY`, which names the point at which lanes meet again.
    Branch,
    /// To a register's value, plus a relative target.
    TableBranch,
    /// With the register that holds the callee, if it is indirect.
    Call {
        relative: bool,
        through: Option<Register>,
    },
    Return {
        relative: bool,
    },
    /// To an absolute address, which a relocation gives.
    Jump,
    /// `LEPC` gives its own address, so it cannot be moved.
    OwnAddress,
    /// From here to `ENDCOLLECTIVE`, lanes from different places run as one. Nothing may come between.
    Collective,
    Trap,
    Exit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    BulkCopy,
    TensorCopy,
    /// For surfaces too.
    Texture,
}

#[derive(Clone, Debug)]
pub struct Access {
    pub kind: AccessKind,
    /// `None` for a generic address.
    pub space: Option<Space>,
    /// `None` where the operands do not tell it.
    pub address: Option<Address>,
    pub size: u32,
    /// For a bulk copy: the low half of this register tells how many times `size` it moves.
    pub count: Option<Register>,
    /// The first register of the value loaded or stored, where that is simply the bytes in memory.
    pub value: Option<Register>,
    /// Besides the guard, this must hold for the access to be made.
    pub condition: Option<Condition>,
    /// Only lanes below this one give an address.
    pub lanes: u32,
}

impl Access {
    /// A store that may be anywhere in the space.
    pub fn unknown(space: Space) -> Access {
        let (kind, space) = (AccessKind::Store, Some(space));
        Access { kind, space, address: None, size: 4, count: None, value: None, condition: None, lanes: 32 }
    }

    pub fn may_be_global(&self) -> bool {
        matches!(self.space, None | Some(Space::Global))
    }
}

/// `base * scale + uniform + offset`, each register with whether it is a pair.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub base: (Register, bool),
    pub scale: u32,
    pub uniform: Option<(Register, bool)>,
    pub offset: i64,
}

/// Results of these take a varying time. ptxas often lets one rely on a later one's scoreboard.
const VARIABLE_LATENCY: [&str; 41] = [
    "ATOM", "ATOMG", "ATOMS", "B2R", "BMOV", "BREV", "CREDUX", "DMMA", "F2F", "F2I", "FCHK", "FLO", "FRND",
    "I2F", "LD", "LDC", "LDCU", "LDG", "LDL", "LDS", "LDSM", "LDTM", "MATCH", "MOVM", "MUFU", "POPC", "QSPC",
    "REDUX", "S2R", "S2UR", "SHFL", "SUATOM", "SULD", "SUQUERY", "SYNCS", "TEX", "TLD", "TLD4", "TMML",
    "TXD", "TXQ",
];
/// These take a fixed time on chips with fast units for them, and a varying time on others that run the same code.
/// Only sm_90 has no such others.
const VARIABLE_ON_SOME_CHIPS: [&str; 8] = ["DADD", "DFMA", "DMNMX", "DMUL", "DSETP", "BMMA", "HMMA", "IMMA"];

impl Instruction {
    pub fn parse(line: &str) -> Instruction {
        let text = Text::new(line);
        let instruction =
            Instruction { guard: text.guard().and_then(Condition::parse), text, ..Instruction::default() };
        let operands = instruction.text.operands();
        let (flow, accesses) = (instruction.flow_of(&operands), instruction.accesses_of(&operands));
        let second_guard = operands.first().and_then(|first| Condition::parse(first));
        let has_results = matches!(flow, Flow::Next | Flow::OwnAddress);
        let writes = if has_results { results::of(&instruction, &operands) } else { Vec::new() };
        let second_guard = second_guard.filter(|_| matches!(flow, Flow::Exit | Flow::Branch));
        Instruction { flow, second_guard, accesses, writes, ..instruction }
    }

    /// With its modifiers: `LDG.E.64`. This and the next three are for the hazard checker, which has tables of its own
    /// so that it does not share the probes' mistakes.
    pub fn mnemonic(&self) -> &str {
        self.text.mnemonic()
    }

    pub fn opcode(&self) -> &str {
        self.text.opcode()
    }

    pub fn has(&self, modifier: &str) -> bool {
        self.text.has(modifier)
    }

    pub fn operands(&self) -> Vec<&str> {
        self.text.operands()
    }

    /// Within its function. Unlike [`Flow::Branch`], it leaves out `BSSY`, which only names a target.
    pub fn is_branch(&self) -> bool {
        matches!(self.flow, Flow::Branch | Flow::TableBranch | Flow::Jump) && self.opcode() != "BSSY"
    }

    pub fn is_direct_branch(&self) -> bool {
        self.is_branch() && self.flow == Flow::Branch
    }

    /// Whether the next instruction can follow it, or its call.
    pub fn may_fall_through(&self) -> bool {
        let leaves = matches!(self.flow, Flow::Exit | Flow::Return { .. }) || self.mnemonic() == "BRA";
        !leaves || self.guard.is_some() || self.second_guard.is_some()
    }

    pub fn ends_collective(&self) -> bool {
        self.opcode() == "ENDCOLLECTIVE"
    }

    /// `Some` if it adds to the stack pointer, with the bytes that it takes if it makes a frame.
    pub fn stack_change(&self) -> Option<Option<u64>> {
        let ["R1", "R1", amount, ..] = self.operands()[..] else { return None };
        Some(amount.strip_prefix('-').and_then(integer))
    }

    /// As the check for a stack overflow does.
    pub fn reads_stack_floor(&self) -> bool {
        self.text.names().any(|name| name == "SR_LMEMHIOFF")
    }

    pub fn has_variable_latency(&self, sm: u32) -> bool {
        let opcode = self.opcode();
        VARIABLE_LATENCY.contains(&opcode)
            || sm != 90 && VARIABLE_ON_SOME_CHIPS.contains(&opcode)
            || sm < 90 && opcode == "R2UR"
    }

    /// Whether it may read a general register a varying time after it is issued.
    pub fn reads_late(&self, sm: u32) -> bool {
        let is_queued = !self.accesses.is_empty() || matches!(self.opcode(), "BAR" | "CCTL" | "CCTLL");
        let mut registers =
            self.operands().into_iter().flat_map(|it| it.split(|c: char| !c.is_ascii_alphanumeric()));
        let names_general_register =
            registers.any(|it| matches!(Register::parse(it), Some(Register::General(0..=254))));
        names_general_register && (is_queued || self.has_variable_latency(sm))
    }

    /// A warpgroup's matrix product, which writes its registers long after it is issued.
    pub fn is_asynchronous_product(&self) -> bool {
        self.opcode().ends_with("GMMA")
    }

    /// Of such a product: whether its first factor is in registers, and not in shared memory.
    pub fn multiplies_registers(&self) -> bool {
        self.operands().get(1).is_some_and(|factor| Register::parse(factor).is_some())
    }

    /// A warp's or a warpgroup's.
    pub fn is_matrix_product(&self) -> bool {
        self.opcode().ends_with("MMA")
    }

    pub fn waits_for_cluster(&self) -> bool {
        self.opcode() == "UCGABAR_WAIT"
    }

    pub fn waits_for_mbarrier(&self) -> bool {
        self.has("PHASECHK")
    }

    /// Of an asynchronous copy: the low bits of the shared address count the bytes that are zeroed and not read.
    pub fn fills_with_zeros(&self) -> bool {
        self.has("ZFILL")
    }

    /// The unit that accesses memory on its behalf, if it does not do that itself.
    pub fn engine(&self) -> Option<Engine> {
        match self.opcode() {
            "UBLKCP" | "UBLKRED" => Some(Engine::BulkCopy),
            "UTMALDG" | "UTMASTG" | "UTMAREDG" => Some(Engine::TensorCopy),
            "TEX" | "TLD" | "TLD4" | "TXD" | "TXQ" | "TMML" => Some(Engine::Texture),
            "SULD" | "SUST" | "SURED" | "SUATOM" | "SUQUERY" => Some(Engine::Texture),
            _ => None,
        }
    }

    pub fn waits_for_products(&self) -> bool {
        self.mnemonic().starts_with("WARPGROUP.DEPBAR")
    }

    /// Whether it can write to the shared memory of another block of the cluster, which then waits for it at
    /// an mbarrier.
    pub fn sends_to_cluster(&self) -> bool {
        matches!(self.opcode(), "STAS" | "REDAS") || self.has("MULTICAST") || self.mnemonic().contains(".S.S")
    }

    pub fn stores_to_generic_address(&self) -> bool {
        self.accesses.iter().any(|it| it.space.is_none() && it.kind != AccessKind::Load)
    }

    fn flow_of(&self, operands: &[&str]) -> Flow {
        let relative = !self.has("ABS");
        match self.opcode() {
            "BRA" | "BSSY" => Flow::Branch,
            "BRX" | "BRXU" => Flow::TableBranch,
            "JMP" | "JMX" | "JMXU" => Flow::Jump,
            "CALL" => {
                let registers =
                    operands.iter().filter_map(|operand| Register::parse(operand.split(' ').next()?));
                Flow::Call {
                    relative,
                    through: registers.into_iter().find(|register| !register.is_predicate()),
                }
            }
            "RET" => Flow::Return { relative },
            "LEPC" => Flow::OwnAddress,
            "WARPSYNC" if self.has("COLLECTIVE") => Flow::Collective,
            "BAR" if !self.has("ARV") => Flow::Barrier,
            "WARPSYNC" | "BSYNC" | "NANOSLEEP" | "UCGABAR_WAIT" => Flow::Wait,
            "BPT" => Flow::Trap,
            "EXIT" | "KILL" => Flow::Exit,
            _ => Flow::Next,
        }
    }

    /// Of a memory access, in bytes.
    pub fn size(&self) -> u32 {
        let sizes = self.text.modifiers().filter_map(|modifier| match modifier {
            "U8" | "S8" => Some(1),
            "U16" | "S16" => Some(2),
            "64" | "U64" | "S64" | "F64" | "F32x2" | "F16x4" | "BF16x4" => Some(8),
            "128" | "F32x4" | "F16x8" | "BF16x8" => Some(16),
            "256" => Some(32),
            _ => None,
        });
        sizes.max().unwrap_or(4)
    }

    fn accesses_of(&self, operands: &[&str]) -> Vec<Access> {
        use AccessKind::{Atomic, Load, Store};
        use Space::{Global, Local, Shared};
        let places: Vec<_> = (0..operands.len()).filter(|&index| operands[index].ends_with(']')).collect();
        let place = |nth: usize| places.get(nth).copied().unwrap_or(usize::MAX - 1);
        let register = |index: usize| operands.get(index).and_then(|operand| Register::parse(operand));
        let condition = operands.last().and_then(|last| Condition::parse(last));
        let access = |kind, space: Option<Space>, nth: usize| Access {
            kind,
            space,
            address: operands
                .get(place(nth))
                .and_then(|text| address(text, matches!(space, None | Some(Global)))),
            size: self.size(),
            count: None,
            value: match kind {
                _ if self.size() > 16 => None,
                Load => register(place(nth).wrapping_sub(1)).filter(|to| to.constant_value().is_none()),
                Store => register(place(nth) + 1),
                Atomic => None,
            },
            condition,
            lanes: 32,
        };
        let unknown = Access::unknown;
        let bulk = |kind, space, nth| Access {
            size: 16,
            count: register(2),
            value: None,
            condition: None,
            ..access(kind, Some(space), nth)
        };
        let matrix_rows = |kind| {
            let lanes = if self.has("4") {
                32
            } else if self.has("2") {
                16
            } else {
                8
            };
            Access { size: 16, value: None, lanes, ..access(kind, Some(Shared), 0) }
        };
        match self.opcode() {
            "LD" => vec![access(Load, None, 0)],
            "LDG" => vec![access(Load, Some(Global), 0)],
            "LDS" => vec![access(Load, Some(Shared), 0)],
            "LDL" => vec![access(Load, Some(Local), 0)],
            "ST" => vec![access(Store, None, 0)],
            "STG" => vec![access(Store, Some(Global), 0)],
            "STS" => vec![access(Store, Some(Shared), 0)],
            "STL" => vec![access(Store, Some(Local), 0)],
            "ATOM" | "RED" => vec![access(Atomic, None, 0)],
            "ATOMG" | "REDG" => vec![access(Atomic, Some(Global), 0)],
            "ATOMS" => vec![access(Atomic, Some(Shared), 0)],
            "SYNCS" | "ARRIVES" if !places.is_empty() => {
                let kind = if self.has("PHASECHK") { Load } else { Atomic };
                vec![Access { size: 8, value: None, condition: None, ..access(kind, Some(Shared), 0) }]
            }
            "LDSM" => vec![matrix_rows(Load)],
            "STSM" => vec![matrix_rows(Store)],
            // When its condition is false it still fills the shared bytes, with zeros. With ZFILL the low
            // bits of the shared address count the bytes that are not read.
            "LDGSTS" => vec![
                Access { value: None, ..access(Load, Some(Global), 1) },
                Access { value: None, condition: None, ..access(Store, Some(Shared), 0) },
            ],
            "UTMALDG" | "STAS" | "REDAS" => vec![unknown(Shared)],
            "UTMASTG" | "UTMAREDG" | "SUST" | "SURED" | "SUATOM" => vec![unknown(Global)],
            // The destination's space is named first.
            "UBLKCP" if self.mnemonic().contains(".S.G") => {
                vec![bulk(Load, Global, 1), bulk(Store, Shared, 0)]
            }
            "UBLKCP" if self.mnemonic().contains(".G.S") => {
                vec![bulk(Load, Shared, 1), bulk(Store, Global, 0)]
            }
            "UBLKRED" if self.mnemonic().contains(".G.S") => {
                vec![bulk(Load, Shared, 1), bulk(Atomic, Global, 0)]
            }
            "UBLKCP" | "UBLKRED" => vec![unknown(Shared)],
            _ => Vec::new(),
        }
    }
}

/// `desc[UR4][R2.64+0x10]`, `[R3.X4+UR5+-0x8]` and the like.
fn address(operand: &str, is_wide: bool) -> Option<Address> {
    let (_, terms) = operand.strip_suffix(']')?.rsplit_once('[')?;
    let mut address = Address { base: (Register::parse("RZ")?, false), scale: 1, uniform: None, offset: 0 };
    for term in terms.split('+') {
        let (name, modifiers) = term.split_once('.').unwrap_or((term, ""));
        match (Register::parse(name), modifiers) {
            (Some(register @ Register::Uniform(_)), _) => address.uniform = Some((register, is_wide)),
            (Some(register), "" | "64") => address.base = (register, is_wide),
            (Some(register), "U32") => address.base = (register, false),
            (Some(register), scale) => {
                (address.base, address.scale) = ((register, false), scale.strip_prefix('X')?.parse().ok()?)
            }
            (None, _) => address.offset = integer(name)?.cast_signed(),
        }
    }
    Some(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only_access(text: &str) -> Access {
        Instruction::parse(text).accesses.remove(0)
    }

    #[test]
    fn addresses_of_both_architectures() {
        let load = only_access("@!P2 LDG.E.128 R4, desc[UR4][R2.64+-0x10]");
        let address = load.address.unwrap();
        assert_eq!((load.size, load.value), (16, Some(Register::General(4))));
        assert_eq!(
            (address.base, address.offset, address.uniform),
            ((Register::General(2), true), -16, None)
        );

        let store = only_access("STS.U16 [R3.X4+UR5+0x8], R7");
        let address = store.address.unwrap();
        assert_eq!((store.size, store.value, address.scale), (2, Some(Register::General(7)), 4));
        assert_eq!(address.uniform, Some((Register::Uniform(5), false)));
    }

    #[test]
    fn an_asynchronous_copy_reads_global_memory_only_under_its_condition() {
        let [load, store] =
            &Instruction::parse("LDGSTS.E.BYPASS.128 [R1+0x80], desc[UR8][R2.64], !P1").accesses[..]
        else {
            panic!("two accesses")
        };
        assert_eq!((load.space, load.condition), (Some(Space::Global), Condition::parse("!P1")));
        assert_eq!(
            (store.space, store.condition, store.address.unwrap().offset),
            (Some(Space::Shared), None, 0x80)
        );
    }

    #[test]
    fn a_tensor_copy_is_a_store_to_an_unknown_place() {
        let access = only_access("UTMALDG.2D [UR8], [UR4]");
        assert!(access.address.is_none() && access.kind == AccessKind::Store);
    }
}
