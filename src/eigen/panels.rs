//! Tall matrices as panels of eight columns, and the fused pass that combines them and computes their inner products.
//!
//! A panel is row-major, so each of its rows is one vector of f64 or half of one, and a sparse product
//! fetches all eight columns with one cache line.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

use faer::{Mat, MatRef};
use pulp::{Arch, Simd};

use super::context::SolveContext;
use crate::dtype::Dtype;
use crate::error::Result;
use crate::linalg::float_ptr::FloatPtr;
use crate::linalg::simd::{Real, SimdVector, narrow_arch, prefetch, vectorize, with_real};
use crate::memory::{Address, Block};
use crate::parallel::partition::{Partition, split_chunks, swap_if};
use crate::random::{mix_key, sample_gaussian};

/// Columns in a panel. Its rows are padded with zeros to a multiple of this too.
pub const WIDTH: usize = 8;
const BLOCK_LEN: usize = WIDTH * WIDTH;
/// Rows that a pass combines before it computes their inner products, while they are still in cache.
const CHUNK_ROWS: usize = 128;

/// A source, and the coefficients of its columns in a target's. They are aligned, as each row is loaded whole.
#[repr(C, align(64))]
struct CombinationTerm<T> {
    coefficients: [T; BLOCK_LEN],
    source: Address,
}

/// A view of one panel of a [`PanelBuffer`]. Like a `&[Cell<_>]`, it may be copied and written, but not shared between
/// threads.
#[derive(Clone, Copy)]
pub struct PanelRef<'a> {
    array: FloatPtr,
    row_count: usize,
    borrow: PhantomData<&'a Cell<u8>>,
}

impl PanelRef<'_> {
    /// The number of rows, without padding.
    pub fn row_count(self) -> usize {
        self.row_count
    }

    pub fn dtype(self) -> Dtype {
        self.array.dtype
    }

    /// The row-major elements, for tasks that partition the rows among themselves.
    pub fn as_ptr(self) -> FloatPtr {
        self.array
    }

    /// The bytes of the rows, without padding.
    pub fn as_bytes_ptr(self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            self.array.start.cast(),
            self.row_count * WIDTH * self.dtype().size(),
        )
    }

    #[inline(always)]
    pub fn get_element(self, row: usize, column: usize) -> f64 {
        assert!(row < self.row_count && column < WIDTH);
        // SAFETY: the element is in bounds, and only this thread has a view of the panel.
        unsafe { self.array.read((row * WIDTH + column) as isize) }
    }

    #[inline(always)]
    pub fn set_element(self, row: usize, column: usize, value: f64) {
        assert!(row < self.row_count && column < WIDTH);
        // SAFETY: as in `get_element`.
        unsafe { self.array.write(row * WIDTH + column, value) }
    }
}

/// Owns panels, which are initially zero. Pages that are never used cost nothing.
#[derive(Default)]
pub struct PanelBuffer {
    blocks: Vec<Block>,
    /// Views of `blocks`. They are exposed only with the lifetime of a borrow of `self`.
    panels: Vec<PanelRef<'static>>,
}

impl PanelBuffer {
    pub fn panels(&self) -> &[PanelRef<'_>] {
        &self.panels
    }

    pub fn append(&mut self, other: Self) {
        self.blocks.extend(other.blocks);
        self.panels.extend(other.panels);
    }

    /// Moves the last `count` panels of `range` to its front, without copying elements.
    pub fn rotate_right(&mut self, range: Range<usize>, count: usize) {
        self.panels[range].rotate_right(count);
    }
}

/// Parallel operations on panels of `order` rows and one type. They panic on any other panel.
#[derive(Clone, Copy)]
pub struct PanelOps<'a> {
    pub context: SolveContext<'a>,
    pub order: usize,
    pub dtype: Dtype,
    /// The instruction set whose vectors are no longer than a panel's row.
    pub arch: Arch,
    partition: Partition,
}

/// The product of the columns of `sources` with `coefficients`.
#[derive(Clone, Copy)]
struct Combination<'a> {
    sources: &'a [Address],
    coefficients: MatRef<'a, f64>,
}

