//! A program as the device runs it: a list of passes, and the tables that its kernels read.

use std::ops::Range;
use std::sync::Arc;

use crate::backend::cuda::abi::{Base, ExprInstruction, Instruction, Operand};
use crate::backend::cuda::driver::Kernel;
use crate::backend::cuda::driver::{Gemm, Solve};
use crate::dtype::Dtype;
use crate::ir::{Condition, Program};

/// The set of conditions that holds only `condition`.
pub const fn get_condition_bit(condition: Condition) -> u32 {
    1 << condition as u32
}

/// The conditions that an ordinary step never is.
pub const RARE_CONDITIONS: u32 = get_condition_bit(Condition::First)
    | get_condition_bit(Condition::Refresh)
    | get_condition_bit(Condition::LaterRefresh);

pub const ABSENT: Operand = Operand {
    offset: 0,
    matrix_stride: 0,
    row_stride: 0,
    column_stride: 0,
    base: Base::Absent,
    slot: 0,
    dtype: Dtype::F32,
    columns: 0,
};

/// The parts of a executable's tables that belong to one pass.
#[derive(Clone, Default)]
pub struct TableRanges {
    pub instructions: Range<usize>,
    pub operands: Range<usize>,
    pub expr_instructions: Range<usize>,
}

#[derive(Clone)]
pub enum PassKind {
    /// `task_count` blocks for each matrix, which all run the same instructions.
    Launch {
        kernel: Kernel,
        task_count: usize,
        tables: TableRanges,
    },
    Gemm(Arc<Gemm>),
    Solve(Solve),
    /// The host's all-reduce, of this many bytes in f32 and in f64 for each matrix. The next two passes
    /// belong to it: one copies the sums to the buffer, and the other copies them back.
    AllReduce {
        bytes: [usize; 2],
        mesh_axes: u32,
    },
}

#[derive(Clone)]
pub struct DevicePass {
    /// The conditions on which it runs.
    pub conditions: u32,
    pub kind: PassKind,
    /// Whether it is independent of the pass before it, so that one launch can serve both.
    pub is_concurrent: bool,
}

pub struct Executable {
    pub program: Arc<Program>,
    pub passes: Vec<DevicePass>,
    pub instructions: Vec<Instruction>,
    pub operands: Vec<Operand>,
    pub expr_instructions: Vec<ExprInstruction>,
    /// `refresh_trigger`.
    pub refresh_trigger: Operand,
    /// The union of its passes' conditions.
    pub conditions: u32,
    /// The conditions on which it calls a library.
    pub library_conditions: u32,
    /// Scratch for one matrix.
    pub bytes: usize,
}

impl Executable {
    pub fn is_shard(&self) -> bool {
        self.program.matrix_shape.is_shard()
    }

    /// The maximum number of bytes that a matrix sends in one exchange, in f32 and in f64.
    pub fn get_all_reduce_bytes(&self) -> [usize; 2] {
        self.passes.iter().fold([0; 2], |maximum, pass| match pass.kind {
            PassKind::AllReduce { bytes, .. } => [maximum[0].max(bytes[0]), maximum[1].max(bytes[1])],
            _ => maximum,
        })
    }
}
