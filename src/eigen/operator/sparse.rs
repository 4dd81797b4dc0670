//! A sparse matrix repacked for products with panels and with single vectors.
//!
//! Within each window of rows, rows of equal length are adjacent. A graph's short rows otherwise cost more
//! in mispredicted loop ends than in arithmetic.

use pulp::{Arch, Simd};

use super::recurrence::Recurrence;
use crate::dtype::Dtype;
use crate::eigen::matrix::{Compressed, Matrix};
use crate::eigen::panels::{PanelOps, PanelRef, WIDTH};
use crate::error::{Result, ensure};
use crate::linalg::simd::{Real, SimdVector, prefetch, vectorize, with_real};
use crate::memory::{Address, Block, LayoutBuilder};
use crate::parallel::ThreadPool;
use crate::parallel::partition::{split_chunks, swap_if};

const WINDOW_ROWS: usize = 512;
/// Rows of this many entries or more are not sorted by length.
const MAX_SORTED_LEN: usize = 64;
/// A panel of more bytes than this is not in a core's own cache, so its rows are prefetched.
const CACHED_BYTES: usize = 3 << 19;
/// The prefetch distance, in entries.
const PREFETCH_DISTANCE: usize = 256;
/// The overhead of a row, in units of the cost of an entry.
pub const ROW_COST: usize = 4;

#[derive(Clone, Copy)]
struct PackedRow {
    index: u32,
    len: u32,
}

/// A position in the packed arrays.
#[derive(Clone, Copy)]
struct PackedPosition {
    row: usize,
    entry: usize,
}

pub struct SparseKernel {
    _block: Block,
    row_count: usize,
    column_count: usize,
    dtype: Dtype,
    /// These three are in the packed order: `PackedRow`s, u32 columns, and values in the matrix's type.
    rows: Address,
    columns: Address,
    values: Address,
    /// The start of each task, and then the end of the last.
    task_starts: Vec<PackedPosition>,
}

impl SparseKernel {
    /// Each line becomes a row. So a CSC matrix is transposed, which does not change a symmetric one. `sparse` must be
    /// the storage of `matrix`, which must not be empty.
    pub fn new(pool: &ThreadPool, matrix: &Matrix, sparse: Compressed) -> Result<Self> {
        let [row_count, column_count] = swap_if(sparse.by_columns, matrix.shape);
        let dtype = matrix.dtype;
        assert!(row_count > 0);
        // SAFETY: every `row` below is in `1..=row_count`, so the line before it exists.
        let get_row_start = |row: usize| unsafe { sparse.get_line_range(row - 1) }.end;
        let entry_count = get_row_start(row_count);
        let max_row_len = u32::MAX as usize;
        ensure!(
            entry_count <= max_row_len
                || (1..row_count).all(|row| get_row_start(row + 1) - get_row_start(row) <= max_row_len)
                    && get_row_start(1) <= max_row_len,
            Unsupported,
            "a row of the matrix has over {max_row_len} entries"
        );
        let cost = |PackedPosition { row, entry }| ROW_COST * row + entry;
        let grain_size = (cost(PackedPosition { row: row_count, entry: entry_count }) / 64).max(8192);
        let mut task_starts = vec![PackedPosition { row: 0, entry: 0 }];
        for window in split_chunks(0..row_count, WINDOW_ROWS) {
            let end = PackedPosition { row: window.end, entry: get_row_start(window.end) };
            if window.end == row_count || cost(end) - cost(task_starts[task_starts.len() - 1]) >= grain_size {
                task_starts.push(end);
            }
        }
        let mut layout = LayoutBuilder::default();
        let sizes = [
            row_count * size_of::<PackedRow>(),
            (entry_count + PREFETCH_DISTANCE) * 4,
            entry_count * dtype.size(),
        ];
        let offsets = sizes.map(|bytes| layout.reserve(bytes));
        let block = Block::zeroed(layout.bytes, "a packed copy of the sparse matrix")?;
        let [rows, columns, values] = offsets.map(|offset| block.start().add(offset));
        let packed =
            Self { _block: block, row_count, column_count, dtype, rows, columns, values, task_starts };
        // SAFETY: the arrays have the matrix's sizes and type, and each task runs once.
        pool.fork(packed.task_starts.len() - 1, &|task| unsafe {
            with_real!(dtype, pack(&packed, task, matrix, sparse))
        });
        Ok(packed)
    }

