//! The user's own program, which brings what the samples lack: its runtime, and its compiler's code.

use std::collections::BTreeSet;
use std::path::Path;

use rewarp_image::Code;
use rewarp_replayer::Session;
use rewarp_trace::history::{Fidelity, Outcome};
use rewarp_trace::{Dim3, Frame, KernelId, Trace};

use super::require;
use crate::Result;
use crate::output::text::count;

/// Whether the recorder saw all that the program did, and through which runtime.
pub fn recorded(trace: &Trace) -> Result<String> {
    let (catalog, tools) = (trace.catalog(), tools(trace));
    let lacking: Vec<_> = catalog.unsupported.keys().map(String::as_str).collect();
    let launches = count(catalog.end.launch, "launch");
    require(lacking.is_empty(), || format!("{launches}{tools}; not recorded: {}", lacking.join(", ")))?;
    require(catalog.end.launch > 0, || "it used the GPU, but launched no kernel".into())?;
    Ok(format!("{launches}{tools}"))
}

/// Replays and probes the first launch.
pub fn stepped(session: &mut Session) -> Result<String> {
    let (launch, first) = (session.trace().start().launch, Dim3::default());
    let (label, capture) = (session.label(launch)?, session.capture(launch, first, first)?);
    if let Fidelity::Diverged(how) = &capture.fidelity {
        return Err(format!("{label} diverged: {how}").into());
    }
    match &capture.outcome {
        Outcome::Identical | Outcome::SameFault => Ok(format!("the probes change no result of {label}")),
        other => Err(format!("{label}, with probes: {other:?}").into()),
    }
}

/// Such as `, through libcudart.so.11.0, of code from CUDA 11.8`.
fn tools(trace: &Trace) -> String {
    let catalog = trace.catalog();
    let sm = catalog.device.as_ref().map_or(0, |device| device.sm);
    let kernels = (0..catalog.kernels.len() as u32).map(KernelId);
    let sites = kernels.flat_map(|kernel| catalog.sites.launches_of(kernel));
    let callers = sites.filter_map(|(site, _)| {
        match catalog.sites.frame(*catalog.sites.site(site).native.first()?).0 {
            Frame::Native { object, .. } => {
                Some(Path::new(object).file_name()?.to_string_lossy().into_owned())
            }
            Frame::Python(_) => None,
        }
    });
    let compilers = catalog.modules.iter().filter_map(|module| {
        release_of(&rewarp_image::code_for(&trace.bytes(&module.image).ok()?, sm).ok()?)
    });
    let list = |heading, names: BTreeSet<String>| match Vec::from_iter(names).join(" and ") {
        none if none.is_empty() => none,
        names => format!(", {heading} {names}"),
    };
    list("through", callers.collect()) + &list("of code from CUDA", compilers.collect())
}

/// Of the toolkit that made the code. PTX and newer cubins name it in words, and older cubins in their ELF version.
fn release_of(code: &Code<'_>) -> Option<String> {
    const WORDS: &[u8] = b"Cuda compilation tools, release ";
    const ELF_VERSION: usize = 20;
    let (bytes, number) = match code {
        Code::Cubin(bytes) => (&bytes[..], bytes.get(ELF_VERSION).filter(|&&number| number > 1)),
        Code::Ptx(text) => (text.as_bytes(), None),
    };
    number.map(|number| format!("{}.{}", number / 10, number % 10)).or_else(|| {
        let after = &bytes[bytes.windows(WORDS.len()).position(|it| it == WORDS)? + WORDS.len()..];
        Some(
            after
                .iter()
                .take_while(|&&it| it.is_ascii_digit() || it == b'.')
                .map(|&it| char::from(it))
                .collect(),
        )
    })
}
