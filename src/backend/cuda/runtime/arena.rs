//! The device memory that one plan keeps between steps, in a single block, and the part of it that stays the same.

use std::sync::Arc;

use bytemuck::NoUninit;

use super::status_mirror::StatusMirror;
use crate::backend::cuda::abi::{
    self, ArrayExtent, Distribution, ExprInstruction, GroupDescriptor, Instruction, LaunchJob, MatrixIndex,
    Operand, ParamDescriptor, ParamEntry, PassDescriptor,
};
use crate::backend::cuda::driver::{ContextGuard, DeviceBuffer};
use crate::backend::cuda::lower::{Executable, PassKind};
use crate::backend::cuda::pointer::Ptr;
use crate::backend::get_squared_norm_limit;
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::ir::Side;
use crate::memory::LayoutBuilder;
use crate::plan::{ParamPlan, Plan};
use crate::tensor::{Axes, Layout};

/// Matrices run in batch groups that share scratch. A batch group may have this much of it, and one more byte for each
/// weight of the model. Each batch group waits for its own small launches and eigenproblems, which under `clean-polar`
/// take about as long as the full-size passes over this much scratch.
const BASE_GROUP_BYTES: usize = 256 << 20;
/// Kernels count matrices, and the entries of a side of a matrix, in 32 bits.
const MAX_COUNT: usize = 1 << 30;

/// Offsets in the block.
struct CodeOffsets {
    descriptors: usize,
    instructions: usize,
    operands: usize,
    expr_instructions: usize,
}

/// Offsets in the block, and the sizes that follow from the plan.
pub struct DeviceArena {
    code: Vec<CodeOffsets>,
    arrays: usize,
    parameters: usize,
    /// The end of the part that stays the same.
    fixed_bytes: usize,
    status_block: usize,
    reductions: Vec<usize>,
    /// The tables of a call: those for the norm pass, and those for updating.
    arg_buffers: [usize; 2],
    all_reduce_buffers: [usize; 2],
    /// A batch group's scratch is in the call's workspace, outside the block.
    pub scratch: Ptr<u8>,
    pub scratch_bytes: usize,
    pub group_bytes: usize,
    /// This and the next three are upper bounds for one step.
    pub arg_buffer_bytes: usize,
    pub jobs: usize,
    pub matrices: usize,
    pub groups: usize,
    pub bytes: usize,
    start: Ptr<u8>,
    memory: Option<DeviceBuffer>,
}

fn sum_saturating(terms: impl Iterator<Item = usize>) -> usize {
    terms.fold(0, usize::saturating_add)
}

