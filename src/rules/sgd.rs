//! SGD with momentum, as in PyTorch: the decay is added to the gradient.
//!
//! ```text
//! D = G + decay·W        M ← β₁M + (1 − dampening) D, or D on the first step
//! W ← W − lr·M, or with `nesterov` W − lr·(D + β₁M)
//! ```
//!
//! With β₁ = 0 there is no momentum, and so no dampening.

use crate::ir::{Builder, FusedUpdate, Op};
use crate::options::{RuleConfig, RuleScalar};

pub fn build_step(ir: &mut Builder, config: RuleConfig) {
    let velocity = ir.add_full_state("momentum");
    ir.push(Op::FusedUpdate(FusedUpdate::Momentum {
        velocity,
        dampening: RuleScalar::Dampening,
        nesterov: config.nesterov,
        limit: super::get_sum_limit(ir),
    }));
}
