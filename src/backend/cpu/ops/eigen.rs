//! The symmetric eigendecomposition.

use faer::MatMut;
use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::{temp_mat_scratch, temp_mat_zeroed};
use faer::mat::AsMatMut;
use faer::reborrow::{Reborrow, ReborrowMut};

use crate::backend::cpu::context::{MatrixContext, StageScratch};
use crate::backend::cpu::tensor::panel::StridedLine;
use crate::dtype::Dtype;
use crate::ir::View;
use crate::linalg::simd::Real;
use crate::linalg::{eigh, small_eigh};

fn is_small(vectors: &View) -> bool {
    vectors.dtype == Dtype::F64 && vectors.rows.len <= small_eigh::MAX_ORDER
}

pub fn count_scratch_bytes<T: Real>(vectors: &View) -> usize {
    let order = vectors.rows.len;
    let solver = match is_small(vectors) {
        true => small_eigh::compute_scratch(order),
        false => eigh::compute_scratch::<T>(order),
    };
    StackReq::all_of(&[temp_mat_scratch::<T>(order, order).array(2), temp_mat_scratch::<T>(order, 1), solver])
        .unaligned_bytes_required()
}

pub fn run<T: Real>(context: &MatrixContext, operands: [&View; 3], scratch: StageScratch) {
    if is_small(operands[2]) {
        return solve_with(context, operands, scratch, |[input, values, vectors], stack| {
            small_eigh::solve(context.tasks.arch, input.rb(), values, vectors, stack)
        });
    }
    solve_with::<T>(context, operands, scratch, |[input, values, vectors], stack| {
        eigh::solve(input.rb(), values, vectors, stack)
    });
}

/// `solve` gets a copy of the matrix, puts the smallest eigenvalue first, and says whether it converged.
fn solve_with<T: Real>(
    context: &MatrixContext,
    [matrix, values, vectors]: [&View; 3],
    scratch: StageScratch,
    solve: impl FnOnce([MatMut<T>; 3], &mut MemStack) -> bool,
) {
    let order = matrix.rows.len;
    // SAFETY: the context's addresses are valid, and this stage runs alone.
    unsafe {
        let stack = MemStack::new(scratch);
        let (mut input, stack) = temp_mat_zeroed::<T, _, _>(order, order, stack);
        let (mut output, stack) = temp_mat_zeroed::<T, _, _>(order, order, stack);
        let (mut ascending, stack) = temp_mat_zeroed::<T, _, _>(order, 1, stack);
        let mut input = input.as_mat_mut();
        let mut output = output.as_mat_mut();
        let mut ascending = ascending.as_mat_mut();
        for row in 0..order {
            let start = context.get_address(matrix).add(row * matrix.row_stride * matrix.dtype.size());
            StridedLine { start, dtype: matrix.dtype, stride: matrix.column_stride as isize }.read(
                pulp::Scalar::new(),
                input.rb_mut().ptr_at_mut(0, row),
                order,
            );
        }
        let converged = solve([input, ascending.rb_mut(), output.rb_mut()], stack);
        assert!(converged, "an eigenproblem did not converge, so the state must hold a NaN or an infinity");
        context.get_matrix::<T>(values).copy_from(ascending.reverse_rows());
        context.get_matrix::<T>(vectors).copy_from(output.reverse_cols());
    }
}
