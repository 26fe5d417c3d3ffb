//! `pack`, `--image`, `report` and `log --timeline`, on the emulator and on packs from a GPU.

use std::fs;
use std::path::Path;
use std::process::Command;

use rewarp_toolkit::{build, build_text, program};
use rewarp_trace::{Event, Trace};
use serde_json::{Value, json};

use crate::support::*;

const LATE: &str = "illegal_access_late";
const STOP: &str =
    "launch 6273 bin_particles#3136 block (10,0,0) thread (181,0,0) at illegal_access_late.cu:34";
const POOL_SECRET: [u8; 8] = 0x5ec2_e7aa_5ec2_e7aa_u64.to_le_bytes();

impl Folder {
    /// With `NAME.rwp` for each of these fixtures.
    fn with(fixtures: &[(&str, &str)]) -> Folder {
        let folder = Folder::empty();
        for (name, source) in fixtures {
            fs::copy(fixture(source), folder.path(&format!("{name}.rwp"))).unwrap();
        }
        folder
    }

    /// With `run.rwp`.
    fn recording(source: &str, argument: &str) -> Folder {
        let (folder, program) = (Folder::with(&[]), linked(source));
        let run =
            run_on_cpu("record", |it| it.arg("-o").arg(folder.path("run.rwp")).arg(program).arg(argument));
        assert!(run.status.success(), "{run:#?}");
        folder
    }

    /// Runs with no toolkit at hand. Words are split at spaces, and a `+` in one stands for a space.
    #[track_caller]
    fn rewarp(&self, line: &str, status: i32) -> Run {
        let mut rewarp = rewarp();
        rewarp.args(line.split(' ').map(|word| word.replace('+', " "))).current_dir(self.root());
        let run = Run::of(rewarp.env("REWARP_NVDISASM", "/nonexistent").env("CUDA_VISIBLE_DEVICES", ""));
        assert_eq!(run.status.code(), Some(status), "{run:#?}");
        run
    }

    #[track_caller]
    fn json(&self, line: &str, status: i32) -> Value {
        serde_json::from_str(&self.rewarp(&format!("{line} --json"), status).out).unwrap()
    }

    /// Steps back from the fault and forwards again, which must take no device.
    fn retrace(&self, trace: &str) -> String {
        let commands = "-ex print+$pc -ex reverse-stepi+9 -ex print+$pc -ex stepi+9 -ex print+$pc";
        let run = self.rewarp(&format!("debug {trace} --batch {commands}"), 0);
        let values: Vec<_> =
            run.out.lines().filter_map(|line| Some(line.strip_prefix('$')?.split_once(" = ")?.1)).collect();
        assert!(
            matches!(values[..], [fault, earlier, again] if fault == again && fault != earlier),
            "{run:#?}"
        );
        assert!(!run.errors.contains("replaying on"), "{run:#?}");
        run.out
    }

    fn add(&self, name: &str, file: &Path) {
        fs::copy(file, self.path(name)).unwrap();
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "expected {part:?} in:\n{text}"));
}

/// All bulk bytes that a trace's events name, with the events themselves.
fn contents(path: &Path) -> Vec<u8> {
    let trace = Trace::open(path).unwrap();
    let mut bytes = format!("{:?}{:?}", trace.catalog(), trace.live_events(trace.start())).into_bytes();
    for (_, mut event) in trace.events(0).map(Result::unwrap) {
        bytes.extend(event.data_mut().map(|data| trace.bytes(data).unwrap()).unwrap_or_default());
        if let Event::Host(rewarp_trace::host::Host::Output { bytes: printed, .. }) = event {
            bytes.extend(printed);
        }
    }
    bytes
}

