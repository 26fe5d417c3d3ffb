//! Goes through a library's cubins. nvdisasm is nearly all of the cost, so many kernels are probed into one file, and
//! code that has been inspected before is not listed again.

use std::collections::HashSet;
use std::error::Error;
use std::path::Path;

use rewarp_hazards::plans::{plan, recorded};
use rewarp_hazards::{Report, inspect};
use rewarp_image::cubin::Cubin;
use rewarp_image::{Code, all_code, images_in};
use rewarp_probes::{Disassembler, Kernel};
use rewarp_trace::Module;

use crate::ledger::{Entry, Ledger, Verdict};

/// Of the kernels in one file, before probing. It bounds the memory that nvdisasm takes.
const BATCH_INSTRUCTIONS: usize = 40_000;

pub fn library(
    path: &Path,
    sm: u32,
    is_wanted: impl Fn(usize) -> bool,
    ledger: &mut Ledger,
) -> Result<(), Box<dyn Error>> {
    let (file, library) = (std::fs::read(path)?, path.file_name().unwrap_or_default().to_string_lossy());
    let mut count = 0;
    for image in images_in(&file)? {
        for (_, code) in all_code(image)?.into_iter().filter(|(built_for, _)| *built_for == sm) {
            let Code::Cubin(bytes) = code else { continue };
            if is_wanted(count) {
                let (cubin, module) = (Cubin::parse(&bytes)?, recorded(&bytes));
                Survey { library: &library, number: count, cubin, module, ledger }.run()?;
            }
            count += 1;
        }
    }
    if count == 0 {
        return Err(format!("it has no machine code for sm_{sm}").into());
    }
    Ok(())
}

/// Of one cubin.
struct Survey<'a> {
    library: &'a str,
    number: usize,
    cubin: Cubin<'a>,
    module: Module,
    ledger: &'a mut Ledger,
}

impl<'a> Survey<'a> {
    fn run(&mut self) -> Result<(), Box<dyn Error>> {
        let mut names: Vec<_> = self.cubin.kernels().collect();
        names.retain(|name| !self.ledger.has(self.library, self.cubin.sm, self.number, name));
        let disassembler = Disassembler::at(&rewarp_toolkit::tool("nvdisasm"));
        let kernels = match Kernel::read_all(self.cubin.bytes, &names, &disassembler) {
            Ok(kernels) => kernels,
            Err(error) => return names.iter().try_for_each(|name| self.refuse(name, &error)),
        };
        let (mut batch, mut len) = (Vec::new(), 0);
        for (name, kernel) in names.into_iter().zip(kernels) {
            match kernel {
                Err(error) => self.refuse(name, &error)?,
                Ok(kernel) if !kernel.is_self_contained() => self.check(&[kernel])?,
                Ok(kernel) => {
                    len += kernel.code().instructions.len();
                    batch.push(kernel);
                }
            }
            if len >= BATCH_INSTRUCTIONS {
                self.check(&std::mem::take(&mut batch))?;
                len = 0;
            }
        }
        self.check(&batch)
    }

    fn check(&mut self, kernels: &[Kernel<'_>]) -> Result<(), Box<dyn Error>> {
        let [first, others @ ..] = kernels else { return Ok(()) };
        let bytes = match first.probe_along_with(others, &self.module, &plan(false)) {
            Ok(bytes) => bytes,
            Err(error) if others.is_empty() => {
                return self.refuse(&first.code().functions[0].container, &error);
            }
            Err(_) => return kernels.chunks(1).try_for_each(|alone| self.check(alone)),
        };
        let probed = Cubin::parse(&bytes)?;
        let functions: Vec<_> = kernels.iter().map(|kernel| symbols_of(kernel, &probed)).collect();
        let hashes: Vec<_> = functions.iter().map(|symbols| hash(&probed, symbols)).collect();

        let mut met = HashSet::new();
        let mut new: Vec<_> = (0..kernels.len()).collect();
        new.retain(|&nth| self.ledger.verdict_on(&hashes[nth]).is_none() && met.insert(&hashes[nth]));
        // The file is new even if its code is not, and nvdisasm must be asked for some function.
        let shortest = (0..kernels.len()).min_by_key(|&nth| kernels[nth].code().instructions.len());
        let listed = new.iter().copied().chain(shortest.filter(|_| new.is_empty()));
        let symbols: Vec<_> = listed.flat_map(|nth| &functions[nth]).copied().collect();
        let reports = inspect(&self.cubin, &bytes, Some(&symbols));

        for (nth, (symbols, code)) in functions.iter().zip(hashes.iter().cloned()).enumerate() {
            let names: Vec<_> = symbols.iter().map(|&symbol| probed.symbols[symbol].name).collect();
            let (instructions, verdict) = match (&reports, self.ledger.verdict_on(&code)) {
                (Err(complaint), _) => (0, Verdict::Rejected(complaint.clone())),
                (Ok(_), Some(known)) if !new.contains(&nth) => (0, known.clone()),
                (Ok(reports), _) => judge(&names, reports),
            };
            self.add(names[0], Some(code), instructions, verdict)?;
        }
        Ok(())
    }

    fn refuse(&mut self, kernel: &str, error: &rewarp_probes::Error) -> Result<(), Box<dyn Error>> {
        let verdict = match error {
            rewarp_probes::Error::Disassembly(complaint) => Verdict::Rejected(complaint.clone()),
            _ => Verdict::Refused(error.to_string()),
        };
        self.add(kernel, None, 0, verdict)
    }

    fn add(
        &mut self,
        kernel: &str,
        code: Option<String>,
        instructions: usize,
        verdict: Verdict,
    ) -> Result<(), Box<dyn Error>> {
        let (library, cubin, sm) = (self.library.into(), self.number, self.cubin.sm);
        self.ledger.add(Entry { library, cubin, sm, kernel: kernel.into(), code, instructions, verdict })
    }
}

/// One for each section of the kernel's code, its own first.
fn symbols_of(kernel: &Kernel<'_>, cubin: &Cubin<'_>) -> Vec<usize> {
    let mut containers: Vec<_> = kernel.code().functions.iter().map(|it| &it.container).collect();
    containers.dedup();
    containers.into_iter().filter_map(|name| cubin.function_named(name)).collect()
}

fn hash(cubin: &Cubin<'_>, symbols: &[usize]) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&cubin.sm.to_le_bytes());
    for section in symbols.iter().filter_map(|&symbol| cubin.symbols[symbol].section) {
        hasher.update(cubin.sections[section].data);
    }
    hasher.finalize().to_hex()[..32].to_owned()
}

/// With how many instructions the functions have.
fn judge(functions: &[&str], reports: &[Report]) -> (usize, Verdict) {
    let own: Vec<_> = reports.iter().filter(|report| functions.contains(&&*report.function)).collect();
    let first = |is_in_stub| own.iter().flat_map(|it| &it.findings).find(|it| it.is_in_stub == is_in_stub);
    let verdict = match (first(true), first(false)) {
        _ if own.len() < functions.len() => Verdict::Rejected("it left out a function".into()),
        (Some(finding), _) => Verdict::Hazard(finding.to_string()),
        (_, Some(finding)) => Verdict::HazardInOriginal(finding.to_string()),
        _ => Verdict::Passed,
    };
    (own.iter().map(|report| report.instructions).sum(), verdict)
}
