//! The nvdisasm that pip installs along with rewarp's wheel.

use std::path::{Path, PathBuf};

const IN_PACKAGES: &str = "nvidia/cu13/bin/nvdisasm";

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// pip puts a program in `PREFIX/bin`, and packages in `PREFIX/lib/PYTHON/site-packages`; or, with `--target`, in
/// `PREFIX` itself.
pub(crate) fn nvdisasm_beside(program: &Path) -> Option<PathBuf> {
    let prefix = program.parent().filter(|folder| folder.ends_with("bin"))?.parent()?;
    let pythons = ["lib", "lib64"].into_iter().flat_map(|name| entries(prefix.join(name)));
    let packages =
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    packages.chain([prefix.to_owned()]).map(|folder| folder.join(IN_PACKAGES)).find(|path| path.is_file())
}
