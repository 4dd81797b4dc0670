//! Loop fusion: groups a program's operations into stages.
//!
//! Elementwise operations and thin products that share a long side form a fused loop. A backend can split that side
//! into ranges, and take each range through all the operations without waiting for the other ranges.

use super::{Codes, Condition, MatMul, Op, Program, Sink, View};

#[derive(Clone, Copy)]
pub struct FusedOp {
    /// Index in [`Program::ops`].
    pub op: usize,
    /// The result that is a sum over all the loop's rows.
    pub sum: Option<View>,
}

pub enum StageKind {
    FusedLoop {
        len: usize,
        members: Vec<FusedOp>,
    },
    /// The index of an operation that runs by itself.
    Single(usize),
}

/// The work between two barriers of the tasks on a matrix.
pub struct Stage {
    pub condition: Condition,
    pub kind: StageKind,
    pub accesses: Vec<ArrayAccess>,
}

#[derive(Clone, Copy)]
pub struct ArrayAccess {
    pub array: usize,
    pub writes: bool,
    /// Whether each row of the loop touches only the same row of the array.
    pub by_row: bool,
}

/// Whether a product can join a fused loop, given the longer of its two short sides.
pub type IsThin = fn(&MatMul, usize) -> bool;

/// How an operation divides along its long side.
pub struct LoopShape {
    pub len: usize,
    /// The operands of which each row of the loop touches only the same row.
    pub by_row: Vec<View>,
    pub sum: Option<View>,
}

/// `None` for an operation that cannot join a fused loop.
pub fn get_loop_shape(op: &Op, is_thin: IsThin) -> Option<LoopShape> {
    match op {
        Op::Elementwise(expr, sink) => {
            let (stored, sum) = match *sink {
                Sink::Store(target) | Sink::Encode(Codes { words: target, .. }) => (Some(target), None),
                Sink::RowAndColumnSums { rows, columns } => (rows, Some(columns)),
                Sink::ReduceSum(sum) | Sink::ApplyUpdate { squared_norm: sum, .. } => (None, Some(sum)),
            };
            let by_row = expr.get_views().filter(|view| view.rows == expr.rows).chain(stored).collect();
            Some(LoopShape { len: expr.rows.len, by_row, sum })
        }
        Op::MatMul(op) if op.batch.count == 1 => {
            let [rows, columns, depth] = [op.left.rows, op.right.columns, op.left.columns];
            let sums_along_long_side = op.base.is_none()
                && op.product.row_stride == columns.len
                && (depth.is_sharded() || !rows.is_sharded() && depth.len > rows.len);
            if sums_along_long_side {
                let shape =
                    LoopShape { len: depth.len, by_row: vec![op.left.t(), op.right], sum: Some(op.product) };
                is_thin(op, columns.len.max(rows.len)).then_some(shape)
            } else {
                let by_row = [op.left, op.product].into_iter().chain(op.base).collect();
                is_thin(op, columns.len.max(depth.len)).then_some(LoopShape {
                    len: rows.len,
                    by_row,
                    sum: None,
                })
            }
        }
        _ => None,
    }
}

pub fn list_accesses(program: &Program, op: &Op, shape: Option<&LoopShape>) -> Vec<ArrayAccess> {
    let follows_rows = |view: &&View| {
        let array = program.arrays[view.array];
        view.rows.len == array.rows.len && view.row_stride == array.columns.len && view.column_stride == 1
    };
    let mut by_row: Vec<View> =
        shape.iter().flat_map(|shape| &shape.by_row).filter(follows_rows).copied().collect();
    let inputs = op.get_inputs().into_iter().map(|view| (view.array, false));
    let outputs = op.get_outputs().into_iter().map(|view| (view.array, true));
    // An array may be read both ways, as in A·A, so each element of `by_row` is matched with one access.
    let mut match_access = |array| by_row.extract_if(.., |view| view.array == array).next().is_some();
    inputs
        .chain(outputs)
        .map(|(array, writes)| ArrayAccess { array, writes, by_row: match_access(array) })
        .collect()
}

pub fn fuse_loops(program: &Program, is_thin: IsThin) -> Vec<Stage> {
    let mut stages: Vec<Stage> = Vec::new();
    for (index, &(condition, ref op)) in program.ops.iter().enumerate() {
        let shape = get_loop_shape(op, is_thin);
        let accesses = list_accesses(program, op, shape.as_ref());
        let Some(LoopShape { len, sum, .. }) = shape else {
            stages.push(Stage { condition, kind: StageKind::Single(index), accesses });
            continue;
        };
        let member = FusedOp { op: index, sum };
        if let Some(stage) = find_joinable_loop(&mut stages, condition, len, &accesses)
            && let StageKind::FusedLoop { members, .. } = &mut stage.kind
        {
            members.push(member);
            stage.accesses.extend(accesses);
        } else {
            stages.push(Stage {
                condition,
                kind: StageKind::FusedLoop { len, members: vec![member] },
                accesses,
            });
        }
    }
    stages
}

/// The latest loop of `loop_len` rows that an operation can reach without passing a dependency.
fn find_joinable_loop<'a>(
    stages: &'a mut [Stage],
    condition: Condition,
    loop_len: usize,
    accesses: &[ArrayAccess],
) -> Option<&'a mut Stage> {
    for stage in stages.iter_mut().rev().take_while(|stage| stage.condition == condition) {
        let pairs = stage.accesses.iter().flat_map(|old| accesses.iter().map(move |new| (old, new)));
        let mut conflicts = pairs.filter(|(old, new)| old.array == new.array && (old.writes || new.writes));
        let has_same_len = matches!(stage.kind, StageKind::FusedLoop { len, .. } if len == loop_len);
        if has_same_len && conflicts.clone().all(|(old, new)| old.by_row && new.by_row) {
            return Some(stage);
        }
        if conflicts.next().is_some() {
            break;
        }
    }
    None
}