impl DeviceArena {
    /// The layout, with nothing allocated. `executables` has one for each of the plan's programs.
    pub fn new(plan: &Plan, executables: &[Arc<Executable>]) -> Self {
        let sum_over_matrices = |each: &dyn Fn(&Executable) -> usize| {
            sum_saturating(
                plan.params
                    .iter()
                    .map(|param| param.matrices.saturating_mul(each(&executables[param.program]))),
            )
        };
        let if_shard = |executable: &Executable, count: usize| if executable.is_shard() { count } else { 0 };
        let matrices = sum_over_matrices(&|_| 1);
        let shard_scratch = plan.compute_max_batch_sum(|program| executables[program].bytes);
        let all_scratch = shard_scratch.saturating_add(sum_over_matrices(&|executable| {
            if executable.is_shard() { 0 } else { executable.bytes }
        }));
        let weights = sum_saturating(plan.params.iter().map(ParamPlan::elements));
        // The shards of one of the plan's batches wait for each other's sums, so they are in one batch group.
        let group_bytes = (plan.params.iter().map(|param| executables[param.program].bytes))
            .chain([shard_scratch])
            .chain([BASE_GROUP_BYTES.saturating_add(weights)])
            .fold(0, usize::max);

        // A program has a batch for each kind of step, first or not and refresh or not. A batch group can cut one in two.
        let passes = executables.iter().map(|executable| executable.passes.len());
        let split_count = (all_scratch / group_bytes * 2).saturating_mul(passes.clone().max().unwrap_or(0));
        let jobs = sum_saturating(
            [
                4 * sum_saturating(passes),
                split_count,
                sum_over_matrices(&|executable| if_shard(executable, executable.passes.len())),
            ]
            .into_iter(),
        );
        let products = sum_over_matrices(&|executable| {
            sum_saturating(executable.passes.iter().map(|pass| match &pass.kind {
                PassKind::Gemm(gemm) => gemm.get_block_count(),
                _ => 0,
            }))
        });
        let groups = plan.params.iter().map(|param| param.param.group + 1).max().unwrap_or(0);
        let arg_buffer_bytes = sum_saturating(
            [
                (groups, size_of::<GroupDescriptor>()),
                (plan.params.len(), size_of::<ParamEntry>()),
                (plan.array_count().saturating_add(products.saturating_mul(3)), size_of::<Ptr<u8>>()),
                (matrices, size_of::<MatrixIndex>()),
                (jobs, size_of::<LaunchJob>()),
            ]
            .into_iter()
            .map(|(count, size)| count.saturating_mul(size)),
        );

        let mut layout_builder = LayoutBuilder::default();
        let code = executables.iter().map(|executable| CodeOffsets {
            descriptors: layout_builder.reserve(executable.passes.len() * size_of::<PassDescriptor>()),
            instructions: layout_builder.reserve(executable.instructions.len() * size_of::<Instruction>()),
            operands: layout_builder.reserve(executable.operands.len() * size_of::<Operand>()),
            expr_instructions: layout_builder
                .reserve(executable.expr_instructions.len() * size_of::<ExprInstruction>()),
        });
        let code = code.collect();
        let arrays = layout_builder.reserve(plan.array_count() * size_of::<ArrayExtent>());
        let parameters = layout_builder.reserve(plan.params.len() * size_of::<ParamDescriptor>());
        let fixed_bytes = layout_builder.bytes;
        let status_block = layout_builder.reserve(StatusMirror::bytes(plan.params.len(), matrices));
        let reductions = plan.params.iter().map(|param| {
            layout_builder.reserve(
                param
                    .matrices
                    .saturating_mul(plan.programs[param.program].get_reduction_count() * size_of::<f64>()),
            )
        });
        Self {
            reductions: reductions.collect(),
            arg_buffers: [(); 2].map(|()| layout_builder.reserve(arg_buffer_bytes)),
            all_reduce_buffers: [0, 1].map(|slot| {
                layout_builder.reserve(
                    plan.compute_max_batch_sum(|program| executables[program].get_all_reduce_bytes()[slot]),
                )
            }),
            scratch: Ptr::NULL,
            scratch_bytes: group_bytes.min(all_scratch),
            bytes: layout_builder.bytes,
            start: Ptr::NULL,
            memory: None,
            code,
            arrays,
            parameters,
            fixed_bytes,
            status_block,
            group_bytes,
            arg_buffer_bytes,
            jobs,
            matrices,
            groups,
        }
    }

    /// Allocates the block, and fills the part that stays the same.
    pub fn allocate(
        mut self,
        context_guard: &ContextGuard,
        plan: &Plan,
        executables: &[Arc<Executable>],
    ) -> Result<Self> {
        ensure!(
            self.matrices <= MAX_COUNT,
            Unsupported,
            "there are {} matrices; the limit on a GPU is 2^30",
            self.matrices
        );
        for param in plan.params.iter().filter(|param| !param.rule.is_elementwise()) {
            let [_, rows, columns] = param.param.matrices();
            let name = &param.param.name;
            ensure!(
                rows.max(columns) <= MAX_COUNT,
                Unsupported,
                "parameter {name:?} has a side of over 2^30, the limit on a GPU"
            );
        }
        let memory = context_guard.allocate(self.bytes, "the tables of a step")?;
        (self.start, self.memory) = (memory.start, Some(memory));

        let mut image = vec![0; self.fixed_bytes];
        for (code, executable) in self.code.iter().zip(executables) {
            let descriptors = executable.passes.iter().map(|pass| {
                let (task_count, ranges) = match &pass.kind {
                    PassKind::Launch { task_count, tables, .. } => (*task_count, tables.clone()),
                    _ => Default::default(),
                };
                PassDescriptor {
                    instructions: self.get_pointer(code.instructions).add(ranges.instructions.start),
                    operands: self.get_pointer(code.operands).add(ranges.operands.start),
                    expr_instructions: self
                        .get_pointer(code.expr_instructions)
                        .add(ranges.expr_instructions.start),
                    instruction_count: ranges.instructions.len() as u64,
                    operand_count: ranges.operands.len() as u32,
                    expr_instruction_count: ranges.expr_instructions.len() as u32,
                    task_count: task_count as u32,
                    conditions: pass.conditions,
                }
            });
            write(&mut image[code.descriptors..], &descriptors.collect::<Vec<_>>());
            write(&mut image[code.instructions..], &executable.instructions);
            write(&mut image[code.operands..], &executable.operands);
            write(&mut image[code.expr_instructions..], &executable.expr_instructions);
        }
        for (index, array) in plan.params.iter().flat_map(|param| &param.state).enumerate() {
            let extent =
                ArrayExtent { len: array.elements() as u64, element_size: array.dtype.size() as u64 };
            write(&mut image[self.arrays + index * size_of::<ArrayExtent>()..], &[extent]);
        }
        let mut matrix_offsets = 0;
        for (id, param) in plan.params.iter().enumerate() {
            let described = self.describe(plan, id, &executables[param.program], matrix_offsets);
            write(&mut image[self.parameters + id * size_of::<ParamDescriptor>()..], &[described]);
            matrix_offsets += param.matrices;
        }
        // SAFETY: the block is new, and begins with this part.
        unsafe { context_guard.upload(self.start, &image) }?;
        Ok(self)
    }

