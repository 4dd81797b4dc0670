//! The output arrays of a solve, and its progress.

use std::marker::PhantomData;
use std::ops::Range;

use faer::MatRef;

use super::matrix::{Scalar, check_dimension};
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::linalg::float_ptr::FloatPtr;
use crate::memory::Address;
use crate::parallel::partition::split_chunks;

/// The operation counts of a solve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Work {
    /// Passes over the matrix.
    pub passes: u64,
    /// Vectors multiplied by the matrix.
    pub products: u64,
    /// Pairs that meet the tolerance.
    pub converged: u64,
}

/// The current estimates of a solve.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Estimates of the eigenvalues.
    pub values: Vec<f64>,
    /// Estimates of their residuals.
    pub residuals: Vec<f64>,
    /// The work so far.
    pub work: Work,
}

/// The output array of eigenvectors. It is not a slice, because it may alias a warm start, which is read before it is
/// written.
#[derive(Clone, Copy)]
pub struct VectorsMut<'a> {
    array: FloatPtr,
    len: usize,
    column_major: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> VectorsMut<'a> {
    pub fn new<T: Scalar>(vectors: &'a mut [T], column_major: bool) -> Self {
        // SAFETY: the slice is borrowed for as long as the result lives.
        unsafe { Self::from_raw(Address(vectors.as_mut_ptr().cast()), T::DTYPE, vectors.len(), column_major) }
    }

    /// Fails unless the array `name` has `expected` elements.
    pub fn check_len(&self, name: &str, expected: usize) -> Result<()> {
        ensure!(self.len == expected, InvalidArgument, "{name} has length {}; expected {expected}", self.len);
        Ok(())
    }

    /// Writes `vectors`, which must have as many elements.
    pub fn copy_from(&mut self, vectors: MatRef<f64>) {
        let (order, k) = vectors.shape();
        // SAFETY: the array is not shared with another thread outside of `write`.
        unsafe { self.write([order, k], 0..order, |row, column| vectors[(row, column)]) };
    }

    /// # Safety
    /// `len` aligned elements must be writable for its lifetime.
    pub unsafe fn from_raw(start: Address, dtype: Dtype, len: usize, column_major: bool) -> Self {
        Self { array: FloatPtr { start, dtype }, len, column_major, borrow: PhantomData }
    }

    /// Writes `entry(row, column)` to these rows of a matrix of `[order, k]`.
    ///
    /// # Safety
    /// No other thread may use those rows.
    #[inline]
    pub unsafe fn write(
        &self,
        [order, k]: [usize; 2],
        rows: Range<usize>,
        entry: impl Fn(usize, usize) -> f64,
    ) {
        assert!(order * k == self.len && rows.end <= order);
        // SAFETY: the assertion keeps `index` within the array.
        let write_element = |index: usize, x: f64| unsafe { self.array.write(index, x) };
        for rows in split_chunks(rows, 64) {
            for column in 0..k {
                let (first, stride) = if self.column_major { (column * order, 1) } else { (column, k) };
                rows.clone().for_each(|row| write_element(first + row * stride, entry(row, column)));
            }
        }
    }
}

/// Arrays that receive k eigenpairs, in the order that the option `which` selects.
pub struct Output<'a> {
    pub(crate) values: &'a mut [f64],
    pub(crate) residuals: Option<&'a mut [f64]>,
    pub(crate) vectors: Option<VectorsMut<'a>>,
    pub(crate) largest_residual: f64,
    /// Set by [`eigs`](super::eigs).
    pub work: Work,
}

impl<'a> Output<'a> {
    /// Requests as many eigenvalues as `values` holds.
    pub fn new(values: &'a mut [f64]) -> Self {
        Self { values, residuals: None, vectors: None, largest_residual: 0.0, work: Work::default() }
    }

    /// Also requests the eigenvectors, as the columns of a row-major n × k matrix.
    pub fn with_rows<T: Scalar>(self, vectors: &'a mut [T]) -> Self {
        self.with_vectors(vectors, false)
    }

    /// Also requests the eigenvectors, one after another.
    pub fn with_columns<T: Scalar>(self, vectors: &'a mut [T]) -> Self {
        self.with_vectors(vectors, true)
    }

    fn with_vectors<T: Scalar>(self, vectors: &'a mut [T], column_major: bool) -> Self {
        Self { vectors: Some(VectorsMut::new(vectors, column_major)), ..self }
    }

    /// Also requests the k norms ‖Ax − λx‖ from [`eigs`](super::eigs).
    pub fn with_residuals(self, residuals: &'a mut [f64]) -> Self {
        Self { residuals: Some(residuals), ..self }
    }

    /// Returns k, if the arrays' lengths match a matrix of this order.
    pub(crate) fn check(&self, order: usize) -> Result<usize> {
        let k = self.values.len();
        check_count(k, order)?;
        let len = self.residuals.as_ref().map_or(k, |residuals| residuals.len());
        ensure!(len == k, InvalidArgument, "residuals has length {len}; expected {k}");
        self.vectors.iter().try_for_each(|vectors| vectors.check_len("vectors", order * k))?;
        Ok(k)
    }

    /// Records a solver's result, except for the vectors.
    pub(crate) fn record(&mut self, progress: Progress) {
        self.values.copy_from_slice(&progress.values);
        if let Some(residuals) = &mut self.residuals {
            residuals.copy_from_slice(&progress.residuals);
        }
        self.largest_residual = progress.residuals.into_iter().fold(0.0, f64::max);
        self.work = progress.work;
    }

    /// Writes the first k columns of `vectors`.
    pub(crate) fn set_vectors(&mut self, vectors: MatRef<f64>) {
        if let Some(target) = &mut self.vectors {
            target.copy_from(vectors.subcols(0, self.values.len()));
        }
    }
}

/// Fails unless `k` is in `1..=order`.
pub(crate) fn check_count(k: usize, order: usize) -> Result<()> {
    check_dimension(order)?;
    ensure!(k >= 1, InvalidArgument, "k, the number of eigenpairs, is 0; expected at least 1");
    ensure!(
        k <= order,
        InvalidArgument,
        "k, the number of eigenpairs, is {k}, but the matrix has only {order} rows"
    );
    Ok(())
}
