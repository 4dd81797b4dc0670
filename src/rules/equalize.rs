//! Scales the gradient's rows and columns so that its elements are of order 1.
//!
//! With p and q the running means of the row and column means of G², and ℓ = (mean q + eps²)^¼:
//!
//! ```text
//! X = G ∘ ℓ² / √((p + eps²)(q + eps²)ᵀ), scaled down to a root mean square of at most 2
//! ```

use crate::ir::{Builder, Expr, Input, Math, ScaledGradient, View};

/// X before the limit on its root mean square, times `shrink`.
pub struct Equalized {
    pub x: ScaledGradient,
    shrink: View,
}

/// Updates `variances`, which are p and q, from the gradient's row and column sums of squares.
pub fn equalize_gradient(
    ir: &mut Builder,
    variances: [View; 2],
    sums: [View; 2],
    weight2: View,
) -> Equalized {
    let row_count = ir.get_global_len(ir.rows) as f64;
    let column_count = ir.get_global_len(ir.columns) as f64;
    let [row_variance, column_variance] = variances;
    let [row_sums, column_sums] = sums;
    ir.lerp_assign(row_variance, row_sums * (Input::Multiplier.square() / column_count), weight2);
    ir.lerp_assign(column_variance, column_sums * (Input::Multiplier.square() / row_count), weight2);
    let mean = ir.reduce_sum(column_variance) / column_count;

    // Before the limit, an element of X can reach ℓ²/floor · √(mn/w₂), as it does beside one huge element of G.
    // `shrink` makes that fit f32, and `floor` keeps `shrink` within f32 too.
    let floor = ir.eval_f64((1e-48 * mean.clone().sqrt()).max(Input::Eps));
    let level = ir.eval_f64((mean + floor.square()).sqrt()); // ℓ²
    let shrink = ir.eval_f64((1e30 * floor / level * (weight2 / ir.get_element_count()).sqrt()).min(1.0));
    let numerator = ir.eval_f64((level * shrink * Input::Multiplier).sqrt());
    let [rows, columns] = variances.map(|variance| ir.eval(numerator / (variance + floor.square()).sqrt()));
    Equalized { x: ScaledGradient { rows, columns }, shrink }
}

impl Equalized {
    /// The factor that turns `x`, whose sum of squares is `squared_norm`, into X.
    pub fn compute_limit_factor(&self, ir: &mut Builder, squared_norm: impl Into<Expr>) -> View {
        let rms = (squared_norm.into() / ir.get_element_count()).sqrt();
        ir.eval_f64(1.0 / (0.5 * rms).max(self.shrink))
    }
}
