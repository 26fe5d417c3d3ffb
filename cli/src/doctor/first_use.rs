//! The checks that run by themselves before a GPU of an untested architecture is first probed.

use std::path::{Path, PathBuf};

use super::Examination;
use crate::choices::Device;
use crate::output::text::tell;

/// Those on which rewarp's own GPU checks run.
const TESTED_ARCHITECTURES: [u32; 1] = [90];

/// The file whose presence says that the checks have passed on such a GPU.
fn note_path(sm: u32, driver_version: u32) -> Option<PathBuf> {
    let folder = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let name = format!("rewarp/proved-{}-sm_{sm}-driver-{driver_version}", env!("CARGO_PKG_VERSION"));
    folder.or_else(|| Some(std::env::home_dir()?.join(".cache"))).map(|folder| folder.join(name))
}

/// A note that cannot be left costs only time.
pub fn note_pass(sm: u32, driver_version: u32) {
    if let Some(note) = note_path(sm, driver_version).filter(|_| !TESTED_ARCHITECTURES.contains(&sm)) {
        let _ = std::fs::create_dir_all(note.with_file_name("")).and_then(|()| std::fs::write(note, ""));
    }
}

/// Runs the checks, unless the architecture is tested or has passed them here. Architecture 0 is the emulator.
pub fn prove(sm: u32, driver_version: u32) {
    if TESTED_ARCHITECTURES.contains(&sm)
        || note_path(sm, driver_version).as_deref().is_some_and(Path::exists)
    {
        return;
    }
    let (device, name) =
        if sm == 0 { (Device::Cpu, "this device".into()) } else { (Device::Gpu, format!("sm_{sm}")) };
    tell(&format!("rewarp's tests have not run on {name}, so `rewarp doctor` checks this GPU first"));
    let failure = match Examination::of_samples(device, sm) {
        Ok(examination) => examination.first_failure(),
        Err(error) => Some(error.to_string()),
    };
    match failure {
        None => note_pass(sm, driver_version),
        Some(why) => {
            tell(&format!(
                "this GPU failed that check ({why}); do not trust what is shown inside its kernels"
            ));
        }
    }
}
