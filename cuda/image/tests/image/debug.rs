//! Debug information of real builds of `sample.cu`, whose comments mark the lines that matter here.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use rewarp_image::debug::{
    DebugInfo, Location, SourceFile, Storage, Type, Variable, embedded_ptx, short_name,
};
use rewarp_image::ptx;
use rewarp_toolkit::Assembler;

const SOURCE: &str = include_str!("sample.cu");
const KERNEL: &str = "_Z8simulatePf4Bodyib";
const ARCHITECTURES: [&str; 2] = ["-arch=sm_80", "-arch=sm_90"];
/// Past the end of every function of the sample.
const OFFSETS: std::ops::Range<u32> = 0..0x4000;

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/image/sample.cu")
}

fn build(flags: &[&str]) -> Vec<u8> {
    fs::read(rewarp_toolkit::build(&source(), flags)).unwrap()
}

fn ptx_text(flag: &str) -> String {
    String::from_utf8(build(&[flag, "-ptx", "-arch=sm_90"])).unwrap()
}

/// From machine code for each architecture and of each ptxas, from PTX, and from the PTX inside a cubin.
fn every_form(flag: &str) -> Vec<DebugInfo> {
    let cubins = ARCHITECTURES.map(|architecture| build(&[flag, "-cubin", architecture]));
    let texts = [ptx_text(flag), embedded_ptx(&cubins[1]).unwrap()];
    let others = Assembler::ALL.map(|ptxas| ptxas.cubin(&source(), 80, flag));
    let machine = cubins.iter().chain(&others).map(|cubin| DebugInfo::of_cubin(cubin).unwrap());
    machine.chain(texts.iter().map(|text| DebugInfo::of_ptx(text).unwrap())).collect()
}

fn line_of(mark: &str) -> u32 {
    SOURCE.lines().position(|line| line.ends_with(&format!("// {mark}"))).unwrap() as u32 + 1
}

/// The line of each place, and the name of each inlined one.
fn chain(info: &DebugInfo, offset: u32) -> Vec<(String, u32)> {
    let places = info.places(KERNEL, offset).into_iter().map(|place| {
        let name = place.inlined.map(|call| short_name(&call.function)).unwrap_or_default();
        (name, place.line.map_or(0, |line| line.number))
    });
    places.collect()
}

fn first_offset(info: &DebugInfo, mark: &str) -> u32 {
    let line = line_of(mark);
    OFFSETS.clone().find(|&offset| chain(info, offset).last().unwrap().1 == line).unwrap()
}

fn visible(info: &DebugInfo, mark: &str) -> Vec<Variable> {
    let place = info.places(KERNEL, first_offset(info, mark)).pop().unwrap();
    place.scopes.iter().flat_map(|&scope| info.variables(scope)).cloned().collect()
}

fn named<'a>(variables: &'a [Variable], name: &str) -> &'a Variable {
    variables.iter().find(|variable| variable.name == name).unwrap_or_else(|| panic!("no {name}"))
}

#[test]
fn inlined_calls_form_a_chain() {
    let expected = [("", "CALL_NORM"), ("norm", "NORM"), ("square", "SQUARE")];
    let expected = expected.map(|(name, mark)| (name.to_owned(), line_of(mark)));
    for info in every_form("-G").iter().chain(&every_form("-lineinfo")) {
        assert_eq!(chain(info, first_offset(info, "SQUARE")), expected);
        let own_lines: BTreeSet<_> = OFFSETS.map(|offset| chain(info, offset)[0].1).collect();
        assert!(
            own_lines.contains(&line_of("LOOP")) && !own_lines.contains(&line_of("NORM")),
            "{own_lines:?}"
        );
    }
}

#[test]
fn the_body_starts_at_the_first_statement() {
    for info in every_form("-G") {
        assert_eq!(info.body_start(KERNEL), first_offset(&info, "FIRST"));
    }
    assert!(
        every_form("-G")[0].body_start("_ZNK4Body6heightEv") > 0,
        "a one-line function has a prologue too"
    );
}

#[test]
fn variables_have_scopes_types_and_locations() {
    for info in every_form("-G") {
        let variables = visible(&info, "LOOP");
        let location = |name| &named(&variables, name).locations[0].1;
        let types = ["out", "table", "small", "wide"].map(|name| named(&variables, name).ty.to_string());
        assert_eq!(types, ["float *", "int [4]", "__half", "long long"]);
        assert_eq!(location("out"), &Location::Parameter(0));
        assert_eq!(location("count"), &Location::Parameter(52));
        assert!(matches!(location("index"), Location::Register(name) if name.starts_with("%r")));
        assert!(matches!(location("table"), Location::Stack { offset: 1.., .. }));
        assert!(matches!(location("tile"), Location::Shared { symbol, .. } if symbol.ends_with("4tile")));
        assert!(named(&variables, "turn").locations.len() > 1);
        assert!(visible(&info, "LAST").iter().all(|variable| variable.name != "turn"));
        let inlined =
            visible(&info, "SQUARE").into_iter().map(|variable| (variable.name, variable.parameter));
        assert_eq!(inlined.collect::<Vec<_>>(), [("value".into(), true), ("result".into(), false)]);
        let gravity = Location::Module { symbol: "_ZN7physics7gravityE".into(), offset: 0, constant: true };
        assert_eq!(named(info.module_variables(), "physics::gravity").locations[0].1, gravity);
    }
}

