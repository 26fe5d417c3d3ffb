//! `rewarp dap`: the Debug Adapter Protocol, on standard input and output.
//!
//! It drives a [`Prompt`], so the debug console takes every command of `rewarp debug`, and shows what that would
//! print. The protocol's threads are those of the block in focus. Requests are answered one at a time, in order.

mod breakpoints;
mod memory;
mod moving;
mod requests;
mod stack;
mod variables;
mod wire;

use std::io;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use clap::{Args, FromArgMatches};
use rewarp_debugger::Direction::{Forward, Reverse};
use rewarp_debugger::{Caveat, Motion};
use serde_json::{Value, json};

use super::output::{keep_for_console, take_console};
use super::{Arguments, Outcome, Prompt};
use requests::{Message, Request};
use wire::{Client, Handles};

const CAPABILITIES: [&str; 15] = [
    "supportsConfigurationDoneRequest",
    "supportsStepBack",
    "supportsSteppingGranularity",
    "supportsRestartRequest",
    "supportsConditionalBreakpoints",
    "supportsHitConditionalBreakpoints",
    "supportsFunctionBreakpoints",
    "supportsInstructionBreakpoints",
    "supportsDataBreakpoints",
    "supportsExceptionInfoRequest",
    "supportsDelayedStackTraceLoading",
    "supportsEvaluateForHovers",
    "supportsValueFormattingOptions",
    "supportsReadMemoryRequest",
    "supportsDisassembleRequest",
];

struct Adapter {
    prompt: Prompt,
    client: Client,
    /// The editor's number for a file's first line, and for a line's first column.
    first: (u32, u32),
    /// Whether it opens at the first hit of the editor's breakpoints, if there are any.
    runs_to_breakpoint: bool,
    /// What is to be done once the request has its response.
    due: Option<moving::Due>,
    /// The shape of the block at the last stop.
    listed_block: Option<rewarp_trace::Dim3>,
    breakpoints: breakpoints::Breakpoints,
    sources: stack::Sources,
    /// These last until the next stop.
    frames: Handles<stack::View>,
    holders: Handles<variables::Holder>,
    noted: Vec<Caveat>,
}

/// Reads ahead, so that a long search can be interrupted.
fn listen(interrupt: Arc<OnceLock<Arc<AtomicBool>>>) -> mpsc::Receiver<io::Result<Message>> {
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        let stop = || interrupt.get().into_iter().for_each(|flag| flag.store(true, Ordering::Relaxed));
        while let Some(message) = wire::read_message(&mut io::stdin().lock()).transpose() {
            match message.as_ref().map(|it| it.command.as_str()) {
                Ok("pause" | "disconnect") => stop(),
                Ok(_) => {}
                Err(_) => return drop(sender.send(message)),
            }
            let _ = sender.send(message);
        }
        stop();
    });
    requests
}

