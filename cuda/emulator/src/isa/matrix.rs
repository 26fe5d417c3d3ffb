//! Warp-wide matrix instructions: `mma`, `wmma`, `ldmatrix`, `stmatrix` and `movmatrix`.

use super::decoder::Decoder;
use super::format::{F64, Rounding};
use super::fragment::{Fragment, Role};
use super::moves::elements;
use super::tensor::{self, Arithmetic};
use super::types::Type;
use crate::Caveat;
use crate::run::{Context, LANES, Source, Stop, lanes};

/// From a name such as `m16n8k16`.
fn shape(name: &str) -> Option<[usize; 3]> {
    let (m, rest) = name.strip_prefix('m')?.split_once('n')?;
    let (n, k) = rest.split_once('k')?;
    let size =
        |digits: &str| digits.parse().ok().filter(|size: &usize| size.is_power_of_two() && *size <= 256);
    Some([size(m)?, size(n)?, size(k)?])
}

/// Runs an action once the whole warp has come.
fn aligned(
    d: &mut Decoder,
    action: impl Fn(&mut Context) -> Result<(), Stop> + Send + Sync + 'static,
) -> Option<()> {
    d.ignore(|modifier| matches!(modifier, "sync" | "aligned"));
    let everyone = d.constant(u32::MAX.into());
    d.collective(everyone, Source::ZERO, |d| {
        d.emit(action);
        Some(())
    })
}

/// The rows of an operand's registers.
fn words(d: &mut Decoder, operand: usize, ty: Type, written: bool) -> Option<Vec<u32>> {
    let (values, word) = (elements(d.operand(operand)?), if ty.bits >= 32 { ty } else { Type::B32 });
    if !written {
        return d.pack(values, word);
    }
    let registers = values.iter().map(|value| d.written(value)).collect::<Option<Vec<_>>>()?;
    Some(registers.into_iter().flat_map(|(first, rows)| first..first + rows).collect())
}

fn fragment(
    d: &mut Decoder,
    operand: usize,
    role: Role,
    ty: Type,
    [m, n, k]: [usize; 3],
) -> Option<Fragment> {
    let size = match role {
        Role::A => [m, k],
        Role::B => [n, k],
        Role::Accumulator => [m, n],
    };
    let written = operand == 0;
    Fragment::new(role, ty, size, words(d, operand, Some(ty).filter(|ty| ty.bits <= 64)?, written)?)
}

/// The types are those of D, A, B and C.
fn multiply(d: &mut Decoder, size: [usize; 3], [result, left, right, addend]: [Type; 4]) -> Option<()> {
    let width = if left.bits == 32 && d.opcode() == "wmma" { 4 } else { 16 };
    let arithmetic = match (left.format(), d.one_of(&["xor", "and"])) {
        (Some(_), _) => Arithmetic::Float { rounding: d.take_rounding().unwrap_or(Rounding::Nearest), width },
        (None, Some(operation)) => Arithmetic::Bits { xor: d.flag("popc").then_some(operation == "xor")? },
        (None, None) => Arithmetic::Integer { saturate: d.flag("satfinite") },
    };
    if left.format().is_some_and(|format| format != F64) {
        d.caveat(Caveat::TensorCore);
    }
    let (out, a) = (fragment(d, 0, Role::Accumulator, result, size)?, fragment(d, 1, Role::A, left, size)?);
    let (b, c) = (fragment(d, 2, Role::B, right, size)?, fragment(d, 3, Role::Accumulator, addend, size)?);
    aligned(d, move |context| {
        let inputs = [&a, &b, &c].map(|fragment| fragment.read(context));
        let (types, inputs) = ([left, right, addend, result], inputs.each_ref().map(Vec::as_slice));
        out.write(context, &tensor::multiply(arithmetic, types, size[2], inputs));
        Ok(())
    })
}

pub fn mma(d: &mut Decoder) -> Option<()> {
    let size = d.take(shape).filter(|_| d.flag("row") && d.flag("col"))?;
    let types = [d.take_type()?, d.take_type()?, d.take_type()?, d.take_type()?];
    multiply(d, size, types)
}

