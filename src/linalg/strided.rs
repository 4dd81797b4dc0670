//! Pointers to strided matrices: the operands of the micro-kernels.

use super::simd::Real;

/// A pointer to a matrix. Strides count elements.
#[derive(Clone, Copy)]
pub struct Strided<T> {
    pub start: *mut T,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl<T> Strided<T> {
    pub fn row_major(start: *mut T, row_stride: usize) -> Self {
        Self { start, row_stride, column_stride: 1 }
    }

    pub fn t(self) -> Self {
        Self { start: self.start, row_stride: self.column_stride, column_stride: self.row_stride }
    }

    #[inline(always)]
    pub fn ptr_at(&self, row: usize, column: usize) -> *mut T {
        self.start.wrapping_add(row * self.row_stride + column * self.column_stride)
    }

    /// The part from this row on.
    #[inline(always)]
    pub fn skip_rows(self, row: usize) -> Self {
        Self { start: self.ptr_at(row, 0), ..self }
    }
}

/// Sums `count` arrays in order: `total[i]` ← Σ `partials[task, i]`, for i below `len`.
///
/// # Safety
/// `total` must be writable and each of the `count` rows of `partials` readable for `len` elements, without overlap.
pub unsafe fn add_partials<T: Real>(total: *mut T, partials: Strided<T>, count: usize, len: usize) {
    // SAFETY: guaranteed by the caller.
    unsafe {
        let total = std::slice::from_raw_parts_mut(total, len);
        total.copy_from_slice(std::slice::from_raw_parts(partials.start, len));
        for task in 1..count {
            let partial = std::slice::from_raw_parts(partials.ptr_at(task, 0), len);
            total.iter_mut().zip(partial).for_each(|(total, &x)| *total += x);
        }
    }
}
