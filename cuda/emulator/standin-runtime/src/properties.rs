//! `cudaDeviceProp`, which CUDA 13 has shortened by fields from its middle.

use rewarp_driver::Driver;

use crate::{Result, get};

/// Numbers are `CUdevice_attribute`s.
enum Fields {
    Ints(&'static [i32]),
    Size(i32),
    OnlyIn12(i32),
    /// So many `int`s about textures and surfaces, which the emulator lacks.
    Zeros(usize),
}

use Fields::*;

/// From `sharedMemPerBlock` to `ipcEventSupported`. All that follows is 0 on the emulator.
#[rustfmt::skip]
const LAYOUT: &[Fields] = &[
    Size(8), Ints(&[12, 10]), Size(11), Ints(&[1, 2, 3, 4, 5, 6, 7]), OnlyIn12(13), Size(9), Ints(&[75, 76]),
    Size(14), Size(51), OnlyIn12(15), Ints(&[16]), OnlyIn12(17), Ints(&[18, 19]), OnlyIn12(20),
    Zeros(2), OnlyIn12(69), Zeros(37), Size(30), Ints(&[31, 32, 33, 34, 50, 35, 40, 41]), OnlyIn12(36),
    Ints(&[37, 38, 108, 39, 78, 79, 80]), Size(81), Ints(&[82, 83, 84, 85, 86]), OnlyIn12(87),
    Ints(&[88, 89, 90, 91, 95]), OnlyIn12(96), Size(97), Ints(&[100, 101, 106, 109]), Size(111), Ints(&[99]),
    Ints(&[112, 113, 114, 115, 116, 117, 118, 119, 121, 125]),
];

fn describe(driver: &Driver, properties: *mut u8, device: i32, is_12: bool) -> Result {
    let (mut name, mut uuid) = ([0u8; 256], [0; 16]);
    call!(driver.cuDeviceGetName(name.as_mut_ptr().cast(), 256, device))?;
    call!(driver.cuDeviceGetUuid_v2(&mut uuid, device))?;
    let total: usize = ask!(driver.cuDeviceTotalMem_v2(device))?;
    let mut bytes = [&name[..], &uuid, &[0; 16], &total.to_le_bytes()].concat();
    let mut push = |attribute: Option<i32>, size: usize| -> Result {
        let value =
            attribute.map_or(Ok(0i32), |attribute| ask!(driver.cuDeviceGetAttribute(attribute, device)))?;
        bytes.resize(bytes.len().next_multiple_of(size), 0);
        bytes.extend(&i64::from(value).to_le_bytes()[..size]);
        Ok(())
    };
    LAYOUT.iter().try_for_each(|fields| match *fields {
        Ints(attributes) => attributes.iter().try_for_each(|&attribute| push(Some(attribute), 4)),
        Size(attribute) => push(Some(attribute), 8),
        OnlyIn12(attribute) if is_12 => push(Some(attribute), 4),
        OnlyIn12(_) => Ok(()),
        Zeros(count) => (0..count).try_for_each(|_| push(None, 4)),
    })?;
    bytes.resize(if is_12 { 1032 } else { 1008 }, 0);
    // SAFETY: see the crate's header; those are the structure's sizes.
    get(properties).map(|_| unsafe { properties.copy_from(bytes.as_ptr(), bytes.len()) })
}

runtime! {
    fn cudaGetDeviceProperties_v2(properties: *mut u8, device: i32) |driver| {
        describe(driver, properties, device, true)
    }
    fn cudaGetDeviceProperties(properties: *mut u8, device: i32) |driver| {
        describe(driver, properties, device, false)
    }
}
