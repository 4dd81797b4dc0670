//! The matrix argument of [`eigs`](super::eigs) and [`svds`](super::svds).

use super::matrix::{Matrix, Scalar};
use crate::dtype::Dtype;
use crate::error::{Result, ensure, error};

/// `multiply(x, y, column_count)` sets y to A x. Both are the bytes of aligned blocks in the matrix's type.
pub type MultiplyFn<'a> = dyn FnMut(&[u8], &mut [u8], usize) -> Result<()> + 'a;

#[derive(Clone, Copy)]
pub enum OperandSource<'a> {
    Stored(Matrix<'a>),
    Callback { column_major: bool },
}

impl OperandSource<'_> {
    /// The number of elements that a pass reads, or `order` if that is unknown.
    // Inlined, it branches on the matrix before the discriminant, which valgrind reports as a use of undefined bytes.
    #[inline(never)]
    pub fn count_elements(&self, order: usize) -> usize {
        if let Self::Stored(matrix) = self { matrix.entry_count() } else { order }
    }
}

/// A matrix, given by its entries or by a function that multiplies by it.
pub struct Operand<'a> {
    pub(crate) shape: [usize; 2],
    dtype: Dtype,
    pub(super) source: OperandSource<'a>,
    pub(super) multiply: Option<Box<MultiplyFn<'a>>>,
    pub(crate) multiply_transposed: Option<Box<MultiplyFn<'a>>>,
    /// The default of the option `block_size` in `eigs`.
    pub(crate) default_block_size: Option<usize>,
}

impl<'a> From<Matrix<'a>> for Operand<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self {
            shape: matrix.shape,
            dtype: matrix.dtype,
            source: OperandSource::Stored(matrix),
            multiply: None,
            multiply_transposed: None,
            default_block_size: None,
        }
    }
}

/// Wraps a function of typed blocks. `name` goes into its error.
fn wrap_multiply<'a, T: Scalar, E: std::fmt::Display>(
    name: &'static str,
    mut multiply: impl FnMut(&[T], &mut [T]) -> std::result::Result<(), E> + 'a,
) -> Box<MultiplyFn<'a>> {
    Box::new(move |x: &[u8], y: &mut [u8], _| {
        // SAFETY: any bits are a valid f32 or f64.
        let x = unsafe { x.align_to() }.1;
        // SAFETY: as for `x`.
        let y = unsafe { y.align_to_mut() }.1;
        multiply(x, y).map_err(|cause| error!(Callback, "the {name} callback failed: {cause}"))
    })
}

impl<'a> Operand<'a> {
    /// `multiply(x, y)` sets y to A x, for row-major blocks of `order` rows and one or more columns. It runs on the
    /// calling thread.
    pub fn from_fn<T: Scalar, E: std::fmt::Display>(
        order: usize,
        multiply: impl FnMut(&[T], &mut [T]) -> std::result::Result<(), E> + 'a,
    ) -> Self {
        Self::from_raw([order; 2], T::DTYPE, false, wrap_multiply("multiply", multiply))
    }

    /// Like [`Self::from_fn`], for a matrix of `[rows, columns]`. `multiply_transposed(x, y)` sets y to Aᵀx.
    pub fn from_fns<T: Scalar, E: std::fmt::Display>(
        shape: [usize; 2],
        multiply: impl FnMut(&[T], &mut [T]) -> std::result::Result<(), E> + 'a,
        multiply_transposed: impl FnMut(&[T], &mut [T]) -> std::result::Result<(), E> + 'a,
    ) -> Self {
        Self {
            multiply_transposed: Some(wrap_multiply("multiply_transposed", multiply_transposed)),
            ..Self::from_raw(shape, T::DTYPE, false, wrap_multiply("multiply", multiply))
        }
    }

    pub(crate) fn from_raw(
        shape: [usize; 2],
        dtype: Dtype,
        column_major: bool,
        multiply: Box<MultiplyFn<'a>>,
    ) -> Self {
        Self {
            shape,
            dtype,
            source: OperandSource::Callback { column_major },
            multiply: Some(multiply),
            multiply_transposed: None,
            default_block_size: None,
        }
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub(crate) fn order(&self) -> Result<usize> {
        let [row_count, column_count] = self.shape;
        ensure!(
            row_count == column_count,
            InvalidArgument,
            "the matrix has shape ({row_count}, {column_count}); expected a square matrix"
        );
        Ok(row_count)
    }
}
