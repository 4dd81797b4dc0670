//! AdamW, as in PyTorch. Vectors and scalars get it under every matrix rule.
//!
//! ```text
//! M ← M + (1 − β₁)(G − M)        V ← β₂V + (1 − β₂)G²
//! W ← (1 − lr·decay) W − lr · (M / (1 − β₁ᵗ)) / (√(V / (1 − β₂ᵗ)) + eps)
//! ```
//!
//! G is clamped so that its square is finite.

use crate::ir::{Builder, FusedUpdate, Op};
use crate::options::{RuleConfig, RuleScalar};

pub fn build_step(ir: &mut Builder, config: RuleConfig) {
    let mean = ir.add_full_state("momentum");
    let variance = ir.add_full_state("variance");
    let lr_scale = config.scales_lr.then(|| ir.eval_f64(RuleScalar::VectorLrScale));
    ir.push(Op::FusedUpdate(FusedUpdate::Adam {
        mean,
        variance,
        lr_scale,
        gradient_limit: super::get_square_limit(ir),
    }));
}
