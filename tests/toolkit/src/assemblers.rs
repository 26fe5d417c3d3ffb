//! The ptxas of several toolkits. Each writes cubins in its own way, and libraries ship them all.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{build, fetch_wheels, produce, run, workspace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Assembler {
    /// Of the wheel.
    pub version: &'static str,
}

impl Assembler {
    /// 11.8 is the last of CUDA 11. 12.0 to 12.2 write a wrong link in section headers. From 12.4 optimised code
    /// has a call graph. 12.9 is the last with the old ELF header, and the one after it is the newest.
    pub const ALL: [Assembler; 6] = [
        Assembler { version: "11.8.89" },
        Assembler { version: "12.0.140" },
        Assembler { version: "12.2.140" },
        Assembler { version: "12.4.131" },
        Assembler { version: "12.9.86" },
        Assembler { version: "13.5.79.post1" },
    ];

    /// The ptxas itself, from NVIDIA's wheel.
    pub fn program(self) -> PathBuf {
        let (package, folder) = match self.version.split('.').next() {
            Some(major @ ("11" | "12")) => (format!("nvidia-cuda-nvcc-cu{major}"), "cuda_nvcc"),
            _ => ("nvidia-cuda-nvcc".to_owned(), "cu13"),
        };
        let wheel = format!("{package}=={}", self.version);
        fetch_wheels(&format!("ptxas-{}", self.version), &["--no-deps", &wheel])
            .join(format!("nvidia/{folder}/bin/ptxas"))
    }

    /// A cubin of a CUDA source. `level` is `-G`, or `-lineinfo` for optimised code.
    ///
    /// Older wheels have no front end, so the PTX is nvcc's, labelled with a version that all of them accept.
    pub fn cubin(self, source: &Path, sm: u32, level: &str) -> Vec<u8> {
        let ptx = build(source, &["-ptx", level, &format!("-arch=compute_{}", sm.min(80))]);
        let name = format!("{}-{}-sm{sm}.cubin", ptx.file_name().unwrap().display(), self.version);
        let cubin = produce(&workspace().join("target/cuda").join(name), |output| {
            let text = fs::read_to_string(&ptx).expect("nvcc has written the PTX");
            let lines = text.lines().map(|it| if it.starts_with(".version") { ".version 7.8" } else { it });
            let relabelled = output.with_extension("ptx");
            fs::write(&relabelled, lines.collect::<Vec<_>>().join("\n")).expect("cannot write to target/");
            // The flags that nvcc passes for these levels.
            let flags: &[_] =
                if level == "-G" { &["-g", "--dont-merge-basicblocks", "--return-at-end"] } else { &[level] };
            let mut ptxas = Command::new(self.program());
            run(ptxas.arg(format!("-arch=sm_{sm}")).args(flags).arg(relabelled).arg("-o").arg(output));
        });
        fs::read(cubin).expect("ptxas has written the cubin")
    }
}
