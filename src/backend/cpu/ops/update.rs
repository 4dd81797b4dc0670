//! The third pass: one product of thin factors, fused with the write to the weights.

use std::ops::Range;

use pulp::Simd;

use super::pass::{ElementwisePass, LoopBody, can_interleave};
use crate::backend::cpu::context::{MatrixContext, StageScratch};
use crate::backend::cpu::task::{PREFETCHED_TILE_SHAPE, TILE_SHAPE, ThreadBuffers};
use crate::backend::cpu::tensor::panel::{DtypeConfig, Panel, WeightPanels};
use crate::backend::cpu::tensor::{TensorMatrix, TileRange, UpdateTarget, get_tile_shape};
use crate::ir::{MatrixShape, Update, View};
use crate::linalg::simd::{Real, SimdVector, vectorize};
use crate::linalg::strided::Strided;
use crate::linalg::thin_gemm::{PANEL, ThinGemm};
use crate::memory::Address;
use crate::parallel::partition::{Partition, split_chunks, split_tiles_by_column, swap_if};

/// Tasks along the rows and along the columns.
const MAX_TASK_COUNTS: [usize; 2] = [64, 16];
const PARTIAL_SUMS_BYTES: usize = MAX_TASK_COUNTS[0] * MAX_TASK_COUNTS[1] * size_of::<f64>();

fn get_depth(terms: &[(View, View)]) -> usize {
    terms.iter().map(|(left, _)| left.columns.len).sum()
}

/// Each task's squared norm, then the packed factors of whichever axis is contiguous.
pub fn count_scratch_bytes(op: &Update, matrix_shape: &MatrixShape) -> usize {
    PARTIAL_SUMS_BYTES
        + matrix_shape.rows.max(matrix_shape.columns).next_multiple_of(PANEL)
            * get_depth(&op.terms)
            * matrix_shape.compute_dtype.size()
}

/// The operation, transposed if necessary so that the weights are row-major.
struct OrientedUpdate<'a> {
    context: &'a MatrixContext<'a>,
    op: &'a Update,
    /// The terms of `op` that are not known to be zero.
    terms: &'a [(View, View)],
    is_transposed: bool,
    gradient: TensorMatrix<'a>,
    destination: UpdateTarget<'a>,
    /// The column factors side by side, transposed, in panels: (columns / PANEL, depth, PANEL).
    packed: Address,
    depth: usize,
}

pub fn run<T: Real>(context: &MatrixContext, op: &Update, scratch: StageScratch) {
    let (sums, packed) =
        scratch[..count_scratch_bytes(op, &context.program.matrix_shape)].split_at_mut(PARTIAL_SUMS_BYTES);
    let destination = context.get_destination();
    let is_transposed = destination.target.is_column_major();
    let terms = match &op.terms[..] {
        // The first term of an embedding table is zero.
        // SAFETY: an earlier stage has written the factor.
        [(left, _), rest @ ..] if !rest.is_empty() && unsafe { is_zero::<T>(context, left) } => rest,
        terms => terms,
    };
    let pass = OrientedUpdate {
        context,
        op,
        terms,
        is_transposed,
        gradient: context.gradient.transposed_if(is_transposed),
        destination: destination.transposed_if(is_transposed),
        packed: Address::from_ptr(packed.as_mut_ptr()),
        depth: get_depth(terms),
    };
    let [rows, columns] = swap_if(is_transposed, context.get_shape());
    let packing = Partition::new(columns, 768, 64);
    context.tasks.fork(packing.task_count, &|task| {
        // SAFETY: each task packs its own panels.
        unsafe { pass.pack_columns::<T>(packing.get_range(task)) }
    });

    let rows = Partition::new(rows, 384, MAX_TASK_COUNTS[0]);
    let columns = Partition::new(columns, 1536, MAX_TASK_COUNTS[1]);
    context.run_update_tasks(rows.task_count * columns.task_count, sums, |task, buffers| {
        let block = [rows.get_range(task % rows.task_count), columns.get_range(task / rows.task_count)];
        // SAFETY: the panels are packed, and each task writes its own block of the weights.
        unsafe {
            match op.gradient {
                Some(_) => pass.update_block::<T, true>(block, buffers),
                None => pass.update_block::<T, false>(block, buffers),
            }
        }
    });
}

