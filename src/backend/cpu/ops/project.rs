//! The second pass over a gradient: both thin products with X, and ‖X‖², from one read of each tile.

use std::ops::Range;

use pulp::Simd;

use super::norms::sum_squares;
use super::paired_gemm::{PairedGemm, ThinProduct, count_buffer_rows};
use super::pass::{ElementwisePass, LoopBody, can_interleave};
use crate::backend::cpu::context::{MatrixContext, StageScratch};
use crate::backend::cpu::task::{PREFETCHED_TILE_SHAPE, TILE_SHAPE, TILE_STRIDE, ThreadBuffers};
use crate::backend::cpu::tensor::panel::{DtypeConfig, Panel};
use crate::backend::cpu::tensor::{TensorMatrix, TileRange, get_tile_shape};
use crate::ir::{MatrixShape, Project, Projection};
use crate::linalg::simd::{MAX_LANES, Real, SimdVector, vectorize};
use crate::linalg::strided::{Strided, add_partials};
use crate::linalg::thin_gemm::ThinGemm;
use crate::memory::{ALIGN, Address};
use crate::parallel::partition::{BandPartition, Partition, split_tiles_by_column, swap_if};

/// Splitting a tile costs about as much as multiplying this many rows.
const MIN_SKIPPED_ROWS: usize = 6;

/// Partitioning the longer axis keeps the partial products, which run along the other, small.
fn partition_bands(matrix_shape: &MatrixShape) -> BandPartition {
    let MatrixShape { rows, columns, .. } = *matrix_shape;
    BandPartition::new([rows, columns], usize::from(rows < columns), 768)
}

/// Each band's squared norm, then on the next cache line its partial product.
fn count_partial_bytes(op: &Project, bands: &BandPartition) -> usize {
    let shared = [op.onto_rows, op.onto_columns][1 - bands.axis];
    ALIGN
        + shared
            .map_or(0, |operands| operands.product.len() * operands.product.dtype.size())
            .next_multiple_of(ALIGN)
}

pub fn count_scratch_bytes(op: &Project, matrix_shape: &MatrixShape) -> usize {
    let bands = partition_bands(matrix_shape);
    bands.partition.task_count * count_partial_bytes(op, &bands)
}

pub fn run<T: Real>(context: &MatrixContext, op: &Project, scratch: StageScratch) {
    let scratch = &mut scratch[..count_scratch_bytes(op, &context.program.matrix_shape)];
    let partials = Address::from_ptr(scratch.as_mut_ptr());
    let bands = partition_bands(&context.program.matrix_shape);
    let band_count = bands.partition.task_count;
    let partial_bytes = count_partial_bytes(op, &bands);
    let projections = [op.onto_rows, op.onto_columns];
    let is_transposed = context.gradient.is_column_major();
    let gradient = context.gradient.transposed_if(is_transposed);

    context.tasks.for_each(band_count, |task, buffers| {
        let partial = partials.add(task * partial_bytes);
        let mut products = projections.map(|operands| {
            let Projection { factor, product } = operands?;
            Some(ThinProduct {
                factor: context.get_strided(&factor),
                product: context.get_strided(&product),
                width: factor.columns.len,
            })
        });
        if let Some(shared) = &mut products[1 - bands.axis] {
            shared.product.start = partial.add(ALIGN).cast();
        }
        let scales =
            swap_if(is_transposed, [op.x.rows, op.x.columns]).map(|scale| context.get_vector::<T>(&scale));
        let block = swap_if(is_transposed, bands.get_block(task));
        let products = swap_if(is_transposed, products);
        let row_sums = context.program.needs_row_and_column_sums.then(|| {
            // SAFETY: the first pass has written a sum for each row, and no operation now writes them.
            unsafe {
                std::slice::from_raw_parts(context.get_axis_sums(is_transposed)[0].cast_const(), block[0].end)
            }
        });
        // SAFETY: the context's addresses are valid. A band writes its own rows of one product, and its partial.
        unsafe { *partial.cast() = project_band(&gradient, block, row_sums, scales, products, buffers) };
    });

    let squared_norms = Strided::row_major(partials.cast::<f64>(), partial_bytes / size_of::<f64>());
    // SAFETY: the bands have finished.
    unsafe { add_partials(context.get_address(&op.squared_norm).cast(), squared_norms, band_count, 1) };
    if let Some(Projection { product, .. }) = projections[1 - bands.axis] {
        let partition = Partition::new(product.len(), 1 << 14, 64);
        context.tasks.fork(partition.task_count, &|task| {
            let range = partition.get_range(task);
            let first = partials.add(ALIGN + range.start * size_of::<T>());
            let source = Strided::row_major(first.cast::<T>(), partial_bytes / size_of::<T>());
            let sum = context.get_address(&product).cast::<T>();
            // SAFETY: the product is contiguous, and each task sums its own range of it.
            unsafe { add_partials(sum.add(range.start), source, band_count, range.len()) };
        });
    }
}

