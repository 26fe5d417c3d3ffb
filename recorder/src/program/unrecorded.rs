//! Finds processes of the program that use CUDA without the shim, as after `env -i` or under a launcher that sets
//! LD_PRELOAD itself. Nothing else would tell of them until the run is over.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rewarp_trace::procfs;

const FIRST_LOOK: Duration = Duration::from_millis(250);
/// Looks get rarer up to this, since each reads a file for every thread of the program.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const DRIVER: &[u8] = b"/libcuda.so";

pub struct UnrecordedScanner<'a> {
    shim: &'a Path,
    last_look: Instant,
    pause: Duration,
    named: HashSet<u32>,
}

impl<'a> UnrecordedScanner<'a> {
    pub fn new(shim: &'a Path) -> Self {
        UnrecordedScanner { shim, last_look: Instant::now(), pause: FIRST_LOOK, named: HashSet::new() }
    }

    /// Names each such process once. It may be called at any rate.
    pub fn look(&mut self, warn: fn(&str)) {
        if self.last_look.elapsed() < self.pause {
            return;
        }
        (self.last_look, self.pause) = (Instant::now(), LONGEST_PAUSE.min(2 * self.pause));
        let mut pending = children(std::process::id());
        while let Some(pid) = pending.pop() {
            pending.extend(children(pid));
            if self.is_unrecorded(pid) && !is_reader(pid) && self.named.insert(pid) {
                let name = procfs::text(format!("/proc/{pid}/comm"));
                warn(&format!(
                    "process {pid} ({}) uses CUDA without the recorder, so its launches are not seen; whatever starts \
                     it must pass on LD_PRELOAD and the REWARP_ variables, or else start `rewarp record` itself",
                    name.trim_end()
                ));
            }
        }
    }

    fn is_unrecorded(&self, pid: u32) -> bool {
        let read = |file| std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let has = |text: &[u8], part: &[u8]| memchr::memmem::find(text, part).is_some();
        let shim = self.shim.file_name().unwrap_or_default().as_bytes();
        // Reading the maps holds up a process's page faults, so that is spared where the shim was passed on.
        let is_preload = |variable: &[u8]| variable.starts_with(b"LD_PRELOAD=") && has(variable, shim);
        !read("environ").split(|&byte| byte == 0).any(is_preload) && {
            let maps = read("maps");
            has(&maps, DRIVER) && !has(&maps, shim)
        }
    }
}

fn is_reader(pid: u32) -> bool {
    let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    line.split(|&byte| byte == 0).nth(1) == Some(crate::reader::READER_ARGUMENT.as_bytes())
}

fn children(pid: u32) -> Vec<u32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok());
    lists
        .flat_map(|list| list.split_whitespace().filter_map(|it| it.parse().ok()).collect::<Vec<_>>())
        .collect()
}