/// # Safety
/// `factor` must be initialized and have contiguous rows.
unsafe fn is_zero<T: Real>(context: &MatrixContext, factor: &View) -> bool {
    let start = context.get_strided::<T>(factor);
    (0..factor.rows.len).all(|row| {
        // SAFETY: the row is inside `factor`.
        let row = unsafe { std::slice::from_raw_parts(start.ptr_at(row, 0), factor.columns.len) };
        // Without an early exit, this loop is vectorized.
        row.iter().fold(true, |is_zero, &x| is_zero & (x == T::from_f64(0.0)))
    })
}

impl OrientedUpdate<'_> {
    /// The member of a pair that belongs to the rows (axis 0) or the columns, after transposition.
    fn select_axis(&self, axis: usize, (rows, columns): (View, View)) -> View {
        swap_if(self.is_transposed, [rows, columns])[axis]
    }

    /// Each factor of an axis, with its range of the depth.
    fn iter_factors<T>(&self, axis: usize) -> impl Iterator<Item = (Strided<T>, Range<usize>)> {
        self.terms.iter().scan(0, move |depth, &term| {
            let factor = self.select_axis(axis, term);
            assert_eq!(factor.column_stride, 1);
            *depth += factor.columns.len;
            Some((self.context.get_strided(&factor), *depth - factor.columns.len..*depth))
        })
    }

    /// # Safety
    /// `columns` must be in bounds and start at a multiple of [`PANEL`]. No other task may access their panels.
    unsafe fn pack_columns<T: Real>(&self, columns: Range<usize>) {
        let scales = self.op.gains.map(|pair| self.context.get_vector::<T>(&self.select_axis(1, pair)));
        vectorize!(self.gradient.arch, |_| for panel in split_chunks(columns, PANEL) {
            // SAFETY: the scratch holds whole panels, and the factors have a row for each column.
            unsafe {
                let out = self.packed.cast::<T>().add(panel.start * self.depth);
                if panel.len() < PANEL {
                    out.write_bytes(0, PANEL * self.depth);
                }
                for (factor, depths) in self.iter_factors::<T>(1) {
                    for column in panel.clone() {
                        let scale = scales.map_or(T::from_f64(1.0), |scales| *scales.add(column));
                        let out = out.add(depths.start * PANEL + column - panel.start);
                        for k in 0..depths.len() {
                            *out.add(k * PANEL) = *factor.ptr_at(column, 0).add(k) * scale;
                        }
                    }
                }
            }
        })
    }

    /// Updates a block of the weights, and returns the update's sum of squares. Each tile is applied during
    /// the product for the one after it.
    ///
    /// # Safety
    /// The panels must be packed. `block` must be in bounds, and no other task may access its weights.
    unsafe fn update_block<T: Real, const HAS_X: bool>(
        &self,
        block: TileRange,
        buffers: ThreadBuffers,
    ) -> f64 {
        let [mut update, mut next_update, weights, gathered] = buffers.get_tiles::<T>();
        let arch = self.gradient.arch;
        let mut squared_norm = 0.0;
        let tile_shape = if can_interleave(arch) { TILE_SHAPE } else { PREFETCHED_TILE_SHAPE };
        let mut tiles = split_tiles_by_column(block, tile_shape);
        let mut current = None::<TileRange>;
        let ones = [T::from_f64(1.0); TILE_SHAPE[0]];
        // SAFETY: tiles are inside the block, and the panels and the buffers are padded to `PANEL`.
        unsafe {
            loop {
                let next = tiles.next();
                let mut pass = current.as_ref().map(|tile| {
                    let body =
                        self.create_body::<T, HAS_X>(tile, update, [weights.start, gathered.start], &ones);
                    ElementwisePass::new(body, get_tile_shape(tile)).with_fma_per_element(self.depth)
                });
                if let Some(tile) = &next {
                    let gemm = self.create_gemm(tile, next_update);
                    ElementwisePass::run_interleaved(pass.as_mut(), &gemm, arch, buffers.get_gemm_scratch());
                }
                if let (Some(mut pass), Some(tile)) = (pass, &current) {
                    squared_norm += pass.finish(arch);
                    self.destination.close_tile(tile, weights.start);
                }
                if next.is_none() {
                    return squared_norm;
                }
                (current, update, next_update) = (next, next_update, update);
            }
        }
    }

    fn create_gemm<T: Real>(&self, [rows, columns]: &TileRange, out: Strided<T>) -> ThinGemm<T> {
        let mut factors =
            self.iter_factors::<T>(0).map(|(factor, depths)| (depths.start, factor.skip_rows(rows.start)));
        let (Some((_, left)), second_left_part, None) = (factors.next(), factors.next(), factors.next())
        else {
            unreachable!("an update has one term or two")
        };
        let right =
            Strided::row_major(self.packed.cast::<T>().wrapping_add(columns.start * self.depth), PANEL);
        let sizes = [rows.len(), columns.len().next_multiple_of(PANEL), self.depth];
        ThinGemm {
            second_left_part,
            panel_stride: PANEL * self.depth,
            ..ThinGemm::new(sizes, [left, right, out], false)
        }
    }

    /// # Safety
    /// As for [`UpdateTarget::open_tile`], for both `buffers`.
    unsafe fn create_body<T: Real, const HAS_X: bool>(
        &self,
        tile: &TileRange,
        update: Strided<T>,
        buffers: [*mut T; 2],
        ones: &[T; TILE_SHAPE[0]],
    ) -> FinishUpdate<T, HAS_X> {
        let context = self.context;
        let get_scales = |axis: usize, pair| {
            context.get_vector::<T>(&self.select_axis(axis, pair)).wrapping_add(tile[axis].start).cast_const()
        };
        let lr = context.get_scaled_lr(self.op.lr_scale);
        let decay = lr * context.hyperparameters.weight_decay;
        // SAFETY: this task owns `tile`, which is in bounds and fits each buffer.
        unsafe {
            let writer = WeightWriter::new(&self.destination, lr, decay, tile, buffers[0]);
            FinishUpdate {
                base: WeightUpdate { update, writer },
                row_scale: self.op.gains.map_or(ones.as_ptr(), |pair| get_scales(0, pair)),
                gradient: if HAS_X { self.gradient.read(tile, buffers[1]) } else { writer.panels.source },
                scales: [0, 1].map(|axis| {
                    let scales = self.op.gradient.map(|term| (term.x.rows, term.x.columns));
                    scales.map_or(std::ptr::null(), |scales| get_scales(axis, scales))
                }),
                threshold: (self.op.gradient)
                    .map_or(T::from_f64(0.0), |term| *context.get_strided::<T>(&term.threshold).start),
                limits: [-self.op.limit, self.op.limit].map(T::from_f64),
            }
        }
    }
}

