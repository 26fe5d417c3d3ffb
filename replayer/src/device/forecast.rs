//! What will hold of a recording on a device other than the one that made it.

use std::collections::{BTreeMap, BTreeSet};

use rewarp_image::debug::short_name;
use rewarp_image::{Code, code_for, ptx_for};
use rewarp_trace::{DeviceInfo, ModuleId, Trace};

const NAMES_SHOWN: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Forecast {
    SameCode,
    OtherCode,
    Compiled,
    Emulated,
    NoCode,
}

impl Forecast {
    fn of(image: &[u8], then: &DeviceInfo, now: &DeviceInfo) -> Forecast {
        if now.emulated {
            return if matches!(ptx_for(image, then.sm), Ok(Some(_))) {
                Self::Emulated
            } else {
                Self::NoCode
            };
        }
        match code_for(image, now.sm) {
            Err(_) => Self::NoCode,
            Ok(Code::Ptx(_))
                if then.emulated || (then.sm, then.driver_version) != (now.sm, now.driver_version) =>
            {
                Self::Compiled
            }
            Ok(code) if !then.emulated && code_for(image, then.sm).is_ok_and(|it| it == code) => {
                Self::SameCode
            }
            Ok(_) => Self::OtherCode,
        }
    }

    fn words(self) -> &'static str {
        match self {
            Self::SameCode => "the recorded machine code runs, so results should be the same",
            Self::OtherCode => "other machine code runs, which may round otherwise",
            Self::Compiled => "this driver compiles the PTX anew, and its code may round otherwise",
            Self::Emulated => "the PTX runs, which may round otherwise than the machine code did",
            Self::NoCode => "there is no code that runs here",
        }
    }
}

fn describe(device: &DeviceInfo) -> String {
    let (major, minor) = (device.driver_version / 1000, device.driver_version % 1000 / 10);
    format!("{} (sm_{}, CUDA {major}.{minor})", device.name, device.sm)
}

/// Sentences for the user. There are none if the devices are alike.
pub fn forecast(trace: &Trace, now: &DeviceInfo) -> Vec<String> {
    let catalog = trace.catalog();
    let is_unlike = |then: &&DeviceInfo| if now.emulated { !then.emulated } else { *then != now };
    let Some(then) = catalog.device.as_ref().filter(is_unlike) else { return Vec::new() };
    let (mut prospects, mut names) = (BTreeMap::<ModuleId, _>::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for kernel in catalog.kernels_at_hand().map(|(_, kernel)| kernel) {
        let prospect = prospects.entry(kernel.module).or_insert_with(|| {
            let image = trace.bytes(&catalog.module(kernel.module).image);
            image.map_or(Forecast::NoCode, |image| Forecast::of(&image, then, now))
        });
        names.entry(*prospect).or_default().insert(short_name(&kernel.name));
    }
    let here = if now.emulated { String::new() } else { format!(", and this is {}", describe(now)) };
    let mut lines = vec![format!("the recording is from {}{here}", describe(then))];
    for (prospect, names) in &names {
        let shown = names.iter().take(NAMES_SHOWN).cloned().collect::<Vec<_>>().join(", ");
        let more = names.len().checked_sub(NAMES_SHOWN).filter(|&more| more > 0);
        let more = more.map_or(String::new(), |more| format!(" and {more} more"));
        lines.push(format!("for {shown}{more}, {}", prospect.words()));
    }
    if !now.emulated && !then.emulated && now.multiprocessors != then.multiprocessors {
        lines.push(format!(
            "it had {} multiprocessors and this has {}: races may go otherwise, and a cooperative grid may not fit",
            then.multiprocessors, now.multiprocessors
        ));
    }
    lines.push("stored memory and saved histories hold on any device".into());
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prospect_follows_the_code_that_each_device_takes() {
        let device = |sm, driver_version| DeviceInfo {
            name: String::new(),
            sm,
            driver_version,
            multiprocessors: 1,
            emulated: false,
        };
        let flags = [
            "-fatbin",
            "-gencode=arch=compute_80,code=[sm_80,compute_80]",
            "-gencode=arch=compute_90,code=sm_90",
        ];
        let path = rewarp_toolkit::build_text("idle.cu", "__global__ void idle() {}", &flags);
        let image = std::fs::read(path).unwrap();
        let of = |then, now| Forecast::of(&image, &then, &now);
        assert_eq!(of(device(90, 13000), device(90, 13020)), Forecast::SameCode);
        assert_eq!(of(device(80, 13000), device(86, 13000)), Forecast::SameCode);
        assert_eq!(of(device(90, 13000), device(80, 13000)), Forecast::OtherCode);
        assert_eq!(of(device(120, 13000), device(120, 13020)), Forecast::Compiled);
        assert_eq!(of(device(90, 13000), device(75, 13000)), Forecast::NoCode);
    }
}
