//! Results as Python's own dictionaries, lists and numbers.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use rewarp::views::{Line, fidelity, plain};
use rewarp_debugger::Numeric;
use rewarp_trace::Dim3;
use rewarp_trace::history::Fidelity;
use serde_json::{Value, json};

pub struct Tree(pub Value);

impl<'py> IntoPyObject<'py> for Tree {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0 {
            Value::Null => py.None().into_bound_py_any(py),
            Value::Bool(truth) => truth.into_bound_py_any(py),
            Value::Number(number) => match number.as_i128() {
                Some(integer) => integer.into_bound_py_any(py),
                None => number.as_f64().into_bound_py_any(py),
            },
            Value::String(text) => text.into_bound_py_any(py),
            Value::Array(items) => Ok(PyList::new(py, items.into_iter().map(Tree))?.into_any()),
            Value::Object(fields) => {
                let dictionary = PyDict::new(py);
                fields.into_iter().try_for_each(|(name, value)| dictionary.set_item(name, Tree(value)))?;
                Ok(dictionary.into_any())
            }
        }
    }
}

/// It may be a NaN, or too wide for JSON.
pub struct Number(pub Numeric);

impl<'py> IntoPyObject<'py> for Number {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0 {
            Numeric::Boolean(it) => it.into_bound_py_any(py),
            Numeric::Integer(it) => it.into_bound_py_any(py),
            Numeric::Float(it) => it.into_bound_py_any(py),
        }
    }
}

/// An answer in the command's words, and with the fields of its JSON.
pub fn answer((lines, fields): (Vec<Line>, Value)) -> (String, Tree) {
    let lines = Vec::from_iter(lines.iter().map(|line| plain(&line.to_string())));
    (lines.join("\n"), Tree(fields))
}

pub fn trust(of: &Fidelity) -> Value {
    let (standing, detail) = fidelity(of);
    json!({ "standing": standing, "detail": detail.map(plain) })
}

pub type Index = (u32, u32, u32);

pub fn index(Dim3 { x, y, z }: Dim3) -> Index {
    (x, y, z)
}

pub fn dim3((x, y, z): Index) -> Dim3 {
    Dim3::new(x, y, z)
}
