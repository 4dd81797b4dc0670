//! Appends passes, instructions and operands to an executable.

use super::executable::{ABSENT, DevicePass, Executable, PassKind, TableRanges};
use super::schedule::{TableUsage, get_rows_per_task};
use crate::backend::cuda::abi::{Base, ExprInstruction, Instruction, Opcode, Operand, Width};
use crate::backend::cuda::driver::Kernel;
use crate::dtype::Dtype;
use crate::ir::{BufferAllocator, MatMul, Program, Storage, View};

/// The maximum number of tasks of a sweep.
pub const MAX_TASKS: usize = 4096;
/// The elements of partial sums that one task sums,
const PARTIALS_PER_TASK: usize = 32768;
/// unless there are so few in all that a launch of their own would take longer.
const MAX_SINGLE_TASK_PARTIALS: usize = 32768;

/// What the lowering needs to know of the device and the handle.
#[derive(Clone, Copy)]
pub struct Target {
    /// Whether products may be less precise than f32.
    pub tf32: bool,
    pub multiprocessor_count: usize,
}

impl Target {
    /// Whether the general products of `program` run in TF32.
    pub fn uses_tf32(self, program: &Program) -> bool {
        self.tf32 && program.allows_tf32
    }
}

/// A sum that a stage leaves in parts.
pub struct PartialSums {
    total: Operand,
    partials: Operand,
    len: usize,
    count: usize,
}

pub struct Lowering<'a> {
    pub program: &'a Program,
    pub allocator: BufferAllocator<'a>,
    pub executable: Executable,
    pub target: Target,
    /// Those of the passes that are being added.
    pub conditions: u32,
    /// This many passes may take no more instructions.
    pub closed_pass_count: usize,
    pub pending_sums: Vec<PartialSums>,
}

pub fn make_instruction(opcode: Opcode, dtype: Dtype, [rows, columns, depth]: [usize; 3]) -> Instruction {
    let [rows, columns, depth] = [rows, columns, depth].map(|len| len as i64);
    Instruction {
        rows,
        columns,
        depth,
        task_len: 0,
        scalar: 0.0,
        opcode,
        dtype,
        operands: 0,
        code: [0; 2],
        tile: [0; 2],
        width: Width::Element,
        uses_tensors: 0,
    }
}

pub fn make_row_major_operand(base: Base, offset: usize, columns: usize, dtype: Dtype) -> Operand {
    Operand {
        offset: offset as i64,
        row_stride: columns as i64,
        column_stride: 1,
        base,
        dtype,
        columns: columns as u32,
        ..ABSENT
    }
}

/// The tasks for `rows` rows of `width` elements.
pub fn get_task_count(rows: usize, width: usize) -> usize {
    rows.div_ceil(get_rows_per_task(width)).clamp(1, MAX_TASKS)
}

pub fn get_product_sizes(op: &MatMul) -> [usize; 3] {
    [op.left.rows.len, op.right.columns.len, op.left.columns.len]
}

