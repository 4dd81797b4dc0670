//! Gradients that bring any rule with running means to the state that Adam's two moments describe.
//!
//! With M and V the bias-corrected moments, the sequence alternates between two matrices:
//!
//! ```text
//! Gₖ = M + sₖ · sign(M) ∘ √max(V − M², 0)        sₖ = ((−1)ᵏ − μ) / √(1 + μ²)        μ = (1 − β₁)/(1 + β₁)
//! ```
//!
//! After an even number of steps, the running mean of s under β₁ is 0 and its mean square is 1. The rule's momentum is
//! then M, and its variances are those of V to within the fraction μ. The signs of M give the deviations the momentum's
//! leading directions, which are the only record that Adam has of the gradients' covariance.

use crate::options::Rule;

/// Enough to average the alternation and converge the bases. It is low so that the first real gradients, which have
/// a weight of about 1/`REPLAY_STEP_COUNT`, soon replace the estimates.
pub const REPLAY_STEP_COUNT: usize = 10;

/// One element of Gₖ, where k is `step` and counts from 1.
pub fn compute_replayed_gradient(mean: f64, mean_square: f64, beta1: f64, step: usize) -> f64 {
    let offset = (1.0 - beta1) / (1.0 + beta1);
    let alternation = if step.is_multiple_of(2) { 1.0 } else { -1.0 };
    let deviation = (mean_square - mean * mean).max(0.0).sqrt().copysign(mean);
    mean + deviation * (alternation - offset) / (1.0 + offset * offset).sqrt()
}

/// The factor on Gₖ under a group's `rule`.
///
/// `clean-polar` steps embeddings, heads and vectors at several times the learning rate, which raises the loss if it
/// starts at once. Its first two gradients are therefore 12 times as large, and its variances about 29 times. The
/// equalized gradient then starts at a fifth of its size, and the steps warm up as the variances decay.
pub fn get_replay_scale(rule: Rule, step: usize) -> f64 {
    if rule == Rule::CleanPolar && step <= 2 { 12.0 } else { 1.0 }
}