    fn describe(
        &self,
        plan: &Plan,
        id: usize,
        executable: &Executable,
        matrix_offsets: usize,
    ) -> ParamDescriptor {
        let planned = &plan.params[id];
        let program = &executable.program;
        let param = &planned.param;
        let matrix_shape = program.matrix_shape;
        let is_matrix = !planned.rule.is_elementwise() && planned.elements() > 0;
        ParamDescriptor {
            weights: convert_layout(&planned.weights, param.dtype, is_matrix),
            gradient: convert_layout(&planned.gradient, param.gradient_dtype(), is_matrix),
            copy: convert_layout(&planned.copy, param.copy_dtype.unwrap_or_default(), is_matrix),
            refresh_trigger: executable.refresh_trigger,
            status: self.get_pointer(self.status_block + StatusMirror::get_status_offset(id)),
            arrays: self.get_pointer(self.arrays).add(planned.first_array),
            reductions: self.get_pointer(self.reductions[id]),
            conditions: self
                .get_pointer(self.status_block + StatusMirror::get_status_offset(plan.params.len()))
                .add(matrix_offsets),
            reduction_count: program.get_reduction_count() as i64,
            matrices: planned.matrices as i64,
            shape: [matrix_shape.rows as i64, matrix_shape.columns as i64],
            first_matrix: param.get_offsets()[0] as i64,
            first_weight: planned.first_weight as i64,
            global_columns: matrix_shape.get_split(Side::Columns).global_len as i64,
            key: planned.key,
            squared_norm_limit: get_squared_norm_limit(planned),
            id: id as u32,
            group: param.group as u32,
            counts: planned.state.len() as u32 - 1,
            replica_count: param.get_replica_count() as u32,
            refresh_schedule: program.refresh_schedule,
            distribution: match (param.is_shard(), param.is_exclusive) {
                (true, _) => Distribution::Shard,
                (false, true) => Distribution::Exclusive,
                (false, false) => Distribution::Replicated,
            },
        }
    }

    fn get_pointer<T>(&self, offset: usize) -> Ptr<T> {
        self.start.add(offset).cast()
    }

    pub fn get_pass_descriptor(&self, program: usize, pass: usize) -> Ptr<PassDescriptor> {
        self.get_pointer(self.code[program].descriptors).add(pass)
    }

    pub fn get_param_descriptor(&self, id: usize) -> Ptr<ParamDescriptor> {
        self.get_pointer(self.parameters).add(id)
    }

    /// It begins with the decision.
    pub fn get_status_block(&self) -> Ptr<abi::StepDecision> {
        self.get_pointer(self.status_block)
    }

    /// The size of the status block and of the reductions after it, which a step retains across its all-reduces.
    pub fn get_retained_bytes(&self) -> usize {
        self.arg_buffers[0] - self.status_block
    }

    pub fn get_arg_buffers(&self) -> [Ptr<u64>; 2] {
        self.arg_buffers.map(|offset| self.get_pointer(offset))
    }

    /// Where partial sums are gathered for the host: those in f32, then those in f64.
    pub fn get_all_reduce_buffers(&self) -> [Ptr<u8>; 2] {
        self.all_reduce_buffers.map(|offset| self.get_pointer(offset))
    }
}

fn write<T: NoUninit>(image: &mut [u8], values: &[T]) {
    image[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
}

pub fn convert_layout(layout: &Layout, dtype: Dtype, is_matrix: bool) -> abi::TensorLayout {
    let convert = |axes: &Axes| {
        let mut arg_buffer = abi::AxisList::default();
        for (index, axis) in axes.iter().enumerate() {
            (arg_buffer.count, arg_buffer.len[index], arg_buffer.stride[index]) =
                (index as i64 + 1, axis.len as i64, axis.stride as i64);
        }
        arg_buffer
    };
    abi::TensorLayout {
        stack: convert(&layout.stack),
        sides: [&layout.rows, &layout.columns].map(convert),
        dtype,
        column_major: (is_matrix && layout.rows.is_finer_than(&layout.columns)).into(),
    }
}