/// Stores `weight_scale`·weights + `update_scale`·update in a tile.
#[derive(Clone, Copy)]
pub struct WeightWriter<T> {
    pub panels: WeightPanels,
    weight_scale: T,
    update_scale: T,
}

impl<T: Real> WeightWriter<T> {
    /// Opens `tile` of `target`, whose weights decay by the fraction `decay`.
    ///
    /// # Safety
    /// As for [`UpdateTarget::open_tile`].
    #[inline]
    pub unsafe fn new(target: &UpdateTarget, lr: f64, decay: f64, tile: &TileRange, buffer: *mut T) -> Self {
        Self {
            // SAFETY: this task owns `tile`, which is in bounds and fits in `buffer`.
            panels: unsafe { target.open_tile(tile, buffer) },
            weight_scale: T::from_f64(if target.is_delta { -decay } else { 1.0 - decay }),
            update_scale: T::from_f64(-lr),
        }
    }

    #[inline(always)]
    pub fn specialize(&self, config: DtypeConfig) -> Self {
        Self { panels: self.panels.specialize(config), ..*self }
    }

    /// # Safety
    /// As for [`LoopBody::process_vector`].
    #[inline(always)]
    pub unsafe fn store<S: Simd>(&self, column: usize, weights: SimdVector<T, S>, update: SimdVector<T, S>) {
        let decayed = weights * SimdVector::splat(update.simd(), self.weight_scale);
        let result = update.mul_add(SimdVector::splat(update.simd(), self.update_scale), decayed);
        // SAFETY: the vector at `column` is inside the tile.
        unsafe { self.panels.store(column, result) }
    }
}

