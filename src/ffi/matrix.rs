//! The description of a matrix: dense, sparse, or a callback that multiplies by it.

use std::ffi::c_void;

use super::codes::{NYS_I32, NYS_I64, nys_dtype, parse_dtype};
use super::pointers::{VersionedStruct, check_pointer, read_struct, to_usize};
use crate::Dtype;
use crate::eigen::{Compressed, Matrix, MatrixStorage, MultiplyFn, Operand};
use crate::error::{Result, ensure, error};
use crate::memory::Address;

/// Every entry is stored, at `values[row * row_stride + column * column_stride]`.
pub const NYS_DENSE: u32 = 0;
/// Compressed sparse rows.
pub const NYS_CSR: u32 = 1;
/// Compressed sparse columns.
pub const NYS_CSC: u32 = 2;
/// `multiply` is given row-major blocks of vectors. Only `nys_eigs` and `nys_svds` take an operator.
pub const NYS_OPERATOR: u32 = 3;
/// `multiply` is given column-major blocks, in which each vector is contiguous.
pub const NYS_OPERATOR_COLUMNS: u32 = 4;

/// Sets y to A x, where both are dense blocks of `columns` columns in the matrix's dtype, and returns 0, or
/// anything else for a failure. `columns` may differ between calls. It is called on the caller's thread.
pub type nys_multiply =
    Option<unsafe extern "C" fn(context: *mut c_void, x: *const c_void, y: *mut c_void, columns: i64) -> i32>;

/// A matrix in host memory, which is only read. Start from `NYS_MATRIX_INIT`.
///
/// The indices of a sparse row or column may come in any order, and repeated entries add up.
#[repr(C)]
pub struct nys_matrix {
    /// The caller's `sizeof`.
    pub size: u64,
    /// `NYS_DENSE`, `NYS_CSR`, `NYS_CSC`, `NYS_OPERATOR` or `NYS_OPERATOR_COLUMNS`.
    pub format: u32,
    /// `NYS_F32` or `NYS_F64`. 0 means `NYS_F64`.
    pub dtype: nys_dtype,
    /// At most 2^31 - 1.
    pub rows: i64,
    /// At most 2^31 - 1.
    pub columns: i64,
    /// Dense: the first entry. Sparse: the stored entries.
    pub values: *const c_void,
    /// Dense: in elements, and of either sign. If both strides are 0 the matrix is row-major.
    pub row_stride: i64,
    /// Dense: in elements, and of either sign.
    pub column_stride: i64,
    /// Sparse: where each row (CSR) or column (CSC) starts in `indices` and `values`, then where the last ends.
    pub offsets: *const c_void,
    /// Sparse: the column (CSR) or row (CSC) of each stored entry.
    pub indices: *const c_void,
    /// Sparse: the length of `indices` and of `values`. The offsets are checked against it.
    pub entries: i64,
    /// Sparse: the type of `offsets` and `indices`, `NYS_I32` or `NYS_I64`. 0 means `NYS_I32`.
    pub index_dtype: nys_dtype,
    /// Sparse: 0, or 1 if `offsets` and `indices` count from 1.
    pub index_base: u32,
    /// Operator: the product with a block of vectors.
    pub multiply: nys_multiply,
    /// Passed to `multiply` and `multiply_transposed`.
    pub context: *mut c_void,
    /// Operator, for `nys_svds`: the product of the transpose with a block of vectors.
    pub multiply_transposed: nys_multiply,
    /// Operator, for `nys_eigs`: 1 if `multiply` takes any number of columns, which makes `block_size` default to auto.
    /// With 0 it defaults to 8.
    pub any_columns: u64,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl VersionedStruct for nys_matrix {
    const INIT: &str = "NYS_MATRIX_INIT";
}

/// f32 or f64. `None` for 0.
pub(super) fn parse_real_dtype(code: nys_dtype, name: &str) -> Result<Option<Dtype>> {
    match parse_dtype(code, name)? {
        Some(dtype) if dtype.compute_dtype() != dtype => {
            Err(error!(Unsupported, "{name} is {dtype}; eigenproblems take f32 or f64"))
        }
        dtype => Ok(dtype),
    }
}

/// The start of an array whose elements have 4 or 8 bytes.
pub(super) fn check_address(pointer: *const c_void, element_size: usize, name: &str) -> Result<Address> {
    if element_size == 4 {
        check_pointer(pointer.cast::<u32>(), name)
    } else {
        check_pointer(pointer.cast::<u64>(), name)
    }?;
    Ok(Address::from_ptr(pointer))
}

/// A matrix whose entries are stored.
///
/// # Safety
/// `pointer` must be null or point to a `nys_matrix` whose arrays are valid and unchanged for `'a`.
pub(super) unsafe fn read_matrix<'a>(pointer: *const nys_matrix, name: &str) -> Result<Matrix<'a>> {
    // SAFETY: the API's contract.
    unsafe { read_struct(pointer, name)?.borrow_matrix().map_err(|cause| cause.with_context(name)) }
}

impl nys_matrix {
    fn parse_shape_and_dtype(&self) -> Result<([usize; 2], Dtype)> {
        let shape = [to_usize(self.rows, "rows")?, to_usize(self.columns, "columns")?];
        Ok((shape, parse_real_dtype(self.dtype, "dtype")?.unwrap_or(Dtype::F64)))
    }

