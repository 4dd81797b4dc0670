//! The first pass over a gradient: its sums of squares, in f64, where no f32 can overflow.

use pulp::Simd;

use crate::backend::cpu::context::MatrixContext;
use crate::backend::cpu::task::{CHUNK_LEN, ThreadBuffers};
use crate::backend::cpu::tensor::panel::Panel;
use crate::backend::cpu::tensor::{TensorMatrix, TileRange};
use crate::dtype::Dtype;
use crate::ir::{Program, REFRESH_TRIGGER_THRESHOLD, reductions};
use crate::linalg::simd::{Real, SimdVector, vectorize, with_real};
use crate::linalg::strided::{Strided, add_partials};
use crate::parallel::partition::{BandPartition, split_chunks, split_tiles, swap_if};

/// Rows that share one update of the column sums, or independent accumulators along a single row.
const UNROLL: usize = 4;

/// The f32 elements in a cache line.
const CACHE_LINE_LEN: usize = 16;

/// Full rows give sequential reads, so the bands are sets of rows unless there are very few.
fn partition_bands(shape @ [rows, columns]: [usize; 2]) -> BandPartition {
    let axis = usize::from(rows * 16 < columns);
    let min_band_len = if axis == 0 { 192 } else { CHUNK_LEN };
    BandPartition::new(shape, axis, ((1 << 16) / shape[1 - axis].max(1)).max(min_band_len))
}

/// Each band's total, then its partial row or column sums.
fn get_partial_len(program: &Program, bands: &BandPartition) -> usize {
    8 + if program.needs_row_and_column_sums { bands.other_len.next_multiple_of(8) } else { 0 }
}

pub fn count_scratch_bytes(program: &Program) -> usize {
    let shape = [program.matrix_shape.rows, program.matrix_shape.columns];
    let sizes = [false, true].map(|is_transposed| {
        let bands = partition_bands(swap_if(is_transposed, shape));
        bands.partition.task_count * get_partial_len(program, &bands) * size_of::<f64>()
    });
    sizes[0].max(sizes[1])
}

pub fn run(context: &MatrixContext) {
    let is_transposed = context.gradient.is_column_major();
    let gradient = context.gradient.transposed_if(is_transposed);
    let bands = partition_bands(swap_if(is_transposed, context.get_shape()));
    let band_count = bands.partition.task_count;
    let partials =
        || Strided::row_major(context.scratch.cast::<f64>(), get_partial_len(context.program, &bands));

    context.tasks.for_each(band_count, |task, buffers| {
        let block = bands.get_block(task);
        let mut sums = context.get_axis_sums(is_transposed);
        sums[1 - bands.axis] = partials().ptr_at(task, 8);
        // SAFETY: the context's addresses are valid, and a band writes only its own sums.
        unsafe {
            *partials().ptr_at(task, 0) = match context.program.needs_row_and_column_sums {
                true => with_real!(gradient.dtype, sum_rows_and_columns(&gradient, block, sums, buffers)),
                false => with_real!(gradient.dtype, sum_block(&gradient, block, buffers)),
            };
        }
    });
    // SAFETY: the bands are done, and the reductions include row and column sums if the program needs them.
    unsafe {
        let is_zero = |scalar| *context.get_address(&scalar).cast::<f64>() < REFRESH_TRIGGER_THRESHOLD;
        *context.get_reduction_ptr(reductions::MUST_REFRESH) =
            context.program.refresh_trigger.is_some_and(is_zero).into();
        add_partials(context.get_reduction_ptr(reductions::GRADIENT_SQUARED_NORM), partials(), band_count, 1);
        if context.program.needs_row_and_column_sums {
            let partials = Strided { start: partials().ptr_at(0, 8), ..partials() };
            add_partials(
                context.get_axis_sums(is_transposed)[1 - bands.axis],
                partials,
                band_count,
                bands.other_len,
            );
        }
    }
}

/// Evaluates `body` once for each dtype, so that its loops hold no branch on it.
macro_rules! dispatch_dtype {
    ($panel:ident, $body:expr) => {
        match $panel.dtype {
            Dtype::F32 => dispatch_dtype!($panel, F32, $body),
            Dtype::Bf16 => dispatch_dtype!($panel, Bf16, $body),
            Dtype::F16 => dispatch_dtype!($panel, F16, $body),
            _ => dispatch_dtype!($panel, F64, $body),
        }
    };
    ($panel:ident, $dtype:ident, $body:expr) => {{
        let $panel = Panel { dtype: Dtype::$dtype, ..$panel };
        $body
    }};
}

