//! Products with a rectangular matrix and with its transpose.

use crate::eigen::context::SolveContext;
use crate::eigen::matrix::{Compressed, Matrix, MatrixStorage};
use crate::eigen::operand::{MultiplyFn, Operand, OperandSource};
use crate::eigen::operator::{DenseKernel, ProductPair, SparseKernel};
use crate::eigen::panels::{PanelOps, WIDTH};
use crate::error::{Result, error};
use crate::linalg::simd::Real;
use crate::memory::{Address, allocate_filled};
use crate::parallel::partition::swap_if;

enum Kernels<'a> {
    Dense(DenseKernel<'a>),
    /// For the matrix and for its transpose.
    Sparse([SparseKernel; 2]),
    Callbacks {
        functions: [Box<MultiplyFn<'a>>; 2],
        column_major: bool,
    },
}

pub struct Products<'a> {
    context: SolveContext<'a>,
    shape: [usize; 2],
    kernels: Kernels<'a>,
}

impl<'a> Products<'a> {
    /// `T` must be the operand's type.
    pub fn new<T: Real>(context: SolveContext<'a>, operand: Operand<'a>) -> Result<Self> {
        assert!(operand.dtype() == T::DTYPE);
        let kernels = match operand.source {
            OperandSource::Stored(matrix) => match matrix.storage {
                MatrixStorage::Dense(strides) => Kernels::Dense(DenseKernel::new(&matrix, strides)?),
                MatrixStorage::Sparse(sparse) => {
                    let by_lines = SparseKernel::new(context.pool, &matrix, sparse)?;
                    let by_indices = pack_transposed::<T>(context, matrix, sparse)?;
                    Kernels::Sparse(swap_if(sparse.by_columns, [by_lines, by_indices]))
                }
            },
            OperandSource::Callback { column_major } => {
                let functions = operand.multiply.zip(operand.multiply_transposed);
                let functions = functions.ok_or_else(|| {
                    error!(InvalidArgument, "the operator has no multiply_transposed, which svds needs")
                })?;
                Kernels::Callbacks { functions: functions.into(), column_major }
            }
        };
        Ok(Self { context, shape: operand.shape, kernels })
    }

    /// y ← A x, or Aᵀx if `transposed`, for row-major blocks of one column or one panel.
    pub fn multiply<T: Real>(
        &mut self,
        transposed: bool,
        x: &[T],
        y: &mut [T],
        column_count: usize,
    ) -> Result<()> {
        let [height, depth] = swap_if(transposed, self.shape);
        assert!(
            matches!(column_count, 1 | WIDTH)
                && x.len() == depth * column_count
                && y.len() == height * column_count
        );
        let SolveContext { pool, caller_mode, .. } = self.context;
        let arch = PanelOps::new(self.context, height, T::DTYPE).arch;
        let input = Address::from_ptr(x.as_ptr());
        let output = Address(y.as_mut_ptr().cast());
        let index = usize::from(transposed);
        // SAFETY: the blocks are distinct, and have the sizes that the product needs and the matrix's type.
        unsafe {
            match (&mut self.kernels, column_count) {
                (Kernels::Dense(kernel), 1) => kernel.multiply_vector(pool, transposed, input, output),
                (Kernels::Dense(kernel), _) => {
                    kernel.multiply(pool, arch, transposed, WIDTH, &[ProductPair { input, output }])
                }
                (Kernels::Sparse(kernels), 1) => kernels[index].multiply_vector(pool, input, output),
                (Kernels::Sparse(kernels), _) => kernels[index].multiply_block(pool, arch, input, output),
                (Kernels::Callbacks { functions, column_major }, _) => {
                    let mut call = |x: &[T], y: &mut [T]| {
                        caller_mode.run(|| {
                            functions[index](
                                bytemuck::cast_slice(x),
                                bytemuck::cast_slice_mut(y),
                                column_count,
                            )
                        })
                    };
                    if !*column_major || column_count == 1 {
                        return call(x, y);
                    }
                    let mut blocks =
                        allocate_filled(x.len() + y.len(), T::from_f64(0.0), "the operator's blocks")?;
                    let (x_columns, y_columns) = blocks.split_at_mut(x.len());
                    transpose(x, WIDTH, x_columns);
                    call(x_columns, y_columns)?;
                    transpose(y_columns, height, y);
                }
            }
        }
        Ok(())
    }
}

/// `source` is row-major with `column_count` columns, and `target` becomes its column-major copy.
fn transpose<T: Copy>(source: &[T], column_count: usize, target: &mut [T]) {
    let row_count = source.len() / column_count;
    for (row, entries) in source.chunks(column_count).enumerate() {
        entries.iter().enumerate().for_each(|(column, &entry)| target[column * row_count + row] = entry);
    }
}

/// The kernel whose rows are the columns of a CSR matrix, or the rows of a CSC matrix.
fn pack_transposed<T: Real>(
    context: SolveContext,
    matrix: Matrix,
    sparse: Compressed,
) -> Result<SparseKernel> {
    const PURPOSE: &str = "the transpose of the sparse matrix";
    let lines = if sparse.by_columns { matrix.t() } else { matrix };
    // A counting sort. Entry i + 1 is the cursor of column i, and ends as its end.
    let mut offsets = allocate_filled(lines.column_count() + 2, 0i64, PURPOSE)?;
    lines.for_each_entry(|_, column, _| offsets[column + 2] += 1);
    (2..offsets.len()).for_each(|index| offsets[index] += offsets[index - 1]);
    let mut indices = allocate_filled(sparse.entry_count, 0i64, PURPOSE)?;
    let mut values = allocate_filled(sparse.entry_count, T::from_f64(0.0), PURPOSE)?;
    lines.for_each_entry(|row, column, value| {
        let cursor = &mut offsets[column + 1];
        indices[*cursor as usize] = row as i64;
        values[*cursor as usize] = T::from_f64(value);
        *cursor += 1;
    });
    let [offsets_address, indices_address] =
        [&offsets, &indices].map(|array| Address::from_ptr(array.as_ptr()));
    let sparse = Compressed {
        by_columns: false,
        offsets: offsets_address,
        indices: indices_address,
        is_i64: true,
        base: 0,
        ..sparse
    };
    // SAFETY: the arrays have the lengths that the storage states, and outlive the matrix.
    let transposed = unsafe {
        Matrix::from_raw(
            lines.t().shape,
            T::DTYPE,
            Address::from_ptr(values.as_ptr()),
            MatrixStorage::Sparse(sparse),
        )
    }?;
    SparseKernel::new(context.pool, &transposed, sparse)
}