#[test]
fn records_have_bases_bit_fields_and_enumerations() {
    let info = &every_form("-G")[0];
    let Type::Record { id, size: 44, .. } = named(&visible(info, "FIRST"), "body").ty else { panic!() };
    let members = &info.record(id).members;
    let layout: Vec<_> =
        members.iter().map(|member| (member.name.as_deref(), member.offset, member.bits)).collect();
    assert_eq!(layout[..2], [(None, 0, None), (Some("position"), 4, None)]);
    assert_eq!(layout[3..5], [(Some("low"), 16, Some((8, 3))), (Some("high"), 16, Some((11, 9)))]);
    assert_eq!(members[5].ty.to_string(), "int [2][3]");
    let Type::Enumeration(phase) = &members[2].ty else { panic!() };
    assert_eq!(phase.enumerators, [("Phase::Solid".into(), 0), ("Phase::Liquid".into(), 5)]);
}

#[test]
fn a_division_does_not_lend_its_registers_to_variables() {
    let text = "__global__ void k(float *p) {\n float x = p[0];\n float y = x * 2 / p[1];\n p[2] = y + x;\n}";
    for architecture in ARCHITECTURES {
        let cubin = fs::read(rewarp_toolkit::build_text("divide.cu", text, &["-G", "-cubin", architecture]));
        let info = DebugInfo::of_cubin(&cubin.unwrap()).unwrap();
        let line = |offset| info.places("_Z1kPf", offset)[0].line.unwrap().number;
        let place = info.places("_Z1kPf", info.body_start("_Z1kPf")).remove(0);
        let Location::Register(x) = &named(info.variables(place.scopes[1]), "x").locations[0].1 else {
            panic!()
        };
        let homes = info.homes("_Z1kPf", x);
        assert!(!homes.is_empty());
        for home in homes {
            assert!(
                matches!(home.storage, Storage::Register { .. }) && line(home.offsets.start) == 2,
                "{home:?}"
            );
        }
    }
}

#[test]
fn a_missing_default_inherits_its_line_and_a_loop_head_does_not() {
    let text = "__global__ void k(int *p, int x) {
        switch (x) { case 2: x = 0; break;
        case 1: x = p[1];
        }
        while (x > 4)
            x -= 3;
        p[2] = x;
    }";
    let build =
        |output| fs::read(rewarp_toolkit::build_text("join.cu", text, &["-G", output, "-arch=sm_90"]));
    let cubin = build("-cubin").unwrap();
    let texts = [String::from_utf8(build("-ptx").unwrap()).unwrap(), embedded_ptx(&cubin).unwrap()];
    for info in texts.map(|text| DebugInfo::of_ptx(&text)).into_iter().chain([DebugInfo::of_cubin(&cubin)]) {
        let info = info.unwrap();
        let inherited = |line| {
            let offsets =
                OFFSETS.filter(|&offset| info.places("_Z1kPii", offset)[0].line.unwrap().number == line);
            offsets.map(|offset| info.is_line_inherited("_Z1kPii", offset)).collect::<Vec<_>>()
        };
        assert!(matches!(inherited(3)[..], [false, .., true]));
        assert!(matches!(inherited(5)[..], [false, .., false]));
    }
}

#[test]
fn code_that_ptxas_supplies_has_no_line() {
    let info = &every_form("-lineinfo")[1];
    assert_eq!(chain(info, OFFSETS.end), [(String::new(), 0)]);
}

#[test]
fn embedded_ptx_has_the_lines_and_scopes_of_the_original() {
    let (original, restored) =
        (ptx_text("-G"), embedded_ptx(&build(&["-G", "-cubin", "-arch=sm_90"])).unwrap());
    let listing = |text: &str| {
        let (module, info) = (ptx::Module::parse(text).unwrap(), DebugInfo::of_ptx(text).unwrap());
        let body = module.body(module.function(KERNEL).unwrap()).unwrap();
        let described = (0..).zip(&body.instructions).map(|(ordinal, instruction)| {
            (instruction.listing(), chain(&info, ordinal), info.places(KERNEL, ordinal)[0].scopes.len())
        });
        described.collect::<Vec<_>>()
    };
    let (original, restored) = (listing(&original), listing(&restored));
    assert_eq!(original.len(), restored.len());
    original.iter().zip(&restored).for_each(|(original, restored)| assert_eq!(original, restored));
}

#[test]
fn a_plain_build_has_no_information() {
    let cubin = build(&["-cubin", "-arch=sm_90"]);
    assert_eq!(chain(&DebugInfo::of_cubin(&cubin).unwrap(), 0), [(String::new(), 0)]);
    assert_eq!(embedded_ptx(&cubin), None);
}

#[test]
fn toolkit_headers_are_told_from_the_programs_own() {
    let info = &every_form("-G")[0];
    let own: Vec<_> = info.files().iter().filter(|file| !file.is_toolkit()).collect();
    assert_eq!((own.len(), own[0].name(), own[0].size), (1, "sample.cu", Some(SOURCE.len() as u64)));
    let is_toolkit = |path: &str| SourceFile { path: path.to_owned(), size: None }.is_toolkit();
    assert!(is_toolkit("/usr/local/cuda/bin/../targets/x86_64-linux/include/mma.h"));
    assert!(is_toolkit("/env/include/thrust/for_each.h"));
    assert!(!is_toolkit("/home/cuda-solver/include/cuda_utils.cuh"));
}

#[test]
fn damage_never_panics() {
    for flag in ["-G", "-lineinfo"] {
        let cubin = build(&[flag, "-cubin", "-arch=sm_90"]);
        let mut refused = 0;
        for at in (0..cubin.len()).step_by(53) {
            let mut damaged = cubin.clone();
            damaged[at] ^= (at % 255) as u8 + 1;
            match DebugInfo::of_cubin(&damaged) {
                Ok(info) => {
                    drop((info.places(KERNEL, 0x1200), info.body_start(KERNEL), embedded_ptx(&damaged)))
                }
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 0);
    }
}
