//! Splits the gradient into its core, its off-diagonal blocks and its residual, and whitens each.

use super::compute_cap;
use super::state::State;
use crate::ir::{Builder, Expr, Math, ScaledGradient, Side, View};
use crate::options::RuleScalar;
use crate::rules::equalize::equalize_gradient;

pub struct GradientProjection {
    pub x: ScaledGradient,
    /// XR and XᵀL.
    pub products: [View; 2],
    /// C.
    pub core: View,
    /// ‖X‖².
    pub squared_norm: View,
}

impl GradientProjection {
    /// `sums` are the gradient's row and column sums of squares.
    pub fn compute(ir: &mut Builder, state: &State, sums: [View; 2]) -> Self {
        let bases = Side::BOTH.map(|side| state.sides[side].basis.vectors);
        let variances = Side::BOTH.map(|side| state.sides[side].variance);
        let equalized = equalize_gradient(ir, variances, sums, state.weight2);
        let x = equalized.x;
        let (products, squared_norm) = ir.project_both(x, bases);
        let factor = equalized.compute_limit_factor(ir, squared_norm);
        for (scale, product) in [x.rows, x.columns].into_iter().zip(products) {
            ir.assign(scale, scale * factor.sqrt());
            ir.assign(product, product * factor);
        }
        let squared_norm = ir.eval_f64(squared_norm * factor.square());
        let side = state.core_side;
        let core = side.orient(ir.matmul(bases[side].t(), products[side]));
        Self { x, products, core, squared_norm }
    }
}

/// What follows from M_R and M_L after this step's gradient.
pub struct Momenta {
    /// LᵀM_R and RᵀM_Lᵀ.
    pub cores: [View; 2],
    pub squared_norms: [View; 2],
}

impl Momenta {
    pub fn update(ir: &mut Builder, state: &State, projection: &GradientProjection) -> Self {
        let results = Side::BOTH.map(|side| {
            let momentum =
                ir.lerp_assign(state.sides[side].momentum, projection.products[side], state.weight1);
            (ir.matmul(state.sides[side].basis.vectors.t(), momentum), ir.reduce_sum(momentum.square()))
        });
        Self { cores: results.map(|(core, _)| core), squared_norms: results.map(|(_, norm)| norm) }
    }

    /// ‖M_R‖² + ‖M_L‖².
    pub fn sum_squared_norms(&self) -> Expr {
        self.squared_norms[Side::Rows] + self.squared_norms[Side::Columns]
    }
}

/// N_C is `direction · cap`.
pub struct Core {
    pub momentum: View,
    pub direction: View,
    pub cap: View,
    /// ‖N_C‖².
    pub direction_squared_norm: Expr,
}

/// B and N_B, or the transposes of A and N_A.
pub struct OffDiagonal {
    pub gradient: View,
    pub gradient_squared_norm: View,
    /// The direction is `row_scaled ∘ column_scaleᵀ`, and the momentum is `row_scaled ∘ row_rms`.
    pub row_scaled: View,
    pub row_rms: View,
    pub column_scale: View,
    pub direction_squared_norm: Expr,
}

#[derive(Clone, Copy)]
pub struct Residual {
    /// z.
    pub mean_square: View,
    /// τ.
    pub scale: View,
}

pub struct Blocks {
    pub core: Core,
    pub off_diagonals: [Option<OffDiagonal>; 2],
    pub residual: Option<Residual>,
}

pub fn whiten_blocks(
    ir: &mut Builder,
    state: &State,
    projection: &GradientProjection,
    momenta: &Momenta,
) -> Blocks {
    let off_diagonals = Side::BOTH.map(|side| whiten_off_diagonal(ir, state, projection, momenta, side));
    let core = whiten_core(ir, state, projection, momenta);
    let core_squared_norm = Expr::from(ir.reduce_sum(projection.core.square()));
    let captured = off_diagonals
        .iter()
        .flatten()
        .fold(core_squared_norm, |sum, block| sum + block.gradient_squared_norm);
    let captured = ir.eval_f64(captured);
    ir.report_captured_fraction((captured / (projection.squared_norm + 1e-300)).min(1.0));
    let has_residual = off_diagonals.iter().all(Option::is_some);
    let residual = has_residual.then(|| whiten_residual(ir, state, projection.squared_norm, captured));
    Blocks { core, off_diagonals, residual }
}

