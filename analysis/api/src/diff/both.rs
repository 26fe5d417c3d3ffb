//! One thing for each of two runs.

use std::fmt;
use std::ops::{Index, IndexMut};

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Run {
    A,
    B,
}

impl Run {
    pub const BOTH: [Run; 2] = [Run::A, Run::B];

    pub fn other(self) -> Run {
        if self == Run::A { Run::B } else { Run::A }
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Both<T> {
    pub a: T,
    pub b: T,
}

impl<T> Both<T> {
    pub fn of(mut make: impl FnMut(Run) -> T) -> Self {
        Both { a: make(Run::A), b: make(Run::B) }
    }

    pub fn try_of<E>(mut make: impl FnMut(Run) -> Result<T, E>) -> Result<Self, E> {
        Ok(Both { a: make(Run::A)?, b: make(Run::B)? })
    }

    pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> Both<U> {
        Both { a: change(self.a), b: change(self.b) }
    }

    pub fn as_ref(&self) -> Both<&T> {
        Both { a: &self.a, b: &self.b }
    }

    pub fn differ(&self) -> bool
    where
        T: PartialEq,
    {
        self.a != self.b
    }
}

impl<T> Both<Option<T>> {
    pub fn if_both(self) -> Option<Both<T>> {
        Some(Both { a: self.a?, b: self.b? })
    }
}

impl<T> Index<Run> for Both<T> {
    type Output = T;

    fn index(&self, run: Run) -> &T {
        if run == Run::A { &self.a } else { &self.b }
    }
}

impl<T> IndexMut<Run> for Both<T> {
    fn index_mut(&mut self, run: Run) -> &mut T {
        if run == Run::A { &mut self.a } else { &mut self.b }
    }
}
