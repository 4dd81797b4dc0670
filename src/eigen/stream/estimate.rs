//! The result of reading a stream.

use faer::Mat;

use crate::error::Result;

/// A stream's current eigenpairs.
pub struct StreamEstimate {
    pub values: Vec<f64>,
    pub vectors: Mat<f64>,
    /// `NotConverged` if they fail a convergence check.
    pub status: Result<()>,
}
