//! The product of a stored matrix with a thin one of f64 entries.

use faer::{Mat, MatRef};

use super::context::SolveContext;
use super::matrix::Matrix;
use super::operator::{DenseKernel, ProductPair};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::linalg::dense;
use crate::linalg::float_ptr::FloatPtr;
use crate::memory::{ALIGN, Block};

/// matrix · thin, or matrixᵀ · thin if `transposed`. With the `kernel` of a dense matrix, the product is in the
/// matrix's own precision. Otherwise it is in f64.
pub fn multiply(
    context: SolveContext,
    matrix: Matrix,
    kernel: Option<&DenseKernel>,
    transposed: bool,
    thin: MatRef<f64>,
) -> Result<Mat<f64>> {
    let matrix = if transposed { matrix.t() } else { matrix };
    let rank = thin.ncols();
    let dtype = if kernel.is_some() { matrix.dtype } else { Dtype::F64 };
    // Row-major, with rows of whole cache lines.
    let width = rank.next_multiple_of(ALIGN / dtype.size());
    let [x, y] = [matrix.column_count(), matrix.row_count()].map(|row_count| {
        Block::zeroed((row_count * width).saturating_mul(dtype.size()), "a block of vectors")
    });
    let blocks = [x?, y?];
    let [x, y] = blocks.each_ref().map(|block| FloatPtr { start: block.start(), dtype });
    // SAFETY: x and y have these sizes and this type.
    unsafe {
        for row in 0..matrix.column_count() {
            (0..rank).for_each(|column| x.write(row * width + column, thin[(row, column)]));
        }
        match kernel {
            Some(kernel) => kernel.multiply(
                context.pool,
                context.arch,
                transposed,
                width,
                &[ProductPair { input: x.start, output: y.start }],
            ),
            None => matrix.for_each_entry(|row, column, value| {
                let sums = std::slice::from_raw_parts_mut(y.start.cast::<f64>().add(row * width), width);
                let terms = std::slice::from_raw_parts(x.start.cast::<f64>().add(column * width), width);
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += value * term);
            }),
        }
        dense::from_fn(matrix.row_count(), rank, |row, column| y.read((row * width + column) as isize))
    }
}
