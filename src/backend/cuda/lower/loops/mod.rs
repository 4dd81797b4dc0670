//! Generated loops: compiled code that takes each tile of a matrix through several operations, in registers.
//!
//! [`source`] writes such operations as CUDA C++, and `kernels/generated_*` have the loops that the rules need. A loop's
//! source does not depend on the shape, so it is also the key by which the lowering finds the compiled code. Operations
//! without any are interpreted, or go to cuBLAS. A [`wide`] loop is a kernel, and a [`thin`] one is part of a sweep.

#[cfg(test)]
mod catalog;
mod source;
pub mod thin;
pub mod wide;

use source::LoopSource;

use super::builder::Lowering;
use super::expression::make_expr_instruction;
use crate::backend::cuda::abi::{ExprInstruction, ExprOpcode, Instruction, MAX_LOOP_OPERANDS, Source};
use crate::dtype::Dtype;
use crate::ir::{Binary, Dim, Expr, ExprOp, Op, Sink, View};

#[derive(Clone, Copy, PartialEq)]
enum LoopOperand {
    Input(View),
    Output(View),
    /// These three have a partial sum for each tile, for each column of tiles, and for each row of tiles.
    Sum(View),
    RowSums(View),
    ColumnSums(View),
}

/// Whether the view is a dense f32 matrix of `shape` from the start of its array, which aligns its rows.
fn is_dense_matrix(view: View, shape: [usize; 2]) -> bool {
    [view.rows.len, view.columns.len] == shape
        && (view.dtype, view.offset, view.row_stride, view.column_stride) == (Dtype::F32, 0, shape[1], 1)
}

/// Whether the view is a contiguous vector with an element for each row.
fn is_row_vector(view: View) -> bool {
    view.columns == Dim::ONE && view.row_stride == 1
}

/// Whether a loop over matrices of `shape` has a stream or a function for each instruction of `expr`.
fn can_evaluate(expr: &Expr, shape: [usize; 2]) -> bool {
    expr.code.iter().all(|op| match *op {
        ExprOp::Load(view) if view.columns == Dim::ONE => view.is_scalar() || is_row_vector(view),
        ExprOp::Load(view) if view.rows == Dim::ONE => view.column_stride == 1,
        ExprOp::Load(view) => is_dense_matrix(view, shape),
        ExprOp::Weights | ExprOp::Gaussian { .. } | ExprOp::Binary(Binary::Pow) => false,
        _ => true,
    })
}

/// Each view that one of the operations writes, with that operation and each view of the same array that the other uses.
fn list_conflicts<'a>(a: &'a Op, b: &'a Op) -> impl Iterator<Item = (&'a Op, View, View)> {
    [(a, b), (b, a)].into_iter().flat_map(|(writer, user)| {
        writer.get_outputs().into_iter().flat_map(move |written| {
            let used = user.get_inputs().into_iter().chain(user.get_outputs());
            used.filter(move |view| view.array == written.array).map(move |view| (writer, written, view))
        })
    })
}

fn conflicts(a: &Op, b: &Op) -> bool {
    list_conflicts(a, b).next().is_some()
}

/// Whether all that one of the operations uses of the other's results is in the registers of the same lane. Row sums
/// are, if the loop `has_whole_rows`.
fn can_forward(a: &Op, b: &Op, has_whole_rows: bool) -> bool {
    list_conflicts(a, b).all(|(writer, written, used)| {
        written == used
            && match *writer {
                Op::Elementwise(_, Sink::RowAndColumnSums { rows, .. }) => {
                    has_whole_rows && rows == Some(written)
                }
                _ => matches!(writer, Op::MatMul(_) | Op::Elementwise(_, Sink::Store(_))),
            }
    })
}

impl Lowering<'_> {
    /// Adds a loop to the pass that has begun, whose tasks are `tile_counts` tiles along each side.
    fn push_loop(&mut self, instruction: Instruction, source: &LoopSource, tile_counts: [usize; 2]) {
        assert!(source.operands.len().max(source.constants.len()) <= MAX_LOOP_OPERANDS);
        let lower_operand = |operand: &LoopOperand| {
            let (sum, part_count) = match *operand {
                LoopOperand::Input(view) | LoopOperand::Output(view) => return self.get_operand(view),
                LoopOperand::Sum(sum) => (sum, tile_counts[0] * tile_counts[1]),
                LoopOperand::RowSums(sums) => (sums, tile_counts[1]),
                LoopOperand::ColumnSums(sums) => (sums, tile_counts[0]),
            };
            self.allocate_partial_sums(self.get_operand(sum), sum.len(), part_count)
        };
        let operands: Vec<_> = source.operands.iter().map(lower_operand).collect();
        let template = make_expr_instruction(ExprOpcode::Set, Source::Constant, 0);
        let constants: Vec<_> =
            source.constants.iter().map(|&constant| ExprInstruction { constant, ..template }).collect();
        self.push_code(instruction, &operands, &constants);
    }
}
