//! Thick-restart Lanczos with single vectors and a long basis.

use super::copies::CopyTest;
use super::decomposition::{Decomposition, RitzPairs, get_capacity};
use super::vectors::VectorSet;
use super::{CHEAP_TARGET_FRACTION, Estimates, begin};
use crate::eigen::method::count_remaining_passes;
use crate::eigen::operand::OperandSource;
use crate::eigen::operator::{Operator, get_rounding_asymmetry};
use crate::eigen::problem::{MIN_STEPS, Problem, StopReason};
use crate::eigen::solution::Solution;
use crate::eigen::thresholds::{Relaxation, summarize_ratios};
use crate::error::Result;
use crate::options::eigen::Which;

/// The fraction of the residual limits that the estimates must reach with the caller's products.
const TARGET_FRACTION: f64 = 0.95;
/// If the true residuals then miss the limits, the estimates must fall by this further factor.
const RETRY_FACTOR: f64 = 0.1;
/// A run stops after this many steps without progress, or more if progress took long before.
const MAX_STALLED_STEPS: usize = 2000;
/// From this step on, the largest asymmetry of T is that of dozens of entries.
const MIN_ASYMMETRY_STEPS: usize = 8;

struct Solver<'a> {
    problem: &'a Problem<'a>,
    krylov: Decomposition<'a>,
    is_validated: bool,
}

impl Solver<'_> {
    /// The leading pairs, and others that have nearly converged: outliers at the far end would only be found again.
    fn select_retained(&self, ritz: &Estimates) -> Vec<usize> {
        let leading_count = self.problem.k + (self.krylov.len - self.problem.k) / 3;
        let is_accurate = |&index: &usize| ritz.residuals[index] <= 1e-3 * self.krylov.scale.norm;
        (0..leading_count)
            .chain((leading_count..self.krylov.len).rev().filter(is_accurate).take(self.krylov.len / 4))
            .collect()
    }

    /// Tests the symmetry with a block of random vectors, once. That may change the operator's scale by a power of two.
    fn validate(&mut self, operator: &mut Operator) -> Result<()> {
        if !std::mem::replace(&mut self.is_validated, true) {
            operator.validate(self.problem)?;
            operator.scale = self.krylov.scale.factor;
        }
        Ok(())
    }

    /// Steps until the estimated residuals are within `fraction` of their targets.
    fn converge(&mut self, operator: &mut Operator, fraction: f64) -> Result<(RitzPairs, StopReason)> {
        let problem = self.problem;
        let k = problem.k;
        let capacity = get_capacity(problem);
        let mut next_check = (k + MIN_STEPS - 1).max(self.krylov.steps + 1);
        let mut lowest_ratio = f64::INFINITY;
        let mut last_halving_step = self.krylov.steps;
        loop {
            self.krylov.step(operator)?;
            let is_out_of_passes =
                count_remaining_passes(operator, problem) <= k as u64 + 1 && self.krylov.len >= k;
            if self.krylov.steps >= next_check || self.krylov.len == capacity || is_out_of_passes {
                let ritz = self.krylov.compute_ritz_pairs(operator.ops.context.arch)?;
                let Estimates { values, residuals } = &ritz.estimates;
                let tolerance = get_rounding_asymmetry(problem.dtype).max(problem.options.tol.unwrap_or(0.0));
                if self.krylov.asymmetry > tolerance * self.krylov.scale.norm {
                    self.validate(operator)?;
                }
                let thresholds = self.krylov.get_thresholds();
                let get_target = |index: usize| thresholds.get_target(values[index], values);
                let summary = summarize_ratios((0..k).map(|index| residuals[index] / get_target(index)));
                let is_complete = self.krylov.len > k
                    && (problem.options.which != Which::Magnitude
                        || values[k].abs() + 4.0 * residuals[k] <= values[k - 1].abs()
                        || residuals[k] <= get_target(k - 1));
                if summary.max_ratio < 0.5 * lowest_ratio {
                    lowest_ratio = summary.max_ratio;
                    last_halving_step = self.krylov.steps;
                }
                if !operator.report_progress(&values[..k], &residuals[..k], summary.converged) {
                    return Ok((ritz, StopReason::Cancelled));
                } else if is_complete && summary.max_ratio <= fraction {
                    return Ok((ritz, StopReason::Converged));
                } else if is_out_of_passes {
                    return Ok((ritz, StopReason::OutOfPasses));
                } else if self.krylov.steps > 5 * last_halving_step + MAX_STALLED_STEPS {
                    return Ok((ritz, StopReason::Stalled));
                }
                // A residual rarely falls by more than e⁴ in a step. A check costs as much as a few cheap steps.
                let log_ratio = (summary.max_ratio / fraction).ln();
                next_check = self.krylov.steps
                    + match problem.has_caller_products() {
                        true => ((log_ratio / 4.0) as usize).clamp(1, 8),
                        false => ((log_ratio / 1.5) as usize).clamp(2, 16),
                    };
                if self.krylov.len == capacity {
                    self.krylov.restart(&ritz, &self.select_retained(&ritz.estimates))?;
                }
            }
        }
    }

    /// The requested pairs, after a restart. The decomposition gives their residuals, except for the errors of the
    /// products. The asymmetry of T samples those, and one product with the sum of the vectors measures them. If
    /// neither proves convergence, or if the matrix is stored, each pair is measured.
    fn measure(&mut self, operator: &mut Operator) -> Result<Estimates> {
        let Problem { k, order, .. } = *self.problem;
        let [sum, image] = [self.krylov.len + 1, self.krylov.len + 2];
        let (values, couplings): (Vec<f64>, Vec<f64>) = self.krylov.iterate_retained().take(k).unzip();
        let mut residuals: Vec<f64> = couplings.iter().map(|coupling| coupling.abs()).collect();
        let thresholds = self.krylov.get_thresholds();
        let is_proven = |residuals: &[f64], error: f64| {
            let mut pairs = values.iter().zip(residuals);
            pairs.all(|(&value, residual)| {
                residual.hypot(error) <= thresholds.get_deflated(value, Relaxation::Strict)
            })
        };
        // An entry of T has one component of an error that may be spread over all directions. It does not show
        // the errors that accumulate over restarts.
        if self.problem.has_caller_products()
            && (MIN_ASYMMETRY_STEPS..=get_capacity(self.problem)).contains(&self.krylov.steps)
            && is_proven(&residuals, self.krylov.asymmetry * (order as f64).sqrt())
        {
            return Ok(Estimates { values, residuals });
        }
        if k > 1 && !matches!(self.problem.source, OperandSource::Stored(_)) {
            self.krylov.vectors.combine(sum, 0.0, &(0..k).map(|index| (index, 1.0)).collect::<Vec<_>>());
            self.krylov.vectors.multiply(operator, sum, image)?;
            let terms: Vec<_> = values
                .iter()
                .map(|value| -value)
                .enumerate()
                .chain([(self.krylov.len, -couplings.iter().sum::<f64>())])
                .collect();
            let error = self.krylov.vectors.combine(image, operator.scale, &terms);
            if is_proven(&residuals, error) {
                residuals
                    .iter_mut()
                    .for_each(|residual| *residual = residual.hypot(error / (k as f64).sqrt()));
                return Ok(Estimates { values, residuals });
            }
        }
        let mut estimates = Estimates::default();
        (0..k).try_for_each(|index| estimates.measure(operator, &mut self.krylov.vectors, index, image))?;
        Ok(estimates)
    }
}

