//! The rewriter's output, as NVIDIA's disassembler reads it, for every architecture.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rewarp_hazards::inspect;
use rewarp_hazards::life_ranges::{self, Line};
use rewarp_hazards::plans::{FUNCTIONS, VARIABLES, plan, recorded};
use rewarp_image::cubin::Cubin;
use rewarp_isa::sass::Register;
use rewarp_probes::journal::{AccessSemantics, Coverage, Keeper, MemoryEvent};
use rewarp_probes::{Delays, Disassembler, Kernel, Moment, Pass, Plan, Search, Table, Tap, Test, Word};
use rewarp_toolkit::{build, build_text, program, source_file, tool};
use rewarp_trace::history::AccessKind;
use rewarp_trace::{Dim3, Module, Span};

const KERNEL: &str = "everything";
const ARCHITECTURES: [u32; 7] = [75, 80, 86, 89, 90, 100, 120];

fn builds() -> impl Iterator<Item = (u32, &'static str, Vec<u8>)> {
    ARCHITECTURES.into_iter().flat_map(|sm| [(sm, "-G"), (sm, "-O2")]).map(|(sm, level)| {
        let cubin = build(&program("features.cu"), &["-cubin", level, &format!("-arch=sm_{sm}")]);
        (sm, level, std::fs::read(cubin).unwrap())
    })
}

/// The kernel's section, by offset. nvdisasm fails on any encoding that it does not know.
fn disassemble(cubin: &[u8], sm: u32) -> BTreeMap<usize, String> {
    let cubin = Cubin::parse(cubin).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, cubin.sections[cubin.section_named(&format!(".text.{KERNEL}")).unwrap()].data)
        .unwrap();
    let output = Command::new(tool("nvdisasm"))
        .args(["-ndf", "-b", &format!("SM{sm}")])
        .arg(file.path())
        .output()
        .unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let listing = String::from_utf8(output.stdout).unwrap();
    let lines = listing.lines().filter_map(|line| line.trim().strip_prefix("/*")?.split_once("*/"));
    let tidy = |text: &str| {
        text.replace(".reuse", "").replace(';', "").split_whitespace().collect::<Vec<_>>().join(" ")
    };
    lines.map(|(offset, text)| (usize::from_str_radix(offset, 16).unwrap(), tidy(text))).collect()
}

fn assert_no_hazard(original: &[u8], probed: &[u8], sm: u32) {
    let reports = inspect(&Cubin::parse(original).unwrap(), probed, None).unwrap();
    let findings: Vec<_> = reports.iter().flat_map(|it| &it.findings).map(ToString::to_string).collect();
    assert!(!reports.is_empty() && findings.is_empty(), "sm_{sm}: {findings:#?}");
}

/// The text before a final number, and that number.
fn split_target(text: &str) -> Option<(&str, i64)> {
    let (start, last) = text.rsplit_once(' ')?;
    let size = i64::from_str_radix(last.trim_start_matches('-').strip_prefix("0x")?, 16).ok()?;
    Some((start, if last.starts_with('-') { -size } else { size }))
}

#[test]
fn every_instruction_is_in_its_stub_and_leads_where_it_did() {
    for ((sm, level, cubin), guarded) in builds().flat_map(|build| [(build.clone(), false), (build, true)]) {
        let unplaced = Module { variables: Vec::new(), functions: Vec::new(), ..recorded(&cubin) };
        let kernel = Kernel::read(&cubin, KERNEL, &Disassembler::at(&tool("nvdisasm"))).unwrap();
        let original = disassemble(&cubin, sm);
        let probed = disassemble(&kernel.probe(&unplaced, &plan(guarded)).unwrap(), sm);
        let stub = |offset: usize| {
            split_target(&probed[&offset]).filter(|(start, _)| *start == "BRA").map(|it| it.1 as usize)
        };

        for (&offset, text) in original.iter().filter(|(_, text)| *text != "NOP") {
            let context = format!("sm_{sm} {level}, {offset:#x}: {text}");
            if text.contains("LEPC") {
                assert_eq!(&probed[&offset], text, "{context}");
                continue;
            }
            let opcode =
                text.split(' ').find(|word| !word.starts_with('@')).unwrap().split('.').next().unwrap();
            let mut after_slot = probed.range(stub(offset).expect(&context)..).take(400);
            let is_there =
                after_slot.any(|(&at, moved)| match (opcode, split_target(text), split_target(moved)) {
                    // A slot leads to its stub, unless the instruction before it returns through the slot.
                    ("BRA" | "BSSY", Some((start, old)), Some((moved_start, new))) => {
                        start == moved_start
                            && stub(old as usize)
                                .is_none_or(|stub| (stub..stub + 1024).contains(&(new as usize)) || old == 0)
                    }
                    ("BRX", Some((start, old)), Some((moved_start, new))) => {
                        start == moved_start && offset as i64 + old == at as i64 + new
                    }
                    ("WARPSYNC", Some((start, old)), Some((moved_start, new)))
                        if text.contains("COLLECTIVE") =>
                    {
                        start == moved_start && old - offset as i64 == new - at as i64
                    }
                    _ => moved == text,
                });
            assert!(is_there, "{context}");
        }
    }
}

