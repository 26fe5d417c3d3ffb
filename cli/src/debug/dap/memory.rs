//! Memory and disassembly.
//!
//! A history has no addresses for code, so the editor is given made-up ones: the kernel's number from 1 in the
//! high half, and the instruction's index in the low half. Its real offset is shown beside it.

use base64::prelude::{BASE64_STANDARD, Engine};
use rewarp_debugger::{Debugger, SourceLine, Target};
use rewarp_image::debug::{SourceFile, short_name};
use rewarp_trace::Span;
use rewarp_trace::history::Instruction;
use serde_json::{Value, json};

use super::{Adapter, Outcome};
use crate::output::text::plain;

const MAX_BYTES: u64 = 1 << 20;
const MAX_INSTRUCTIONS: u64 = 1 << 16;
const INSTRUCTION_BYTES: u64 = 16;

pub type Line = (SourceFile, u32);

pub fn owned(line: SourceLine) -> Line {
    (line.file.clone(), line.number)
}

fn code_start(debugger: &Debugger) -> u64 {
    (u64::from(debugger.launch().kernel.0) + 1) << 32
}

pub fn address_of(debugger: &Debugger, instruction: &Instruction) -> Option<u64> {
    let index = debugger.capture().history.code.instructions.iter().position(|it| it == instruction)?;
    Some(code_start(debugger) + index as u64 * INSTRUCTION_BYTES)
}

fn instruction_at(debugger: &Debugger, address: u64) -> Option<(usize, &Instruction)> {
    let index = (address.checked_sub(code_start(debugger))? / INSTRUCTION_BYTES) as usize;
    Some((index, debugger.capture().history.code.instructions.get(index)?))
}

pub fn target_at(debugger: &Debugger, address: u64) -> Outcome<Target> {
    let (_, it) = instruction_at(debugger, address).ok_or("this launch's code has no such instruction")?;
    let container = debugger.capture().history.code.functions[it.function as usize].container.clone();
    Ok(Target::Instruction { container, offset: it.offset })
}

impl Adapter {
    pub(super) fn read_memory(&mut self, start: u64, count: u64) -> Outcome<Value> {
        let (bytes, caveats) = self.prompt.debugger.read_memory(Span::new(start, count.min(MAX_BYTES)));
        self.note(caveats)?;
        let known: Vec<_> = bytes.iter().map_while(|&byte| byte).collect();
        Ok(json!({
            "address": format!("{start:#x}"),
            "data": BASE64_STANDARD.encode(&known),
            "unreadableBytes": bytes[known.len()..].iter().take_while(|byte| byte.is_none()).count(),
        }))
    }

    /// It gives just as many instructions as were asked for, so some may be fillers.
    pub(super) fn disassemble(&mut self, base: u64, skipped: i64, count: u64) -> Outcome<Value> {
        if count > MAX_INSTRUCTIONS {
            return Err(format!("at most {MAX_INSTRUCTIONS} instructions are given at once").into());
        }
        let instructions = (0..count).map(|number| {
            let steps = number.wrapping_add_signed(skipped);
            self.describe_instruction(base.wrapping_add(steps.wrapping_mul(INSTRUCTION_BYTES)))
        });
        Ok(json!({ "instructions": instructions.collect::<Vec<_>>() }))
    }

    fn describe_instruction(&mut self, address: u64) -> Value {
        let (debugger, shown) = (&self.prompt.debugger, format!("{address:#x}"));
        let Some((index, instruction)) = instruction_at(debugger, address) else {
            return json!({ "address": shown, "instruction": "", "presentationHint": "invalid" });
        };
        let function = &debugger.capture().history.code.functions[instruction.function as usize];
        let mut described = json!({
            "address": shown,
            "instruction": format!("{:#06x}  {}", instruction.offset, plain(&instruction.text)),
            "symbol": plain(&short_name(&function.name)),
        });
        if let Some((file, number)) = debugger.line_of(index).map(owned) {
            described["location"] = self.describe_source(&file);
            described["line"] = self.editors_line(number).into();
        }
        described
    }
}