/// The parts of `rows` that remain without the runs of [`MIN_SKIPPED_ROWS`] or more rows whose sum is zero.
fn split_active_rows(rows: Range<usize>, row_sums: &[f64]) -> impl Iterator<Item = Range<usize>> {
    let Range { start, end } = rows;
    let mut active = rows.filter(|&row| row_sums[row] != 0.0).peekable();
    std::iter::from_fn(move || {
        let first = active.next()?;
        let mut last = first;
        while let Some(row) = active.next_if(|row| row - last <= MIN_SKIPPED_ROWS) {
            last = row;
        }
        let first = if first - start < MIN_SKIPPED_ROWS { start } else { first };
        Some(first..if end - last <= MIN_SKIPPED_ROWS { end } else { last + 1 })
    })
}

/// Multiplies a block of X, and returns its sum of squares. `row_sums` are the gradient's sums of squares, by which
/// the rows that an embedding table did not look up are skipped.
///
/// # Safety
/// `block` must be inside the gradient, `scales` and `products`. No other task may access its outputs.
unsafe fn project_band<T: Real>(
    gradient: &TensorMatrix,
    block: TileRange,
    row_sums: Option<&[f64]>,
    scales: [*mut T; 2],
    products: [Option<ThinProduct<T>>; 2],
    buffers: ThreadBuffers,
) -> f64 {
    let [rows, columns] = block.clone();
    let split_rows = || row_sums.into_iter().flat_map(|sums| split_active_rows(rows.clone(), sums));
    let is_dense = row_sums.is_none() || split_rows().next() == Some(rows.clone());
    // SAFETY: each part is inside `block`.
    unsafe {
        if is_dense && !rows.is_empty() && !columns.is_empty() {
            return project_block(gradient, block, false, scales, products, buffers);
        }
        // An empty shard also adds these zeros to the all-reduce.
        for (operands, range) in products.iter().zip(&block) {
            operands.inspect(|operands| {
                operands.product.ptr_at(range.start, 0).write_bytes(0, range.len() * operands.width)
            });
        }
        split_rows()
            .map(|rows| project_block(gradient, [rows, columns.clone()], true, scales, products, buffers))
            .fold(0.0, |total, squared_norm| total + squared_norm)
    }
}

/// [`project_band`] for all rows of `block`. The products are overwritten unless it `accumulates`. Each tile is
/// scaled, or else prefetched, during the products of the one before it.
///
/// # Safety
/// As for [`project_band`].
unsafe fn project_block<T: Real>(
    gradient: &TensorMatrix,
    block: TileRange,
    accumulates: bool,
    scales: [*mut T; 2],
    products: [Option<ThinProduct<T>>; 2],
    buffers: ThreadBuffers,
) -> f64 {
    const PAIRED_LEN: usize = count_buffer_rows(TILE_SHAPE) * MAX_LANES;
    const { assert!(2 * PAIRED_LEN <= TILE_SHAPE[0] * TILE_STRIDE) };
    let arch = gradient.arch;
    let [mut x, second_x, gathered, pairs] = buffers.get_tiles::<T>();
    let (tile_shape, mut next_x) =
        if can_interleave(arch) { (TILE_SHAPE, second_x) } else { (PREFETCHED_TILE_SHAPE, x) };
    let paired = [0, 1].map(|axis| {
        let buffer = pairs.ptr_at(0, axis * PAIRED_LEN);
        PairedGemm::new(
            products[axis].filter(|_| !accumulates)?,
            axis,
            arch,
            get_tile_shape(&block),
            TILE_SHAPE,
            buffer,
        )
    });
    let fma_per_element = products.iter().flatten().map(|product| product.width).sum();
    let mut squared_norm = 0.0;
    let mut tiles = split_tiles_by_column(block.clone(), tile_shape);
    let mut current: Option<TileRange> = None;
    // SAFETY: tiles are inside the block, and the block within the gradient, the scales and the factors.
    unsafe {
        loop {
            let next = tiles.next();
            let mut pass = next.as_ref().map(|tile| {
                let body = ScaleGradient {
                    gradient: gradient.read(tile, gathered.start),
                    row_scales: scales[0].add(tile[0].start),
                    column_scales: scales[1].add(tile[1].start),
                    out: next_x.start,
                };
                ElementwisePass::new(body, get_tile_shape(tile)).with_fma_per_element(fma_per_element)
            });
            if let Some(tile) = &current {
                let run = |product: &ThinGemm<T>| {
                    ElementwisePass::run_interleaved(pass.as_mut(), product, arch, buffers.get_gemm_scratch())
                };
                multiply_tile(x, tile, &block, accumulates, products, &paired, run);
            }
            let (Some(mut pass), Some(tile)) = (pass, &next) else { return squared_norm };
            let tile_sum = pass.finish(arch);
            // Outside this range the squares may have overflowed or underflowed in f32.
            squared_norm += if (1e-20..1e35).contains(&tile_sum) {
                tile_sum
            } else {
                let panel = Panel::from_ptr(next_x.start, TILE_STRIDE);
                let mut sum = 0.0;
                vectorize!(arch, |simd| for row in 0..tile[0].len() {
                    sum += sum_squares(simd, &panel, row, tile[1].len());
                });
                sum
            };
            (current, x, next_x) = (next, next_x, x);
        }
    }
}

