//! Fatbins, cubins with their DWARF, and PTX.

use std::collections::HashMap;

use rewarp_image::cubin::Cubin;
use rewarp_image::debug::{self, DebugInfo, Type};
use rewarp_image::{Code, all_code, code_for, images_in, narrowed, ptx_for};
use rewarp_trace::Trace;

use crate::fixture;

const FIXTURES: [&str; 7] = [
    "device_assert-debug",
    "device_assert-optimised",
    "illegal_access_late-jit-debug",
    "virtual_call-optimised",
    "features-separate",
    "walk_calls-debug",
    "walk_classes-debug",
];
/// Of each image, so many functions and places are looked at.
const SAMPLES: usize = 64;

pub fn fatbin(input: &[u8]) -> bool {
    let _ = (code_for(input, 90), ptx_for(input, 80), narrowed(input, 90), images_in(input));
    all_code(input).is_ok()
}

pub fn cubin(input: &[u8]) -> bool {
    let Ok(cubin) = Cubin::parse(input) else { return false };
    let functions = cubin.symbols.iter().filter(|symbol| symbol.is_function).map(|symbol| symbol.name);
    inspect(&Code::Cubin(input.into()), functions.take(2));
    let _ = cubin.resolve(&(0..cubin.symbols.len()).step_by(2).map(|symbol| (symbol, 1 << 40)).collect());
    let _ = cubin.resolve(&cubin.address_taken_functions().into_iter().map(|it| (it, 1 << 40)).collect());
    debug::embedded_ptx(input);
    DebugInfo::of_cubin(input).map(|info| explore(&info)).is_ok()
}

pub fn ptx(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let Ok(module) = rewarp_image::ptx::Module::parse(&*text) else { return false };
    for function in &module.functions {
        let _ = (function.parameter_bytes(), function.directive("maxntid"));
        module.body(function).iter().flat_map(|body| &body.instructions).for_each(|it| drop(it.listing()));
    }
    inspect(&Code::Ptx(text.to_string()), module.functions.iter().map(|it| &*it.name).take(1));
    DebugInfo::of_ptx(&text).map(|info| explore(&info)).is_ok()
}

fn inspect<'a>(code: &Code<'_>, kernels: impl Iterator<Item = &'a str>) {
    let _ = (code.inventory(), debug::source_files(code));
    for kernel in kernels {
        let _ = (code.parameters(kernel), code.may_wait(kernel), code.may_use_heap(kernel));
        let _ = (debug::full_name(kernel), debug::short_name(kernel));
    }
    let managed = code.managed_variables().unwrap_or_default();
    if !managed.is_empty() {
        let addresses: HashMap<_, _> = managed.iter().map(|variable| (&*variable.name, 1 << 40)).collect();
        let _ = code.with_managed_variables_at(&addresses);
    }
}

fn explore(info: &DebugInfo) {
    info.lines().for_each(|line| assert!(line.file < info.files().len()));
    let mut starts: Vec<_> = info.line_starts().collect();
    starts.sort_unstable();
    for &(container, offset) in starts.iter().step_by(starts.len() / SAMPLES + 1) {
        let _ = (info.body_start(container), info.is_line_inherited(container, offset));
        for place in info.places(container, offset) {
            assert!(place.line.is_none_or(|line| line.file < info.files().len()));
            for &scope in &place.scopes {
                describe(info.return_type(scope));
                info.variables(scope).iter().for_each(|variable| describe(&variable.ty));
            }
        }
    }
    info.module_variables().iter().for_each(|variable| describe(&variable.ty));
    info.named_types().iter().for_each(|(_, ty)| describe(ty));
}

fn describe(ty: &Type) {
    let _ = (ty.size(), ty.to_string());
}

pub fn fatbin_seeds() -> Vec<Vec<u8>> {
    let images = FIXTURES.into_iter().flat_map(|name| {
        let trace = Trace::open(&fixture(name)).unwrap();
        trace.catalog().modules.iter().map(|module| trace.bytes(&module.image).unwrap()).collect::<Vec<_>>()
    });
    images.collect()
}

fn code_seeds(pick: impl Fn(Code<'_>) -> Option<Vec<u8>>) -> Vec<Vec<u8>> {
    let images = fatbin_seeds();
    images.iter().flat_map(|image| all_code(image).unwrap()).filter_map(|(_, code)| pick(code)).collect()
}

pub fn cubin_seeds() -> Vec<Vec<u8>> {
    code_seeds(|code| if let Code::Cubin(bytes) = code { Some(bytes.into()) } else { None })
}

pub fn ptx_seeds() -> Vec<Vec<u8>> {
    let mut seeds = code_seeds(|code| if let Code::Ptx(text) = code { Some(text.into()) } else { None });
    seeds.push(include_bytes!("../../../cuda/emulator/tests/triton/softmax.ptx").into());
    seeds.push(include_bytes!("declarations.ptx").into());
    seeds
}
