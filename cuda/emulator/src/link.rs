//! Gathers a kernel and its callees into one decoded program.

use std::collections::{BTreeSet, HashMap};

use rewarp_image::HEAP_FUNCTIONS;
use rewarp_image::ptx::{self, Operand, Space};

use crate::flow;
use crate::isa::{self, Constants, Frame, Scope, SharedLayout};
use crate::layout::RESERVED_SHARED;
use crate::module::Loaded;
use crate::run::{Control, Function, Op, Program};

/// Every function that a pointer can lead to. A recorded pointer may come from any kernel of the module.
fn address_taken(ptx: &ptx::Module) -> Vec<&str> {
    let references = ptx.variables.iter().flat_map(|v| &v.initializer).flat_map(|data| &data.references);
    let mut names: Vec<_> = references.map(|reference| reference.symbol.as_str()).collect();
    for body in ptx.functions.iter().filter_map(|function| ptx.body(function).ok()) {
        names.extend(body.instructions.iter().filter(|it| it.opcode != "call").flat_map(|it| it.symbols()));
    }
    names
}

fn calls_indirectly(instruction: &ptx::Instruction) -> bool {
    instruction.opcode == "call" && instruction.operands.iter().any(|o| matches!(o, Operand::Register(_)))
}

impl Program {
    pub fn link(module: &Loaded, kernel: usize) -> Result<Program, ptx::Error> {
        let ptx = &*module.ptx;
        let (mut members, mut indices) = (vec![kernel], HashMap::from([(kernel, 0)]));
        let (mut bodies, mut names, mut indirect) = (Vec::new(), BTreeSet::new(), false);
        while let Some(&next) = members.get(bodies.len()) {
            let body = ptx.body(&ptx.functions[next])?;
            let mut used: Vec<_> = body.instructions.iter().flat_map(|it| it.symbols()).collect();
            if !indirect && body.instructions.iter().any(calls_indirectly) {
                indirect = true;
                used.extend(address_taken(ptx).into_iter().filter(|name| ptx.function(name).is_some()));
            }
            for index in used.iter().filter_map(|name| ptx.function_index(name)) {
                let callable = ptx.functions[index].is_defined() && !ptx.functions[index].kernel;
                if callable && *indices.entry(index).or_insert(members.len()) == members.len() {
                    members.push(index);
                }
            }
            names.extend(used);
            bodies.push(body);
        }

        let shared = SharedLayout::new(module, &bodies, &names);
        let locals = bodies.iter().flat_map(|body| &body.variables).filter(|v| v.space == Space::Local);
        let stack_align = locals.map(|variable| variable.align).fold(16, u64::max);
        let (mut ops, mut functions, mut constants) = (Vec::new(), Vec::new(), Constants::new());
        for (function, (body, &index)) in bodies.iter().zip(&members).enumerate() {
            let frame = Frame::new(&ptx.functions[index], body, stack_align);
            let entry = ops.len() as u32;
            let scope =
                Scope { module, indices: &indices, shared: &shared, body, frame: &frame, function, entry };
            let (mut own, prologue, rows) = isa::decode(&scope, &mut constants);
            rank(&mut own, entry);
            ops.append(&mut own);
            let Frame { local_bytes, reach, registers, .. } = frame;
            let first_register =
                functions.last().map_or(0, |it: &Function| it.first_register + it.registers.len() as u32);
            functions.push(Function {
                index,
                entry,
                rows,
                local_bytes,
                reach,
                registers,
                first_register,
                prologue,
            });
        }
        Ok(Program {
            ops,
            functions,
            indices,
            constants: constants.rows,
            stack_start: if bodies.iter().any(isa::uses_arena) { isa::ARENA_BYTES } else { 0 },
            static_shared_bytes: shared.static_end - RESERVED_SHARED,
            dynamic_shared_start: shared.dynamic_start,
            uses_heap: HEAP_FUNCTIONS.iter().any(|name| names.contains(name)),
        })
    }
}

/// Sets `rank` and `joins`, and drops the implied `ret` at the end if nothing leads to it.
fn rank(ops: &mut Vec<Op>, entry: u32) {
    let successors: Vec<Vec<usize>> = (0..ops.len())
        .map(|at| {
            let (targets, goes_on) = match &ops[at].control {
                Control::Branch(target) => (std::slice::from_ref(target), false),
                Control::Table(_, targets) => (&targets[..], false),
                Control::Return | Control::Exit => (&[][..], false),
                _ => (&[][..], true),
            };
            let next = (goes_on || ops[at].guard.is_some()).then_some(at + 1);
            targets.iter().map(|target| (target - entry) as usize).chain(next).collect()
        })
        .collect();
    let ranks = flow::ranks(&successors);
    for (at, rank) in ranks.iter().enumerate() {
        ops[at].rank = entry + rank.unwrap_or(0);
        if !matches!(ops[at].control, Control::Next) {
            successors[at].iter().for_each(|&to| ops[to].joins = true);
        }
    }
    if ranks.last() == Some(&None) {
        ops.pop();
    }
}