    /// Applies `recurrence` to `x` and `previous`. `out` may be `previous`, but not `x`.
    pub fn multiply(
        &self,
        ops: &PanelOps,
        recurrence: Recurrence,
        x: PanelRef,
        previous: PanelRef,
        out: PanelRef,
    ) {
        let [x, previous, out] = [x, previous, out].map(|panel| ops.get_address(panel));
        assert!([ops.order; 2] == [self.row_count, self.column_count] && ops.dtype == self.dtype && x != out);
        let panels = PanelAddresses { x, previous, out };
        // SAFETY: the panels have the matrix's order and type, and each task writes its own rows of `out`.
        ops.context.pool.fork(self.task_starts.len() - 1, &|task| unsafe {
            with_real!(self.dtype, run_task(self, ops.arch, task, Some(recurrence), panels))
        });
    }

    /// y ← A x, for a matrix of any shape.
    ///
    /// # Safety
    /// `x` and `y` must be distinct row-major arrays of the matrix's type, with [`WIDTH`] columns and as many rows as
    /// the product needs. `arch` must be that of [`PanelOps`].
    pub unsafe fn multiply_block(&self, pool: &ThreadPool, arch: Arch, x: Address, y: Address) {
        let panels = PanelAddresses { x, previous: y, out: y };
        // SAFETY: guaranteed by the caller, and each task writes its own rows.
        pool.fork(self.task_starts.len() - 1, &|task| unsafe {
            with_real!(self.dtype, run_task(self, arch, task, None, panels))
        });
    }

    /// y ← A x for one vector.
    ///
    /// # Safety
    /// `x` and `y` must be distinct arrays of the matrix's type, with as many elements as the product needs.
    pub unsafe fn multiply_vector(&self, pool: &ThreadPool, x: Address, y: Address) {
        // SAFETY: guaranteed by the caller, and each task writes its own rows.
        pool.fork(self.task_starts.len() - 1, &|task| unsafe {
            with_real!(self.dtype, multiply_vector(self, task, x, y))
        });
    }
}

/// # Safety
/// As for [`SparseKernel::multiply_vector`], and `T` must be the matrix's type. No other thread may run `task`.
unsafe fn multiply_vector<T: Real>(packed: &SparseKernel, task: usize, x: Address, y: Address) {
    let PackedPosition { row: first, mut entry } = packed.task_starts[task];
    let x = x.cast::<T>();
    let columns = packed.columns.cast::<u32>();
    let values = packed.values.cast::<T>();
    // SAFETY: guaranteed by the caller.
    unsafe {
        let get_term = |entry: usize| *values.add(entry) * *x.add(*columns.add(entry) as usize);
        for position in first..packed.task_starts[task + 1].row {
            let PackedRow { index, len } = *packed.rows.cast::<PackedRow>().add(position);
            let end = entry + len as usize;
            // Four sums, so that a long row does not wait on each addition.
            let mut sums = [T::from_f64(0.0); 4];
            while entry + 4 <= end {
                sums = std::array::from_fn(|lane| sums[lane] + get_term(entry + lane));
                entry += 4;
            }
            for sum in &mut sums[..3] {
                if entry < end {
                    *sum += get_term(entry);
                    entry += 1;
                }
            }
            *y.cast::<T>().add(index as usize) = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        }
    }
}

#[derive(Clone, Copy)]
struct PanelAddresses {
    x: Address,
    previous: Address,
    out: Address,
}

/// # Safety
/// `packed` must have been allocated for `matrix`, whose type is `T` and whose indices are `sparse`. No other thread
/// may run `task`.
unsafe fn pack<T: Real>(packed: &SparseKernel, task: usize, matrix: &Matrix, sparse: Compressed) {
    let PackedPosition { row: first, entry: mut next_entry } = packed.task_starts[task];
    let end = packed.task_starts[task + 1].row;
    let columns = packed.columns.cast::<u32>();
    let values = packed.values.cast::<T>();
    for window in split_chunks(first..end, WINDOW_ROWS) {
        // SAFETY: the lines exist, and each task writes its own rows and entries.
        unsafe {
            let rows = std::slice::from_raw_parts_mut(
                packed.rows.cast::<PackedRow>().add(window.start),
                window.len(),
            );
            // A counting sort.
            let mut bucket_starts = [0; MAX_SORTED_LEN + 2];
            window
                .clone()
                .for_each(|row| bucket_starts[sparse.get_line_range(row).len().min(MAX_SORTED_LEN) + 1] += 1);
            (1..bucket_starts.len()).for_each(|len| bucket_starts[len] += bucket_starts[len - 1]);
            for row in window {
                let len = sparse.get_line_range(row).len();
                let bucket_start = &mut bucket_starts[len.min(MAX_SORTED_LEN)];
                rows[*bucket_start] = PackedRow { index: row as u32, len: len as u32 };
                *bucket_start += 1;
            }
            for row in rows {
                for entry in sparse.get_line_range(row.index as usize) {
                    *columns.add(next_entry) = sparse.get_index(entry) as u32;
                    *values.add(next_entry) = *matrix.values.cast::<T>().add(entry);
                    next_entry += 1;
                }
            }
        }
    }
}

