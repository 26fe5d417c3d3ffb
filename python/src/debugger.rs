//! Moving through a launch, and looking around in it.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rewarp::views::plain;
use rewarp_debugger::{self as debugger, Direction, Format, Frame, Motion, Stop, StopConditions, WatchKind};
use rewarp_trace::history::{End, Fidelity, Outcome};
use serde_json::{Value, json};

use crate::errors::Result;
use crate::objects::{Index, Number, Tree, dim3, index, trust};
use crate::runner::Runner;

#[pyclass(frozen, module = "rewarp._native")]
pub struct Debugger(pub Arc<Runner>);

impl Debugger {
    fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut debugger::Debugger) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        self.0.run(py, "debug", |opened| work(opened.debugger()?))
    }
}

fn texts(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().map(|it| plain(&it.to_string())).collect()
}

fn frame(frame: &Frame) -> Value {
    json!({
        "function": frame.function,
        "file": frame.line.map(|it| &it.file.path),
        "line": frame.line.map(|it| it.number),
        "instruction": frame.instruction.text,
        "offset": frame.instruction.offset,
    })
}

/// A history is of a run with probes, which is no better than a guess if it differs from the plain one.
fn trust_of_history(debugger: &mut debugger::Debugger) -> Value {
    let launch = debugger.capture().launch;
    let doubt = debugger.session().fault_doubt(launch).map(|why| format!("the launch is not certain: {why}"));
    let capture = debugger.capture();
    trust(&match (&capture.fidelity, &capture.outcome, doubt) {
        (diverged @ Fidelity::Diverged(_), ..) => diverged.clone(),
        (_, Outcome::Differs(how), _) => {
            Fidelity::Replayed(format!("the probed run differs from the plain run ({how})"))
        }
        (.., Some(doubt)) => Fidelity::Replayed(doubt),
        (fidelity, ..) => fidelity.clone(),
    })
}

fn stop(debugger: &mut debugger::Debugger, stop: Stop) -> Tree {
    let (reason, breakpoint) = match (stop, debugger.end()) {
        (Stop::Breakpoint(number), _) => ("breakpoint", Some(number)),
        (Stop::Watchpoint(number), _) => ("watchpoint", Some(number)),
        (Stop::LeftScope(number), _) => ("left_scope", Some(number)),
        (Stop::Start, _) => ("start", None),
        (_, Some(End::Faulted(_))) => ("fault", None),
        (Stop::End, _) => ("end", None),
        (Stop::Arrived, _) => ("arrived", None),
    };
    let (at, trust) = (debugger.position(), trust_of_history(debugger));
    let mut notes = texts(debugger.take_notices());
    if matches!(debugger.end(), Some(End::LogFull | End::TimedOut)) {
        notes.push("the history ends here, but the thread went on".into());
    }
    notes.extend(texts(
        debugger.debug_info_error().map(|why| format!("there are no lines or variables, as {why}")),
    ));
    Tree(json!({
        "reason": reason, "breakpoint": breakpoint, "launch": at.launch, "label": debugger.label(),
        "block": index(at.block), "thread": index(at.thread), "step": at.step,
        "frame": frame(&debugger.selected_frame()), "trust": trust, "notes": notes,
    }))
}

fn conditions(condition: Option<String>, block: Option<Index>, thread: Option<Index>) -> StopConditions {
    StopConditions { condition, block: block.map(dim3), thread: thread.map(dim3), ..Default::default() }
}

#[pymethods]
impl Debugger {
    fn position(&self, py: Python<'_>) -> PyResult<Tree> {
        self.run(py, |debugger| Ok(stop(debugger, Stop::Arrived)))
    }

    fn travel(&self, py: Python<'_>, motion: &str, reverse: bool, count: u64) -> PyResult<Tree> {
        let motion = match motion {
            "step" => Motion::Step,
            "next" => Motion::Next,
            "stepi" => Motion::StepInstruction,
            "finish" => Motion::Finish,
            "continue" => Motion::Continue,
            _ => return Err(PyValueError::new_err(format!("there is no motion {motion:?}"))),
        };
        let direction = if reverse { Direction::Reverse } else { Direction::Forward };
        self.run(py, move |debugger| {
            let reason = debugger.travel(motion, direction, count)?;
            Ok(stop(debugger, reason))
        })
    }

    fn focus(&self, py: Python<'_>, block: Option<Index>, thread: Option<Index>) -> PyResult<Tree> {
        self.run(py, move |debugger| {
            let at = debugger.position();
            debugger.go_to_thread(block.map_or(at.block, dim3), thread.map_or(at.thread, dim3))?;
            Ok(stop(debugger, Stop::Arrived))
        })
    }

    fn go_to(&self, py: Python<'_>, launch: u64, block: Index, thread: Index, step: u64) -> PyResult<Tree> {
        self.run(py, move |debugger| {
            debugger.go_to_step(launch, (dim3(block), dim3(thread)), step)?;
            Ok(stop(debugger, Stop::Arrived))
        })
    }

    fn add_breakpoint(
        &self,
        py: Python<'_>,
        location: String,
        condition: Option<String>,
        block: Option<Index>,
        thread: Option<Index>,
    ) -> PyResult<u32> {
        self.run(py, move |debugger| {
            let target = debugger.find_target(&location)?;
            Ok(debugger.set_breakpoint(target, conditions(condition, block, thread))?.number)
        })
    }

    fn add_watchpoint(
        &self,
        py: Python<'_>,
        expression: String,
        kind: &str,
        condition: Option<String>,
    ) -> PyResult<u32> {
        let kind = match kind {
            "change" => WatchKind::Change,
            "read" => WatchKind::Read,
            "access" => WatchKind::Access,
            _ => return Err(PyValueError::new_err(format!("{kind:?} is not 'change', 'read' or 'access'"))),
        };
        self.run(py, move |debugger| {
            Ok(debugger.add_watchpoint(&expression, kind, false, conditions(condition, None, None))?.number)
        })
    }

    fn delete(&self, py: Python<'_>, number: u32) -> PyResult<()> {
        self.run(py, move |debugger| Ok(debugger.delete_breakpoint(number)?))
    }

    fn backtrace(&self, py: Python<'_>) -> PyResult<Tree> {
        self.run(py, |debugger| {
            let frames = (0..debugger.frame_count()).map(|number| Ok(frame(&debugger.frame(number)?)));
            frames.collect::<Result<_>>().map(Tree)
        })
    }

    fn select_frame(&self, py: Python<'_>, number: usize) -> PyResult<()> {
        self.run(py, move |debugger| Ok(debugger.select_frame(number)?))
    }

    fn evaluate(&self, py: Python<'_>, expression: String) -> PyResult<(Option<Number>, Tree)> {
        self.run(py, move |debugger| {
            let (text, caveats) = debugger.peek(&expression, Format::Natural)?;
            let fields = json!({ "text": plain(&text), "caveats": texts(caveats), "trust": trust_of_history(debugger) });
            Ok((debugger.numeric(&expression)?.map(Number), Tree(fields)))
        })
    }

    /// The names of the selected frame's arguments and locals.
    fn names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.run(py, |debugger| {
            let frame = debugger.selected_frame().number;
            let all = [debugger.arguments(frame)?.values, debugger.locals(frame)?.values].concat();
            Ok(all.into_iter().map(|(name, _)| name).collect())
        })
    }
}
