//! Decodes every instruction that some libraries have for one architecture, and compares with nvdisasm.

use std::collections::HashSet;
use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use rewarp_hazards::life_ranges::Comparison;
use rewarp_image::cubin::Cubin;
use rewarp_image::{Code, all_code, images_in};

/// It bounds the memory that nvdisasm takes.
const FUNCTIONS_AT_ONCE: usize = 32;

/// Compares the registers that rewarp takes each instruction to write with nvdisasm's life ranges. Functions with the
/// same code count once. It exits with 1 if they differ.
#[derive(Parser)]
struct Arguments {
    /// Shared libraries, programs, fatbins or cubins.
    #[arg(required = true)]
    libraries: Vec<PathBuf>,
    /// Take the cubins that were built for this compute capability.
    #[arg(long, default_value_t = 80)]
    sm: u32,
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let (arguments, file) = (Arguments::parse(), tempfile::NamedTempFile::new()?);
    let (mut comparison, mut seen) = (Comparison::default(), HashSet::new());
    for library in &arguments.libraries {
        for image in images_in(&std::fs::read(library)?)? {
            for (_, code) in all_code(image)?.into_iter().filter(|(sm, _)| *sm == arguments.sm) {
                let Code::Cubin(bytes) = code else { continue };
                let cubin = Cubin::parse(&bytes)?;
                let mut symbols = Vec::from_iter(0..cubin.symbols.len());
                symbols.retain(|&index| {
                    let symbol = &cubin.symbols[index];
                    let section = symbol.section.map(|section| &cubin.sections[section]);
                    let code = section.filter(|it| it.name.strip_prefix(".text.") == Some(symbol.name));
                    code.is_some_and(|it| seen.insert(blake3::hash(it.data)))
                });
                std::fs::write(&file, &bytes)?;
                symbols.chunks(FUNCTIONS_AT_ONCE).try_for_each(|some| comparison.add(file.path(), some))?;
                eprint!("\r{} functions, {} instructions", seen.len(), comparison.instructions);
            }
        }
    }
    let Comparison { instructions, compared, differences } = comparison;
    println!(
        "\n{} functions have {instructions} instructions, {compared} of them with life ranges",
        seen.len()
    );
    for ((mnemonic, what), (count, example)) in &differences {
        println!("{count} {mnemonic}: {what}, as in {example}");
    }
    Ok(ExitCode::from(u8::from(!differences.is_empty())))
}
