//! Thin orthonormal bases that follow the leading eigenvectors of XXᵀ and XᵀX through Nyström sketches.
//!
//! Thin products are in the compute dtype, and eigenproblems in f64.

mod orientation;

pub use orientation::Orientation;

use crate::dtype::Dtype;
use crate::ir::{Builder, Condition, Dim, Expr, Math, ScaledGradient, Side, View};

/// A lower bound on the eigenvalues of a Gram matrix that is inverted.
#[derive(Clone, Copy)]
pub struct EigenvalueFloor {
    /// As a fraction of the largest.
    pub relative: f64,
    pub absolute: f64,
}

const EXACT: EigenvalueFloor = EigenvalueFloor { relative: 1e-15, absolute: 1e-300 };

impl EigenvalueFloor {
    pub fn evaluate(self, eigenvalues: View) -> Expr {
        self.relative * eigenvalues.take_first() + self.absolute
    }
}

/// One side's basis, stored in the state.
#[derive(Clone, Copy)]
pub struct Basis {
    /// (side, r), with orthonormal columns.
    pub vectors: View,
    /// (r), largest first, in f64.
    pub eigenvalues: View,
    /// Whether it spans its entire side.
    pub is_complete: bool,
}

impl Basis {
    /// Declares the left and the right basis, which start random with eigenvalues of zero.
    pub fn declare_pair(ir: &mut Builder, rank: usize) -> [Self; 2] {
        [("left", Side::Rows), ("right", Side::Columns)].map(|(name, side)| {
            let side = ir.get_state_dim(side);
            let rank = Dim::fixed(rank.min(ir.get_global_len(side)));
            let vectors = ir.add_state(format!("{name}_basis"), side, rank, ir.compute_dtype);
            let eigenvalues = ir.add_state(format!("{name}_eigenvalues"), rank, Dim::ONE, Dtype::F64);
            ir.run_if(Condition::First, |ir| assign_random_orthonormal(ir, vectors, false));
            Self { vectors, eigenvalues, is_complete: rank.len == ir.get_global_len(side) }
        })
    }

    pub fn rank(&self) -> Dim {
        self.vectors.columns
    }

    /// Replaces the basis L and its eigenvalues λ by the top eigenpairs of μ L diag(λ) Lᵀ + (1 − μ) FFᵀ,
    /// where F is `sketch` and FFᵀ counts in multiples of `unit`. Returns the rotation T = L'ᵀL.
    ///
    /// ```text
    /// s = 1e-5 (μ max λ + ‖F‖²) + 1e-12         K = [L √(μλ + s), √(1 − μ) F]
    /// (w, V) = top r of eig(KᵀK)                L' = orthonormalize(K V w^(−½))       λ' = max(w − s, 0)
    /// ```
    ///
    /// The shift s preserves the old directions when the sketch has too low a rank to replace them.
    pub fn merge(&self, ir: &mut Builder, sketch: View, mu: View, unit: Expr) -> View {
        if sketch.columns.len < self.rank().len {
            return self.merge_narrow_sketch(ir, sketch, mu, unit);
        }
        let rank = self.rank().len;
        // K's column scales are applied to the small matrices, never to the tall one.
        let stacked = ir.add_scratch(self.vectors.rows, Dim::fixed(2 * rank), ir.compute_dtype); // (side, 2r)
        let old_vectors = ir.assign(stacked.take_columns(0..rank), self.vectors);
        ir.assign(stacked.take_columns(rank..2 * rank), sketch);
        let gram = ir.compute_gram(stacked);
        let (coefficients, eigenvalues) = self.solve_merge(ir, gram, mu, unit);
        let approximate = ir.matmul(stacked, coefficients);
        let orthonormal = orthonormalize(ir, Orientation::TALL, approximate);
        ir.assign(self.vectors, orthonormal.flush());
        ir.assign(self.eigenvalues, eigenvalues);
        ir.matmul(self.vectors.t(), old_vectors)
    }

