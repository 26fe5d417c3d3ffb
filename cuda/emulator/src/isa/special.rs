//! Special registers, and the addresses of functions.

use rewarp_image::ptx::Operand;
use rewarp_trace::Dim3;

use super::decoder::Decoder;
use crate::Caveat;
use crate::layout::{GRID_WORKSPACE, MULTIPROCESSORS, RESERVED_SHARED};
use crate::run::{Context, LANES, Source, activity};

/// The value of a name that is no register or variable.
pub fn read(d: &mut Decoder, operand: &Operand) -> Option<Source> {
    match operand {
        Operand::Part(whole, part) => {
            let Operand::Symbol(name) = **whole else { return None };
            coordinate(d, name, ["x", "y", "z"].iter().position(|axis| axis == part)?)
        }
        Operand::Symbol(name) => match d.scope.module.ptx.function_index(name) {
            Some(function) => Some(d.uniform(move |context| context.job.module.pointers().value(function))),
            None => single(d, name),
        },
        _ => None,
    }
}

fn coordinate(d: &mut Decoder, name: &str, axis: usize) -> Option<Source> {
    let along = move |size: Dim3| u64::from([size.x, size.y, size.z][axis]);
    Some(match name {
        "%tid" => {
            let target = d.scratch();
            d.emit(move |context| {
                context.set_row(target.low, &context.job.thread_indices[context.warp.index as usize][axis]);
                Ok(())
            });
            target.into()
        }
        "%ntid" => d.uniform(move |context| along(context.job.launch.block)),
        "%ctaid" => d.uniform(move |context| along(context.block.index)),
        "%nctaid" => d.uniform(move |context| along(context.job.launch.grid)),
        _ => return None,
    })
}

fn single(d: &mut Decoder, name: &str) -> Option<Source> {
    let by_lane = |d: &mut Decoder, value: fn(u32) -> u32| {
        let (target, row) = (d.scratch(), std::array::from_fn(|lane| value(lane as u32)));
        d.emit(move |context| {
            context.set_row(target.low, &row);
            Ok(())
        });
        Source::from(target)
    };
    let workspace = |context: &Context| if context.job.launch.cooperative { GRID_WORKSPACE } else { 0 };
    Some(match name {
        "%laneid" => by_lane(d, |lane| lane),
        "%lanemask_eq" => by_lane(d, |lane| 1 << lane),
        "%lanemask_lt" => by_lane(d, |lane| !(u32::MAX << lane)),
        "%lanemask_le" => by_lane(d, |lane| !(u32::MAX << lane << 1)),
        "%lanemask_gt" => by_lane(d, |lane| u32::MAX << lane << 1),
        "%lanemask_ge" => by_lane(d, |lane| u32::MAX << lane),
        "%warpid" => d.uniform(|context| context.warp.index.into()),
        "%nwarpid" => d.constant(64),
        "%smid" => {
            d.caveat(Caveat::Clock);
            d.uniform(|context| context.block.rank % u64::from(MULTIPROCESSORS))
        }
        "%nsmid" => d.constant(MULTIPROCESSORS.into()),
        "%gridid" => d.constant(1),
        "%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo" => clock(d, 0),
        "%clock_hi" | "%globaltimer_hi" => clock(d, 32),
        "%dynamic_smem_size" => d.uniform(|context| context.job.launch.shared_bytes.into()),
        "%total_smem_size" => d.uniform(|context| context.block.shared.len() as u64 - RESERVED_SHARED),
        "%reserved_smem_offset_begin" | "%reserved_smem_offset_0" => Source::ZERO,
        "%reserved_smem_offset_1" => d.constant(RESERVED_SHARED / 4),
        "%reserved_smem_offset_end" | "%reserved_smem_offset_cap" => d.constant(RESERVED_SHARED),
        // Cooperative groups find the grid's barrier through these two.
        "%envreg1" => d.uniform(move |context| workspace(context) >> 32),
        "%envreg2" => d.uniform(workspace),
        _ if name.strip_prefix("%envreg").is_some_and(|n| n.parse::<u8>().is_ok()) => Source::ZERO,
        _ => return None,
    })
}

fn clock(d: &mut Decoder, shift: u32) -> Source {
    let target = d.wide_scratch();
    d.caveat(Caveat::Clock);
    d.emit(move |context| {
        context.in_turn()?;
        context.activity |= activity::POLLED | activity::LOOKED_OUT | activity::TIMED;
        context.set_values(target, &[context.now() >> shift; LANES]);
        Ok(())
    });
    target.into()
}
