//! Householder QR factorisation with LAPACK's column order and signs.
//!
//! faer's `qr_in_place` omits the reflection of a column whose residual is below 16·(m − row)·ε of its norm, and
//! shifts the later columns. In f32 that changes most of Q for an ill-conditioned matrix. This module reflects
//! every column, and stores the result in faer's format.

use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::householder::{
    apply_block_householder_sequence_on_the_left_in_place_scratch,
    apply_block_householder_sequence_on_the_left_in_place_with_conj,
    apply_block_householder_transpose_on_the_left_in_place_with_conj, make_householder_in_place,
    upgrade_householder_factor,
};
use faer::linalg::qr::no_pivoting::factor::recommended_block_size;
use faer::linalg::{temp_mat_scratch, temp_mat_zeroed};
use faer::mat::AsMatMut;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Conj, MatMut, Par};

use super::simd::Real;

/// The scratch that [`factorize_in_place`] needs for a matrix of this shape.
pub fn compute_scratch<T: Real>(row_count: usize, column_count: usize) -> StackReq {
    let block_size = recommended_block_size::<T>(row_count, column_count);
    let apply = apply_block_householder_sequence_on_the_left_in_place_scratch::<T>(
        row_count,
        block_size,
        column_count,
    );
    temp_mat_scratch::<T>(block_size, column_count).and(apply)
}

/// Writes R to the upper triangle of `matrix`, which must not be wide, and the thin Q to `q`, which must be zero.
pub fn factorize_in_place<T: Real>(mut matrix: MatMut<T>, mut q: MatMut<T>, stack: &mut MemStack) {
    let (row_count, column_count) = matrix.shape();
    let block_size = recommended_block_size::<T>(row_count, column_count);
    let (mut factors, stack) = temp_mat_zeroed::<T, _, _>(block_size, column_count, stack);
    let mut factors = factors.as_mat_mut();
    for start in (0..column_count).step_by(block_size) {
        let width = block_size.min(column_count - start);
        let factor = factors.rb_mut().submatrix_mut(0, start, width, width);
        eliminate_columns(matrix.rb_mut().get_mut(start.., start..), factor, stack);
    }
    q.rb_mut().diagonal_mut().fill(T::from_f64(1.0));
    apply_block_householder_sequence_on_the_left_in_place_with_conj(
        matrix.rb(),
        factors.rb(),
        Conj::No,
        q,
        Par::Seq,
        stack,
    );
}

/// Factorises as many leading columns of `matrix` as `factor` has, and applies their reflections to the other
/// columns. `factor` receives the triangular factor of the block reflection.
fn eliminate_columns<T: Real>(matrix: MatMut<T>, mut factor: MatMut<T>, stack: &mut MemStack) {
    let width = factor.ncols();
    let (mut panel, trailing) = matrix.split_at_col_mut(width);
    if width == 1 {
        let (mut head, tail) = panel.rb_mut().col_mut(0).split_at_row_mut(1);
        factor[(0, 0)] = make_householder_in_place(&mut head[0], tail).tau;
    } else {
        let half = width / 2;
        eliminate_columns(panel.rb_mut(), factor.rb_mut().get_mut(..half, ..half), stack);
        eliminate_columns(
            panel.rb_mut().get_mut(half.., half..),
            factor.rb_mut().get_mut(half.., half..),
            stack,
        );
        upgrade_householder_factor(factor.rb_mut(), panel.rb(), width, 1, Par::Seq);
    }
    if trailing.ncols() > 0 {
        apply_block_householder_transpose_on_the_left_in_place_with_conj(
            panel.rb(),
            factor.rb(),
            Conj::No,
            trailing,
            Par::Seq,
            stack,
        );
    }
}
