//! Debug information as PTX spells it: `.file`, `.loc`, and DWARF sections that refer to labels.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::Error;
use super::lines::{BLOCK_LABEL, Lines};
use super::sections::Sections;
use crate::ptx::{Body, Module, Operand};

const SECTIONS: [&str; 5] = [".debug_abbrev", ".debug_info", ".debug_loc", ".debug_ranges", ".debug_str"];

pub(super) fn read(module: &Module) -> Result<(Sections, Lines), Error> {
    let (mut sections, mut lines) = (Sections::default(), Lines::default());
    let mut addresses = HashMap::from(SECTIONS.map(|name| (name.to_owned(), 0)));
    addresses.insert(".debug_line".to_owned(), 0);
    let mut references = Vec::new();
    for name in SECTIONS {
        let data = module.section(name)?;
        sections.bytes.insert(name.to_owned(), data.bytes);
        addresses.extend(data.labels);
        references.extend(data.references.into_iter().map(|reference| (name, reference)));
    }
    for (&number, path) in &module.files {
        lines.declare_file(0, number.into(), path.clone(), None);
    }
    for function in module.functions.iter().filter(|_| !module.files.is_empty()) {
        let (body, start) = (module.body(function)?, sections.anchor(&function.name));
        addresses.extend(
            body.labels.iter().map(|label| (label.name.to_owned(), start + u64::from(label.ordinal))),
        );
        if function.kernel {
            let parameters = function.parameters.iter();
            addresses.extend(parameters.map(|parameter| (parameter.variable.name.clone(), parameter.offset)));
        }
        lines.inherited.insert(function.name.clone(), inherited(&body, module.debug));
        read_rows(&function.name, &body, &mut lines, |label, offset| {
            sections.string(addresses.get(label)?.wrapping_add_signed(offset))
        });
    }
    for (section, reference) in references {
        let mut address = |name: &str| addresses.get(name).copied().unwrap_or_else(|| sections.anchor(name));
        let distance = address(&reference.symbol).wrapping_sub(reference.minus.as_deref().map_or(0, address));
        let value = distance.wrapping_add_signed(reference.addend);
        sections.patch(section, reference.offset, reference.size.into(), value)?;
    }
    Ok((sections, lines))
}

/// An optimised build says `.loc` with line 0 where a block has none, and `-G` says nothing.
fn inherited(body: &Body, is_debug: bool) -> BTreeMap<u32, bool> {
    let blocks = body.labels.iter().filter(|label| is_debug && label.name.starts_with(BLOCK_LABEL));
    let locations = body.locations.iter().map(|location| (location.ordinal, location.place.line == 0));
    let loop_heads: HashSet<_> = (0..)
        .zip(&body.instructions)
        .filter_map(|(ordinal, instruction)| match instruction.operands[..] {
            [Operand::Label(target)] if target <= ordinal => Some(target),
            _ => None,
        })
        .collect();
    let mut changes: BTreeMap<_, _> =
        blocks.map(|label| (label.ordinal, !loop_heads.contains(&label.ordinal))).collect();
    changes.extend(locations);
    changes
}

fn read_rows(function: &str, body: &Body, lines: &mut Lines, string: impl Fn(&str, i64) -> Option<String>) {
    let mut latest_sites = HashMap::new();
    for location in &body.locations {
        let Some(line) = lines.line(0, location.place.file.into(), location.place.line.into()) else {
            continue;
        };
        let ordinal = location.ordinal;
        let caller = location.inlined_at.and_then(|call| {
            let unseen = || lines.line(0, call.file.into(), call.line.into());
            let declared = latest_sites.get(&call).copied().ok_or_else(unseen);
            declared.map_or_else(|line| Some(lines.push(function, ordinal, line?, None)), Some)
        });
        let callee = location.function_name.and_then(|(label, offset)| string(label, offset));
        let call = caller.map(|site| (callee.unwrap_or_default().into(), site));
        latest_sites.insert(location.place, lines.push(function, ordinal, line, call));
    }
}