    /// # Safety
    /// The arrays must have the sizes that the fields state, and be unchanged for `'a`.
    unsafe fn borrow_matrix<'a>(&self) -> Result<Matrix<'a>> {
        let (shape, dtype) = self.parse_shape_and_dtype()?;
        let (storage, is_empty) = match self.format {
            NYS_DENSE => {
                let strides = match [self.row_stride, self.column_stride] {
                    [0, 0] => [self.columns, 1],
                    given => given,
                };
                (MatrixStorage::Dense(strides.map(|stride| stride as isize)), shape.contains(&0))
            }
            NYS_CSR | NYS_CSC => (MatrixStorage::Sparse(self.read_compressed()?), self.entries == 0),
            NYS_OPERATOR | NYS_OPERATOR_COLUMNS => {
                return Err(error!(Unsupported, "format is an operator; expected a dense or sparse matrix"));
            }
            other => {
                return Err(error!(
                    InvalidArgument,
                    "format is {other}; expected NYS_DENSE, NYS_CSR, NYS_CSC or an operator format"
                ));
            }
        };
        let values =
            if is_empty { Address::DANGLING } else { check_address(self.values, dtype.size(), "values")? };
        // SAFETY: the API's contract.
        unsafe { Matrix::from_raw(shape, dtype, values, storage) }
    }

    fn read_compressed(&self) -> Result<Compressed> {
        ensure!(
            matches!(self.index_dtype, 0 | NYS_I32 | NYS_I64),
            Unsupported,
            "index_dtype is {:#x}; expected NYS_I32 or NYS_I64",
            self.index_dtype
        );
        ensure!(self.index_base <= 1, InvalidArgument, "index_base is {}; expected 0 or 1", self.index_base);
        let is_i64 = self.index_dtype == NYS_I64;
        let entry_count = to_usize(self.entries, "entries")?;
        let index_size = if is_i64 { 8 } else { 4 };
        Ok(Compressed {
            by_columns: self.format == NYS_CSC,
            offsets: check_address(self.offsets, index_size, "offsets")?,
            indices: if entry_count == 0 {
                Address::DANGLING
            } else {
                check_address(self.indices, index_size, "indices")?
            },
            entry_count,
            is_i64,
            base: self.index_base.into(),
        })
    }

    /// # Safety
    /// As for [`Self::borrow_matrix`]. An operator's `multiply` must be callable with `context` for `'a`.
    pub(super) unsafe fn borrow_operand<'a>(&self) -> Result<Operand<'a>> {
        if !matches!(self.format, NYS_OPERATOR | NYS_OPERATOR_COLUMNS) {
            // SAFETY: the API's contract.
            return Ok(unsafe { self.borrow_matrix() }.map_err(|cause| cause.with_context("matrix"))?.into());
        }
        let (shape, dtype) = self.parse_shape_and_dtype()?;
        ensure!(
            self.any_columns <= 1,
            InvalidArgument,
            "any_columns is {}; expected 0 or 1",
            self.any_columns
        );
        let context = self.context;
        let wrap = |callback: nys_multiply, name: &'static str| -> Option<Box<MultiplyFn>> {
            let callback = callback?;
            Some(Box::new(move |x: &[u8], y: &mut [u8], columns: usize| {
                // SAFETY: the API's contract.
                let code =
                    unsafe { callback(context, x.as_ptr().cast(), y.as_mut_ptr().cast(), columns as i64) };
                ensure!(code == 0, Callback, "the {name} callback failed: it returned {code}");
                Ok(())
            }))
        };
        let multiply = wrap(self.multiply, "multiply")
            .ok_or_else(|| error!(InvalidArgument, "multiply is a null pointer"))?;
        let mut operand = Operand::from_raw(shape, dtype, self.format == NYS_OPERATOR_COLUMNS, multiply);
        operand.multiply_transposed = wrap(self.multiply_transposed, "multiply_transposed");
        // A callback that assumes eight columns would overrun the buffers of a narrower block.
        operand.default_block_size = (self.any_columns == 0).then_some(8);
        Ok(operand)
    }
}
