//! A framework's tensors at the prompt.

use rewarp_analysis::names::Element;

use super::output::say;
use super::{Outcome, Prompt};
use crate::output::names::context_of;

impl Prompt {
    pub(super) fn info_tensors(&mut self, arguments: &str) -> Outcome {
        let launch = self.debugger.capture().launch;
        let known = context_of(self.debugger.trace(), launch).map_err(|error| error.to_string())?;
        let (context, launch) = known.as_deref().ok_or("the trace does not have this launch")?;
        if let Ok(address) = crate::quantities::address(arguments)
            && arguments.starts_with("0x")
        {
            let tensor = context.tensor_at(address).ok_or_else(|| format!("no tensor holds {address:#x}"))?;
            return match Element::of(tensor, address) {
                Some(element) => say(format_args!("{address:#x} is {element}.")),
                None => say(format_args!("{address:#x} is no element, but is in the memory of {tensor}.")),
            };
        }
        let tensors = context.choose_tensors(launch, arguments);
        if tensors.is_empty() {
            return say("No such tensors.");
        }
        say(format_args!("{:<18} {:>12}  {:<28} {:<22} Name", "Address", "Bytes", "Type", "Strides"))?;
        tensors.into_iter().try_for_each(|it| {
            let (layout, strides) =
                it.layout.as_ref().map(|it| (it.to_string(), format!("{:?}", it.strides))).unzip();
            let (layout, strides) = (
                layout.unwrap_or(if it.is_view() { "View" } else { "workspace" }.into()),
                strides.unwrap_or_default(),
            );
            let (span, name) = (it.span(), it.name.as_ref().map_or("", |it| &it.path));
            say(format!("{:<#18x} {:>12}  {layout:<28} {strides:<22} {name}", span.start, span.len)
                .trim_end())
        })
    }
}
