//! Loaded code. Modules and libraries are one thing here, as are functions and kernels: an image gets its
//! variables in a context when that context first uses it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_emulator::{Kernel, Module, Placement};
use rewarp_image::{HEAP_FUNCTIONS, HEAP_VARIABLE, debug, ptx};
use rewarp_trace::{Span, Variable};

use crate::context::{CONTEXTS, Context};
use crate::handles::{self, Handles};
use crate::space::{Kind, MEMORY, space};
use crate::{Result, explain, limits, lock, require};

pub static IMAGES: Handles<Image> = Handles::new();
pub static FUNCTIONS: Handles<Function> = Handles::new();

pub struct Image {
    pub handle: Handle,
    /// `None` if it has machine code only.
    ptx: Option<Arc<ptx::Module>>,
    pub has_page_kernels: bool,
    functions: Mutex<HashMap<String, Handle>>,
}

/// An image in one context.
pub struct Instance {
    module: Module,
    variables: Vec<Variable>,
}

pub struct Function {
    pub image: Arc<Image>,
    pub name: String,
    pub c_name: std::ffi::CString,
    /// Those that the program has set, by `CUfunction_attribute`.
    pub attributes: Mutex<BTreeMap<i32, i32>>,
}

impl Image {
    pub fn load(bytes: &[u8]) -> Result<Handle> {
        let unreadable = |status, error: &dyn ToString| {
            explain(status, format!("the emulator cannot load an image: {}", error.to_string()))
        };
        let text =
            rewarp_image::ptx_for(bytes, limits::SM).map_err(|it| unreadable(Status::INVALID_IMAGE, &it))?;
        let ptx =
            text.map(ptx::Module::parse).transpose().map_err(|it| unreadable(Status::INVALID_PTX, &it))?;
        let has_page_kernels = bytes == rewarp_driver::sketches::PTX.as_bytes()
            || [false, true].map(rewarp_driver::pages::ptx).iter().any(|it| bytes == it.as_bytes());
        let (handle, ptx) = (handles::fresh(), ptx.map(Arc::new));
        IMAGES.set(handle, Image { handle, ptx, has_page_kernels, functions: Mutex::default() });
        Ok(handle)
    }

    pub fn unload(handle: Handle) -> Result {
        let image = IMAGES.remove(handle)?;
        lock(&image.functions).drain().for_each(|(_, function)| drop(FUNCTIONS.remove(function)));
        for context in CONTEXTS.all() {
            let Some(instance) = lock(&context.instances).remove(&handle) else { continue };
            let _ = context.synchronize();
            instance.variables.iter().for_each(|variable| space().free(variable.span.start));
            if let Some((heap, _)) = lock(&context.heap).take_if(|(_, owner)| *owner == Some(handle)) {
                space().free(heap.start);
            }
        }
        Ok(())
    }

    /// `wanted` names what it is needed for.
    fn ptx(&self, wanted: &str) -> Result<&Arc<ptx::Module>> {
        self.ptx.as_ref().ok_or_else(|| {
            let reason = format!(
                "{} comes as machine code only, which needs a GPU; for the emulator, build it with PTX \
                 (nvcc -arch=sm_90, without -rdc)",
                debug::short_name(wanted)
            );
            explain(Status::NO_BINARY_FOR_GPU, reason)
        })
    }

    pub fn kernel_names(&self) -> Result<Vec<&str>> {
        let kernels = self.ptx("a module")?.functions.iter().filter(|it| it.kernel && it.is_defined());
        Ok(kernels.map(|kernel| kernel.name.as_str()).collect())
    }

    pub fn function(self: &Arc<Self>, name: &str) -> Result<Handle> {
        let found = self.ptx(name)?.function(name);
        require(found.is_some_and(|it| it.kernel && it.is_defined()), Status::NOT_FOUND)?;
        let c_name = std::ffi::CString::new(name).map_err(|_| Status::NOT_FOUND)?;
        let function =
            Function { image: self.clone(), name: name.into(), c_name, attributes: Mutex::default() };
        Ok(*lock(&self.functions).entry(name.into()).or_insert_with(|| FUNCTIONS.add(function)))
    }

    pub fn variable(&self, context: &Context, name: &str) -> Result<Span> {
        let instance = self.instance(context, name)?;
        if name == HEAP_VARIABLE
            && let Some((heap, owner)) = &mut *lock(&context.heap)
            && *owner.get_or_insert(self.handle) == self.handle
        {
            return Ok(*heap);
        }
        let listed = instance.variables.iter().find(|variable| variable.name == name);
        listed.map(|variable| variable.span).ok_or(Status::NOT_FOUND)
    }

    fn instance(&self, context: &Context, wanted: &str) -> Result<Arc<Instance>> {
        let mut instances = lock(&context.instances);
        if let Some(instance) = instances.get(&self.handle) {
            return Ok(instance.clone());
        }
        let ptx = self.ptx(wanted)?;
        let allocate = |size, kind| Ok(Span::new(space().allocate(size, kind, context.owner())?, size));
        let in_memory =
            ptx.variables.iter().filter(|it| it.is_in_global_memory() && !it.external && it.size > 0);
        let variables = in_memory.map(|variable| {
            let span =
                allocate(variable.size, if variable.managed { Kind::Managed } else { Kind::Variable })?;
            Ok(Variable { name: variable.name.clone(), span, constant: variable.space == ptx::Space::Const })
        });
        let variables = variables.collect::<Result<Vec<_>>>()?;

        let mut heap = lock(&context.heap);
        if heap.is_none() && HEAP_FUNCTIONS.iter().any(|name| ptx.function(name).is_some()) {
            let span = allocate(lock(&context.limits)[limits::HEAP_LIMIT].max(1), Kind::Variable)?;
            MEMORY.fill(span, &[0]).map_err(|_| Status::OUT_OF_MEMORY)?;
            *heap = Some((span, None));
        }
        let placement = Placement { variables: &variables, functions: &[], initialize: true };
        let module =
            Module::load(ptx.clone(), &MEMORY, placement).map_err(|it| explain(Status::INVALID_PTX, it))?;
        Ok(instances.entry(self.handle).or_insert(Arc::new(Instance { module, variables })).clone())
    }
}

impl Function {
    pub fn kernel(&self, context: &Context) -> Result<Kernel> {
        self.image.instance(context, &self.name)?.module.kernel(&self.name).map_err(|_| Status::NOT_FOUND)
    }

    pub fn declaration(&self) -> Result<&ptx::Function> {
        self.image.ptx(&self.name)?.function(&self.name).ok_or(Status::NOT_FOUND)
    }

    /// The compute capability that it was compiled for.
    pub fn target(&self) -> Result<u32> {
        Ok(self.image.ptx(&self.name)?.sm)
    }
}
