//! The QR factorization of a square matrix.

use faer::dyn_stack::MemStack;
use faer::linalg::{temp_mat_scratch, temp_mat_zeroed};
use faer::mat::AsMatMut;
use faer::reborrow::ReborrowMut;

use crate::backend::cpu::context::{MatrixContext, StageScratch};
use crate::ir::View;
use crate::linalg::qr;
use crate::linalg::simd::Real;

pub fn count_scratch_bytes<T: Real>(order: usize) -> usize {
    temp_mat_scratch::<T>(order, order)
        .array(2)
        .and(qr::compute_scratch::<T>(order, order))
        .unaligned_bytes_required()
}

pub fn run<T: Real>(context: &MatrixContext, matrix: &View, q: &View, scratch: StageScratch) {
    let order = matrix.rows.len;
    // SAFETY: the context's addresses are valid, and this stage runs alone.
    unsafe {
        let stack = MemStack::new(scratch);
        let (mut reflections, stack) = temp_mat_zeroed::<T, _, _>(order, order, stack);
        let (mut result, stack) = temp_mat_zeroed::<T, _, _>(order, order, stack);
        let mut reflections = reflections.as_mat_mut();
        let mut result = result.as_mat_mut();
        reflections.copy_from(context.get_matrix::<T>(matrix));
        qr::factorize_in_place(reflections, result.rb_mut(), stack);
        context.get_matrix::<T>(q).copy_from(result);
    }
}