/// # Safety
/// `block` must be inside `gradient`.
unsafe fn sum_block<T: Real>(gradient: &TensorMatrix, block: TileRange, buffers: ThreadBuffers) -> f64 {
    let mut total = 0.0;
    vectorize!(gradient.arch, |simd| for tile in split_tiles(block, [1, CHUNK_LEN]) {
        // SAFETY: the tile is inside the gradient, and fits the buffer.
        unsafe {
            let panel = gradient.read(&tile, buffers.get_tile::<T>(CHUNK_LEN));
            total += dispatch_dtype!(panel, sum_squares(simd, &panel, 0, tile[1].len()));
        }
    });
    total
}

/// # Safety
/// The row must have `len` elements.
#[inline(always)]
pub unsafe fn sum_squares<S: Simd>(simd: S, panel: &Panel, row: usize, len: usize) -> f64 {
    let lane_count = SimdVector::<f64, S>::LEN;
    let mut sums = [SimdVector::<f64, S>::splat_f64(simd, 0.0); UNROLL];
    let vectorized_len = len - len % (UNROLL * lane_count);
    // SAFETY: every column is below `len`.
    unsafe {
        for first in (0..vectorized_len).step_by(UNROLL * lane_count) {
            for (index, sum) in sums.iter_mut().enumerate() {
                if index % 2 == 0 {
                    panel.prefetch(row, first + index * lane_count + 2 * CHUNK_LEN);
                }
                let x = panel.load(simd, row, first + index * lane_count);
                *sum = x.mul_add(x, *sum);
            }
        }
        let mut total = ((sums[0] + sums[1]) + (sums[2] + sums[3])).sum();
        for column in vectorized_len..len {
            total += panel.load::<f64, _>(pulp::Scalar::new(), row, column).sum().powi(2);
        }
        total
    }
}

/// `sums` are indexed by the matrix's rows and by its columns.
///
/// # Safety
/// The block must be inside `gradient` and `sums`, and no other task may access its sums.
unsafe fn sum_rows_and_columns<T: Real>(
    gradient: &TensorMatrix,
    [rows, columns]: TileRange,
    sums: [*mut f64; 2],
    buffers: ThreadBuffers,
) -> f64 {
    let [row_sums, column_sums] = sums;
    // SAFETY: the block is inside the gradient and the sums, and a tile fits the buffer.
    vectorize!(gradient.arch, |simd| unsafe {
        row_sums.add(rows.start).write_bytes(0, rows.len());
        column_sums.add(columns.start).write_bytes(0, columns.len());
        for row_group in split_chunks(rows.clone(), UNROLL) {
            for chunk in split_chunks(columns.clone(), CHUNK_LEN) {
                let sums = [row_sums.add(row_group.start), column_sums.add(chunk.start)];
                let len = chunk.len();
                let panel =
                    gradient.read(&[row_group.clone(), chunk], buffers.get_tile::<T>(UNROLL * CHUNK_LEN));
                if row_group.len() == UNROLL {
                    dispatch_dtype!(panel, accumulate_rows::<_, UNROLL>(simd, &panel, 0, len, sums));
                } else {
                    for row in 0..row_group.len() {
                        accumulate_rows::<_, 1>(simd, &panel, row, len, sums);
                    }
                }
            }
        }
        rows.map(|row| *row_sums.add(row)).sum()
    })
}

/// # Safety
/// `ROWS` rows from `first` on and `len` columns must be inside `panel` and the sums.
#[inline(always)]
unsafe fn accumulate_rows<S: Simd, const ROWS: usize>(
    simd: S,
    panel: &Panel,
    first: usize,
    len: usize,
    [row_sums, column_sums]: [*mut f64; 2],
) {
    let lane_count = SimdVector::<f64, S>::LEN;
    let mut sums = [SimdVector::<f64, S>::splat_f64(simd, 0.0); ROWS];
    let vectorized_len = len - len % lane_count;
    let mut prefetch_row = first + 2 * ROWS;
    let mut prefetch_column = 0;
    // SAFETY: the rows have `len` elements, as have the column sums.
    unsafe {
        for column in (0..vectorized_len).step_by(lane_count) {
            let mut column_sum = SimdVector::load(simd, column_sums.add(column));
            // Prefetches later rows in memory order.
            for _ in 0..(ROWS * lane_count).div_ceil(CACHE_LINE_LEN) {
                panel.prefetch(prefetch_row, prefetch_column);
                prefetch_column += CACHE_LINE_LEN;
                if prefetch_column >= len {
                    prefetch_row += 1;
                    prefetch_column = 0;
                }
            }
            for (row, sum) in (first..).zip(&mut sums) {
                let x = panel.load(simd, row, column);
                *sum = x.mul_add(x, *sum);
                column_sum = x.mul_add(x, column_sum);
            }
            column_sum.store(column_sums.add(column));
        }
        for (row, sum) in (first..).zip(sums) {
            let mut sum = sum.sum();
            for column in vectorized_len..len {
                let square = panel.load::<f64, _>(pulp::Scalar::new(), row, column).sum().powi(2);
                sum += square;
                *column_sums.add(column) += square;
            }
            *row_sums.add(row) += sum;
        }
    }
}