impl<'a> PanelOps<'a> {
    pub fn new(context: SolveContext<'a>, order: usize, dtype: Dtype) -> Self {
        let arch = narrow_arch(context.arch, WIDTH * dtype.size()).unwrap_or(context.arch);
        Self {
            context,
            order,
            dtype,
            arch,
            partition: Partition::new(order.next_multiple_of(WIDTH), 1024, 64),
        }
    }

    pub fn allocate(&self, count: usize) -> Result<PanelBuffer> {
        // The extra lines keep equal rows of different panels in different sets of the cache.
        let panel_bytes = (self.partition.len * WIDTH * self.dtype.size()).next_multiple_of(4096) + 9 * 64;
        let block = Block::zeroed(panel_bytes.saturating_mul(count), "the eigensolver's vectors")?;
        let create_view = |index: usize| PanelRef {
            array: FloatPtr { start: block.start().add(index * panel_bytes), dtype: self.dtype },
            row_count: self.order,
            borrow: PhantomData,
        };
        Ok(PanelBuffer { panels: (0..count).map(create_view).collect(), blocks: vec![block] })
    }

    /// The address of a panel of this shape and type, for a micro-kernel.
    pub fn get_address(&self, panel: PanelRef) -> Address {
        assert!(panel.row_count == self.order && panel.dtype() == self.dtype);
        panel.array.start
    }

    fn get_addresses(&self, panels: &[PanelRef]) -> Vec<Address> {
        panels.iter().map(|&panel| self.get_address(panel)).collect()
    }

    fn get_array(&self, panel: PanelRef) -> FloatPtr {
        FloatPtr { start: self.get_address(panel), dtype: self.dtype }
    }

    /// Runs `task` on bands of the rows, without the padding.
    pub fn map_bands<R: Send + Sync>(&self, task: impl Fn(Range<usize>) -> R + Sync) -> Vec<R> {
        self.context.pool.map(self.partition.task_count, |index| {
            let rows = self.partition.get_range(index);
            task(rows.start..rows.end.min(self.order))
        })
    }

    /// The largest magnitude in `panel`. It is not finite if any element is not.
    pub fn compute_max_abs(&self, panel: PanelRef) -> f64 {
        let array = self.get_array(panel);
        let band_maxima = self.map_bands(|rows| {
            // SAFETY: the rows are within the panel, and no task writes it.
            let read_bits = |index: usize| unsafe { array.read(index as isize) }.abs().to_bits();
            (rows.start * WIDTH..rows.end * WIDTH).map(read_bits).fold(0, u64::max)
        });
        f64::from_bits(band_maxima.into_iter().max().unwrap_or(0))
    }

    /// Copies a row-major `source` to a column-major `target` if `to_column_major`, and the reverse if not.
    pub fn transpose(&self, source: PanelRef, target: PanelRef, to_column_major: bool) {
        let source = self.get_array(source);
        let target = self.get_array(target);
        assert!(source.start != target.start);
        self.map_bands(|rows| {
            for (row, column) in rows.flat_map(|row| (0..WIDTH).map(move |column| (row, column))) {
                let [source_index, target_index] =
                    swap_if(!to_column_major, [row * WIDTH + column, column * self.order + row]);
                // SAFETY: both indices are within the panels, and each task writes its own elements.
                unsafe { target.write(target_index, source.read(source_index as isize)) };
            }
        });
    }

    /// panel ← panel · diag(`scales`) + N · diag(`deviations`), where N is standard normal.
    pub fn add_noise(&self, panel: PanelRef, scales: [f64; WIDTH], deviations: [f64; WIDTH], key: u64) {
        /// # Safety
        /// `panel` must be a panel of `T` that has `rows`, and no other thread may access those.
        unsafe fn add_to_band<T: Real>(
            arch: Arch,
            panel: Address,
            rows: Range<usize>,
            scales: [f64; WIDTH],
            deviations: [f64; WIDTH],
            key: u64,
        ) {
            let scales = scales.map(T::from_f64);
            let deviations = deviations.map(T::from_f64);
            let mut noise = [0f32; CHUNK_ROWS * WIDTH];
            for rows in split_chunks(rows, CHUNK_ROWS) {
                let key = mix_key(key, rows.start as u64);
                // SAFETY: guaranteed by the caller.
                let chunk = unsafe {
                    std::slice::from_raw_parts_mut(panel.cast::<[T; WIDTH]>().add(rows.start), rows.len())
                };
                vectorize!(arch, |_| {
                    for (index, x) in noise.iter_mut().enumerate() {
                        *x = sample_gaussian(key, index as u32);
                    }
                    for (row, noise) in chunk.iter_mut().zip(noise.as_chunks::<WIDTH>().0) {
                        for column in 0..WIDTH {
                            row[column] = row[column] * scales[column]
                                + T::from_f32(noise[column]) * deviations[column];
                        }
                    }
                });
            }
        }
        let panel = self.get_address(panel);
        // SAFETY: the panel has this type, and the bands are disjoint.
        self.map_bands(|rows| unsafe {
            with_real!(self.dtype, add_to_band(self.context.arch, panel, rows, scales, deviations, key))
        });
    }

