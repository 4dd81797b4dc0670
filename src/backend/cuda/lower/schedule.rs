//! Orders a program's operations so that they need few launches.
//!
//! A launch costs far more than a barrier within a block. So the operations whose inputs are ready run in rounds:
//! first all that one block can do alone, then all sweeps at once, and a full-size pass or a factorization only when
//! nothing else is ready. The two sides of a matrix then advance together.

use std::ops::{Add, Range};

use super::gemm::uses_f16;
use super::loops::wide::WideLoops;
use crate::backend::cuda::abi::{MAX_EIGEN_ORDER, MAX_EXPR_INSTRUCTIONS, MAX_INSTRUCTIONS, MAX_OPERANDS};
use crate::ir::fusion::{self, ArrayAccess, FusedOp, IsThin, LoopShape, Stage, StageKind};
use crate::ir::{Condition, Op, Program, Sink};

/// The longest short side of a product that a sweep takes on every step. cuBLAS gets the others.
pub const MAX_THIN_SIDE: usize = 128;

/// Stages that do not depend on each other.
pub type StageGroup = Vec<Stage>;

/// An upper bound on the table entries of some operations.
#[derive(Clone, Copy, Default)]
pub struct TableUsage {
    pub instructions: usize,
    pub operands: usize,
    pub expr_instructions: usize,
}

impl TableUsage {
    pub fn of(op: &Op) -> Self {
        match op {
            // Its uniforms may take an instruction, and each takes instructions for its bounds and its use.
            Op::Elementwise(expr, _) => Self {
                instructions: 2,
                operands: expr.get_views().count() + 2,
                expr_instructions: 2 * expr.code.len() + 3,
            },
            _ => Self { instructions: 1, operands: 4, expr_instructions: 0 },
        }
    }

    pub fn fits(self) -> bool {
        self.instructions <= MAX_INSTRUCTIONS
            && self.operands <= MAX_OPERANDS
            && self.expr_instructions <= MAX_EXPR_INSTRUCTIONS
    }
}

impl Add for TableUsage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            instructions: self.instructions + other.instructions,
            operands: self.operands + other.operands,
            expr_instructions: self.expr_instructions + other.expr_instructions,
        }
    }
}

/// The rows that one task takes of a matrix with `column_count` columns.
pub fn get_rows_per_task(column_count: usize) -> usize {
    match column_count {
        0..=1 => 1024,
        // A block takes about 6 µs to load its tables, and a large matrix has blocks to spare.
        2048.. => 32,
        _ => (16384 / column_count).clamp(16, 256).next_multiple_of(8),
    }
}

/// The same for an operation of a sweep.
pub fn get_op_rows_per_task(op: &Op) -> usize {
    match op {
        Op::Elementwise(expr, _) => get_rows_per_task(expr.columns.len),
        Op::MatMul(op) => get_rows_per_task(op.right.columns.len.max(32)).next_multiple_of(32),
        _ => unreachable!("a sweep holds expressions and products"),
    }
}

struct Node {
    /// `None` if it cannot be part of a sweep.
    shape: Option<LoopShape>,
    uses: Vec<ArrayAccess>,
    /// The operations that must come first, each with whether it may be earlier in the same sweep.
    dependencies: Vec<(usize, bool)>,
    is_scheduled: bool,
}

struct Scheduler<'a> {
    program: &'a Program,
    /// By index in [`Program::ops`].
    nodes: Vec<Node>,
    phases: Vec<StageGroup>,
}

/// A loop is scheduled as its first operation.
pub fn schedule(program: &Program, loops: &WideLoops) -> Vec<StageGroup> {
    let mut scheduler = Scheduler { program, nodes: build_graph(program, loops), phases: Vec::new() };
    let mut first = 0;
    for segment in program.ops.chunk_by(|(a, _), (b, _)| a == b) {
        let ops = first..first + segment.len();
        loop {
            scheduler.schedule_single_block(ops.clone());
            if !scheduler.schedule_sweeps(ops.clone()) && !scheduler.schedule_singles(ops.clone()) {
                break;
            }
        }
        first = ops.end;
    }
    scheduler.phases
}

fn build_graph(program: &Program, loops: &WideLoops) -> Vec<Node> {
    let mut nodes: Vec<Node> = Vec::new();
    let mut uses_by_array: Vec<Vec<(usize, ArrayAccess)>> = vec![Vec::new(); program.arrays.len()];
    let mut last_all_reduce = None;
    for (index, (condition, op)) in program.ops.iter().enumerate() {
        // The host cannot retract a call to cuBLAS, so it would have to wait to learn whether a rare one is due.
        let is_thin: IsThin = match condition {
            Condition::Always | Condition::Later => |_, short_side| short_side <= MAX_THIN_SIDE,
            _ => |_, short_side| short_side <= MAX_EIGEN_ORDER,
        };
        let enclosing_loop = loops.values().find(|generated| generated.ops.contains(&index));
        let is_sweepable = enclosing_loop.is_none() && !matches!(op, Op::MatMul(op) if uses_f16(program, op));
        let shape = fusion::get_loop_shape(op, is_thin).filter(|_| is_sweepable);
        let is_scheduled = enclosing_loop.is_some_and(|generated| generated.ops.start != index);
        let uses = match enclosing_loop {
            Some(_) if is_scheduled => Vec::new(),
            Some(generated) => generated.list_accesses(),
            None => fusion::list_accesses(program, op, shape.as_ref()),
        };
        let mut dependencies = Vec::new();
        for new in &uses {
            let conflicts = uses_by_array[new.array].iter().filter(|(_, old)| old.writes || new.writes);
            dependencies.extend(conflicts.map(|&(other, old)| (other, old.by_row && new.by_row)));
        }
        // Nothing moves across an all-reduce. Every process then reaches them in the same order, and a rule that divides
        // a sum to bound its scratch keeps that bound.
        dependencies.extend(last_all_reduce.map(|other| (other, false)));
        if matches!(op, Op::AllReduce(_)) {
            dependencies
                .extend((last_all_reduce.replace(index).unwrap_or(0)..index).map(|other| (other, false)));
        }
        uses.iter().for_each(|&used| uses_by_array[used.array].push((index, used)));
        nodes.push(Node { shape, uses, dependencies, is_scheduled });
    }
    nodes
}

