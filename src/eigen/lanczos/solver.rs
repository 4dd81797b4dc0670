//! Extends a Lanczos decomposition of one width until its requested pairs have converged.

use super::filter_selector::{ConvergenceEstimate, FilterSelector, STEP_COST};
use super::krylov::{Krylov, RitzPairs};
use super::measurement::Measurement;
use super::warm_start;
use crate::eigen::method;
use crate::eigen::operator::{EXPENSIVE_MATVEC_COST, Operator};
use crate::eigen::panels::WIDTH;
use crate::eigen::problem::{MIN_STEPS, Problem, RESIDUAL_FLOOR, StopReason};
use crate::eigen::shift_invert::{Forecast, Router};
use crate::eigen::thresholds::{Relaxation, ResidualSummary, SpectrumScale, Thresholds, summarize_ratios};
use crate::error::Result;
use crate::linalg::dense;
use crate::options::eigen::Which;

/// Values within this many residual limits of each other may be copies.
const CLUSTER_TOLERANCE: f64 = 100.0;
/// The basis is doubled after this many steps without progress: it may be shorter than a cluster of eigenvalues.
const STALLED_STEPS_BEFORE_GROWTH: usize = 24;
/// It stops growing at this many panels.
const MAX_BASIS_PANELS: usize = 48;
/// A run stops after this many steps without progress, or more if progress took long before.
const MAX_STALLED_STEPS: usize = 500;
/// The share of each pass in the cost of a step under a filter, for each row, in sparse entries.
const FILTERED_PASS_OVERHEAD: f64 = 5.0;
/// A tie resembles a tiny gap, so the remaining cost is predicted to be at most this multiple of the cost so far.
const MAX_FORECAST_FACTOR: f64 = 10.0;

/// Lengths of the basis, in panels. A longer basis saves products, and costs orthogonalisation.
pub struct BasisLengths {
    /// The panels that a restart keeps.
    pub keep: usize,
    pub capacity: usize,
}

impl BasisLengths {
    pub fn new(k: usize, width: usize, is_product_expensive: bool) -> Self {
        let requested = k.div_ceil(WIDTH);
        if is_product_expensive {
            let keep = requested + width.max(requested / 2);
            return Self { keep, capacity: keep + (6 * width).max(2 * requested) };
        }
        let keep = requested + width.max(requested / 3);
        Self { keep, capacity: keep + (3 * width).max(requested) }
    }
}

/// The pairs in the first panels, measured against the operator.
pub struct MeasuredPairs {
    pub values: Vec<f64>,
    pub residuals: Vec<f64>,
    pub converged: usize,
    pub stop_reason: StopReason,
}

pub enum SolverOutcome {
    Measured(MeasuredPairs),
    /// An eigenvalue may have more copies than the block can find.
    ClusterDetected,
    /// The router has a factorisation with which the solve is cheaper.
    Rerouted,
}

/// The requested Ritz pairs, in terms of the operator itself.
struct RitzEstimates {
    values: Vec<f64>,
    residuals: Vec<f64>,
    /// The largest ratio of a residual to its target.
    residual_ratio: f64,
    /// The same for the smallest residuals that the filter's Ritz pairs allow.
    min_residual_ratio: f64,
    converged: usize,
}

/// The lowest residual ratio so far, and its step.
struct BestRatio {
    residual_ratio: f64,
    step: usize,
}

impl BestRatio {
    const INITIAL: Self = Self { residual_ratio: f64::INFINITY, step: 0 };

    /// Records a `residual_ratio` that is below `factor` times the recorded one.
    fn update(&mut self, residual_ratio: f64, step: usize, factor: f64) {
        if residual_ratio < factor * self.residual_ratio {
            *self = Self { residual_ratio, step };
        }
    }
}

pub struct LanczosSolver<'a> {
    pub problem: &'a Problem<'a>,
    pub krylov: Krylov<'a>,
    selector: FilterSelector,
    keep: usize,
    /// The number of copies of an eigenvalue that its start is guaranteed to contain.
    pub guaranteed_copies: usize,
    /// Whether its start holds guesses, which can converge before a larger eigenvalue has appeared.
    pub is_warm: bool,
    /// Whether it continues a run that stalled.
    pub is_final: bool,
    /// The rounding noise of a product, once an unresolved pair has needed it.
    noise: Option<f64>,
    /// See [`Operator::scale`].
    scale: f64,
}

