//! Compares the emulator with a GPU, instruction by instruction. `docs/internals/emulator.md` says how to use it.
//!
//! Bundles, recordings and the fixture are all lists of entries: a name, a newline, a 32-bit length, and
//! that many bytes. A recording has each form's results. The fixture keeps only their hash, except for
//! approximate instructions.

mod form;
mod operands;
mod scalar;
mod warp;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::process::ExitCode;

use form::{BLOCK, Check, Form, HEADER, SCRATCH};
use operands::{Kind, THREADS};
use rewarp_emulator::{Ending, Launch, Memory, Module, Options, Placement};
use rewarp_trace::{Dim3, Span};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/h100.bin");
const HASH_BYTES: usize = 16;

fn forms() -> Vec<Form> {
    scalar::forms().into_iter().chain(warp::forms()).collect()
}

fn put(file: &mut Vec<u8>, name: &str, bytes: &[u8]) {
    file.extend([name.as_bytes(), b"\n", &(bytes.len() as u32).to_le_bytes(), bytes].concat());
}

fn entries(path: &str) -> HashMap<String, Vec<u8>> {
    let file = fs::read(path).unwrap_or_else(|error| panic!("{path}: {error}"));
    let (mut rest, mut entries) = (&file[..], HashMap::new());
    while let Some(end) = rest.iter().position(|&byte| byte == b'\n') {
        let (len, after) = rest[end + 1..].split_first_chunk().expect("an entry has a length");
        let (bytes, after) = after.split_at(u32::from_le_bytes(*len) as usize);
        entries.insert(String::from_utf8_lossy(&rest[..end]).into_owned(), bytes.to_vec());
        rest = after;
    }
    entries
}

