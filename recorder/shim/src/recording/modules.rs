//! Images and their kernels. A framework loads far more than it runs, so an image enters the trace only
//! when one of its kernels or variables is first used.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::OnceLock;

use rewarp_driver::Shape;
use rewarp_driver::abi::Handle;
use rewarp_image::Inventory;
use rewarp_trace::{
    Dim3, Event, FunctionAddress, KernelId, Launch, MemoryKind, ModuleId, Origin, Span, Variable,
};

use super::{Recording, relaxed};
use crate::host;
use crate::interpose::driver;

#[derive(Default)]
pub struct Modules {
    images: HashMap<Handle, Image>,
    /// From a library's module in the recorded context to the library.
    aliases: HashMap<Handle, Handle>,
    /// From a function or kernel to its image and its index there.
    kernels: HashMap<Handle, (Handle, usize)>,
    modules_logged: u32,
    kernels_logged: u32,
}

struct Image {
    bytes: Cow<'static, [u8]>,
    /// A library outlives contexts; a module does not.
    is_library: bool,
    kernels: Vec<Kernel>,
    indices: HashMap<String, usize>,
    logged: Option<LoggedModule>,
}

struct LoggedModule {
    id: ModuleId,
    handle: Handle,
    variables: Vec<Span>,
}

#[derive(Default)]
struct Kernel {
    name: String,
    /// Each with whether the trace has it.
    attributes: BTreeMap<i32, (i32, bool)>,
    logged: Option<(KernelId, Vec<Range<usize>>)>,
}

/// What to log if the driver accepts a launch.
pub enum Prepared {
    Launch(Launch),
    Unknown,
    Nothing,
}

impl Modules {
    pub fn load(&mut self, handle: Handle, bytes: Cow<'static, [u8]>, is_library: bool) {
        self.aliases.remove(&handle);
        let image = Image { bytes, is_library, kernels: Vec::new(), indices: HashMap::new(), logged: None };
        self.images.insert(handle, image);
    }

    pub fn is_library(&self, handle: Handle) -> bool {
        self.images.get(&handle).is_some_and(|image| image.is_library)
    }

    pub fn alias_module(&mut self, module: Handle, library: Handle) {
        self.aliases.insert(module, library);
    }

    fn image_of(&self, module: Handle) -> Handle {
        self.aliases.get(&module).copied().unwrap_or(module)
    }

    pub fn name_kernel(&mut self, handle: Handle, module: Handle, name: String) {
        let module = self.image_of(module);
        let Some(image) = self.images.get_mut(&module) else {
            self.kernels.remove(&handle);
            return;
        };
        let index = *image.indices.entry(name.clone()).or_insert(image.kernels.len());
        if index == image.kernels.len() {
            image.kernels.push(Kernel { name, ..Kernel::default() });
        }
        self.kernels.insert(handle, (module, index));
    }

    /// A kernel's image and its index there. The runtime has private ways to get a handle, so one that no
    /// hook has seen is shown to the driver.
    fn place_of(&mut self, handle: Handle) -> Option<(Handle, usize)> {
        if !self.kernels.contains_key(&handle) && handle != Handle::NULL {
            let (module, name) = relaxed(|| driver().identify(handle))?;
            // A library's module is nobody's alias until it is asked for, which loads it. So only the
            // libraries that are known to have the name are asked.
            let libraries =
                self.images.iter().filter(|(_, image)| image.is_library && image.indices.contains_key(&name));
            let owner = libraries.map(|(&library, _)| library).find(|&library| {
                !self.images.contains_key(&self.image_of(module))
                    && relaxed(|| driver().module_of_library(library)) == Ok(module)
            });
            self.name_kernel(handle, owner.unwrap_or(module), name);
        }
        self.kernels.get(&handle).copied()
    }

    pub fn alias_kernel(&mut self, function: Handle, kernel: Handle) {
        if let Some(place) = self.place_of(kernel) {
            self.kernels.insert(function, place);
        }
    }