/// # Safety
/// As for [`multiply`].
unsafe fn run_task<T: Real>(
    packed: &SparseKernel,
    arch: Arch,
    task: usize,
    recurrence: Option<Recurrence>,
    panels: PanelAddresses,
) {
    // SAFETY: guaranteed by the caller.
    vectorize!(arch, |simd| unsafe {
        if packed.column_count * WIDTH * size_of::<T>() > CACHED_BYTES {
            multiply::<T, _, true>(simd, packed, task, recurrence, panels);
        } else {
            multiply::<T, _, false>(simd, packed, task, recurrence, panels);
        }
    })
}

/// # Safety
/// The panels must have the type `T` and as many rows as the product needs, and with a `recurrence` the matrix must be
/// square. No other thread may access this task's rows of `out` or write `x`.
#[inline(always)]
unsafe fn multiply<T: Real, S: Simd, const PREFETCH: bool>(
    simd: S,
    packed: &SparseKernel,
    task: usize,
    recurrence: Option<Recurrence>,
    panels: PanelAddresses,
) {
    let PackedPosition { row: first, entry } = packed.task_starts[task];
    let end = packed.task_starts[task + 1].row;
    let lane_count = SimdVector::<T, S>::LEN;
    let zero = SimdVector::<T, S>::splat_f64(simd, 0.0);
    let x = panels.x.cast::<T>();
    let previous = panels.previous.cast::<T>();
    let out = panels.out.cast::<T>();
    let is_fused = recurrence.is_some();
    let recurrence = recurrence.unwrap_or(Recurrence::PRODUCT_ONLY);
    let factors = [
        SimdVector::splat_f64(simd, recurrence.product),
        SimdVector::splat_f64(simd, recurrence.current),
        SimdVector::splat_f64(simd, recurrence.previous),
    ];
    // SAFETY: guaranteed by the caller. The columns are followed by `PREFETCH_DISTANCE` more that can be read.
    unsafe {
        let mut columns = packed.columns.cast::<u32>().add(entry);
        let mut values = packed.values.cast::<T>().add(entry);
        for position in first..end {
            let PackedRow { index, len } = *packed.rows.cast::<PackedRow>().add(position);
            // The processor cannot predict a window's order, so the next window is fetched in the order of memory.
            prefetch::<true, _>(previous.wrapping_add((position + WINDOW_ROWS) * WIDTH));
            prefetch::<true, _>(x.wrapping_add((position + WINDOW_ROWS) * WIDTH));
            // Two sums, so that a long row does not wait on each addition.
            let mut even = [zero; WIDTH];
            let mut odd = [zero; WIDTH];
            macro_rules! add_entry {
                ($sums:ident) => {
                    if PREFETCH {
                        prefetch::<true, _>(x.add(*columns.add(PREFETCH_DISTANCE) as usize * WIDTH));
                    }
                    let value = SimdVector::splat(simd, *values);
                    let row = x.add(*columns as usize * WIDTH);
                    for part in 0..WIDTH / lane_count {
                        $sums[part] =
                            value.mul_add(SimdVector::load(simd, row.add(part * lane_count)), $sums[part]);
                    }
                    columns = columns.add(1);
                    values = values.add(1);
                };
            }
            for _ in 0..len / 2 {
                add_entry!(even);
                add_entry!(odd);
            }
            if len % 2 == 1 {
                add_entry!(even);
            }
            for part in 0..WIDTH / lane_count {
                let offset = index as usize * WIDTH + part * lane_count;
                if !is_fused {
                    (even[part] + odd[part]).store(out.add(offset));
                    continue;
                }
                let rest = factors[1].mul_add(
                    SimdVector::load(simd, x.add(offset)),
                    factors[2] * SimdVector::load(simd, previous.add(offset)),
                );
                factors[0].mul_add(even[part] + odd[part], rest).store(out.add(offset));
            }
        }
    }
}
