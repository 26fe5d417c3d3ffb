//! Runs the unit tests of the shim's budgets. No test can link the shim itself.
#![allow(dead_code)]

#[path = "../src/state/results/budget.rs"]
mod budget;
#[path = "../src/state/schedule.rs"]
mod schedule;

mod host {
    pub fn keeps_memory() -> bool {
        false
    }
}
