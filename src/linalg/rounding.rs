//! The random bits of stochastic rounding.

use pulp::Simd;

use super::simd::MAX_LANES;

/// Noise for stochastic rounding: the high bits of a·index + b, with a and b redrawn for each step.
///
/// That makes each weight's noise uniform, independent from step to step, and nearly independent of any
/// one other weight's, which is all that the mean and variance of the rounding errors depend on.
#[derive(Clone, Copy, Default)]
pub struct StochasticRounding {
    first: u32,
    row_increment: u32,
    column_increment: u32,
}

impl StochasticRounding {
    /// The noise for a row-major matrix of `column_count` columns, whose first entry has the index `first`.
    pub fn new(key: u64, first: usize, column_count: usize) -> Self {
        let a = key as u32 | 1;
        let b = (key >> 32) as u32;
        Self {
            first: a.wrapping_mul(first as u32).wrapping_add(b),
            row_increment: a.wrapping_mul(column_count as u32),
            column_increment: a,
        }
    }

    pub fn transposed(self) -> Self {
        Self { row_increment: self.column_increment, column_increment: self.row_increment, ..self }
    }

    /// The noise for the part of the matrix from this entry on.
    #[inline(always)]
    pub fn offset_by(self, row: usize, column: usize) -> Self {
        let increment = self
            .row_increment
            .wrapping_mul(row as u32)
            .wrapping_add(self.column_increment.wrapping_mul(column as u32));
        Self { first: self.first.wrapping_add(increment), ..self }
    }

    /// The noise for one entry and those after it in its row.
    #[inline(always)]
    pub fn generate_noise<S: Simd>(&self, simd: S, row: usize, column: usize) -> S::u32s {
        const LANE_INDICES: [u32; MAX_LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        let indices = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&LANE_INDICES[..S::U32_LANES]));
        let increment = simd.mul_u32s(indices, simd.splat_u32s(self.column_increment));
        simd.add_u32s(simd.splat_u32s(self.offset_by(row, column).first), increment)
    }
}