    pub fn set_attribute(&mut self, function: Handle, attribute: i32, value: i32) {
        if let Some((image, index)) = self.place_of(function)
            && let Some(image) = self.images.get_mut(&image)
        {
            let known = image.kernels[index].attributes.entry(attribute).or_insert((value, false));
            *known = (value, *known == (value, true));
        }
    }

    pub(super) fn forget_context(&mut self) {
        self.images.retain(|_, image| image.is_library);
        self.kernels.retain(|_, (image, _)| self.images.contains_key(image));
        self.aliases.clear();
        for image in self.images.values_mut() {
            image.logged = None;
            for kernel in &mut image.kernels {
                kernel.logged = None;
                kernel.attributes.values_mut().for_each(|(_, logged)| *logged = false);
            }
        }
    }
}

impl Recording {
    pub fn unload(&mut self, handle: Handle) {
        let Some(image) = self.modules.images.remove(&handle) else { return };
        if !image.kernels.is_empty() {
            self.modules.kernels.retain(|_, (image, _)| *image != handle);
        }
        self.modules.aliases.retain(|_, library| *library != handle);
        image.logged.into_iter().flat_map(|module| module.variables).for_each(|span| self.unmap(span));
    }

    pub fn variable_wanted(&mut self, module: Handle) {
        if self.enter_context() {
            self.logged_module(self.modules.image_of(module));
        }
    }

    /// Logs all that a launch depends on. `pack` lays out the parameter bytes, given where each one goes.
    pub fn prepare_launch(
        &mut self,
        function: Handle,
        shape: Shape,
        stream: Handle,
        pack: impl FnOnce(&[Range<usize>]) -> Vec<u8>,
    ) -> Prepared {
        let Some(stream) = self.working_stream(stream) else { return Prepared::Nothing };
        let Some((kernel, layout)) = self.logged_kernel(function) else { return Prepared::Unknown };
        let parameters = pack(layout);
        self.lend_managed();
        self.lend_pinned_inputs(&parameters, stream);
        let dim = |[x, y, z]: [u32; 3]| Dim3 { x, y, z };
        let Shape { grid, block, shared_bytes, cooperative, cluster } = shape;
        let (grid, block, cluster) = (dim(grid), dim(block), cluster.map(dim));
        Prepared::Launch(Launch {
            kernel,
            stream,
            grid,
            block,
            shared_bytes,
            parameters,
            cooperative,
            cluster,
        })
    }

    pub fn launched(&mut self, prepared: Prepared) {
        match prepared {
            Prepared::Launch(launch) => self.log.event(Event::Launch(launch)),
            Prepared::Unknown => self.unsupported("a launch of a kernel whose image was not seen"),
            Prepared::Nothing => return,
        }
        self.schedule.has_news = true;
    }

    /// Where each of a kernel's parameters goes.
    pub fn parameter_layout(&mut self, function: Handle) -> Option<&[Range<usize>]> {
        self.enter_context().then(|| self.logged_kernel(function))?.map(|(_, layout)| layout)
    }

    fn logged_kernel(&mut self, function: Handle) -> Option<(KernelId, &[Range<usize>])> {
        let (image, index) = self.modules.place_of(function)?;
        let (module, handle) = self.logged_module(image)?;
        let sm = self.context.as_ref()?.sm;
        let image = self.modules.images.get_mut(&image)?;
        let kernel = &mut image.kernels[index];
        if kernel.logged.is_none() {
            let from_driver = relaxed(|| driver().parameters(driver().function(handle, &kernel.name).ok()?));
            let from_image =
                || rewarp_image::code_for(&image.bytes, sm).ok()?.parameters(&kernel.name).ok()?;
            kernel.logged = Some((KernelId(self.modules.kernels_logged), from_driver.or_else(from_image)?));
            self.modules.kernels_logged += 1;
            self.log.event(Event::Kernel(rewarp_trace::Kernel { module, name: kernel.name.clone() }));
        }
        let (id, layout) = kernel.logged.as_ref()?;
        for (&attribute, (value, logged)) in &mut kernel.attributes {
            if !std::mem::replace(logged, true) {
                self.log.event(Event::KernelAttribute { kernel: *id, attribute, value: *value });
            }
        }
        Some((*id, layout))
    }

