//! The questions that can be asked of a whole trace.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rewarp::views;
use rewarp_analysis::check::check;
use rewarp_analysis::diff::{Both, Options, diff};
use rewarp_analysis::explain::{Numeral, explain};
use rewarp_replayer::{Budget, DeviceKind, LaunchSpec};
use serde_json::json;

use crate::debugger::Debugger;
use crate::errors::Failure;
use crate::launches::{self, Batch, Filter};
use crate::memory::{self, Argument, Bytes};
use crate::objects::{Tree, answer};
use crate::opened::Settings;
use crate::runner::Runner;

#[pyclass(frozen, module = "rewarp._native")]
pub struct Trace(Arc<Runner>);

fn duration(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    let convert = |seconds| {
        let duration = Duration::try_from_secs_f64(seconds).ok().filter(|it| !it.is_zero());
        duration
            .ok_or_else(|| PyValueError::new_err(format!("{seconds} is not a positive number of seconds")))
    };
    seconds.map(convert).transpose()
}

#[pymethods]
impl Trace {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        device: Option<&str>,
        timeout: Option<f64>,
        listener: Py<PyAny>,
    ) -> PyResult<Self> {
        let device = match device {
            None => None,
            Some("gpu") => Some(DeviceKind::Gpu),
            Some("cpu") => Some(DeviceKind::Cpu),
            Some(other) => {
                return Err(PyValueError::new_err(format!("the device is 'gpu' or 'cpu', not {other:?}")));
            }
        };
        let settings = Settings { path, device, timeout: duration(timeout)? };
        Ok(Trace(Runner::start(py, settings, listener)?.into()))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py)
    }

    fn summary(&self, py: Python<'_>) -> PyResult<Tree> {
        self.0.run(py, "open", |opened| {
            let trace = opened.session()?.trace();
            let catalog = trace.catalog();
            Ok(Tree(json!({
                "launches": [trace.start().launch, catalog.end.launch],
                "replayable": Vec::from_iter(trace.stretches().map(|it| [it.start.launch, it.end.launch])),
                "ending": views::plain(&views::ending(catalog.ending.as_ref())),
            })))
        })
    }

    fn resolve(&self, py: Python<'_>, launch: &str) -> PyResult<u64> {
        let launch: LaunchSpec = launch.parse().map_err(Failure::from)?;
        self.0.run(py, "find the launch", move |opened| Ok(opened.session()?.resolve(&launch)?))
    }

    fn launches(&self, py: Python<'_>, first: u64, end: u64, filter: Filter) -> PyResult<Batch> {
        self.0.run(py, "list launches", move |opened| {
            launches::list(opened.session()?.trace(), first..end, &filter)
        })
    }

    fn arguments(&self, py: Python<'_>, launch: u64) -> PyResult<Vec<Argument>> {
        self.0.run(py, "read the launch", move |opened| memory::arguments(opened.session()?, launch))
    }

    fn pointers(&self, py: Python<'_>, launch: u64) -> PyResult<Vec<u64>> {
        self.0.run(py, "read the launch", move |opened| memory::pointers(opened.session()?, launch))
    }

    fn buffers(&self, py: Python<'_>, launch: u64, after: bool) -> PyResult<Tree> {
        self.0.run(py, "list buffers", move |opened| memory::buffers(opened.session()?, launch, after))
    }

    fn tensors(&self, py: Python<'_>, launch: u64, are_given: bool) -> PyResult<Tree> {
        self.0.run(py, "list tensors", move |opened| memory::tensors(opened.session()?, launch, are_given))
    }

    fn read(
        &self,
        py: Python<'_>,
        launch: u64,
        after: bool,
        address: u64,
        len: Option<u64>,
    ) -> PyResult<(Bytes, Tree)> {
        self.0.run(py, "read", move |opened| memory::read(opened.session()?, (launch, after), address, len))
    }

    fn explain(&self, py: Python<'_>, value: Option<&str>) -> PyResult<(String, Tree)> {
        let parse =
            |text: &str| text.parse().map_err(|why| PyValueError::new_err(format!("{text:?}: {why}")));
        let value: Option<Numeral> = value.map(parse).transpose()?;
        self.0.run(py, "explain", move |opened| {
            let session = opened.new_session()?;
            let trace = session.trace().reopen()?;
            Ok(answer(views::explained(&trace, &explain(session, value.as_ref())?)?))
        })
    }

    fn check(&self, py: Python<'_>, launch: Option<u64>, seconds: Option<f64>) -> PyResult<(String, Tree)> {
        let time = duration(seconds)?;
        self.0.run(py, "check", move |opened| {
            let mut session = opened.new_session()?;
            let budget = time.map_or(session.budget(rewarp_races::USUAL_WORK), Budget::of_time);
            let checked = check(&mut session, launch, budget)?;
            Ok(answer(views::checked(&session, &checked)?))
        })
    }

    fn diff(
        &self,
        py: Python<'_>,
        other: &Trace,
        tolerance: Option<f64>,
        seconds: Option<f64>,
    ) -> PyResult<(String, Tree)> {
        if let Some(wrong) = tolerance.filter(|it| !it.is_finite() || *it < 0.0) {
            return Err(PyValueError::new_err(format!("a tolerance is a share such as 1e-5, not {wrong}")));
        }
        let options = Options { tolerance, growth: false, time: duration(seconds)? };
        let other = other.0.run(py, "diff", |opened| opened.lend())?;
        self.0.run(py, "diff", move |opened| {
            let (mut a, mut b) = (opened.new_session()?, opened.session_of(other)?);
            let found = diff(&mut a, &mut b, options)?;
            let traces = Both { a: a.trace(), b: b.trace() };
            Ok(answer((
                views::diff_lines(traces, &found, tolerance, true),
                views::diff_json(traces, &found, tolerance),
            )))
        })
    }

    fn debug(&self, py: Python<'_>, launch: Option<u64>) -> PyResult<Debugger> {
        let launch = launch.map(LaunchSpec::Number);
        self.0.run(py, "debug", move |opened| opened.debug(launch.as_ref()))?;
        Ok(Debugger(self.0.clone()))
    }
}
