//! Symmetric eigenproblems of any order, on faer.

use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch};
use faer::{MatMut, MatRef, Par};

use super::simd::Real;

/// The scratch that [`solve`] needs for a matrix of this order.
pub fn compute_scratch<T: Real>(order: usize) -> StackReq {
    self_adjoint_evd_scratch::<T>(order, ComputeEigenvectors::Yes, Par::Seq, Default::default())
}

/// Writes the eigenpairs, smallest first, of the matrix whose lower triangle is in `matrix`. `values` has one column.
/// Returns false if the iteration does not converge, which requires a NaN or an infinity.
pub fn solve<T: Real>(
    matrix: MatRef<T>,
    values: MatMut<T>,
    vectors: MatMut<T>,
    stack: &mut MemStack,
) -> bool {
    let diagonal = values.col_mut(0).as_diagonal_mut();
    self_adjoint_evd(matrix, diagonal, Some(vectors), Par::Seq, stack, Default::default()).is_ok()
}
