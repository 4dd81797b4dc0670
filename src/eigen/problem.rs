//! The input that all methods share, and their outcome.

use super::matrix::{Matrix, MatrixStorage};
use super::operand::OperandSource;
use super::output::{Output, Work};
use crate::dtype::Dtype;
use crate::error::{Result, ensure, error};
use crate::options::eigen::{EigenOptions, TwoSided, Which};

/// The floor of the residual limit, in units of ε‖A‖.
pub const RESIDUAL_FLOOR: f64 = 16.0;
/// A residual of at most this fraction of an eigenvalue resolves it. The eigenvalue's error is of second order.
pub const RESOLUTION: f64 = 1e-3;
/// In the first Lanczos steps an isolated eigenvalue can be masked by a flat spectrum.
pub const MIN_STEPS: usize = 3;

/// Under a looser tolerance, a Lanczos vector can pass before a larger eigenvalue has appeared.
const MAX_TOL: f64 = 1e-4;

/// Describes a callback that applies a function of the caller's matrix, such as its inverse.
#[derive(Clone, Copy)]
pub struct Transform<'a> {
    /// See [`Operator::cost`](super::operator::Operator::cost). `None` if it calls the caller's own callback.
    pub cost: Option<f64>,
    /// The residual limit, from an eigenvalue of the callback and an estimate of its norm.
    pub get_limit: &'a dyn Fn(f64, f64) -> f64,
}

/// The validated arguments of a solve.
#[derive(Clone, Copy)]
pub struct Problem<'a> {
    pub source: OperandSource<'a>,
    pub order: usize,
    pub k: usize,
    pub dtype: Dtype,
    pub options: EigenOptions,
    /// The tolerance that the iteration aims at.
    pub tol: f64,
    pub start: Option<Matrix<'a>>,
    pub transform: Option<Transform<'a>>,
}

impl<'a> Problem<'a> {
    pub fn new(
        source: OperandSource<'a>,
        order: usize,
        k: usize,
        dtype: Dtype,
        options: EigenOptions,
    ) -> Self {
        let tol = match options.tol {
            tol if options.dsrg => tol.unwrap_or(super::dsrg::DEFAULT_TOL),
            Some(tol) => tol.min(MAX_TOL),
            None if dtype == Dtype::F64 => 1e-8,
            None => 1e-5,
        };
        Self { source, order, k, dtype, options, tol, start: None, transform: None }
    }

    /// The same problem with the caller's own `tol`, which may be looser. It applies if the products are inexact.
    pub fn relax_tolerance(&self) -> Self {
        Self { tol: self.options.tol.unwrap_or(self.tol), ..*self }
    }

    /// Whether each product runs the caller's code, whose cost and accuracy are unknown.
    pub fn has_caller_products(&self) -> bool {
        matches!(self.source, OperandSource::Callback { .. })
            && self.transform.is_none_or(|transform| transform.cost.is_none())
    }

    pub fn is_dense(&self) -> bool {
        matches!(self.source, OperandSource::Stored(Matrix { storage: MatrixStorage::Dense(_), .. }))
    }

    /// The machine epsilon of `dtype`.
    pub fn epsilon(&self) -> f64 {
        self.dtype.epsilon()
    }

    /// The residual limit for the eigenvalue `value`. It is at least `floor`, which accounts for rounding errors.
    pub fn get_threshold(&self, value: f64, floor: f64) -> f64 {
        (self.tol * value.abs()).max(floor)
    }

    /// The limit on a residual that has stopped decreasing, in units of ε‖A‖.
    pub fn get_stalled_floor(&self) -> f64 {
        if self.dtype == Dtype::F64 { 1000.0 } else { 100.0 }
    }

    /// The number of pairs whose final residuals meet the tolerance or the stalled floor. `rounding_error` is ε‖A‖.
    pub fn count_converged(&self, values: &[f64], residuals: &[f64], rounding_error: f64) -> usize {
        let floor = self.get_stalled_floor() * rounding_error;
        let pairs = values.iter().zip(residuals);
        pairs.filter(|&(&value, &residual)| residual <= self.get_threshold(value, floor)).count()
    }