pub fn wmma(d: &mut Decoder) -> Option<()> {
    let (operation, size) = (d.one_of(&["load", "store", "mma"])?, d.take(shape)?);
    if operation == "mma" {
        // A fragment's registers hold the same elements whichever way it lay in memory.
        d.ignore(|modifier| matches!(modifier, "row" | "col"));
        let types = match std::iter::from_fn(|| d.take_type()).collect::<Vec<_>>()[..] {
            [result, addend] => Type::from_name("f16").map(|half| [result, half, half, addend])?,
            [result, left, right, addend] => [result, left, right, addend],
            _ => return None,
        };
        return multiply(d, size, types);
    }
    let role = match d.one_of(&["a", "b", "c", "d"])? {
        "a" => Role::A,
        "b" => Role::B,
        _ => Role::Accumulator,
    };
    let (stores, by_line) =
        (operation == "store", (d.one_of(&["row", "col"])? == "row") != (role == Role::B));
    let (window, ty) = (d.take_window(), d.take_type()?);
    let (part, address) = (fragment(d, stores.into(), role, ty, size)?, d.address((!stores).into(), window)?);
    let stride = match d.operand(2) {
        Some(_) => d.source(2, Type::B32)?,
        None => d.constant(if by_line { part.columns } else { part.lines } as u64),
    };
    let len = ty.bits.div_ceil(8) as usize;
    aligned(d, move |context| {
        let locate = |context: &Context, lane, cell: usize| {
            let (line, column) = ((cell / part.columns) as u64, (cell % part.columns) as u64);
            let (major, minor) = if by_line { (line, column) } else { (column, line) };
            let bit = (major * context.value(stride, lane) + minor) * u64::from(ty.bits);
            (context.place(&address, lane).plus(bit / 8), bit % 8)
        };
        context.fault_lanes(|context, lane| {
            part.cells_of(lane)
                .iter()
                .find_map(|&cell| context.fault_at(locate(context, lane, cell).0, len as u64, len as u64))
        })?;
        let mut matrix = if stores { part.read(context) } else { vec![0; part.lines * part.columns] };
        for lane in lanes(context.mask) {
            for &cell in part.cells_of(lane) {
                let ((place, shift), mut bytes) = (locate(context, lane, cell), matrix[cell].to_le_bytes());
                if stores {
                    context.write(lane, place, &bytes[..len]);
                } else {
                    context.read(lane, place, &mut bytes[..len]);
                    matrix[cell] = u64::from_le_bytes(bytes) >> shift;
                }
            }
        }
        if !stores {
            part.write(context, &matrix);
        }
        Ok(())
    })
}

/// Where element `2 * lane + half` of an 8 by 8 matrix is, or that of its transpose.
fn line_and_column(lane: usize, half: usize, transposed: bool) -> (usize, usize) {
    let (line, column) = (lane / 4, lane % 4 * 2 + half);
    if transposed { (column, line) } else { (line, column) }
}

pub fn rearrange(d: &mut Decoder) -> Option<()> {
    let ty = d.take_type().filter(|ty| ty.bits == 16 && d.flag("m8n8"))?;
    let (transposed, stores) = (d.flag("trans"), d.opcode() == "stmatrix");
    if d.opcode() == "movmatrix" {
        let (target, [source]) = (d.target()?, d.sources(Type::B32)?);
        return aligned(d, move |context| {
            let element = |lane, half| {
                let (line, column) = line_and_column(lane, half, transposed);
                context.row(source.low)[line * 4 + column / 2] >> (column % 2 * 16) & 0xffff
            };
            context
                .set_row(target.low, &std::array::from_fn(|lane| element(lane, 0) | element(lane, 1) << 16));
            Ok(())
        });
    }
    let (window, count) =
        (d.take_window(), d.take(|modifier| modifier.strip_prefix('x')?.parse::<usize>().ok())?);
    let rows = words(d, stores.into(), ty, !stores).filter(|rows| rows.len() == count && count <= 4)?;
    let address = d.address((!stores).into(), window)?;
    aligned(d, move |context| {
        // Each of the first lanes gives the address of one line of 16 bytes.
        let lines: [_; LANES] = std::array::from_fn(|lane| context.place(&address, lane));
        let faults: Vec<_> = lines[..count * 8].iter().map(|&line| context.fault_at(line, 16, 16)).collect();
        let mut unowned = faults
            .iter()
            .enumerate()
            .filter(|(lane, _)| context.mask >> lane & 1 == 0)
            .find_map(|(_, cause)| cause.clone());
        context.fault_lanes(|_, lane| faults.get(lane).cloned().flatten().or_else(|| unowned.take()))?;
        let len = if transposed { 2 } else { 4 };
        for (matrix, &row) in rows.iter().enumerate() {
            let mut words = *context.row(row);
            for lane in lanes(context.mask) {
                let mut bytes = words[lane].to_le_bytes();
                for (half, piece) in bytes.chunks_mut(len).enumerate() {
                    let (line, column) = line_and_column(lane, half, transposed);
                    let place = lines[matrix * 8 + line].plus(column as u64 * 2);
                    if stores { context.write(lane, place, piece) } else { context.read(lane, place, piece) }
                }
                words[lane] = u32::from_le_bytes(bytes);
            }
            if !stores {
                context.set_row(row, &words);
            }
        }
        Ok(())
    })
}
