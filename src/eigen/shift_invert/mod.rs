//! Shift-and-invert: Lanczos on B = (A − σI)⁻¹, whose largest eigenvalues belong to those of A that are nearest to σ.
//!
//! It works in f64, on the caller's matrix times the magnitude of the operator's scale.

mod factor;
mod graph_search;
mod ldlt;
mod lu;
mod pattern;
mod router;
mod shifted_matrix;

use faer::Mat;

pub use router::{Forecast, Router};

use super::deflation::{self, StagedProblem};
use super::entry_bounds::EntryBounds;
use super::matrix::Matrix;
use super::operator::{EXPENSIVE_MATVEC_COST, Operator};
use super::output::Progress;
use super::panels::WIDTH;
use super::problem::{Problem, RESOLUTION, StopReason};
use super::solution::Solution;
use super::thin_product;
use crate::dtype::Dtype;
use crate::error::{Result, error};
use crate::linalg::dense::{self, Eigenpairs};
use crate::options::eigen::{EigenOptions, Which};
use factor::Factor;
use shifted_matrix::ShiftedMatrix;

/// A shift keeps this distance from an eigenvalue that it would otherwise equal, in units of ‖A‖.
const SHIFT_MARGIN: f64 = 1e-12;
/// A − σI counts as singular from this condition number on.
const MAX_CONDITION: f64 = 10.0 / SHIFT_MARGIN;
/// Up to this cost of a solve for each row, single vectors are faster than blocks, which read the factor less often.
const MAX_SINGLE_SOLVE_COST: f64 = 400.0;

/// A factorisation of A − σI.
pub struct Inverse<'a> {
    matrix: Matrix<'a>,
    factor: Factor,
    shift: f64,
    /// An estimate of ‖A‖.
    norm: f64,
    /// The cost of a solve with one panel for each row, in sparse entries.
    cost: f64,
}

/// How far a shift is below the spectrum, relative to the gaps there.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ShiftDistance {
    Near,
    /// As for a shift from an early Ritz value.
    Far,
}

/// The cost of Lanczos on an inverse whose solves cost `solve_cost` for each row, in sparse entries of a product with a
/// panel.
fn estimate_iteration_cost(problem: &Problem, distance: ShiftDistance, solve_cost: f64) -> f64 {
    let k = problem.k as f64;
    let is_far = distance == ShiftDistance::Far;
    // These are fits to measured solves.
    let [step_count, step_cost] = match select_block_size(problem, solve_cost) {
        1 => [if is_far { 85.0 } else { 15.0 } + 3.5 * k, 0.4 * solve_cost + 10.0 + 0.4 * k],
        _ => [if is_far { 20.0 } else { 12.0 } + 0.8 * k, solve_cost + 70.0 + 3.0 * k],
    };
    problem.order as f64 * step_count * step_cost
}

fn select_block_size(problem: &Problem, solve_cost: f64) -> usize {
    let is_single =
        problem.options.max_passes.is_none() && (problem.k == 1 || solve_cost <= MAX_SINGLE_SOLVE_COST);
    problem.options.block_size.unwrap_or(if is_single { 1 } else { WIDTH })
}

impl<'a> Inverse<'a> {
    fn new(shifted: &ShiftedMatrix<'a>, factor: Factor, shift: f64, norm: f64) -> Self {
        Self { matrix: shifted.matrix, factor, shift, norm, cost: shifted.get_solve_cost() }
    }

    /// The product of A with `vectors`, in f64.
    fn multiply(&self, operator: &mut Operator, vectors: &Mat<f64>) -> Result<Mat<f64>> {
        let scale = operator.scale;
        if self.matrix.dtype == Dtype::F64 {
            let mut product = dense::zeros(vectors.nrows(), vectors.ncols())?;
            operator
                .multiply_columns(|row, column| scale.signum() * vectors[(row, column)], product.as_mut())?;
            return Ok(product);
        }
        let scaled = dense::from_fn(vectors.nrows(), vectors.ncols(), |row, column| {
            scale.abs() * vectors[(row, column)]
        })?;
        operator.count_pass(vectors.ncols());
        thin_product::multiply(operator.ops.context, self.matrix, None, false, scaled.as_ref())
    }

    /// Solves with random vectors. Returns an estimate of ‖B‖, and the backward error of the solve.
    fn test_solve(&mut self, operator: &mut Operator, seed: u64) -> Result<[f64; 2]> {
        let right_sides = dense::generate_gaussian(self.matrix.row_count(), WIDTH, seed)?;
        let mut solutions = dense::copy(right_sides.as_ref())?;
        self.factor.solve_columns(operator, &mut solutions)?;
        if !solutions.is_all_finite() {
            return Ok([f64::INFINITY; 2]);
        }
        let mut errors = self.multiply(operator, &solutions)?;
        faer::zip!(&mut errors, &solutions, &right_sides)
            .for_each(|faer::unzip!(error, x, b)| *error -= self.shift * *x + *b);
        let solution_norm = solutions.norm_l2();
        Ok([solution_norm / (WIDTH as f64).sqrt(), errors.norm_l2() / solution_norm])
    }
}

/// Finds the eigenvalues that the caller's `sigma` and `which` select.
pub fn solve_near(
    operator: &mut Operator,
    problem: &Problem,
    matrix: Matrix,
    sigma: f64,
) -> Result<Solution> {
    operator.validate(problem)?;
    let solution = factorise_near(operator, problem, matrix, sigma)
        .and_then(|inverse| solve(operator, problem, inverse, problem.options.which));
    Solution::catch_cancellation(solution, problem)
}

/// Finds the smallest eigenvalues, with a shift that is below all of them.
pub fn solve_smallest(operator: &mut Operator, problem: &Problem, inverse: Inverse) -> Result<Solution> {
    solve(operator, problem, inverse, Which::Largest)
}

