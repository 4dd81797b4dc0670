//! Loops over wide matrices. Each is a kernel, and takes consecutive operations of a program.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{LoopOperand, LoopSource, can_evaluate, can_forward, is_dense_matrix};
use crate::backend::cuda::abi::{Instruction, LOOP_TILE, Opcode, RANK_CHUNK};
use crate::backend::cuda::driver::{Kernel, list_loop_sources};
use crate::backend::cuda::lower::builder::{Lowering, Target, make_instruction};
use crate::backend::cuda::lower::schedule::MAX_THIN_SIDE;
use crate::backend::cuda::lower::tiles::{TileLimits, Tiling};
use crate::dtype::Dtype;
use crate::ir::fusion::ArrayAccess;
use crate::ir::{Condition, Op, Program, Sink, View};

const TILES: TileLimits = TileLimits { max_size: [LOOP_TILE; 2], multiple: [16, 32] };
/// A lane takes this many consecutive columns.
const COLUMN_MULTIPLE: usize = 8;

pub struct WideLoop {
    /// Indices in [`Program::ops`].
    pub ops: Range<usize>,
    kernel: Kernel,
    source: LoopSource,
}

/// Each loop of a program, by the index of its first operation.
pub type WideLoops = BTreeMap<usize, WideLoop>;

impl WideLoop {
    pub fn list_accesses(&self) -> Vec<ArrayAccess> {
        let convert = |operand: &LoopOperand| {
            use LoopOperand::*;
            let (Input(view) | Output(view) | Sum(view) | RowSums(view) | ColumnSums(view)) = *operand;
            ArrayAccess { array: view.array, writes: !matches!(operand, Input(_)), by_row: false }
        };
        self.source.operands.iter().map(convert).collect()
    }
}

/// Covers each run of operations with the longest loops that have a kernel.
pub fn find_loops(program: &Program, target: Target) -> WideLoops {
    let mut loops = WideLoops::new();
    for (mut run, shape) in list_runs(program) {
        while !run.is_empty() {
            let longest = run.clone().rev().find_map(|last| {
                let ops = run.start..last + 1;
                let source = LoopSource::generate_wide(program, ops.clone(), shape, target);
                let index = list_loop_sources().position(|known| known.contains(&source.text))?;
                Some(WideLoop { ops, kernel: Kernel::Loop(index), source })
            });
            run.start += longest.as_ref().map_or(1, |found| found.ops.len());
            loops.extend(longest.map(|found| (found.ops.start, found)));
        }
    }
    loops
}

/// Each longest run of operations that one loop could take, with its shape.
pub(super) fn list_runs(program: &Program) -> Vec<(Range<usize>, [usize; 2])> {
    let mut runs: Vec<(Range<usize>, [usize; 2])> = Vec::new();
    for (index, (condition, op)) in program.ops.iter().enumerate() {
        let is_ordinary = matches!(condition, Condition::Always | Condition::Later);
        let Some(shape) = get_loop_shape(program, op).filter(|_| is_ordinary) else { continue };
        let can_follow = |(earlier_condition, earlier): &(Condition, Op)| {
            earlier_condition == condition && can_share_loop(earlier, op)
        };
        match runs.last_mut() {
            Some((ops, run_shape))
                if (ops.end, *run_shape) == (index, shape)
                    && program.ops[ops.clone()].iter().all(can_follow) =>
            {
                ops.end += 1
            }
            _ => runs.push((index..index + 1, shape)),
        }
    }
    runs
}

/// `None` for an operation that no loop can take.
fn get_loop_shape(program: &Program, op: &Op) -> Option<[usize; 2]> {
    let shape @ [rows, columns] = match op {
        Op::Elementwise(expr, _) => [expr.rows.len, expr.columns.len],
        Op::MatMul(op) => [op.product.rows.len, op.product.columns.len],
        _ => return None,
    };
    let is_supported = match op {
        Op::Elementwise(expr, sink) => {
            can_evaluate(expr, shape) && !matches!(*sink, Sink::Store(view) if !is_dense_matrix(view, shape))
        }
        Op::MatMul(op) => {
            let is_factor =
                |view: View| view.column_stride == 1 && program.arrays[view.array].dtype == Dtype::F32;
            (op.batch.count == 1 && op.left.columns.len <= RANK_CHUNK)
                && (is_factor(op.left) && is_factor(op.right.t()))
                && op.base.into_iter().chain([op.product]).all(|view| is_dense_matrix(view, shape))
        }
        _ => false,
    };
    let is_large =
        rows >= TILES.multiple[0] && columns > MAX_THIN_SIDE && columns.is_multiple_of(COLUMN_MULTIPLE);
    (is_supported && is_large && program.matrix_shape.compute_dtype == Dtype::F32).then_some(shape)
}

/// Shared memory has room for one product, and for the row sums of one operation.
fn can_share_loop(earlier: &Op, later: &Op) -> bool {
    let both = |predicate: fn(&Op) -> bool| predicate(earlier) && predicate(later);
    can_forward(earlier, later, false)
        && !(both(|op| matches!(op, Op::MatMul(_)))
            || both(|op| matches!(op, Op::Elementwise(_, Sink::RowAndColumnSums { .. }))))
}

impl Lowering<'_> {
    pub fn lower_wide_loop(&mut self, WideLoop { kernel, source, .. }: &WideLoop) {
        let [rows, columns] = source.shape;
        let tiling = Tiling::new(source.shape, TILES, self.target.multiprocessor_count);
        let instruction = Instruction {
            tile: tiling.tile.map(|len| len as u32),
            scalar: source.decays.into(),
            ..make_instruction(Opcode::Loop, Dtype::F32, [rows, columns, source.product_depth])
        };
        self.begin_launch(*kernel, tiling.get_task_count());
        self.push_loop(instruction, source, tiling.counts);
    }
}
