//! The randomised Nyström approximation of GGᵀ: Algorithm 2 of the CLEAN paper's appendix.
//!
//! ```text
//! Y (ΩᵀY)⁺ Yᵀ = FFᵀ        where Y = GGᵀΩ,  F = G Q,  and Q is an orthonormal basis of GᵀΩ
//! ```
//!
//! The paper reaches F through a shifted Cholesky factor of ΩᵀY. Given G itself, a QR factorisation gives the
//! limit of that as the shift goes to zero, and never squares G's range.

use faer::Mat;

use super::context::with_context;
use super::matrix::{Matrix, MatrixStorage};
use super::operator::DenseKernel;
use super::output::Output;
use super::thin_product::multiply;
use crate::error::{Result, ensure};
use crate::linalg::dense::{self, Eigenpairs};
use crate::options::eigen::{EigenOptions, NYSTROM};

/// Fills `output` with U and λ such that U diag(λ) Uᵀ approximates GGᵀ from below, in two passes over G. The rank
/// is the number of values that it has capacity for. `test` is Ω, dense and of U's shape; `None` draws a Gaussian one.
pub fn nystrom(matrix: Matrix, options: &str, test: Option<Matrix>, output: &mut Output) -> Result<()> {
    let options = EigenOptions::parse(options, NYSTROM)?;
    let [row_count, column_count] = matrix.shape;
    let rank = output.check(row_count)?;
    if let Some(test) = test {
        test.check_dense("test", row_count, rank..=rank)?;
    }
    with_context(options.threads, matrix.entry_count() * rank / 16, |context| {
        let kernel = match matrix.storage {
            MatrixStorage::Dense(strides) => Some(DenseKernel::new(&matrix, strides)?),
            MatrixStorage::Sparse(_) => None,
        };
        let mut test_matrix = dense::generate_gaussian(row_count, rank, options.seed)?;
        if let Some(test) = test {
            test.for_each_entry(|row, column, x| test_matrix[(row, column)] = x);
            dense::normalise(test_matrix.as_mut());
            test_matrix = dense::compute_qr(test_matrix)?.q;
        }
        let multiply_finite = |transposed: bool, thin: &Mat<f64>| {
            let product = multiply(context, matrix, kernel.as_ref(), transposed, thin.as_ref())?;
            ensure!(product.is_all_finite(), NonFinite, "{}", matrix.describe_nonfinite());
            Ok(product)
        };
        // With fewer columns than the rank, all of their directions are taken.
        let basis = if column_count < rank {
            dense::from_fn(column_count, rank, |row, column| f64::from(row == column))?
        } else {
            let mut sketch = multiply_finite(true, &test_matrix)?;
            dense::normalise(sketch.as_mut());
            dense::compute_qr(sketch)?.q
        };
        let mut factor = multiply_finite(false, &basis)?;
        let unit = dense::normalise(factor.as_mut());
        let Eigenpairs { values, vectors } = dense::compute_factor_eigenpairs(context.pool, factor)?;
        ensure!(
            (values[0] * unit * unit).is_finite(),
            NonFinite,
            "the matrix is too large: its square overflows f64"
        );
        output.values.iter_mut().zip(values).for_each(|(slot, value)| *slot = value * unit * unit);
        output.set_vectors(vectors.as_ref());
        Ok(())
    })
}
