//! Whitens the residual Z by Newton–Schulz iterations, within blocks of at most `block_size` columns.
//!
//! The cost for each weight then does not grow with the matrix, and shards of rows exchange only the blocks' Gram
//! matrices. A wide matrix with at most `block_size` rows is one block, whose Gram matrix is on the rows' side.
//! Shards of columns gather the blocks that span several of them.
//!
//! With A the Gram matrix of a block, the block is first divided by ‖A²‖^¼, which bounds its spectral norm.

use super::{Direction, allow_f16_if_in_range};
use crate::dtype::Dtype;
use crate::ir::{Builder, Dim, Expr, MAX_TRANSFER_COUNT, Math, Side, View};
use crate::options::RuleConfig;
use crate::rules::newton_schulz::{compute_factor, split_iterations};

/// The lower bound on a block's divisor, as a fraction of the root mean square of D's singular values. Where D has a low
/// rank, Z is rounding error, which must not be amplified to the size of the update.
const MIN_RELATIVE_DIVISOR: f64 = 0.3;
/// For the same reason, the most by which the result is scaled up to its nominal norm.
const MAX_RESCALING: f64 = 2.0;
/// Blocks start at multiples of this many columns, which cuBLAS requires of a batch.
const BLOCK_ALIGNMENT: usize = 8;

/// `squared_norm` is ‖D‖². The result has the squared norm min(m, n) − r, unless Z is negligible.
pub fn whiten_residual(
    ir: &mut Builder,
    residual: View,
    squared_norm: View,
    config: RuleConfig,
) -> Direction {
    let [row_count, column_count] = ir.get_global_shape();
    let is_by_rows = row_count < column_count && row_count <= config.block_size;
    let side_len = if is_by_rows { row_count } else { column_count } as f64;
    let min_bound = ir.eval_f64(MIN_RELATIVE_DIVISOR.powi(2) / side_len * squared_norm + 1e-12);
    let runs =
        split_iterations(config.ns_steps).zip([Some(min_bound)].into_iter().chain(std::iter::repeat(None)));
    let runs = runs.map(|(iteration_count, min_bound)| Run { iteration_count, min_bound });
    let matrix = if is_by_rows {
        ir.map_gathered(residual, Side::Rows, |ir, block| {
            runs.fold(block, |block, run| run.iterate_rows(ir, block))
        })
    } else {
        let block_count = column_count.div_ceil(config.block_size);
        let width = column_count.div_ceil(block_count).next_multiple_of(BLOCK_ALIGNMENT);
        ir.map_column_blocks(residual, width, |ir, blocks| {
            runs.fold(blocks, |blocks, run| run.iterate_columns(ir, blocks, width))
        })
    };
    let actual = ir.reduce_sum(matrix.square());
    let nominal = (row_count.min(column_count) - config.rank) as f64;
    let squared_scale = ir.eval_f64(nominal / actual.max(side_len / MAX_RESCALING.powi(2)));
    Direction { matrix, factors: None, scale: squared_scale.sqrt(), squared_norm: squared_scale * actual }
}

/// The number of blocks that are iterated together, or `None` for all.
///
/// Each shard of rows holds their whole Gram matrices, which this limits to about the shard's own size.
fn count_concurrent_blocks(ir: &Builder, width: usize) -> Option<usize> {
    let shard = ir.get_matrix_shape().get_nominal_shard().filter(|_| !ir.is_split(Side::Columns))?;
    Some(
        (shard.rows * shard.columns / (width * width))
            .max(shard.columns.div_ceil(width * MAX_TRANSFER_COUNT)),
    )
}

/// The iterations that follow from one Gram matrix.
#[derive(Clone, Copy)]
struct Run {
    iteration_count: usize,
    /// The lower bound on the squared divisor. Only the first run divides.
    min_bound: Option<View>,
}

impl Run {
    fn iterate_rows(self, ir: &mut Builder, matrix: View) -> View {
        let gram = ir.compute_gram(matrix.t());
        let factor = self.compute_factors(ir, gram);
        allow_f16_if_in_range(ir, |ir| ir.matmul(factor, matrix))
    }

    fn iterate_columns(self, ir: &mut Builder, matrix: View, width: usize) -> View {
        let column_count = matrix.columns.len;
        let result =
            allow_f16_if_in_range(ir, |ir| ir.add_scratch(matrix.rows, matrix.columns, matrix.dtype));
        let step = count_concurrent_blocks(ir, width).map_or(column_count, |count| count * width);
        for start in (0..column_count).step_by(step) {
            let columns = start..column_count.min(start + step);
            self.iterate_blocks(
                ir,
                result.take_columns(columns.clone()),
                matrix.take_columns(columns),
                width,
            );
        }
        result
    }

    /// The last block may have fewer than `width` columns.
    fn iterate_blocks(self, ir: &mut Builder, result: View, matrix: View, width: usize) {
        let column_count = matrix.columns.len;
        let boundary = column_count - column_count % width;
        let mut segments = vec![(0..boundary, width), (boundary..column_count, column_count - boundary)];
        segments.retain(|(columns, _)| !columns.is_empty());
        // Both Gram matrices come first, so that shards sum them in one all-reduce.
        let grams: Vec<View> = (segments.iter())
            .map(|(columns, width)| ir.compute_block_grams(matrix.take_columns(columns.clone()), *width))
            .collect();
        for ((columns, _), gram) in segments.into_iter().zip(grams) {
            let factors = self.compute_factors(ir, gram);
            ir.assign_block_products(
                result.take_columns(columns.clone()),
                matrix.take_columns(columns),
                factors,
            );
        }
    }

    /// What to multiply each block by, from the stack of their Gram matrices.
    fn compute_factors(self, ir: &mut Builder, grams: View) -> View {
        let squares = ir.matmul_stacks(grams, grams);
        let Some(min_bound) = self.min_bound else {
            return compute_factor(ir, grams, squares, self.iteration_count);
        };
        let bounds = sum_each_block(ir, squares.to_f64().square()).sqrt().sqrt().max(min_bound);
        let scale = repeat_for_each_row(ir, 1.0 / bounds, grams);
        let root = ir.eval(scale.sqrt());
        allow_f16_if_in_range(ir, |ir| {
            let [grams, squares] = [grams * scale, squares * scale * scale].map(|scaled| ir.eval(scaled));
            let factors = compute_factor(ir, grams, squares, self.iteration_count);
            ir.assign(factors, factors * root)
        })
    }
}

/// A vector with the sum of each square block of a stack.
fn sum_each_block(ir: &mut Builder, stack: Expr) -> View {
    let order = stack.columns.len;
    let [row_sums, _] = ir.sum_rows_and_columns(stack);
    ir.sum_columns(row_sums.reshape(order).t().into())
}

/// A vector with an element for each row of `stack`, from one with an element for each block.
fn repeat_for_each_row(ir: &mut Builder, vector: Expr, stack: View) -> View {
    let repeated = ir.add_scratch(stack.rows, Dim::ONE, stack.dtype);
    let vector = ir.eval_as(Dtype::F64, vector);
    ir.assign(repeated.reshape(stack.columns.len), vector);
    repeated
}
