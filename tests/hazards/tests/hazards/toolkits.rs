//! Every kernel of the sample, from each ptxas, for each architecture, in both kinds of build.

use rayon::prelude::*;
use rewarp_hazards::inspect;
use rewarp_hazards::plans::{plan, recorded};
use rewarp_image::cubin::{Cubin, attributes, instructions};
use rewarp_image::debug::{DebugInfo, Location};
use rewarp_isa::sass::LEN;
use rewarp_probes::Kernel;
use rewarp_toolkit::{Assembler, program};

use crate::{SOURCE, disassembler};

const KERNELS: usize = 6;

/// Runs `check` on each cubin, with its level and a description.
fn for_each_build(check: impl Fn(&[u8], &str, &str) + Sync) {
    let targets = [75, 80, 86, 89, 90].into_iter().flat_map(|sm| [(sm, "-G"), (sm, "-lineinfo")]);
    let builds: Vec<_> = targets.flat_map(|target| Assembler::ALL.map(|ptxas| (ptxas, target))).collect();
    builds.par_iter().for_each(|&(ptxas, (sm, level))| {
        check(&ptxas.cubin(&program(SOURCE), sm, level), level, &format!("{ptxas:?} sm_{sm} {level}"))
    });
}

/// Gives how many instructions were checked.
fn assert_sound(original: &Cubin<'_>, probed: &[u8], build: &str) -> usize {
    let reports = inspect(original, probed, None).unwrap_or_else(|complaint| panic!("{build}: {complaint}"));
    let findings: Vec<_> = reports.iter().flat_map(|it| &it.findings).map(ToString::to_string).collect();
    assert!(reports.len() >= KERNELS && findings.is_empty(), "{build}: {findings:#?}");
    reports.iter().map(|report| report.instructions).sum()
}

#[test]
fn what_ptxas_writes_has_no_hazard() {
    for_each_build(|bytes, _, build| {
        assert!(assert_sound(&Cubin::parse(bytes).unwrap(), bytes, build) > 400)
    });
}

#[test]
fn probed_cubins_pass_nvdisasm_whole_and_have_no_hazard() {
    for_each_build(|bytes, _, build| {
        let cubin = Cubin::parse(bytes).unwrap();
        let kernels = Kernel::read_all(bytes, &Vec::from_iter(cubin.kernels()), &disassembler()).unwrap();
        assert_eq!(kernels.len(), KERNELS, "{build}");
        let (together, alone): (Vec<_>, _) =
            kernels.into_iter().map(Result::unwrap).partition(Kernel::is_self_contained);
        for group in alone.chunks(1).chain([&together[..]]) {
            let probed = group[0].probe_along_with(&group[1..], &recorded(bytes), &plan(true)).unwrap();
            let own: usize = group.iter().map(|kernel| kernel.code().instructions.len()).sum();
            assert!(assert_sound(&cubin, &probed, build) > 10 * own, "{build}");
            assert_consistent(&cubin, &Cubin::parse(&probed).unwrap(), build);
        }
    });
}

/// What the driver relies on, and nvdisasm does not check.
fn assert_consistent(original: &Cubin<'_>, probed: &Cubin<'_>, build: &str) {
    const EXITS: u8 = 0x1c;
    const INDIRECT_BRANCHES: u8 = 0x34;
    const EXIT: u128 = 0x94d;
    const BRX: u128 = 0x949;
    let may_change = [".text.", ".rel", ".nv.info.", ".nv.constant", ".symtab", ".shstrtab"];
    for (old, new) in original.sections.iter().zip(&probed.sections) {
        if old.name == ".nv.info" {
            // Only a count of registers may grow, to 16.
            assert!(
                old.data.iter().zip(new.data).all(|(&old, &new)| old == new || old < new && new == 16),
                "{build}"
            );
        } else if !may_change.iter().any(|prefix| old.name.starts_with(prefix)) {
            assert!(old.data == new.data, "{build}: {} has changed", old.name);
        }
    }
    for name in probed.kernels() {
        let symbol = &probed.symbols[probed.function_named(name).unwrap()];
        let code = probed.sections[symbol.section.unwrap()].data;
        assert_eq!(symbol.size, code.len() as u64, "{build}: {name}");

        let info = probed.sections[probed.section_named(&format!(".nv.info.{name}")).unwrap()].data;
        let listed = |wanted| {
            let (_, at) = attributes(info).find(|(kind, _)| *kind == wanted)?;
            Some(Vec::from_iter(info[at].as_chunks().0.iter().map(|it| u32::from_le_bytes(*it) as usize)))
        };
        let offsets_of = |opcode| {
            let found = (0..).step_by(LEN).zip(instructions(code)).filter(|(_, op)| op.0 & 0xfff == opcode);
            Vec::from_iter(found.map(|(offset, _)| offset))
        };
        assert_eq!(listed(EXITS), Some(offsets_of(EXIT)), "{build}: the exits of {name}");
        let branch = listed(INDIRECT_BRANCHES).map(|words| words[0]);
        assert_eq!(branch, offsets_of(BRX).first().copied(), "{build}: the jump table of {name}");
    }
}

#[test]
fn lines_and_variables_are_found() {
    let source = std::fs::read_to_string(program(SOURCE)).unwrap();
    let store = source.lines().position(|line| line.contains("] = result;")).unwrap() as u32 + 1;
    for_each_build(|bytes, level, build| {
        let info = DebugInfo::of_cubin(bytes).unwrap();
        let mut places = (0..0x1000).step_by(LEN).map(|offset| info.places("doubles", offset).remove(0));
        let place = places.find(|place| place.line.is_some_and(|line| line.number == store)).expect(build);
        if level == "-G" {
            let variables: Vec<_> = place.scopes.iter().flat_map(|&scope| info.variables(scope)).collect();
            let names: Vec<_> = variables.iter().map(|it| &*it.name).collect();
            assert_eq!(names, ["out", "a", "b", "x", "y", "result"], "{build}");
            let Location::Register(register) = &variables[5].locations[0].1 else { panic!("{build}") };
            assert!(!info.homes("doubles", register).is_empty(), "{build}");
        }
    });
}
