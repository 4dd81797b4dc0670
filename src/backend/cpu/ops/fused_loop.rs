//! Expressions and thin products that share a long axis, run together on a few rows at a time.
//!
//! The rows stay in cache from one operation to the next, and the tasks join once for all of them.

use std::ops::Range;

use super::elementwise;
use crate::backend::cpu::context::{MatrixContext, StageScratch};
use crate::backend::cpu::task::ThreadBuffers;
use crate::dtype::Dtype;
use crate::ir::fusion;
use crate::ir::{MatMul, Op, View};
use crate::linalg::simd::{Real, with_real};
use crate::linalg::strided::{Strided, add_partials};
use crate::linalg::thin_gemm::ThinGemm;
use crate::memory::{Address, LayoutBuilder};
use crate::parallel::partition::{Partition, split_chunks};

/// Rows that go through all the operations before the next rows start.
const CHUNK_ROWS: usize = 192;
/// The maximum length of a thin product's two short axes.
pub const MAX_THIN_LEN: usize = 256;

struct LoopOp {
    op: usize,
    /// The sum, and the offset of its partial among a task's.
    sum: Option<(View, usize)>,
}

pub struct FusedLoop {
    partition: Partition,
    ops: Vec<LoopOp>,
    /// One task's partial sums.
    partials: LayoutBuilder,
}

impl FusedLoop {
    pub fn new(len: usize, ops: &[fusion::FusedOp]) -> Self {
        let mut partials = LayoutBuilder::default();
        let ops = ops.iter().map(|&fusion::FusedOp { op, sum }| LoopOp {
            op,
            sum: sum.map(|sum| (sum, partials.reserve(sum.len() * sum.dtype.size()))),
        });
        Self { partition: Partition::new(len, 2 * CHUNK_ROWS, 32), ops: ops.collect(), partials }
    }

    pub fn count_scratch_bytes(&self) -> usize {
        self.partition.task_count * self.partials.bytes
    }

    pub fn run(&self, context: &MatrixContext, scratch: StageScratch) {
        let scratch = Address::from_ptr(scratch[..self.count_scratch_bytes()].as_mut_ptr());
        context.tasks.for_each(self.partition.task_count, |task, buffers| {
            let partials = scratch.add(task * self.partials.bytes);
            // SAFETY: these operations were fused only if different rows do not depend on
            // each other, and each task has its own partials.
            unsafe {
                partials.0.write_bytes(0, self.partials.bytes);
                for rows in split_chunks(self.partition.get_range(task), CHUNK_ROWS) {
                    for LoopOp { op, sum } in &self.ops {
                        let partial = sum.map(|(_, offset)| partials.add(offset));
                        run_rows(context, &context.program.ops[*op].1, rows.clone(), partial, buffers);
                    }
                }
            }
        });
        for (sum, offset) in self.ops.iter().filter_map(|op| op.sum) {
            let partials = scratch.add(offset);
            // SAFETY: the tasks have finished, and each has written a partial at this offset.
            unsafe { with_real!(sum.dtype, sum_partials(self, context, &sum, partials)) };
        }
    }
}

/// # Safety
/// `first` must be the address of task 0's partial of `sum`, and no task may be running.
unsafe fn sum_partials<T: Real>(fused_loop: &FusedLoop, context: &MatrixContext, sum: &View, first: Address) {
    let partials = Strided::row_major(first.cast::<T>(), fused_loop.partials.bytes / size_of::<T>());
    // SAFETY: `sum` is contiguous, and each task's partial has its length.
    unsafe {
        add_partials(context.get_address(sum).cast(), partials, fused_loop.partition.task_count, sum.len())
    }
}

/// # Safety
/// `rows` must be in bounds and `partial` must fit the sum of `op`. No other task may access either.
unsafe fn run_rows(
    context: &MatrixContext,
    op: &Op,
    rows: Range<usize>,
    partial: Option<Address>,
    buffers: ThreadBuffers,
) {
    // SAFETY: this task owns `rows` and `partial`.
    unsafe {
        match op {
            Op::Elementwise(expr, sink) => {
                let dtype = if expr.is_f64 { Dtype::F64 } else { context.program.matrix_shape.compute_dtype };
                let partial = partial.unwrap_or_default().cast();
                with_real!(dtype, elementwise::run(context, expr, sink, rows, partial, buffers))
            }
            Op::MatMul(op) => with_real!(op.product.dtype, multiply(context, op, rows, partial, buffers)),
            _ => unreachable!("a fused loop holds only `Elementwise` and `MatMul`"),
        }
    }
}

/// # Safety
/// As for [`run_rows`].
unsafe fn multiply<T: Real>(
    context: &MatrixContext,
    op: &MatMul,
    rows: Range<usize>,
    partial: Option<Address>,
    buffers: ThreadBuffers,
) {
    let [left, right, product] = [op.left, op.right, op.product].map(|view| context.get_strided::<T>(&view));
    let columns = op.right.columns.len;
    let gemm = if let Some(partial) = partial {
        let operands = [
            left.t().skip_rows(rows.start).t(),
            right.skip_rows(rows.start),
            Strided::row_major(partial.cast(), columns),
        ];
        ThinGemm::new([op.left.rows.len, columns, rows.len()], operands, true)
    } else {
        let operands = [left.skip_rows(rows.start), right, product.skip_rows(rows.start)];
        let base = op.base.map(|base| context.get_strided(&base).skip_rows(rows.start));
        ThinGemm {
            base,
            sign: T::from_f64(op.sign),
            ..ThinGemm::new([rows.len(), columns, op.left.columns.len], operands, false)
        }
    };
    // SAFETY: the verifier checked the shapes, and the depth is at most `CHUNK_ROWS` or `MAX_THIN_LEN`.
    unsafe { gemm.run(context.tasks.arch, buffers.get_gemm_scratch(), ()) }
}