fn holds(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

#[test]
fn a_pack_from_a_gpu_is_small_and_is_stepped_both_ways() {
    let folder = Folder::with(&[("late", &format!("{LATE}-pack"))]);
    assert!(folder.path("late.rwp").metadata().unwrap().len() < 200 << 10);
    assert_has(&folder.retrace("late.rwp"), &[STOP, "atomicAdd(&d->occupancy[cell], 1u);"]);

    assert_has(&folder.rewarp("info late.rwp", 0).out, &["bytes of 4 allocations and of 0 module variables"]);

    let explained = folder.rewarp("explain late.rwp", 0);
    assert_has(&explained.out, &["It was reported after launch ", "launch 6272 advect#3136 block (10,0,0)"]);
    assert_has(
        &explained.errors,
        &["the recording is from NVIDIA H100", "for advect, bin_particles, the PTX runs"],
    );
}

#[test]
fn run_finds_a_hit_in_the_saved_history_when_no_gpu_can_search() {
    let folder = Folder::with(&[("late", &format!("{LATE}-pack"))]);
    let run = folder
        .rewarp(&format!("debug late.rwp --batch -ex break+{LATE}.cu:32+if+threadIdx.x==140 -ex run"), 0);
    assert!(run.errors.contains("going to the first hit in this block"), "{run:#?}");
    let stop = "Breakpoint 1\nlaunch 6273 bin_particles#3136 block (10,0,0) thread (140,0,0)";
    assert!(run.out.contains(stop), "{run:#?}");
}

#[test]
fn a_library_kernel_is_stepped_with_no_device() {
    let folder = Folder::with(&[("torch", "torch_bad_index-pack")]);
    let pack = &folder.json("info torch.rwp", 0)["pack"];
    assert!(
        pack["left_out_bytes"].as_u64() > Some(1 << 30) && pack["discloses"]["sources"] == json!([]),
        "{pack:#}"
    );
    assert_has(&folder.retrace("torch.rwp"), &["device-side assert", "block (700,0,0)"]);
    assert_has(
        &folder.rewarp("replay torch.rwp", 2).errors,
        &["there is no code that runs here", "a GPU is needed"],
    );
}

#[test]
fn a_pack_keeps_the_order_in_which_streams_ran() {
    let folder = Folder::with(&[("streams", "missing_stream_wait-pack")]);
    // build_reply#97 was launched second and ran first, so any other order gives other memory.
    let report = replay(&folder.path("streams.rwp"));
    assert_eq!((&report["standing"], &report["launches"]), (&json!("verified"), &json!(4)), "{report:#}");
    assert_eq!(report["orders_found"], 0, "the order is in the pack, and takes no search");
}

#[test]
fn a_mended_kernel_is_tried_on_a_pack() {
    let folder = Folder::with(&[("late", &format!("{LATE}-pack"))]);
    let source = program(&format!("{LATE}.cu"));
    let mended = fs::read_to_string(&source).unwrap().replace("// CAUSE", "if (x < 0) x += d->length;");
    folder.add("mended.ptx", &build_text("mended.cu", &mended, &["-ptx", "-arch=sm_90"]));
    let tried = folder.json("replay late.rwp --image mended.ptx", 0);
    assert_eq!((&tried["recorded_failure"]["launch"], &tried["failure"]), (&json!(6273), &Value::Null));
    let [change] = &tried["changes"].as_array().unwrap()[..] else { panic!("{tried:#}") };
    assert_eq!((&change["recorded"], &change["trial"]), (&json!("0xbc000000"), &json!("0x427ff800")));

    folder.add("program", &shared(&format!("{LATE}.cu"), DEBUG));
    assert_eq!(folder.json("replay late.rwp --image program", 1)["failure"]["thread"], json!([181, 0, 0]));
    let label = "a trial of program, not the recorded run";
    let session =
        folder.rewarp("debug late.rwp --image program --batch -ex print+cell -ex save+trial.rwp", 0);
    assert_has(&session.out, &[label, STOP, "$1 = 4294967295"]);
    assert_has(&folder.rewarp("debug trial.rwp --batch --launch 6272", 0).out, &[label]);
}

#[test]
fn a_pack_has_what_its_launches_need_and_nothing_else() {
    let folder = Folder::recording("pooled.cu", "--token=swordfish");
    let packed = folder.json("pack run.rwp --launch step#1..last -o small.rwp", 0);
    assert_eq!((&packed["standing"], &packed["first_launch"]), (&json!("verified"), &json!(2)));
    assert!(packed["discloses"]["memory_bytes"].as_u64() < Some(32 << 10), "{packed:#}");
    assert_eq!(replay(&folder.path("small.rwp"))["standing"], "verified");
    assert_has(
        &folder.rewarp("log small.rwp", 0).out,
        &["launch 2 step#1 ", "launch 3 step#2 ", "from pooled.cu:33"],
    );

    let secrets = [&POOL_SECRET[..], b"swordfish", b"the last is 288"];
    let small = contents(&folder.path("small.rwp"));
    assert!(
        !secrets.iter().any(|secret| holds(&small, secret)) && packed["discloses"]["host_memory"] == false
    );
    folder.rewarp("pack run.rwp --launch 2..3 --memory all --with environment,output -o whole.rwp", 0);
    let whole = contents(&folder.path("whole.rwp"));
    assert!(secrets.iter().all(|secret| holds(&whole, secret)));

    let session = folder
        .rewarp("debug small.rwp --launch step#2 --batch -ex next -ex print+value -ex print+in[8192]", 0);
    assert_has(&session.out, &["$1 = 33", "$2 = <unreadable>", "it was left out of this pack"]);
    let dumped = folder.json("dump small.rwp --launch 3 --after -o after.npz", 0);
    assert!(dumped["arrays"].as_array().unwrap().iter().all(|it| it["array_bytes"].as_u64() <= Some(4096)));

    let told = &folder.json("pack small.rwp --launch step#2 --without sources,stacks -o smaller.rwp", 0)["discloses"];
    assert_eq!((&told["sources"], &told["host_files"]), (&json!([]), &json!([])));
    assert_has(&folder.rewarp("log smaller.rwp", 0).out, &["launch 3 step#2 "]);
    assert_has(&folder.rewarp("replay smaller.rwp --launch 2", 2).errors, &["launch 2 is not in this pack"]);
}

#[test]
fn a_trial_never_reads_left_out_memory_as_zeros() {
    let folder = Folder::recording("pooled.cu", "");
    folder.rewarp("pack run.rwp --launch 3 -o small.rwp", 0);
    folder.add("further.ptx", &build(&program("pooled.cu"), &["-ptx", "-arch=sm_90", "-DOFFSET=12288"]));
    for command in ["replay", "debug --batch"] {
        let refusal = folder.rewarp(&format!("{command} small.rwp --image further.ptx"), 2).errors;
        assert_has(&refusal, &["launch 3 accesses memory near", "left out of this pack"]);
    }
    // That part of the pool has the secret, and the recorded bias is 11.
    let tried = folder.json("replay run.rwp --launch 3 --image further.ptx", 0);
    assert_eq!(tried["changes"][0]["trial"], "0x5ec2e7b5", "{tried:#}");
}

#[test]
fn mistakes_are_named_and_leave_no_file() {
    let folder = Folder::with(&[("late", &format!("{LATE}-pack"))]);
    folder.add("source.cu", &program("pooled.cu"));
    folder.add("other.ptx", &build(&program("pooled.cu"), &["-ptx", "-arch=sm_90", "-DOFFSET=12288"]));
    let narrower =
        ".version 8.0\n.target sm_90\n.address_size 64\n.entry _Z6advectPK6Domain(.param .u32 d) { ret; }\n";
    fs::write(folder.path("narrower.ptx"), narrower).unwrap();
    for (line, cause) in [
        ("pack late.rwp --launch 6273 -o late.rwp", "is the trace itself"),
        ("pack late.rwp --launch 6273..6272 -o out", "launch 6273 comes after launch 6272"),
        ("pack late.rwp --launch 6273 --block 16 -o out", "has no block (16,0,0)"),
        ("pack late.rwp --launch 6273 --block 6272:0 -o out", "launch 6272 is not among"),
        ("pack late.rwp --launch 6273 -o nowhere/out", "cannot write nowhere/out"),
        ("report late.rwp -o late.rwp", "is the trace itself"),
        ("report late.rwp --buffer 0x10 -o out", "no allocation holds 0x10"),
        ("log late.rwp --timeline late.rwp", "is the trace itself"),
        ("replay late.rwp --image missing.cubin", "cannot read missing.cubin"),
        ("replay late.rwp --image source.cu", "source.cu is not a cubin"),
        ("replay late.rwp --image other.ptx", "has none of the launched kernels"),
        ("replay late.rwp --image narrower.ptx", "the parameters of advect(Domain const*)"),
    ] {
        assert_has(&folder.rewarp(line, 2).errors, &[cause]);
    }
    assert_eq!(fs::read_dir(folder.root()).unwrap().count(), 4);
}

#[test]
fn a_report_keeps_markup_as_text_in_a_browser() {
    let folder = Folder::recording("markup.cu", "<iframe src=x>");
    let report = folder.json("report run.rwp -o page.html", 0);
    let root = &report["buffers"][0];
    assert_eq!((&root["type"], &root["heat_maps"][2]), (&json!("float32"), &json!("after launch 40")));
    let nans = |launch: u64| {
        let mut samples = root["samples"].as_array().unwrap().iter();
        samples.find(|it| it["before_launch"] == launch).unwrap()["nans"].as_u64().unwrap()
    };
    assert!(nans(40) == 0 && nans(41) == 1 && nans(80) > 100, "{root:#}");

    // Chromium's sandbox does not start as root, or in most containers.
    let is_installed = |name: &&str| Command::new(name).arg("--version").output().is_ok();
    let browser = ["chromium", "chromium-browser"].into_iter().find(is_installed);
    let mut chromium = Command::new(browser.expect("this test needs Chromium, which tests/run installs"));
    chromium.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--dump-dom",
    ]);
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND");
    chromium.arg(format!("--user-data-dir={}", folder.path("profile").display()));
    let page = Run::of(chromium.arg(format!("file://{}", folder.path("page.html").display()))).out;
    assert_has(
        &page,
        &[
            "<title>The first NaN was made in launch 40 drain#40 block (1,0,0) thread (44,0,0) at markup.cu:9</title>",
            "void drain&lt;script&gt;(float*, float*)",
            "// &lt;/span&gt;&lt;/div&gt;&lt;script&gt;document.title = \"run\"&lt;/script&gt;&lt;img src=x",
            "&gt; &amp;amp;",
            "&lt;iframe src=x&gt;",
            "aria-label=\"Work by stream\"",
            "launch 40 fails",
            "aria-label=\"NaNs, by launch\"",
            "aria-label=\"Heat map before launch 40\"",
            "[300] = NaN",
            "</footer>",
        ],
    );
    for active in ["<script", "<img", "<iframe", "<link", " href=", "url("] {
        assert!(!page.contains(active), "the page has {active}");
    }
}