pub fn solve(operator: &mut Operator, problem: &Problem) -> Result<Option<Solution>> {
    let k = problem.k;
    let capacity = get_capacity(problem);
    let mut vectors = VectorSet::new(operator.ops, capacity + 3)?;
    if !begin(operator, problem, &mut vectors)? {
        return Ok(None);
    }
    let krylov = Decomposition::new(problem, vectors, operator.scale)?;
    let mut solver = Solver { problem, krylov, is_validated: !problem.has_caller_products() };
    let fraction = if problem.has_caller_products() { TARGET_FRACTION } else { CHEAP_TARGET_FRACTION };
    for (fraction, relaxation) in
        [(fraction, Relaxation::Strict), (RETRY_FACTOR * fraction, Relaxation::Stalled)]
    {
        let (ritz, mut stop_reason) = solver.converge(operator, fraction)?;
        let tie_limit =
            solver.krylov.get_thresholds().get_deflated(ritz.estimates.values[k - 1], Relaxation::Strict);
        let copy_test = CopyTest::new(problem, &ritz.estimates, tie_limit, capacity - k - 2);
        let extra_indices = copy_test.iter().flat_map(|test| &test.extra_indices).copied();
        solver.krylov.restart(&ritz, &(0..k).chain(extra_indices).collect::<Vec<_>>())?;
        solver.krylov.orthonormalise_requested()?;
        let estimates = solver.measure(operator)?;
        let converged = estimates.count_converged(problem, solver.krylov.scale, relaxation);
        if stop_reason == StopReason::Converged && converged < k {
            if relaxation == Relaxation::Strict {
                continue;
            }
            solver.validate(operator)?;
            stop_reason = StopReason::Stalled;
        }
        if let Some(test) = copy_test.filter(|_| stop_reason == StopReason::Converged) {
            let Some(outcome) = test.run(operator, &mut solver.krylov, &estimates)? else { break };
            stop_reason = outcome;
        }
        // Blocks would not overcome inexact products, nor the caller's limit on passes.
        let is_final = match stop_reason {
            StopReason::Stalled => operator.is_inexact,
            StopReason::OutOfPasses => problem.options.max_passes.is_some(),
            StopReason::Converged | StopReason::Cancelled => true,
        };
        return is_final
            .then(|| estimates.into_solution(problem, &solver.krylov.vectors, 0, converged, stop_reason))
            .transpose();
    }
    Ok(None)
}