fn whiten_core(ir: &mut Builder, state: &State, projection: &GradientProjection, momenta: &Momenta) -> Core {
    let momentum = ir.eval(0.5 * (momenta.cores[Side::Rows] + momenta.cores[Side::Columns].t()));
    let variance = ir.lerp_assign(state.core_variance, projection.core.square(), state.weight2);
    let direction = ir.eval(momentum / (variance + RuleScalar::Rho.square()).sqrt());
    let squared_norm = ir.reduce_sum(direction.square());
    let limit = direction.len() as f64;
    let cap = ir.eval_f64(compute_cap(squared_norm, limit));
    Core { momentum, direction, cap, direction_squared_norm: squared_norm.min(limit) }
}

/// The part of a side's projection and of its momentum that is outside that side's basis.
fn whiten_off_diagonal(
    ir: &mut Builder,
    state: &State,
    projection: &GradientProjection,
    momenta: &Momenta,
    side: Side,
) -> Option<OffDiagonal> {
    let [row_variance, column_variance] = state.sides[side].block_variances?;
    let basis = state.sides[side].basis.vectors;
    let floor = || RuleScalar::Rho.square();
    let gradient = ir.compute_residual(projection.products[side], basis, side.orient(projection.core));
    let len = ir.get_global_len(gradient.rows) as f64;
    let rank = gradient.columns.len as f64;
    let [row_sums, column_sums] = ir.sum_rows_and_columns(gradient.square());
    ir.lerp_assign(row_variance, row_sums / rank, state.weight2);
    // The row scale is applied first, so that the tall matrix is finished before the column sums are known.
    let row_rms = ir.eval((row_variance + floor()).sqrt());
    let row_scale = ir.eval(1.0 / row_rms);
    let row_scaled = ir.compute_residual(state.sides[side].momentum, basis, momenta.cores[side]);
    ir.assign(row_scaled, row_scaled * row_scale);
    let column_squared_norms = ir.sum_columns(row_scaled.square());

    ir.lerp_assign(column_variance, column_sums / len, state.weight2);
    // ℓ² comes from the block's rows, which for A are the short side. Transport makes the two means differ.
    let mean = match side {
        Side::Rows => ir.reduce_sum(row_variance) / len,
        Side::Columns => ir.reduce_sum(column_variance) / rank,
    };
    let column_scale = ir.eval_f64(((mean + floor()) / (column_variance + floor())).sqrt());
    let squared_norm = ir.reduce_sum(column_squared_norms * column_scale.square());
    let cap = ir.eval_f64(compute_cap(squared_norm, len * rank));
    ir.assign(column_scale, column_scale * cap);
    Some(OffDiagonal {
        gradient,
        gradient_squared_norm: ir.reduce_sum(column_sums),
        row_scaled,
        row_rms,
        column_scale,
        direction_squared_norm: squared_norm.min(len * rank),
    })
}

/// `captured` is the part of `squared_norm` that is in the other blocks.
fn whiten_residual(ir: &mut Builder, state: &State, squared_norm: View, captured: View) -> Residual {
    // The subtraction cancels, and τ would amplify its error, so the difference has a lower bound.
    let mean_square =
        ir.eval_f64((squared_norm - captured).max(0.01 * squared_norm) / ir.get_element_count());
    let variance = ir.lerp_assign(state.residual_variance, mean_square, state.weight2);
    let scale = ir.eval_f64(1.0 / (variance.max(mean_square) + RuleScalar::Rho.square()).sqrt());
    Residual { mean_square, scale }
}
