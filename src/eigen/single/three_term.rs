//! One eigenpair of a matrix whose products are cheap, by the three-term recurrence alone.
//!
//! The vectors lose orthogonality only along Ritz vectors that have converged, which does not delay the first pair. So
//! it neither reorthogonalises nor restarts. It stores the first vectors, and computes the others again for the result.

use super::vectors::VectorSet;
use super::{CHEAP_TARGET_FRACTION, Estimates, begin};
use crate::eigen::method::count_remaining_passes;
use crate::eigen::operator::Operator;
use crate::eigen::problem::{MIN_STEPS, Problem, RESIDUAL_FLOOR, StopReason};
use crate::eigen::shift_invert::{Forecast, Router};
use crate::eigen::solution::Solution;
use crate::eigen::thresholds::{Relaxation, SpectrumScale, Thresholds};
use crate::eigen::tridiagonal::{RitzPair, Tridiagonal};
use crate::error::Result;
use crate::memory::ensure_headroom;
use crate::options::eigen::Which;

/// It stores this many vectors, or more if they fit in [`STORED_BYTES`].
const MIN_STORED_COUNT: usize = 52;
const STORED_BYTES: usize = 128 << 20;
/// The vectors that it allocates at once.
const ALLOCATION_COUNT: usize = 8;
/// The cost of a step, relative to a product with a panel.
const STEP_COST: f64 = 0.75;
/// Convergence accelerates, so the remaining cost is predicted to be at most this multiple of the cost so far.
const MAX_FORECAST_FACTOR: f64 = 5.0;
/// Steps between checks are at most this fraction of the steps so far, and touch at most this many entries.
const CHECK_FRACTION: usize = 12;
const MAX_UNCHECKED_COST: f64 = 2e8;

struct Recurrence<'a> {
    vectors: VectorSet<'a>,
    stored_count: usize,
    projected: Tridiagonal,
}

impl Recurrence<'_> {
    /// The vectors after the stored ones share three slots.
    fn get_slot(&self, step: usize) -> usize {
        if step < self.stored_count { step } else { self.stored_count + (step - self.stored_count) % 3 }
    }

    /// Turns the product with vector `step` into the next vector. A step that is repeated has the same result.
    fn finish_step(&mut self, step: usize, scale: f64) -> Result<()> {
        let [previous, current, next] =
            [step.saturating_sub(1), step, step + 1].map(|step| self.get_slot(step));
        let Tridiagonal { diagonal, couplings } = &mut self.projected;
        if step == diagonal.len() {
            diagonal.push(scale * self.vectors.compute_dot(current, next)?);
        }
        let coupling = if step == 0 { 0.0 } else { couplings[step - 1] };
        let norm = self.vectors.combine(next, scale, &[(current, -diagonal[step]), (previous, -coupling)]);
        if step == couplings.len() {
            couplings.push(norm);
        }
        if norm > 0.0 {
            self.vectors.combine(next, norm.recip(), &[]);
        }
        Ok(())
    }

    fn step(&mut self, operator: &mut Operator, step: usize) -> Result<()> {
        let [current, next] = [step, step + 1].map(|step| self.get_slot(step));
        self.vectors.reserve(next + 1)?;
        self.vectors.multiply(operator, current, next)?;
        self.finish_step(step, operator.scale)
    }

    /// Forms the unit Ritz vector, and returns its slot. After a cancellation it uses only the vectors that it has.
    fn form_vector(&mut self, operator: &mut Operator, pair: &RitzPair) -> Result<usize> {
        let result = (self.projected.diagonal.len() + 1).min(self.stored_count + 3);
        self.vectors.reserve(result + 1)?;
        let terms: Vec<_> = pair.vector.iter().copied().enumerate().take(self.stored_count).collect();
        let mut norm = self.vectors.combine(result, 0.0, &terms);
        for step in self.stored_count..pair.vector.len() {
            if !operator.report_progress(&[pair.value], &[pair.residual], 0) {
                break;
            }
            self.step(operator, step - 1)?;
            norm = self.vectors.combine(result, 1.0, &[(self.get_slot(step), pair.vector[step])]);
        }
        self.vectors.combine(result, norm.recip(), &[]);
        Ok(result)
    }
}

/// The requested Ritz pair, and what the other end of T's spectrum shows.
struct Assessment {
    pair: RitzPair,
    scale: SpectrumScale,
    /// With `which=magnitude`: the pair at the other end.
    opposite: Option<RitzPair>,
}

fn assess(projected: &Tridiagonal, problem: &Problem, factor: f64) -> Assessment {
    let upper = projected.compute_extreme_pair(1.0);
    if problem.options.which != Which::Magnitude {
        let far_magnitude = projected.bound_largest(-1.0, 2).abs();
        let scale = SpectrumScale { norm: upper.value.abs().max(far_magnitude), far_magnitude, factor };
        return Assessment { pair: upper, scale, opposite: None };
    }
    let lower = projected.compute_extreme_pair(-1.0);
    let (pair, opposite) = if upper.value >= -lower.value { (upper, lower) } else { (lower, upper) };
    let scale = SpectrumScale { norm: pair.value.abs(), far_magnitude: 0.0, factor };
    Assessment { pair, scale, opposite: Some(opposite) }
}

