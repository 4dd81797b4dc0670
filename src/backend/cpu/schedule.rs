//! A program's stages, as the CPU runs them.

use std::sync::Arc;

use super::context::MatrixContext;
use super::ops::fused_loop::{self, FusedLoop};
use super::ops::{eigen, fused_update, matmul, norms, project, qr, sort_columns, update};
use crate::ir::BufferAllocator;
use crate::ir::fusion;
use crate::ir::{AllReduce, Condition, Op, Program};
use crate::linalg::simd::with_real;
use crate::memory::ALIGN;

enum StageTask {
    FusedLoop(FusedLoop),
    /// The index of an operation that runs by itself.
    Single(usize),
}

/// Work that ends with a join of its tasks.
struct ScheduledStage {
    condition: Condition,
    task: StageTask,
    /// The offset and size of its temporaries in the scratch.
    offset: usize,
    bytes: usize,
}

pub struct Schedule {
    pub program: Arc<Program>,
    stages: Vec<ScheduledStage>,
    /// The offset of each scratch array.
    pub offsets: Vec<usize>,
    /// Scratch for one matrix.
    pub bytes: usize,
}

impl Schedule {
    pub fn new(program: Arc<Program>) -> Self {
        let fused_stages =
            fusion::fuse_loops(&program, |_, short_side| short_side <= fused_loop::MAX_THIN_LEN);
        let mut allocator = BufferAllocator::new(&program, fused_stages.iter().enumerate());
        let stages = fused_stages.iter().enumerate().map(|(index, stage)| {
            allocator.begin_stage(index, stage);
            let task = match stage.kind {
                fusion::StageKind::FusedLoop { len, ref members } => {
                    StageTask::FusedLoop(FusedLoop::new(len, members))
                }
                fusion::StageKind::Single(index) => StageTask::Single(index),
            };
            let bytes = count_temporary_bytes(&program, &task);
            ScheduledStage {
                condition: stage.condition,
                offset: allocator.allocate_temporary(bytes),
                bytes,
                task,
            }
        });
        let stages = stages.collect();
        let bytes = allocator.bytes.max(norms::count_scratch_bytes(&program).next_multiple_of(ALIGN));
        Self { offsets: allocator.offsets, bytes, stages, program }
    }

    /// The stages that this step runs, each with its all-reduce, if it is one.
    fn iter_active_stages<'a>(
        &'a self,
        context: &MatrixContext,
    ) -> impl Iterator<Item = (&'a ScheduledStage, Option<&'a AllReduce>)> + use<'a> {
        let is_first_step = context.step_number == 1;
        let should_refresh = context.should_refresh;
        self.stages.iter().filter(move |stage| stage.condition.is_met(is_first_step, should_refresh)).map(
            |stage| match stage.task {
                StageTask::Single(index) if let Op::AllReduce(op) = &self.program.ops[index].1 => {
                    (stage, Some(op))
                }
                _ => (stage, None),
            },
        )
    }

    /// The all-reduce that ends a round. `None` for the last round, and any later one.
    pub fn find_all_reduce(&self, context: &MatrixContext, round: usize) -> Option<&AllReduce> {
        self.iter_active_stages(context).filter_map(|(_, sum)| sum).nth(round)
    }

    /// Runs the stages between two all-reduces. An unsharded matrix has none, so round 0 is its step.
    pub fn run(&self, context: &MatrixContext, round: usize) {
        let mut stage_round = 0;
        for (stage, sum) in self.iter_active_stages(context) {
            if sum.is_some() {
                stage_round += 1;
            } else if stage_round == round {
                run_stage(context, stage);
            }
        }
    }
}

fn count_temporary_bytes(program: &Program, task: &StageTask) -> usize {
    let matrix_shape = &program.matrix_shape;
    match task {
        StageTask::FusedLoop(fused_loop) => fused_loop.count_scratch_bytes(),
        StageTask::Single(index) => match &program.ops[*index].1 {
            Op::Project(op) => project::count_scratch_bytes(op, matrix_shape),
            Op::Update(op) => update::count_scratch_bytes(op, matrix_shape),
            Op::FusedUpdate(_) => fused_update::count_scratch_bytes(matrix_shape),
            Op::Eigen { vectors, .. } => with_real!(vectors.dtype, eigen::count_scratch_bytes(vectors)),
            Op::Qr { q, .. } => with_real!(q.dtype, qr::count_scratch_bytes(q.rows.len)),
            Op::SortColumns { keys, .. } => sort_columns::count_scratch_bytes(keys),
            Op::Elementwise(..) | Op::MatMul(_) | Op::AllReduce(_) => 0,
        },
    }
}

fn run_stage(context: &MatrixContext, stage: &ScheduledStage) {
    let compute_dtype = context.program.matrix_shape.compute_dtype;
    // SAFETY: the allocator reserved this range of the scratch for this stage alone.
    let scratch =
        unsafe { std::slice::from_raw_parts_mut(context.scratch.add(stage.offset).cast(), stage.bytes) };
    match &stage.task {
        StageTask::FusedLoop(fused_loop) => fused_loop.run(context, scratch),
        StageTask::Single(index) => match &context.program.ops[*index].1 {
            Op::Project(op) => with_real!(compute_dtype, project::run(context, op, scratch)),
            Op::Update(op) => with_real!(compute_dtype, update::run(context, op, scratch)),
            Op::FusedUpdate(op) => with_real!(compute_dtype, fused_update::run(context, op, scratch)),
            Op::MatMul(op) => with_real!(op.product.dtype, matmul::run(context, op)),
            Op::Eigen { matrix, values, vectors } => {
                with_real!(vectors.dtype, eigen::run(context, [matrix, values, vectors], scratch))
            }
            Op::Qr { matrix, q } => with_real!(q.dtype, qr::run(context, matrix, q, scratch)),
            Op::SortColumns { source, keys, sorted } => {
                with_real!(compute_dtype, sort_columns::run(context, [source, keys, sorted], scratch))
            }
            Op::Elementwise(..) | Op::AllReduce(_) => {
                unreachable!("`Elementwise` runs in a fused loop, and `AllReduce` between rounds")
            }
        },
    }
}
