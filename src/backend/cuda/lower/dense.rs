//! Factorisations, and the sorting that follows one.

use super::builder::{Lowering, get_task_count, make_instruction};
use super::executable::{ABSENT, PassKind};
use crate::backend::cuda::abi::{Opcode, Operand, SHARED_ORDER};
use crate::backend::cuda::driver::Kernel;
use crate::backend::cuda::driver::{Factorisation, Solve};
use crate::dtype::Dtype;
use crate::ir::View;

fn transpose_operand(operand: Operand) -> Operand {
    Operand { row_stride: operand.column_stride, column_stride: operand.row_stride, ..operand }
}

impl Lowering<'_> {
    pub(super) fn solve_in_block(&mut self, values: [View; 3]) {
        let order = values[0].rows.len;
        let workspace = if order > SHARED_ORDER {
            self.allocate_temporary([2 * order, order], Dtype::F64)
        } else {
            ABSENT
        };
        let [matrix, values, vectors] = values.map(|view| self.get_operand(view));
        self.push_launch(
            Kernel::Eigen,
            1,
            make_instruction(Opcode::Eigen, Dtype::F64, [order, order, 0]),
            &[matrix, values, vectors, workspace],
        );
    }

    /// Eigenvectors if `eigenvalues` is given, and Q if not.
    pub(super) fn lower_factorisation(&mut self, matrix: View, result: View, eigenvalues: Option<View>) {
        let order = matrix.rows.len;
        let dtype = result.dtype;
        let square = transpose_operand(self.allocate_temporary([order, order], dtype));
        let vector = self.allocate_temporary([order, 1], dtype);
        let kind = if eigenvalues.is_some() { Factorisation::Eigen } else { Factorisation::Qr };
        self.push_copies(&[(square, self.get_operand(matrix), [order; 2])]);
        self.push_pass(PassKind::Solve(Solve {
            kind,
            dtype,
            order,
            matrix: square.offset as usize,
            vector: vector.offset as usize,
        }));
        let with_columns_reversed = |operand: Operand| Operand {
            offset: operand.offset + (order as i64 - 1) * operand.column_stride * dtype.size() as i64,
            column_stride: -operand.column_stride,
            ..operand
        };
        match eigenvalues {
            Some(values) => self.push_copies(&[
                (self.get_operand(result), with_columns_reversed(square), [order; 2]),
                (
                    self.get_operand(values),
                    transpose_operand(with_columns_reversed(transpose_operand(vector))),
                    [order, 1],
                ),
            ]),
            None => self.push_copies(&[(self.get_operand(result), square, [order; 2])]),
        }
    }

    pub(super) fn lower_sort_columns(&mut self, source: View, keys: View, sorted: View) {
        let rows = source.rows.len;
        let columns = source.columns.len;
        let ranks = self.allocate_temporary([columns, 1], Dtype::I64);
        let rank = make_instruction(Opcode::Rank, Dtype::F64, [columns, 1, 0]);
        self.push_launch(Kernel::Sweep, get_task_count(columns, 32), rank, &[ranks, self.get_operand(keys)]);
        let operands = [self.get_operand(sorted), self.get_operand(source), ranks];
        self.push_launch(
            Kernel::Sweep,
            get_task_count(rows, columns),
            make_instruction(Opcode::Permute, Dtype::F64, [rows, columns, 0]),
            &operands,
        );
    }
}
