//! The file of results, which lets a survey be stopped and taken up again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::error::Error;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub library: String,
    /// The cubin's number among those that the library has for the architecture.
    pub cubin: usize,
    pub sm: u32,
    pub kernel: String,
    /// A hash of its probed code.
    pub code: Option<String>,
    /// Of probed code, if it was inspected for this kernel and not for an earlier one with the same code.
    pub instructions: usize,
    pub verdict: Verdict,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    /// Probes do not support it, and say so.
    Refused(String),
    /// By nvdisasm.
    Rejected(String),
    /// The first in a stub.
    Hazard(String),
    /// The stubs have none, and this is the first in the library's own code. The checker follows every path, and
    /// code that was scheduled by hand leaves some unguarded.
    HazardInOriginal(String),
}

pub struct Ledger {
    file: File,
    entries: Vec<Entry>,
    done: HashSet<(String, u32, usize, String)>,
    /// By [`Entry::code`].
    verdicts: HashMap<String, Verdict>,
}

impl Ledger {
    pub fn open(path: &Path) -> Result<Ledger, Box<dyn Error>> {
        let (mut file, mut text) =
            (File::options().read(true).append(true).create(true).open(path)?, String::new());
        file.read_to_string(&mut text)?;
        let mut ledger = Ledger { file, entries: Vec::new(), done: HashSet::new(), verdicts: HashMap::new() };
        for line in text.lines() {
            ledger.note(serde_json::from_str(line)?);
        }
        Ok(ledger)
    }

    /// In one write, so that a survey that is killed leaves whole lines.
    pub fn add(&mut self, entry: Entry) -> Result<(), Box<dyn Error>> {
        self.file.write_all((serde_json::to_string(&entry)? + "\n").as_bytes())?;
        self.note(entry);
        Ok(())
    }

    fn note(&mut self, entry: Entry) {
        self.done.insert((entry.library.clone(), entry.sm, entry.cubin, entry.kernel.clone()));
        // nvdisasm's complaint may be about the rest of the file.
        if let Some(code) = entry.code.clone().filter(|_| !matches!(entry.verdict, Verdict::Rejected(_))) {
            self.verdicts.insert(code, entry.verdict.clone());
        }
        self.entries.push(entry);
    }

    pub fn has(&self, library: &str, sm: u32, cubin: usize, kernel: &str) -> bool {
        self.done.contains(&(library.into(), sm, cubin, kernel.into()))
    }

    pub fn verdict_on(&self, code: &str) -> Option<&Verdict> {
        self.verdicts.get(code)
    }

    /// Gives whether each kernel's probes have passed, or it was refused.
    pub fn print_totals(&self) -> bool {
        let mut libraries = BTreeMap::<_, Vec<_>>::new();
        self.entries.iter().for_each(|it| libraries.entry((&it.library, it.sm)).or_default().push(it));
        for ((library, sm), entries) in libraries {
            let cubins = entries.iter().map(|it| it.cubin).collect::<HashSet<_>>().len();
            let inspected = entries.iter().filter(|it| it.instructions > 0).count();
            let instructions: usize = entries.iter().map(|it| it.instructions).sum();
            println!(
                "{library}, sm_{sm}: {} kernels in {cubins} cubins; {inspected} have new code, of {instructions} \
                 instructions once probed",
                entries.len()
            );
            let mut outcomes = BTreeMap::<_, (usize, _)>::new();
            for entry in entries {
                let (outcome, example) = match &entry.verdict {
                    Verdict::Passed => ("passed".to_owned(), None),
                    Verdict::Refused(reason) => (format!("refused: {reason}"), None),
                    Verdict::Rejected(why) => ("rejected by nvdisasm".into(), Some(why)),
                    Verdict::Hazard(what) => ("with a hazard in a stub".into(), Some(what)),
                    Verdict::HazardInOriginal(what) => {
                        ("passed, but for a path in their unprobed code".into(), Some(what))
                    }
                };
                outcomes.entry(outcome).or_insert((0, example)).0 += 1;
            }
            for (outcome, (count, example)) in outcomes {
                println!(
                    "{count:>8} {outcome}{}",
                    example.map(|it| format!(", such as {it}")).unwrap_or_default()
                );
            }
        }
        !self.entries.iter().any(|it| matches!(it.verdict, Verdict::Rejected(_) | Verdict::Hazard(_)))
    }
}
