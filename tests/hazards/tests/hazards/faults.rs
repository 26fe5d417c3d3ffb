//! The checker must find each kind of hazard, when it is put into probed code.

use rewarp_hazards::plans::{plan, recorded};
use rewarp_hazards::{Finding, Kind, inspect};
use rewarp_image::cubin::{Cubin, instructions};
use rewarp_isa::sass::{LEN, Op};
use rewarp_probes::Kernel;
use rewarp_toolkit::{Assembler, program};

use crate::{SOURCE, disassembler};

const NO_WRITE_SCOREBOARD: u128 = 7 << 110;
const NO_READ_SCOREBOARD: u128 = 7 << 113;
const WAITS: u128 = 0x3f << 116;

/// Without the bits that choose between forms of operand.
const DADD: u128 = 0x029;
const CCTL: u128 = 0x18f;
const MOV: u128 = 0x002;
const LDG: u128 = 0x181;
const NOP: u128 = 0x118;

struct Sample {
    kernel: &'static str,
    cubin: Vec<u8>,
}

impl Sample {
    fn of(kernel: &'static str, sm: u32, level: &str) -> Sample {
        Sample { kernel, cubin: Assembler::ALL.last().unwrap().cubin(&program(SOURCE), sm, level) }
    }

    fn code<'a>(&self, cubin: &'a [u8]) -> &'a [u8] {
        let cubin = Cubin::parse(cubin).unwrap();
        cubin.sections[cubin.section_named(&format!(".text.{}", self.kernel)).unwrap()].data
    }

    /// After probing, and then changing each instruction of the stubs that has this opcode.
    fn findings(&self, opcode: u128, change: impl Fn(u128) -> u128) -> Vec<Finding> {
        let kernel = Kernel::read(&self.cubin, self.kernel, &disassembler()).unwrap();
        let mut probed = kernel.probe(&recorded(&self.cubin), &plan(false)).unwrap();
        let stubs = &self.code(&probed)[2 * self.code(&self.cubin).len()..];
        let (start, len) = (probed.element_offset(&stubs[0]).unwrap(), stubs.len());
        for bytes in probed[start..][..len].as_chunks_mut::<LEN>().0 {
            let op = u128::from_le_bytes(*bytes);
            *bytes = if op & 0x1ff == opcode { change(op) } else { op }.to_le_bytes();
        }
        let reports = inspect(&Cubin::parse(&self.cubin).unwrap(), &probed, None).unwrap();
        reports.into_iter().flat_map(|report| report.findings).collect()
    }
}

fn has(findings: &[Finding], kind: impl Fn(Kind) -> bool, first: &str, second: &str) -> bool {
    let is_it =
        |it: &Finding| kind(it.kind) && it.first.1.starts_with(first) && it.second.1.starts_with(second);
    findings.iter().any(|it| it.is_in_stub && is_it(it))
}

#[test]
fn a_sum_of_doubles_with_no_scoreboard_is_saved_before_it_arrives() {
    for sm in [75, 80, 86, 89] {
        let sample = Sample::of("doubles", sm, "-lineinfo");
        let sum = instructions(sample.code(&sample.cubin)).find(|op| op.0 & 0x1ff == DADD).unwrap();
        assert!(!sum.signals_write(), "sm_{sm}: the sample must rely on the product's scoreboard");
        let findings = sample.findings(DADD, |op| op | NO_WRITE_SCOREBOARD);
        assert!(has(&findings, |kind| kind == Kind::ResultNotAwaited, "DADD", ""), "sm_{sm}: {findings:?}");
    }
}

#[test]
fn a_prefetch_with_no_scoreboard_has_its_address_overwritten() {
    let findings = Sample::of("copies", 80, "-lineinfo").findings(CCTL, |op| op | NO_READ_SCOREBOARD);
    assert!(has(&findings, |kind| kind == Kind::OperandNotRead, "CCTL", ""), "{findings:?}");
}

#[test]
fn a_short_stall_is_found() {
    let findings = Sample::of("doubles", 80, "-lineinfo").findings(MOV, |op| Op(op).stall(2).0);
    let is_short = |kind| matches!(kind, Kind::TooSoon { cycles: 2, needed: 5, .. });
    assert!(has(&findings, is_short, "MOV", "STG"), "{findings:?}");
}

#[test]
fn a_missing_wait_is_found() {
    let sample = Sample::of("calls", 80, "-lineinfo");
    let findings = sample.findings(NOP, |op| op & !WAITS);
    assert!(has(&findings, |kind| kind == Kind::ResultNotAwaited, "LDG", ""), "{findings:?}");
    assert!(has(&findings, |kind| kind == Kind::LeftUnderWay, "LDL", "RET"), "{findings:?}");
    assert!(sample.findings(LDG, |op| op).is_empty());
}

/// The fence of an asynchronous copy has no result, so the checker cannot see that it is waited for.
#[test]
fn instructions_that_drain_the_warp_still_do_when_probed() {
    const LDGDEPBAR: u128 = 0x1af;
    let drains = |op: u128| op >> 105 & 0x1f == 0;
    let sample = Sample::of("copies", 80, "-G");
    let kernel = Kernel::read(&sample.cubin, sample.kernel, &disassembler()).unwrap();
    let probed = kernel.probe(&recorded(&sample.cubin), &plan(false)).unwrap();
    let fences = |cubin| {
        instructions(sample.code(cubin))
            .filter(|op| op.0 & 0x1ff == LDGDEPBAR)
            .map(|op| drains(op.0))
            .collect::<Vec<_>>()
    };
    assert_eq!((fences(&sample.cubin), fences(&probed)), (vec![true], vec![true, true]));
}