#[test]
fn every_kind_of_probe_is_valid_code() {
    for (sm, _, cubin) in builds().filter(|(_, level, _)| *level == "-O2") {
        let cubin = &cubin[..];
        let kernel = Kernel::read(cubin, KERNEL, &Disassembler::at(&tool("nvdisasm"))).unwrap();
        let named = |name| kernel.code().registers.iter().position(|it| it.name == name).unwrap() as u32;
        let mut log: Vec<_> = ["R9", "R4", "P3", "UR5", "UP1"]
            .map(|name| Word::Register { index: named(name), word: 0 })
            .into();
        log.extend([Word::Local { base: named("R1"), offset: 8 }, Word::BlockIndex(1)]);
        let moment = Moment::Access { span: Span::new(VARIABLES, 8), reads: true, writes: true };
        let tests = vec![Test::within(Word::ThreadIndex(2), 3, 4)];
        let search = Search::new(vec![
            Tap { tests, log, ..Tap::before(1) },
            Tap { moment, ..Tap::before(Tap::EVERYWHERE) },
        ]);
        let [search, census] = [Some(&search), None]
            .map(|it| Table::new(&kernel, it, Dim3::new(9, 2, 1), 0x2a00_0000_0000, 0xff_fdc0).unwrap());
        let unlogged = Plan { log: None, ..plan(false) };
        let runs = [
            (Pass::Log, plan(true)),
            (Pass::Stream { unread: 0x2a00_0000_0000 }, plan(false)),
            (Pass::Fill(&search), unlogged.clone()),
            (Pass::Fill(&census), unlogged),
        ];
        for (pass, plan) in runs {
            let probed = kernel.probe_for(pass, &recorded(cubin), &plan).unwrap();
            assert_no_hazard(cubin, &probed, sm);
            let listing = disassemble(&probed, sm);
            let branches =
                listing.values().filter(|text| text.contains("BRA ")).filter_map(|text| split_target(text));
            assert!(branches.clone().count() > 100, "sm_{sm}");
            assert!(
                branches.into_iter().all(|(_, target)| listing.contains_key(&(target as usize))),
                "sm_{sm}"
            );
        }
    }
}

#[test]
fn pipelined_products_are_logged_at_the_first_wait() {
    let cubin =
        std::fs::read(build(&program("library_features.cu"), &["-cubin", "-O2", "-arch=sm_90a"])).unwrap();
    let kernel = Kernel::read(&cubin, "group_product", &Disassembler::at(&tool("nvdisasm"))).unwrap();
    let instructions = &kernel.code().instructions;
    let first = instructions.iter().position(|it| it.text.starts_with("HGMMA")).unwrap();
    let [one, other, wait] =
        instructions[first..].iter().filter(|it| it.text.contains("gsb0")).take(3).collect::<Vec<_>>()[..]
    else {
        panic!("two products and a wait")
    };
    assert!(one.writes.is_empty() && one.clobbers.len() == 4 && wait.text.ends_with("0x1"));
    let products: BTreeSet<_> = one.clobbers.iter().chain(&other.clobbers).collect();
    assert_eq!(wait.writes.iter().collect::<BTreeSet<_>>(), products);
}

