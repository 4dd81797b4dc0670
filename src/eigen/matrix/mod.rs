//! Borrowed matrices, dense or compressed.

mod compressed;

use std::marker::PhantomData;
use std::ops::{Range, RangeInclusive};

use faer::Mat;

pub use compressed::Compressed;

use crate::dtype::{Dtype, Element};
use crate::error::{Result, ensure, error};
use crate::linalg::dense;
use crate::linalg::float_ptr::FloatPtr;
use crate::memory::Address;
use crate::parallel::partition::swap_if;

/// The limit on a row or column count, so that an index fits in i32 and in u32.
const MAX_DIMENSION: usize = i32::MAX as usize;

/// f32 or f64.
pub trait Scalar: Element {}
impl Scalar for f32 {}
impl Scalar for f64 {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for i32 {}
    impl Sealed for i64 {}
}

/// i32 or i64.
pub trait Index: sealed::Sealed {}
impl Index for i32 {}
impl Index for i64 {}

#[derive(Clone, Copy)]
pub enum MatrixStorage {
    /// The strides of rows and of columns, in elements.
    Dense([isize; 2]),
    Sparse(Compressed),
}

/// An entry of a sparse matrix in coordinate format.
#[derive(Clone, Copy)]
pub struct CooEntry {
    pub row: u32,
    pub column: u32,
    pub value: f64,
}

/// A matrix of f32 or f64 entries, borrowed. Its indices have been checked.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) shape: [usize; 2],
    pub(crate) dtype: Dtype,
    pub(crate) values: Address,
    pub(crate) storage: MatrixStorage,
    borrow: PhantomData<&'a [u8]>,
}

pub fn check_dimension(len: usize) -> Result<()> {
    ensure!(
        len <= MAX_DIMENSION,
        InvalidArgument,
        "a dimension of {len} is over the limit of {MAX_DIMENSION}"
    );
    Ok(())
}

impl<'a> Matrix<'a> {
    /// A dense matrix of `[rows, columns]`, stored row after row.
    pub fn row_major<T: Scalar>(shape: [usize; 2], values: &'a [T]) -> Result<Self> {
        let [row_count, column_count] = shape;
        let len = values.len();
        ensure!(
            row_count.checked_mul(column_count) == Some(len),
            InvalidArgument,
            "values has length {len}; expected one element for each entry of the shape {shape:?}"
        );
        // SAFETY: the slice holds every entry.
        unsafe {
            Self::from_raw(
                shape,
                T::DTYPE,
                Address::from_ptr(values.as_ptr()),
                MatrixStorage::Dense([column_count as isize, 1]),
            )
        }
    }

    /// Compressed sparse rows. A row's indices may come in any order, and repeated entries add up.
    pub fn csr<T: Scalar, I: Index>(
        shape: [usize; 2],
        offsets: &'a [I],
        indices: &'a [I],
        values: &'a [T],
    ) -> Result<Self> {
        let row_count = shape[0];
        let entry_count = values.len();
        ensure!(
            offsets.len().checked_sub(1) == Some(row_count) && indices.len() == entry_count,
            InvalidArgument,
            "offsets has length {} and indices has length {}; expected {row_count} + 1 and {entry_count}",
            offsets.len(),
            indices.len()
        );
        let [offsets, indices] = [offsets, indices].map(|array| Address::from_ptr(array.as_ptr()));
        let is_i64 = size_of::<I>() == 8;
        let storage = MatrixStorage::Sparse(Compressed {
            by_columns: false,
            offsets,
            indices,
            entry_count,
            is_i64,
            base: 0,
        });
        // SAFETY: the slices have the lengths that the storage states.
        unsafe { Self::from_raw(shape, T::DTYPE, Address::from_ptr(values.as_ptr()), storage) }
    }

    /// The transpose, which shares its memory. It turns row-major into column-major, and CSR into CSC.
    pub fn t(self) -> Self {
        let storage = match self.storage {
            MatrixStorage::Dense([rows, columns]) => MatrixStorage::Dense([columns, rows]),
            MatrixStorage::Sparse(sparse) => {
                MatrixStorage::Sparse(Compressed { by_columns: !sparse.by_columns, ..sparse })
            }
        };
        Self { shape: [self.shape[1], self.shape[0]], storage, ..self }
    }

    /// # Safety
    /// The arrays must be aligned, as long as the shape and the storage say, and unchanged for `'a`.
    pub(crate) unsafe fn from_raw(
        shape: [usize; 2],
        dtype: Dtype,
        values: Address,
        storage: MatrixStorage,
    ) -> Result<Self> {
        shape.into_iter().try_for_each(check_dimension)?;
        match storage {
            MatrixStorage::Dense(strides) => {
                let compute_span = |axis: usize| {
                    shape[axis].saturating_sub(1) as u128 * strides[axis].unsigned_abs() as u128
                };
                ensure!(
                    compute_span(0) + compute_span(1) < 1 << 56,
                    InvalidArgument,
                    "shape {shape:?} and strides {strides:?} span 2^56 elements or more"
                );
            }
            // SAFETY: guaranteed by the caller.
            MatrixStorage::Sparse(sparse) => unsafe { sparse.check(shape) }?,
        }
        Ok(Self { shape, dtype, values, storage, borrow: PhantomData })
    }

    pub(crate) fn row_count(&self) -> usize {
        self.shape[0]
    }

