//! A program as text, for error messages, tests and debugging.

use std::fmt::{Display, Formatter, Result};

use super::{Array, Condition, Expr, ExprOp, Op, Program, Sink, View};

fn join(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

impl Display for Array {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{:?} {}[{}, {}]", self.storage, self.dtype, self.rows.len, self.columns.len)
    }
}

/// The array's index and the shape, then the offset and the strides unless the view is row-major from 0.
impl Display for View {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "%{}[{}, {}]", self.array, self.rows.len, self.columns.len)?;
        match (self.offset, self.row_stride, self.column_stride) {
            (0, row_stride, 1) if row_stride == self.columns.len => Ok(()),
            layout => write!(f, "@{layout:?}"),
        }
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let mut stack = Vec::new();
        for op in &self.code {
            let operands = join(&stack.split_off(stack.len() - op.get_arity()));
            stack.push(match op {
                ExprOp::Constant(constant) => format!("{constant:?}"),
                ExprOp::Input(input) => format!("{input:?}"),
                ExprOp::RuleScalar(scalar) => format!("{scalar:?}"),
                ExprOp::Load(view) => view.to_string(),
                ExprOp::Decode(codes) => format!("Decode({})", codes.words),
                ExprOp::Unary(op) => format!("{op:?}({operands})"),
                ExprOp::Binary(op) => format!("{op:?}({operands})"),
                leaf => format!("{leaf:?}"),
            });
        }
        f.write_str(&join(&stack))
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let name = match self {
            Self::Elementwise(_, Sink::Store(_)) => "store",
            Self::Elementwise(_, Sink::RowAndColumnSums { .. }) => "row_and_column_sums",
            Self::Elementwise(_, Sink::ReduceSum(_)) => "reduce_sum",
            Self::Elementwise(_, Sink::ApplyUpdate { .. }) => "apply_update",
            Self::Elementwise(_, Sink::Encode(_)) => "encode",
            Self::MatMul(_) => "matmul",
            Self::Project(_) => "project",
            Self::Update(_) => "update",
            Self::FusedUpdate(_) => "fused_update",
            Self::Eigen { .. } => "eigen",
            Self::Qr { .. } => "qr",
            Self::SortColumns { .. } => "sort_columns",
            Self::AllReduce(_) => "all_reduce",
        };
        write!(f, "({}) = {name} ", join(&self.get_outputs()))?;
        match self {
            Self::Elementwise(expr, _) => expr.fmt(f),
            _ => f.write_str(&join(&self.get_inputs())),
        }
    }
}

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        for (name, index) in &self.state {
            writeln!(f, "%{index}: {name}, {}", self.arrays[*index])?;
        }
        self.ops.iter().try_for_each(|(condition, op)| match condition {
            Condition::Always => writeln!(f, "{op}"),
            _ => writeln!(f, "if {condition:?}: {op}"),
        })
    }
}
