//! Checks what the backends assume of a program. Their unchecked memory accesses rely on it.

use super::{
    Binary, Codes, Condition, Expr, ExprOp, FusedUpdate, MAX_STACK_DEPTH, MatMul, Op, Program, Sink, Storage,
    Update, View,
};
use crate::dtype::Dtype;

type Verified = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}

pub fn verify(program: &Program) -> Verified {
    if let Some(trigger) = program.refresh_trigger {
        check_operand(trigger, [1, 1], Dtype::F64)?;
    }
    // For each array, the condition of the first operation that writes it.
    let mut initializers = vec![None; program.arrays.len()];
    for (index, (condition, op)) in program.ops.iter().enumerate() {
        check_accesses(program, *condition, op, &mut initializers)
            .and_then(|()| check_op(program, op))
            .map_err(|cause| format!("operation {index}, `{op}`, is invalid: {cause}"))?;
    }
    Ok(())
}

fn check_accesses(
    program: &Program,
    condition: Condition,
    op: &Op,
    initializers: &mut [Option<Condition>],
) -> Verified {
    let inputs = op.get_inputs();
    let outputs = op.get_outputs();
    let last_blocks = if let Op::MatMul(op) = op { Some(op.get_blocks(op.batch.count - 1)) } else { None };
    for view in inputs.iter().chain(&outputs).chain(last_blocks.iter().flatten()) {
        let array = program.arrays[view.array];
        let len = array.rows.len * array.columns.len;
        require!(
            view.dtype == array.dtype && view.get_end() <= len,
            "{view} does not fit its array, {array}"
        );
    }
    for view in inputs.iter().filter(|view| program.arrays[view.array].storage == Storage::Scratch) {
        let is_initialized = [Some(Condition::Always), Some(condition)].contains(&initializers[view.array]);
        require!(is_initialized, "it reads {view} on steps that have not written it");
    }
    for view in outputs {
        initializers[view.array].get_or_insert(condition);
    }
    Ok(())
}

fn check_operand(view: View, [rows, columns]: [usize; 2], dtype: Dtype) -> Verified {
    let is_expected = (view.rows.len, view.columns.len, view.dtype) == (rows, columns, dtype);
    require!(is_expected, "{view} is not {dtype}[{rows}, {columns}]");
    Ok(())
}

/// An operand whose rows, or whose one column, a backend reads as contiguous memory.
fn check_contiguous(view: View, shape: [usize; 2], dtype: Dtype) -> Verified {
    require!(view.column_stride == 1, "{view} has a column stride other than 1");
    check_operand(view, shape, dtype)
}

fn check_op(program: &Program, op: &Op) -> Verified {
    let shape @ [rows, columns] = [program.matrix_shape.rows, program.matrix_shape.columns];
    let dtype = program.matrix_shape.compute_dtype;
    let check_pair = |(left, right): (View, View), width: usize| {
        check_contiguous(left, [rows, width], dtype).and(check_contiguous(right, [columns, width], dtype))
    };
    if let Op::Update(Update { lr_scale: Some(lr_scale), .. })
    | Op::FusedUpdate(FusedUpdate::Adam { lr_scale: Some(lr_scale), .. }) = *op
    {
        check_operand(lr_scale, [1, 1], Dtype::F64)?;
    }
    match *op {
        Op::Elementwise(ref expr, sink) => check_expr(expr, shape).and(check_sink(expr, sink, shape)),
        Op::MatMul(ref op) => check_matmul(op),
        Op::Project(op) => {
            require!(rows * columns > 0, "its matrix is empty");
            if let Some(side) = op.onto_rows {
                check_pair((side.product, side.factor), side.factor.columns.len)?;
            }
            if let Some(side) = op.onto_columns {
                check_pair((side.factor, side.product), side.factor.columns.len)?;
            }
            check_pair((op.x.rows, op.x.columns), 1)
        }
        Op::Update(ref op) => {
            require!(matches!(op.terms.len(), 1 | 2), "it has {} terms; expected 1 or 2", op.terms.len());
            if let Some(term) = op.gradient {
                check_pair((term.x.rows, term.x.columns), 1).and(check_operand(
                    term.threshold,
                    [1, 1],
                    dtype,
                ))?;
            }
            op.terms.iter().try_for_each(|&term| check_pair(term, term.0.columns.len))?;
            op.gains.map_or(Ok(()), |gains| check_pair(gains, 1))
        }
        Op::FusedUpdate(_) => {
            op.get_outputs().into_iter().try_for_each(|moment| check_contiguous(moment, shape, dtype))
        }
        Op::Eigen { matrix, values, vectors } => {
            let order = vectors.rows.len;
            check_operand(matrix, [order; 2], matrix.dtype)
                .and(check_operand(vectors, [order; 2], values.dtype))
                .and(check_operand(values, [order, 1], values.dtype))
        }
        Op::Qr { matrix, q } => {
            [matrix, q].into_iter().try_for_each(|view| check_operand(view, [q.rows.len; 2], q.dtype))
        }
        Op::SortColumns { source, keys, sorted } => {
            let shape = [source.rows.len, source.columns.len];
            check_operand(source, shape, dtype)
                .and(check_operand(sorted, shape, dtype))
                .and(check_contiguous(keys, [shape[1], 1], Dtype::F64))
        }
        Op::AllReduce(_) => Ok(()),
    }
}