#[test]
fn hoppers_own_instructions_have_no_hazard_when_probed() {
    let cubin =
        std::fs::read(build(&program("library_features.cu"), &["-cubin", "-O2", "-arch=sm_90a"])).unwrap();
    let names: Vec<_> = Cubin::parse(&cubin).unwrap().kernels().collect();
    let kernels = Kernel::read_all(&cubin, &names, &Disassembler::at(&tool("nvdisasm"))).unwrap();
    let kernels: Vec<_> = kernels.into_iter().map(Result::unwrap).collect();
    let probed = kernels[0].probe_along_with(&kernels[1..], &recorded(&cubin), &plan(false)).unwrap();
    assert_no_hazard(&cubin, &probed, 90);
}

#[test]
fn kernels_that_a_kernel_launches_are_left_out() {
    let source = "__device__ __noinline__ void both(int *p) { *p += 1; }
        extern \"C\" __global__ void child(int *p) { both(p); }
        extern \"C\" __global__ void parent(int *p) { both(p); child<<<1, 1>>>(p); }";
    let cubin = std::fs::read(build_text("nested.cu", source, &["-cubin", "-G", "-rdc=true", "-arch=sm_90"]))
        .unwrap();
    let read = |name| Kernel::read(&cubin, name, &Disassembler::at(&tool("nvdisasm")));
    let parent = read("parent").unwrap();
    let names: Vec<_> = parent.code().functions.iter().map(|it| &*it.name).collect();
    assert!(names.contains(&"_Z4bothPi") && !names.contains(&"child"), "{names:?}");

    let probed = parent.probe(&recorded(&cubin), &plan(false)).unwrap();
    let [plain, probed] = [&cubin, &probed].map(|bytes| Cubin::parse(bytes).unwrap());
    let second_copy = plain.sections[plain.section_named(".text._Z4bothPi").unwrap()].data.len() as i64;
    let in_child =
        probed.relocations().filter(|(section, _)| probed.sections[*section].name == ".text.child");
    let calls = in_child.filter(|(_, it)| probed.symbols[it.symbol].name == "_Z4bothPi");
    assert_eq!(calls.map(|(_, it)| it.addend).collect::<Vec<_>>(), [second_copy]);
}

#[test]
fn a_kernel_that_launches_itself_tells_its_grids_apart_as_the_compiler_does() {
    let source = "extern \"C\" __global__ void everything(int *p) { if (--*p) everything<<<1, 1>>>(p); }
        extern \"C\" __global__ void grid(long *p) { asm(\"mov.u64 %0, %%gridid;\" : \"=l\"(*p)); }";
    for sm in ARCHITECTURES {
        let flags = ["-cubin", "-G", "-rdc=true", &format!("-arch=sm_{sm}")];
        let cubin = std::fs::read(build_text("own_child.cu", source, &flags)).unwrap();
        let read = |name| Kernel::read(&cubin, name, &Disassembler::at(&tool("nvdisasm"))).unwrap();
        let (grid_id, probed) = (
            if sm < 100 { 0x30 } else { 0x140 },
            read(KERNEL).probe(&recorded(&cubin), &plan(true)).unwrap(),
        );
        let reads = |text: &str, offset: u32| text.ends_with(&format!("c[0x0][{offset:#x}]"));
        assert!(read("grid").code().instructions.iter().any(|it| reads(&it.text, grid_id)), "sm_{sm}");
        let listing = disassemble(&probed, sm);
        let start = split_target(&listing[&0]).unwrap().1 as usize;
        assert!(reads(&listing[&start], grid_id + 4), "sm_{sm}: {}", listing[&start]);

        // Both copies launch the kernel at its start, and not at its second table.
        let probed = Cubin::parse(&probed).unwrap();
        let launching = probed.relocations().filter(|(section, it)| {
            probed.sections[*section].name.starts_with(".text.")
                && probed.symbols[it.symbol].name == KERNEL
                && !it.kind.takes_address()
        });
        assert_eq!(launching.map(|(_, it)| it.addend).collect::<Vec<_>>(), [0; 4], "sm_{sm}");
    }
}

#[test]
fn other_blocks_run_an_untouched_copy() {
    for (sm, _, cubin) in builds().filter(|(_, level, _)| *level == "-O2") {
        let kernel = Kernel::read(&cubin, KERNEL, &Disassembler::at(&tool("nvdisasm"))).unwrap();
        let probed = kernel.probe(&recorded(&cubin), &plan(false)).unwrap();
        let [original, probed] = [&cubin, &probed].map(|bytes| {
            let cubin = Cubin::parse(bytes).unwrap();
            cubin.sections[cubin.section_named(&format!(".text.{KERNEL}")).unwrap()].data.to_vec()
        });
        assert!(probed[original.len()..2 * original.len()] == original, "sm_{sm}");
    }
}

