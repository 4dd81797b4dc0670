//! Eigenpairs that a method has found, before they are written to the caller's arrays.

use faer::Mat;

use super::operator::Operator;
use super::output::Output;
use super::problem::{Problem, StopReason};
use crate::error::{ErrorKind, Result};
use crate::linalg::dense;

/// Its values and residuals are those of the scaled operator.
pub struct Solution {
    pub values: Vec<f64>,
    pub residuals: Vec<f64>,
    pub vectors: Mat<f64>,
    pub converged: usize,
    pub stop_reason: StopReason,
}

impl Solution {
    /// Turns the error of [`Operator::poll`] into a cancelled solution without estimates.
    pub fn catch_cancellation(result: Result<Self>, problem: &Problem) -> Result<Self> {
        match result {
            Err(error) if error.kind() == ErrorKind::Cancelled => Ok(Self {
                values: vec![0.0; problem.k],
                residuals: vec![f64::INFINITY; problem.k],
                vectors: dense::from_fn(problem.order, problem.k, |row, column| f64::from(row == column))?,
                converged: 0,
                stop_reason: StopReason::Cancelled,
            }),
            result => result,
        }
    }

    pub fn write(&self, operator: &Operator, output: &mut Output) -> StopReason {
        output.record(operator.create_progress(&self.values, &self.residuals, self.converged));
        output.set_vectors(self.vectors.as_ref());
        self.stop_reason
    }
}
