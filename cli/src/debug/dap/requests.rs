//! The requests that rewarp takes, with those of their arguments that it uses.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::Outcome;

#[derive(Deserialize)]
pub struct Message {
    pub seq: u64,
    pub command: String,
    arguments: Option<Map<String, Value>>,
}

impl Message {
    pub fn request(&self) -> Outcome<Request> {
        let mut fields = self.arguments.clone().unwrap_or_default();
        fields.insert("command".into(), self.command.clone().into());
        let complaint = |error| format!("the arguments of \"{}\" are wrong: {error}", self.command);
        Ok(Request::deserialize(fields).map_err(complaint)?)
    }
}

#[derive(Deserialize)]
#[serde(tag = "command", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Request {
    Initialize {
        lines_start_at1: Option<bool>,
        columns_start_at1: Option<bool>,
    },
    /// Its settings are read as the command line's words.
    #[serde(alias = "attach")]
    Launch(Value),
    Disconnect,
    ConfigurationDone,
    SetBreakpoints {
        source: Source,
        breakpoints: Option<Vec<Wanted>>,
    },
    SetFunctionBreakpoints {
        breakpoints: Vec<Wanted>,
    },
    SetInstructionBreakpoints {
        breakpoints: Vec<Wanted>,
    },
    DataBreakpointInfo {
        name: String,
        variables_reference: Option<u64>,
        frame_id: Option<u64>,
    },
    SetDataBreakpoints {
        breakpoints: Vec<Wanted>,
    },
    SetExceptionBreakpoints,
    Continue(Movement),
    ReverseContinue(Movement),
    Next(Movement),
    StepBack(Movement),
    StepIn(Movement),
    StepOut(Movement),
    Restart,
    Pause,
    ExceptionInfo {
        thread_id: u64,
    },
    Threads,
    StackTrace {
        thread_id: u64,
        start_frame: Option<usize>,
        levels: Option<usize>,
    },
    Source {
        source: Option<Source>,
        source_reference: Option<u64>,
    },
    Scopes {
        frame_id: u64,
    },
    Variables(Page),
    Evaluate {
        expression: String,
        frame_id: Option<u64>,
        context: Option<String>,
        format: Option<ValueFormat>,
    },
    ReadMemory {
        memory_reference: String,
        offset: Option<i64>,
        count: u64,
    },
    Disassemble {
        memory_reference: String,
        offset: Option<i64>,
        instruction_offset: Option<i64>,
        instruction_count: u64,
    },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Source {
    pub name: Option<String>,
    pub path: Option<String>,
    pub source_reference: Option<u64>,
}

/// A breakpoint of any kind. It has the fields of its kind.
#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Wanted {
    pub condition: Option<String>,
    pub hit_condition: Option<String>,
    pub line: Option<u64>,
    pub name: String,
    pub instruction_reference: String,
    pub offset: Option<i64>,
    pub data_id: String,
    pub access_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Movement {
    pub thread_id: u64,
    pub granularity: Option<String>,
}

/// Some of a holder's variables.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Page {
    pub variables_reference: u64,
    pub filter: Option<String>,
    pub start: Option<u64>,
    pub count: Option<u64>,
    pub format: Option<ValueFormat>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct ValueFormat {
    pub hex: Option<bool>,
}

pub fn address(reference: &str, offset: Option<i64>) -> Outcome<u64> {
    let base =
        reference.strip_prefix("0x").map_or(reference.parse(), |digits| u64::from_str_radix(digits, 16));
    let base = base.map_err(|_| format!("\"{reference}\" is not an address"))?;
    Ok(base.wrapping_add_signed(offset.unwrap_or(0)))
}
