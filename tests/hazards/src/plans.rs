//! Made-up addresses and plans to probe with, since the code is never run.

use rewarp_probes::{Guard, Log, Plan};
use rewarp_trace::history::Windows;
use rewarp_trace::{Data, Dim3, FunctionAddress, Module, Span, Variable};

pub const VARIABLES: u64 = 0x7abc_1234_0000;
pub const FUNCTIONS: u64 = 0x7def_5678_0000;

/// A recording's account of a cubin, with its symbols from [`VARIABLES`] and [`FUNCTIONS`] on.
pub fn recorded(cubin: &[u8]) -> Module {
    let inventory =
        rewarp_image::Code::Cubin(cubin.into()).inventory().expect("the cubin has been parsed before");
    let variables = inventory.variables.into_iter().zip((VARIABLES..).step_by(0x1000));
    let functions = inventory.address_taken_functions.into_iter().zip((FUNCTIONS..).step_by(0x1000));
    Module {
        image: Data::default(),
        variables: variables
            .map(|((name, constant), at)| Variable { name, span: Span::new(at, 8), constant })
            .collect(),
        functions: functions.map(|(name, address)| FunctionAddress { name, address }).collect(),
    }
}

/// Logs one block.
pub fn plan(guarded: bool) -> Plan {
    let (table, list) = (0x2e00_0000_0000, 0x2d00_0000_0000);
    Plan {
        block_size: Dim3::new(64, 1, 1),
        windows: Windows {
            shared: Span::new(0x7f00_0000_0000, 1 << 24),
            local: Span::new(0x7f01_0000_0000, 1 << 24),
        },
        scratch: 0xff_e400,
        extra_stack: 4096,
        log: Some(Log {
            block: Dim3::new(1, 0, 0),
            cluster_rank: 0,
            threads: 0..64,
            address: 0x2c00_0000_0000,
            len: 1 << 20,
        }),
        guard: guarded.then_some(Guard { table, list, shared_limit: 2048, focus_hold_ms: 1, hold_ms: 1 }),
    }
}