fn check_codes(
    Codes { words, bit_count }: Codes,
    expr: &Expr,
    shape @ [rows, columns]: [usize; 2],
) -> Verified {
    require!([expr.rows.len, expr.columns.len] == shape, "its codes do not have the matrix's shape");
    require!(matches!(bit_count, 4 | 8), "its codes have {bit_count} bits; expected 4 or 8");
    check_contiguous(words, [rows, (columns * bit_count).div_ceil(64)], Dtype::I64)
}

fn check_expr(expr: &Expr, matrix_shape: [usize; 2]) -> Verified {
    // For each operand on the stack, whether it is a scalar.
    let mut stack = Vec::new();
    for op in &expr.code {
        if let ExprOp::Decode(codes) = *op {
            check_codes(codes, expr, matrix_shape)?;
        }
        let has_scalar_operands = stack.drain(stack.len() - op.get_arity()..).all(|is_scalar| is_scalar);
        require!(has_scalar_operands || *op != ExprOp::Binary(Binary::Pow), "`pow` takes scalars only");
        stack.push(if op.get_arity() == 0 { op.is_scalar_leaf() } else { has_scalar_operands });
        require!(stack.len() <= MAX_STACK_DEPTH, "its stack is deeper than {MAX_STACK_DEPTH}");
    }
    Ok(())
}

fn check_sink(expr: &Expr, sink: Sink, matrix_shape: [usize; 2]) -> Verified {
    let shape = [expr.rows.len, expr.columns.len];
    match sink {
        Sink::Store(target) => {
            let alias = expr.get_views().find(|view| view.array == target.array && *view != target);
            require!(alias.is_none(), "it reads its target's array through another view");
            check_operand(target, shape, target.dtype)?;
        }
        Sink::Encode(codes) => check_codes(codes, expr, matrix_shape)?,
        Sink::ApplyUpdate { .. } => {
            require!(shape == matrix_shape, "its shape is {shape:?}; expected {matrix_shape:?}");
        }
        Sink::ReduceSum(_) | Sink::RowAndColumnSums { .. } => {}
    }
    Ok(())
}

fn check_matmul(&MatMul { product, base, left, right, batch, .. }: &MatMul) -> Verified {
    require!(base.is_none() || batch.count == 1, "a batch of products has a base");
    require!(left.columns == right.rows, "the inner dimensions of {left} and {right} differ");
    require!(product.array != left.array && product.array != right.array, "its result overwrites a factor");
    let dims = [left.rows, right.columns];
    for result in base.into_iter().chain([product]) {
        require!([result.rows, result.columns] == dims, "{result} does not have the shape of the product");
        check_contiguous(result, dims.map(|dim| dim.len), left.dtype)?;
    }
    check_operand(right, [right.rows.len, right.columns.len], left.dtype)
}
