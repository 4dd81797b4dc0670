//! Large matrix products, partitioned by shape alone.

use faer::Accum;
use faer::reborrow::{Reborrow, ReborrowMut};

use crate::backend::cpu::context::MatrixContext;
use crate::ir::MatMul;
use crate::linalg::gemm;
use crate::linalg::simd::Real;
use crate::parallel::partition::Partition;

pub fn run<T: Real>(context: &MatrixContext, op: &MatMul) {
    // A symmetric result has only half as many tasks. Larger tiles need less packing.
    let grain_size = if op.is_symmetric { (op.product.rows.len / 4).clamp(192, 768) } else { 768 };
    let [rows, columns] =
        [op.product.rows, op.product.columns].map(|dim| Partition::new(dim.len, grain_size, 1024));
    let depth = op.left.columns.len;
    context.tasks.fork(rows.task_count * columns.task_count, &|task| {
        let rows = rows.get_range(task / columns.task_count);
        let columns = columns.get_range(task % columns.task_count);
        if op.is_symmetric && columns.start > rows.start {
            return;
        }
        let origin = [rows.start, columns.start];
        let size = [rows.len(), columns.len()];
        // SAFETY: each task writes its own tile, and for a symmetric result that tile's mirror image.
        unsafe {
            let mut tile = context.get_block::<T>(&op.product, origin, size);
            if let Some(base) = op.base.filter(|base| *base != op.product) {
                tile.copy_from(context.get_block::<T>(&base, origin, size));
            }
            let left = context.get_block::<T>(&op.left, [rows.start, 0], [rows.len(), depth]);
            let right = context.get_block::<T>(&op.right, [0, columns.start], [depth, columns.len()]);
            let accumulate = if op.base.is_some() { Accum::Add } else { Accum::Replace };
            let is_diagonal = op.is_symmetric && columns.start == rows.start;
            gemm::multiply(
                tile.rb_mut(),
                accumulate,
                left.rb(),
                right.rb(),
                T::from_f64(op.sign),
                is_diagonal,
            );
            if op.is_symmetric && !is_diagonal {
                context.get_block::<T>(&op.product.t(), origin, size).copy_from(tile);
            }
        }
    });
}
