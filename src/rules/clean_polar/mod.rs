//! `clean-polar`: the momentum, orthogonalized exactly inside a thin basis and approximately outside it.
//!
//! With the leading directions removed, the residual is well enough conditioned for two Newton–Schulz iterations, and
//! small enough to store in four bits. For a tall m×n matrix, with a basis B of r columns on its shorter side:
//!
//! ```text
//! X = the equalized gradient
//! M = avg₁ X, continued from the stored F Bᵀ + decode(codes)         D = (1 − β₁) X + β₁ M
//! B ← the left singular vectors of Dᵀ F̂, where F̂ is F with normalized columns
//! F ← M B                codes ← encode(M − F Bᵀ)
//! N = `ns_steps` iterations on Z = D − D B Bᵀ, within blocks: see [`residual`]
//! U ∝ polar(D B) Bᵀ + N √(n − r) / ‖N‖                               rms U = min(1.2, gain · rms M)
//! ```
//!
//! gain = 1.1 √((1 + β₁)/(1 − β₁)) undoes the averaging of noise, so that the rule takes AdamW's learning rate. U is
//! clamped to ±10, and is 0 where G is 0. If r ≥ n, M is stored exactly and U ∝ polar(D).
//!
//! Scratch: two matrices of the gradient's size, and up to four of n × `block_size`.

mod residual;

use super::equalize::equalize_gradient;
use super::quantized::StoredMatrix;
use super::subspace::{EigenvalueFloor, Orientation, compute_polar_factor};
use super::{UPDATE_LIMIT, compute_averaging_weights};
use crate::dtype::Dtype;
use crate::ir::{Builder, Dim, Expr, Input, Math, RefreshSchedule, View};
use crate::options::RuleConfig;

const GAIN: f64 = 1.1;
const MAX_UPDATE_RMS: f64 = 1.2;
/// An eigenvalue of a Gram matrix below this may be rounding error, and is not whitened.
const EIGENVALUE_FLOOR: EigenvalueFloor = EigenvalueFloor { relative: 1e-5, absolute: 1e-24 };
/// Bounds X before its root mean square is limited, so that the sum of its squares is finite in f32.
const MAX_UNLIMITED_ELEMENT: f64 = 1e15;

/// M and D, both of the gradient's shape.
struct Momentum {
    mean: View,
    direction: View,
}

/// U is (`matrix` + the product of `factors`) · `scale`, up to its norm.
struct Direction {
    matrix: View,
    factors: Option<[View; 2]>,
    scale: Expr,
    squared_norm: Expr,
}

/// The stored momentum, F Bᵀ + residual.
struct SplitMomentum {
    orientation: Orientation,
    /// B and F, with all the local rows or columns.
    basis: View,
    factor: View,
    /// The state arrays of B and F. They are the same views, unless processes divide their state.
    state_ranges: [View; 2],
    residual: StoredMatrix,
}

pub fn build_step(ir: &mut Builder, config: RuleConfig) {
    let [row_count, column_count] = ir.get_global_shape();
    let orientation = Orientation { is_wide: row_count < column_count };
    let short_len = row_count.min(column_count);
    let rank = config.rank.min(short_len);
    ir.declare_bases(if orientation.is_wide { [rank, 0] } else { [0, rank] }, RefreshSchedule::Periodic);
    let [weight1, weight2] = compute_averaging_weights(ir);
    let x = compute_equalized_gradient(ir, weight2);
    let (squared_norm, direction) = if rank < short_len {
        let stored = SplitMomentum::declare(ir, orientation, config);
        let [left, right] = stored.order_factors(stored.factor);
        let momentum = allow_f16_if_in_range(ir, |ir| {
            let mean = ir.matmul(left, right);
            update_momentum(ir, mean, mean + stored.residual.load(ir), x, weight1)
        });
        (ir.reduce_sum(momentum.mean.square()), stored.orthogonalize(ir, momentum, config))
    } else {
        let mean = ir.add_full_state("momentum");
        let momentum = update_momentum(ir, mean, mean.flush(), x, weight1);
        (ir.reduce_sum(mean.square()), orthogonalize_narrow(ir, orientation, momentum.direction))
    };
    apply_update(ir, direction, squared_norm);
}

/// X has a root mean square of at most 2, so 2√(mn) bounds each element of M, of D and of their products with a basis.
fn allow_f16_if_in_range<T>(ir: &mut Builder, body: impl FnOnce(&mut Builder) -> T) -> T {
    if 2.0 * ir.get_element_count().sqrt() < half::f16::MAX.to_f64() { ir.allow_f16(body) } else { body(ir) }
}

fn compute_equalized_gradient(ir: &mut Builder, weight2: View) -> Expr {
    let variances = [("row_variance", ir.rows), ("column_variance", ir.columns)]
        .map(|(name, len)| ir.add_state(name, len, Dim::ONE, Dtype::F64));
    let sums = ir.load_local_sums();
    let equalized = equalize_gradient(ir, variances, sums, weight2);
    let x = (ir.load_raw_gradient() * equalized.x.columns.t() * equalized.x.rows)
        .clamp_abs(MAX_UNLIMITED_ELEMENT);
    let squared_norm = ir.reduce_sum(x.clone().square());
    x * equalized.compute_limit_factor(ir, squared_norm)
}