#[test]
fn a_timeline_has_each_stream_and_its_waits() {
    let folder = Folder::recording("orderings.cu", "pools");
    folder.rewarp("log run.rwp --timeline timeline.json", 0);
    let timeline: Value = serde_json::from_slice(&fs::read(folder.path("timeline.json")).unwrap()).unwrap();
    let of_phase =
        |phase| timeline["traceEvents"].as_array().unwrap().iter().filter(move |it| it["ph"] == phase);
    let log = folder.json("log run.rwp", 0);
    let logged = log.as_array().unwrap().iter().filter(|it| it["kind"] == "launch");
    let drawn = of_phase("X").filter(|it| it["cat"] == "launch");
    let track = |stream: &Value| {
        &of_phase("M").find(|it| it["args"]["name"] == format!("stream {stream}")).unwrap()["tid"]
    };
    assert_eq!(
        drawn.map(|it| (&it["args"]["launch"], &it["tid"])).collect::<Vec<_>>(),
        logged.map(|it| (&it["launch"], track(&it["stream"]))).collect::<Vec<_>>()
    );
    // A viewer ties each end of an arrow to the slice that is under it.
    let is_on_slice =
        |end: &Value| of_phase("X").any(|it| (&it["tid"], &it["ts"]) == (&end["tid"], &end["ts"]));
    assert!(of_phase("s").count() > 0 && of_phase("s").count() == of_phase("f").count());
    assert!(of_phase("s").chain(of_phase("f")).all(is_on_slice));
}
