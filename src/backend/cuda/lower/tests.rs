use std::sync::Arc;

use super::executable::{Executable, PassKind, RARE_CONDITIONS, get_condition_bit};
use super::loops::wide::WideLoops;
use super::schedule::schedule;
use super::tiles::{TileLimits, Tiling};
use super::{Target, lower};
use crate::backend::cuda::driver::Kernel;
use crate::dtype::Dtype;
use crate::ir::Sharding;
use crate::ir::fusion;
use crate::ir::{Condition, MatrixShape, Op, Program};
use crate::options::{OptionOverrides, Scope};
use crate::rules;
use crate::tensor::Split;

pub const H100: Target = Target { tf32: true, multiprocessor_count: 132 };
const RULES: [&str; 7] = ["clean", "clean-core", "adamw", "sgd", "muon", "soap", "stiefel"];

pub fn build_program(options: &str, [rows, columns]: [usize; 2], row_split: Option<Split>) -> Arc<Program> {
    let rule_config = OptionOverrides::default().with(options, &[Scope::Group]).unwrap().group().rule_config;
    Arc::new(rules::build_program(
        rule_config,
        MatrixShape {
            rows,
            columns,
            sharding: Sharding { splits: [row_split, None], ..Sharding::default() },
            compute_dtype: Dtype::F32,
        },
    ))
}

/// The kernel and the block count of each launch for one matrix.
fn list_launches(executable: &Executable, condition: Condition) -> Vec<(Kernel, usize)> {
    let mut launches: Vec<(Kernel, usize)> = Vec::new();
    for pass in executable.passes.iter().filter(|pass| pass.conditions == get_condition_bit(condition)) {
        if let PassKind::Launch { kernel, task_count, .. } = pass.kind {
            let joined = launches.pop_if(|_| pass.is_concurrent).map_or(0, |(_, blocks)| blocks);
            launches.push((kernel, joined + task_count));
        }
    }
    launches
}

/// Each scheduled operation, with its phase and its stage in that phase.
fn list_ops(program: &Program) -> Vec<(usize, usize, usize)> {
    let mut ops = Vec::new();
    for (phase, stages) in schedule(program, &WideLoops::new()).iter().enumerate() {
        for (position, stage) in stages.iter().enumerate() {
            match &stage.kind {
                fusion::StageKind::Single(op) => ops.push((*op, phase, position)),
                fusion::StageKind::FusedLoop { members, .. } => {
                    ops.extend(members.iter().map(|member| (member.op, phase, position)))
                }
            }
        }
    }
    ops
}

#[test]
fn the_schedule_keeps_every_dependency() {
    for rule in RULES {
        for shape in [[5, 3], [32, 32], [300, 20], [700, 700], [2000, 5000]] {
            let program = build_program(&format!("rule={rule}"), shape, None);
            let ops = list_ops(&program);
            let mut indices: Vec<usize> = ops.iter().map(|&(op, ..)| op).collect();
            indices.sort_unstable();
            assert!(indices.into_iter().eq(0..program.ops.len()));

            let operands: Vec<_> =
                program.ops.iter().map(|(_, op)| (op.get_inputs(), op.get_outputs())).collect();
            let writes_to = |writer: usize, user: usize| {
                let (reads, writes) = &operands[user];
                operands[writer]
                    .1
                    .iter()
                    .any(|written| reads.iter().chain(writes).any(|used| used.array == written.array))
            };
            for (position, &(earlier, phase, stage)) in ops.iter().enumerate() {
                for &(later, later_phase, later_stage) in &ops[position + 1..] {
                    if writes_to(earlier, later) || writes_to(later, earlier) {
                        assert!(
                            earlier < later && (phase < later_phase || stage == later_stage),
                            "{rule} {shape:?}"
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn shards_of_any_height_reach_their_all_reduces_in_program_order() {
    for rows in [0, 1, 40, 3000] {
        let program = build_program("rule=clean", [rows, 500], Some(Split { global_len: 4000, offset: 7 }));
        let is_all_reduce = |op: &usize| matches!(program.ops[*op].1, Op::AllReduce(_));
        let order: Vec<usize> =
            list_ops(&program).into_iter().map(|(op, ..)| op).filter(is_all_reduce).collect();
        assert!(order.len() > 1 && order.is_sorted());
    }
}

#[test]
fn the_two_sides_of_a_refresh_solve_their_eigenproblems_together() {
    for shape in [[768, 768], [5632, 2048], [64, 576]] {
        let launches =
            list_launches(&lower(&build_program("rule=clean", shape, None), H100), Condition::Refresh);
        let solves: Vec<_> = launches.into_iter().filter(|(kernel, _)| *kernel == Kernel::Eigen).collect();
        assert_eq!(solves, [(Kernel::Eigen, 2); 4]);
    }
}

#[test]
fn clean_up_to_rank_256_calls_no_library_on_a_rare_step() {
    let get_rare_calls = |rank: usize| {
        lower(&build_program(&format!("rule=clean rank={rank}"), [2048, 5632], None), H100).library_conditions
            & RARE_CONDITIONS
    };
    assert_eq!([32, 65, 129, 256].map(get_rare_calls), [0; 4]);
    assert_ne!(get_rare_calls(257), 0);
}

#[test]
fn tiles_cover_any_shape_and_give_a_mid_sized_matrix_several_blocks() {
    let limits = TileLimits { max_size: [1024, 512], multiple: [16, 64] };
    for shape in [[0, 9], [1, 1], [768, 768], [50257, 768], [3, 100_003], [8192, 8192]] {
        let Tiling { tile, counts } = Tiling::new(shape, limits, 132);
        for side in 0..2 {
            assert!(tile[side] <= limits.max_size[side] && tile[side].is_multiple_of(limits.multiple[side]));
            assert!(
                ((counts[side] - 1) * tile[side]..counts[side] * tile[side])
                    .contains(&shape[side].saturating_sub(1))
            );
        }
    }
    assert_eq!(
        [132, 32].map(|multiprocessors| Tiling::new([768, 768], limits, multiprocessors).get_task_count()),
        [8, 2]
    );
}