    /// leftᵀ · right.
    pub fn compute_inner_products(&self, left: &[PanelRef], right: &[PanelRef]) -> Mat<f64> {
        with_real!(self.dtype, run_pass(self, None, right, left))
    }

    /// targets ← sources · coefficients, and then returns leftᵀ · targets. `sources` and `left` may include targets.
    pub fn combine(
        &self,
        sources: &[PanelRef],
        coefficients: MatRef<f64>,
        targets: &[PanelRef],
        left: &[PanelRef],
    ) -> Mat<f64> {
        let combination = Combination { sources: &self.get_addresses(sources), coefficients };
        with_real!(self.dtype, run_pass(self, Some(combination), targets, left))
    }

    /// target ← Σ factors\[i\] · sources\[i\].
    pub fn sum_scaled(&self, sources: &[PanelRef], factors: &[f64], target: PanelRef) {
        self.combine(sources, stack_diagonals(factors).as_ref(), &[target], &[]);
    }
}

/// The coefficients that sum multiples of panels: factor · I for each factor, stacked.
pub fn stack_diagonals(factors: &[f64]) -> Mat<f64> {
    Mat::from_fn(
        WIDTH * factors.len(),
        WIDTH,
        |row, column| if row % WIDTH == column { factors[row / WIDTH] } else { 0.0 },
    )
}

/// Writes `combination` to `targets`, and returns left_panelsᵀ · targets, in one pass over the rows.
fn run_pass<T: Real>(
    ops: &PanelOps,
    combination: Option<Combination>,
    targets: &[PanelRef],
    left_panels: &[PanelRef],
) -> Mat<f64> {
    assert!(ops.dtype == T::DTYPE);
    let targets = ops.get_addresses(targets);
    let left_panels = ops.get_addresses(left_panels);
    // For each target: the sources with a nonzero block of coefficients.
    let terms: Vec<Vec<CombinationTerm<T>>> = (combination.iter())
        .flat_map(|&Combination { sources, coefficients }| {
            assert_eq!(coefficients.shape(), (WIDTH * sources.len(), WIDTH * targets.len()));
            (0..targets.len()).map(move |target| {
                let block = |source: usize| {
                    std::array::from_fn(|index| {
                        T::from_f64(
                            coefficients[(source * WIDTH + index / WIDTH, target * WIDTH + index % WIDTH)],
                        )
                    })
                };
                let terms = sources
                    .iter()
                    .enumerate()
                    .map(|(index, &source)| CombinationTerm { coefficients: block(index), source });
                terms.filter(|term| term.coefficients != [T::from_f64(0.0); BLOCK_LEN]).collect()
            })
        })
        .collect();
    let partials = ops.context.pool.map(ops.partition.task_count, |task| {
        let mut sums = vec![[0.0; BLOCK_LEN]; left_panels.len() * targets.len()];
        let mut combined = vec![[T::from_f64(0.0); BLOCK_LEN]; terms.len()];
        // SAFETY: the rows are within the panels, and no other task accesses them.
        vectorize!(ops.arch, |simd| unsafe {
            for rows in split_chunks(ops.partition.get_range(task), CHUNK_ROWS) {
                for row in rows.clone().step_by(WIDTH) {
                    for (terms, combined) in terms.iter().zip(&mut combined) {
                        combine_rows(simd, terms, row, combined);
                    }
                    for (target, combined) in targets.iter().zip(&combined) {
                        *target.cast::<T>().add(row * WIDTH).cast() = *combined;
                    }
                }
                for (&left, sums) in left_panels.iter().zip(sums.chunks_mut(targets.len())) {
                    for (&right, sums) in targets.iter().zip(sums) {
                        add_products::<T, _>(simd, left, right, rows.clone(), sums);
                    }
                }
            }
        });
        sums
    });
    let sums = partials.into_iter().reduce(|mut sums, partial| {
        sums.as_flattened_mut().iter_mut().zip(partial.as_flattened()).for_each(|(sum, x)| *sum += x);
        sums
    });
    let sums = sums.expect("there is always a task");
    Mat::from_fn(WIDTH * left_panels.len(), WIDTH * targets.len(), |row, column| {
        sums[row / WIDTH * targets.len() + column / WIDTH][row % WIDTH * WIDTH + column % WIDTH]
    })
}

