//! `rewarp dump`

mod tensors;

use std::io::{self, Write};
use std::path::PathBuf;

use rewarp_analysis::buffers::State;
use rewarp_analysis::buffers::elements::element_named;
use rewarp_image::debug::short_name;
use rewarp_origin::Element;
use rewarp_replayer::LaunchSpec;
use rewarp_trace::Span;
use rewarp_trace::history::Fidelity;
use serde_json::json;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::output::destination::{Destination, Kind};
use crate::output::incomplete::print_json;
use crate::output::origins::{allocation_json, hex};
use crate::output::text::{self, print};
use crate::output::trust;
use crate::quantities::address;
use crate::session::Replaying;
use crate::{Result, status};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    replaying: Replaying,
    #[arg(long, value_name = "L")]
    launch: LaunchSpec,
    /// As the launch left memory, not as it found it
    #[arg(long)]
    after: bool,
    #[arg(short, long, value_name = "FILE.npz")]
    output: PathBuf,
    /// Only the allocations that hold these addresses
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    only: Vec<u64>,
    /// The arrays' type, such as float32; an allocation that it does not divide stays bytes
    #[arg(long, value_name = "TYPE", default_value = "uint8", value_parser = element_named)]
    dtype: (Element, &'static str),
    /// PyTorch's tensors in place of allocations: the launch's, `all`, or those with this in their name
    #[arg(long, value_name = "TEXT", num_args = 0..=1, default_missing_value = "", conflicts_with_all = ["only", "dtype"])]
    tensors: Option<String>,
    #[arg(long)]
    json: bool,
}

/// Begins an array, in version 1.0 of numpy's format.
fn begin_array(
    file: &mut ZipWriter<impl Write + io::Seek>,
    name: &str,
    code: &str,
    shape: &[u64],
) -> Result<()> {
    let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    file.start_file(format!("{name}.npy"), options.large_file(true))?;
    let shape = String::from_iter(shape.iter().map(|len| format!("{len},")));
    let header = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    // With the 10 bytes before it and its newline, it ends at a multiple of 64.
    let header = format!("{header:<0$}\n", (header.len() + 11).next_multiple_of(64) - 11);
    Ok(file.write_all(
        &[b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()].concat(),
    )?)
}

pub fn run(
    Arguments { replaying, launch, after, output, only, dtype: (element, code), tensors, json }: Arguments,
) -> Result {
    let mut session = replaying.open()?;
    let destination = Destination::new(&output, Kind::Arrays, session.trace().path())?;
    let cannot_write = |error| destination.failed(error);
    let number = session.resolve(&launch)?;
    let state = State::of(&session, number, after)?;
    let parameters = session.launch(number)?.parameters;
    only.iter().try_for_each(|&address| state.rest_of_buffer(address).map(drop))?;
    let is_chosen = |whole: Span| {
        tensors.is_none() && (only.is_empty() || only.iter().any(|&address| whole.contains(address)))
    };
    let parts = Vec::from_iter(state.buffers().filter(|(allocation, _)| is_chosen(allocation.span)));

    let (mut file, mut arrays, mut lines) = (ZipWriter::new(destination.create()?), Vec::new(), Vec::new());
    let mut names = std::collections::HashSet::from(["parameters".to_owned()]);
    let trusts = state.trust(&mut session, &Vec::from_iter(parts.iter().map(|&(_, span)| span)))?;
    let is_mixed = trusts.iter().any(|it| it.fidelity != trusts[0].fidelity);
    for ((allocation, span), trust) in parts.into_iter().zip(&trusts) {
        let is_plain = |name: &String| name.chars().all(|it| it.is_ascii_alphanumeric() || "_:".contains(it));
        let name =
            allocation.name.as_deref().map(short_name).filter(|it| is_plain(it) && names.insert(it.clone()));
        let name = name.unwrap_or_else(|| hex(span.start));
        let (code, size) =
            if span.len % u64::from(element.size) == 0 { (code, element.size) } else { ("|u1", 1) };
        begin_array(&mut file, &name, code, &[span.len / u64::from(size)])?;
        for piece in state.read(&mut session, span) {
            file.write_all(&piece?).map_err(cannot_write)?;
        }
        let words = (0..).step_by(8).zip(parameters.as_chunks().0);
        let pointers: Vec<u64> =
            words.filter(|(_, word)| span.contains(u64::from_le_bytes(**word))).map(|it| it.0).collect();
        let pointed =
            pointers.iter().map(|offset| format!("; the parameter at byte {offset} points into it"));
        let part = if span == allocation.span { String::new() } else { format!("{} bytes of ", span.len) };
        let own = if is_mixed { format!("; {}", trust::describe(&trust.fidelity)) } else { String::new() };
        lines.push(format!("{name}: {part}{allocation}{}{own}", pointed.collect::<String>()));
        let mut entry = allocation_json(allocation);
        trust::add_to(&mut entry, trust);
        (entry["array_address"], entry["array_bytes"]) = (hex(span.start).into(), span.len.into());
        (entry["array"], entry["parameter_offsets"]) = (name.into(), pointers.into());
        arrays.push(entry);
    }
    if let Some(choice) = &tensors {
        (lines, arrays) = tensors::write(&mut session, (number, after), choice, &mut file)?;
    }
    begin_array(&mut file, "parameters", "|u1", &[parameters.len() as u64])?;
    file.write_all(&parameters).map_err(cannot_write)?;
    file.finish()?.flush().map_err(cannot_write)?;
    destination.finish()?;

    let fidelity = session
        .replay(Some(number))
        .map_or_else(|error| Fidelity::Replayed(error.to_string()), |it| it.fidelity);
    if json {
        let (word, detail) = text::fidelity(&fidelity);
        let report =
            json!({ "launch": number, "after": after, "standing": word, "detail": detail, "arrays": arrays });
        print_json(report, session.trace())?;
    } else {
        let (side, fidelity) = (if after { "after" } else { "before" }, trust::describe(&fidelity));
        lines.push(format!("State {side} launch {number}: {fidelity}. Written to {}.", output.display()));
        print(&lines)?;
    }
    Ok(status(matches!(fidelity, Fidelity::Diverged(_))))
}