    /// [`Self::merge`] for a matrix whose other side is shorter than the rank. The basis is then larger than the
    /// weights, so this works block by block, with one temporary of the basis's size instead of four.
    fn merge_narrow_sketch(&self, ir: &mut Builder, sketch: View, mu: View, unit: Expr) -> View {
        let order = self.rank().len + sketch.columns.len;
        let (old, new) = (0..self.rank().len, self.rank().len..order);
        let old_gram = ir.compute_gram(self.vectors);
        let cross_gram = ir.matmul(self.vectors.t(), sketch);
        let new_gram = ir.compute_gram(sketch);
        let gram = ir.add_scratch(Dim::fixed(order), Dim::fixed(order), ir.compute_dtype);
        for (rows, columns, block) in [
            (&old, &old, old_gram),
            (&old, &new, cross_gram),
            (&new, &old, cross_gram.t()),
            (&new, &new, new_gram),
        ] {
            ir.assign(gram.take_rows(rows.clone()).take_columns(columns.clone()), block);
        }
        let (coefficients, eigenvalues) = self.solve_merge(ir, gram, mu, unit);
        let approximate = ir.matmul(self.vectors, coefficients.take_rows(old));
        ir.add_product(approximate, sketch, coefficients.take_rows(new));
        let approximate_rotation = ir.matmul(approximate.t(), self.vectors);
        let inverse_root = compute_inverse_root(ir, Orientation::TALL, approximate, EXACT);
        ir.assign_product(self.vectors, approximate, inverse_root);
        ir.assign(self.vectors, self.vectors.flush());
        ir.assign(self.eigenvalues, eigenvalues);
        ir.matmul(inverse_root, approximate_rotation)
    }

    /// From the Gram matrix of [L, F]: the matrix that maps [L, F] to K V w^(−½), and the expression of λ'.
    fn solve_merge(&self, ir: &mut Builder, gram: View, mu: View, unit: Expr) -> (View, Expr) {
        let (old, new) = (0..self.rank().len, self.rank().len..gram.rows.len);
        let decayed = ir.eval_f64(self.eigenvalues * mu / unit.clone());
        let sketch_squared_norm = ir.reduce_sum(gram.diagonal().take_rows(new.clone()));
        let shift = ir.eval_f64(1e-5 * (decayed.take_first() + sketch_squared_norm) + 1e-12);
        let scales = ir.add_scratch(gram.rows, Dim::ONE, Dtype::F64);
        ir.assign(scales.take_rows(old.clone()), (decayed + shift).sqrt());
        ir.assign(scales.take_rows(new), (1.0 - mu).sqrt());

        let scaled_gram = ir.eval_f64(gram * scales * scales.t());
        let (values, vectors) = ir.compute_eigenpairs(scaled_gram, Dtype::F64);
        let (values, vectors) = (values.take_rows(old.clone()), vectors.take_columns(old.clone()));
        let vectors = resolve_degenerate_vectors(ir, values, vectors, shift);
        // A solver's signs depend on rounding, and the next sketch adds a fixed noise to what they multiply.
        let signs = 2.0 * ir.sum_columns(vectors.take_rows(old).into()).t().heaviside() - 1.0;
        let coefficients = ir.eval(vectors * scales * signs / values.t().max(0.5 * shift).sqrt());
        (coefficients, (values - shift).max(0.0).flush() * unit)
    }
}

/// Chooses the eigenvectors of a merge whose eigenvalue is the shift alone, without changing their span.
///
/// While the gradients so far have a lower rank than the basis, that eigenvalue is multiple, and rounding errors would
/// choose its eigenvectors. The update depends on them, so shards would not match the unsharded matrix. This
/// diagonalizes diag(w) − s CᵀDC, where C has those vectors' coordinates in the old basis, and D = diag(i/r).
fn resolve_degenerate_vectors(ir: &mut Builder, values: View, vectors: View, shift: View) -> View {
    let rank = values.rows.len;
    // It is 1 up to 1.1 s, and 0 from 1.2 s on.
    let is_degenerate = (12.0 - 10.0 * values.t() / shift).max(0.0).min(1.0);
    let root_weights = (create_ramp(ir, rank) * shift).sqrt();
    let coordinates = ir.eval_f64(vectors.take_rows(0..rank) * is_degenerate * root_weights);
    let perturbation = ir.compute_gram(coordinates);
    let perturbed = ir.assign(perturbation, 0.0 - perturbation);
    ir.assign(perturbed.diagonal(), perturbed.diagonal() + values);
    let (_, rotation) = ir.compute_eigenpairs(perturbed, Dtype::F64);
    ir.matmul(vectors, rotation)
}

/// The vector with the elements i/`len`: the column sums of a triangular Hankel matrix.
fn create_ramp(ir: &mut Builder, len: usize) -> View {
    let antidiagonals = ir.add_scratch(Dim::fixed(2 * len), Dim::ONE, Dtype::F64);
    ir.assign(antidiagonals.take_rows(0..len), 0.0);
    ir.assign(antidiagonals.take_rows(len..2 * len), 1.0 / len as f64);
    ir.sum_columns(View { rows: Dim::fixed(len), columns: Dim::fixed(len), ..antidiagonals }.into())
}

