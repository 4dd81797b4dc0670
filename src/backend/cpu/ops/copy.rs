//! Writes a parameter's low-precision copy outside a step.

use pulp::Arch;

use crate::backend::ParamPointers;
use crate::backend::cpu::task::CHUNK_LEN;
use crate::backend::cpu::tensor::TensorMatrix;
use crate::ir::MatrixShape;
use crate::linalg::simd::Real;
use crate::parallel::partition::split_tiles;
use crate::plan::ParamPlan;

/// `T` is the compute dtype.
///
/// # Safety
/// The weights and the copy must be valid for the layouts of `param`, and nothing else may access the copy.
pub unsafe fn run<T: Real>(param: &ParamPlan, shape: &MatrixShape, pointers: &ParamPointers, arch: Arch) {
    let mut buffer = [T::from_f64(0.0); CHUNK_LEN];
    let copy_dtype = param.param.copy_dtype.unwrap_or_default();
    for index in 0..param.matrices {
        let weights = TensorMatrix::new(pointers.weights, param.param.dtype, &param.weights, index, arch);
        let copy = TensorMatrix::new(pointers.low_precision_weights, copy_dtype, &param.copy, index, arch);
        let (weights, copy) = weights.zip(copy).expect("validation requires both addresses");
        for tile in split_tiles([0..shape.rows, 0..shape.columns], [1, CHUNK_LEN]) {
            // SAFETY: the tile is inside both matrices, and fits in `buffer`.
            unsafe {
                weights.gather(&tile, buffer.as_mut_ptr());
                copy.scatter(&tile, buffer.as_ptr(), None);
            }
        }
    }
}
