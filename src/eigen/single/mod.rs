//! Lanczos with one vector in each product, which takes the fewest products.
//!
//! One vector finds one copy of each eigenvalue. That suffices for k = 1. For a larger k, [`copies`] tests for further
//! copies. If there is one, or if rounding errors need more care, the problem passes to block Lanczos.

mod copies;
mod decomposition;
mod kernels;
mod orthogonality;
mod restarted;
mod three_term;
mod vectors;

use super::entry_bounds::EntryBounds;
use super::operand::OperandSource;
use super::operator::Operator;
use super::panels::WIDTH;
use super::problem::{Problem, StopReason};
use super::shift_invert::Router;
use super::solution::Solution;
use super::thresholds::{Relaxation, SpectrumScale, Thresholds};
use crate::error::Result;
use crate::linalg::dense;
use crate::options::eigen::Which;
use vectors::VectorSet;

/// A single vector can miss an eigenvalue within a few residuals of the last one that it finds. So if products are
/// cheap, it aims this far below the limit.
const CHEAP_TARGET_FRACTION: f64 = 1.0 / 16.0;
/// A sparse matrix with a row of this multiple of the typical norm has outlying eigenvalues, which converge in few
/// steps.
const MIN_OUTLIER_RATIO: f64 = 3.0;
/// Beyond this order, blocks make up for their further products by missing the cache less often.
const MAX_OUTLIER_ORDER: usize = 1 << 16;

/// Whether a solve should begin with single vectors. A limit on passes and a warm start both favour blocks, and a
/// dense matrix multiplies a block in little more time than one vector.
pub fn is_preferred(problem: &Problem) -> bool {
    let is_cheaper = || {
        problem.has_caller_products()
            || (!problem.is_dense() && (problem.k == 1 || has_few_outliers(problem)))
    };
    let is_default = || problem.start.is_none() && problem.options.max_passes.is_none() && is_cheaper();
    problem.order >= 2 * decomposition::get_capacity(problem)
        && problem.options.block_size.map_or_else(is_default, |block_size| block_size == 1)
}

/// Whether the request is for a few outlying eigenvalues of a stored matrix, such as a graph with hubs.
fn has_few_outliers(problem: &Problem) -> bool {
    let OperandSource::Stored(matrix) = problem.source else { return false };
    problem.k <= WIDTH
        && problem.order <= MAX_OUTLIER_ORDER
        && problem.options.which != Which::Smallest
        && EntryBounds::new(matrix, 1.0).row_norm_ratio >= MIN_OUTLIER_RATIO
}

/// Returns `None` if it yields to the `router` or to block Lanczos. A stored matrix must have been validated.
pub fn solve(operator: &mut Operator, problem: &Problem, router: &mut Router) -> Result<Option<Solution>> {
    match () {
        () if !operator.has_safe_range() => Ok(None),
        () if problem.k == 1 && !problem.has_caller_products() && !problem.is_dense() => {
            three_term::solve(operator, problem, router)
        }
        () => restarted::solve(operator, problem),
    }
}

/// Makes vector 0 a random unit vector, and vector 1 its product with the caller's matrix, which sets the operator's
/// scale. Returns false if the product is too close to the limits of its type.
fn begin(operator: &mut Operator, problem: &Problem, vectors: &mut VectorSet) -> Result<bool> {
    vectors.fill_gaussian(0, problem.options.seed);
    let norm = vectors.combine(0, 1.0, &[]);
    vectors.combine(0, norm.recip(), &[]);
    vectors.multiply(operator, 0, 1)?;
    let max_abs = vectors.compute_max_abs(1);
    let is_safe = operator.is_in_safe_range(max_abs);
    if is_safe {
        operator.normalise_scale(problem, max_abs * operator.scale.abs());
    }
    Ok(is_safe)
}

/// Approximate eigenvalues and their residuals.
#[derive(Default)]
struct Estimates {
    values: Vec<f64>,
    residuals: Vec<f64>,
}

impl Estimates {
    /// Appends the Rayleigh quotient and the true residual of the unit vector `index`.
    fn measure(
        &mut self,
        operator: &mut Operator,
        vectors: &mut VectorSet,
        index: usize,
        scratch: usize,
    ) -> Result<()> {
        vectors.multiply(operator, index, scratch)?;
        let value = operator.scale * vectors.compute_dot(index, scratch)?;
        self.residuals.push(vectors.combine(scratch, operator.scale, &[(index, -value)]));
        self.values.push(value);
        Ok(())
    }

    /// The number of pairs that meet the caller's tolerance.
    fn count_converged(&self, problem: &Problem, scale: SpectrumScale, relaxation: Relaxation) -> usize {
        let thresholds = Thresholds::new(&problem.relax_tolerance(), scale, 0.0);
        let pairs = self.values.iter().zip(&self.residuals);
        pairs.filter(|&(&value, &residual)| residual <= thresholds.get_deflated(value, relaxation)).count()
    }

    /// The estimates must belong to the vectors from `first` on.
    fn into_solution(
        self,
        problem: &Problem,
        vectors: &VectorSet,
        first: usize,
        converged: usize,
        stop_reason: StopReason,
    ) -> Result<Solution> {
        let ranking = problem.rank_values(&self.values);
        let [values, residuals] = [self.values, self.residuals]
            .map(|unsorted| ranking.iter().map(|&index| unsorted[index]).collect());
        let mut columns = dense::zeros(problem.order, problem.k)?;
        for (column, index) in ranking.iter().enumerate() {
            vectors.copy_to(first + index, columns.col_as_slice_mut(column));
        }
        Ok(Solution { values, residuals, vectors: columns, converged, stop_reason })
    }
}
