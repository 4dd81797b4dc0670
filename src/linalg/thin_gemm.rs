//! The micro-kernel for thin products, where one dimension is about as long as the rank.
//!
//! A general product packs both operands, which costs as much as the arithmetic when a dimension is this short.
//! Here the left operand is broadcast from its own memory, and the right one is read in place.

use pulp::{Arch, Simd};

use super::simd::{MAX_LANES, Real, SimdVector, narrow_arch, vectorize};
use super::strided::Strided;

/// Columns in a panel of the right operand. Every kernel's width divides it.
pub const PANEL: usize = 32;
/// The maximum depth of a product whose right operand has to be copied.
pub const MAX_COPIED_DEPTH: usize = 1024;

/// The row stride of most thin factors.
pub const DEFAULT_RANK: usize = 32;

/// Elementwise work that a product interleaves with its multiply-adds.
pub trait InterleavedOp {
    type Cursor<S: Simd>;
    /// A row stride of the left operand that gets specialized code, in which offsets are constants.
    const COMMON_ROW_STRIDE: usize;

    const MAX_DEPTH_BETWEEN_PREFETCHES: usize = usize::MAX;

    /// Called before this many scalar multiply-adds that are not interleaved with [`Self::process_vector`].
    #[inline(always)]
    fn prefetch(&mut self, _multiply_adds: usize) {}

    /// The number of calls of [`Self::process_vector`] that are due during this many vector multiply-adds.
    fn count_due_vectors(&self, multiply_adds: usize) -> usize;

    /// `None` if no work is left.
    fn resume<S: Simd>(&self, simd: S) -> Option<Self::Cursor<S>>;

    /// Processes one vector, and returns whether more work is left.
    ///
    /// # Safety
    /// Work must be left, and its memory valid and disjoint from the product's.
    unsafe fn process_vector<S: Simd>(cursor: &mut Self::Cursor<S>) -> bool;

    fn pause<S: Simd>(&mut self, cursor: Self::Cursor<S>);
}

impl InterleavedOp for () {
    type Cursor<S: Simd> = std::convert::Infallible;
    const COMMON_ROW_STRIDE: usize = DEFAULT_RANK;

    fn count_due_vectors(&self, _: usize) -> usize {
        0
    }

    fn resume<S: Simd>(&self, _: S) -> Option<Self::Cursor<S>> {
        None
    }

    unsafe fn process_vector<S: Simd>(cursor: &mut Self::Cursor<S>) -> bool {
        match *cursor {}
    }

    fn pause<S: Simd>(&mut self, _: Self::Cursor<S>) {}
}

/// out ← base + sign · left · right, or left · right if there is no base.
///
/// `out` and `base` are row-major, and may be the same.
#[derive(Clone, Copy)]
pub struct ThinGemm<T> {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub left: Strided<T>,
    /// More columns of the left operand, from this depth on.
    pub second_left_part: Option<(usize, Strided<T>)>,
    pub right: Strided<T>,
    /// Elements from each panel of `right` to the next: [`PANEL`], unless it was packed into whole panels.
    pub panel_stride: usize,
    pub out: Strided<T>,
    pub base: Option<Strided<T>>,
    pub sign: T,
    /// Each entry of `left` is broadcast together with the next one in memory, as a pair of f32.
    pub is_paired: bool,
}

impl<T: Real> ThinGemm<T> {
    /// out ← left · right, or with `accumulate` out + left · right.
    pub fn new(
        [rows, columns, depth]: [usize; 3],
        [left, right, out]: [Strided<T>; 3],
        accumulate: bool,
    ) -> Self {
        Self {
            rows,
            columns,
            depth,
            left,
            second_left_part: None,
            right,
            panel_stride: PANEL,
            out,
            base: accumulate.then_some(out),
            sign: T::from_f64(1.0),
            is_paired: false,
        }
    }

