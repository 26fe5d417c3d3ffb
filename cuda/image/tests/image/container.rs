//! Which code of an image runs, and what it declares.

use rewarp_image::cubin::Cubin;
use rewarp_image::{Code, Error, all_code, code_for, image_len, ptx};

const SOURCE: &str = r#"
__device__ int counter = 5;
__constant__ float weights[4];
extern "C" __device__ __noinline__ int pointed_at(int x) { return 2 * x; }
extern "C" __device__ __noinline__ int only_called(int x) { return x * x; }
__device__ int (*hook)(int) = pointed_at;
extern "C" __global__ void run(char c, double *out, short s) { *out = weights[c] + hook(s) + only_called(counter++); }
"#;

fn build(flags: &[&str]) -> Vec<u8> {
    std::fs::read(rewarp_toolkit::build_text("image.cu", SOURCE, flags)).unwrap()
}

fn fatbin(compression: &str) -> Vec<u8> {
    build(&[
        "-fatbin",
        "-gencode=arch=compute_80,code=[sm_80,compute_80]",
        "-gencode=arch=compute_86,code=sm_86",
        "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]",
        "-Xfatbin=-compress-all",
        &format!("--compress-mode={compression}"),
    ])
}

fn cubin() -> Vec<u8> {
    build(&["-cubin", "-arch=sm_80"])
}

fn target(code: Code<'_>) -> String {
    match code {
        Code::Cubin(bytes) => format!("sm_{}", Cubin::parse(&bytes).unwrap().sm),
        Code::Ptx(text) => {
            assert!(ptx::Module::parse(text.as_str()).unwrap().function("run").is_some());
            text.lines()
                .find_map(|line| line.strip_prefix(".target sm"))
                .map(|rest| format!("compute{rest}"))
                .unwrap()
        }
    }
}

#[test]
fn the_nearest_machine_code_wins_and_else_portable_ptx() {
    let [zstd, lz4] = ["size", "speed"].map(fatbin);
    assert!(zstd.len() < lz4.len());
    for image in [zstd, lz4] {
        let chosen = [80, 86, 89, 90, 100].map(|sm| target(code_for(&image, sm).unwrap()));
        assert_eq!(chosen, ["sm_80", "sm_86", "sm_86", "sm_90", "compute_80"]);
        let refusal = code_for(&image, 75).unwrap_err().to_string();
        assert!(refusal.contains("no code for sm_75") && refusal.contains("sm_86"), "{refusal}");
        assert!(all_code(&image).unwrap().iter().map(|(sm, _)| *sm).eq([80, 80, 86, 90, 90]));
    }
    assert_eq!(target(code_for(&cubin(), 86).unwrap()), "sm_80");
    assert!(matches!(code_for(&cubin(), 90), Err(Error::NoCode { sm: 90, .. })));
}

#[test]
fn an_image_is_measured_without_reading_past_its_end() {
    let measure = |image: &[u8]| image_len(|at, len| &image[at..at + len]);
    for image in [fatbin("size"), cubin()] {
        assert_eq!(measure(&image), Some(image.len()));
    }
    assert_eq!(measure(b"\0"), None);
}

#[test]
fn an_image_that_is_cut_short_is_an_error() {
    let image = fatbin("size");
    for len in 4..image.len() {
        assert!(matches!(code_for(&image[..len], 80), Err(Error::Fatbin(_))), "cut at {len}");
    }
    let image = cubin();
    for len in 4..image.len() / 2 {
        assert!(matches!(code_for(&image[..len], 80), Err(Error::Cubin(_))), "cut at {len}");
    }
}

#[test]
fn machine_code_and_ptx_declare_the_same() {
    // Optimised machine code points at functions by offset, and so takes no address.
    let image = build(&["-fatbin", "-G", "-arch=sm_90"]);
    let forms = all_code(&image).unwrap();
    assert_eq!(forms.len(), 2);
    for (_, code) in forms {
        let mut inventory = code.inventory().unwrap();
        inventory.variables.sort();
        assert_eq!(
            inventory.variables,
            [("counter".into(), false), ("hook".into(), false), ("weights".into(), true)]
        );
        assert_eq!(inventory.address_taken_functions, ["pointed_at".into()].into());
        assert_eq!(code.parameters("run").unwrap(), Some(vec![0..1, 8..16, 16..18]));
        assert_eq!(code.parameters("absent").unwrap(), None);
    }
}
