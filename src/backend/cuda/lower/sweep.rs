//! Expressions and thin products that share a long side.

use std::ops::Add;

use super::builder::{Lowering, MAX_TASKS, get_product_sizes, get_task_count, make_instruction};
use super::expression::{Compiler, compute_stack_depth, make_expr_instruction};
use super::loops::thin::{SweepPart, ThinLoop, find_loops};
use super::schedule::{TableUsage, get_op_rows_per_task};
use crate::backend::cuda::abi::{
    ExprInstruction, ExprOpcode, Instruction, MAX_UNIFORMS, Opcode, Operand, Source, THREADS,
    VECTOR_STACK_DEPTH, Width,
};
use crate::dtype::Dtype;
use crate::ir::fusion::FusedOp;
use crate::ir::{Expr, MatMul, Op, Sink, View};

/// A sum that is a matrix has a partial sum from each task, and all of those may have this many elements.
const MAX_PARTIAL_ELEMENTS: usize = 1 << 20;

/// Consecutive expressions that run as one instruction. Each thread takes the same elements through all of them, so they
/// need no barrier, and what one stores is still in a register or in the cache for the next.
struct FusedExpr<'a> {
    last: &'a Expr,
    sink: Sink,
    sum: Option<View>,
    dtype: Dtype,
    code: Vec<ExprInstruction>,
    reads: Vec<View>,
    writes: Vec<View>,
}

impl FusedExpr<'_> {
    /// Whether no thread would touch an element that another thread writes.
    fn can_append(&self, next: &Self) -> bool {
        let conflicts = |writes: &[View], others: &[View]| {
            writes
                .iter()
                .any(|written| others.iter().any(|other| other.array == written.array && other != written))
        };
        // Only an expression by itself is certain to allow the width that encoding needs.
        matches!(self.sink, Sink::Store(_))
            && !matches!(next.sink, Sink::Encode(_))
            && (self.last.rows, self.last.columns, self.dtype)
                == (next.last.rows, next.last.columns, next.dtype)
            && !conflicts(&self.writes, &next.reads)
            && !conflicts(&self.writes, &next.writes)
            && !conflicts(&next.writes, &self.reads)
    }
}