/// LDLᵀ without pivoting is the cheapest, but is certain to be stable only for a definite matrix. So it is tested, and
/// replaced by LU with partial pivoting if it fails.
fn factorise_near<'a>(
    operator: &mut Operator,
    problem: &Problem,
    matrix: Matrix<'a>,
    sigma: f64,
) -> Result<Inverse<'a>> {
    let scale = operator.scale.abs();
    let mut shifted = ShiftedMatrix::new(matrix, problem)?;
    let EntryBounds { lower, upper, norm, .. } = EntryBounds::new(matrix, scale);
    let margin = SHIFT_MARGIN * norm;
    // All shifts beyond one end of the spectrum select the same eigenvalues, and the nearest converges fastest.
    let shift = (sigma * scale).clamp(lower - margin, upper + margin);
    // The nearest eigenvalues do not depend on a small change of the shift. Those on one side of it do.
    let shifts = [shift, shift - margin];
    let shifts = &shifts[..if problem.options.which == Which::Magnitude { 2 } else { 1 }];
    let max_backward_error =
        0.1 * problem.get_threshold(shift, problem.get_stalled_floor() * problem.epsilon() * norm);
    for should_pivot in [false, true] {
        for (&shift, max_condition) in shifts.iter().zip([MAX_CONDITION, f64::INFINITY]) {
            let factor = if should_pivot {
                shifted.factorise_lu(scale, shift)?
            } else {
                shifted.factorise_ldlt(scale, shift, &mut || operator.poll(problem.k))?
            };
            let Some(factor) = factor else { continue };
            let mut inverse = Inverse::new(&shifted, factor, shift, norm);
            let [inverse_norm, backward_error] = inverse.test_solve(operator, problem.options.seed)?;
            if inverse_norm * norm >= max_condition {
                continue;
            }
            if should_pivot || inverse.factor.is_positive_definite() || backward_error <= max_backward_error {
                return Ok(inverse);
            }
            break;
        }
    }
    Err(error!(
        InvalidArgument,
        "A - sigma I is singular: sigma={sigma:e} is an eigenvalue to working precision, so it is neither above nor \
         below sigma; move sigma by more than {:.0e}",
        margin / scale
    ))
}

/// `which` refers to the spectrum of B.
fn solve(operator: &mut Operator, problem: &Problem, mut inverse: Inverse, which: Which) -> Result<Solution> {
    let Problem { order, k, tol, .. } = *problem;
    let Inverse { shift, norm, .. } = inverse;
    let sign = operator.scale.signum();
    // If B x − θ x has the norm ρ, then B x has the residual ρ/θ² under A.
    let get_limit = |value: f64, _: f64, floor: f64| {
        let relative_limit =
            (tol * (shift * value + 1.0).abs()).max(floor * f64::EPSILON * norm * value.abs());
        relative_limit.min(RESOLUTION) * value.abs()
    };
    let staged = StagedProblem {
        context: operator.ops.context,
        order,
        k,
        options: EigenOptions {
            which,
            block_size: Some(select_block_size(problem, inverse.cost)),
            ..problem.options
        },
        cost: Some(inverse.cost.max(EXPENSIVE_MATVEC_COST)),
        get_limit: &get_limit,
        min_dominant_value: Some(0.25 / (SHIFT_MARGIN * norm)),
    };
    let arch = operator.ops.context.arch;
    let initial_work = operator.work;
    let mut report = |Progress { values, residuals, work }| {
        operator.work.passes = initial_work.passes + work.passes;
        operator.work.products = initial_work.products + work.products;
        let residuals: Vec<f64> =
            residuals.iter().zip(&values).map(|(residual, value)| residual / (value * value)).collect();
        let values: Vec<f64> = values.iter().map(|value| sign * (shift + value.recip())).collect();
        operator.report_progress(&values, &residuals, work.converged as usize)
    };
    let mut multiply = |x: &[f64], y: &mut [f64], column_count| {
        inverse.factor.solve(arch, x, y, column_count);
        Ok(())
    };
    let mut found = deflation::solve(&staged, &mut multiply, &mut report)?;
    operator.work.passes = initial_work.passes + found.work.passes;
    operator.work.products = initial_work.products + found.work.products;

    inverse.factor.solve_columns(operator, &mut found.vectors)?;
    let basis = dense::compute_qr(found.vectors)?.q;
    let images = inverse.multiply(operator, &basis)?;
    let projected = dense::multiply(basis.transpose(), images.as_ref());
    let Eigenpairs { values, vectors: rotation } = dense::compute_symmetrised_eigenpairs(projected.as_ref())?;
    let selected = problem.select_values(&values, operator.scale.abs());
    let rotation = dense::from_fn(k, k, |row, column| rotation[(row, selected[column])])?;
    let values: Vec<f64> = selected.iter().map(|&index| values[index]).collect();
    let pool = operator.ops.context.pool;
    let vectors = dense::multiply_tall(pool, basis.as_ref(), rotation.as_ref())?;
    drop(basis);
    let images = dense::multiply_tall(pool, images.as_ref(), rotation.as_ref())?;
    let residuals = dense::compute_residuals(images.as_ref(), vectors.as_ref(), &values);

    // The floor of f32 would not show that a solve in f64 has failed.
    let epsilon = if found.stop_reason == StopReason::Converged { problem.epsilon() } else { f64::EPSILON };
    let converged = problem.count_converged(&values, &residuals, epsilon * norm);
    let stop_reason = found.stop_reason.reconcile(converged == k);
    let values = values.iter().map(|value| sign * value).collect();
    Ok(Solution { values, residuals, vectors, converged, stop_reason })
}
