//! Variables of a `-G` build, from its PTX and from the PTX inside its cubin.

use std::fs;

use rewarp_emulator as emulator;
use rewarp_image::debug::embedded_ptx;
use rewarp_image::ptx;

use super::*;

const SAMPLE: &str = "cuda/image/tests/image/sample.cu";
const OUT: u64 = 0x7000_0000;
const THREAD: usize = 5;

fn both_forms() -> [Block; 2] {
    let source = rewarp_toolkit::workspace().join(SAMPLE);
    let build = |output| fs::read(rewarp_toolkit::build(&source, &["-G", output, "-arch=sm_90"])).unwrap();
    [String::from_utf8(build("-ptx")).unwrap(), embedded_ptx(&build("-cubin")).unwrap()].map(simulate)
}

/// One warp, with `out[i] = i + 0.5` and `count = 3`.
fn simulate(text: String) -> Block {
    let memory = emulator::Memory::new();
    memory.map(Span::new(OUT, 2 << 20)).unwrap();
    memory
        .write(OUT, &(0..32u8).flat_map(|i| (f32::from(i) + 0.5).to_le_bytes()).collect::<Vec<_>>())
        .unwrap();
    let variables = vec![
        Variable { name: "counter".into(), span: Span::new(OUT + 256, 4), constant: false },
        Variable { name: "_ZN7physics7gravityE".into(), span: Span::new(OUT + 512, 8), constant: true },
    ];
    let placement = emulator::Placement { variables: &variables, functions: &[], initialize: true };
    let module = emulator::Module::load(ptx::Module::parse(text).unwrap(), &memory, placement).unwrap();
    let mut before = Excerpt { address: OUT, bytes: vec![0; 1024] };
    memory.read(OUT, &mut before.bytes).unwrap();

    let (position, packed) = ([1f32, 2., 3.].map(f32::to_bits), 5 | 6 << 8 | 300 << 11);
    let words = [&[OUT as u32, 0, 9][..], &position, &[packed, 1, 2, 3, 4, 5, 6, 3]].concat();
    let parameters: Vec<_> = words.into_iter().flat_map(u32::to_le_bytes).chain([1]).collect();
    let (grid, block) = (Dim3::new(1, 1, 1), Dim3::new(32, 1, 1));
    let launch =
        emulator::Launch { grid, block, shared_bytes: 128, parameters: &parameters, cooperative: false };
    let probe = Some(emulator::Probe { block: Dim3::default(), warp: None, budget: 1 << 26 });
    let options = emulator::Options { probe, ..Default::default() };
    let report = module.kernel("_Z8simulatePf4Bodyib").unwrap().run(&launch, &options).unwrap();
    launched(report.history.unwrap(), 1, parameters, before, variables).unwrap()
}

/// Checks values in frame `frame` at the `hits`th hit of a function, or of a line that the sample marks.
fn check(location: &str, hits: usize, frame: usize, cases: &[(&str, &str)]) {
    let source = fs::read_to_string(rewarp_toolkit::workspace().join(SAMPLE)).unwrap();
    let marked = source.lines().position(|line| line.ends_with(&format!("// {location}")));
    let location = marked.map_or(location.to_owned(), |index| format!("sample.cu:{}", index + 1));
    for block in both_forms() {
        let (timeline, mut breakpoints) = (block.thread(THREAD), Breakpoints::default());
        breakpoints.add(block.find_target(&location, 0, None).unwrap(), StopConditions::default());
        let top = (0..hits).fold(Point { step: 0, level: 0 }, |point, _| {
            let (hit, stop) =
                travel(timeline, (point, point), Motion::Continue, Direction::Forward, &mut breakpoints);
            assert_eq!(stop, Stop::Breakpoint(1));
            hit
        });
        let position = (top.step, timeline.stack(top).nth(frame).unwrap());
        for (text, expected) in cases {
            assert_eq!(print(&block, THREAD, position, text, Format::Natural), *expected, "{text}");
        }
    }
}

#[test]
fn parameters_and_module_variables_are_there_from_the_start() {
    let body = "{<Base> = {tag = 9}, position = {x = 1, y = 2, z = 3}, phase = Phase::Liquid, low = 6, \
                high = 300, grid = {{1, 2, 3}, {4, 5, 6}}}";
    check(
        "FIRST",
        1,
        0,
        &[
            ("body", body),
            ("body.tag + body.high + body.grid[1][2]", "315"),
            ("&out[2]", "(float *) 0x70000008"),
            ("&out[2] - out", "2"),
            ("((Base) body).tag + sizeof(Body) - sizeof body", "9"),
            ("out[1]@2", "{1.5, 2.5}"),
            ("(Phase) (int) body.phase", "Phase::Liquid"),
            ("flag && body.phase == Phase::Liquid", "true"),
            ("physics::gravity", "{9.8, 1.6}"),
            ("counter", "7"),
            ("index", "<not yet set>"),
            ("out[index]", "<not yet set>"),
            ("table", "<not yet set>"),
            ("tile", "<not yet set>"),
            ("turn", "there is no variable \"turn\" in this frame"),
        ],
    );
}

#[test]
fn locals_and_memory_follow_a_loop() {
    check(
        "LOOP",
        2,
        0,
        &[
            ("turn", "1"),
            ("wide", "2"),
            ("table", "{1, 2, 3, 5}"),
            ("*(table + 3)", "5"),
            ("letter", "102 'f'"),
            ("small", "1.5"),
            ("tile[31]", "994.81"),
            ("*&tile[31]", "994.81"),
            ("out[0]", "996.31"),
        ],
    );
}

#[test]
fn each_call_has_its_own_variables() {
    check("SQUARE", 2, 0, &[("value", "1.6"), ("result", "<not yet set>")]);
    check("SQUARE", 2, 1, &[("a", "5.5")]);
    check("factorial", 3, 0, &[("n", "1")]);
    check("factorial", 3, 1, &[("n", "2")]);
    check("WEIGH", 1, 0, &[("body.position.z * scale + offset.y", "7.5")]);
}

#[test]
fn members_and_captures_are_reached_through_this() {
    check("Body::height", 1, 0, &[("position.y", "2"), ("this->tag", "9")]);
    check("operator()", 1, 0, &[("by * index", "10")]);
}
