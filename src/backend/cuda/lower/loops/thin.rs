//! Loops over the thin matrices of a sweep, and over the vectors that have an element for each of their rows.

use super::{LoopSource, can_evaluate, can_forward, conflicts, is_dense_matrix, is_row_vector};
use crate::backend::cuda::abi::{Opcode, RANK_CHUNK};
use crate::backend::cuda::lower::builder::{Lowering, make_instruction};
use crate::dtype::Dtype;
use crate::ir::fusion::FusedOp;
use crate::ir::{Dim, ExprOp, Op, Program, Sink};

/// Shared memory holds this many right factors.
const MAX_PRODUCTS: usize = 2;

pub struct ThinLoop {
    /// Its index in `kernels/generated_thin_loops.cuh`.
    index: usize,
    source: LoopSource,
}

pub enum SweepPart<'a> {
    Interpreted(&'a FusedOp),
    Loop(ThinLoop),
}

/// A sweep's members in an equivalent order, with a loop in place of those for which one is compiled.
pub fn find_loops<'a>(program: &Program, members: &'a [FusedOp]) -> Vec<SweepPart<'a>> {
    let find_loop = |source: LoopSource| {
        let mut sources =
            include_str!("../../kernels/generated_thin_loops.cuh").split("struct ThinLoop").skip(1);
        Some(ThinLoop { index: sources.position(|known| known.contains(&source.text))?, source })
    };
    replace_loops(program, members.iter().collect(), &mut |source| find_loop(source))
}

/// Replaces the members of each loop for which `find_loop` has a result.
pub(super) fn replace_loops<'a>(
    program: &Program,
    members: Vec<&'a FusedOp>,
    find_loop: &mut impl FnMut(LoopSource) -> Option<ThinLoop>,
) -> Vec<SweepPart<'a>> {
    let mut shapes: Vec<[Dim; 2]> = Vec::new();
    for shape in members.iter().filter_map(|member| get_thin_shape(program, &program.ops[member.op].1)) {
        if !shapes.contains(&shape) {
            shapes.push(shape);
        }
    }
    let mut parts: Vec<SweepPart> = members.into_iter().map(SweepPart::Interpreted).collect();
    for shape in shapes {
        // Earlier loops stay in front, so this one can only take what follows them.
        let start =
            parts.iter().rposition(|part| matches!(part, SweepPart::Loop(_))).map_or(0, |last| last + 1);
        let remaining = parts[start..].iter().filter_map(|part| match part {
            SweepPart::Interpreted(member) => Some(*member),
            SweepPart::Loop(_) => None,
        });
        let [before, inside, after] = partition_members(program, remaining, shape);
        let ops: Vec<usize> = inside.iter().map(|member| member.op).collect();
        if !ops.is_empty()
            && let Some(found) = find_loop(LoopSource::generate_thin(program, &ops, shape.map(|dim| dim.len)))
        {
            let [before, after] =
                [before, after].map(|members| members.into_iter().map(SweepPart::Interpreted));
            parts.splice(start.., before.chain([SweepPart::Loop(found)]).chain(after));
        }
    }
    parts
}

/// The members that must precede the loop over matrices of `shape`, those that it takes, and the others.
fn partition_members<'a>(
    program: &Program,
    members: impl Iterator<Item = &'a FusedOp>,
    shape: [Dim; 2],
) -> [Vec<&'a FusedOp>; 3] {
    let get_op = |member: &FusedOp| &program.ops[member.op].1;
    let has_conflict =
        |members: &[&FusedOp], op: &Op| members.iter().any(|member| conflicts(get_op(member), op));
    let [mut outside, mut inside] = [Vec::new(), Vec::new()];
    // The members that depend on the loop but are not in it.
    let mut dependent = Vec::new();
    for member in members {
        let op = get_op(member);
        let follows_loop = has_conflict(&inside, op);
        // A vector that does not depend on the loop is left out, since a short one is not in the sweep at all.
        let is_candidate =
            get_thin_shape(program, op) == Some(shape) || follows_loop && is_vector_op(op, shape);
        let can_join = || match op {
            Op::MatMul(op) => {
                let writes_factor = |member: &&FusedOp| {
                    get_op(member)
                        .get_outputs()
                        .iter()
                        .any(|view| [op.left.array, op.right.array].contains(&view.array))
                };
                let product_count =
                    inside.iter().filter(|member| matches!(get_op(member), Op::MatMul(_))).count();
                product_count < MAX_PRODUCTS && !inside.iter().any(writes_factor)
            }
            _ => true,
        };
        if is_candidate
            && !has_conflict(&dependent, op)
            && can_join()
            && inside.iter().all(|earlier| can_forward(get_op(earlier), op, true))
        {
            inside.push(member);
            continue;
        }
        if follows_loop || has_conflict(&dependent, op) {
            dependent.push(member);
        }
        outside.push(member);
    }
    let mut before: Vec<&FusedOp> = Vec::new();
    let mut after = Vec::new();
    for member in outside.into_iter().rev() {
        let precedes = |later: &&FusedOp| later.op > member.op && conflicts(get_op(member), get_op(later));
        if inside.iter().chain(&before).any(precedes) {
            before.insert(0, member)
        } else {
            after.insert(0, member)
        }
    }
    [before, inside, after]
}

/// The shape of the matrices of an operation that a thin loop can take.
fn get_thin_shape(program: &Program, op: &Op) -> Option<[Dim; 2]> {
    let dims = match op {
        Op::Elementwise(expr, _) => [expr.rows, expr.columns],
        Op::MatMul(op) => [op.product.rows, op.product.columns],
        _ => return None,
    };
    let shape @ [rows, columns] = dims.map(|dim| dim.len);
    let is_supported = match op {
        Op::Elementwise(expr, sink) => {
            let reads_full_size_data =
                expr.code.iter().any(|op| matches!(op, ExprOp::Gradient | ExprOp::Decode(_)));
            let is_sink_supported = match *sink {
                Sink::Store(target) => is_dense_matrix(target, shape),
                Sink::ReduceSum(_) | Sink::RowAndColumnSums { .. } => true,
                Sink::Encode(_) | Sink::ApplyUpdate { .. } => false,
            };
            can_evaluate(expr, shape) && !reads_full_size_data && is_sink_supported
        }
        Op::MatMul(op) => {
            op.base.into_iter().chain([op.product, op.left]).all(|view| is_dense_matrix(view, shape))
        }
        _ => false,
    };
    let is_thin = rows > RANK_CHUNK && (1..=RANK_CHUNK).contains(&columns) && columns.is_multiple_of(4);
    (is_supported && is_thin && program.matrix_shape.compute_dtype == Dtype::F32).then_some(dims)
}

fn is_vector_op(op: &Op, shape: [Dim; 2]) -> bool {
    let Op::Elementwise(expr, sink) = op else { return false };
    [expr.rows, expr.columns] == [shape[0], Dim::ONE]
        && can_evaluate(expr, shape.map(|dim| dim.len))
        && match *sink {
            Sink::Store(target) => is_row_vector(target),
            _ => matches!(sink, Sink::ReduceSum(_)),
        }
}

impl Lowering<'_> {
    pub fn push_thin_loop(&mut self, ThinLoop { index, source }: &ThinLoop) {
        let [rows, columns] = source.shape;
        let task_count = self.extend_pass();
        self.push_loop(
            make_instruction(Opcode::Loop, Dtype::F32, [rows, columns, *index]),
            source,
            [task_count, 1],
        );
    }
}
