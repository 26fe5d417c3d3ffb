use std::cell::RefCell;
use std::ffi::{c_char, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use rewarp_driver::abi::{Handle, LaunchAttribute, LaunchConfig};
use rewarp_driver::{Driver, Status};

use crate::errors::INVALID_CONFIGURATION;
use crate::registry::kernel;
use crate::state::{device, has_libraries};
use crate::{Result, get, put};

type Pointers = *mut *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Dim3([u32; 3]);

/// `cudaLaunchConfig_t`. Its attributes are laid out as the driver's.
#[repr(C)]
pub struct Config {
    grid: Dim3,
    block: Dim3,
    shared_bytes: usize,
    stream: Handle,
    attributes: *const LaunchAttribute,
    attribute_count: u32,
}

/// The part of `cudaFuncAttributes` that CUDA 12 and 13 share.
#[repr(C)]
pub struct Attributes {
    sizes: [usize; 3],
    numbers: [i32; 13],
}

thread_local! {
    /// What stood in `<<<…>>>`. A kernel's arguments may launch kernels too, hence a stack. It has no
    /// destructor, so that those of the program can launch.
    static PENDING: ManuallyDrop<RefCell<Vec<Config>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

impl Config {
    fn plain(grid: Dim3, block: Dim3, shared_bytes: usize, stream: Handle) -> Self {
        Config { grid, block, shared_bytes, stream, attributes: std::ptr::null(), attribute_count: 0 }
    }

    /// A bad shape goes to the driver too, where the recorder sees it refused.
    fn launch(&self, driver: &Driver, function: usize, parameters: Pointers) -> Result {
        let &Config { grid: Dim3(grid), block: Dim3(block), .. } = self;
        let outcome = self.submit(driver, function, parameters);
        let mut bounds = grid.iter().chain(&block).zip([i32::MAX as u32, 65535, 65535, 1024, 1024, 64]);
        if !bounds.all(|(size, most)| (1..=most).contains(size)) || block.iter().product::<u32>() > 1024 {
            return Err(INVALID_CONFIGURATION);
        }
        outcome
    }

    fn submit(&self, driver: &Driver, function: usize, parameters: Pointers) -> Result {
        let &Config { grid: Dim3(grid), block: Dim3(block), stream, attributes, attribute_count, .. } = self;
        let shared_bytes = self.shared_bytes.try_into().map_err(|_| Status::INVALID_VALUE)?;
        let config = LaunchConfig { grid, block, shared_bytes, stream, attributes, attribute_count };
        let kernel = kernel(driver, function)?;
        if has_libraries(driver) {
            return call!(driver.cuLaunchKernelEx(&config, kernel, parameters, null_mut()));
        }
        // SAFETY: see the crate's header.
        let is_cooperative = unsafe { rewarp_driver::raw::shape(&config) }.cooperative;
        let ([x, y, z], [width, height, depth], shared) = (grid, block, shared_bytes);
        match is_cooperative {
            true => call!(driver.cuLaunchCooperativeKernel(
                kernel, x, y, z, width, height, depth, shared, stream, parameters
            )),
            false => call!(driver.cuLaunchKernel(
                kernel,
                x,
                y,
                z,
                width,
                height,
                depth,
                shared,
                stream,
                parameters,
                null_mut()
            )),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn __cudaPushCallConfiguration(
    grid: Dim3,
    block: Dim3,
    shared_bytes: usize,
    stream: Handle,
) -> u32 {
    PENDING.with(|pending| pending.borrow_mut().push(Config::plain(grid, block, shared_bytes, stream)));
    0
}

runtime! {
    fn __cudaPopCallConfiguration(grid: *mut Dim3, block: *mut Dim3, shared: *mut usize,
        stream: *mut Handle) |_| {
        let config = PENDING.with(|pending| pending.borrow_mut().pop()).ok_or(INVALID_CONFIGURATION)?;
        put(grid, config.grid).and(put(block, config.block))?;
        put(shared, config.shared_bytes).and(put(stream, config.stream))
    }
    fn cudaLaunchKernel | cudaLaunchKernel_ptsz(function: usize, grid: Dim3, block: Dim3,
        parameters: Pointers, shared_bytes: usize, stream: Handle) |driver| {
        Config::plain(grid, block, shared_bytes, stream).launch(driver, function, parameters)
    }
    fn __cudaLaunchKernel | __cudaLaunchKernel_ptsz(function: usize, grid: Dim3, block: Dim3,
        parameters: Pointers, shared_bytes: usize, stream: Handle) |driver| {
        Config::plain(grid, block, shared_bytes, stream).launch(driver, function, parameters)
    }
    fn cudaLaunchCooperativeKernel | cudaLaunchCooperativeKernel_ptsz(function: usize, grid: Dim3,
        block: Dim3, parameters: Pointers, shared_bytes: usize, stream: Handle) |driver| {
        let cooperative = LaunchAttribute::new(LaunchAttribute::COOPERATIVE, &[1]);
        let plain = Config::plain(grid, block, shared_bytes, stream);
        Config { attributes: &cooperative, attribute_count: 1, ..plain }.launch(driver, function, parameters)
    }
    fn cudaLaunchKernelExC | cudaLaunchKernelExC_ptsz(config: *const Config, function: usize,
        parameters: Pointers) |driver| {
        get(config)?.launch(driver, function, parameters)
    }
    fn cudaFuncGetAttributes(attributes: *mut Attributes, function: usize) |driver| {
        let (kernel, mut values) = (kernel(driver, function)?, [0; 16]);
        // Each field's `CUfunction_attribute`.
        let sources = [1, 2, 3, 0, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 15, 14];
        for (value, attribute) in values.iter_mut().zip(sources) {
            *value = ask!(driver.cuFuncGetAttribute(attribute, kernel))?;
        }
        let [shared, constant, local, numbers @ ..] = values;
        put(attributes, Attributes { sizes: [shared, constant, local].map(|size| size as usize), numbers })
    }
    fn cudaFuncSetAttribute(function: usize, attribute: i32, value: i32) |driver| {
        let kernel = kernel(driver, function)?;
        match has_libraries(driver) {
            true => call!(driver.cuKernelSetAttribute(attribute, value, kernel, device(driver)?)),
            false => call!(driver.cuFuncSetAttribute(kernel, attribute, value)),
        }
    }
    fn cudaFuncSetCacheConfig(function: usize, _config: i32) |driver| {
        kernel(driver, function).map(drop)
    }
    fn cudaFuncGetName(name: *mut *const c_char, function: usize) |driver| {
        let kernel = kernel(driver, function)?;
        call!(driver.cuKernelGetName(name, kernel))
    }
    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks: *mut i32, function: usize, threads: i32,
        shared_bytes: usize, _flags: u32) |driver| {
        let kernel = kernel(driver, function)?;
        call!(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes))
    }
    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut i32, function: usize, threads: i32,
        shared_bytes: usize) |driver| {
        let kernel = kernel(driver, function)?;
        call!(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes))
    }
}