/// Eight rows of Σ source · coefficients.
///
/// # Safety
/// Each source must be a panel of `T` with eight rows from `row` on.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "counted loops unroll, which keeps the sums in registers")]
unsafe fn combine_rows<T: Real, S: Simd>(
    simd: S,
    terms: &[CombinationTerm<T>],
    row: usize,
    out: &mut [T; BLOCK_LEN],
) {
    let lane_count = SimdVector::<T, S>::LEN;
    let part_count = WIDTH / lane_count;
    // SAFETY: guaranteed by the caller.
    unsafe {
        // Eight sums hold `lane_count` whole rows, so that the parts of a row share each broadcast.
        for group in 0..part_count {
            let first = group * lane_count;
            let mut sums = [SimdVector::<T, S>::splat_f64(simd, 0.0); WIDTH];
            for CombinationTerm { coefficients, source } in terms {
                let source = source.cast::<T>().add((row + first) * WIDTH);
                for inner in 0..WIDTH {
                    if inner < lane_count {
                        prefetch::<false, _>(source.wrapping_add((4 * WIDTH + inner) * WIDTH));
                    }
                    for index in 0..WIDTH {
                        let factor = SimdVector::load(
                            simd,
                            coefficients.as_ptr().add(inner * WIDTH + index % part_count * lane_count),
                        );
                        let entry = SimdVector::splat(simd, *source.add(index / part_count * WIDTH + inner));
                        sums[index] = entry.mul_add(factor, sums[index]);
                    }
                }
            }
            for index in 0..WIDTH {
                sums[index].store(out.as_mut_ptr().add(first * WIDTH + index * lane_count));
            }
        }
    }
}

/// total ← total + leftᵀ · right, over `rows`.
///
/// # Safety
/// `left` and `right` must be panels of `T` that have `rows`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "counted loops unroll, which keeps the sums in registers")]
unsafe fn add_products<T: Real, S: Simd>(
    simd: S,
    left: Address,
    right: Address,
    rows: Range<usize>,
    total: &mut [f64; BLOCK_LEN],
) {
    let lane_count = SimdVector::<T, S>::LEN;
    let mut block = [T::from_f64(0.0); BLOCK_LEN];
    let left = left.cast::<T>();
    let right = right.cast::<T>();
    let part_count = WIDTH / lane_count;
    // SAFETY: guaranteed by the caller.
    unsafe {
        // The sums are arranged as in `combine_rows`.
        for group in 0..part_count {
            let first = group * lane_count;
            let mut sums = [SimdVector::<T, S>::splat_f64(simd, 0.0); WIDTH];
            for row in rows.clone() {
                prefetch::<false, _>(left.wrapping_add((row + CHUNK_ROWS / 2) * WIDTH));
                for index in 0..WIDTH {
                    let factor =
                        SimdVector::load(simd, right.add(row * WIDTH + index % part_count * lane_count));
                    let entry = SimdVector::splat(simd, *left.add(row * WIDTH + first + index / part_count));
                    sums[index] = entry.mul_add(factor, sums[index]);
                }
            }
            for index in 0..WIDTH {
                sums[index].store(block.as_mut_ptr().add(first * WIDTH + index * lane_count));
            }
        }
    }
    for index in 0..BLOCK_LEN {
        total[index] += block[index].as_f64();
    }
}
