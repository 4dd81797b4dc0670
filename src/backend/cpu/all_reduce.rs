//! Packs the partial sums of a batch of shards into one all-reduce for each set of mesh axes and each dtype.

use pulp::Arch;

use super::arena::Arena;
use super::context::MatrixContext;
use super::task::TaskScope;
use crate::backend::{AllReduce, StepContext};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::ir;
use crate::memory::Address;

/// Completes the sums that the shards of `batch` are waiting for after `round`. Returns whether there were any.
///
/// # Safety
/// The step's addresses must be valid, and no context may be running.
pub unsafe fn complete_sums(
    step: &StepContext,
    arena: &Arena,
    batch: usize,
    round: usize,
    all_reduce: &mut AllReduce,
) -> Result<bool> {
    let tasks =
        TaskScope { arch: Arch::Scalar, thread_buffers: arena.get_thread_buffers(), is_pooled: false };
    let for_each_pending = |visit: &mut dyn FnMut(&MatrixContext, &ir::AllReduce)| {
        for pointers in step.iter_shards() {
            let matrices = step.plan.get_batch_matrices(step.param(pointers), batch);
            for index in matrices.clone() {
                let buffers = arena.get_buffers(pointers.id, index, matrices.start, 0);
                // SAFETY: no other context exists, and a matrix that waits has its own scratch in any slot.
                let context = unsafe { MatrixContext::new(step, pointers, buffers, tasks, 1.0) };
                arena
                    .get_schedule(pointers.id)
                    .find_all_reduce(&context, round)
                    .inspect(|op| visit(&context, op));
            }
        }
    };
    let mut completed_axes = None;
    loop {
        // Ascending order is the same in every process, so two groups never wait for each other.
        let mut next_axes = None;
        for_each_pending(&mut |_, op| {
            if Some(op.mesh_axes) > completed_axes && next_axes.is_none_or(|axes| op.mesh_axes < axes) {
                next_axes = Some(op.mesh_axes);
            }
        });
        let Some(mesh_axes) = next_axes else { return Ok(completed_axes.is_some()) };
        for dtype in [Dtype::F32, Dtype::F64] {
            let buffer = arena.get_all_reduce_buffer();
            // Visits each pending array with its address in the buffer, and returns their total size.
            let for_each_sum = |copy: &dyn Fn(Address, Address, usize)| {
                let mut offset = 0;
                for_each_pending(&mut |context, op| {
                    for sum in op.sums.iter().filter(|sum| op.mesh_axes == mesh_axes && sum.dtype == dtype) {
                        copy(context.get_address(sum), buffer.add(offset), sum.len() * dtype.size());
                        offset += sum.len() * dtype.size();
                    }
                });
                offset
            };
            // SAFETY: a sum is contiguous, and the buffer fits each shard's largest set of them.
            let bytes = for_each_sum(&|sum, packed, bytes| unsafe {
                packed.0.copy_from_nonoverlapping(sum.0, bytes)
            });
            if bytes > 0 {
                all_reduce(buffer, bytes / dtype.size(), dtype, mesh_axes)?;
                // SAFETY: the ranges are those that were packed.
                for_each_sum(&|sum, packed, bytes| unsafe {
                    sum.0.copy_from_nonoverlapping(packed.0, bytes)
                });
            }
        }
        completed_axes = next_axes;
    }
}
