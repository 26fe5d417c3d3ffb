//! `rewarp dump --tensors`

use std::collections::HashSet;
use std::io::{Seek, Write};

use rewarp_analysis::buffers::State;
use rewarp_analysis::buffers::elements::element_named;
use rewarp_analysis::names::{Context, in_index_order};
use rewarp_replayer::Session;
use serde_json::Value;
use zip::ZipWriter;

use super::begin_array;
use crate::Result;
use crate::output::names::tensor_json;
use crate::output::origins::hex;
use crate::output::trust;

/// A type that numpy lacks gets the bits.
fn numpy_code(dtype: &str, size: u64) -> String {
    match (element_named(dtype), dtype) {
        (Ok((_, code)), _) => code.into(),
        (_, "bool") => "|b1".into(),
        (_, "complex64" | "complex128") => format!("<c{size}"),
        _ => format!("<u{size}"),
    }
}

/// Writes an array for each, and describes them in words and in JSON.
pub fn write(
    session: &mut Session,
    (number, after): (u64, bool),
    choice: &str,
    file: &mut ZipWriter<impl Write + Seek>,
) -> Result<(Vec<String>, Vec<Value>)> {
    let state = State::of(session, number, after)?;
    let (context, launch) =
        Context::of_launch(session.trace(), number)?.ok_or("the trace lacks that launch")?;
    let mut tensors = context.choose_tensors(&launch, choice);
    tensors.retain(|it| it.layout.as_ref().and_then(|it| it.bytes()) == Some(it.span().len));
    tensors.sort_by_key(|it| it.block.start);
    if tensors.is_empty() {
        return Err(format!(
            "launch {number} has no such tensors; `info tensors all` in `rewarp debug` lists them"
        )
        .into());
    }
    let trusts = state.trust(session, &Vec::from_iter(tensors.iter().map(|it| it.span())))?;
    let (mut lines, mut arrays, mut names) = (Vec::new(), Vec::new(), HashSet::from(["parameters"]));
    for (tensor, trust) in tensors.into_iter().zip(&trusts) {
        let Some((layout, (dtype, size))) =
            tensor.layout.as_ref().and_then(|it| Some((it, it.dtype.describe()?)))
        else {
            continue;
        };
        // It is the name of a file in an archive.
        let is_plain = |name: &str| name.chars().all(|it| it.is_alphanumeric() || "_.-".contains(it));
        let name =
            tensor.name.as_ref().map(|it| it.path.as_str()).filter(|it| is_plain(it) && names.insert(it));
        let name = name.map_or_else(|| hex(tensor.block.start), Into::into);
        let mut memory = Vec::new();
        for piece in state.read(session, tensor.span()) {
            memory.extend(piece?);
        }
        let elements = in_index_order(layout, memory)
            .ok_or_else(|| format!("elements of {tensor} share their memory"))?;
        begin_array(file, &name, &numpy_code(dtype, size), &layout.shape)?;
        file.write_all(&elements)?;
        lines.push(format!("{name}: {tensor}; {}", trust::describe(&trust.fidelity)));
        let mut entry = tensor_json(tensor);
        trust::add_to(&mut entry, trust);
        entry["array"] = name.into();
        arrays.push(entry);
    }
    Ok((lines, arrays))
}