pub fn solve(operator: &mut Operator, problem: &Problem, router: &mut Router) -> Result<Option<Solution>> {
    let stored_count = (STORED_BYTES / (problem.order * problem.dtype.size())).clamp(MIN_STORED_COUNT, 1024);
    let mut vectors = VectorSet::new(operator.ops, ALLOCATION_COUNT)?;
    if !begin(operator, problem, &mut vectors)? {
        return Ok(None);
    }
    let mut recurrence = Recurrence { vectors, stored_count, projected: Tridiagonal::default() };
    recurrence.finish_step(0, operator.scale)?;
    let step_cost = STEP_COST * problem.order as f64 * operator.cost;
    // The pair with the lowest residual among those within the limit. Later a spurious copy of it raises the residual.
    let mut best: Option<RitzPair> = None;
    let mut steps = 1;
    let mut next_check = MIN_STEPS;
    let (pair, scale, mut stop_reason) = loop {
        let is_invariant = recurrence.projected.couplings[steps - 1] == 0.0;
        let is_out_of_passes =
            count_remaining_passes(operator, problem) <= steps.saturating_sub(stored_count) as u64 + 2;
        if steps >= next_check || is_invariant || is_out_of_passes {
            if steps > MIN_STORED_COUNT {
                ensure_headroom(128 * steps, "the Lanczos coefficients")?;
            }
            let Assessment { pair, scale, opposite } = assess(&recurrence.projected, problem, operator.scale);
            let limit = Thresholds::new(problem, scale, 0.0).get_target(pair.value, &[]);
            let target = (CHEAP_TARGET_FRACTION * limit).max(limit.min(problem.epsilon() * scale.norm));
            let residual_ratio = pair.residual / target;
            let is_complete = opposite.is_none_or(|opposite| {
                opposite.value.abs() + 4.0 * opposite.residual <= pair.value.abs()
                    || opposite.residual <= limit
            });
            let converged = usize::from(pair.residual <= limit);
            if !operator.report_progress(&[pair.value], &[pair.residual], converged) {
                break (pair, scale, StopReason::Cancelled);
            }
            // It extrapolates the mean rate at which the residual has decreased, which the first steps inflate.
            let forecast_factor = 1.5 * residual_ratio.ln() / (scale.norm / pair.residual).ln().max(1.0);
            let spent_cost = steps as f64 * step_cost;
            let forecast = Forecast {
                spent_cost,
                remaining_cost: spent_cost * forecast_factor.min(MAX_FORECAST_FACTOR),
                value: pair.value,
                residual: pair.residual,
                norm: scale.norm,
            };
            let floor = RESIDUAL_FLOOR * problem.epsilon() * scale.norm;
            best = best.filter(|best| (best.value - pair.value).abs() <= limit.max(floor));
            let has_rebounded = best.as_ref().is_some_and(|best| pair.residual > 100.0 * best.residual);
            if is_complete && residual_ratio <= 1.0 {
                break (pair, scale, StopReason::Converged);
            } else if let Some(best) = best.take_if(|_| is_complete && has_rebounded) {
                break (best, scale, StopReason::Converged);
            } else if is_out_of_passes || is_invariant {
                break (pair, scale, StopReason::OutOfPasses);
            } else if router.should_reroute(operator, problem, &forecast) {
                return Ok(None);
            } else if pair.residual <= best.as_ref().map_or(limit.max(floor), |best| best.residual) {
                best = Some(pair);
            }
            // A residual rarely falls by more than e² in a step.
            let min_steps = (residual_ratio.ln() / 2.0).min(steps as f64) as usize;
            next_check = steps
                + min_steps.max(steps / CHECK_FRACTION).min((MAX_UNCHECKED_COST / step_cost) as usize).max(1);
        }
        recurrence.step(operator, steps)?;
        steps += 1;
    };
    if stop_reason == StopReason::OutOfPasses && problem.options.max_passes.is_none() {
        return Ok(None);
    }

    let slot = recurrence.form_vector(operator, &pair)?;
    let mut estimates = Estimates::default();
    estimates.measure(operator, &mut recurrence.vectors, slot, 0)?;
    let converged = estimates.count_converged(problem, scale, Relaxation::Stalled);
    if operator.reporter.is_cancelled {
        stop_reason = StopReason::Cancelled;
    } else if stop_reason == StopReason::Converged && converged == 0 {
        return Ok(None);
    }
    estimates.into_solution(problem, &recurrence.vectors, slot, converged, stop_reason).map(Some)
}