impl<'a> LanczosSolver<'a> {
    pub fn new<'b: 'a>(operator: &Operator<'b>, problem: &'a Problem<'a>, width: usize) -> Result<Self> {
        let BasisLengths { keep, capacity } =
            BasisLengths::new(problem.k, width, operator.cost >= EXPENSIVE_MATVEC_COST);
        let key = problem.options.seed.wrapping_add(operator.work.passes << 32);
        let krylov = Krylov::new(operator.ops, width, capacity, key)?;
        Ok(Self {
            problem,
            krylov,
            selector: FilterSelector::new(problem),
            keep,
            guaranteed_copies: WIDTH * width,
            is_warm: false,
            is_final: false,
            noise: None,
            scale: operator.scale,
        })
    }

    fn get_thresholds(&self) -> Thresholds<'a> {
        let scale = SpectrumScale {
            norm: self.selector.estimate_norm(),
            far_magnitude: self.selector.get_far_magnitude(),
            factor: self.scale,
        };
        Thresholds::new(self.problem, scale, self.noise.unwrap_or(0.0))
    }

    fn get_threshold(&self, value: f64) -> f64 {
        self.get_thresholds().get_normwise(value, Relaxation::Strict)
    }

    /// The Ritz values in terms of the operator.
    fn get_preimages(&self, ritz: &RitzPairs) -> Vec<f64> {
        ritz.values.iter().map(|&image| self.selector.filter.get_preimage(image)).collect()
    }

    /// The residual targets of the first k of `values`.
    fn get_targets(&self, values: &[f64]) -> Vec<f64> {
        let thresholds = self.get_thresholds();
        values[..self.problem.k].iter().map(|&value| thresholds.get_target(value, values)).collect()
    }

    fn compute_estimates(&self, ritz: &RitzPairs) -> RitzEstimates {
        let filter = self.selector.filter;
        let mut values = self.get_preimages(ritz);
        let targets = self.get_targets(&values);
        values.truncate(self.problem.k);
        let pairs = || ritz.values.iter().zip(&ritz.residuals).take(self.problem.k);
        let residuals: Vec<f64> =
            pairs().map(|(&image, residual)| residual * filter.get_residual_factor(image)).collect();
        let min_residuals =
            pairs().map(|(&image, residual)| residual * filter.get_min_residual_factor(image));
        let ResidualSummary { max_ratio: residual_ratio, converged } =
            summarize_ratios(residuals.iter().zip(&targets).map(|(a, b)| a / b));
        let min_residual_ratio = summarize_ratios(min_residuals.zip(&targets).map(|(a, b)| a / b)).max_ratio;
        RitzEstimates { values, residuals, residual_ratio, min_residual_ratio, converged }
    }

    /// Whether the convergence of these estimates depends only on the noise, which has not been measured.
    fn needs_noise(&self, estimates: &RitzEstimates) -> bool {
        let thresholds = self.get_thresholds();
        let pairs = || estimates.values.iter().zip(&estimates.residuals);
        self.noise.is_none()
            && pairs().all(|(&value, &residual)| residual <= self.get_threshold(value))
            && pairs().any(|(&value, &residual)| thresholds.needs_noise(value, residual, Relaxation::Strict))
    }

    /// Restarts from `ritz`, and multiplies its requested vectors by the operator.
    fn measure(
        &mut self,
        operator: &mut Operator,
        ritz: &RitzPairs,
        needs_noise: bool,
    ) -> Result<Measurement> {
        self.krylov.restart(ritz, self.keep);
        let thresholds = self.get_thresholds();
        let max_extra_passes = self.count_remaining_passes(operator);
        let measurement =
            Measurement::new(operator, &mut self.krylov, self.problem.k, &thresholds, max_extra_passes)?;
        // If the true residuals do not need the noise, the estimates must not request it again.
        self.noise = measurement.noise.or(self.noise).or(needs_noise.then_some(0.0));
        Ok(measurement)
    }

    /// Where the last requested value is tied with unrequested ones, any vectors from their span are valid. Those with
    /// the smallest residuals are selected, because rounding errors keep introducing new copies, which perturb the Ritz
    /// vectors of those that had converged.
    fn break_ties(&self, ritz: &RitzPairs) -> Result<Option<RitzPairs>> {
        let k = self.problem.k;
        let values = self.get_preimages(ritz);
        let targets = self.get_targets(&values);
        let is_tied = |index: &usize| (values[*index] - values[k - 1]).abs() <= 0.5 * targets[k - 1];
        let tied: Vec<usize> = (0..values.len()).filter(is_tied).collect();
        (tied.last() >= Some(&k)).then(|| self.krylov.refine_ties(ritz, &tied)).transpose()
    }

    /// Passes that steps may take, excluding those that the last measurement needs.
    fn count_remaining_passes(&self, operator: &Operator) -> u64 {
        let problem = self.problem;
        method::count_remaining_passes(operator, problem)
            .saturating_sub(problem.k.div_ceil(WIDTH * self.krylov.width) as u64)
    }

    /// Whether a full block of values agree, and their residuals are small enough to confirm that.
    fn has_cluster(&self, estimates: &RitzEstimates) -> bool {
        let RitzEstimates { values, residuals, .. } = estimates;
        let mut clustered: Vec<f64> = (values.iter().zip(residuals))
            .filter_map(|(&value, &residual)| {
                (residual <= CLUSTER_TOLERANCE * self.get_threshold(value)).then_some(value)
            })
            .collect();
        clustered.sort_by(f64::total_cmp);
        let is_cluster = |cluster: &[f64]| {
            cluster[cluster.len() - 1] - cluster[0] <= CLUSTER_TOLERANCE * self.get_threshold(cluster[0])
        };
        self.problem.k > self.guaranteed_copies && clustered.windows(self.guaranteed_copies).any(is_cluster)
    }

    /// With `which=magnitude`: whether the other end of the spectrum may still exceed the last requested value.
    fn is_opposite_end_unresolved(&self, ritz: &RitzPairs) -> bool {
        let k = self.problem.k;
        let filter = self.selector.filter;
        let Some((&opposite_value, &residual)) = ritz.values.get(k).zip(ritz.residuals.get(k)) else {
            return true;
        };
        self.problem.options.which == Which::Magnitude
            && opposite_value.abs() + 4.0 * residual > ritz.values[k - 1].abs()
            && residual * filter.get_residual_factor(opposite_value)
                > self.get_threshold(filter.get_preimage(ritz.values[k - 1]))
    }

    /// Steps until the Ritz values are needed, or are cheap relative to those steps. Returns the step count.
    fn advance(&mut self, operator: &mut Operator) -> Result<usize> {
        let filter = self.selector.filter;
        let mut steps = 0;
        loop {
            self.krylov.step(operator, &filter)?;
            steps += 1;
            let size = (WIDTH * self.krylov.len) as f64;
            let cost = (steps * self.problem.order * self.krylov.width) as f64
                * (filter.degree as f64 * operator.cost + size);
            let is_due = self.krylov.is_full()
                || self.selector.is_update_due(self.problem, &self.krylov)
                || cost > 50.0 * size.powi(3);
            if size >= self.problem.k as f64
                && (is_due || self.count_remaining_passes(operator) < filter.degree)
            {
                return Ok(steps);
            }
        }
    }

    /// Whether no eigenvalue that belongs among the requested ones can still be missing.
    fn is_complete(&self, ritz: &RitzPairs) -> bool {
        let problem = self.problem;
        let filter = self.selector.filter;
        let last = ritz.values[problem.k - 1];
        let tie_limit = self.get_threshold(filter.get_preimage(last));
        !self.is_opposite_end_unresolved(ritz)
            && filter.is_above_damped_interval(problem.get_sort_key(last))
            && (!self.is_warm || warm_start::has_guards_converged(problem, ritz, &filter, tie_limit))
    }

    pub fn converge(&mut self, operator: &mut Operator, router: &mut Router) -> Result<SolverOutcome> {
        let problem = self.problem;
        self.scale = operator.scale;
        // The factor by which estimates have been too low, and the measured ratio when they last were.
        let mut safety_factor = 1.0;
        let mut last_measured_ratio = f64::INFINITY;
        let mut steps = self.krylov.steps;
        let mut last_halving = BestRatio::INITIAL;
        let mut last_min_halving = BestRatio::INITIAL;
        let mut lowest = BestRatio::INITIAL;
        let mut last_measured_step = 0;
        let mut last_growth_step = 0;
        let mut next_trial = 0;
        loop {
            steps += self.advance(operator)?;
            let filter = self.selector.filter;
            let mut ritz = self.krylov.compute_ritz_pairs(problem)?;
            self.selector.update_bounds(problem, &ritz, self.krylov.width);
            let mut estimates = self.compute_estimates(&ritz);
            let has_cluster = self.has_cluster(&estimates);
            let is_complete = steps >= MIN_STEPS && !has_cluster && self.is_complete(&ritz);
            last_halving.update(estimates.residual_ratio, steps, 0.5);
            last_min_halving.update(estimates.min_residual_ratio, steps, 0.5);
            lowest.update(estimates.residual_ratio, steps, 1.0);

            // Estimates can have a floor of their own, so the safety factor applies for only 8 steps.
            let meets_targets = |estimates: &RitzEstimates| {
                is_complete
                    && estimates.residual_ratio
                        * if steps < last_measured_step + 8 { safety_factor } else { 1.0 }
                        <= 1.0
            };
            // For the same reason, pairs whose estimates have stopped decreasing get a trial measurement.
            let is_trial_due = is_complete && steps > lowest.step && steps >= next_trial;
            let trial_ratio = if steps >= 2 * last_min_halving.step + 8 {
                4.0 * RESIDUAL_FLOOR
            } else {
                1.0 / RESIDUAL_FLOOR
            };
            let needs_trial =
                |estimates: &RitzEstimates| is_trial_due && estimates.min_residual_ratio <= trial_ratio;
            if let Some(refined) = self.break_ties(&ritz)? {
                let refined_estimates = self.compute_estimates(&refined);
                if meets_targets(&refined_estimates) || needs_trial(&refined_estimates) {
                    estimates = refined_estimates;
                    ritz = refined;
                }
            }
            let is_trial = needs_trial(&estimates);
            let is_cancelled =
                !operator.report_progress(&estimates.values, &estimates.residuals, estimates.converged);
            let remaining_passes = self.count_remaining_passes(operator);
            if has_cluster && !is_cancelled && remaining_passes > 0 {
                return Ok(SolverOutcome::ClusterDetected);
            }

            let is_stagnant = steps > 5 * last_halving.step + MAX_STALLED_STEPS;
            let is_due =
                is_cancelled || is_stagnant || remaining_passes < filter.degree || meets_targets(&estimates);
            let needs_noise = is_complete && self.needs_noise(&estimates);
            if is_due || is_trial || needs_noise {
                let measurement = self.measure(operator, &ritz, needs_noise)?;
                let residual_ratio =
                    measurement.summarize(&self.get_thresholds(), Relaxation::Strict).max_ratio;
                let is_stalled = is_stagnant || (is_due && residual_ratio > 0.5 * last_measured_ratio);
                let relaxation = match (is_stalled, self.is_final) {
                    (false, _) => Relaxation::Strict,
                    (true, false) => Relaxation::Stalled,
                    (true, true) => Relaxation::Final,
                };
                let converged = measurement.summarize(&self.get_thresholds(), relaxation).converged;
                let is_refined_enough =
                    is_due || is_trial || self.compute_estimates(&ritz).residual_ratio <= 1.0;
                let stop_reason = match () {
                    () if is_cancelled => StopReason::Cancelled,
                    () if is_complete && is_refined_enough && converged == problem.k => StopReason::Converged,
                    () if self.count_remaining_passes(operator) < filter.degree => StopReason::OutOfPasses,
                    () if is_stalled => StopReason::Stalled,
                    () if is_due => {
                        safety_factor = 2.0 * residual_ratio / estimates.residual_ratio.max(1e-3);
                        last_measured_ratio = residual_ratio;
                        last_measured_step = steps;
                        continue;
                    }
                    () => {
                        next_trial = steps + 2 + steps / 16;
                        continue;
                    }
                };
                let Measurement { values, residuals, .. } = measurement;
                return Ok(SolverOutcome::Measured(MeasuredPairs {
                    values,
                    residuals,
                    converged,
                    stop_reason,
                }));
            }

            let forecast = self.create_forecast(operator, &estimates, steps);
            if router.should_reroute(operator, problem, &forecast) {
                return Ok(SolverOutcome::Rerouted);
            }

            let min_threshold =
                estimates.values.iter().map(|&value| self.get_threshold(value)).fold(f64::INFINITY, f64::min);
            let estimate = ConvergenceEstimate {
                log_residual_ratio: (estimates.residual_ratio * safety_factor).max(1.0).ln(),
                relative_limit: min_threshold / (problem.epsilon() * self.selector.estimate_norm()),
                remaining_passes,
                product_cost: operator.cost,
            };
            let tolerance_factor =
                0.01 * estimate.relative_limit / filter.get_observed_dynamic_range(&ritz.values[..problem.k]);
            self.krylov.tolerance = problem.epsilon() * tolerance_factor.min(100.0);
            // A filter would amplify the errors of inexact products.
            if !operator.is_inexact && self.selector.update_filter(problem, &self.krylov, &ritz, estimate) {
                self.start_from(&ritz)?;
            } else if self.krylov.is_full()
                && steps > last_halving.step.max(last_growth_step) + STALLED_STEPS_BEFORE_GROWTH
                && self.grow()
            {
                last_growth_step = steps;
            } else if self.krylov.is_full() {
                self.krylov.restart(&ritz, self.keep);
            }
        }
    }

    fn create_forecast(&self, operator: &Operator, estimates: &RitzEstimates, steps: usize) -> Forecast {
        let order = self.problem.order as f64;
        let step_cost = (steps * self.krylov.width * self.krylov.capacity) as f64 * STEP_COST;
        let spent_cost = order * (step_cost + (operator.work.products / WIDTH as u64) as f64 * operator.cost);
        // A block converges to one panel of pairs at a time. The added panel is for the gap, which early Ritz values
        // overstate.
        let panel_count = 1 + self.problem.k.div_ceil(WIDTH);
        let pass_count = panel_count as f64 * estimates.residual_ratio.ln() / self.selector.estimate_rate();
        let remaining_cost = order * pass_count * (operator.cost + FILTERED_PASS_OVERHEAD);
        Forecast {
            spent_cost,
            remaining_cost: remaining_cost.min(MAX_FORECAST_FACTOR * spent_cost),
            value: estimates.values[0],
            residual: estimates.residuals[0],
            norm: self.selector.estimate_norm(),
        }
    }

    /// Doubles the basis, if it may grow and the allocation succeeds.
    fn grow(&mut self) -> bool {
        let capacity = self.krylov.capacity;
        let has_grown = capacity < MAX_BASIS_PANELS
            && 4 * WIDTH * capacity < self.problem.order
            && self.krylov.grow(capacity).is_ok();
        self.keep *= 1 + usize::from(has_grown);
        has_grown
    }

    /// A decomposition holds for one filter only. The next starts from a block that has a component of each requested
    /// Ritz vector.
    fn start_from(&mut self, ritz: &RitzPairs) -> Result<()> {
        let k = self.problem.k;
        let block = WIDTH * self.krylov.width;
        let is_two_sided = self.problem.options.which == Which::Magnitude;
        let vector_count = k + if self.is_warm { warm_start::GUARD_COUNT } else { usize::from(is_two_sided) };
        if vector_count <= block {
            self.krylov.rotate(ritz.vectors.subcols(0, block));
        } else {
            let mixing = dense::generate_gaussian(vector_count, block, self.krylov.next_key())?;
            self.krylov
                .rotate(dense::multiply(ritz.vectors.subcols(0, vector_count), mixing.as_ref()).as_ref());
        }
        self.krylov.begin()
    }
}
