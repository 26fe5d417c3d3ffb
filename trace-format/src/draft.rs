//! Every file that rewarp writes for its user begins as a [`Draft`], so no failure harms the file that it replaces.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};

use crate::Scratch;
use crate::file::source::held_path;

/// A file that has no name yet, and that only its owner can read. It goes away on drop.
///
/// Where the file system allows, it is anonymous, so not even SIGKILL leaves it behind. Elsewhere, as on NFS, it lies
/// in a [`Scratch`] folder.
#[derive(Debug)]
pub struct Draft {
    file: File,
    folder: Option<Scratch>,
}

const NAME_IN_FOLDER: &str = "draft";
/// How much of a file is read to tell its kind.
const BYTES_THAT_TELL_KIND: u64 = 64 << 10;

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn options() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

/// Fails unless `path` is free, an empty file, or a file whose first bytes are of the kind named.
pub fn check_replaceable(path: &Path, kind: &str, is_of_kind: impl Fn(&[u8]) -> bool) -> io::Result<()> {
    check_plain(path)?;
    let mut start = Vec::new();
    match File::open(path).and_then(|file| file.take(BYTES_THAT_TELL_KIND).read_to_end(&mut start)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ if start.is_empty() || is_of_kind(&start) => Ok(()),
        _ => Err(io::Error::other(format!("it exists, and is not {kind}"))),
    }
}

fn check_plain(path: &Path) -> io::Result<()> {
    // Such as /dev/stdout, which may well lead to a plain file.
    let names_descriptor = path.read_link().is_ok_and(|target| target.starts_with("/proc"));
    match path.metadata() {
        Ok(it) if it.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(it) if !it.is_file() || names_descriptor => Err(io::Error::other("it is not a plain file")),
        _ if path.as_os_str().as_encoded_bytes().ends_with(b"/") => Err(io::ErrorKind::IsADirectory.into()),
        _ => Ok(()),
    }
}

/// Gives a temporary file a name that is free, or fails with [`io::ErrorKind::AlreadyExists`]. It may keep its old name.
pub fn link_new(file: &Path, name: &Path) -> io::Result<()> {
    match nix::unistd::linkat(AT_FDCWD, file, AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW) {
        // The file system has no hard links.
        Err(Errno::EPERM | Errno::EOPNOTSUPP | Errno::ENOSYS) => {
            File::create_new(name)?;
            fs::rename(file, name).inspect_err(|_| drop(fs::remove_file(name)))
        }
        outcome => Ok(outcome?),
    }
}

impl Draft {
    /// On the file system of `path`, which it can therefore replace.
    pub fn beside(path: &Path) -> io::Result<Self> {
        match options().custom_flags(OFlag::O_TMPFILE.bits()).open(folder_of(path)) {
            Ok(file) => Ok(Draft { file, folder: None }),
            Err(_) => Self::in_scratch_folder(path),
        }
    }

    fn in_scratch_folder(path: &Path) -> io::Result<Self> {
        let folder = Scratch::inside(folder_of(path))?;
        let file = options().create_new(true).open(folder.path().join(NAME_IN_FOLDER))?;
        Ok(Draft { file, folder: Some(folder) })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Where this process and others can read it in the meantime.
    pub fn path(&self) -> PathBuf {
        self.folder.as_ref().map_or_else(|| held_path(&self.file), |it| it.path().join(NAME_IN_FOLDER))
    }

    /// Gives it a name that is free, or fails with [`io::ErrorKind::AlreadyExists`].
    pub fn name(&self, path: &Path) -> io::Result<()> {
        link_new(&self.path(), path)
    }

    /// Puts it in the place of whatever has that name, in one step. Those who have the old file open keep it.
    pub fn replace(&self, path: &Path) -> io::Result<()> {
        check_plain(path)?;
        if self.folder.is_some() {
            return fs::rename(self.path(), path);
        }
        match self.name(path) {
            // An anonymous file can be linked, but not renamed.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let folder = Scratch::inside(folder_of(path))?;
                let named = folder.path().join(NAME_IN_FOLDER);
                self.name(&named).and_then(|()| fs::rename(named, path))
            }
            outcome => outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_draft_takes_a_name_only_when_told_to_and_leaves_nothing_else() {
        for begin in [Draft::beside, Draft::in_scratch_folder] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("out");
            let draft = |text: &str| {
                let draft = begin(&path).unwrap();
                draft.file().write_all(text.as_bytes()).unwrap();
                assert_eq!(fs::read_to_string(draft.path()).unwrap(), text);
                draft
            };
            draft("first").name(&path).unwrap();
            assert_eq!(draft("second").name(&path).unwrap_err().kind(), io::ErrorKind::AlreadyExists);
            drop(draft("third"));
            assert_eq!(fs::read_to_string(&path).unwrap(), "first");
            draft("fourth").replace(&path).unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), "fourth");
            assert_eq!(folder.path().read_dir().unwrap().count(), 1);
        }
    }
}
