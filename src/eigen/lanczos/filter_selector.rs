//! Estimates the spectrum from Ritz values, and selects a new filter when that saves more time than its restart costs.

use super::filter::{Filter, SpectrumBounds};
use super::krylov::{Krylov, RitzPairs};
use crate::eigen::panels::WIDTH;
use crate::eigen::problem::Problem;
use crate::options::eigen::Which;

/// Steps before the Ritz values of a new start are used as an estimate of the spectrum.
const MIN_STEPS_BEFORE_UPDATE: usize = 5;
/// See [`Filter::design`]. A larger value wastes products, and a smaller one wastes steps.
const GAIN: f64 = 4.5;
/// The cost of a step for each row and each panel of capacity, in sparse entries.
pub const STEP_COST: f64 = 10.0;
/// The largest factor by which the degree may rise at once, so that the next filter cannot overflow on eigenvalues that
/// the current one has not revealed.
const MAX_DEGREE_GROWTH: f64 = 10.0;

pub struct FilterSelector {
    pub filter: Filter,
    /// By interlacing each is a bound, so each only ever moves outward.
    bounds: SpectrumBounds,
}

/// The solver's estimate of the remaining work.
pub struct ConvergenceEstimate {
    /// The logarithm of the factor by which the largest residual ratio must still decrease.
    pub log_residual_ratio: f64,
    /// The smallest residual limit, divided by ε‖A‖.
    pub relative_limit: f64,
    pub remaining_passes: u64,
    /// See [`Operator::cost`](crate::eigen::operator::Operator::cost).
    pub product_cost: f64,
}

impl FilterSelector {
    pub fn new(problem: &Problem) -> Self {
        let unknown = f64::NEG_INFINITY;
        let is_one_sided = problem.options.which != Which::Magnitude;
        let bounds = SpectrumBounds {
            first: unknown,
            last: unknown,
            next: unknown,
            bottom: is_one_sided.then_some(-unknown),
        };
        Self { filter: Filter::IDENTITY, bounds }
    }

    /// An estimate of the operator's norm.
    pub fn estimate_norm(&self) -> f64 {
        self.bounds.first.abs().max(self.get_far_magnitude())
    }

    /// An estimate of the magnitude of the unrequested end of the spectrum; 0 for `which=magnitude`.
    pub fn get_far_magnitude(&self) -> f64 {
        self.bounds.bottom.unwrap_or(0.0).abs()
    }

    /// Chebyshev's logarithmic rate of convergence for each pass, from the gap below the requested values. It is
    /// infinite until that gap has an estimate.
    pub fn estimate_rate(&self) -> f64 {
        let SpectrumBounds { last, next, bottom, .. } = self.bounds;
        let relative_gap = (last - next) / (next - bottom.unwrap_or(-next));
        if relative_gap.is_finite() { (1.0 + 2.0 * relative_gap.max(0.0)).acosh() } else { f64::INFINITY }
    }

    pub fn update_bounds(&mut self, problem: &Problem, ritz: &RitzPairs, width: usize) {
        let filter = self.filter;
        let bounds = &mut self.bounds;
        let indices = [0, problem.k - 1, problem.k + WIDTH * width - 1];
        for (bound, index) in [&mut bounds.first, &mut bounds.last, &mut bounds.next].into_iter().zip(indices)
        {
            if let Some(&image) = ritz
                .values
                .get(index)
                .filter(|&&image| filter.is_above_damped_interval(problem.get_sort_key(image)))
            {
                *bound = bound.max(problem.get_sort_key(filter.get_preimage(image)));
            }
        }
        let lowest = ritz.values[ritz.values.len() - 1];
        let residual = ritz.residuals[ritz.values.len() - 1];
        if let Some(bottom) = &mut bounds.bottom
            && filter.is_above_damped_interval(-lowest)
        {
            let [observed, lower_bound] = [lowest, lowest - residual].map(|image| filter.get_preimage(image));
            let margin = if filter.degree == 1 { 0.0 } else { 0.01 * (bounds.first - observed) };
            // Only the first few steps overestimate the range, so a value within the old estimate replaces it.
            *bottom = if filter.degree == 1 && observed >= *bottom {
                lower_bound.min(observed)
            } else {
                bottom.min(lower_bound - margin)
            };
        }
    }

