//! Turns a program's stages into a [`Executable`].
//!
//! Work is cut into tasks by shape and device alone. A task writes its own part of a sum, and a later pass adds the
//! parts in order, so there are no atomics and the bits do not depend on the device's scheduling.

mod builder;
mod dense;
mod executable;
mod expression;
mod gemm;
mod loops;
mod passes;
mod schedule;
mod sweep;
#[cfg(test)]
mod tests;
mod tiles;

use std::sync::Arc;

pub use builder::Target;
use builder::{Lowering, make_instruction, make_row_major_operand};
use executable::ABSENT;
pub use executable::{DevicePass, Executable, PassKind, RARE_CONDITIONS, get_condition_bit};
pub use tiles::MULTIPROCESSORS_PER_BLOCK;

use super::abi::{Base, MAX_EIGEN_ORDER, NORM_PASS, Opcode, Operand, SKIPPED};
use super::driver::Kernel;
use crate::dtype::Dtype;
use crate::ir::{AllReduce, BufferAllocator, Op, Program, fusion};

pub fn lower(original: &Arc<Program>, target: Target) -> Executable {
    let program = &*gemm::narrow_arrays(original, target);
    let loops = loops::wide::find_loops(program, target);
    let phases = schedule::schedule(program, &loops);
    let executable = Executable {
        program: original.clone(),
        passes: Vec::new(),
        instructions: Vec::new(),
        operands: Vec::new(),
        expr_instructions: Vec::new(),
        refresh_trigger: ABSENT,
        library_conditions: 0,
        conditions: 0,
        bytes: 0,
    };
    let make_allocator = || {
        let stages = phases
            .iter()
            .enumerate()
            .flat_map(|(index, phase)| phase.iter().map(move |stage| (index, stage)));
        BufferAllocator::new(program, stages)
    };
    let mut lowering = Lowering {
        program,
        allocator: make_allocator(),
        executable,
        target,
        conditions: NORM_PASS,
        closed_pass_count: 0,
        pending_sums: Vec::new(),
    };
    lowering.lower_norms();
    let norm_pass_bytes = std::mem::replace(&mut lowering.allocator, make_allocator()).bytes;
    lowering.clear_delta();
    for (index, phase) in phases.iter().enumerate() {
        lowering.lower_phase(index, phase, &loops);
    }
    let refresh_trigger = program.refresh_trigger.map_or(ABSENT, |view| lowering.get_operand(view));
    Executable {
        refresh_trigger,
        bytes: lowering.allocator.bytes.max(norm_pass_bytes),
        ..lowering.executable
    }
}

impl Lowering<'_> {
    fn lower_phase(&mut self, index: usize, phase: &[fusion::Stage], loops: &loops::wide::WideLoops) {
        let is_parallel = phase.len() > 1;
        for (position, stage) in phase.iter().enumerate() {
            self.allocator.begin_stage(index, stage);
            self.conditions = get_condition_bit(stage.condition);
            let first_pass = self.executable.passes.len();
            if is_parallel {
                self.closed_pass_count = first_pass;
            }
            match &stage.kind {
                fusion::StageKind::FusedLoop { len, members } => self.lower_sweep(*len, members),
                fusion::StageKind::Single(index) if let Some(generated) = loops.get(index) => {
                    self.lower_wide_loop(generated)
                }
                fusion::StageKind::Single(index) => self.lower_single_op(&self.program.ops[*index].1),
            }
            if is_parallel {
                self.closed_pass_count = self.executable.passes.len();
                assert_eq!(self.closed_pass_count, first_pass + 1);
                self.executable.passes[first_pass].is_concurrent = position > 0;
            }
        }
        self.finish_sums();
    }

    /// Any step may be skipped, so this is launched on each step that writes changes, and must have few blocks.
    fn clear_delta(&mut self) {
        let elements = self.get_shape().into_iter().product();
        self.conditions = SKIPPED;
        let clear = make_instruction(Opcode::Clear, Dtype::F64, [elements, 1, 0]);
        self.push_launch(Kernel::Sweep, elements.div_ceil(1 << 20).clamp(1, 32), clear, &[]);
    }

    fn lower_single_op(&mut self, op: &Op) {
        match *op {
            Op::Project(ref op) => self.lower_project(op),
            Op::Update(ref op) => self.lower_update(op),
            Op::FusedUpdate(op) => self.lower_fused_update(op),
            Op::MatMul(ref op) => self.lower_large_product(op),
            Op::Eigen { matrix, values, vectors } if matrix.rows.len <= MAX_EIGEN_ORDER => {
                self.solve_in_block([matrix, values, vectors])
            }
            Op::Eigen { matrix, values, vectors } => self.lower_factorisation(matrix, vectors, Some(values)),
            Op::Qr { matrix, q } => self.lower_factorisation(matrix, q, None),
            Op::SortColumns { source, keys, sorted } => self.lower_sort_columns(source, keys, sorted),
            Op::AllReduce(ref op) => self.lower_all_reduce(op),
            Op::Elementwise(..) => unreachable!("an expression is part of a sweep"),
        }
    }

    fn lower_all_reduce(&mut self, op: &AllReduce) {
        let (mut bytes, mut copies) = ([0; 2], Vec::new());
        for sum in &op.sums {
            let slot = usize::from(sum.dtype == Dtype::F64);
            let buffer = Operand {
                slot: slot as u32,
                ..make_row_major_operand(Base::AllReduce, bytes[slot], sum.columns.len, sum.dtype)
            };
            copies.push((buffer, self.get_operand(*sum), [sum.rows.len, sum.columns.len]));
            bytes[slot] += sum.len() * sum.dtype.size();
        }
        for (buffer, ..) in &mut copies {
            buffer.matrix_stride = bytes[buffer.slot as usize] as i64;
        }
        self.push_pass(PassKind::AllReduce { bytes, mesh_axes: op.mesh_axes });
        for _ in 0..2 {
            self.push_copies(&copies);
            self.closed_pass_count = self.executable.passes.len();
            copies.iter_mut().for_each(|(buffer, sum, _)| std::mem::swap(buffer, sum));
        }
    }
}