    pub(crate) fn column_count(&self) -> usize {
        self.shape[1]
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The number of stored entries.
    pub(crate) fn entry_count(&self) -> usize {
        match self.storage {
            MatrixStorage::Dense(_) => self.row_count() * self.column_count(),
            MatrixStorage::Sparse(sparse) => sparse.entry_count,
        }
    }

    /// A block of a dense matrix.
    pub(crate) fn get_block(&self, [rows, columns]: [Range<usize>; 2]) -> Self {
        let MatrixStorage::Dense([row_stride, column_stride]) = self.storage else {
            unreachable!("only a dense matrix has blocks")
        };
        assert!(rows.end <= self.row_count() && columns.end <= self.column_count());
        let offset = rows.start as isize * row_stride + columns.start as isize * column_stride;
        let values = self.values.offset(offset * self.dtype.size() as isize);
        Self { shape: [rows.len(), columns.len()], values, ..*self }
    }

    /// `scale` times a symmetric matrix, as a dense one in f64.
    pub(crate) fn copy_symmetric(&self, scale: f64) -> Result<Mat<f64>> {
        let mut copy = dense::zeros(self.row_count(), self.row_count())?;
        for line in 0..self.row_count() {
            let column = copy.col_as_slice_mut(line);
            self.for_each_in_line(line, |index, entry| column[index] += scale * entry);
        }
        Ok(copy)
    }

    /// Whether the lines, whose entries are closest in memory, are columns and not rows.
    fn is_by_columns(&self) -> bool {
        match self.storage {
            MatrixStorage::Dense([row_stride, column_stride]) => {
                row_stride.unsigned_abs() < column_stride.unsigned_abs()
            }
            MatrixStorage::Sparse(sparse) => sparse.by_columns,
        }
    }

    /// Calls `visit` with the index and the value of each stored entry of a line: a row or a column, whichever is
    /// in the order of memory.
    #[inline(always)]
    pub(crate) fn for_each_in_line(&self, line: usize, mut visit: impl FnMut(usize, f64)) {
        let values = FloatPtr { start: self.values, dtype: self.dtype };
        let [line_count, line_len] = swap_if(self.is_by_columns(), self.shape);
        assert!(line < line_count);
        // SAFETY: the entries are within the shape, or within offsets that were checked.
        unsafe {
            match self.storage {
                MatrixStorage::Dense(strides) => {
                    let [line_stride, stride] = swap_if(self.is_by_columns(), strides);
                    for index in 0..line_len {
                        visit(index, values.read(line as isize * line_stride + index as isize * stride));
                    }
                }
                MatrixStorage::Sparse(sparse) => {
                    for entry in sparse.get_line_range(line) {
                        visit(sparse.get_index(entry), values.read(entry as isize));
                    }
                }
            }
        }
    }

    /// Calls `visit` with the row, the column and the value of each stored entry, in the order of memory.
    #[inline]
    pub(crate) fn for_each_entry(&self, mut visit: impl FnMut(usize, usize, f64)) {
        let by_columns = self.is_by_columns();
        for line in 0..self.shape[usize::from(by_columns)] {
            self.for_each_in_line(line, |index, x| {
                let [row, column] = swap_if(by_columns, [line, index]);
                visit(row, column, x);
            });
        }
    }

    /// The largest magnitude of an entry, or an error that names an entry that is not finite.
    pub(crate) fn compute_max_abs(&self) -> Result<f64> {
        // The bits of a magnitude sort as it does, with infinity and NaN last.
        let mut bits = 0;
        self.for_each_entry(|_, _, x| bits = x.abs().to_bits().max(bits));
        let largest = f64::from_bits(bits);
        let mut nonfinite_entry = None;
        if !largest.is_finite() {
            self.for_each_entry(|row, column, x| {
                nonfinite_entry = nonfinite_entry.or((!x.is_finite()).then_some((row, column, x)))
            });
        }
        nonfinite_entry.map_or(Ok(largest), |(row, column, x)| {
            Err(error!(NonFinite, "the entry in row {row} and column {column}, counted from 0, is {x}"))
        })
    }

    /// Explains why a product with the matrix is not finite.
    pub(crate) fn describe_nonfinite(&self) -> String {
        match self.compute_max_abs() {
            Ok(_) => format!("the matrix is too large for {}: a product with it overflows", self.dtype),
            Err(cause) => format!("the matrix is not finite: {cause}"),
        }
    }

    /// Fails unless the argument `name` is dense and finite, and has the expected shape.
    pub(crate) fn check_dense(
        &self,
        name: &str,
        expected_rows: usize,
        expected_columns: RangeInclusive<usize>,
    ) -> Result<()> {
        ensure!(
            matches!(self.storage, MatrixStorage::Dense(_)),
            Unsupported,
            "{name} is sparse; expected a dense matrix"
        );
        let [row_count, column_count] = self.shape;
        let column_text = match expected_columns.clone().into_inner() {
            (min, max) if min == max => format!("{max}"),
            (min, max) => format!("{min} to {max}"),
        };
        ensure!(
            row_count == expected_rows && expected_columns.contains(&column_count),
            InvalidArgument,
            "{name} has shape ({row_count}, {column_count}); expected {expected_rows} rows and {column_text} columns"
        );
        self.compute_max_abs().map(drop).map_err(|cause| cause.with_context(name))
    }
}
