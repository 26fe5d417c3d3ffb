//! The machine code of kernels, as nvdisasm lists it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use rayon::prelude::*;
use rewarp_probes::{Disassembler, Kernel};
use rewarp_trace::{KernelId, ModuleId, Trace};

use super::{Gpu, kernel_name, recorded_module};
use crate::Error;
use crate::device::sweeping::with_idle_call;
use crate::device::{Call, SESSION_CACHE_VARIABLE};

const KEPT_BYTES: usize = 1 << 30;
/// About what a decoded instruction takes.
const INSTRUCTION_BYTES: usize = 512;
/// nvdisasm takes a third of a second to start, so each run lists several.
const KERNELS_A_RUN: usize = 8;

#[derive(Default)]
pub struct Kernels {
    /// Like the loaded modules, they stay until the worker ends.
    cubins: HashMap<ModuleId, &'static [u8]>,
    listed: HashMap<KernelId, Rc<Kernel<'static>>>,
    bytes: usize,
}

impl Kernels {
    fn keep(&mut self, id: KernelId, kernel: Kernel<'static>) -> Rc<Kernel<'static>> {
        if self.bytes > KEPT_BYTES {
            (self.listed, self.bytes) = Default::default();
        }
        self.bytes += kernel.code().image.len() + INSTRUCTION_BYTES * kernel.code().instructions.len();
        self.listed.entry(id).insert_entry(Rc::new(kernel)).get().clone()
    }
}

fn disassembler() -> Result<Disassembler, Error> {
    Ok(Disassembler::find()?.caching_in(std::env::var_os(SESSION_CACHE_VARIABLE).map(Into::into)))
}

impl Gpu {
    pub(super) fn kernel(&mut self, call: &Call<'_>) -> Result<Rc<Kernel<'static>>, Error> {
        if let Some(known) = self.probes.kernels.listed.get(&call.launch.kernel) {
            return Ok(known.clone());
        }
        let disassembler = disassembler()?;
        let kernel = Kernel::read(self.cubin(call)?, kernel_name(call), &disassembler)?;
        Ok(self.probes.kernels.keep(call.launch.kernel, kernel))
    }

    fn cubin(&mut self, call: &Call<'_>) -> Result<&'static [u8], Error> {
        Ok(match self.probes.kernels.cubins.entry(recorded_module(call).0) {
            Entry::Occupied(known) => known.get(),
            Entry::Vacant(place) => place.insert(self.modules.machine_code(call)?.leak()),
        })
    }

    /// On all cores. A failure comes again when the kernel is needed, and is reported then.
    pub(super) fn list_all(&mut self, trace: &Trace, kernels: &[KernelId]) {
        let Ok(disassembler) = disassembler() else { return };
        let mut by_module = BTreeMap::<_, Vec<_>>::new();
        for &id in kernels.iter().filter(|id| !self.probes.kernels.listed.contains_key(id)) {
            by_module.entry(trace.catalog().kernel(id).module).or_default().push(id);
        }
        let (cubins, sm) = (&mut self.probes.kernels.cubins, self.modules.sm());
        let packed = Vec::from_iter(by_module.keys().copied().filter(|it| !cubins.contains_key(it)));
        let unpack = |module: ModuleId| {
            let image = trace.bytes(&trace.catalog().module(module).image).ok()?;
            let rewarp_image::Code::Cubin(cubin) = rewarp_image::code_for(&image, sm).ok()? else {
                return None;
            };
            Some((module, &*cubin.into_owned().leak()))
        };
        cubins.par_extend(packed.into_par_iter().filter_map(unpack));
        let mut runs = Vec::new();
        for ids in by_module.values() {
            // The driver compiles PTX, on this thread.
            let cubin = with_idle_call(trace, ids[0], |call| self.cubin(call));
            runs.extend(
                cubin.into_iter().flat_map(|cubin| ids.chunks(KERNELS_A_RUN).map(move |it| (cubin, it))),
            );
        }
        let list = |&(cubin, ids): &(&'static [u8], &[KernelId])| {
            let names = Vec::from_iter(ids.iter().map(|&id| trace.catalog().kernel(id).name.as_str()));
            let kernels = Kernel::read_all(cubin, &names, &disassembler).into_iter().flatten();
            Vec::from_iter(ids.iter().zip(kernels).filter_map(|(&id, kernel)| Some((id, kernel.ok()?))))
        };
        // In rounds, so that what waits to be kept is bounded too.
        for round in runs.chunks(8 * rayon::current_num_threads()) {
            let listed: Vec<_> = round.par_iter().with_max_len(1).flat_map_iter(list).collect();
            listed.into_iter().for_each(|(id, kernel)| drop(self.probes.kernels.keep(id, kernel)));
        }
    }
}
