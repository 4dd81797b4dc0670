//! `rank=auto`: the largest rank at which a matrix's memory stays within limits that AdamW's state sets.
//!
//! The sizes come from the rule's program alone, so they are the same on every backend and processor. Saved states
//! depend on the result: see the table in `tests/python/core/test_auto_rank.py`.

use crate::ir::BufferAllocator;
use crate::ir::fusion::{self, StageKind};
use crate::ir::{MatrixShape, Op, Program};
use crate::options::{Rule, RuleConfig};
use crate::rules;

/// The limit on state plus scratch, in multiples of AdamW's state.
const MAX_MEMORY_RATIO: usize = 3;
/// Scratch that does not count toward that limit. The matrices that one thread steps share it.
const FIXED_SCRATCH_BYTES: usize = 256 << 10;
/// The longest short side of a product that is assumed to join a fused loop.
const MAX_THIN_SIDE: usize = 256;

/// The largest rank up to `rule_config.rank` at which an unsharded matrix's state is at most AdamW's, and its
/// state plus scratch at most [`MAX_MEMORY_RATIO`] times that. `None` if even rank 1 exceeds a limit.
///
/// For a rule that has no rank it is `rule_config.rank`, whatever the memory.
pub fn select_rank(rule_config: RuleConfig, matrix_shape: MatrixShape) -> Option<usize> {
    // `transport` can be changed between steps, so the rank must not depend on it.
    let build_program =
        |rank| rules::build_program(RuleConfig { rank, transport: true, ..rule_config }, matrix_shape);
    let flat = MatrixShape { rows: 1, columns: matrix_shape.rows * matrix_shape.columns, ..matrix_shape };
    let adamw_bytes =
        count_state_bytes(&rules::build_program(RuleConfig { rule: Rule::AdamW, ..rule_config }, flat));
    let is_within_limits = |program: &Program| {
        let state_bytes = count_state_bytes(program);
        state_bytes <= adamw_bytes
            && state_bytes + count_scratch_bytes(program)
                <= MAX_MEMORY_RATIO * adamw_bytes + FIXED_SCRATCH_BYTES
    };

    let largest = build_program(rule_config.rank);
    if is_within_limits(&largest) || build_program(1).ranks == largest.ranks {
        return Some(rule_config.rank);
    }
    // Memory grows with the rank.
    let ranks: Vec<usize> = (1..rule_config.rank).collect();
    let accepted_count = ranks.partition_point(|&rank| is_within_limits(&build_program(rank)));
    ranks[..accepted_count].last().copied()
}

fn count_state_bytes(program: &Program) -> usize {
    program.state.iter().map(|(_, index)| program.arrays[*index].bytes()).sum()
}

/// The reductions and the scratch arrays, where those that live at different times share memory.
fn count_scratch_bytes(program: &Program) -> usize {
    let stages = fusion::fuse_loops(program, |_, short_side| short_side <= MAX_THIN_SIDE);
    let mut allocator = BufferAllocator::new(program, stages.iter().enumerate());
    for (index, stage) in stages.iter().enumerate() {
        allocator.begin_stage(index, stage);
        // A pass over the weights packs the factors of one side. Other temporaries do not grow with the longer side.
        if let StageKind::Single(op_index) = stage.kind
            && let Op::Update(update) = &program.ops[op_index].1
        {
            let MatrixShape { rows, columns, compute_dtype, .. } = program.matrix_shape;
            let depth: usize = update.terms.iter().map(|(left, _)| left.columns.len).sum();
            allocator.allocate_temporary(rows.max(columns) * depth * compute_dtype.size());
        }
    }
    allocator.bytes + program.get_reduction_count() * size_of::<f64>()
}
