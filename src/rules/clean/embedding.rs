//! Detects an embedding table, which whitening harms, and blends its update with the whitened one.

use super::blocks::{Blocks, GradientProjection, Momenta};
use super::compute_cap;
use super::state::State;
use super::step_size::Coefficients;
use crate::ir::{Builder, Dim, Expr, Math, Side, View};
use crate::options::{RuleConfig, RuleScalar};

/// The coefficient of a table's momentum if every batch looked up the same rows. It moves the rows together, in the
/// directions that they share.
const EMBEDDING_MOMENTUM: f64 = 6.0;
/// The change rate from which φ is 1. A ReLU layer's stays below it, and mostly far below.
const EMBEDDING_CHANGE_RATE: f64 = 0.02;

/// The coefficients of φ U_E.
#[derive(Clone, Copy)]
pub struct EmbeddingTerms {
    /// φ.
    pub fraction: View,
    /// Of X.
    pub gradient: View,
    /// Of L M_L.
    pub momentum: View,
}

/// The coefficients of N, M and Z in (1 − φ) U_W, and those of φ U_E.
pub struct Blend {
    pub directions: View,
    pub momentum: View,
    pub residual: Option<View>,
    pub embedding: Option<EmbeddingTerms>,
}

/// The active-row change rate c, or `None` for a matrix that cannot be a table.
///
/// Only the rows of a table that a batch looks up have a gradient, so from step to step some rows become active as
/// others become inactive. c is avg₂ of the smaller of those two counts, as a fraction of the active rows. It is 0 for
/// padding, for dead units and for an expert that is inactive as a whole.
pub fn update_change_rate(
    ir: &mut Builder,
    state: &State,
    config: RuleConfig,
    row_sums: View,
) -> Option<View> {
    let is_tall = ir.get_global_len(ir.rows) > ir.get_global_len(ir.columns);
    if !config.tables || state.sides[Side::Rows].basis.is_complete || !is_tall {
        return None;
    }
    let was_active = ir.add_state("row_used", row_sums.rows, Dim::ONE, ir.compute_dtype);
    let change_rate = ir.add_scalar_state("turnover");
    let is_active = || row_sums.heaviside().to_f64();
    let [count, previous_count, common_count] =
        [is_active(), was_active.into(), is_active() * was_active].map(|flags| ir.reduce_sum(flags));
    ir.assign(was_active, is_active());
    let sample = (count.min(previous_count) - common_count) / count.max(1.0);
    Some(ir.lerp_assign(change_rate, sample, state.weight2))
}

pub fn blend_updates(
    ir: &mut Builder,
    state: &State,
    projection: &GradientProjection,
    momenta: &Momenta,
    blocks: &Blocks,
    coefficients: Coefficients,
    change_rate: Option<View>,
) -> Blend {
    let fraction =
        change_rate.map(|rate| ir.eval_f64((rate / EMBEDDING_CHANGE_RATE).min(1.0).square().flush()));
    let mut scale_whitened = |coefficient: Expr| match fraction {
        Some(fraction) => ir.eval_f64(coefficient * (1.0 - fraction)),
        None => ir.eval_f64(coefficient),
    };
    let directions = scale_whitened(coefficients.directions);
    let momentum = scale_whitened(coefficients.momentum);
    let residual = blocks.residual.map(|residual| scale_whitened(coefficients.residual * residual.scale));
    let embedding = fraction.zip(change_rate).map(|(fraction, change_rate)| {
        let weight = ir.eval_f64((1.0 - change_rate) * EMBEDDING_MOMENTUM);
        let overlap = ir.reduce_sum(projection.products[Side::Columns] * state.sides[Side::Columns].momentum);
        let squared_norm = (momenta.squared_norms[Side::Columns] * weight + 2.0 * overlap) * weight
            + projection.squared_norm;
        let cap =
            compute_cap(squared_norm * coefficients.boost.clone().square(), 4.0 * ir.get_element_count());
        let gradient = ir.eval_f64(cap * coefficients.boost * fraction);
        EmbeddingTerms { fraction, gradient, momentum: ir.eval_f64(gradient * weight) }
    });
    Blend { directions, momentum, residual, embedding }
}

/// The factor on the learning rate of a matrix that `clean-polar` delegates. The gradient decides between the head's
/// and the embedding's, because neither a name nor a shape shows that an embedding is tied to the head.
pub fn compute_lr_scale(ir: &mut Builder, blend: &Blend) -> View {
    let fraction = blend.embedding.map_or(Expr::from(0.0), |terms| terms.fraction.into());
    ir.eval_f64((RuleScalar::EmbeddingLrScale - RuleScalar::HeadLrScale) * fraction + RuleScalar::HeadLrScale)
}