pub fn serve() -> Outcome<ExitCode> {
    keep_for_console();
    let client = Client::default();
    let console = client.clone();
    crate::output::text::repeat_to(move |line| drop(console.output(line)));
    let interrupt = Arc::new(OnceLock::new());
    let (mut adapter, mut first) = (None::<Adapter>, (1, 1));
    for message in listen(interrupt.clone()) {
        let message = message.map_err(|error| format!("cannot read the editor's message: {error}"))?;
        match (message.request(), &mut adapter) {
            (Err(error), _) => client.respond(&message, Err(error))?,
            (Ok(Request::Disconnect), _) => {
                client.respond(&message, Ok(Value::Null))?;
                break;
            }
            (Ok(request), Some(adapter)) => adapter.answer(request, &message)?,
            (Ok(Request::Initialize { lines_start_at1, columns_start_at1 }), None) => {
                first = [lines_start_at1, columns_start_at1].map(|it| it.unwrap_or(true).into()).into();
                client.respond(&message, Ok(CAPABILITIES.into_iter().map(|name| (name, true)).collect()))?;
            }
            (Ok(Request::Launch(settings)), None) => match open(&settings) {
                Ok((mut prompt, runs_to_breakpoint)) => {
                    interrupt.get_or_init(|| prompt.debugger.session().interrupt_flag());
                    adapter = Some(Adapter::new(prompt, client.clone(), first, runs_to_breakpoint));
                    client.respond(&message, Ok(Value::Null))?;
                    client.event("initialized", Value::Null)?;
                }
                Err(error) => client.respond(&message, Err(error))?,
            },
            _ => client.respond(&message, Err("no trace is open; send a launch request first".into()))?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A setting of the launch request, as it would be typed.
fn word_of(setting: &Value) -> Option<String> {
    match setting {
        Value::Null => None,
        Value::String(text) => Some(text.clone()).filter(|text| !text.is_empty()),
        Value::Array(parts) => Some(parts.iter().filter_map(word_of).collect::<Vec<_>>().join(",")),
        other => Some(other.to_string()),
    }
}

/// Also gives whether nothing but the end of the trace has decided where it opens.
fn open(settings: &Value) -> Outcome<(Prompt, bool)> {
    let option = |name: &str| word_of(&settings[name]).map(|word| format!("--{name}={word}"));
    let options = ["launch", "device", "timeout"].into_iter().filter_map(option);
    let trace = settings["trace"].as_str().ok_or("\"trace\" must be given, as a string")?;
    let words = options.chain(["--".to_owned(), trace.to_owned()]);
    let parser = Arguments::augment_args(clap::Command::new("dap").no_binary_name(true));
    let matches = parser.try_get_matches_from(words).map_err(|error| {
        error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
    })?;
    let Arguments { replaying, launch, .. } = Arguments::from_arg_matches(&matches)?;
    let mut prompt = Prompt::open(replaying.open()?, launch.as_ref())?;

    let index =
        |name: &str| word_of(&settings[name]).map(|word| super::movement::index_of(&word)).transpose();
    let (block, thread, debugger) = (index("block")?, index("thread")?, &prompt.debugger);
    let is_chosen = launch.is_some() || block.or(thread).is_some() || settings["stopOnEntry"] == true;
    let has_failed = debugger.fault().is_some() || debugger.hang().is_some();
    prompt.arrive()?;
    if block.or(thread).is_some() {
        let block = block.unwrap_or(prompt.debugger.capture().block);
        prompt.cuda(&format!("block {block} thread {}", thread.unwrap_or(prompt.debugger.thread())))?;
    }
    Ok((prompt, !is_chosen && !has_failed))
}

impl Adapter {
    fn new(prompt: Prompt, client: Client, first: (u32, u32), runs: bool) -> Self {
        Adapter {
            prompt,
            client,
            first,
            runs_to_breakpoint: runs,
            due: None,
            listed_block: None,
            breakpoints: Default::default(),
            sources: Default::default(),
            frames: Handles::default(),
            holders: Handles::default(),
            noted: Vec::new(),
        }
    }

    /// Only a failure to write to the editor is an error.
    fn answer(&mut self, request: Request, message: &Message) -> Outcome {
        self.prompt.debugger.session().interrupt_flag().store(false, Ordering::Relaxed);
        let answer = self.handle(request, &message.command);
        self.show_printed()?;
        self.client.respond(message, answer)?;
        self.due.take().map_or(Ok(()), |due| self.carry_out(due))
    }

    fn handle(&mut self, request: Request, command: &str) -> Outcome<Value> {
        use Request::*;
        match request {
            ConfigurationDone => self.configuration_done(),
            SetBreakpoints { source, breakpoints } => {
                self.set_line_breakpoints(&source, breakpoints.unwrap_or_default())
            }
            SetFunctionBreakpoints { breakpoints } => self.set_function_breakpoints(breakpoints),
            SetInstructionBreakpoints { breakpoints } => self.set_instruction_breakpoints(breakpoints),
            DataBreakpointInfo { name, variables_reference, frame_id } => {
                self.data_breakpoint_info(&name, variables_reference, frame_id)
            }
            SetDataBreakpoints { breakpoints } => self.set_data_breakpoints(breakpoints),
            SetExceptionBreakpoints => Ok(json!({})),
            Continue(movement) => self.travel(movement, Motion::Continue, Forward),
            ReverseContinue(movement) => self.travel(movement, Motion::Continue, Reverse),
            Next(movement) => self.travel(movement, Motion::Next, Forward),
            StepBack(movement) => self.travel(movement, Motion::Next, Reverse),
            StepIn(movement) => self.travel(movement, Motion::Step, Forward),
            StepOut(movement) => self.travel(movement, Motion::Finish, Forward),
            Restart => self.restart(),
            // `listen` has interrupted the movement, which has reported its stop.
            Pause => Ok(Value::Null),
            ExceptionInfo { thread_id } => self.exception_info(thread_id),
            Threads => self.threads(),
            StackTrace { thread_id, start_frame, levels } => {
                self.stack_trace(thread_id, start_frame.unwrap_or(0), levels)
            }
            Source { source, source_reference } => {
                self.source_text(source.and_then(|it| it.source_reference).or(source_reference))
            }
            Scopes { frame_id } => self.scopes(frame_id),
            Variables(page) => self.variables(page),
            Evaluate { expression, frame_id, context, format } => {
                self.evaluate(expression.trim(), frame_id, context.as_deref() == Some("repl"), format)
            }
            ReadMemory { memory_reference, offset, count } => {
                self.read_memory(requests::address(&memory_reference, offset)?, count)
            }
            Disassemble { memory_reference, offset, instruction_offset, instruction_count } => {
                let base = requests::address(&memory_reference, offset)?;
                self.disassemble(base, instruction_offset.unwrap_or(0), instruction_count)
            }
            Initialize { .. } | Launch(_) | Disconnect | Other => {
                Err(format!("rewarp does not take a \"{command}\" request here").into())
            }
        }
    }

    fn show_printed(&mut self) -> io::Result<()> {
        self.client.output(&take_console())
    }

    /// Each is said once at a stop.
    fn note(&mut self, caveats: Vec<Caveat>) -> Outcome {
        for caveat in caveats {
            if !self.noted.contains(&caveat) {
                super::output::note(self.noted.push_mut(caveat))?;
            }
        }
        Ok(())
    }
}