enum SweepStep<'a> {
    Expression(Box<FusedExpr<'a>>),
    MatMul(&'a MatMul, Option<View>),
    Loop(ThinLoop),
}

impl<'a> Lowering<'a> {
    pub(super) fn lower_sweep(&mut self, len: usize, members: &[FusedOp]) {
        let program = self.program;
        let ops = || members.iter().map(|member| (&program.ops[member.op].1, member.sum));
        let rows_per_task = ops().map(|(op, _)| get_op_rows_per_task(op)).min().unwrap_or(1);
        let largest_sum = ops().filter_map(|(_, sum)| Some(sum?.len())).max().unwrap_or(0);
        let task_limit = (MAX_PARTIAL_ELEMENTS / largest_sum.max(1)).clamp(1, MAX_TASKS);
        let task_count = len.div_ceil(rows_per_task).clamp(1, task_limit);
        self.begin_sweep(
            task_count,
            ops().map(|(op, _)| TableUsage::of(op)).fold(TableUsage::default(), Add::add),
        );

        let mut compiler = Compiler { first_operand: self.get_usage().operands, ..Compiler::default() };
        let mut steps = Vec::new();
        for part in find_loops(program, members) {
            let FusedOp { op, sum } = match part {
                SweepPart::Interpreted(&member) => member,
                SweepPart::Loop(found) => {
                    steps.push(SweepStep::Loop(found));
                    continue;
                }
            };
            match &program.ops[op].1 {
                Op::Elementwise(expr, sink) => {
                    self.add_expression(&mut steps, &mut compiler, expr, *sink, sum)
                }
                Op::MatMul(op) => steps.push(SweepStep::MatMul(op, sum)),
                _ => unreachable!("a sweep holds expressions and products"),
            }
        }
        let operands: Vec<Operand> = compiler.operands.iter().map(|&view| self.get_operand(view)).collect();
        self.add_operands(&operands);
        self.push_uniforms(&compiler.uniforms);
        for step in steps {
            match step {
                SweepStep::Expression(fused) => self.push_fused(&fused),
                SweepStep::MatMul(op, sum) => self.push_product(op, sum),
                SweepStep::Loop(found) => self.push_thin_loop(&found),
            }
        }
    }

    fn add_expression(
        &self,
        steps: &mut Vec<SweepStep<'a>>,
        compiler: &mut Compiler,
        expr: &'a Expr,
        sink: Sink,
        sum: Option<View>,
    ) {
        let matrix_shape = self.program.matrix_shape;
        let is_scalar = expr.rows.len * expr.columns.len == 1;
        let dtype = if expr.is_f64 || is_scalar { Dtype::F64 } else { matrix_shape.compute_dtype };
        let mut code = compiler.compile(
            expr,
            matrix_shape.get_global_offset(expr.rows),
            dtype != matrix_shape.compute_dtype,
        );
        if let Sink::Store(target) = sink {
            code.push(make_expr_instruction(
                ExprOpcode::Store,
                Source::Constant,
                compiler.add_operand(target),
            ));
        } else if let Sink::Encode(codes) = sink {
            code.push(compiler.make_code_access(ExprOpcode::Encode, Source::Constant, codes));
        }
        let op = Op::Elementwise(expr.clone(), sink);
        let reads = op.get_inputs();
        let writes = op.get_outputs();
        let mut next = FusedExpr { last: expr, sink, sum, dtype, code, reads, writes };

        if let Some(SweepStep::Expression(earlier)) =
            steps.pop_if(|step| matches!(step, SweepStep::Expression(earlier) if earlier.can_append(&next)))
        {
            // The accumulator still holds what was just stored, unless the store rounded it.
            if let Sink::Store(stored) = earlier.sink
                && self.get_operand(stored).dtype == dtype
                && next.code[0]
                    == make_expr_instruction(ExprOpcode::Set, Source::Operand, compiler.add_operand(stored))
            {
                next.code.remove(0);
            }
            next.code.splice(0..0, earlier.code);
            next.reads.extend(earlier.reads);
            next.writes.extend(earlier.writes);
        }
        steps.push(SweepStep::Expression(Box::new(next)));
    }

    fn push_uniforms(&mut self, uniforms: &[Vec<ExprInstruction>]) {
        if uniforms.is_empty() {
            return;
        }
        assert!(uniforms.len() <= MAX_UNIFORMS);
        // The code begins with the start of each uniform, and the end of the last.
        let mut start = self.get_usage().expr_instructions + uniforms.len() + 1;
        let mut code = Vec::new();
        for len in uniforms.iter().map(Vec::len).chain([0]) {
            code.push(make_expr_instruction(ExprOpcode::Set, Source::Constant, start));
            start += len;
        }
        code.extend(uniforms.iter().flatten());
        self.push_code(make_instruction(Opcode::Uniforms, Dtype::F64, [uniforms.len(), 1, 0]), &[], &code);
    }

    fn push_fused(&mut self, fused: &FusedExpr) {
        let mut operands: Vec<Operand> =
            fused.sum.map(|sum| self.allocate_task_sums(sum)).into_iter().collect();
        let (opcode, scalar) = match fused.sink {
            Sink::Store(_) | Sink::Encode(_) => (Opcode::Evaluate, 0.0),
            Sink::ReduceSum(_) => (Opcode::ReduceSum, 0.0),
            Sink::ApplyUpdate { decays, .. } => (Opcode::ApplyUpdate, decays.into()),
            Sink::RowAndColumnSums { rows, .. } => {
                operands.push(self.get_optional_operand(rows));
                (Opcode::RowAndColumnSums, 0.0)
            }
        };
        let shape = [fused.last.rows.len, fused.last.columns.len, 0];
        self.push_expression(
            Instruction { scalar, ..make_instruction(opcode, fused.dtype, shape) },
            &operands,
            &fused.code,
        );
    }

    /// Adds an instruction that evaluates `code`, with the width that suits its part of the elements.
    fn push_expression(&mut self, instruction: Instruction, operands: &[Operand], code: &[ExprInstruction]) {
        let reads_from =
            |sources: [Source; 2]| code.iter().any(|instruction| sources.contains(&instruction.source));
        let has_powers = code
            .iter()
            .any(|instruction| matches!(instruction.opcode, ExprOpcode::Pow | ExprOpcode::ReversePow));
        let is_vectorizable = !has_powers
            && !reads_from([Source::Gaussian, Source::FreshGaussian])
            && compute_stack_depth(code) <= VECTOR_STACK_DEPTH;
        let elements_per_thread = ((instruction.rows as usize).div_ceil(self.extend_pass())
            * instruction.columns as usize)
            .div_ceil(THREADS);
        let width = match elements_per_thread {
            _ if code.iter().any(|instruction| instruction.opcode == ExprOpcode::Encode) => {
                assert!(is_vectorizable, "an encoded expression must allow Width::Vector");
                Width::Vector
            }
            0..=1 => Width::Element,
            5.. if is_vectorizable && instruction.columns >= 4 => Width::Vector,
            _ => Width::Column,
        };
        let uses_tensors =
            instruction.opcode == Opcode::ApplyUpdate || reads_from([Source::Gradient, Source::Weights]);
        self.push_code(
            Instruction { width, uses_tensors: uses_tensors.into(), ..instruction },
            operands,
            code,
        );
    }

    /// The operand to which each task of the current pass writes its part of `sum`.
    fn allocate_task_sums(&mut self, sum: View) -> Operand {
        let task_count = self.extend_pass();
        self.allocate_partial_sums(self.get_operand(sum), sum.len(), task_count)
    }

    /// Copies matrices in one pass. Each is given as its target, its source and its shape.
    pub(super) fn push_copies(&mut self, copies: &[(Operand, Operand, [usize; 2])]) {
        let task_count =
            copies.iter().map(|&(_, _, [rows, columns])| get_task_count(rows, columns)).fold(1, usize::max);
        let count = copies.len();
        self.begin_sweep(
            task_count,
            TableUsage { instructions: count, operands: 2 * count, expr_instructions: 2 * count },
        );
        for &(target, source, shape) in copies {
            let dtype = if source.dtype == Dtype::F64 { Dtype::F64 } else { target.dtype };
            self.push_operand_sum(&[source, target], dtype, shape);
        }
    }

    /// Adds an instruction that stores the sum of the other `operands` in the last one.
    pub(super) fn push_operand_sum(
        &mut self,
        operands: &[Operand],
        dtype: Dtype,
        [rows, columns]: [usize; 2],
    ) {
        let first = self.get_usage().operands;
        let last = first + operands.len() - 1;
        let mut code = vec![make_expr_instruction(ExprOpcode::Set, Source::Operand, first)];
        code.extend(
            (first + 1..last).map(|index| make_expr_instruction(ExprOpcode::Add, Source::Operand, index)),
        );
        code.push(make_expr_instruction(ExprOpcode::Store, Source::Constant, last));
        self.push_expression(make_instruction(Opcode::Evaluate, dtype, [rows, columns, 0]), operands, &code);
    }

    fn push_product(&mut self, op: &MatMul, sum: Option<View>) {
        assert!([op.left, op.right].iter().all(|factor| factor.row_stride == 1 || factor.column_stride == 1));
        let (opcode, product) = match sum {
            Some(sum) => (Opcode::PartialMatMul, self.allocate_task_sums(sum)),
            None => (Opcode::MatMul, self.get_operand(op.product)),
        };
        let operands = [
            product,
            self.get_operand(op.left),
            self.get_operand(op.right),
            self.get_optional_operand(op.base),
        ];
        self.push(
            Instruction {
                scalar: op.sign,
                ..make_instruction(opcode, op.product.dtype, get_product_sizes(op))
            },
            &operands,
        );
    }
}
