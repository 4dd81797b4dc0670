//! Writes U as a multiple of X plus two products of thin factors, so that one pass applies it.
//!
//! τZ = τX − τ(LCRᵀ + LA + BRᵀ), so each block enters as its direction minus τ times its gradient. An embedding
//! table's L M_L joins the term that starts with L: that of A or, if there is none, that of the core.

use super::blocks::{Blocks, GradientProjection, Momenta, OffDiagonal};
use super::embedding::Blend;
use super::state::State;
use crate::ir::{Builder, Expr, GradientTerm, Math, ScaledGradient, Side, Update, View};
use crate::rules::UPDATE_LIMIT;

pub fn apply_update(
    ir: &mut Builder,
    state: &State,
    projection: &GradientProjection,
    momenta: &Momenta,
    blocks: &Blocks,
    blend: &Blend,
    lr_scale: Option<View>,
) {
    let core_term = compute_core_term(ir, state, projection, momenta, blocks, blend);
    let [left, right] = Side::BOTH.map(|side| state.sides[side].basis.vectors);
    let [row_factor, column_factor] = Side::BOTH.map(|side| {
        let block = blocks.off_diagonals[side].as_ref();
        let factor = block.map(|block| compute_off_diagonal_factor(ir, state, blend, block, side));
        let basis = state.sides[side].basis.vectors;
        match factor {
            _ if side != state.core_side => factor,
            Some(factor) => Some(ir.add_product(factor, basis, core_term)),
            None => Some(ir.matmul(basis, core_term)),
        }
    });
    let terms = [row_factor.map(|factor| (factor, right)), column_factor.map(|factor| (left, factor))];
    // Rows and columns that have never had a gradient get no update, in an embedding table too.
    let gains = Side::BOTH.map(|side| ir.eval(state.sides[side].variance.heaviside()));
    let gradient = compute_gradient_term(ir, projection.x, blend);
    ir.apply_factored_update(Update {
        gradient: Some(gradient),
        terms: terms.into_iter().flatten().collect(),
        gains: Some(gains.into()),
        limit: UPDATE_LIMIT,
        lr_scale,
    });
}

fn subtract_residual(term: Expr, gradient: View, blend: &Blend) -> Expr {
    blend.residual.into_iter().fold(term, |term, coefficient| term - gradient * coefficient)
}

fn add_embedding_momentum(term: Expr, momentum: Option<View>, blend: &Blend) -> Expr {
    momentum
        .zip(blend.embedding)
        .into_iter()
        .fold(term, |term, (momentum, terms)| term + momentum * terms.momentum)
}

/// The matrix between L and Rᵀ, oriented for [`State::core_side`].
fn compute_core_term(
    ir: &mut Builder,
    state: &State,
    projection: &GradientProjection,
    momenta: &Momenta,
    Blocks { core, off_diagonals, .. }: &Blocks,
    blend: &Blend,
) -> View {
    let side = state.core_side;
    let term = side.orient(core.direction) * (blend.directions * core.cap)
        + side.orient(core.momentum) * blend.momentum;
    let term = subtract_residual(term, side.orient(projection.core), blend);
    let momentum = off_diagonals[Side::Columns].is_none().then(|| momenta.cores[Side::Columns].t());
    ir.eval(add_embedding_momentum(term, momentum, blend))
}

/// The factor that multiplies the opposite side's basis. It overwrites the block's arrays.
fn compute_off_diagonal_factor(
    ir: &mut Builder,
    state: &State,
    blend: &Blend,
    block: &OffDiagonal,
    side: Side,
) -> View {
    let direction_scale = ir.eval(block.column_scale * blend.directions);
    let momentum_scale = ir.assign(block.row_rms, block.row_rms * blend.momentum);
    let term =
        subtract_residual(block.row_scaled * (direction_scale.t() + momentum_scale), block.gradient, blend);
    let momentum = (side == Side::Columns).then_some(state.sides[side].momentum);
    ir.assign(block.row_scaled, add_embedding_momentum(term, momentum, blend))
}

fn compute_gradient_term(ir: &mut Builder, x: ScaledGradient, blend: &Blend) -> GradientTerm {
    let coefficients = blend.residual.into_iter().chain(blend.embedding.map(|terms| terms.gradient));
    let coefficient = coefficients.map(Expr::from).reduce(|sum, term| sum + term).unwrap_or(0.0.into());
    let rows = ir.eval(x.rows * coefficient);
    // It is −1 where φ is 1: a table's momentum also moves the rows that this batch did not look up.
    let threshold = blend.embedding.map_or(0.0.into(), |terms| (1.0 - terms.fraction).heaviside() - 1.0);
    GradientTerm { x: ScaledGradient { rows, ..x }, threshold: ir.eval(threshold) }
}
