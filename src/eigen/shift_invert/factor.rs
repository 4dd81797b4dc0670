//! The factorisations of A − σI, and solves with them.

use faer::{Mat, MatMut, MatRef};
use pulp::Arch;

use super::ldlt::Ldlt;
use super::lu::Lu;
use crate::eigen::operator::Operator;
use crate::eigen::panels::WIDTH;
use crate::error::Result;
use crate::memory::allocate_zeros;
use crate::parallel::partition::split_chunks;

pub enum Factor {
    Ldlt(Ldlt),
    Lu(Box<Lu>),
}

impl Factor {
    /// Whether its pivots prove that the matrix is positive definite.
    pub fn is_positive_definite(&self) -> bool {
        matches!(self, Self::Ldlt(factor) if factor.is_positive_definite())
    }

    /// y ← (A − σI)⁻¹ x, for row-major blocks of one column or of [`WIDTH`].
    pub fn solve(&mut self, arch: Arch, x: &[f64], y: &mut [f64], column_count: usize) {
        match self {
            Self::Ldlt(factor) if column_count == 1 => {
                factor.solve::<1>(arch, x.as_chunks().0, y.as_chunks_mut().0)
            }
            Self::Ldlt(factor) => factor.solve::<WIDTH>(arch, x.as_chunks().0, y.as_chunks_mut().0),
            Self::Lu(factor) => factor.solve(x, y, column_count),
        }
    }

    /// vectors ← (A − σI)⁻¹ · vectors. The solves count as passes of `operator`.
    pub fn solve_columns(&mut self, operator: &mut Operator, vectors: &mut Mat<f64>) -> Result<()> {
        let order = vectors.nrows();
        let width = if vectors.ncols() == 1 { 1 } else { WIDTH };
        let mut blocks = allocate_zeros(2 * order * width, "the eigensolver's vectors")?;
        let (x, y) = blocks.split_at_mut(order * width);
        for columns in split_chunks(0..vectors.ncols(), width) {
            let mut target = vectors.get_mut(.., columns);
            let count = target.ncols();
            MatMut::from_row_major_slice_mut(x, order, width).get_mut(.., ..count).copy_from(&target);
            self.solve(operator.ops.context.arch, x, y, width);
            operator.count_pass(width);
            target.copy_from(MatRef::from_row_major_slice(y, order, width).get(.., ..count));
        }
        Ok(())
    }
}
