//! The cost model of a step, in flop.

use crate::ir::{Condition, Op, Program, View};

/// The flop that a processor does in the time that it takes to read or write one number in memory.
const FLOP_PER_ACCESS: u128 = 24;
/// The time of a factorisation of order n, in n³ flop at a large product's rate.
const FLOP_PER_CUBE: u128 = 40;

/// The mean cost of a step on one matrix. Integer arithmetic makes it equal on every processor.
pub fn estimate_step_cost(program: &Program, refresh_every: u64) -> u128 {
    let element_count = program.matrix_shape.rows as u128 * program.matrix_shape.columns as u128;
    let period = u128::from(refresh_every);
    let costs = program.ops.iter().map(|(condition, op)| match condition {
        Condition::First => 0,
        Condition::Always | Condition::Later => estimate_op_cost(op, element_count),
        Condition::Refresh | Condition::LaterRefresh => estimate_op_cost(op, element_count) / period,
    });
    // Under every rule the gradient is read twice, and the weights are read and written.
    4 * FLOP_PER_ACCESS * element_count + costs.sum::<u128>()
}

/// The cost of `op` for a matrix of `element_count` elements.
fn estimate_op_cost(op: &Op, element_count: u128) -> u128 {
    let get_width = |factor: View| factor.columns.len as u128;
    let flop = match op {
        Op::MatMul(op) => op.product.len() as u128 * get_width(op.left) * if op.is_symmetric { 1 } else { 2 },
        Op::Project(op) => op
            .onto_rows
            .iter()
            .chain(&op.onto_columns)
            .map(|side| 2 * element_count * get_width(side.factor))
            .sum(),
        Op::Update(op) => op.terms.iter().map(|&(left, _)| 2 * element_count * get_width(left)).sum(),
        Op::Eigen { matrix, .. } | Op::Qr { matrix, .. } => FLOP_PER_CUBE * get_width(*matrix).pow(3),
        _ => 0,
    };

    let accesses: u128 = op.get_inputs().iter().chain(&op.get_outputs()).map(|view| view.len() as u128).sum();
    flop.max(FLOP_PER_ACCESS * accesses)
}
