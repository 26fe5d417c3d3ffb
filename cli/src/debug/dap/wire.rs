//! The protocol's messages: JSON, each behind a header that gives its length.

use std::io::{self, BufRead, Read, Write};
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::{Value, json};

use super::Outcome;
use super::requests::Message;
use crate::output::text::plain;

const MAX_HEADER_LINE: u64 = 1 << 10;
const MAX_MESSAGE: usize = 16 << 20;

/// `None` at the end of the input.
pub fn read_message(input: &mut impl BufRead) -> io::Result<Option<Message>> {
    let mut length = None;
    loop {
        let mut line = String::new();
        if input.take(MAX_HEADER_LINE).read_line(&mut line)? == 0 {
            return Ok(None);
        }
        match (line.trim().split_once(':'), length) {
            (Some((name, value)), _) if name.eq_ignore_ascii_case("Content-Length") => {
                let stated = value.trim().parse().ok().filter(|&length| length <= MAX_MESSAGE);
                let complaint = || format!("a message's length must be at most {MAX_MESSAGE}, not{value}");
                length = Some(stated.ok_or_else(|| io::Error::other(complaint()))?);
            }
            (Some((name, _)), _) if !name.starts_with('{') => {}
            (None, None) if line.trim().is_empty() => {}
            (None, Some(length)) if line.trim().is_empty() => {
                let mut body = vec![0; length];
                input.read_exact(&mut body)?;
                return Ok(Some(serde_json::from_slice(&body)?));
            }
            _ => return Err(io::Error::other(format!("expected Content-Length, found \"{}\"", line.trim()))),
        }
    }
}

/// The editor, with the number of messages that it has been sent.
#[derive(Clone, Default)]
pub struct Client(Arc<Mutex<u64>>);

/// The protocol leaves out a field that has no value.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, field| !field.is_null() || name == "dataId");
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

impl Client {
    fn send(&self, mut message: Value) -> io::Result<()> {
        let mut sent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *sent += 1;
        message["seq"] = json!(*sent);
        drop_nulls(&mut message);
        let text = message.to_string();
        let mut output = io::stdout().lock();
        write!(output, "Content-Length: {}\r\n\r\n{text}", text.len())?;
        output.flush()
    }

    pub fn respond(&self, request: &Message, answer: Outcome<Value>) -> io::Result<()> {
        let message = answer.as_ref().err().map(|error| plain(&error.to_string()));
        self.send(json!({
            "type": "response",
            "request_seq": request.seq,
            "command": request.command,
            "success": answer.is_ok(),
            "message": message,
            "body": answer.unwrap_or_else(|_| json!({})),
        }))
    }

    pub fn event(&self, name: &str, body: Value) -> io::Result<()> {
        self.send(json!({ "type": "event", "event": name, "body": body }))
    }

    /// Whole lines, for the debug console.
    pub fn output(&self, text: &str) -> io::Result<()> {
        match text {
            "" => Ok(()),
            _ => self.event("output", json!({ "category": "console", "output": text })),
        }
    }
}

/// Things that the editor knows by numbers from 1. No number is used twice, so a stale one finds nothing.
pub struct Handles<T> {
    forgotten: u64,
    all: Vec<T>,
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Handles { forgotten: 0, all: Vec::new() }
    }
}

impl<T: Clone> Handles<T> {
    pub fn add(&mut self, thing: T) -> u64 {
        self.all.push(thing);
        self.forgotten + self.all.len() as u64
    }

    pub fn get(&self, number: u64) -> Outcome<T> {
        let thing = number.checked_sub(self.forgotten + 1).and_then(|index| self.all.get(index as usize));
        Ok(thing.cloned().ok_or_else(|| format!("there is no reference {number} at this stop"))?)
    }

    pub fn forget(&mut self) {
        self.forgotten += self.all.drain(..).len() as u64;
    }
}
