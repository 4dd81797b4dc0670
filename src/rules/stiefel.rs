//! Adam on the Stiefel manifold: a weight X keeps orthonormal columns, or rows if it is wide.
//!
//! ```text
//! R = G − X GᵀX        M = avg₁ R        v = avg₂ ‖R‖²        D = −lr · M / (√v + eps), clipped to ‖D‖ ≤ 1
//! Ω = skew(XᵀD)        N = (I − XXᵀ) D        Z = (2X + N)(I − Ω/2 + NᵀN/4)⁻¹
//! X ← Z − X − X (XᵀX − I)/2        M ← M − 2X XᵀM + Z (XᵀM − NᵀM/2)
//! ```
//!
//! That is the Cayley retraction, and the same rotation of M. The last term of X corrects the rounding errors
//! of the step before, so they never accumulate. A refresh first replaces X by the nearest orthonormal matrix, and
//! one is forced while the weights are far from any.
//!
//! Scratch: up to six matrices of the gradient's size.

use super::subspace::{self, Orientation};
use crate::dtype::Dtype;
use crate::ir::{Builder, Condition, Dim, Input, Math, View};

/// Below this learning rate the weights are unchanged.
const MIN_LEARNING_RATE: f64 = 1e-12;

pub fn build_step(ir: &mut Builder) {
    // It does not support shards, so the rows are a side like any other.
    ir.rows = Dim::fixed(ir.rows.len);
    let orientation = Orientation { is_wide: ir.rows.len < ir.columns.len };
    let momentum = ir.add_full_state("momentum");
    let [variance, is_orthonormal] =
        ["variance", "is_orthonormal"].map(|name| ir.add_state(name, Dim::ONE, Dim::ONE, Dtype::F64));
    ir.set_refresh_trigger(is_orthonormal);

    let x = ir.eval(ir.load_weights().clamp_abs(1e6));
    ir.run_if(Condition::Refresh, |ir| {
        let nearest = subspace::compute_nearest_orthonormal(ir, orientation, x);
        ir.assign(x, nearest);
    });
    let gram_error = orientation.compute_gram(ir, x);
    ir.assign(gram_error.diagonal(), gram_error.diagonal() - 1.0);
    let distance = ir.reduce_sum(gram_error.to_f64().square());
    // Far from the manifold the equations do not hold, so such a step only moves toward it.
    let is_near = ir.eval_f64((1.0 - distance).heaviside());
    ir.assign(is_orthonormal, is_near * (Input::Lr - MIN_LEARNING_RATE).heaviside());

    let gradient = ir.eval(ir.load_gradient().clamp_abs(ir.select_by_dtype(1e28, 1e140)) * is_near);
    let overlap = orientation.compute_inner_product(ir, gradient, x);
    let riemannian = orientation.compute_residual(ir, gradient, x, overlap);
    let [weight1, weight2] = super::compute_averaging_weights(ir);
    ir.lerp_assign(momentum, riemannian, weight1);
    let squared_norm = ir.reduce_sum(riemannian.to_f64().square());
    ir.lerp_assign(variance, squared_norm, weight2);

    // D = −size · M.
    let momentum_squared_norm = ir.reduce_sum(momentum.to_f64().square());
    let size = (Input::Lr / (variance.sqrt() + Input::Eps))
        .min(1.0 / momentum_squared_norm.sqrt().max(ir.select_by_dtype(1e-30, 1e-150)));
    let size = ir.eval_f64(size * is_near);
    let tangential = orientation.compute_inner_product(ir, x, momentum); // XᵀM
    // N and NᵀN. A square X spans the entire space, so it has none.
    let normal = (ir.rows != ir.columns).then(|| {
        let orthogonal = orientation.compute_residual(ir, momentum, x, tangential);
        let normal = ir.assign(orthogonal, orthogonal * (0.0 - size));
        (normal, orientation.compute_gram(ir, normal))
    });
    let skew = (tangential.t() - tangential) * (0.25 * size);
    let perturbation = ir.eval(normal.map_or(skew.clone(), |(_, normal_gram)| skew - 0.25 * normal_gram));
    let inverse = compute_inverse_minus_identity(ir, perturbation, normal.is_none());

    // T = Z − 2X, with the correction, is the entire change of X. It is never the difference of two large terms.
    let coefficients = ir.eval(2.0 * inverse - gram_error * (0.5 / distance.sqrt().max(1.0)));
    let delta = orientation.multiply(ir, x, coefficients);
    // M ← M + T (XᵀM − NᵀM/2) − X NᵀM, where NᵀM = −NᵀN / size.
    if let Some((normal, normal_gram)) = normal {
        ir.assign(inverse.diagonal(), inverse.diagonal() + 1.0);
        orientation.add_product(ir, delta, normal, inverse);
        let correction = ir.assign(normal_gram, normal_gram.to_f64() / size.max(1e-300));
        ir.assign(tangential, tangential + 0.5 * correction);
        orientation.add_product(ir, momentum, x, correction);
    }
    let transported = ir.assign(tangential, tangential * is_near);
    orientation.add_product(ir, momentum, delta, transported);

    let inverse_rate =
        ir.eval_f64((Input::Lr - MIN_LEARNING_RATE).heaviside() / Input::Lr.max(MIN_LEARNING_RATE));
    ir.apply_update_without_decay((ir.load_weights() - x - delta) * inverse_rate);
}

/// (I − E)⁻¹ − I, as (I + E)(I + E²)(I + E⁴)… − I. With ‖D‖ ≤ 1, ‖E‖₂ is at most 3/8. The even powers of a skew E
/// are symmetric, so they cost half.
fn compute_inverse_minus_identity(ir: &mut Builder, perturbation: View, is_skew: bool) -> View {
    let product = if is_skew { Builder::matmul_symmetric } else { Builder::matmul };
    let mut power = product(ir, perturbation, perturbation);
    let mut even = power;
    for _ in 0..ir.select_by_dtype(2.0, 4.0) as usize {
        power = product(ir, power, power);
        let cross_term = product(ir, even, power);
        even = ir.assign(cross_term, cross_term + even + power);
    }
    let odd_terms = ir.matmul(even, perturbation);
    ir.assign(odd_terms, odd_terms + even + perturbation)
}
