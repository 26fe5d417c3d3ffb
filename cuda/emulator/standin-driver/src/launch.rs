//! Checks a launch as the driver does, and runs it when its stream gets there.

use std::io::Write;
use std::sync::Arc;

use rewarp_driver::abi::Handle;
use rewarp_driver::{Shape, Status};
use rewarp_emulator::{Ending, Error, Kernel, Launch, MULTIPROCESSORS, Options, Output};
use rewarp_image::debug::short_name;
use rewarp_trace::Dim3;

use crate::context::{self, Context};
use crate::image::Function;
use crate::{Result, explain, limits, lock, page_kernels, require, settings};

pub const MAX_DYNAMIC_SHARED_BYTES: i32 = 8;

impl Function {
    pub fn static_shared_bytes(&self) -> Result<u32> {
        let bytes = self.kernel(&*context::current()?)?.static_shared_bytes();
        Ok(u32::try_from(bytes.map_err(|error| explain(Status::INVALID_PTX, error))?).unwrap_or(u32::MAX))
    }

    pub fn most_dynamic_shared_bytes(&self) -> Result<u32> {
        let default = limits::BLOCK_SHARED_BYTES.saturating_sub(self.static_shared_bytes()?);
        Ok(lock(&self.attributes).get(&MAX_DYNAMIC_SHARED_BYTES).map_or(default, |&set| set.cast_unsigned()))
    }

    pub fn most_threads(&self) -> Result<u32> {
        let declaration = self.declaration()?;
        let bound = declaration.directive("maxntid").or(declaration.directive("reqntid"));
        let threads = bound.map(|sides| sides.iter().copied().fold(1, u32::saturating_mul));
        Ok(threads.unwrap_or(u32::MAX).min(limits::BLOCK_THREADS))
    }

    /// How many such blocks one multiprocessor holds at once.
    pub fn resident_blocks(&self, threads: u64, shared_bytes: u64) -> Result<u32> {
        let fits = threads <= self.most_threads()?.into()
            && shared_bytes <= self.most_dynamic_shared_bytes()?.into();
        let all_shared = shared_bytes.saturating_add(self.static_shared_bytes()?.into());
        Ok(if fits { limits::resident_blocks(threads, all_shared) } else { 0 })
    }
}

fn describe(shape: Shape, parameters: &[u8]) -> Launch<'_> {
    let [grid, block] = [shape.grid, shape.block].map(|[x, y, z]| Dim3 { x, y, z });
    Launch { grid, block, shared_bytes: shape.shared_bytes, parameters, cooperative: shape.cooperative }
}

pub fn enqueue(
    context: &Arc<Context>,
    function: &Function,
    shape: Shape,
    stream: Handle,
    parameters: Vec<u8>,
) -> Result {
    let (kernel, launch) = (function.kernel(context)?, describe(shape, &parameters));
    if shape.cluster.is_some_and(|size| size != [1; 3]) {
        let reason = format!("{} is launched in clusters, which need a GPU", short_name(&function.name));
        return Err(explain(Status::NOT_SUPPORTED, reason));
    }
    kernel.check(&launch).map_err(|error| match error {
        Error::InvalidLaunch { .. } => Status::INVALID_VALUE,
        other => explain(Status::INVALID_PTX, other),
    })?;
    let resident = function.resident_blocks(launch.block.volume(), shape.shared_bytes.into())?;
    require(resident > 0, Status::INVALID_VALUE)?;
    let all_fit = launch.grid.volume() <= (resident * MULTIPROCESSORS).into();
    require(all_fit || !shape.cooperative, Status::COOPERATIVE_LAUNCH_TOO_LARGE)?;

    let is_page_kernel = function.image.has_page_kernels;
    let work = move |context: &Context| {
        let launch = describe(shape, &parameters);
        if is_page_kernel {
            page_kernels::run(&kernel.function().name, &launch)
        } else {
            run(context, &kernel, &launch)
        }
    };
    context.enqueue(stream, work).map(drop)
}

/// Replay has the same seed and clock, and so repeats the launch exactly.
fn run(context: &Context, kernel: &Kernel, launch: &Launch) -> Result {
    let sink = |output, text: &[u8]| match output {
        Output::Print => context.print(text),
        Output::Assert => drop(std::io::stderr().write_all(text)),
    };
    let options = Options {
        cancel: Some(&context.cancelled),
        sink: Some(&sink),
        real_time: true,
        seed: *settings::SEED,
        heap: lock(&context.heap).map(|(span, _)| span),
        ..Options::default()
    };
    let report = kernel.run(launch, &options).map_err(|error| explain(Status::ILLEGAL_INSTRUCTION, error))?;
    match report.ending {
        Ending::Finished => Ok(()),
        Ending::Faulted { code, .. } => Err(Status(code)),
        Ending::TimedOut => Err(Status::LAUNCH_TIMEOUT),
        Ending::Deadlocked { block } => {
            let name = short_name(&kernel.function().name);
            let reason =
                format!("block {block} of {name} waits at barriers that cannot complete; a GPU would hang");
            Err(explain(Status::LAUNCH_TIMEOUT, reason))
        }
    }
}
