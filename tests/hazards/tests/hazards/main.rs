//! Probes on the output of every toolkit, the checker's own checks, and the survey of a library.

mod faults;
mod survey;
mod toolkits;

use rewarp_probes::Disassembler;

const SOURCE: &str = "every_toolkit.cu";

fn disassembler() -> Disassembler {
    Disassembler::at(&rewarp_toolkit::tool("nvdisasm"))
}
