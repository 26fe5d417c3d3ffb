//! Kernels of one warp for what differs between architectures, each with the values that it must compute.

use rewarp_driver::abi::Handle;
use rewarp_driver::{Driver, Shape};
use rewarp_replayer::Session;
use rewarp_trace::Dim3;
use rewarp_trace::history::{End, Outcome};

use super::require;
use crate::Result;

const THREADS: u32 = 32;
/// Far more than a thread takes, so that its history is whole.
const MOST_STEPS: u32 = 1 << 16;

pub struct Feature {
    pub name: &'static str,
    /// What it tries, in the plural.
    subject: &'static str,
    ptx: &'static str,
    first_architecture: u32,
    /// The words that a thread has in registers at some time. It stores the last.
    values: fn(u32) -> Vec<u32>,
}

/// Those that fewer GPUs have come last, so that each one's index gives its launch.
pub const FEATURES: [Feature; 4] = [
    Feature {
        name: "doubles",
        subject: "doubles",
        ptx: include_str!("doubles.ptx"),
        first_architecture: 75,
        values: |thread| {
            let x = f64::from(thread) / 3.0;
            let (sum, product) = (x + 0.3, x * 0.7);
            let words = |value: f64| [value.to_bits() as u32, (value.to_bits() >> 32) as u32];
            [x, sum, product, sum.mul_add(product, x)].into_iter().flat_map(words).collect()
        },
    },
    Feature {
        name: "tensor",
        subject: "products on tensor cores",
        ptx: include_str!("tensor.ptx"),
        first_architecture: 75,
        values: |thread| {
            let row = 2 * (thread & !3..(thread & !3) + 4).sum::<u32>();
            [row + 1, row + 2, row + 3, row + 4, 4 * row + 10].map(|it| (it as f32).to_bits()).into()
        },
    },
    Feature {
        name: "calls",
        subject: "indirect and recursive calls",
        ptx: include_str!("calls.ptx"),
        first_architecture: 75,
        values: |thread| match thread % 8 {
            even if even % 2 == 0 => vec![even * even],
            odd => (1..=odd).map(|last| (1..=last).map(|n| n * n * n).sum()).collect(),
        },
    },
    Feature {
        name: "async",
        subject: "asynchronous copies",
        ptx: include_str!("async.ptx"),
        first_architecture: 80,
        values: |thread| vec![1000 + thread, 1000 + (thread ^ 31), 3 * (1000 + (thread ^ 31))],
    },
];

/// Those that a GPU has, in the order of their launches.
pub fn of_architecture(sm: u32) -> impl Iterator<Item = &'static Feature> {
    FEATURES.iter().take_while(move |feature| feature.first_architecture <= sm)
}

impl Feature {
    fn stored_by(&self, thread: u32) -> u32 {
        (self.values)(thread).pop().unwrap_or_default()
    }

    /// In the recorded program.
    pub fn launch(&self, driver: &Driver) -> Result<()> {
        let module = driver.load_module(self.ptx.as_bytes())?;
        let (function, (results, len)) =
            (driver.function(module, "sample")?, driver.variable(module, "results")?);
        driver.launch(function, Shape::linear(1, THREADS), Handle::NULL, &[])?;
        let expected = (0..THREADS).flat_map(|thread| self.stored_by(thread).to_le_bytes());
        require(driver.read(results, len)?.into_iter().eq(expected), || {
            format!("the results of {} are wrong", self.subject)
        })
    }

    pub fn check(&self, session: &mut Session, launch: u64) -> Result<String> {
        session.set_window_steps(MOST_STEPS);
        let capture = session.capture(launch, Dim3::default(), Dim3::default())?;
        require(capture.outcome == Outcome::Identical, || format!("with probes: {:?}", capture.outcome))?;
        for (number, thread) in (0..THREADS).zip(&capture.history.threads) {
            require(thread.end == End::Exited, || format!("thread {number} ends as {:?}", thread.end))?;
            if let Some(missing) = (self.values)(number).into_iter().find(|it| !thread.values.contains(it)) {
                return Err(
                    format!("the history of thread {number} lacks {missing:#x}, which it computed").into()
                );
            }
        }
        Ok(format!("{} are logged with the right values", self.subject))
    }
}