/// Adds a tile's contribution to both products. The first tile of a sum overwrites it, unless it
/// `accumulates`.
///
/// # Safety
/// `x` must be a tile buffer that holds `tile`, which must be inside `block` and `products`.
unsafe fn multiply_tile<T: Real>(
    x: Strided<T>,
    tile: &TileRange,
    block: &TileRange,
    accumulates: bool,
    products: [Option<ThinProduct<T>>; 2],
    paired: &[Option<PairedGemm<T>>; 2],
    mut run: impl FnMut(&ThinGemm<T>),
) {
    let [is_first_row, is_first_column] =
        [0, 1].map(|axis| !accumulates && tile[axis].start == block[axis].start);
    // SAFETY: `tile` is inside the operands, and the buffer's rows are longer than a tile's.
    unsafe {
        if tile[1].len() % 2 == 1 {
            (0..tile[0].len()).for_each(|row| *x.ptr_at(row, tile[1].len()) = T::from_f64(0.0));
        }
        for (index, (operands, paired)) in products.iter().zip(paired).enumerate() {
            match (operands, paired) {
                (_, Some(paired)) if index == 0 => {
                    paired.project_onto_rows(x, tile, is_first_row, !is_first_column, &mut run)
                }
                (_, Some(paired)) => {
                    paired.project_onto_columns(x, tile, is_first_row, tile[0].end == block[0].end, &mut run)
                }
                (Some(ThinProduct { factor, product, width }), None) => {
                    let outer = &tile[index];
                    let inner = &tile[1 - index];
                    let left = if index == 0 { x } else { x.t() };
                    let add = if index == 0 { !is_first_column } else { !is_first_row };
                    run(&ThinGemm::new(
                        [outer.len(), *width, inner.len()],
                        [left, factor.skip_rows(inner.start), product.skip_rows(outer.start)],
                        add,
                    ));
                }
                (None, None) => {}
            }
        }
    }
}

/// Writes a tile of X.
#[derive(Clone, Copy)]
struct ScaleGradient<T> {
    gradient: Panel,
    row_scales: *const T,
    column_scales: *const T,
    out: *mut T,
}

impl<T: Real> LoopBody<T> for ScaleGradient<T> {
    const COMMON_ROW_STRIDE: usize = TILE_STRIDE;
    const WRITES_WEIGHTS: bool = false;

    #[inline(always)]
    fn get_inputs(&self) -> [Option<Panel>; 2] {
        [Some(self.gradient), None]
    }

    #[inline(always)]
    unsafe fn process_vector<S: Simd>(&self, simd: S, column: usize) -> SimdVector<T, S> {
        // SAFETY: the vector at `column` is in bounds for every operand.
        unsafe {
            // In this order, since the product of the two scales alone can overflow.
            let x =
                self.gradient.load(simd, 0, column) * SimdVector::load(simd, self.column_scales.add(column));
            let x = x * SimdVector::splat(simd, *self.row_scales);
            x.store(self.out.add(column));
            x
        }
    }

    #[inline(always)]
    fn next_row(&mut self) {
        self.gradient = self.gradient.skip_rows(1);
        self.row_scales = self.row_scales.wrapping_add(1);
        self.out = self.out.wrapping_add(TILE_STRIDE);
    }

    fn matches_config(&self, config: DtypeConfig) -> bool {
        self.gradient.dtype == config.gradient
    }

    #[inline(always)]
    fn specialize(&self, config: DtypeConfig) -> Self {
        Self { gradient: Panel { dtype: config.gradient, ..self.gradient }, ..*self }
    }
}