/// Factors F of the Nyström approximations FFᵀ of XXᵀ and of XᵀX, in one pass over the gradient.
///
/// `projected` holds XᵀT and XT for the two sides' test matrices T. For the left side:
///
/// ```text
/// P = XᵀT + 1e-6 Ω        (h, V) = eig(PᵀP)        F = X P V (h + 1e-6 h₁)^(−½)
/// ```
///
/// The fixed Gaussian matrix Ω finds directions that the test matrix is orthogonal to.
pub fn compute_nystrom_factors(ir: &mut Builder, x: ScaledGradient, projected: [View; 2]) -> [View; 2] {
    let [for_left, for_right] = projected.map(|projected| {
        let noise = ir.draw_gaussian(projected.rows, projected.columns, false);
        let projected = ir.eval(noise * 1e-6 + projected);
        let gram = ir.compute_gram(projected);
        let (values, vectors) = ir.compute_eigenpairs(gram, Dtype::F64);
        // P has no higher rank than its row count, so further columns of F would be zero.
        let width = projected.columns.len.min(ir.get_global_len(projected.rows));
        let (values, vectors) = (values.take_rows(0..width), vectors.take_columns(0..width));
        let whitener = ir.eval(vectors / (values.t().max(0.0) + 1e-6 * values.take_first() + 1e-40).sqrt());
        ir.matmul(projected, whitener)
    });
    ir.project_both(x, [for_right, for_left]).0
}

/// Y (YᵀY)^(−½): the orthonormal matrix nearest to Y, in Y's precision.
fn orthonormalize(ir: &mut Builder, orientation: Orientation, y: View) -> View {
    compute_polar_factor(ir, orientation, y, EXACT)
}

/// The same for a Y that may be ill-conditioned: its directions below `floor` come out shorter than 1.
pub fn compute_polar_factor(
    ir: &mut Builder,
    orientation: Orientation,
    y: View,
    floor: EigenvalueFloor,
) -> View {
    let inverse_root = compute_inverse_root(ir, orientation, y, floor);
    orientation.multiply(ir, y, inverse_root)
}

/// (YᵀY)^(−½), in Y's precision.
fn compute_inverse_root(ir: &mut Builder, orientation: Orientation, y: View, floor: EigenvalueFloor) -> View {
    let gram = orientation.compute_gram(ir, y);
    let (values, vectors) = ir.compute_eigenpairs(gram, Dtype::F64);
    let half = ir.eval_f64(vectors / values.t().max(floor.evaluate(values)).sqrt().sqrt());
    let inverse_root = ir.matmul_symmetric(half, half.t());
    ir.eval_as(y.dtype, inverse_root)
}

/// The orthonormal matrix nearest to any X, in f64. The directions that X lacks are drawn at random.
pub fn compute_nearest_orthonormal(ir: &mut Builder, orientation: Orientation, x: View) -> View {
    let squared_norm = ir.reduce_sum(x.to_f64().square());
    let x = ir.eval_f64(x.to_f64() / squared_norm.sqrt().max(1e-300));
    let partial = orthonormalize(ir, orientation, x);
    let (spanned, noise) =
        (orientation.compute_gram(ir, partial), ir.draw_gaussian(x.rows, x.columns, false));
    ir.assign(spanned.diagonal(), spanned.diagonal() - 1.0);
    let noise = ir.assign(x, noise * (x.len() as f64).powf(-0.25));
    let completed = orientation.add_product(ir, partial, noise, spanned);
    let once = orthonormalize(ir, orientation, completed);
    orthonormalize(ir, orientation, once)
}

/// Orthonormal columns that span a random subspace.
pub fn draw_orthonormal(ir: &mut Builder, side: Dim, rank: Dim, fresh: bool) -> View {
    let result = ir.add_scratch(side, rank, ir.compute_dtype);
    assign_random_orthonormal(ir, result, fresh);
    result
}

/// Writes such columns to `target`.
fn assign_random_orthonormal(ir: &mut Builder, target: View, fresh: bool) {
    let gaussian = ir.draw_gaussian(target.rows, target.columns, fresh);
    if ir.get_global_len(target.rows) >= (4 * target.columns.len).max(16) {
        let gaussian = ir.eval(gaussian);
        let inverse_root = compute_inverse_root(ir, Orientation::TALL, gaussian, EXACT);
        ir.assign_product(target, gaussian, inverse_root);
    } else {
        // A nearly square Gaussian matrix can be too ill-conditioned for one pass, or for f32.
        let gaussian = ir.eval_f64(gaussian);
        let once = orthonormalize(ir, Orientation::TALL, gaussian);
        let twice = orthonormalize(ir, Orientation::TALL, once);
        ir.assign(target, twice);
    }
}

/// T_L · core · T_Rᵀ: a matrix between the old bases, seen from the new ones.
pub fn transport(ir: &mut Builder, core: View, [left, right]: [View; 2]) -> View {
    let half = ir.matmul(left, core);
    ir.matmul(half, right.t())
}
