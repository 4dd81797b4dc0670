//! The state arrays of `clean`. Their names and their order are part of the saved formats.

use crate::dtype::Dtype;
use crate::ir::{Builder, Dim, RefreshSchedule, Side, View};
use crate::rules::compute_averaging_weights;
use crate::rules::subspace::Basis;

/// The state that has an element for each row of the matrix, or for each column.
pub struct SideState {
    pub basis: Basis,
    /// (len), in f64: p or q of the gradient.
    pub variance: View,
    /// (len, the opposite side's rank): M_R or M_Lᵀ.
    pub momentum: View,
    /// The off-diagonal block's variances along this side and along the rank. A complete basis leaves no such block.
    pub block_variances: Option<[View; 2]>,
}

pub struct State {
    pub sides: [SideState; 2],
    /// The side that computes the core and carries it into the update: the shorter one, unless only the other has
    /// an off-diagonal block.
    pub core_side: Side,
    pub core_variance: View,
    pub residual_variance: View,
    pub mean_square: View,
    /// The weights of this step's samples in avg₁ and avg₂.
    pub weight1: View,
    pub weight2: View,
}

impl State {
    pub fn declare(ir: &mut Builder, rank: usize) -> Self {
        let [left, right] = Basis::declare_pair(ir, rank);
        ir.declare_bases([left.rank().len, right.rank().len], RefreshSchedule::Eager);
        let sides =
            [SideState::declare(ir, "row", left, right), SideState::declare(ir, "column", right, left)];
        let core_variance = ir.add_state("core_variance", left.rank(), right.rank(), ir.compute_dtype);
        let residual_variance = ir.add_scalar_state("tail_variance");
        let mean_square = ir.add_scalar_state("mean_square");
        let [weight1, weight2] = compute_averaging_weights(ir);
        let is_tall = ir.get_global_len(ir.columns) < ir.get_global_len(ir.rows);
        let is_on_columns = if left.is_complete == right.is_complete { is_tall } else { left.is_complete };
        let core_side = if is_on_columns { Side::Columns } else { Side::Rows };
        Self { sides, core_side, core_variance, residual_variance, mean_square, weight1, weight2 }
    }
}

impl SideState {
    fn declare(ir: &mut Builder, name: &str, basis: Basis, opposite: Basis) -> Self {
        let len = basis.vectors.rows;
        let variance = ir.add_state(format!("{name}_variance"), len, Dim::ONE, Dtype::F64);
        let momentum = ir.add_state(format!("{name}_momentum"), len, opposite.rank(), ir.compute_dtype);
        let block_variances = (!basis.is_complete).then(|| {
            [("strip_variance", len), ("strip_rank_variance", opposite.rank())].map(|(suffix, len)| {
                ir.add_state(format!("{name}_{suffix}"), len, Dim::ONE, ir.compute_dtype)
            })
        });
        Self { basis, variance, momentum, block_variances }
    }
}
