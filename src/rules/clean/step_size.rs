//! The size of `clean`'s step: the coefficients t, d and a of the residual τZ, the whitened directions N and the
//! momentum M.
//!
//! The alignment is the projection of a new gradient on the momentum, as a fraction of the momentum. It is 1 while the
//! steps are too short to change the gradient, 0 under noise, and negative where they overshoot. k and k̄ are its
//! running means over the last few steps and the last few tens.
//!
//! ```text
//! alignment = clamp((⟨XR, old M_R⟩ + ⟨LᵀX, old M_L⟩) / (‖M_R‖² + ‖M_L‖²), −3, 1)
//!
//! κ = max(k, 0)      boost = 1 + 3κ      damping = 1 / (1 + ½ max(−k, 0))      rescaling = max(1, rms M / rms N)
//!
//! (t, d, a) = c σ s (boost · damping, boost · rescaling^e, 3 f)
//!
//! `boost=full`   e = min(1, 3κ)   f = clamp(k̄ / (1 − 0.95^step), 0, κ)   s = 1 / (1 + 4 max(−k̄ − ½, 0))
//! `boost=on`     e = κ            f = clamp(k̄, 0, κ)⁴                     s = 1
//! ```
//!
//! c ≤ 1 keeps √(t² τ²z + (d rms N + a rms M)²), an estimate of the update's root mean square, within 2. The residual
//! has its own damping, because it has no momentum to average out an oscillation. With `boost=off`,
//! (t, d, a) = σ (1, rescaling, 0).

use super::blocks::{Blocks, GradientProjection, Momenta};
use super::compute_cap;
use super::state::State;
use crate::ir::{Builder, Expr, Input, Math, Side, View};
use crate::options::Boost;

/// What an alignment of 1 adds to the boost, and the coefficient that it gives the momentum.
const BOOST: f64 = 3.0;
/// The weight of a step in k. At 1, the step size would resonate with an oscillation.
const FAST_WEIGHT: f64 = 0.4;
/// The same for k̄.
const SLOW_WEIGHT: f64 = 0.05;
/// A gradient that changes sign at every step would measure −19, and the damping would persist for long afterwards.
const MIN_ALIGNMENT: f64 = -3.0;
const DAMPING: f64 = 0.5;
/// Noisy training near its best learning rate has a slightly negative alignment. A k̄ below this is an oscillation.
const OSCILLATION_ALIGNMENT: f64 = -0.5;
const OSCILLATION_DAMPING: f64 = 4.0;

/// The mean squares of τZ, N and M, and σ.
pub struct Sizes {
    residual: Expr,
    directions: Expr,
    momentum: Expr,
    sigma: Expr,
}

/// t, d and a, and the boost alone for the update of an embedding table.
pub struct Coefficients {
    pub residual: Expr,
    pub directions: Expr,
    pub momentum: Expr,
    pub boost: Expr,
}

/// e, f and s.
struct Response {
    rescaling_exponent: Expr,
    momentum_fraction: Expr,
    scale: Expr,
}

impl Response {
    fn new(boost: Boost, kappa: View, slow_mean: View) -> Self {
        if boost == Boost::On {
            let momentum_fraction = slow_mean.max(0.0).min(kappa).square().square();
            return Self { rescaling_exponent: kappa.into(), momentum_fraction, scale: 1.0.into() };
        }
        let bias = 1.0 - Expr::from(1.0 - SLOW_WEIGHT).pow(Input::Step);
        Self {
            rescaling_exponent: (BOOST * kappa).min(1.0),
            momentum_fraction: (slow_mean / bias).max(0.0).min(kappa),
            scale: 1.0 / (1.0 + OSCILLATION_DAMPING * (OSCILLATION_ALIGNMENT - slow_mean).max(0.0)),
        }
    }
}

/// The two inner products of the alignment. They must be computed before the momenta are updated.
pub fn compute_overlaps(ir: &mut Builder, state: &State, projection: &GradientProjection) -> [View; 2] {
    Side::BOTH.map(|side| ir.reduce_sum(projection.products[side] * state.sides[side].momentum))
}

pub fn compute_sizes(
    ir: &mut Builder,
    state: &State,
    projection: &GradientProjection,
    momenta: &Momenta,
    blocks: &Blocks,
) -> Sizes {
    let element_count = ir.get_element_count();
    let directions = (blocks.off_diagonals.iter().flatten())
        .fold(blocks.core.direction_squared_norm.clone(), |sum, block| {
            sum + block.direction_squared_norm.clone()
        });
    let momentum = momenta.sum_squared_norms() - ir.reduce_sum(blocks.core.momentum.square());
    let mean_square =
        ir.lerp_assign(state.mean_square, projection.squared_norm / element_count, state.weight2);
    Sizes {
        residual: blocks
            .residual
            .map_or(0.0.into(), |residual| residual.mean_square * residual.scale.square()),
        directions: directions / element_count,
        momentum: momentum.max(0.0) / element_count,
        sigma: mean_square.sqrt().min(1.0),
    }
}

/// `overlaps` is `None` under `boost=off`.
pub fn compute_coefficients(
    ir: &mut Builder,
    sizes: Sizes,
    momenta: &Momenta,
    overlaps: Option<[View; 2]>,
    boost: Boost,
) -> Coefficients {
    let rescaling = (sizes.momentum.clone() / (sizes.directions.clone() + 1e-36)).max(1.0).min(1e8).sqrt();
    let Some([row_overlap, column_overlap]) = overlaps else {
        let directions = rescaling * sizes.sigma.clone();
        return Coefficients { residual: sizes.sigma, directions, momentum: 0.0.into(), boost: 1.0.into() };
    };
    let alignment = (row_overlap + column_overlap) / (momenta.sum_squared_norms() + 1e-30);
    let alignment = ir.eval_f64(alignment.max(MIN_ALIGNMENT).min(1.0));
    let [fast_mean, slow_mean] =
        [("recent_agreement", FAST_WEIGHT), ("lasting_agreement", SLOW_WEIGHT)].map(|(name, weight)| {
            let mean = ir.add_scalar_state(name);
            ir.lerp_assign(mean, alignment, weight)
        });
    let kappa = ir.eval_f64(fast_mean.max(0.0));
    let response = Response::new(boost, kappa, slow_mean);
    let scale = ir.eval_f64(sizes.sigma * response.scale);
    let boost = ir.eval_f64(BOOST * kappa + 1.0);
    let [residual, directions, momentum] = [
        boost / (1.0 - DAMPING * fast_mean.min(0.0)),
        boost * rescaling.pow(response.rescaling_exponent),
        (BOOST * response.momentum_fraction).flush(),
    ]
    .map(|coefficient| ir.eval_f64(coefficient * scale));
    let low_rank_rms = directions * sizes.directions.sqrt() + momentum * sizes.momentum.sqrt();
    let cap = ir.eval_f64(compute_cap(residual.square() * sizes.residual + low_rank_rms.square(), 4.0));
    Coefficients {
        residual: residual * cap,
        directions: directions * cap,
        momentum: momentum * cap,
        boost: boost.into(),
    }
}
