//! How a matrix is spread over the registers of a warp.
//!
//! Every layout is made of tiles of 8 lines. A line is in 4 neighbouring lanes, each of which has a run of
//! consecutive elements. Lines are the rows of A and of the accumulators, and the columns of B; so B is
//! kept transposed throughout.

use super::types::Type;
use crate::run::{Context, LANES};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    A,
    B,
    Accumulator,
}

#[derive(Clone)]
pub struct Fragment {
    ty: Type,
    pub lines: usize,
    pub columns: usize,
    /// The words that a lane has, as rows of the register file.
    rows: Vec<u32>,
    /// For each lane in turn, where each of its elements is in the matrix.
    cells: Vec<usize>,
}

impl Fragment {
    /// More registers than the matrix needs hold it again, as `wmma` has it for `f16`.
    pub fn new(role: Role, ty: Type, [lines, columns]: [usize; 2], rows: Vec<u32>) -> Option<Fragment> {
        let run = if role == Role::Accumulator { 2 } else { (32 / ty.bits as usize).max(1) };
        let (down, across, held) = (lines / 8, columns / (4 * run), rows.len() * 32 / ty.bits as usize);
        let needed = down * across * run;
        if lines * columns != needed * LANES || needed == 0 || held == 0 || !held.is_multiple_of(needed) {
            return None;
        }
        // The hardware has no wide shape, so it computes the transpose of such a product.
        if role == Role::Accumulator && columns == 32 {
            let tall = Fragment::new(role, ty, [columns, lines], rows)?;
            let cells = tall.cells.iter().map(|cell| cell % lines * columns + cell / lines).collect();
            return Some(Fragment { lines, columns, cells, ..tall });
        }
        let cell = |lane: usize, element: usize| {
            let tile = element / run % (down * across);
            // Tiles go down as far as one hardware instruction reaches, then across, then on down.
            let pair = if role == Role::B && lines < 32 { 1 } else { down.min(2) };
            let (line, column) = (tile / (pair * across) * pair + tile % pair, tile / pair % across);
            (line * 8 + lane / 4) * columns + (column * 4 + lane % 4) * run + element % run
        };
        let cells = (0..LANES * held).map(|at| cell(at / held, at % held)).collect();
        Some(Fragment { ty, lines, columns, rows, cells })
    }

    /// The cells that a lane holds.
    pub fn cells_of(&self, lane: usize) -> &[usize] {
        let held = self.cells.len() / LANES;
        &self.cells[lane * held..][..held]
    }

    /// Each element's lane, bit offset among that lane's words, and cell.
    fn elements(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let bits = self.ty.bits as usize;
        (0..LANES).flat_map(move |lane| {
            self.cells_of(lane).iter().enumerate().map(move |(n, &cell)| (lane, n * bits, cell))
        })
    }

    /// The bits of each element of the matrix, line by line.
    pub fn read(&self, context: &Context) -> Vec<u64> {
        let rows: Vec<_> = self.rows.iter().map(|&row| context.row(row)).collect();
        let mut matrix = vec![0; self.lines * self.columns];
        self.elements().for_each(|(lane, bit, cell)| {
            let high = if self.ty.bits == 64 { u64::from(rows[bit / 32 + 1][lane]) << 32 } else { 0 };
            matrix[cell] = (high | u64::from(rows[bit / 32][lane] >> (bit % 32))) & self.ty.mask();
        });
        matrix
    }

    pub fn write(&self, context: &mut Context, matrix: &[u64]) {
        let mut words = vec![[0; LANES]; self.rows.len()];
        self.elements().for_each(|(lane, bit, cell)| {
            let value = matrix[cell] & self.ty.mask();
            words[bit / 32][lane] |= (value as u32) << (bit % 32);
            if self.ty.bits == 64 {
                words[bit / 32 + 1][lane] = (value >> 32) as u32;
            }
        });
        self.rows.iter().zip(&words).for_each(|(&row, values)| context.set_row(row, values));
    }
}
