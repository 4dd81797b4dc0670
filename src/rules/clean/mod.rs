//! `clean`: Adam in two thin bases L and R, with the gradient outside them kept.
//!
//! avg₁ and avg₂ are bias-corrected running means, and cap_c(Y) = Y / max(1, rms(Y)/c). With p and q the
//! avg₂ of the row and column means of Y², and ℓ = (mean p + f²)^¼, the factored scale of a block is
//! scale(Y, f)ᵢⱼ = ℓ² / √((pᵢ + f²)(qⱼ + f²)).
//!
//! ```text
//! X = cap₂(G ∘ scale(G, eps))            M_R = avg₁ XR        M_L = avg₁ LᵀX
//!
//! core          C = LᵀXR                 N_C = cap₁(½(M_L R + LᵀM_R) / √(avg₂ C² + ρ²))
//! off-diagonal  B = XR − LC              N_B = cap₁((M_R − LLᵀM_R) ∘ scale(B, ρ))
//!               A = LᵀX − CRᵀ            N_A = cap₁((M_L − M_L RRᵀ) ∘ scale(A, ρ))
//! residual      Z = X − LCRᵀ − LA − BRᵀ  τ = 1/√(max(avg₂ z, z) + ρ²), where z is the mean of Z²
//!
//! N = L N_C Rᵀ + L N_A + N_B Rᵀ, and M is the same sum of the three blocks' momenta, not whitened
//!
//! whitened      U_W = t τZ + d N + a M                          σ = min(1, √avg₂ mean X²)
//! embedding     U_E = cap₂(boost (X + 6 (1 − c) L M_L))         φ = min(1, c / 0.02)²
//!
//! U = (1 − φ) U_W + φ U_E, clamped to ±10, and 0 where G is 0 unless φ = 1
//! ```
//!
//! [`step_size`] derives the boost, t, d and a. φ is 1 for an embedding table and 0 for a dense layer: [`embedding`]
//! measures c. The two sides mirror each other, so the code stores M_L and A transposed.

mod blocks;
mod embedding;
mod state;
mod step_size;
mod update;

use blocks::{GradientProjection, Momenta};
use state::State;

use super::subspace::{compute_nystrom_factors, transport};
use crate::ir::{Builder, Condition, Expr, Input, Math, Side, View};
use crate::options::{Boost, RuleConfig, RuleScalar};

pub fn build_step(ir: &mut Builder, config: RuleConfig) {
    let state = State::declare(ir, config.rank);
    let sums @ [row_sums, _] = ir.load_row_and_column_sums();
    let change_rate = embedding::update_change_rate(ir, &state, config, row_sums);
    let projection = GradientProjection::compute(ir, &state, sums);
    let overlaps = (config.boost != Boost::Off).then(|| step_size::compute_overlaps(ir, &state, &projection));
    let momenta = Momenta::update(ir, &state, &projection);
    let blocks = blocks::whiten_blocks(ir, &state, &projection, &momenta);
    let sizes = step_size::compute_sizes(ir, &state, &projection, &momenta, &blocks);
    let coefficients = step_size::compute_coefficients(ir, sizes, &momenta, overlaps, config.boost);
    let blend =
        embedding::blend_updates(ir, &state, &projection, &momenta, &blocks, coefficients, change_rate);
    let lr_scale = config.scales_lr.then(|| embedding::compute_lr_scale(ir, &blend));
    update::apply_update(ir, &state, &projection, &momenta, &blocks, &blend, lr_scale);
    ir.run_if(Condition::Refresh, |ir| refresh_bases(ir, &state, &projection, config));
}

fn refresh_bases(ir: &mut Builder, state: &State, projection: &GradientProjection, config: RuleConfig) {
    let [onto_rows, onto_columns] = projection.products;
    let sketches = compute_nystrom_factors(ir, projection.x, [onto_columns, onto_rows]);
    // Bases that decayed faster than the momentum would see only its lag off the core's diagonal. Whitening
    // would amplify that into a step along the previous one, and training would stall.
    let is_early = ((config.refresh_first + 1) as f64 - Input::Step).heaviside();
    let mu = ir.eval_f64(RuleScalar::Mu.max(is_early * Input::Beta1));
    let rotations = Side::BOTH.map(|side| state.sides[side].basis.merge(ir, sketches[side], mu, 1.0.into()));
    if config.transport {
        transport_moments(ir, state, rotations);
    }
}

fn transport_moments(ir: &mut Builder, state: &State, rotations: [View; 2]) {
    let squares = rotations.map(|rotation| ir.eval(rotation.square()));
    let core_variance = transport(ir, state.core_variance, squares);
    ir.assign(state.core_variance, core_variance);
    for side in Side::BOTH {
        let momentum = ir.matmul(state.sides[side].momentum, rotations[side.opposite()].t());
        ir.assign(state.sides[side].momentum, momentum.flush());
        if let Some([_, rank_variance]) = state.sides[side].block_variances {
            let rotated = ir.matmul(squares[side.opposite()], rank_variance);
            ir.assign(rank_variance, rotated);
        }
    }
}

/// The factor that scales a block down to a squared norm of at most `limit`. For cap_c that is c² times its
/// element count.
fn compute_cap(squared_norm: impl Into<Expr>, limit: f64) -> Expr {
    1.0 / (squared_norm.into() / limit).max(1.0).sqrt()
}