    /// # Safety
    /// The operands must be valid for their sizes, and `scratch` for `MAX_COPIED_DEPTH · PANEL` elements.
    pub unsafe fn run(&self, arch: Arch, scratch: *mut T, mut interleaved: impl InterleavedOp) {
        // SAFETY: guaranteed by the caller.
        vectorize!(narrow_arch(arch, self.columns * size_of::<T>()).unwrap_or(arch), |simd| unsafe {
            self.multiply_panels(simd, scratch, &mut interleaved)
        })
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn multiply_panels<S: Simd, W: InterleavedOp>(
        &self,
        simd: S,
        scratch: *mut T,
        interleaved: &mut W,
    ) {
        let lane_count = SimdVector::<T, S>::LEN;
        let mut column = 0;
        while column < self.columns {
            // Two vectors can overlap to cover any width from one vector on, so no narrower part is left to the end.
            let width = match self.columns - column {
                remaining if remaining <= 2 * lane_count => remaining,
                remaining if remaining < 3 * lane_count => remaining - lane_count,
                _ => 2 * lane_count,
            };
            let mut part = Self { columns: width, ..*self };
            part.right.start = self.right.ptr_at(0, column / PANEL * self.panel_stride + column % PANEL);
            part.out.start = self.out.ptr_at(0, column);
            part.base = self.base.map(|base| Strided { start: base.ptr_at(0, column), ..base });
            column += width;
            // SAFETY: `part` is a block of this product's columns.
            unsafe {
                if width < lane_count || self.right.column_stride != 1 {
                    part.right = part.copy_right(scratch, width.next_multiple_of(lane_count));
                }
                // The tallest tiles whose sums fit in the registers.
                match width > lane_count {
                    _ if lane_count == MAX_LANES && self.is_paired => {
                        part.multiply_rows::<S, W, 12, 1, true>(simd, interleaved)
                    }
                    true if S::REGISTER_COUNT >= 32 => {
                        part.multiply_rows::<S, W, 12, 2, false>(simd, interleaved)
                    }
                    true => part.multiply_rows::<S, W, 6, 2, false>(simd, interleaved),
                    false => part.multiply_rows::<S, W, 12, 1, false>(simd, interleaved),
                }
            }
        }
    }

    /// The right operand, row-major and padded with zeros to `row_stride` columns.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(never)]
    unsafe fn copy_right(&self, scratch: *mut T, row_stride: usize) -> Strided<T> {
        assert!(self.depth <= MAX_COPIED_DEPTH && row_stride <= PANEL);
        // SAFETY: the assertion keeps the copy within `scratch`.
        unsafe {
            scratch.write_bytes(0, self.depth * row_stride);
            for row in 0..self.depth {
                for column in 0..self.columns {
                    *scratch.add(row * row_stride + column) = *self.right.ptr_at(row, column);
                }
            }
        }
        Strided::row_major(scratch, row_stride)
    }

    /// Computes the result in tiles of `ROWS` rows.
    ///
    /// # Safety
    /// As for [`Self::run`]. Each row of `right` must also be contiguous and hold at least one vector.
    #[inline(always)]
    unsafe fn multiply_rows<
        S: Simd,
        W: InterleavedOp,
        const ROWS: usize,
        const VECTORS: usize,
        const PAIRED: bool,
    >(
        &self,
        simd: S,
        interleaved: &mut W,
    ) {
        let (first_depth, second_left) = self.second_left_part.unwrap_or((self.depth, self.left));
        let parts = [(self.left, first_depth), (second_left, self.depth - first_depth)];
        let mut row = 0;
        macro_rules! multiply_full_tiles {
            ($parts:expr) => {
                while row + ROWS <= self.rows {
                    self.multiply_tile::<S, W, ROWS, VECTORS, PAIRED>(simd, $parts, row, interleaved);
                    row += ROWS;
                }
            };
        }
        let entry_len = if PAIRED { 2 } else { 1 };
        let with_common_strides =
            |start| Strided { start, row_stride: W::COMMON_ROW_STRIDE, column_stride: entry_len };
        // SAFETY: each tile ends at or before the last row.
        unsafe {
            if parts.iter().all(|(left, _)| left.row_stride == entry_len) {
                multiply_full_tiles!(
                    parts.map(|(left, depth)| (Strided { row_stride: entry_len, ..left }, depth))
                );
            } else if parts
                .iter()
                .all(|(left, _)| (left.row_stride, left.column_stride) == (W::COMMON_ROW_STRIDE, entry_len))
            {
                multiply_full_tiles!(parts.map(|(left, depth)| (with_common_strides(left.start), depth)));
            } else {
                multiply_full_tiles!(parts);
            }
            while row + 4 <= self.rows {
                self.multiply_tile::<S, (), 4, VECTORS, PAIRED>(simd, parts, row, &mut ());
                row += 4;
            }
            for row in row..self.rows {
                self.multiply_tile::<S, (), 1, VECTORS, PAIRED>(simd, parts, row, &mut ());
            }
        }
    }

    /// `ROWS` rows of the result, from `row`. `parts` are those of the left operand, each with its depth.
    ///
    /// # Safety
    /// As for [`Self::multiply_rows`], and those rows must exist.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "counted loops unroll, which keeps the sums in registers")]
    unsafe fn multiply_tile<
        S: Simd,
        W: InterleavedOp,
        const ROWS: usize,
        const VECTORS: usize,
        const PAIRED: bool,
    >(
        &self,
        simd: S,
        parts: [(Strided<T>, usize); 2],
        row: usize,
        interleaved: &mut W,
    ) {
        let lane_count = SimdVector::<T, S>::LEN;
        let zero = SimdVector::<T, S>::splat_f64(simd, 0.0);
        let mut right = self.right.start;
        let right_step = self.right.row_stride;
        // The second vector ends with the last column.
        let offsets = [0, self.columns.wrapping_sub(lane_count)];
        let mut sums = [[zero; VECTORS]; ROWS];
        // SAFETY: each row of the right operand holds the vectors at `offsets`. Rows of `out` and `base` that
        // are shorter than a vector go through `padded`.
        unsafe {
            for index in 0..2 {
                let (part, mut depth) = if index == 0 { parts[0] } else { parts[1] };
                let mut left = part.ptr_at(row, 0);
                let row_stride = part.row_stride;
                macro_rules! step {
                    () => {
                        let mut factors = [zero; VECTORS];
                        for v in 0..VECTORS {
                            factors[v] = SimdVector::load(simd, right.add(offsets[v]));
                        }
                        for r in 0..ROWS {
                            let entry = left.add(r * row_stride);
                            let x = if PAIRED {
                                SimdVector::splat_pair(simd, entry)
                            } else {
                                SimdVector::splat(simd, *entry)
                            };
                            for v in 0..VECTORS {
                                sums[r][v] = x.mul_add(factors[v], sums[r][v]);
                            }
                        }
                        left = left.wrapping_add(part.column_stride);
                        right = right.wrapping_add(right_step);
                    };
                }
                let plain_depth =
                    depth - 2 * interleaved.count_due_vectors(depth * ROWS * VECTORS).min(depth / 2);
                if depth > plain_depth
                    && let Some(mut cursor) = interleaved.resume(simd)
                {
                    loop {
                        // The interleaved work comes first. A branch after the steps would move some of their
                        // arithmetic past it.
                        let has_more = W::process_vector(&mut cursor);
                        step!();
                        step!();
                        depth -= 2;
                        if !has_more | (depth == plain_depth) {
                            break;
                        }
                    }
                    interleaved.pause(cursor);
                }
                // With 12 multiply-adds in a step, the loop's own instructions are significant.
                while S::REGISTER_COUNT < 32 && lane_count > 1 && ROWS > 4 && depth >= 4 {
                    let group_count = depth.min(W::MAX_DEPTH_BETWEEN_PREFETCHES) / 4;
                    interleaved.prefetch(4 * group_count * ROWS * VECTORS * lane_count);
                    for _ in 0..group_count {
                        step!();
                        step!();
                        step!();
                        step!();
                    }
                    depth -= 4 * group_count;
                }
                for _ in 0..depth {
                    step!();
                }
            }

            let sign = SimdVector::splat(simd, self.sign);
            if VECTORS == 2 || self.columns == lane_count {
                let out = self.out.ptr_at(row, 0);
                let row_stride = self.out.row_stride;
                match self.base {
                    Some(base) => {
                        for r in 0..ROWS {
                            // The vectors can overlap, so both are loaded before either is stored.
                            for v in 0..VECTORS {
                                let base = SimdVector::load(simd, base.ptr_at(row + r, 0).add(offsets[v]));
                                sums[r][v] = sums[r][v].mul_add(sign, base);
                            }
                            for v in 0..VECTORS {
                                sums[r][v].store(out.add(r * row_stride + offsets[v]));
                            }
                        }
                    }
                    None => {
                        for r in 0..ROWS {
                            for v in 0..VECTORS {
                                sums[r][v].store(out.add(r * row_stride + offsets[v]));
                            }
                        }
                    }
                }
            } else {
                let mut padded = [[T::from_f64(0.0); MAX_LANES]; ROWS];
                for r in 0..ROWS {
                    sums[r][0].store(padded[r].as_mut_ptr());
                }
                self.store_short_rows(row, &padded);
            }
        }
    }

    /// # Safety
    /// `out` and `base` must have a row for each of `sums`, from `first_row` on.
    #[inline(never)]
    unsafe fn store_short_rows(&self, first_row: usize, sums: &[[T; MAX_LANES]]) {
        for (row, sums) in (first_row..).zip(sums) {
            for (column, &sum) in sums[..self.columns].iter().enumerate() {
                // SAFETY: the entry is within the result.
                unsafe {
                    *self.out.ptr_at(row, column) =
                        self.base.map_or(sum, |base| *base.ptr_at(row, column) + self.sign * sum);
                }
            }
        }
    }
}