/// Applies a tile of `update` to the weights.
#[derive(Clone, Copy)]
pub struct WeightUpdate<T> {
    pub update: Strided<T>,
    pub writer: WeightWriter<T>,
}

impl<T: Real> WeightUpdate<T> {
    /// # Safety
    /// As for [`LoopBody::process_vector`].
    #[inline(always)]
    unsafe fn update_weights<S: Simd>(&self, column: usize, update: SimdVector<T, S>) -> SimdVector<T, S> {
        // SAFETY: the vector at `column` is in bounds for every operand.
        unsafe {
            self.writer.store(column, self.writer.panels.source.load(update.simd(), 0, column), update)
        };
        update
    }
}

impl<T: Real> LoopBody<T> for WeightUpdate<T> {
    #[inline(always)]
    fn get_inputs(&self) -> [Option<Panel>; 2] {
        [Some(self.writer.panels.source), None]
    }

    #[inline(always)]
    unsafe fn process_vector<S: Simd>(&self, simd: S, column: usize) -> SimdVector<T, S> {
        // SAFETY: the vector at `column` is in bounds for every operand.
        unsafe { self.update_weights(column, SimdVector::load(simd, self.update.start.add(column))) }
    }

    #[inline(always)]
    fn next_row(&mut self) {
        self.update = self.update.skip_rows(1);
        self.writer.panels.next_row();
    }

    fn matches_config(&self, config: DtypeConfig) -> bool {
        self.writer.panels.matches_config(config)
    }

    #[inline(always)]
    fn specialize(&self, config: DtypeConfig) -> Self {
        Self { writer: self.writer.specialize(config), ..*self }
    }
}

/// A [`WeightUpdate`] that first applies the row scales, the term in X and the clamp.
#[derive(Clone, Copy)]
struct FinishUpdate<T, const HAS_X: bool> {
    base: WeightUpdate<T>,
    row_scale: *const T,
    /// This, the scales of the row and the columns, and the threshold are read only with `HAS_X`.
    gradient: Panel,
    scales: [*const T; 2],
    threshold: T,
    limits: [T; 2],
}

impl<T: Real, const HAS_X: bool> LoopBody<T> for FinishUpdate<T, HAS_X> {
    #[inline(always)]
    fn get_inputs(&self) -> [Option<Panel>; 2] {
        [Some(self.base.writer.panels.source), HAS_X.then_some(self.gradient)]
    }

    #[inline(always)]
    unsafe fn process_vector<S: Simd>(&self, simd: S, column: usize) -> SimdVector<T, S> {
        // SAFETY: the vector at `column` is in bounds for every operand.
        unsafe {
            let mut update = SimdVector::load(simd, self.base.update.start.add(column))
                * SimdVector::splat(simd, *self.row_scale);
            if HAS_X {
                let gradient = self.gradient.load(simd, 0, column);
                let x = gradient * SimdVector::load(simd, self.scales[1].add(column));
                update = x.mul_add(SimdVector::splat(simd, *self.scales[0]), update);
                update = gradient.abs().select_if_greater(SimdVector::splat(simd, self.threshold), update);
            }
            let min = SimdVector::splat(simd, self.limits[0]);
            let max = SimdVector::splat(simd, self.limits[1]);
            self.base.update_weights(column, update.max(min).min(max))
        }
    }

    #[inline(always)]
    fn next_row(&mut self) {
        self.base.next_row();
        self.row_scale = self.row_scale.wrapping_add(1);
        self.scales[0] = self.scales[0].wrapping_add(1);
        self.gradient = self.gradient.skip_rows(1);
    }

    fn matches_config(&self, config: DtypeConfig) -> bool {
        self.base.matches_config(config) && (!HAS_X || self.gradient.dtype == config.gradient)
    }

    #[inline(always)]
    fn specialize(&self, config: DtypeConfig) -> Self {
        Self {
            base: self.base.specialize(config),
            gradient: Panel { dtype: config.gradient, ..self.gradient },
            ..*self
        }
    }
}