fn bytes_of(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn hash(bytes: &[u8]) -> Vec<u8> {
    blake3::hash(bytes).as_bytes()[..HASH_BYTES].to_vec()
}

/// What `record.py` needs: the cubin, each set of operands once, and for each form its kernel's name,
/// its operands' name, and the bytes of its results (0 for one that should fault).
fn bundle() -> Vec<u8> {
    let (mut text, mut file, mut sets) = (HEADER.to_owned(), Vec::new(), BTreeMap::new());
    for (number, form) in forms().iter().enumerate() {
        text += &form.kernel(&format!("k{number}"));
        let values = bytes_of(&operands::generate(&form.operands));
        let set = format!("operands-{}", &blake3::hash(&values).to_hex()[..16]);
        let size = if matches!(form.check, Check::Fault) { 0 } else { 4 * form.words() * THREADS };
        put(&mut file, &format!("form {}", form.name), format!("k{number} {set} {size}").as_bytes());
        sets.insert(set, values);
    }
    sets.iter().for_each(|(name, values)| put(&mut file, name, values));
    let cubin = rewarp_toolkit::build_text("forms.ptx", &text, &["-cubin", "-arch=sm_90"]);
    put(&mut file, "cubin", &fs::read(cubin).expect("nvcc made it"));
    file
}

/// The results, or for a form that should fault, the error code.
fn emulate(form: &Form, values: &[u64]) -> Result<Vec<u8>, rewarp_emulator::Error> {
    let (memory, buffers) = (Memory::new(), [1 << 32, 2 << 32, 3 << 32]);
    let mut results = vec![0; 4 * form.words() * THREADS];
    for (start, len) in buffers.into_iter().zip([8 * values.len(), results.len(), SCRATCH * THREADS]) {
        memory.map(Span::new(start, len as u64))?;
    }
    memory.write(buffers[0], &bytes_of(values))?;
    let ptx = rewarp_image::ptx::Module::parse(HEADER.to_owned() + &form.kernel("k"))?;
    let (grid, block) = (Dim3::new((THREADS / BLOCK) as u32, 1, 1), Dim3::new(BLOCK as u32, 1, 1));
    let launch = Launch { grid, block, shared_bytes: 0, parameters: &bytes_of(&buffers), cooperative: false };
    let kernel = Module::load(ptx, &memory, Placement::default())?.kernel("k")?;
    match (kernel.run(&launch, &Options::default())?.ending, form.check) {
        (Ending::Faulted { code, .. }, _) => Ok(code.to_le_bytes().to_vec()),
        (_, Check::Fault) => Ok(vec![0; 4]),
        _ => memory.read(buffers[1], &mut results).map(|()| results),
    }
}

fn number(kind: Kind, bits: u64) -> f64 {
    match kind {
        Kind::Float { fraction: 10, .. } => half::f16::from_bits(bits as u16).into(),
        Kind::Float { fraction: 7, .. } => half::bf16::from_bits(bits as u16).into(),
        Kind::Float { fraction: 23, .. } => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

/// Whether one thread's results agree. Infinities and NaNs must agree even for an approximation.
fn agree(form: &Form, operands: &[u64], results: [&[u8]; 2]) -> bool {
    let Check::Within(bound) = form.check else { return results[0] == results[1] };
    let kind = form.operands[0].kind;
    let results = results.map(|bytes| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)));
    (0..=u32::from(form.name.ends_with("x2"))).all(|element| {
        let [a, b, ours, theirs] = [operands[0], operands[operands.len() - 1], results[0], results[1]]
            .map(|bits| number(kind, bits >> (16 * element)));
        ours == theirs
            || ours.is_nan() && theirs.is_nan()
            || bound([a, b], ours).is_none_or(|bound| (ours - theirs).abs() <= bound)
    })
}

/// Says how the emulator's results differ from the recorded ones, or from their hash.
fn difference(form: &Form, recorded: Option<&Vec<u8>>) -> Option<String> {
    let values = operands::generate(&form.operands);
    let (ours, theirs) = match (emulate(form, &values), recorded) {
        (Err(error), _) => return Some(error.to_string()),
        (_, None) => return Some("it has not been recorded".to_owned()),
        (Ok(ours), Some(theirs)) => (ours, theirs),
    };
    if theirs.len() == HASH_BYTES {
        return (hash(&ours) != *theirs).then(|| "the results' hash differs".to_owned());
    }
    let words =
        |bytes: &[u8]| bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect::<Vec<_>>();
    if ours.len() == 4 || theirs.len() == 4 {
        return (ours != *theirs).then(|| format!("error {}, not {}", words(&ours)[0], words(theirs)[0]));
    }
    let threads = values
        .chunks(form.operands.len())
        .zip(ours.chunks(4 * form.words()).zip(theirs.chunks(4 * form.words())));
    let wrong: Vec<_> =
        threads.enumerate().filter(|(_, (operands, (a, b)))| !agree(form, operands, [a, b])).collect();
    let examples =
        wrong.iter().step_by(wrong.len().div_ceil(3).max(1)).map(|(thread, (operands, (ours, theirs)))| {
            format!(
                "\n    thread {thread}: {:x?} gives {:x?}, not {:x?}",
                &operands[..operands.len().min(4)],
                words(ours),
                words(theirs)
            )
        });
    (!wrong.is_empty()).then(|| format!("{} threads differ{}", wrong.len(), examples.collect::<String>()))
}

fn compare(path: &str) -> Vec<String> {
    let recorded = entries(path);
    let describe =
        |form: &Form| Some(format!("{}: {}", form.name, difference(form, recorded.get(&form.name))?));
    forms().iter().filter_map(describe).collect()
}

fn keep(path: &str) -> Vec<u8> {
    let (recorded, mut file) = (entries(path), Vec::new());
    for form in forms() {
        let results =
            recorded.get(&form.name).unwrap_or_else(|| panic!("{} has not been recorded", form.name));
        put(
            &mut file,
            &form.name,
            &if matches!(form.check, Check::Exact) { hash(results) } else { results.clone() },
        );
    }
    file
}

fn main() -> std::io::Result<ExitCode> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["bundle", path] => fs::write(path, bundle())?,
        ["keep", path] => fs::write(FIXTURE, keep(path))?,
        ["compare", path] => {
            let differences = compare(path);
            differences.iter().for_each(|difference| println!("{difference}"));
            println!("{} of {} forms differ", differences.len(), forms().len());
            return Ok(ExitCode::from(u8::from(!differences.is_empty())));
        }
        _ => {
            eprintln!("usage: rewarp-conformance bundle BUNDLE | compare RECORDING | keep RECORDING");
            return Ok(ExitCode::from(2));
        }
    }
    Ok(ExitCode::SUCCESS)
}

#[test]
fn every_form_gives_what_an_h100_gave() {
    let differences = compare(FIXTURE);
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
