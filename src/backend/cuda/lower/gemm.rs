//! Large products, which go to cuBLAS.

use std::borrow::Cow;
use std::sync::Arc;

use super::builder::{Lowering, Target, get_product_sizes, get_task_count, make_instruction};
use super::executable::{PassKind, RARE_CONDITIONS};
use super::schedule::{MAX_THIN_SIDE, TableUsage};
use crate::backend::cuda::abi::{Base, Instruction, MIRROR_TILE, Opcode, Operand};
use crate::backend::cuda::driver::Gemm;
use crate::backend::cuda::driver::Kernel;
use crate::dtype::Dtype;
use crate::ir::{Batch, MatMul, Program, Storage, View};

/// The side of the result that one of cuBLAS's blocks typically takes.
const CUBLAS_TILE: usize = 128;
/// The shortest range into which the inner index of a product is divided.
const MIN_PART_DEPTH: usize = 4096;
/// It keeps the factors of each range aligned.
const PART_DEPTH_MULTIPLE: usize = 64;

/// The program with f16 for the arrays that allow it, if its products are large.
///
/// f16 runs at the rate of bf16, with an eighth of its rounding error. The views keep the dtype f32.
pub fn narrow_arrays(program: &Program, target: Target) -> Cow<'_, Program> {
    let mut narrowed = Cow::Borrowed(program);
    if target.tf32 && program.matrix_shape.rows.min(program.matrix_shape.columns) > MAX_THIN_SIDE {
        for (index, _) in program.arrays.iter().enumerate().filter(|(_, array)| array.allows_f16) {
            narrowed.to_mut().arrays[index].dtype = Dtype::F16;
        }
    }
    narrowed
}

/// Whether one of the product's arrays is stored as f16, which a sweep cannot multiply.
pub fn uses_f16(program: &Program, op: &MatMul) -> bool {
    [op.product, op.left, op.right].iter().any(|view| program.arrays[view.array].dtype == Dtype::F16)
}

/// The blocks into which each side of a symmetric f16 product is divided. Smaller blocks skip more of the lower
/// triangle, but cuBLAS is slower on them.
fn get_blocks_per_side(order: usize) -> usize {
    (2..=4).rev().find(|count| order.is_multiple_of(count * 2 * MIRROR_TILE)).unwrap_or(1)
}

impl Lowering<'_> {
    /// cuBLAS runs on a skipped step too, so it may write state only on a rare condition, for which the host waits.
    pub(super) fn lower_large_product(&mut self, op: &MatMul) {
        let sizes @ [rows, columns, _] = get_product_sizes(op);
        let target = self.get_operand(op.product);
        let accumulates = op.base == Some(op.product) && target.base == Base::Scratch;
        let base = op.base.filter(|_| !accumulates);
        let product =
            if base.is_some() { self.allocate_temporary([rows, columns], target.dtype) } else { target };
        assert!(product.base == Base::Scratch || self.conditions & RARE_CONDITIONS != 0);
        let is_mirrored = op.is_symmetric && op.batch.count == 1 && product.dtype == Dtype::F16;
        let blocks_per_side = if is_mirrored { get_blocks_per_side(rows) } else { 1 };
        let [left, right] = [op.left, op.right].map(|factor| match uses_f16(self.program, op) {
            true => self.round_to_f16(factor),
            false => self.get_operand(factor),
        });
        let gemm = Gemm {
            operands: [product, left, right],
            sizes,
            sign: op.sign,
            tf32: self.target.uses_tf32(self.program),
            accumulates,
            batch: op.batch,
            blocks_per_side,
            depth_batch: Batch::SINGLE,
        };
        match self.count_depth_parts(op) {
            1 => self.push_pass(PassKind::Gemm(Arc::new(gemm))),
            part_count => self.push_partial_products(gemm, part_count),
        }
        if blocks_per_side > 1 {
            self.mirror_blocks(product, rows / blocks_per_side, blocks_per_side);
        }
        if let Some(base) = base {
            let task_count = get_task_count(rows, columns);
            self.begin_sweep(task_count, TableUsage { instructions: 1, operands: 3, expr_instructions: 3 });
            self.push_operand_sum(
                &[product, self.get_operand(base), target],
                op.product.dtype,
                [rows, columns],
            );
        }
    }

    /// A batched cuBLAS call does not divide the inner index, so a small result would leave most of the device idle.
    fn count_depth_parts(&self, op: &MatMul) -> usize {
        let [rows, columns, depth] = get_product_sizes(op);
        let array = self.program.arrays[op.product.array];
        let is_whole_array = op.batch.count * rows * columns == array.rows.len * array.columns.len;
        if op.base.is_some()
            || !is_whole_array
            || array.storage != Storage::Scratch
            || array.dtype == Dtype::F16
        {
            return 1;
        }
        let tile_count = op.batch.count * rows.div_ceil(CUBLAS_TILE) * columns.div_ceil(CUBLAS_TILE);
        (2 * self.target.multiprocessor_count / tile_count.max(1)).min(depth / MIN_PART_DEPTH).max(1)
    }

    /// Divides the inner index into `part_count` equal ranges and a remainder.
    fn push_partial_products(&mut self, mut gemm: Gemm, part_count: usize) {
        let [rows, columns, depth] = gemm.sizes;
        let part_depth = depth / part_count / PART_DEPTH_MULTIPLE * PART_DEPTH_MULTIPLE;
        let remainder = depth - part_count * part_depth;
        let [product, left, right] = gemm.operands;
        let len = gemm.batch.count * rows * columns;
        gemm.operands[0] = self.allocate_partial_sums(product, len, part_count + usize::from(remainder > 0));
        let strides = [len, part_depth * left.column_stride as usize, part_depth * right.row_stride as usize];
        let depth_batch = Batch { count: part_count, strides };
        self.push_pass(PassKind::Gemm(Arc::new(Gemm {
            sizes: [rows, columns, part_depth],
            depth_batch,
            ..gemm
        })));
        if remainder > 0 {
            for (operand, stride) in gemm.operands.iter_mut().zip(strides) {
                operand.offset += (part_count * stride * operand.dtype.size()) as i64;
            }
            self.push_pass(PassKind::Gemm(Arc::new(Gemm { sizes: [rows, columns, remainder], ..gemm })));
        }
    }

    /// The operand of `view` in f16. If its array is wider, all of that is copied, so that the strides stay valid.
    fn round_to_f16(&mut self, view: View) -> Operand {
        let array = self.program.arrays[view.array];
        if array.dtype == Dtype::F16 {
            return self.get_operand(view);
        }
        let shape = [array.rows.len, array.columns.len];
        let copy = self.allocate_temporary(shape, Dtype::F16);
        self.push_copies(&[(copy, self.get_operand(self.program.get_full_view(view.array)), shape)]);
        let Operand { row_stride, column_stride, columns, .. } = self.get_operand(view);
        let offset = copy.offset + (view.offset * Dtype::F16.size()) as i64;
        Operand { offset, row_stride, column_stride, columns, ..copy }
    }

    fn mirror_blocks(&mut self, matrix: Operand, block_size: usize, blocks_per_side: usize) {
        let task_count = blocks_per_side * (blocks_per_side - 1) / 2 * (block_size / MIRROR_TILE).pow(2);
        let mirror = Instruction {
            tile: [block_size as u32; 2],
            ..make_instruction(Opcode::Mirror, Dtype::F16, [0; 3])
        };
        self.push_launch(Kernel::Mirror, task_count, mirror, &[matrix]);
    }
}
