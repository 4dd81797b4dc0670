//! Tests whether a single-vector solve has missed a copy of an eigenvalue.
//!
//! A missed copy is an eigenvector of the operator without the vectors that were found. Lanczos on that operator, from
//! a random unit vector, yields orthonormal polynomials pⱼ. If they are all positive at a threshold t, the squared
//! component of the start along eigenvalues above t is at most 1 / Σ pⱼ(t)². A component is typically 1/n, so once the
//! bound is far below that, no such eigenvalue exists. Nothing has to converge, so the test takes few products.
//!
//! Ritz vectors Y that have not converged can be projected out too. With A Y = Y Θ + w cᵀ, the eigenvalues of A above t
//! are as many as those of Θ and of the Schur complement PAP + γ wwᵀ together, where γ = Σ cᵢ² / (t − θᵢ). With
//! `which=magnitude` each end would need its own γ, so there only vectors whose terms are small are projected out.

use super::Estimates;
use super::decomposition::Decomposition;
use crate::eigen::method::count_remaining_passes;
use crate::eigen::operator::Operator;
use crate::eigen::problem::{Problem, StopReason};
use crate::error::Result;
use crate::options::eigen::Which;
use crate::random::mix_key;

/// A bound on the probability that the test passes although a copy is missing.
const MISS_PROBABILITY: f64 = 1e-4;
/// Projecting out inexact Ritz vectors may lower a copy by this fraction of the gap, and shorten it by this fraction.
const DEFLATION_BUDGET: f64 = 0.1;
/// The largest component along the deflated vectors, if the gap is as wide as the spectrum.
const MAX_LOSS: f64 = 1e-3;

pub struct CopyTest {
    /// The sort key that a missed copy would exceed.
    threshold: f64,
    /// The distance between that copy and the last requested value.
    gap: f64,
    /// The unrequested Ritz pairs that are projected out too, which shortens the test.
    pub extra_indices: Vec<usize>,
}

impl CopyTest {
    /// `ritz` has all Ritz pairs, the requested ones first. Copies of the last requested eigenvalue do not change the
    /// result, so it returns `None` if all are within `tie_limit` of that.
    pub fn new(problem: &Problem, ritz: &Estimates, tie_limit: f64, max_extra_count: usize) -> Option<Self> {
        let get_key = |index: usize| problem.get_sort_key(ritz.values[index]);
        let last_key = get_key(problem.k - 1);
        let copy_key = (0..problem.k).rev().map(get_key).find(|&key| key > last_key + tie_limit)?;
        let gap = copy_key - last_key;
        // A Ritz vector's component along the copy is at most its residual over their distance.
        let get_cost = |index: usize| ritz.residuals[index].powi(2) / ((copy_key - get_key(index)) * gap);
        let mut extra_indices: Vec<usize> = (problem.k..ritz.values.len()).collect();
        extra_indices.sort_by(|&a, &b| get_cost(a).total_cmp(&get_cost(b)));
        // Each further vector saves a fraction of a product, which pays only if products are expensive.
        let is_unlimited = problem.has_caller_products() && problem.options.which != Which::Magnitude;
        let mut total_cost = 0.0;
        extra_indices.retain(|&index| {
            total_cost += get_cost(index);
            is_unlimited || total_cost <= DEFLATION_BUDGET
        });
        extra_indices.truncate(max_extra_count);
        Some(Self { threshold: copy_key - 1.25 * DEFLATION_BUDGET * gap, gap, extra_indices })
    }

    /// Projects out V, which must have just been restarted. The four vectors after w are scratch. Returns `None` if
    /// there is a further copy.
    pub fn run(
        &self,
        operator: &mut Operator,
        krylov: &mut Decomposition,
        estimates: &Estimates,
    ) -> Result<Option<StopReason>> {
        let Decomposition { problem, len: deflated_count, mut loss, .. } = *krylov;
        let [remainder, correction, mut previous, mut current, mut next] =
            std::array::from_fn(|offset| deflated_count + offset);
        // For x orthogonal to Y, the Schur complement's product is A x + (γ w − Y c) wᵀx.
        let weight = match problem.options.which {
            Which::Magnitude => 0.0,
            _ => krylov
                .iterate_retained()
                .map(|(value, coupling)| coupling * coupling / (self.threshold - value))
                .filter(|term| term.is_finite())
                .sum(),
        };
        let terms: Vec<_> =
            krylov.iterate_retained().map(|(_, coupling)| -coupling).chain([weight]).enumerate().collect();
        let vectors = &mut krylov.vectors;
        vectors.combine(correction, 0.0, &terms);
        // Components along Y have an effect of second order here.
        let width = loss.spectrum[1] - loss.spectrum[0];
        if loss.limit > 0.0 {
            loss.limit = MAX_LOSS * (self.gap / width).sqrt();
        }
        vectors.fill_gaussian(current, mix_key(problem.options.seed, 1));
        let (_, [mut norm]) = vectors.project_out(0..deflated_count, [current])?;
        let mut coupling = 0.0;
        let signs: &[f64] = if problem.options.which == Which::Magnitude { &[1.0, -1.0] } else { &[1.0] };
        let mut ends: Vec<_> = signs
            .iter()
            .map(|&sign| Polynomials { sign, previous: 0.0, current: 1.0, square_sum: 1.0 })
            .collect();
        while !ends.is_empty() {
            if !operator.report_progress(&estimates.values, &estimates.residuals, problem.k) {
                return Ok(Some(StopReason::Cancelled));
            }
            if count_remaining_passes(operator, problem) == 0 {
                return Ok(Some(StopReason::OutOfPasses));
            }
            vectors.combine(current, norm.recip(), &[]);
            vectors.multiply(operator, current, next)?;
            let overlap = vectors.compute_dot(remainder, current)?;
            let entry = operator.scale * vectors.compute_dot(current, next)? + weight * overlap * overlap;
            norm = vectors.combine(
                next,
                operator.scale,
                &[(correction, overlap), (current, -entry), (previous, -coupling)],
            );
            let was_orthogonal = loss.is_zero();
            if loss.advance(entry, norm) {
                norm = match was_orthogonal {
                    true => vectors.project_out(0..deflated_count, [next])?.1[0],
                    false => vectors.project_out(0..deflated_count, [next, current])?.1[0],
                };
            }
            for end in &mut ends {
                let numerator = (self.threshold - end.sign * entry) * end.current - coupling * end.previous;
                if numerator <= 0.0 {
                    return Ok(None);
                }
                end.previous = std::mem::replace(&mut end.current, numerator / norm);
                end.square_sum += end.current * end.current;
            }
            ends.retain(|end| end.square_sum * MISS_PROBABILITY.powi(2) < problem.order as f64);
            coupling = norm;
            [previous, current, next] = [current, next, previous];
        }
        Ok(Some(StopReason::Converged))
    }
}

/// The last two polynomials at the threshold, for one end of the spectrum.
struct Polynomials {
    sign: f64,
    previous: f64,
    current: f64,
    square_sum: f64,
}
