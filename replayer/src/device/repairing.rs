//! The work of a sketch, done on the host. A device may have a faster way.

use rewarp_trace::Span;
use rewarp_trace::sketch::{Correction, sums_of};

use super::Device;
use crate::Error;

pub fn sketch_on_host(device: &mut (impl Device + ?Sized), groups: &[Span]) -> Result<Vec<u8>, Error> {
    let sums = groups.iter().map(|&group| Ok(sums_of(&device.read(group)?)));
    sums.collect::<Result<Vec<_>, _>>().map(|sums| sums.concat())
}

pub fn correct_on_host(device: &mut (impl Device + ?Sized), corrections: &[Correction]) -> Result<(), Error> {
    corrections.iter().try_for_each(|correction| {
        let replayed = device.read(Span::new(correction.address, 4))?;
        device.write(correction.address, &correction.apply(std::array::from_fn(|index| replayed[index])))
    })
}

#[cfg(test)]
mod tests {
    use rewarp_driver::sketches::{KERNEL, PTX, THREADS};
    use rewarp_emulator::{Ending, Launch, Memory, Module, Options, Placement};
    use rewarp_trace::Dim3;
    use rewarp_trace::sketch::{GROUP_LEN, groups_of, sums_len};

    use super::*;

    /// The stand-in driver does not run the PTX, so only this test and a GPU do.
    #[test]
    fn the_kernel_makes_the_same_sums_as_the_host_and_none_once_it_is_cancelled() {
        let (memory, control, to, from) = (Memory::new(), 1 << 32, 2 << 32, (3 << 32) + 4);
        let module =
            Module::load(rewarp_image::ptx::Module::parse(PTX).unwrap(), &memory, Placement::default())
                .unwrap();
        let bytes: Vec<_> = (0..GROUP_LEN + 30_000).map(|at| (at.wrapping_mul(at) >> 7) as u8).collect();
        for span in [Span::new(control, 8), Span::new(to, 4096), Span::new(from, bytes.len() as u64)] {
            memory.map(span).unwrap();
        }
        memory.write(from, &bytes).unwrap();
        memory.write(control, &5u64.to_le_bytes()).unwrap();
        for (len, batch) in [(4, 5), (4100, 5), (bytes.len() as u64, 6), (4100, 4)] {
            let (span, parameters) =
                (Span::new(0, len), [control, batch, from, len, to].map(u64::to_le_bytes));
            let (grid, block) = (Dim3::new(groups_of(span).count() as u32, 1, 1), Dim3::new(THREADS, 1, 1));
            let launch = Launch {
                grid,
                block,
                shared_bytes: 0,
                parameters: parameters.as_flattened(),
                cooperative: false,
            };
            let report = module.kernel(KERNEL).unwrap().run(&launch, &Options::default()).unwrap();
            let mut sums = vec![0; sums_len(span) as usize];
            memory.read(to, &mut sums).unwrap();
            let summed = |group: Span| {
                if batch < 5 { &[] } else { &bytes[group.start as usize..group.end() as usize] }
            };
            let expected: Vec<_> = groups_of(span).flat_map(|group| sums_of(summed(group))).collect();
            assert!(report.ending == Ending::Finished && sums == expected, "{len} bytes in batch {batch}");
        }
    }
}
