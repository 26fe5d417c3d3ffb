//! `set` and `show`.

use rewarp_debugger::{Direction, StopConditions, Target};

use super::{Outcome, Prompt, say};

struct Setting {
    name: &'static str,
    /// Empty for a number.
    choices: &'static [&'static str],
    help: &'static str,
    get: fn(&mut Prompt) -> String,
    set: fn(&mut Prompt, &str) -> Outcome,
}

const EVERY_LAUNCH: Target = Target::Kernel(None);
/// What gdb's scripts begin with. This prompt neither pages nor asks.
const IGNORED: [&str; 5] = ["pagination ", "confirm ", "width ", "height ", "breakpoint pending "];

const SETTINGS: [Setting; 5] = [
    Setting {
        name: "timeout",
        choices: &[],
        help: "Seconds after which a launch that has not ended is stopped",
        get: |prompt| prompt.debugger.session().timeout().as_secs_f64().to_string(),
        set: |prompt, value| {
            let timeout = crate::quantities::time(value).map_err(|cause| format!("bad timeout: {cause}"))?;
            prompt.debugger.set_timeout(timeout);
            Ok(())
        },
    },
    Setting {
        name: "window",
        choices: &[],
        help: "A thread with more steps than this is seen in windows, from the next history on",
        get: |prompt| prompt.window_steps.map_or("default".to_owned(), |steps| steps.to_string()),
        set: |prompt, value| {
            let steps = value.parse().ok().filter(|steps| (64..=1 << 24).contains(steps));
            let steps = steps.ok_or("a window has from 64 to 16777216 steps")?;
            prompt.debugger.session().set_window_steps(steps);
            prompt.window_steps = Some(steps);
            Ok(())
        },
    },
    Setting {
        name: "step-headers",
        choices: &["off", "on"],
        help: "Whether step enters the toolkit's headers, as cuda-gdb's does",
        get: |prompt| if prompt.debugger.enters_headers() { "on" } else { "off" }.to_owned(),
        set: |prompt, value| {
            prompt.debugger.set_enters_headers(value == "on");
            Ok(())
        },
    },
    Setting {
        name: "exec-direction",
        choices: &["forward", "reverse"],
        help: "Which way step, next, continue and their kin go",
        get: |prompt| if prompt.direction == Direction::Forward { "forward" } else { "reverse" }.to_owned(),
        set: |prompt, value| {
            prompt.direction = if value == "forward" { Direction::Forward } else { Direction::Reverse };
            Ok(())
        },
    },
    Setting {
        name: "cuda break_on_launch",
        choices: &["none", "application", "all"],
        help: "Whether continue stops at the start of every launch",
        get: |prompt| {
            let is_set = prompt.debugger.breakpoints().iter().any(|it| it.target == EVERY_LAUNCH);
            if is_set { "application" } else { "none" }.to_owned()
        },
        set: |prompt, value| {
            prompt.delete_at(&EVERY_LAUNCH)?;
            if value != "none" {
                prompt.debugger.set_breakpoint(EVERY_LAUNCH, StopConditions::default())?;
            }
            Ok(())
        },
    },
];

fn unknown(text: &str) -> String {
    format!("\"{text}\" names no setting; there are {}", SETTINGS.map(|setting| setting.name).join(", "))
}

impl Prompt {
    pub(super) fn set(&mut self, arguments: &str) -> Outcome {
        if let Some((name, expression)) = arguments.split_once('=') {
            let name =
                name.trim().trim_start_matches("variable ").trim_start_matches("var ").strip_prefix('$');
            let name = name.ok_or("a recording cannot be changed; only a $NAME can be given a value")?;
            return Ok(self.debugger.name_value(name, expression)?);
        }
        let words = arguments.split_whitespace().collect::<Vec<_>>().join(" ");
        if IGNORED.iter().any(|name| words.starts_with(name)) {
            return Ok(());
        }
        // A value may have a space in it, as `10 min` has.
        let known =
            SETTINGS.iter().find_map(|it| Some((it.name, words.strip_prefix(it.name)?.strip_prefix(' ')?)));
        let (name, value) = known
            .or(words.rsplit_once(' '))
            .ok_or("a setting and its value are needed; `show` lists the settings")?;
        let setting = SETTINGS.iter().find(|setting| setting.name == name).ok_or_else(|| unknown(name))?;
        if !setting.choices.is_empty() && !setting.choices.contains(&value) {
            return Err(format!("{name} is one of {}", setting.choices.join(", ")).into());
        }
        (setting.set)(self, value)
    }

    pub(super) fn show_settings(&mut self, name: &str) -> Outcome {
        if !SETTINGS.iter().any(|setting| setting.name.starts_with(name)) {
            return Err(unknown(name).into());
        }
        let mut wanted = SETTINGS.iter().filter(|setting| setting.name.starts_with(name));
        wanted.try_for_each(|it| {
            say(format_args!("{:<34} {}", format!("{} {}", it.name, (it.get)(self)), it.help))
        })
    }
}
