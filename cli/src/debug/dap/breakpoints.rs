//! Breakpoints. Each request gives a whole group of them, which replaces that group's last.

use std::collections::HashMap;

use rewarp_debugger::{Error, Format, StopConditions, Target, WatchKind};
use serde_json::{Value, json};

use super::memory::target_at;
use super::requests::{Source, Wanted, address};
use super::stack::View;
use super::{Adapter, Outcome, wire};
use crate::debug::number_of;
use crate::output::text::plain;

#[derive(PartialEq, Eq, Hash)]
enum Group {
    Lines(String),
    Functions,
    Instructions,
    Data,
}

/// Something that the editor has been offered to watch.
#[derive(Clone)]
struct Datum {
    view: View,
    expression: String,
    is_in_memory: bool,
}

#[derive(Default)]
pub struct Breakpoints {
    /// Each as the editor asked for it, with the answer that it got.
    groups: HashMap<Group, Vec<(Wanted, Value)>>,
    data: wire::Handles<Datum>,
}

/// A hit condition is the number of the first hit that stops.
fn terms_of(wanted: &Wanted) -> Outcome<StopConditions> {
    let [condition, hits] =
        [&wanted.condition, &wanted.hit_condition].map(|it| it.as_deref().unwrap_or_default().trim());
    let first_hit: u64 = number_of(hits, 1)?;
    let condition = (!condition.is_empty()).then(|| condition.to_owned());
    Ok(StopConditions { condition, ignore: first_hit.saturating_sub(1), ..StopConditions::default() })
}

fn number_in(answer: &Value) -> Option<u32> {
    answer["id"].as_u64().map(|number| number as u32)
}

impl Adapter {
    /// One that is asked for again stays as it is, with its hits and with the frame that it was made in.
    fn replace(
        &mut self,
        group: Group,
        all: Vec<Wanted>,
        set: impl Fn(&mut Self, &Wanted, StopConditions) -> Outcome<u32>,
    ) -> Outcome<Value> {
        let (mut old, mut new) = (self.breakpoints.groups.remove(&group).unwrap_or_default(), Vec::new());
        // The console's `delete` may have taken some.
        let existing = self.prompt.debugger.breakpoints();
        old.retain(|(_, answer)| existing.iter().any(|it| Some(it.number) == number_in(answer)));
        for wanted in all {
            let answer = match old.iter().position(|(known, _)| *known == wanted) {
                Some(index) => old.swap_remove(index).1,
                None => match terms_of(&wanted).and_then(|terms| set(self, &wanted, terms)) {
                    Ok(number) => json!({ "id": number, "verified": true, "line": self.line_of(number) }),
                    Err(error) => {
                        json!({ "verified": false, "line": wanted.line, "message": plain(&error.to_string()) })
                    }
                },
            };
            new.push((wanted, answer));
        }
        let answers: Vec<_> = new.iter().map(|(_, answer)| answer.clone()).collect();
        self.breakpoints.groups.insert(group, new);
        let mut unwanted = old.iter().filter_map(|(_, answer)| number_in(answer));
        unwanted.try_for_each(|number| self.prompt.debugger.delete_breakpoint(number))?;
        Ok(json!({ "breakpoints": answers }))
    }

    fn line_of(&self, breakpoint: u32) -> Option<u32> {
        match self.prompt.debugger.breakpoints().iter().find(|it| it.number == breakpoint)?.target {
            Target::Line { number, .. } => Some(self.editors_line(number)),
            _ => None,
        }
    }

    fn set(&mut self, target: Target, terms: StopConditions) -> Outcome<u32> {
        Ok(self.prompt.debugger.set_breakpoint(target, terms)?.number)
    }

    /// The program may have been built in another folder, so it takes the longest end of the path that fits.
    pub(super) fn set_line_breakpoints(&mut self, source: &Source, all: Vec<Wanted>) -> Outcome<Value> {
        let path = self.path_of(source)?;
        let group = source.path.as_deref().unwrap_or(&path).to_owned();
        self.replace(Group::Lines(group), all, |it, wanted, terms| {
            let line = wanted.line.ok_or("\"line\" must be given")?.saturating_add((1 - it.first.0).into());
            let mut end = path.as_str();
            loop {
                match (it.prompt.debugger.find_target(&format!("{end}:{line}")), end.split_once('/')) {
                    (Err(Error::NoSuchFile(_) | Error::NoLines), Some((_, shorter))) => end = shorter,
                    (target, _) => return it.set(target?, terms),
                }
            }
        })
    }

    pub(super) fn set_function_breakpoints(&mut self, all: Vec<Wanted>) -> Outcome<Value> {
        self.replace(Group::Functions, all, |it, wanted, terms| {
            let target = it.prompt.debugger.find_target(wanted.name.trim())?;
            it.set(target, terms)
        })
    }

    pub(super) fn set_instruction_breakpoints(&mut self, all: Vec<Wanted>) -> Outcome<Value> {
        self.replace(Group::Instructions, all, |it, wanted, terms| {
            it.set(
                target_at(&it.prompt.debugger, address(&wanted.instruction_reference, wanted.offset)?)?,
                terms,
            )
        })
    }

    /// For a variable of a holder, or else for an expression.
    fn datum(&mut self, name: &str, holder: Option<u64>, frame: Option<u64>) -> Outcome<Datum> {
        let (view, item) = match holder.filter(|&reference| reference > 0) {
            Some(reference) => {
                let (view, contents) = self.holders.get(reference)?;
                let index = name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')?.parse().ok());
                let (start, count) = index.map_or((0, super::variables::MAX_PARTS), |index| (index, 1));
                let items =
                    self.look(view, |debugger| contents.items(debugger, start, count, Format::Natural))?;
                (view, items.all.into_iter().find(|item| plain(&item.name) == name))
            }
            None => {
                let view = self.view(frame)?;
                (view, self.look(view, |debugger| debugger.expression_item(name, Format::Natural))?.all.pop())
            }
        };
        let item = item.ok_or_else(|| format!("there is no \"{name}\" here"))?;
        let expression = item.expression.ok_or("no expression names it")?;
        Ok(Datum { view, expression, is_in_memory: item.address.is_some() })
    }

    pub(super) fn data_breakpoint_info(
        &mut self,
        name: &str,
        holder: Option<u64>,
        frame: Option<u64>,
    ) -> Outcome<Value> {
        Ok(match self.datum(name, holder, frame) {
            Ok(datum) => json!({
                "description": plain(&datum.expression),
                "accessTypes": if datum.is_in_memory { json!(["write", "read", "readWrite"]) } else { json!(["write"]) },
                "dataId": self.breakpoints.data.add(datum).to_string(),
            }),
            Err(error) => json!({ "dataId": null, "description": plain(&error.to_string()) }),
        })
    }

    pub(super) fn set_data_breakpoints(&mut self, all: Vec<Wanted>) -> Outcome<Value> {
        self.replace(Group::Data, all, |it, wanted, terms| {
            let datum = it.breakpoints.data.get(number_of(&wanted.data_id, 0)?)?;
            let kind = match wanted.access_type.as_deref() {
                Some("read") => WatchKind::Read,
                Some("readWrite") => WatchKind::Access,
                _ => WatchKind::Change,
            };
            it.look(datum.view, |debugger| {
                Ok(debugger.add_watchpoint(&datum.expression, kind, datum.is_in_memory, terms)?.number)
            })
        })
    }
}
