//! A dense symmetric eigensolver that can be interrupted, and that computes only the requested eigenvectors.
//!
//! faer's solver is one call that takes many seconds at large orders. This one reduces the matrix to a tridiagonal one
//! with Householder reflections, and runs the implicit QL iteration on that, one column or sweep at a time.

mod extreme_pair;
mod householder;
mod ql;

use faer::diag::DiagRef;
use faer::dyn_stack::MemStack;
use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd_scratch, tridiagonal_self_adjoint_evd};
use faer::{Mat, Par};
use pulp::Arch;

pub use extreme_pair::{RitzPair, Tridiagonal};

use super::reporter::Poll;
use crate::error::{Result, error};
use crate::linalg::dense;
use householder::Reflections;
use ql::Rotations;

/// Up to this order, faer diagonalises a tridiagonal matrix in a fraction of a second.
const MAX_UNINTERRUPTED_ORDER: usize = 1536;
/// Its divide-and-conquer method is faster than the QL iteration if more than one in this many vectors is needed.
const MAX_ORDER_PER_VECTOR: usize = 4;

/// The eigenvectors of the tridiagonal matrix.
enum TridiagonalVectors {
    /// By ascending eigenvalue.
    Explicit(Mat<f64>),
    Factored(Rotations),
}

/// The eigenvectors of a symmetric matrix, by descending eigenvalue, as a product that has not been formed.
pub struct FactoredEigenvectors {
    reflections: Reflections,
    vectors: TridiagonalVectors,
}

impl FactoredEigenvectors {
    /// Also returns the descending eigenvalues of the matrix with this lower triangle. `vector_count` is the number of
    /// eigenvectors that the caller expects to compute.
    pub fn new(
        arch: Arch,
        mut matrix: Mat<f64>,
        vector_count: usize,
        poll: &mut Poll,
    ) -> Result<(Vec<f64>, Self)> {
        let order = matrix.nrows();
        let unit = dense::normalise(matrix.as_mut());
        let reflections = Reflections::new(arch, matrix, poll)?;
        let [diagonal, subdiagonal] = reflections.get_diagonals();
        let (mut values, vectors) =
            if order <= MAX_UNINTERRUPTED_ORDER.min(MAX_ORDER_PER_VECTOR * vector_count) {
                let (values, vectors) = compute_all_pairs(&diagonal, &subdiagonal)?;
                (values, TridiagonalVectors::Explicit(vectors))
            } else {
                let (values, rotations) = Rotations::new(arch, diagonal, subdiagonal, poll)?;
                (values, TridiagonalVectors::Factored(rotations))
            };
        values.iter_mut().for_each(|value| *value *= unit);
        Ok((values, Self { reflections, vectors }))
    }

    /// The first entry of each eigenvector, which the reflections do not change.
    pub fn compute_first_row(&self) -> Vec<f64> {
        match &self.vectors {
            TridiagonalVectors::Explicit(vectors) => vectors.row(0).iter().rev().copied().collect(),
            TridiagonalVectors::Factored(rotations) => rotations.compute_first_row(),
        }
    }

    /// The eigenvectors of the eigenvalues with these indices.
    pub fn compute_vectors(&self, indices: &[usize], poll: &mut Poll) -> Result<Mat<f64>> {
        let mut vectors = match &self.vectors {
            TridiagonalVectors::Explicit(vectors) => {
                let descending = vectors.reverse_cols();
                dense::from_fn(vectors.nrows(), indices.len(), |row, column| {
                    descending[(row, indices[column])]
                })?
            }
            TridiagonalVectors::Factored(rotations) => rotations.compute_vectors(indices, poll)?,
        };
        self.reflections.apply(&mut vectors, poll)?;
        Ok(vectors)
    }
}

/// The descending eigenvalues of a tridiagonal matrix, and its eigenvectors in the reverse order.
fn compute_all_pairs(diagonal: &[f64], subdiagonal: &[f64]) -> Result<(Vec<f64>, Mat<f64>)> {
    let order = diagonal.len();
    let mut values = dense::zeros(order, 1)?;
    let mut vectors = dense::zeros(order, order)?;
    let requirement =
        self_adjoint_evd_scratch::<f64>(order, ComputeEigenvectors::Yes, Par::Seq, Default::default());
    tridiagonal_self_adjoint_evd(
        DiagRef::from_slice(diagonal),
        DiagRef::from_slice(subdiagonal),
        values.col_mut(0).as_diagonal_mut(),
        Some(vectors.as_mut()),
        Par::Seq,
        MemStack::new(&mut dense::allocate_scratch(requirement)?),
        Default::default(),
    )
    .map_err(|_| error!(NonFinite, "the arithmetic overflowed"))?;
    Ok((values.col(0).iter().rev().copied().collect(), vectors))
}
