//! Scopes, variables and expressions.

use std::rc::Rc;

use rewarp_debugger::{Debugger, Error, Format, Item, Items, Parts};
use serde_json::{Value, json};

use super::requests::{Page, ValueFormat};
use super::stack::View;
use super::{Adapter, Outcome};
use crate::debug::commands;
use crate::output::text::plain;

/// An editor that does not ask for an array page by page gets only its start.
pub const MAX_PARTS: u64 = 1000;

/// Something that the editor can open.
pub type Holder = (View, Contents);

#[derive(Clone)]
pub enum Contents {
    Arguments,
    Locals,
    Registers,
    Parts(Rc<Item>),
}

fn format_of(format: Option<ValueFormat>) -> Format {
    if format.and_then(|it| it.hex) == Some(true) { Format::Hexadecimal } else { Format::Natural }
}

/// A line among variables that is none.
fn remark(name: &str, text: &str) -> Value {
    json!({ "name": name, "value": text, "variablesReference": 0, "presentationHint": { "kind": "virtual" } })
}

impl Contents {
    /// From number `start`, for an array.
    pub fn items(
        &self,
        debugger: &mut Debugger,
        start: u64,
        count: u64,
        format: Format,
    ) -> Result<Items, Error> {
        match self {
            Contents::Arguments => debugger.frame_items(true, format),
            Contents::Locals => debugger.frame_items(false, format),
            Contents::Parts(whole) => debugger.parts_of(whole, start..start.saturating_add(count), format),
            Contents::Registers => {
                let names: Vec<_> = debugger.registers().iter().map(|it| format!("${}", it.name)).collect();
                let items = names.iter().filter_map(|name| debugger.expression_item(name, format).ok());
                Ok(Items { all: items.flat_map(|items| items.all).collect(), caveats: Vec::new() })
            }
        }
    }
}

impl Adapter {
    pub(super) fn scopes(&mut self, frame: u64) -> Outcome<Value> {
        let view = self.frames.get(frame)?;
        let all = [
            ("Locals", Contents::Locals),
            ("Arguments", Contents::Arguments),
            ("Registers", Contents::Registers),
        ];
        let scopes = all.into_iter().filter(|_| view.frame.is_some()).map(|(name, contents)| {
            json!({
                "name": name,
                "presentationHint": name.to_lowercase(),
                "expensive": matches!(contents, Contents::Registers),
                "variablesReference": self.holders.add((view, contents)),
            })
        });
        Ok(json!({ "scopes": scopes.collect::<Vec<_>>() }))
    }

    pub(super) fn variables(&mut self, page: Page) -> Outcome<Value> {
        let (view, contents) = self.holders.get(page.variables_reference)?;
        let elements = match &contents {
            Contents::Parts(whole) if let Parts::Elements(count) = whole.parts => Some(count),
            _ => None,
        };
        if page.filter.as_deref() == Some(if elements.is_some() { "named" } else { "indexed" }) {
            return Ok(json!({ "variables": [] }));
        }
        let start = page.start.unwrap_or(0);
        let wanted = page.count.filter(|&count| count > 0).unwrap_or(u64::MAX);
        let read =
            |debugger: &mut _| contents.items(debugger, start, wanted.min(MAX_PARTS), format_of(page.format));
        let mut variables = match self.look(view, read) {
            Err(error) if matches!(error.downcast_ref(), Some(Error::NoVariables)) => {
                vec![remark("(none)", "this code has no information on variables; build it with -G")]
            }
            items => self.describe(view, items?)?,
        };
        if elements.is_some_and(|count| count.saturating_sub(start).min(wanted) > MAX_PARTS) {
            variables.push(remark("...", "evaluate ARRAY[FIRST]@COUNT for more"));
        }
        Ok(json!({ "variables": variables }))
    }

    fn describe(&mut self, view: View, Items { all, caveats }: Items) -> Outcome<Vec<Value>> {
        self.note(caveats)?;
        let debugger = &self.prompt.debugger;
        // Memory is read in the thread that is in focus, whose local memory is its own.
        let (local, is_focus) = (debugger.capture().history.windows.local, view.thread == debugger.thread());
        let variables = all.into_iter().map(|item| {
            let address =
                item.target.or(item.address).filter(|&address| is_focus || !local.contains(address));
            let mut variable = json!({
                "name": plain(&item.name),
                "value": plain(&item.text),
                "type": plain(&item.type_name),
                "evaluateName": item.expression,
                "memoryReference": address.map(|address| format!("{address:#x}")),
                "variablesReference": 0,
            });
            if let Parts::Elements(count) = item.parts {
                variable["indexedVariables"] = count.min(i32::MAX as u64).into();
            }
            if item.parts != Parts::None {
                variable["variablesReference"] =
                    self.holders.add((view, Contents::Parts(item.into()))).into();
            }
            variable
        });
        Ok(variables.collect())
    }

    /// In the debug console, a line that has no value as an expression may be a command of the prompt. One letter
    /// alone is not, since `d` or `q` is more likely a variable that is out of scope.
    pub(super) fn evaluate(
        &mut self,
        text: &str,
        frame: Option<u64>,
        is_console: bool,
        format: Option<ValueFormat>,
    ) -> Outcome<Value> {
        let view = self.view(frame)?;
        match self.look(view, |debugger| debugger.expression_item(text, format_of(format))) {
            Err(_) if is_console && text.len() > 1 && commands::find(text).is_ok() => {
                Ok(json!({ "result": self.command(text, view)?, "variablesReference": 0 }))
            }
            items => {
                let mut variable = self.describe(view, items?)?.swap_remove(0);
                variable["result"] = variable["value"].take();
                (variable["name"], variable["evaluateName"]) = (Value::Null, Value::Null);
                Ok(variable)
            }
        }
    }
}
