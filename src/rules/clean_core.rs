//! `clean-core`: the method of the CLEAN paper's appendix, which keeps only the r₁×r₂ core.
//!
//! ```text
//! S = (Λ_L + ρ)^(−½) LᵀGR (Λ_R + ρ)^(−½)        N = avg₁ S / (√avg₂ S² + eps)
//! W ← (1 − lr·decay) W − lr · L N Rᵀ
//! ```
//!
//! A refresh comes before the step. It sketches G with fresh random test matrices (the appendix's
//! Algorithm 2), merges the sketches into the bases with weight μ, and moves the moments (its section B):
//!
//! ```text
//! M' = T_L M T_Rᵀ        V' = T_L² max(V − M², 0) (T_R²)ᵀ + M'²
//! ```

use super::subspace::{Basis, compute_nystrom_factors, draw_orthonormal, transport};
use crate::ir::{
    Builder, Condition, Dim, Expr, Input, Math, RefreshSchedule, ScaledGradient, Side, Update, View,
};
use crate::options::{RuleConfig, RuleScalar};

pub fn build_step(ir: &mut Builder, config: RuleConfig) {
    let bases @ [left, right] = Basis::declare_pair(ir, config.rank);
    ir.declare_bases([left.rank().len, right.rank().len], RefreshSchedule::Periodic);
    // Bases that have seen only zero gradients have no scale: S would be far too large, and Adam would stall.
    ir.set_refresh_trigger(left.eigenvalues.take_first());
    let momentum = ir.add_state("core_momentum", left.rank(), right.rank(), ir.compute_dtype);
    let variance = ir.add_state("core_variance", left.rank(), right.rank(), ir.compute_dtype);
    let squared_norm = ir.load_squared_norm();
    let squared_norm = ir.eval_f64(squared_norm * Input::Multiplier.square());

    ir.run_if(Condition::Refresh, |ir| {
        let mu = ir.eval_f64(RuleScalar::Mu);
        let decayed_eigenvalues = mu * (left.eigenvalues.take_first() + right.eigenvalues.take_first());
        let (x, unit) = rescale_gradient(ir, squared_norm + decayed_eigenvalues);
        let test_matrices = bases.map(|basis| draw_orthonormal(ir, basis.vectors.rows, basis.rank(), true));
        let ([onto_rows, onto_columns], _) = ir.project_both(x, test_matrices);
        let sketches = compute_nystrom_factors(ir, x, [onto_columns, onto_rows]);
        let rotations = [0, 1].map(|side| bases[side].merge(ir, sketches[side], mu, unit.into()));
        if config.transport {
            let squares = rotations.map(|rotation| ir.eval(rotation.square()));
            let central_variance = ir.eval((variance - momentum.square()).max(0.0));
            let central_variance = transport(ir, central_variance, squares);
            let transported = transport(ir, momentum, rotations);
            ir.assign(momentum, transported);
            ir.assign(variance, central_variance + transported.square());
        }
    });

    let (x, unit) = rescale_gradient(ir, squared_norm.into());
    let projected = ir.project(x, None, Some(right.vectors)).onto_rows.expect("it has a factor").product;
    let core = ir.matmul(left.vectors.t(), projected); // (r₁, r₂), in multiples of √unit
    let core_squared_norm = ir.reduce_sum(core.square());
    ir.report_captured_fraction(core_squared_norm / ir.get_element_count());

    let [left_root, right_root] = bases.map(|basis| {
        // Eigenvalues below this floor are rounding noise. It matters only when ρ is about 0.
        let floor = 1e-7 * basis.eigenvalues.take_first() + 1e-100;
        ir.eval_f64((basis.eigenvalues + RuleScalar::Rho).max(floor).sqrt())
    });
    let whitened = core.to_f64() * unit.sqrt() / left_root / right_root.t();
    let whitened = ir.eval(whitened.clamp_abs(0.1 * super::get_square_limit(ir)));
    let [weight1, weight2] = super::compute_averaging_weights(ir);
    ir.lerp_assign(momentum, whitened, weight1);
    ir.lerp_assign(variance, whitened.square(), weight2);
    let direction = ir.eval(momentum / (variance.sqrt() + Input::Eps));
    let factor = ir.matmul(right.vectors, direction.t()); // (n, r₁)
    ir.apply_factored_update(Update {
        gradient: None,
        terms: vec![(left.vectors, factor)],
        gains: None,
        limit: f64::INFINITY,
        lr_scale: None,
    });
}

/// X = G/√unit, where unit = `squared_norm`/mn brings the elements of X to order 1 whatever the size of G.
fn rescale_gradient(ir: &mut Builder, squared_norm: Expr) -> (ScaledGradient, View) {
    let unit = ir.eval_f64((squared_norm / ir.get_element_count()).max(1e-70));
    let [rows, columns] = Side::BOTH.map(|side| {
        let vector = ir.add_scratch(ir.get_state_dim(side), Dim::ONE, ir.compute_dtype);
        ir.assign(vector, (Input::Multiplier / unit.sqrt()).sqrt())
    });
    (ScaledGradient { rows, columns }, unit)
}
