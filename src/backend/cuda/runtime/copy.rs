//! Writes the low-precision copies outside a step.

use super::arena::convert_layout;
use crate::backend::ParamPointers;
use crate::backend::cuda::abi::{CopyDescriptor, THREADS};
use crate::backend::cuda::driver::{ContextGuard, CudaStream, Kernel};
use crate::error::Result;
use crate::plan::Plan;

const MAX_BLOCK_COUNT: usize = 4096;

/// # Safety
/// As for [`Backend::write_copies`](crate::backend::Backend::write_copies), and `stream` must be valid.
pub unsafe fn launch_copy(
    context_guard: &ContextGuard,
    plan: &Plan,
    pointers: &ParamPointers,
    stream: CudaStream,
) -> Result<()> {
    let param = &plan.params[pointers.id];
    let matrix_shape = plan.programs[param.program].matrix_shape;
    let block_count = param.elements().div_ceil(THREADS).clamp(1, MAX_BLOCK_COUNT);
    let descriptor = CopyDescriptor {
        weights: pointers.weights.into(),
        copy: pointers.low_precision_weights.into(),
        weights_layout: convert_layout(&param.weights, param.param.dtype, false),
        copy_layout: convert_layout(&param.copy, param.param.copy_dtype.unwrap_or_default(), false),
        shape: [param.matrices, matrix_shape.rows, matrix_shape.columns].map(|len| len as i64),
        block_count: block_count as i64,
    };
    // SAFETY: the caller guarantees this function's preconditions.
    unsafe { context_guard.launch(Kernel::WriteCopy, block_count as u32, &descriptor, stream) }
}
