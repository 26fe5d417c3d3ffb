//! Puts the emulator in the place of the driver and the shared runtime, for one program.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use rewarp_driver::Driver;
use rewarp_recorder::Staging;

use crate::Result;
use crate::choices::Device;
use crate::output::text::tell;

/// Under the names that they declare. The last two depend on the one before them.
const LIBRARIES: [(&str, &[u8]); 4] = [
    ("libcuda.so.1", include_bytes!(env!("REWARP_STANDIN_DRIVER"))),
    ("librewarp_standin_runtime.so", include_bytes!(env!("REWARP_STANDIN_RUNTIME"))),
    ("libcudart.so.13", include_bytes!(concat!(env!("OUT_DIR"), "/libcudart.so.13"))),
    ("libcudart.so.12", include_bytes!(concat!(env!("OUT_DIR"), "/libcudart.so.12"))),
];

/// Whether to record on the emulator. It says so where the user did not choose.
pub fn is_wanted(device: Option<Device>) -> Result<bool> {
    if let Some(Device::Cpu) = device {
        return Ok(true);
    }
    let Err(cause) = find_gpu() else { return Ok(false) };
    if device.is_some() {
        return Err(format!(
            "{cause}; record on a machine with an NVIDIA GPU, or pass --device cpu to use the emulator"
        )
        .into());
    }
    tell(&format!("recording on the emulator, since {cause}"));
    Ok(true)
}

pub fn find_gpu() -> Result<()> {
    let driver = Driver::load()?;
    let is_hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| list.is_empty() || list == "-1");
    // Starting the driver is slow where there is a GPU, and the program does it again anyway.
    if is_hidden || !Path::new("/dev/nvidiactl").exists() {
        driver.init().map_err(|error| format!("the NVIDIA driver does not start: {}", error.status))?;
    }
    Ok(())
}

/// The libraries are preloaded, because the loader then looks no further for those names, not even where a
/// program's RPATH says.
pub fn install(staging: &Staging, program: &mut Command) -> Result<()> {
    let mut preload = Vec::new();
    for (name, bytes) in LIBRARIES {
        preload.push(staging.unpack(name, bytes)?.into_os_string());
    }
    // Some programs ask for these names.
    for (link, target) in [("libcuda.so", LIBRARIES[0].0), ("libcudart.so", LIBRARIES[2].0)] {
        std::os::unix::fs::symlink(target, staging.path().join(link))?;
    }
    for (variable, mut list) in [("LD_PRELOAD", preload), ("LD_LIBRARY_PATH", vec![staging.path().into()])] {
        list.extend(std::env::var_os(variable).filter(|others| !others.is_empty()));
        program.env(variable, list.join(&OsString::from(":")));
    }
    program.env("REWARP_EMULATED", "1");
    Ok(())
}