/// `previous` may read `mean`, which receives M.
fn update_momentum(ir: &mut Builder, mean: View, previous: Expr, x: Expr, weight1: View) -> Momentum {
    let direction = ir.eval(x);
    ir.assign(mean, previous * (1.0 - weight1) + direction * weight1);
    ir.lerp_assign(direction, mean, Input::Beta1);
    Momentum { mean, direction }
}

fn orthogonalize_narrow(ir: &mut Builder, orientation: Orientation, direction: View) -> Direction {
    ir.report_captured_fraction(1.0.into());
    let matrix = ir.map_gathered(direction, orientation.get_short_side(), |ir, gathered| {
        compute_polar_factor(ir, orientation, gathered, EIGENVALUE_FLOOR)
    });
    Direction {
        matrix,
        factors: None,
        scale: 1.0.into(),
        squared_norm: ir.reduce_sum(matrix.square()).into(),
    }
}

fn apply_update(ir: &mut Builder, direction: Direction, momentum_squared_norm: View) {
    let gain = GAIN * ((1.0 + Input::Beta1) / (1.0 - Input::Beta1)).sqrt();
    let norm = (gain * momentum_squared_norm.sqrt()).min(MAX_UPDATE_RMS * ir.get_element_count().sqrt());
    // The squared norm is at least 1 unless D is about 0.
    let coefficient = ir.eval_f64(norm * direction.scale / direction.squared_norm.max(0.25).sqrt());
    // The product directly precedes the update, so that one loop can take both.
    if let Some([left, right]) = direction.factors {
        ir.add_product(direction.matrix, left, right);
    }
    let is_trained = ir.load_raw_gradient().abs().heaviside();
    ir.apply_update((direction.matrix * coefficient).clamp_abs(UPDATE_LIMIT) * is_trained);
}

impl SplitMomentum {
    fn declare(ir: &mut Builder, orientation: Orientation, config: RuleConfig) -> Self {
        ir.allow_tf32();
        let short_side = orientation.get_short_side();
        let state_ranges =
            [("basis", short_side), ("momentum_factor", short_side.opposite())].map(|(name, side)| {
                ir.add_state(name, ir.get_state_dim(side), Dim::fixed(config.rank), ir.compute_dtype)
            });
        let [basis, factor] = state_ranges.map(|range| ir.gather_state_range(range));
        let residual = StoredMatrix::declare(ir, "residual", config.momentum_bits);
        Self { orientation, basis, factor, state_ranges, residual }
    }

    /// The factors of `long` · Bᵀ, in the order that gives the product the gradient's shape.
    fn order_factors(&self, long: View) -> [View; 2] {
        if self.orientation.is_wide { [self.basis, long.t()] } else { [long, self.basis.t()] }
    }

    /// Moves the basis, stores M and returns U. It overwrites both matrices of `momentum`.
    fn orthogonalize(&self, ir: &mut Builder, momentum: Momentum, config: RuleConfig) -> Direction {
        let Momentum { mean, direction } = momentum;
        let squared_norm = ir.reduce_sum(direction.square());
        self.update_basis(ir, direction);
        let [mean_factor, leading] =
            [mean, direction].map(|matrix| ir.matmul(self.orientation.to_tall(matrix), self.basis));
        ir.assign(self.factor, mean_factor.flush());
        for (range, full) in self.state_ranges.into_iter().zip([self.basis, self.factor]) {
            ir.store_state_range(range, full);
        }
        let [left, right] = self.order_factors(self.factor);
        ir.subtract_product(mean, left, right);
        self.residual.store(ir, mean, mean.square());

        let captured = ir.reduce_sum(leading.square());
        ir.report_captured_fraction((captured / (squared_norm + 1e-300)).min(1.0));
        let [left, right] = self.order_factors(leading);
        ir.subtract_product(direction, left, right);
        let whitened = residual::whiten_residual(ir, direction, squared_norm, config);
        let polar = compute_polar_factor(ir, Orientation::TALL, leading, EIGENVALUE_FLOOR);
        let polar_squared_norm = ir.reduce_sum(polar.square());
        let scale = ir.eval_f64(whitened.scale);
        ir.assign(polar, polar / scale);
        Direction {
            matrix: whitened.matrix,
            factors: Some(self.order_factors(polar)),
            scale: scale.into(),
            squared_norm: whitened.squared_norm + polar_squared_norm,
        }
    }

    /// One step of subspace iteration.
    fn update_basis(&self, ir: &mut Builder, direction: View) {
        // The noise starts the iteration, and restores directions that a gradient of low rank has removed.
        let element_count = (ir.get_global_len(self.factor.rows) * self.factor.columns.len) as f64;
        let rms = (ir.reduce_sum(self.factor.square()) / element_count).sqrt();
        let noise = ir.draw_gaussian(self.factor.rows, self.factor.columns, false);
        let test_matrix = ir.eval(noise * (1e-5 * rms + 1e-15) + self.factor);
        let squared_norms = ir.sum_columns(test_matrix.square());
        let column_scale = ir.eval(1.0 / squared_norms.max(1e-36).sqrt());
        ir.assign(test_matrix, test_matrix * column_scale.t());
        let sketch = ir.matmul(self.orientation.to_tall(direction).t(), test_matrix);
        let gram = ir.compute_gram(sketch);
        let (values, vectors) = ir.compute_eigenpairs(gram, Dtype::F64);
        let whitener = ir.eval(vectors / values.t().max(EIGENVALUE_FLOOR.evaluate(values)).sqrt());
        let basis = ir.matmul(sketch, whitener);
        ir.assign(self.basis, basis.flush());
    }
}