    fn get_first_update_step(problem: &Problem, krylov: &Krylov) -> usize {
        MIN_STEPS_BEFORE_UPDATE.max(problem.k.div_ceil(WIDTH * krylov.width) + 2)
    }

    /// Whether this is the first step after which it could choose a new filter.
    pub fn is_update_due(&self, problem: &Problem, krylov: &Krylov) -> bool {
        krylov.steps == Self::get_first_update_step(problem, krylov)
    }

    /// Returns whether it changed the filter.
    pub fn update_filter(
        &mut self,
        problem: &Problem,
        krylov: &Krylov,
        ritz: &RitzPairs,
        estimate: ConvergenceEstimate,
    ) -> bool {
        let old = self.filter;
        let block_count = problem.k.div_ceil(WIDTH * krylov.width);
        let next = problem.k + WIDTH * krylov.width - 1;
        if krylov.steps < Self::get_first_update_step(problem, krylov) || next >= ritz.values.len() {
            return false;
        }
        // Rounding errors are relative to the largest image, and must stay below the residuals of the smallest.
        let max_dynamic_range = (0.1 * estimate.relative_limit).clamp(4.0, 1e6);
        let max_degree = (MAX_DEGREE_GROWTH * old.degree as f64 + 1.0)
            .min(estimate.remaining_passes as f64 / (block_count + 4) as f64);
        // Until it has converged, the value after the block understates how much may be damped.
        let max_cutoff = old.get_preimage(problem.get_sort_key(ritz.values[next]) + ritz.residuals[next]);
        let new = Filter::design(self.bounds, max_cutoff, GAIN, max_degree, max_dynamic_range);

        let [last, next] = [problem.k - 1, next].map(|index| problem.get_sort_key(ritz.values[index]));
        let lowest = self.bounds.bottom.map_or(-next, |_| ritz.values[ritz.values.len() - 1]);
        let is_unsuitable = old.degree > 1
            && (old.get_dynamic_range(self.bounds) > 10.0 * max_dynamic_range
                || lowest < -2.0 * last.max(1.0));
        // Chebyshev's rate for the gap below the requested values. Restarts reduce it if a cycle gains little.
        let rate = (1.0 + 2.0 * (last - next) / (next - lowest)).acosh().max(1e-9);
        let cycle_steps = (krylov.capacity / krylov.width).saturating_sub(block_count + 1) as f64;
        let estimate_time = |filter: Filter, lost_steps: f64| {
            let rate = (rate * filter.degree as f64 / old.degree as f64).min(rate.max(GAIN));
            let steps =
                estimate.log_residual_ratio / (rate * (rate * cycle_steps / 3.0).min(1.0)) + lost_steps;
            steps * (filter.degree as f64 * estimate.product_cost + STEP_COST * krylov.capacity as f64)
        };
        // A block of copies that agree to rounding has converged under the current filter. Further copies then emerge
        // from rounding errors and resemble a small gap, but a higher degree would only add more errors.
        let is_copy = |image: &&f64| {
            (old.get_preimage(problem.get_sort_key(**image)) - old.get_preimage(last)).abs()
                <= problem.epsilon() * self.estimate_norm()
        };
        let is_tied = ritz.values.iter().filter(is_copy).count() >= WIDTH * krylov.width;
        let is_better = !is_tied
            && new.degree >= 2 * old.degree
            && estimate_time(new, block_count as f64) < 0.8 * estimate_time(old, 0.0);
        if is_unsuitable || is_better {
            self.filter = new;
        }
        is_unsuitable || is_better
    }
}
