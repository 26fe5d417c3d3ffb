//! Asks nvdisasm what each instruction is.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Error;

pub struct Disassembler {
    program: PathBuf,
    cache: Option<PathBuf>,
}

#[derive(Debug, Default)]
pub(crate) struct Listed {
    pub offset: usize,
    /// With offsets in place of labels.
    pub text: String,
}

impl Disassembler {
    /// The program that `REWARP_NVDISASM` names; or else the one that came with rewarp's wheel, the one on `PATH`,
    /// or the one in the CUDA toolkit.
    pub fn find() -> Result<Self, Error> {
        let own = || crate::wheel::nvdisasm_beside(&std::env::current_exe().ok()?);
        let found = match std::env::var_os("REWARP_NVDISASM") {
            Some(named) => which::which(named).ok(),
            None => own().or_else(|| which::which("nvdisasm").ok()).or_else(|| {
                let homes =
                    ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
                homes
                    .chain(["/usr/local/cuda".into()])
                    .map(|home| home.join("bin/nvdisasm"))
                    .find(|path| path.is_file())
            }),
        };
        found.map(|path| Disassembler::at(&path)).ok_or(Error::NoDisassembler)
    }

    pub fn at(path: &Path) -> Self {
        Disassembler { program: path.to_owned(), cache: None }
    }

    pub fn program(&self) -> &Path {
        &self.program
    }

    /// Keeps listings in `folder`, for other processes too.
    pub fn caching_in(self, folder: Option<PathBuf>) -> Self {
        Disassembler { cache: folder, ..self }
    }

    /// The instructions of the sections that hold these symbols, by section name.
    pub(crate) fn list(
        &self,
        cubin: &[u8],
        symbols: &[usize],
    ) -> Result<HashMap<String, Vec<Listed>>, Error> {
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one((cubin, symbols));
        let kept = self.cache.as_ref().map(|folder| folder.join(format!("{key:x}.sass")));
        let listing = match kept.iter().find_map(|path| std::fs::read_to_string(path).ok()) {
            Some(listing) => listing,
            None => {
                let listing = self.run(cubin, symbols)?;
                if let Some(path) = kept {
                    // A listing that cannot be kept is only made again.
                    let partial = path.with_extension("partial");
                    let _ = std::fs::write(&partial, &listing).and_then(|()| std::fs::rename(partial, path));
                }
                listing
            }
        };
        let sections = listing.split("\t.section\t").skip(1).filter_map(|section| section.split_once(','));
        Ok(sections.map(|(name, lines)| (name.to_owned(), instructions(lines))).collect())
    }

    fn run(&self, cubin: &[u8], symbols: &[usize]) -> Result<String, Error> {
        let run = || {
            let file = tempfile::NamedTempFile::new()?;
            std::fs::write(&file, cubin)?;
            let symbols = symbols.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
            let flags = ["--print-code", "--no-dataflow", "--cuda-function-index", &symbols];
            Command::new(&self.program).args(flags).arg(file.path()).output()
        };
        let output = run().map_err(|error| Error::Disassembly(error.to_string()))?;
        if !output.status.success() {
            return Err(Error::Disassembly(String::from_utf8_lossy(&output.stderr).trim().to_owned()));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

fn instructions(section: &str) -> Vec<Listed> {
    let (mut found, mut labels) = (Vec::new(), HashMap::new());
    for line in section.lines() {
        labels.extend(line.strip_suffix(':').map(|label| (label, found.len() * crate::encode::LEN)));
        let instruction = line.trim().strip_prefix("/*").and_then(|rest| rest.split_once("*/"));
        found.extend(
            instruction.and_then(|(offset, text)| Some((usize::from_str_radix(offset, 16).ok()?, text))),
        );
    }
    found.into_iter().map(|(offset, text)| Listed { offset, text: tidy(text, &labels) }).collect()
}

fn tidy(text: &str, labels: &HashMap<&str, usize>) -> String {
    let text = text.split("(*").next().unwrap_or_default().trim().trim_end_matches(';');
    let mut tidy = text.replace(".reuse", "").replace("@srel", "");
    while let Some(start) = tidy.find(".L_") {
        let len = tidy[start + 1..]
            .find(|c: char| c != '_' && !c.is_ascii_alphanumeric())
            .unwrap_or(tidy.len() - start - 1);
        let label = start..start + 1 + len;
        let offset = labels.get(&tidy[label.clone()]).map_or("?".into(), |offset| format!("{offset:#x}"));
        tidy.replace_range(label, &offset);
    }
    if let Some((before, target)) = tidy.split_once("`(") {
        tidy = before.to_owned() + &target.replacen(')', "", 1);
    }
    tidy.split_whitespace().collect::<Vec<_>>().join(" ")
}