impl Lowering<'_> {
    pub fn get_operand(&self, view: View) -> Operand {
        let array = self.program.arrays[view.array];
        let (base, slot, start) = match array.storage {
            Storage::State(slot) => (Base::State, slot, 0),
            Storage::Scratch => (Base::Scratch, 0, self.allocator.offsets[view.array]),
            Storage::Reductions(index) => (Base::Reductions, 0, index * size_of::<f64>()),
        };
        Operand {
            matrix_stride: array.bytes() as i64,
            row_stride: view.row_stride as i64,
            column_stride: view.column_stride as i64,
            slot: slot as u32,
            ..make_row_major_operand(
                base,
                start + view.offset * array.dtype.size(),
                view.columns.len,
                array.dtype,
            )
        }
    }

    pub fn get_optional_operand(&self, view: Option<View>) -> Operand {
        view.map_or(ABSENT, |view| self.get_operand(view))
    }

    pub fn allocate_temporary(&mut self, [rows, columns]: [usize; 2], dtype: Dtype) -> Operand {
        make_row_major_operand(
            Base::Scratch,
            self.allocator.allocate_temporary(rows * columns * dtype.size()),
            columns,
            dtype,
        )
    }

    /// The operand that receives `parts` partial sums of a dense sum of `len` entries.
    pub fn allocate_partial_sums(&mut self, sum: Operand, len: usize, parts: usize) -> Operand {
        if parts == 1 {
            return sum;
        }
        let buffer = Operand {
            columns: sum.columns,
            row_stride: sum.row_stride,
            ..self.allocate_temporary([parts, len], sum.dtype)
        };
        self.pending_sums.push(PartialSums { total: sum, partials: buffer, len, count: parts });
        buffer
    }

    pub fn finish_sums(&mut self) {
        let sums = std::mem::take(&mut self.pending_sums);
        let mut task_count = 1;
        if sums.iter().map(|sum| sum.len * sum.count).sum::<usize>() > MAX_SINGLE_TASK_PARTIALS {
            let get_tasks = |sum: &PartialSums| {
                (sum.len * sum.count).div_ceil(PARTIALS_PER_TASK).min(sum.len.div_ceil(256))
            };
            task_count = sums.iter().map(get_tasks).fold(1, usize::max);
        }
        if !sums.is_empty() {
            self.begin_sweep(
                task_count,
                TableUsage { instructions: sums.len(), operands: 2 * sums.len(), expr_instructions: 0 },
            );
        }
        for PartialSums { total, partials, len, count } in sums {
            self.push(
                make_instruction(Opcode::AddPartialSums, total.dtype, [len, 1, count]),
                &[total, partials],
            );
        }
    }

    pub fn begin_launch(&mut self, kernel: Kernel, task_count: usize) {
        let Executable { instructions, operands, expr_instructions, .. } = &self.executable;
        let [instructions, operands, expr_instructions] =
            [instructions.len(), operands.len(), expr_instructions.len()].map(|end| end..end);
        self.push_pass(PassKind::Launch {
            kernel,
            task_count,
            tables: TableRanges { instructions, operands, expr_instructions },
        });
    }

    /// Starts a pass of sweep instructions, or continues the last one: a single block's barriers order its own instructions.
    pub fn begin_sweep(&mut self, task_count: usize, usage: TableUsage) {
        let follows_single_block =
            self.executable.passes[self.closed_pass_count..].last().is_some_and(|last| {
                last.conditions == self.conditions
                    && matches!(last.kind, PassKind::Launch { kernel: Kernel::Sweep, task_count: 1, .. })
            });
        if !(task_count == 1 && follows_single_block && (self.get_usage() + usage).fits()) {
            self.begin_launch(Kernel::Sweep, task_count);
        }
    }

    pub fn push_pass(&mut self, kind: PassKind) {
        if matches!(kind, PassKind::Gemm(_) | PassKind::Solve(_)) {
            self.executable.library_conditions |= self.conditions;
        }
        self.executable.conditions |= self.conditions;
        self.executable.passes.push(DevicePass { conditions: self.conditions, kind, is_concurrent: false });
    }

    /// The table entries of the pass that has begun, which are also the indices of its next ones.
    pub fn get_usage(&self) -> TableUsage {
        let Some(DevicePass { kind: PassKind::Launch { tables, .. }, .. }) = self.executable.passes.last()
        else {
            unreachable!("a launch has begun")
        };
        TableUsage {
            instructions: tables.instructions.len(),
            operands: tables.operands.len(),
            expr_instructions: tables.expr_instructions.len(),
        }
    }

    /// Extends the pass that has begun to the ends of the tables, and returns its task count.
    pub fn extend_pass(&mut self) -> usize {
        let Executable { passes, instructions, operands, expr_instructions, .. } = &mut self.executable;
        let Some(DevicePass { kind: PassKind::Launch { task_count, tables, .. }, .. }) = passes.last_mut()
        else {
            unreachable!("a launch has begun")
        };
        tables.instructions.end = instructions.len();
        tables.operands.end = operands.len();
        tables.expr_instructions.end = expr_instructions.len();
        let task_count = *task_count;
        assert!(self.get_usage().fits());
        task_count
    }

    pub fn add_operands(&mut self, operands: &[Operand]) {
        self.executable.operands.extend(operands);
        self.extend_pass();
    }

    /// Adds an instruction to the pass that has begun.
    pub fn push_code(
        &mut self,
        mut instruction: Instruction,
        operands: &[Operand],
        code: &[ExprInstruction],
    ) {
        let first = self.get_usage();
        let len =
            if instruction.opcode == Opcode::PartialMatMul { instruction.depth } else { instruction.rows };
        instruction.task_len = (len as usize).div_ceil(self.extend_pass()).next_multiple_of(8) as i64;
        instruction.operands = first.operands as u32;
        instruction.code =
            [first.expr_instructions, first.expr_instructions + code.len()].map(|index| index as u32);
        self.executable.instructions.push(instruction);
        self.executable.expr_instructions.extend(code);
        self.add_operands(operands);
    }

    pub fn push(&mut self, instruction: Instruction, operands: &[Operand]) {
        self.push_code(instruction, operands, &[]);
    }

    /// A pass of one instruction.
    pub fn push_launch(
        &mut self,
        kernel: Kernel,
        task_count: usize,
        instruction: Instruction,
        operands: &[Operand],
    ) {
        self.begin_launch(kernel, task_count);
        self.push(instruction, operands);
    }
}
