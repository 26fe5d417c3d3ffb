//! Compiles, loads and launches, and checks the rules that every history obeys.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Mutex;

use rewarp_emulator::{Ending, Kernel, Launch, Memory, Module, Options, Placement, Probe, Report};
use rewarp_image::ptx;
use rewarp_trace::history::{AccessKind, End, Space, Thread};
use rewarp_trace::{Dim3, History, Span};

pub const BUILDS: [&[&str]; 2] = [&["-G", "-arch=sm_90"], &["-O2", "-lineinfo", "-arch=sm_80"]];
/// 16 MiB are mapped here.
pub const OUT: u64 = 0x7f12_0000_0000;

pub struct Rig {
    pub memory: Memory,
    pub module: Module,
}

pub fn compile(source: &Path, build: &[&str]) -> ptx::Module {
    let path = rewarp_toolkit::build(source, &[build, &["-ptx"]].concat());
    ptx::Module::parse(std::fs::read_to_string(path).unwrap()).unwrap()
}

pub fn line(x: u32) -> Dim3 {
    Dim3::new(x, 1, 1)
}

pub fn index(x: u32) -> Dim3 {
    Dim3::new(x, 0, 0)
}

pub fn probing(block: u32) -> Options<'static> {
    Options { probe: Some(Probe { block: index(block), warp: None, budget: 64 << 20 }), ..Options::default() }
}

impl Rig {
    pub fn new(ptx: ptx::Module) -> Rig {
        let memory = Memory::new();
        memory.map(Span::new(OUT, 16 << 20)).unwrap();
        Rig { module: Module::load(ptx, &memory, Placement::default()).unwrap(), memory }
    }

    /// A file of `tests/kernels`, in each build.
    pub fn each_build(name: &str) -> [Rig; 2] {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/kernels").join(name);
        BUILDS.map(|build| Rig::new(compile(&source, build)))
    }

    pub fn from_text(functions: &str) -> Rig {
        Rig::new(
            ptx::Module::parse(format!(".version 8.5\n.target sm_90a\n.address_size 64\n{functions}"))
                .unwrap(),
        )
    }

    /// By its exact name, or else by its name in the source.
    pub fn kernel(&self, name: &str) -> Kernel {
        let mangled = self
            .module
            .ptx()
            .functions
            .iter()
            .find(|f| f.name.starts_with(&format!("_Z{}{name}", name.len())));
        self.module.kernel(mangled.map_or(name, |function| &function.name)).unwrap()
    }

    /// Each argument is cut to its parameter's size.
    pub fn launch(&self, name: &str, [grid, block]: [u32; 2], arguments: &[u64], options: Options) -> Report {
        let (kernel, mut parameters) = (self.kernel(name), Vec::new());
        for (parameter, argument) in kernel.function().parameters.iter().zip(arguments) {
            parameters.resize(parameter.offset as usize, 0);
            parameters.extend(&argument.to_le_bytes()[..parameter.variable.size as usize]);
        }
        let launch = Launch {
            grid: line(grid),
            block: line(block),
            shared_bytes: 32 << 10,
            parameters: &parameters,
            cooperative: true,
        };
        let report = kernel.run(&launch, &options).unwrap();
        report.history.iter().for_each(check);
        report
    }

    /// Runs a kernel of one zeroed buffer to its end, and returns an int for each thread and one more.
    pub fn results(&self, name: &str, shape: [u32; 2], options: Options) -> Vec<i32> {
        self.memory.fill(Span::new(OUT, 1 << 20), &[0]).unwrap();
        assert_eq!(self.launch(name, shape, &[OUT], options).ending, Ending::Finished, "{name}");
        self.ints(OUT, (shape[0] * shape[1]) as usize + 1)
    }

    /// The report, and what the kernel printed.
    pub fn listen(&self, name: &str, shape: [u32; 2], options: Options) -> (Report, String) {
        let text = Mutex::new(Vec::new());
        let sink = |_, bytes: &[u8]| text.lock().unwrap().extend_from_slice(bytes);
        let report = self.launch(name, shape, &[OUT], Options { sink: Some(&sink), ..options });
        (report, String::from_utf8(text.into_inner().unwrap()).unwrap())
    }

    pub fn ints(&self, address: u64, count: usize) -> Vec<i32> {
        let mut bytes = vec![[0; 4]; count];
        self.memory.read(address, bytes.as_flattened_mut()).unwrap();
        bytes.into_iter().map(i32::from_le_bytes).collect()
    }

    pub fn put<const N: usize>(&self, address: u64, values: impl IntoIterator<Item = [u8; N]>) {
        self.memory.write(address, &values.into_iter().flatten().collect::<Vec<_>>()).unwrap();
    }
}

pub fn last_text<'h>(history: &'h History, thread: &Thread) -> &'h str {
    &history.code.instructions[*thread.steps.last().unwrap() as usize].text
}

/// Values match steps, and every load from the thread's own memory or shared memory gets the latest store.
fn check(history: &History) {
    let code = &history.code;
    let mut accesses = Vec::new();
    for (rank, thread) in history.threads.iter().enumerate() {
        let finished = thread.steps.len().saturating_sub(usize::from(thread.end != End::Exited));
        let writes =
            thread.steps[..finished].iter().flat_map(|&step| &code.instructions[step as usize].writes);
        assert_eq!(
            writes.map(|&register| code.registers[register as usize].words()).sum::<usize>(),
            thread.values.len()
        );
        assert!(thread.accesses.is_sorted_by_key(|access| access.step));
        assert!(thread.accesses.iter().all(|access| (access.step as usize) < finished));
        assert!(thread.active_lanes.iter().all(|change| change.value >> (rank % 32) & 1 == 1));
        accesses.extend(thread.accesses.iter().map(|access| (rank, access)));
    }
    let whole = history.threads.iter().all(|thread| thread.end != End::LogFull);
    accesses.sort_by_key(|(_, access)| access.began);
    let mut bytes = HashMap::new();
    for (rank, access) in accesses {
        let owner = match access.space {
            Space::Local | Space::Parameter => Some(rank),
            Space::Shared if whole => None,
            _ => continue,
        };
        let span = access.span.unwrap();
        for (address, byte) in (span.start..span.end()).zip(access.value.unwrap()) {
            let before = bytes.insert((owner, address), byte).unwrap_or(0);
            assert!(access.kind != AccessKind::Load || before == byte, "thread {rank}: {access:?}");
        }
    }
}
