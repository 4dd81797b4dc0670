//! Sorts the columns of a matrix by descending key.

use crate::backend::cpu::context::{MatrixContext, StageScratch};
use crate::ir::View;
use crate::linalg::simd::Real;

pub fn count_scratch_bytes(keys: &View) -> usize {
    keys.len() * size_of::<usize>()
}

pub fn run<T: Real>(context: &MatrixContext, [source, keys, sorted]: [&View; 3], scratch: StageScratch) {
    // SAFETY: the context's addresses are valid, this stage runs alone, and its scratch holds an index per key.
    unsafe {
        let order = std::slice::from_raw_parts_mut(
            scratch[..count_scratch_bytes(keys)].as_mut_ptr().cast::<usize>(),
            keys.len(),
        );
        let keys = std::slice::from_raw_parts(context.get_vector::<f64>(keys), order.len());
        order.iter_mut().enumerate().for_each(|(index, slot)| *slot = index);
        order.sort_unstable_by(|&a, &b| keys[b].total_cmp(&keys[a]).then(a.cmp(&b)));
        let rows = source.rows.len;
        let source = context.get_strided::<T>(source);
        let sorted = context.get_strided::<T>(sorted);
        for row in 0..rows {
            for (column, &source_column) in order.iter().enumerate() {
                *sorted.ptr_at(row, column) = *source.ptr_at(row, source_column);
            }
        }
    }
}