#[test]
fn placed_code_has_the_recorded_addresses_and_no_relocation_for_them() {
    for (sm, level, bytes) in builds() {
        let module = recorded(&bytes);
        let counter = module.variables.iter().find(|variable| variable.name == "counter").unwrap().span.start;
        let placed = rewarp_probes::place(&bytes, &module).unwrap();
        let cubin = Cubin::parse(&placed).unwrap();
        let is_code_or_bank = |section: usize| {
            [".text", ".nv.constant"].iter().any(|it| cubin.sections[section].name.starts_with(it))
        };
        assert!(
            !cubin
                .relocations()
                .any(|(section, it)| is_code_or_bank(section) && cubin.symbols[it.symbol].name == "counter")
        );

        if level == "-G" {
            let listing = disassemble(&placed, sm).into_values().collect::<Vec<_>>().join("\n");
            assert!(listing.contains(&format!("{:#x}", counter as u32)), "sm_{sm}");
            assert!(listing.contains(&format!("{:#x}, PT\n@P0 CALL.ABS.NOINC", FUNCTIONS as u32)), "sm_{sm}");
        } else {
            let bank = cubin.sections[cubin.section_named(".nv.constant4").unwrap()].data;
            assert!(bank.as_chunks().0.contains(&counter.to_le_bytes()), "sm_{sm}");
        }
        // The whole file must still be a cubin to NVIDIA's tools.
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &placed).unwrap();
        let output = Command::new(tool("cuobjdump")).arg("-elf").arg(file.path()).output().unwrap();
        assert!(output.status.success(), "sm_{sm} {level}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

/// Each instruction whose logged registers are not those that nvdisasm marks, and how many were compared.
fn disagreements(path: &Path, name: &str) -> Option<(Vec<String>, usize)> {
    let cubin = std::fs::read(path).unwrap();
    let (symbol, mut marked) = (Cubin::parse(&cubin).unwrap().function_named(name).unwrap(), BTreeMap::new());
    let note = |line: Line| marked.extend(line.marked.map(|registers| (line.offset, registers)));
    life_ranges::list(path, &[symbol], true, note).unwrap().then_some(())?;
    let kernel = Kernel::read(&cubin, name, &Disassembler::at(&tool("nvdisasm"))).unwrap();
    let code = kernel.code();
    let own = code.instructions.iter().filter(|it| code.functions[it.function as usize].container == name);
    // The results of a warpgroup's products are logged at the wait for them.
    let compared: Vec<_> =
        own.filter(|it| marked.contains_key(&it.offset) && !it.text.contains("WARPGROUP.DEPBAR")).collect();
    let wrong = compared.iter().filter_map(|it| {
        let logged: BTreeSet<_> = it
            .writes
            .iter()
            .chain(&it.clobbers)
            .map(|&at| Register::parse(&code.registers[at as usize].name).unwrap())
            .collect();
        marked
            .get(&it.offset)
            .filter(|&marked| *marked != logged)
            .map(|marked| format!("{}: {logged:?}, not {marked:?}", it.text))
    });
    Some((wrong.collect(), compared.len()))
}

#[test]
fn the_registers_logged_are_those_that_nvdisasm_marks_as_written() {
    for (source, name) in [("features.cu", KERNEL), ("wide_results.cu", "wide_results")] {
        // Its tensor-core types came with sm_80.
        let all = ARCHITECTURES.into_iter().filter(|&sm| sm >= 80 || source == "features.cu");
        for flags in
            all.flat_map(|sm| ["-O2", "-G"].map(|level| [level.to_owned(), format!("-arch=sm_{sm}")]))
        {
            let (wrong, compared) =
                disagreements(&build(&program(source), &["-cubin", &flags[0], &flags[1]]), name).unwrap();
            assert!(wrong.is_empty() && compared > 100, "{source} {flags:?}, of {compared}: {wrong:#?}");
        }
    }
}

#[test]
fn an_nvdisasm_that_knows_only_the_old_header_lists_new_cubins() {
    // It answers as nvdisasm 12.1 does, which no wheel has.
    let script = format!(
        "#!/bin/sh\nfor file; do :; done\n[ $(od -An -tu1 -j8 -N1 $file) = 7 ] && exec '{}' \"$@\"\n\
         echo \"nvdisasm fatal : Elf file '$file' does not contain Cuda architecture information\" >&2; exit 1\n",
        tool("nvdisasm").display()
    );
    let old = source_file("nvdisasm", &script);
    std::fs::set_permissions(&old, Permissions::from_mode(0o755)).unwrap();
    for (sm, _, cubin) in builds().filter(|(sm, level, _)| *level == "-O2" && [80, 90, 120].contains(sm)) {
        let texts = |program: &Path| {
            let kernel =
                Kernel::read(&cubin, KERNEL, &Disassembler::at(program)).map_err(|it| it.to_string())?;
            Ok::<Vec<_>, String>(kernel.code().instructions.iter().map(|it| it.text.clone()).collect())
        };
        match sm {
            120 => assert!(texts(&old).unwrap_err().contains("is older than this sm_120 code")),
            _ => assert_eq!(texts(&old).unwrap(), texts(&tool("nvdisasm")).unwrap(), "sm_{sm}"),
        }
    }
}

#[test]
fn journals_and_delays_are_valid_code() {
    for (sm, _, cubin) in builds() {
        let kernel = Kernel::read(&cubin, KERNEL, &Disassembler::at(&tool("nvdisasm"))).unwrap();
        let (grid, plan) = (Dim3::new(3, 2, 1), Plan { log: None, ..plan(false) });
        let keeper = Keeper::new(&kernel, Coverage::whole(1024), grid, 0x2a00_0000_0000).unwrap();
        let passes =
            [(Pass::Journal(&keeper), "POPC"), (Pass::Delays(Delays { seed: 1, grid }), "SR_CLOCKLO")];
        for (pass, mark) in passes {
            let probed = kernel.probe_for(pass, &recorded(&cubin), &plan).unwrap();
            assert_no_hazard(&cubin, &probed, sm);
            assert!(disassemble(&probed, sm).values().any(|text| text.contains(mark)), "sm_{sm}: {mark}");
        }
    }
}

#[test]
fn the_ordering_in_machine_code_is_recognised() {
    let cubin = std::fs::read(build(&program("races.cu"), &["-cubin", "-O2", "-arch=sm_90"])).unwrap();
    let access = |kind, space, semantics| MemoryEvent::Access { kind, space: Some(space), semantics };
    let (shared, global) = (rewarp_trace::history::Space::Shared, rewarp_trace::history::Space::Global);
    let expected = [
        ("sound_lanes", vec![MemoryEvent::Meet]),
        (
            "sound_named_barrier",
            [false, true].map(|waits| MemoryEvent::Arrive { waits, is_whole: false }).into(),
        ),
        (
            "sound_polling",
            vec![
                MemoryEvent::Fence { is_wide: true },
                access(AccessKind::Load, global, AccessSemantics::Volatile),
            ],
        ),
        (
            "sound_shared_flag",
            vec![MemoryEvent::Fence { is_wide: false }, MemoryEvent::Arrive { waits: true, is_whole: true }],
        ),
        (
            "sound_copy",
            vec![
                access(AccessKind::Store, shared, AccessSemantics::Copy),
                MemoryEvent::Commit,
                MemoryEvent::Drain(1),
            ],
        ),
        (
            "sound_mbarrier",
            vec![access(AccessKind::Store, shared, AccessSemantics::Bulk), MemoryEvent::Await],
        ),
        ("racy_scope", vec![access(AccessKind::Atomic, global, AccessSemantics::Narrow)]),
    ];
    for (name, events) in expected {
        let kernel = Kernel::read(&cubin, name, &Disassembler::at(&tool("nvdisasm"))).unwrap();
        let keeper = Keeper::new(&kernel, Coverage::whole(1024), Dim3::new(1, 1, 1), 0).unwrap();
        let sites = keeper.finish(0, |_, len| Ok::<_, ()>(vec![0; len as usize])).unwrap().sites;
        assert!(
            events.iter().all(|&event| sites.iter().any(|site| site.event == event)),
            "{name}: {sites:?}"
        );
    }
}
