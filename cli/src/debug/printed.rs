//! Goes to the launch at which the program printed a text.

use super::{Outcome, Prompt, say};
use crate::host::printed::find;
use crate::output::text::count;

impl Prompt {
    pub(super) fn printed(&mut self, arguments: &str) -> Outcome {
        let numbered = arguments.strip_prefix('#').and_then(|rest| rest.split_once(' '));
        let (nth, text) =
            numbered.and_then(|(nth, text)| Some((nth.parse().ok()?, text))).unwrap_or((0, arguments));
        let text = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(text);
        if text.is_empty() {
            return Err("give a text that the program printed; `rewarp log` shows them".into());
        }
        let (first, (made, times)) =
            (self.debugger.trace().start().launch, find(self.debugger.trace(), text, nth)?);
        let made = made.ok_or_else(|| match times {
            0 => format!("the trace has no output with \"{text}\" in it"),
            _ => format!("that was printed {}, which count from #0", count(times, "time")),
        })?;
        let (side, launch) = if made > first { ("after", made - 1) } else { ("before", first) };
        let others = if times > 1 { format!("; that is #{nth} of {times} times") } else { String::new() };
        say(format_args!("It was printed {side} launch {launch} was made{others}."))?;
        self.launch(&launch.to_string())
    }
}
