//! SOAP (Vyas et al., 2024): Adam in the eigenbases of running means of GGᵀ and GᵀG.
//!
//! ```text
//! G ← G · min(1, 10 √E / ‖G‖), where E is the bias-corrected running mean of ‖G‖² before this step
//! S = LᵀGR        M ← M + (1 − β₁)(S − M)        V ← V + (1 − β₂)(S² − V)
//! W ← (1 − lr·decay) (W − lr · √(1 − β₂ᵗ)/(1 − β₁ᵗ) · L (M / (√V + eps)) Rᵀ)
//! C_L ← C_L + (1 − β₂)(GGᵀ − C_L), and likewise C_R
//! ```
//!
//! The first step only finds the bases, and t counts the steps after it. A refresh is one round of power
//! iteration: the columns of C_L L, sorted by their Rayleigh quotients, are orthonormalized. V follows
//! the sorting, and M is rotated. A side longer than `max_side` has no basis.
//!
//! Scratch: three matrices of the gradient's size, and up to four of the longer side's square.

use crate::ir::{Builder, Condition, Input, Math, Op, RefreshSchedule, View};
use crate::options::RuleConfig;

/// The largest ratio of a gradient's norm to the running root mean square of the earlier norms.
const MAX_NORM_RATIO: f64 = 10.0;

#[derive(Clone, Copy)]
struct SideState {
    covariance: View,
    basis: View,
    is_left: bool,
}

pub fn build_step(ir: &mut Builder, config: RuleConfig) {
    let lens = [ir.rows.len, ir.columns.len].map(|len| if len <= config.max_side { len } else { 0 });
    ir.declare_bases(lens, RefreshSchedule::Periodic);
    let mut sides = Vec::new();
    for (name, dim, len) in [("left", ir.rows, lens[0]), ("right", ir.columns, lens[1])] {
        if len > 0 {
            let covariance = ir.add_state(format!("{name}_covariance"), dim, dim, ir.compute_dtype);
            let basis = ir.add_state(format!("{name}_basis"), dim, dim, ir.compute_dtype);
            sides.push(SideState { covariance, basis, is_left: name == "left" });
        }
    }
    let momentum = ir.add_full_state("momentum");
    let variance = ir.add_full_state("variance");
    let clip_factor = compute_clip_factor(ir, &sides, variance);
    // The covariances sum squares along an entire side, so the limit is lower than Adam's.
    let gradient = ir.eval((ir.load_gradient() * clip_factor).clamp_abs(ir.select_by_dtype(1e14, 1e140)));

    ir.run_if(Condition::Later, |ir| {
        let rotated = rotate_into_bases(ir, gradient, &sides);
        ir.lerp_assign(momentum, rotated, 1.0 - Input::Beta1);
        ir.lerp_assign(variance, rotated.clamp_abs(super::get_square_limit(ir)).square(), 1.0 - Input::Beta2);
        let direction = ir.eval(momentum / (variance.sqrt() + Input::Eps));
        let update = rotate_out_of_bases(ir, direction, &sides);
        let bias = |beta: Input| 1.0 - beta.pow(Input::Step - 1.0);
        let size = bias(Input::Beta2).sqrt() / bias(Input::Beta1) * (1.0 - Input::Lr * Input::WeightDecay);
        let size = ir.eval_f64(size);
        ir.apply_update(update * size);
    });
    for side in &sides {
        let outer = ir.compute_gram(if side.is_left { gradient.t() } else { gradient });
        ir.lerp_assign(side.covariance, outer, 1.0 - Input::Beta2);
    }
    ir.run_if(Condition::First, |ir| {
        ir.apply_zero_update();
        for side in &sides {
            let normalized = ir.add_scratch(side.basis.rows, side.basis.columns, ir.compute_dtype);
            normalize(ir, normalized, side.covariance, side.covariance);
            let (_, vectors) = ir.compute_eigenpairs(normalized, ir.compute_dtype);
            ir.assign(side.basis, vectors);
        }
    });
    ir.run_if(Condition::LaterRefresh, |ir| {
        let unrotated = rotate_out_of_bases(ir, momentum, &sides);
        for side in &sides {
            refresh_basis(ir, side, variance);
        }
        let rotated = rotate_into_bases(ir, unrotated, &sides);
        ir.assign(momentum, rotated);
    });
}

/// The factor, at most 1, that limits the gradient's norm to [`MAX_NORM_RATIO`] times √E. Without it, one spike
/// dominates the moments and the covariances for hundreds of steps.
fn compute_clip_factor(ir: &mut Builder, sides: &[SideState], variance: View) -> View {
    // A covariance's trace and the variance's sum are both running means of ‖G‖². The variance omits the first step.
    let (running_mean, sample_count) = match sides.first() {
        Some(side) => (ir.reduce_sum(side.covariance.diagonal().to_f64()), Input::Step - 1.0),
        None => (ir.reduce_sum(variance), (Input::Step - 2.0).max(0.0)),
    };
    let mean_squared_norm = ir.eval_f64(running_mean / (1.0 - Input::Beta2.pow(sample_count)).max(1e-300));
    let squared_norm = ir.load_squared_norm() * Input::Multiplier * Input::Multiplier;
    let factor = MAX_NORM_RATIO * (mean_squared_norm / squared_norm.max(1e-300)).sqrt();
    // Earlier gradients whose elements are below eps give no scale to compare with.
    let has_history = (mean_squared_norm - Input::Eps.square() * ir.get_element_count()).heaviside();
    ir.eval_f64(factor.min(1.0).max(1.0 - has_history))
}

fn rotate_into_bases(ir: &mut Builder, matrix: View, sides: &[SideState]) -> View {
    sides.iter().fold(matrix, |x, side| match side.is_left {
        true => ir.matmul(side.basis.t(), x),
        false => ir.matmul(x, side.basis),
    })
}

fn rotate_out_of_bases(ir: &mut Builder, matrix: View, sides: &[SideState]) -> View {
    let inverses: Vec<SideState> =
        sides.iter().map(|side| SideState { basis: side.basis.t(), ..*side }).collect();
    rotate_into_bases(ir, matrix, &inverses)
}

/// target ← matrix / trace(covariance), which keeps a factorization's squares in range.
fn normalize(ir: &mut Builder, target: View, matrix: View, covariance: View) {
    let trace = ir.reduce_sum(covariance.diagonal().to_f64());
    ir.assign(target, matrix.to_f64() / trace.max(1e-300));
}

fn refresh_basis(ir: &mut Builder, side: &SideState, variance: View) {
    let power = ir.matmul(side.covariance, side.basis);
    normalize(ir, power, power, side.covariance);
    let quotients = ir.sum_columns(side.basis * power);
    let sorted = ir.sort_columns(power, quotients);
    ir.push(Op::Qr { matrix: sorted, q: side.basis });
    let along_columns = if side.is_left { variance.t() } else { variance };
    let sorted = ir.sort_columns(along_columns, quotients);
    ir.assign(variance, if side.is_left { sorted.t() } else { sorted });
}
