//! Gives a new trace its name without losing the file that had it. An older trace is deleted only if nothing would be
//! missed; otherwise it is moved aside, to `NAME.earlier-N.rwp`.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rewarp_driver::Status;
use rewarp_trace::{Draft, Ending, MAGIC, Trace, check_replaceable, held_path};

const MARK_OF_EARLIER: &str = "earlier-";

/// What takes the name.
#[derive(Clone, Copy)]
pub enum Successor<'a> {
    /// A recording that began at this time.
    Recording(SystemTime),
    /// A pack, a snapshot or a saved copy.
    Derived(&'a Trace),
}

/// Fails unless `path` is free, an empty file or a trace.
pub fn check_trace_path(path: &Path) -> io::Result<()> {
    check_replaceable(path, "a rewarp trace", |start| start.starts_with(&MAGIC))
}

/// `name` gives the new trace a name, unless that is taken.
pub fn place_trace(
    name: impl Fn(&Path) -> io::Result<()>,
    path: &Path,
    successor: Successor<'_>,
    warn: fn(&str),
) -> io::Result<()> {
    // A file is judged only once it has been moved, since another recorder may take the name at any moment.
    let mut moved = Vec::new();
    let outcome = loop {
        match name(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => match move_aside(path) {
                Ok(aside) => moved.push(aside),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => break Err(error),
            },
            outcome => break outcome,
        }
    };
    for aside in moved {
        let reason =
            reason_to_keep(&aside, successor).or(outcome.is_err().then_some("could not be replaced"));
        match reason {
            Some(reason) => warn(&format!(
                "the earlier {} {reason}, so it is kept as {}",
                path.display(),
                aside.display()
            )),
            None => drop(fs::remove_file(aside)),
        }
    }
    outcome
}

/// Whether this is a name that [`place_trace`] gave.
pub fn was_moved_aside(path: &Path) -> bool {
    let last_part = path.with_extension("").extension().map(|it| it.to_string_lossy().into_owned());
    last_part.is_some_and(|it| it.strip_prefix(MARK_OF_EARLIER).is_some_and(|n| n.parse::<u64>().is_ok()))
}

fn move_aside(path: &Path) -> io::Result<PathBuf> {
    let stem = if path.extension().is_some_and(|it| it == "rwp") { &path.with_extension("") } else { path };
    let mut number = 0;
    loop {
        number += 1;
        let aside = stem.with_added_extension(format!("{MARK_OF_EARLIER}{number}.rwp"));
        // The empty file reserves the name: not every file system can rename without replacing.
        match File::create_new(&aside) {
            Ok(_) => {
                let moved = fs::rename(path, &aside).inspect_err(|_| drop(fs::remove_file(&aside)));
                return moved.map(|()| aside);
            }
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
    }
}

/// Whether its recorder still has it. Where the file system has no locks, any trace with no ending counts.
pub fn is_being_recorded(trace: &Trace) -> bool {
    match File::open(trace.held_path()).map(|file| file.try_lock_shared()) {
        Ok(Ok(())) => false,
        Ok(Err(TryLockError::WouldBlock)) => true,
        _ => trace.catalog().ending.is_none(),
    }
}

fn reason_to_keep(path: &Path, successor: Successor<'_>) -> Option<&'static str> {
    // A link that leads nowhere has nothing to lose.
    let metadata = path.metadata().ok()?;
    if metadata.permissions().readonly() {
        return Some("is read-only");
    }
    if metadata.is_file() && metadata.len() == 0 {
        return None;
    }
    let Ok(old) = Trace::open(path) else { return Some("is not a trace that this rewarp reads") };
    let (catalog, is_pack) = (old.catalog(), matches!(old.pack(), Ok(Some(_))));
    let has_fault = catalog.errors.keys().any(|&(_, code)| Status(code).is_fault());
    match successor {
        _ if is_being_recorded(&old) => Some("is still being recorded"),
        _ if old.damage().is_some() => Some("is of a recording that was cut short"),
        Successor::Derived(new) if supersedes(new, &old, is_pack) => None,
        _ if has_fault => Some("holds a failure"),
        _ if matches!(catalog.ending, None | Some(Ending::Abandoned(_) | Ending::Gone)) => {
            Some("does not say how its program ended")
        }
        _ if catalog.ending != Some(Ending::Exited(0)) => Some("holds a failure"),
        Successor::Derived(_) => Some("holds what the new one lacks"),
        Successor::Recording(_) if is_pack || old.saved_captures() > 0 => {
            Some("is a pack, or has saved histories")
        }
        Successor::Recording(began) => {
            metadata.modified().is_ok_and(|time| time >= began).then_some("was recorded at the same time")
        }
    }
}

/// Whether `new` is a later version of the same output.
fn supersedes(new: &Trace, old: &Trace, old_is_pack: bool) -> bool {
    if matches!(new.pack(), Ok(Some(_))) {
        return old_is_pack;
    }
    let is_same_run = new.catalog().program == old.catalog().program;
    // Only a snapshot has no ending and no recorder, and a later one may begin later.
    let has_start = new.start() <= old.start() || old.catalog().ending.is_none();
    let has_host = old.host_checkpoints().is_empty() || !new.host_checkpoints().is_empty();
    is_same_run && has_start && has_host && new.catalog().end >= old.catalog().end
}

/// The file of a running recording, which another recording may move aside.
pub(crate) struct LiveFile {
    file: File,
    path: PathBuf,
}

impl LiveFile {
    /// `path` is the name that the draft is about to get.
    pub fn of(draft: &Draft, path: &Path) -> io::Result<Self> {
        let file = draft.file().try_clone()?;
        // `is_being_recorded` copes without the lock.
        let _ = file.try_lock();
        Ok(LiveFile { file, path: path.to_owned() })
    }

    pub fn held_path(&self) -> PathBuf {
        held_path(&self.file)
    }

    /// Its name now. `None` if it has been deleted, or moved to another folder.
    pub fn locate(&mut self) -> Option<&Path> {
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        let own = identity(self.file.metadata().ok().filter(|it| it.nlink() > 0)?);
        let is_own = |path: &Path| path.symlink_metadata().is_ok_and(|it| identity(it) == own);
        if !is_own(&self.path) {
            let neighbours = std::path::absolute(&self.path).ok()?.with_file_name("").read_dir().ok()?;
            self.path.set_file_name(neighbours.flatten().find(|it| is_own(&it.path()))?.file_name());
        }
        Some(&self.path)
    }

    /// Its name now, or else its last one.
    pub fn path(&mut self) -> &Path {
        self.locate();
        &self.path
    }
}
