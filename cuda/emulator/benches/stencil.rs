//! Thread-instructions a second on a five-point float stencil. Per-core figures use CPU time, so that
//! other work on the machine does not count.

use std::error::Error;
use std::path::Path;
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rewarp_emulator::{Launch, Memory, Module, Options, Placement};
use rewarp_trace::{Dim3, Span};

const SIDE: u32 = 2048;
const LAUNCHES: usize = 20;

fn cpu_seconds() -> nix::Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_SELF)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

fn main() -> Result<(), Box<dyn Error>> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/stencil.cu");
    let (memory, grids) = (Memory::new(), [1u64 << 32, 2 << 32]);
    let field: Vec<u8> = (0..SIDE * SIDE).flat_map(|cell| (1.0 + (cell % 97) as f32).to_le_bytes()).collect();
    for start in grids {
        memory.map(Span::new(start, field.len() as u64))?;
        memory.write(start, &field)?;
    }
    for (build, threads) in [("-O2", 1), ("-O2", 0), ("-G", 1)] {
        let text = std::fs::read_to_string(rewarp_toolkit::build(&source, &[build, "-ptx", "-arch=sm_80"]))?;
        let module = Module::load(rewarp_image::ptx::Module::parse(text)?, &memory, Placement::default())?;
        let (kernel, options) = (module.kernel("diffuse")?, Options { threads, ..Options::default() });
        let (began, cpu_began, mut instructions) = (Instant::now(), cpu_seconds()?, 0);
        for step in 0..LAUNCHES {
            let sides = u64::from(SIDE) << 32 | u64::from(SIDE);
            let parameters = [grids[step % 2], grids[1 - step % 2], sides].map(u64::to_le_bytes);
            let (grid, block) = (Dim3::new(SIDE / 32, SIDE / 8, 1), Dim3::new(32, 8, 1));
            let launch = Launch {
                grid,
                block,
                shared_bytes: 0,
                parameters: parameters.as_flattened(),
                cooperative: false,
            };
            instructions += kernel.run(&launch, &options)?.instructions;
        }
        let millions = instructions as f64 / 1e6;
        println!(
            "{build:3} on {:9}: {:5.0} million a CPU second, {:5.0} million a second",
            if threads == 1 { "one core" } else { "all cores" },
            millions / (cpu_seconds()? - cpu_began),
            millions / began.elapsed().as_secs_f64(),
        );
    }
    Ok(())
}