    /// The image's number in the trace, and its module in the recorded context.
    fn logged_module(&mut self, handle: Handle) -> Option<(ModuleId, Handle)> {
        let image = self.modules.images.get_mut(&handle)?;
        if let Some(logged) = &image.logged {
            return Some((logged.id, logged.handle));
        }
        let module =
            if image.is_library { relaxed(|| driver().module_of_library(handle)).ok()? } else { handle };
        let inventory = inventory(&image.bytes, self.context.as_ref()?.sm);
        let lacking = match &inventory {
            Ok(inventory) => inventory.uses_heap.then(|| "the heap of device-side malloc".into()),
            Err(error) => Some(format!("the variables of an image ({error})")),
        };
        let (variables, functions) = relaxed(|| locate(module, inventory.unwrap_or_default()));
        let spans: Vec<_> = variables.iter().map(|variable| variable.span).collect();

        let id = ModuleId(self.modules.modules_logged);
        self.modules.modules_logged += 1;
        image.logged = Some(LoggedModule { id, handle: module, variables: spans.clone() });
        self.log.event_with(&image.bytes, |image| {
            Event::Module(rewarp_trace::Module { image, variables, functions })
        });
        spans.iter().for_each(|&span| self.map_region(span, MemoryKind::Variable));
        self.log_contents(&spans, Origin::Initializer);
        lacking.inspect(|what| self.unsupported(what));
        Some((id, module))
    }
}

/// The emulator runs PTX, whose variables are not always those of the machine code beside it.
fn inventory(image: &[u8], sm: u32) -> Result<Inventory, rewarp_image::Error> {
    if std::env::var_os(super::EMULATED_VARIABLE).is_none() {
        return rewarp_image::code_for(image, sm)?.inventory();
    }
    let ptx = rewarp_image::ptx_for(image, sm)?.map(rewarp_image::Code::Ptx);
    let mut inventory = ptx.map(|code| code.inventory()).transpose()?.unwrap_or_default();
    inventory.variables.push((rewarp_image::HEAP_VARIABLE.into(), false));
    Ok(Inventory { uses_heap: false, ..inventory })
}

/// Asks the driver where it put a module's variables and functions.
fn locate(module: Handle, inventory: Inventory) -> (Vec<Variable>, Vec<FunctionAddress>) {
    let variables = inventory.variables.into_iter().filter_map(|(name, constant)| {
        let (start, len) = driver().variable(module, &name).ok().filter(|&(_, len)| len > 0)?;
        Some(Variable { name, span: Span { start, len }, constant })
    });
    let functions = inventory.address_taken_functions.into_iter().filter_map(|name| {
        let function = driver().function(module, &name).ok()?;
        Some(FunctionAddress { address: host::words_of(function)[code_address_word()?], name })
    });
    (variables.collect(), functions.collect())
}

/// Which word of the driver's record of a function is the address of its code. The layout is private and
/// may change, so it is found by loading a function whose address a variable gives away.
fn code_address_word() -> Option<usize> {
    const PTX: &str = ".version 7.0\n.target sm_52\n.address_size 64\n.visible .func callee() { ret; }\n\
        .visible .global .u64 pointer = callee;\n.visible .entry kernel() { ret; }\n";
    static WORD: OnceLock<Option<usize>> = OnceLock::new();
    *WORD.get_or_init(|| {
        let module = driver().load_module(&driver().link(PTX).ok()?).ok()?;
        let callee = driver().function(module, "callee").ok()?;
        let pointer = driver().variable(module, "pointer").ok()?;
        let address = u64::from_le_bytes(driver().read_on_new_stream(pointer.0).ok()?);
        host::words_of(callee).iter().position(|&word| word == address && address != 0)
    })
}