    /// The requested eigenvalues have the largest keys. The operator is negated for `smallest`, so that needs no case.
    pub fn get_sort_key(&self, value: f64) -> f64 {
        if self.options.which == Which::Magnitude { value.abs() } else { value }
    }

    /// Indices of `values`, by descending key.
    pub fn rank_values(&self, values: &[f64]) -> Vec<usize> {
        let mut ranking: Vec<usize> = (0..values.len()).collect();
        ranking.sort_by(|&a, &b| self.get_sort_key(values[b]).total_cmp(&self.get_sort_key(values[a])));
        ranking
    }

    /// Like [`Self::rank_values`], for Ritz values. With `which=magnitude`, the value after the requested ones is the
    /// outermost at the end opposite to the last of them, so that restarts retain both ends.
    pub fn rank_ritz_values(&self, values: &[f64]) -> Vec<usize> {
        let k = self.k;
        let mut ranking = self.rank_values(values);
        if self.options.which == Which::Magnitude && values.len() > k {
            let sign = values[ranking[k - 1]].signum();
            let get_key = |position: usize| sign * values[ranking[position]];
            let opposite = (k..values.len()).min_by(|&a, &b| get_key(a).total_cmp(&get_key(b)));
            ranking[k..=opposite.unwrap_or(k)].rotate_right(1);
        }
        ranking
    }

    /// Indices of the k requested ones among `values`, in the order of the output. Unlike [`Self::rank_values`], it
    /// honours `sigma` and two-sided requests. `values` are the caller's eigenvalues multiplied by `scale`.
    pub fn select_values(&self, values: &[f64], scale: f64) -> Vec<usize> {
        let EigenOptions { sigma, which, two_sided, .. } = self.options;
        // A larger shift selects the same values, but would round their distances to one number.
        let max_shift = 2.0 * values.iter().fold(f64::MIN_POSITIVE, |max, value| value.abs().max(max));
        let get_key = |index: usize| {
            let value = values[index] * scale.signum() + 0.0;
            let key = sigma
                .map_or(value, |sigma| (value - (sigma * scale.abs()).clamp(-max_shift, max_shift)).recip());
            match (two_sided, which) {
                (Some(TwoSided::Farthest), _) => -key.abs(),
                (Some(TwoSided::BothEnds), _) | (None, Which::Smallest) => -key,
                (None, Which::Largest) => key,
                (None, Which::Magnitude) => key.abs(),
            }
        };
        let mut ranking: Vec<usize> = (0..values.len()).collect();
        ranking.sort_by(|&a, &b| get_key(b).total_cmp(&get_key(a)));
        let leading_count = if two_sided == Some(TwoSided::BothEnds) { self.k / 2 } else { self.k };
        ranking.drain(leading_count..values.len() - (self.k - leading_count));
        ranking
    }
}

/// Why a solver stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StopReason {
    Converged,
    OutOfPasses,
    /// More passes would not lower the residuals.
    Stalled,
    Cancelled,
}

impl StopReason {
    /// Whether another method may still succeed.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::OutOfPasses | Self::Stalled)
    }

    /// The outcome of a transformed problem, once its result has been measured against the caller's matrix.
    pub fn reconcile(self, meets_tolerance: bool) -> Self {
        match self {
            Self::Converged | Self::Stalled if meets_tolerance => Self::Converged,
            Self::Converged => Self::Stalled,
            other => other,
        }
    }

    pub fn into_result(self, problem: &Problem, output: &Output) -> Result<()> {
        let k = problem.k;
        let Work { passes, converged, .. } = output.work;
        let summary = format!(
            "after {passes} passes {converged} of {k} pairs meet tol={:e}, and the largest residual is {:.1e}",
            problem.relax_tolerance().tol,
            output.largest_residual
        );
        ensure!(
            output.values.iter().all(|value| value.is_finite()),
            NonFinite,
            "an eigenvalue is too large for f64"
        );
        match self {
            Self::Converged => Ok(()),
            Self::OutOfPasses => Err(error!(NotConverged, "max_passes was reached: {summary}")),
            Self::Stalled => Err(error!(
                NotConverged,
                "rounding errors or an inexact product prevent convergence: {summary}"
            )),
            Self::Cancelled => Err(error!(Cancelled, "the progress callback cancelled: {summary}")),
        }
    }
}