impl Scheduler<'_> {
    fn get_op(&self, index: usize) -> &Op {
        &self.program.ops[index].1
    }

    /// Whether the operation can run after all that is scheduled, and in a sweep after `members`.
    fn is_ready(&self, index: usize, members: &[usize]) -> bool {
        let node = &self.nodes[index];
        let is_met = |&(other, by_row): &(usize, bool)| {
            self.nodes[other].is_scheduled || by_row && members.contains(&other)
        };
        !node.is_scheduled && node.dependencies.iter().all(is_met)
    }

    fn has_capacity(&self, members: &[usize], index: usize) -> bool {
        let usages = members.iter().map(|&member| TableUsage::of(self.get_op(member)));
        members.is_empty() || usages.fold(TableUsage::of(self.get_op(index)), Add::add).fits()
    }

    fn make_stage(&mut self, ops: &[usize]) -> Stage {
        let make_member =
            |&op: &usize| FusedOp { op, sum: self.nodes[op].shape.as_ref().and_then(|shape| shape.sum) };
        let kind = match &self.nodes[ops[0]].shape {
            Some(shape) => {
                StageKind::FusedLoop { len: shape.len, members: ops.iter().map(make_member).collect() }
            }
            None => StageKind::Single(ops[0]),
        };
        ops.iter().for_each(|&op| self.nodes[op].is_scheduled = true);
        let uses = ops.iter().flat_map(|&op| self.nodes[op].uses.iter().copied()).collect();
        Stage { condition: self.program.ops[ops[0]].0, kind, accesses: uses }
    }

    /// Gives the operations that have one task a phase each, which the lowering joins into one pass. Consecutive
    /// expressions of one shape share a stage, so that they can be fused.
    fn schedule_single_block(&mut self, ops: Range<usize>) {
        let mut run: Vec<usize> = Vec::new();
        for index in ops {
            let op = self.get_op(index);
            let node = &self.nodes[index];
            let is_small = node.shape.as_ref().is_some_and(|shape| shape.len <= get_op_rows_per_task(op));
            let is_met = |(other, _): &(usize, bool)| self.nodes[*other].is_scheduled || run.contains(other);
            if node.is_scheduled || !is_small || !node.dependencies.iter().all(is_met) {
                continue;
            }
            let continues_run = run.last().is_some_and(|&last| match (self.get_op(last), op) {
                (Op::Elementwise(old, Sink::Store(_)), Op::Elementwise(new, _)) => {
                    (old.rows, old.columns) == (new.rows, new.columns)
                }
                _ => false,
            });
            // A scalar that the run stores through a view, such as a diagonal, cannot be a uniform of the same stage.
            let reads_stored_scalar = matches!(op, Op::Elementwise(expr, _) if expr.rows.len * expr.columns.len > 1
            && expr.get_views().filter(|view| view.is_scalar()).any(|scalar| {
                run.iter().flat_map(|&other| &self.nodes[other].uses).any(|used| used.writes && used.array == scalar.array)
            }));
            if !continues_run || reads_stored_scalar || !self.has_capacity(&run, index) {
                self.end_run(&mut run);
            }
            run.push(index);
        }
        self.end_run(&mut run);
    }

    fn end_run(&mut self, run: &mut Vec<usize>) {
        if !run.is_empty() {
            let stage = self.make_stage(&std::mem::take(run));
            self.phases.push(vec![stage]);
        }
    }

    /// Adds a phase with one sweep for each length. Returns false if no operation is ready.
    fn schedule_sweeps(&mut self, ops: Range<usize>) -> bool {
        let mut sweeps: Vec<(usize, Vec<usize>)> = Vec::new();
        for index in ops {
            let Some(shape) = &self.nodes[index].shape else { continue };
            let position = sweeps.iter().position(|(len, _)| *len == shape.len);
            let members = position.map_or(&[][..], |position| &sweeps[position].1);
            if self.is_ready(index, members) && self.has_capacity(members, index) {
                match position {
                    Some(position) => sweeps[position].1.push(index),
                    None => sweeps.push((shape.len, vec![index])),
                }
            }
        }
        let phase = sweeps.iter().map(|(_, members)| self.make_stage(members)).collect();
        self.add_phase(phase)
    }

    /// Adds a phase with the first operation that is ready or, if that is a small eigenproblem, with all such.
    fn schedule_singles(&mut self, ops: Range<usize>) -> bool {
        let is_small_eigenproblem = |&index: &usize| matches!(self.get_op(index), Op::Eigen { matrix, .. } if matrix.rows.len <= MAX_EIGEN_ORDER);
        let mut ready: Vec<usize> = ops.filter(|&index| self.is_ready(index, &[])).collect();
        if ready.first().is_some_and(is_small_eigenproblem) {
            ready.retain(is_small_eigenproblem);
        } else {
            ready.truncate(1);
        }
        let phase = ready.iter().map(|&index| self.make_stage(&[index])).collect();
        self.add_phase(phase)
    }

    fn add_phase(&mut self, phase: StageGroup) -> bool {
        let has_work = !phase.is_empty();
        self.phases.extend(has_work.then_some(phase));
        has_work
    }
}
