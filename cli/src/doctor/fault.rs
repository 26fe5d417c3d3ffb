//! A kernel in which one thread stores to an address that is not mapped.

use rewarp_driver::abi::Handle;
use rewarp_driver::{Driver, Shape, Status};
use rewarp_replayer::Session;
use rewarp_trace::history::{Cause, Offender, Outcome, Space};

use super::require;
use super::sample::{BLOCK, BLOCKS, THREAD, THREADS};
use crate::Result;

/// Far from the driver's addresses, the program's and rewarp's own.
const WILD: u64 = 0x1234_5678_9000;

/// In the recorded program.
pub fn launch(driver: &Driver) -> Result<()> {
    let function = driver.function(driver.load_module(include_bytes!("fault.ptx"))?, "sample")?;
    driver.launch(function, Shape::linear(BLOCKS, THREADS), Handle::NULL, &WILD.to_le_bytes())?;
    let ending = driver.synchronize(Handle::NULL).map_err(|error| error.status);
    require(ending == Err(Status::ILLEGAL_ADDRESS), || format!("a wild store ends as {ending:?}"))
}

pub fn check(session: &mut Session) -> Result<String> {
    let offenders = session.fault()?.ok_or("replay does not meet the recorded fault")?.offenders;
    let cause = Cause::Unmapped { space: Space::Global, address: WILD };
    require(offenders == [Offender { block: BLOCK, thread: THREAD, cause }], || {
        format!("a fault of one thread is blamed on these: {offenders:?}")
    })?;
    let outcome = &session.capture(0, BLOCK, THREAD)?.outcome;
    require(*outcome == Outcome::SameFault, || format!("with probes: {outcome:?}"))?;
    Ok("a wild store is pinned on its thread and address".into())
}
