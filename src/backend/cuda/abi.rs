//! The types and constants that the host and the kernels share. cbindgen generates `kernels/abi.h` from this file.

use bytemuck_derive::{NoUninit, Pod, Zeroable};

use super::pointer::Ptr;
use crate::backend::decision::{Coverage, RankSums, SkipHistory};
use crate::dtype::Dtype;
use crate::ir::{INPUT_COUNT, RefreshSchedule};

pub const FIRST_RULE_SCALAR: usize = INPUT_COUNT;
pub const RULE_SCALAR_COUNT: usize = 8;
pub const SCALAR_COUNT: usize = FIRST_RULE_SCALAR + RULE_SCALAR_COUNT;
const _: () = assert!(RULE_SCALAR_COUNT == crate::options::MAX_RULE_SCALARS);

/// Threads in every block.
pub const THREADS: usize = 256;
/// The longest side of a tile of the norm pass.
pub const NORM_TILE: usize = 512;
/// The columns of a basis that a block projects on.
pub const RANK_CHUNK: usize = 32;
/// The side of the square that a block copies across the diagonal.
pub const MIRROR_TILE: usize = 128;
/// The longest side of a tile of a generated loop.
pub const LOOP_TILE: usize = 256;
/// The most operands that a generated loop has.
pub const MAX_LOOP_OPERANDS: usize = 32;
/// The largest eigenproblem whose work arrays are in shared memory.
pub const SHARED_ORDER: usize = 64;
/// The largest eigenproblem that one block solves.
pub const MAX_EIGEN_ORDER: usize = 512;
/// The 8-byte words that one launch uploads.
pub const CHUNK_WORDS: usize = 2048;

/// The capacity of a sweep's tables in shared memory.
pub const MAX_INSTRUCTIONS: usize = 96;
pub const MAX_OPERANDS: usize = 256;
pub const MAX_EXPR_INSTRUCTIONS: usize = 768;
pub const MAX_UNIFORMS: usize = 256;
/// The deepest stack of an expression of [`Width::Vector`].
pub const VECTOR_STACK_DEPTH: usize = 2;

/// Dynamic shared memory, in bytes. Every device from Ampere on can give a block 99 KiB.
pub const NORM_SHARED: usize = 32768;
pub const PROJECT_SHARED: usize = 81920;
pub const UPDATE_F32_SHARED: usize = 65536;
pub const EIGEN_SHARED: usize = 65536;

/// A condition mask has the bit `1 << condition` for each `Condition`. This bit is set on a skipped step.
pub const SKIPPED: u32 = 32;
/// The condition bit of the norm pass, which precedes the step decision.
pub const NORM_PASS: u32 = 64;

/// The axes that one index runs over, slowest first.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct AxisList {
    pub count: i64,
    pub len: [i64; 8],
    /// In elements.
    pub stride: [i64; 8],
}

/// A borrowed tensor, as a stack of matrices.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct TensorLayout {
    pub stack: AxisList,
    /// Rows, then columns.
    pub sides: [AxisList; 2],
    pub dtype: Dtype,
    /// 1 if walking its transpose follows memory more closely.
    pub column_major: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u32)]
pub enum Base {
    Absent,
    /// The state array `slot`.
    State,
    Scratch,
    Reductions,
    /// The job's buffer `slot` for sums across processes.
    AllReduce,
}

/// A strided view of an array. Where a side is broadcast, its stride is 0.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Operand {
    /// This and `matrix_stride`, which leads from one matrix's array to the next one's, count bytes.
    pub offset: i64,
    pub matrix_stride: i64,
    pub row_stride: i64,
    pub column_stride: i64,
    pub base: Base,
    pub slot: u32,
    pub dtype: Dtype,
    pub columns: u32,
}

/// What an instruction does with the accumulator and its operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u16)]
pub enum ExprOpcode {
    /// accumulator ← operand.
    Set,
    /// The same, after saving the accumulator on the stack.
    Push,
    Add,
    /// accumulator − operand. The reversed forms swap the two.
    Sub,
    ReverseSub,
    Mul,
    Div,
    ReverseDiv,
    Min,
    Max,
    Pow,
    ReversePow,
    Abs,
    Square,
    Sqrt,
    IsPositive,
    Flush,
    /// Writes the accumulator to the pass's operand `index`.
    Store,
    /// The same, as codes of `constant` bits. It needs [`Width::Vector`], so that no two threads write one byte.
    Encode,
}

/// Where an instruction's operand comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u16)]
pub enum Source {
    Constant,
    /// The step's scalar `index`.
    Input,
    /// The scalar `index` of the last [`Opcode::Uniforms`].
    Uniform,
    /// The stage's operand `index`.
    Operand,
    /// The same, decoded from codes of `constant` bits.
    Codes,
    Gradient,
    Weights,
    /// The random stream `index`, from row `constant` on: the same numbers at every step, or fresh ones.
    Gaussian,
    FreshGaussian,
    /// The top of the stack, which is removed.
    Stack,
}

/// One instruction of the accumulator machine that evaluates expressions.
#[derive(Clone, Copy, Debug, PartialEq, NoUninit)]
#[repr(C)]
pub struct ExprInstruction {
    pub constant: f64,
    pub index: u32,
    pub opcode: ExprOpcode,
    pub source: Source,
}

/// The elements to which one thread applies an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u16)]
pub enum Width {
    Element,
    /// Four of one column.
    Column,
    /// Four consecutive ones in each of several rows. It has no powers and no random numbers.
    Vector,
}

/// The operation of an [`Instruction`]. Each variant lists its operands. A sum has one partial sum for each task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u32)]
pub enum Opcode {
    /// Evaluates the `rows` scalars that the next expressions read.
    Uniforms,
    /// An expression that stores its own results.
    Evaluate,
    /// An expression: column sums, row sums or none.
    RowAndColumnSums,
    /// An expression: sum.
    ReduceSum,
    /// An expression: sum of squares. `scalar` is 1 if the weights decay, else 0.
    ApplyUpdate,
    /// Product, left, right, base or none. `scalar` is the sign.
    MatMul,
    /// The same, with each task taking a range of the depth.
    PartialMatMul,
    /// Total, its `depth` partial sums.
    AddPartialSums,
    /// Ranks, keys.
    Rank,
    /// Sorted, source, ranks.
    Permute,
    /// Writes zeros to the delta.
    Clear,
    /// Sum of squares, then those of the rows and of the columns, or none.
    ComputeNorms,
    /// Sum of squares, then pairs of scales, of factors and of products, the rows' first in each.
    Project,
    /// Sum of squares, pairs of scales, of gains and of factors, threshold, factor on lr. `scalar` is the limit.
    Update,
    /// Sum of squares, mean, variance, factor on lr. `scalar` is the limit.
    Adam,
    /// Sum of squares, velocity. `scalar` is the limit, and `depth` the index of the dampening among the inputs.
    Momentum,
    Nesterov,
    /// Matrix, values, vectors, workspace.
    Eigen,
    /// Matrix, whose blocks have the shape `tile`.
    Mirror,
    /// Those that its generated source reads. The `constant` of each of its [`ExprInstruction`]s is a literal of that
    /// source. For a wide loop, `depth` is that of its product, and `scalar` is as for [`Self::ApplyUpdate`]. For a thin
    /// one, `depth` is its index in `kernels/generated_thin_loops.cuh`.
    Loop,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Instruction {
    pub rows: i64,
    pub columns: i64,
    pub depth: i64,
    /// The length of each task's range along the dimension that the sweep partitions.
    pub task_len: i64,
    pub scalar: f64,
    pub opcode: Opcode,
    /// The precision of its arithmetic.
    pub dtype: Dtype,
    /// The index of its first operand among the [`PassDescriptor`]'s.
    pub operands: u32,
    /// The range of its instructions among the [`PassDescriptor`]'s.
    pub code: [u32; 2],
    /// The rows and columns that each task of a full-size pass takes.
    pub tile: [u32; 2],
    pub width: Width,
    /// 1 if its expression reads the gradient, or reads or writes the weights.
    pub uses_tensors: u16,
}

/// The work of one launch for one matrix: `task_count` blocks each run all the instructions, in order.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct PassDescriptor {
    pub instructions: Ptr<Instruction>,
    pub operands: Ptr<Operand>,
    pub expr_instructions: Ptr<ExprInstruction>,
    pub instruction_count: u64,
    pub operand_count: u32,
    pub expr_instruction_count: u32,
    pub task_count: u32,
    /// The conditions on which it runs.
    pub conditions: u32,
}

/// A parameter's persistent device status, and the scalar inputs of its current step.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ParamStatus {
    /// Indexed by `Input`, and from [`FIRST_RULE_SCALAR`] on by `RuleScalar`.
    pub inputs: [f64; SCALAR_COUNT],
    pub seed: u64,
    /// The calls before this one.
    pub calls: u64,
    /// Steps applied, this one included.
    pub step: u64,
    /// 1 if this step is skipped.
    pub is_skipped: u64,
    pub skips: SkipHistory,
    /// One more than the index of a state array that the current scan found not finite, or 0.
    pub scan_result: u32,
    /// The result of the last scan. It also skips the steps that were enqueued without a scan after that one.
    pub nonfinite_array: u32,
    pub update_squared_norm: f64,
    pub captured_fraction: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u32)]
pub enum Distribution {
    /// Every process has the same gradient.
    Replicated,
    Shard,
    Exclusive,
}

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct ArrayExtent {
    pub len: u64,
    pub element_size: u64,
}

/// The constant description of a parameter.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct ParamDescriptor {
    pub weights: TensorLayout,
    pub gradient: TensorLayout,
    /// The low-precision copy's.
    pub copy: TensorLayout,
    /// `refresh_trigger`, if the program has it.
    pub refresh_trigger: Operand,
    pub status: Ptr<ParamStatus>,
    /// One for each state array.
    pub arrays: Ptr<ArrayExtent>,
    /// These two have an entry for each matrix.
    pub reductions: Ptr<f64>,
    pub conditions: Ptr<u32>,
    pub reduction_count: i64,
    pub matrices: i64,
    pub shape: [i64; 2],
    /// These three place its random numbers in the unsharded parameter.
    pub first_matrix: i64,
    pub first_weight: i64,
    pub global_columns: i64,
    pub key: u64,
    /// The maximum squared gradient norm that its rule accepts.
    pub squared_norm_limit: f64,
    pub id: u32,
    pub group: u32,
    /// The index of the counts among its state arrays.
    pub counts: u32,
    /// The number of processes that hold the same shard.
    pub replica_count: u32,
    pub refresh_schedule: RefreshSchedule,
    pub distribution: Distribution,
}

/// A parameter's memory in one call.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct ParamEntry {
    pub parameter: Ptr<ParamDescriptor>,
    pub weights: Ptr<u8>,
    pub gradient: Ptr<u8>,
    pub low_precision_weights: Ptr<u8>,
    pub delta: Ptr<u8>,
    pub state: Ptr<Ptr<u8>>,
    /// For a shard: its `StepContext::hash_shard`.
    pub shard_hash: u64,
    /// Its `StepContext::hash_group_options`, or 0 for none.
    pub options_hash: u64,
    /// The blocks that scan its state. There are none if the step does not scan it.
    pub first_scan_block: u32,
    pub scan_block_count: u32,
    /// The conditions whose passes the host does not launch, because the counts that it predicts exclude them.
    pub omitted_conditions: u64,
}

/// The number of columns of the caller's hyperparameter table.
pub const HYPERPARAMETER_COUNT: usize = 6;

#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct GroupDescriptor {
    /// As in the C API: lr, beta1, beta2, eps, weight_decay, grad_multiplier.
    pub hyperparameters: [f64; HYPERPARAMETER_COUNT],
    pub scalars: [f64; RULE_SCALAR_COUNT],
    pub refresh_every: u64,
    pub refresh_first: u64,
}

/// Why a step is skipped. A code has one of these in its two low bits, and a parameter's id above them.
pub const NOT_FINITE: u64 = 1;
pub const TOO_LARGE: u64 = 2;
pub const INVALID_HYPERPARAMETERS: u64 = 3;
/// Codes that name no parameter.
pub const REMOTE_GRADIENT: u64 = 4;
pub const RANK_MISMATCH: u64 = 8;
pub const COUNTS_CHANGED: u64 = 12;
/// [`StepDecision::nonfinite_state`] names the array.
pub const STATE_NOT_FINITE: u64 = 16;
pub const REMOTE_STATE: u64 = 20;

/// Failures that the device writes to the host's memory, where a later step reads them without waiting.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct HostFlags {
    /// 1 once a parameter's skip history has reached the limit. The host clears it when none is there any more.
    pub skip_limit_reached: u64,
    /// The skips in the last `StepDescriptor::caller_history` that reached the limit. Only the host clears it.
    pub caller_skip_count: u64,
    /// 1 if a step needed one of its `ParamEntry::omitted_conditions`. Only the host clears it.
    pub counts_changed: u64,
    /// The [`StepDecision::nonfinite_state`] of a step that the host did not wait for, plus 1. Only the host clears it.
    pub nonfinite_state: u64,
    /// The code of such a step that another process caused to fail. Only the host clears it.
    pub remote_failure: u64,
    /// 1 if [`StepDecision::eigensolver_failed`] was set. Only the host clears it.
    pub eigensolver_failed: u64,
    /// [`StepDecision::skipped`], which is written only when it changes.
    pub skip_count: u64,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct StepDecision {
    pub sums: RankSums,
    /// The squared norm of the replicated gradients.
    pub replicated_squared_norm: f64,
    pub norm: f64,
    pub applied: u64,
    pub skipped: u64,
    pub recent_skip_count: u64,
    /// 0 if the step is applied.
    pub skip_reason: u64,
    /// The parameter's id in the high half, and the array's index in the low half.
    pub nonfinite_state: u64,
    /// The union of all matrices' condition masks.
    pub conditions: u64,
    /// 1 if an eigenproblem of the current step did not converge to finite eigenvalues.
    pub eigensolver_failed: u64,
}

/// The argument of the kernels that see a whole call.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct StepDescriptor {
    pub decision: Ptr<StepDecision>,
    pub flags: Ptr<HostFlags>,
    /// These two are `DeviceArgs::skip_history` and `DeviceArgs::consecutive_skip_count`.
    pub caller_history: Ptr<SkipHistory>,
    pub consecutive_skip_count: Ptr<u32>,
    /// These two are `DeviceArgs::step_record` and `DeviceArgs::clip_norm`.
    pub step_record: Ptr<crate::backend::decision::StepRecord>,
    pub device_clip_norm: Ptr<f64>,
    /// 1 if the host waits for the decision, and so needs no error flag to learn that it is an error.
    pub is_awaited: u64,
    /// `StepContext::hash_handle_options`.
    pub options_hash: u64,
    pub coverage: Coverage,
    pub entries: Ptr<ParamEntry>,
    pub entry_count: u64,
    pub groups: Ptr<GroupDescriptor>,
    /// The caller's hyperparameter table, or null.
    pub hyperparameters: Ptr<u8>,
    /// The minimum and the maximum of each of its columns.
    pub ranges: [[f64; 2]; HYPERPARAMETER_COUNT],
    pub seed: u64,
    pub clip_norm: f64,
    pub hyperparameter_dtype: Dtype,
    /// 1 to refresh, 0 not to, and -1 to follow the refresh schedule.
    pub refresh: i32,
}

/// One matrix of a call.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct MatrixIndex {
    pub entry: u32,
    pub index: u32,
}

/// One stage, for matrices that share a program.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct LaunchJob {
    pub descriptor: Ptr<PassDescriptor>,
    pub items: Ptr<MatrixIndex>,
    pub scratch: Ptr<u8>,
    pub scratch_stride: u64,
    pub all_reduce_buffers: [Ptr<u8>; 2],
    pub first_block: u64,
}

/// The argument of the kernels that run jobs.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Launch {
    pub decision: Ptr<StepDecision>,
    pub entries: Ptr<ParamEntry>,
    pub jobs: Ptr<LaunchJob>,
    pub job_count: u32,
    /// The union of its passes' condition masks.
    pub conditions: u32,
}

/// The argument of the kernel that uploads.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct UploadChunk {
    pub target: Ptr<u64>,
    pub len: u64,
    pub words: [u64; CHUNK_WORDS],
}

/// The argument of the kernel that writes a parameter's low-precision copy outside a step.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
pub struct CopyDescriptor {
    pub weights: Ptr<u8>,
    pub copy: Ptr<u8>,
    pub weights_layout: TensorLayout,
    pub copy_layout: TensorLayout,
    /// Matrices, rows and columns.
    pub shape: [i64; 3],
    pub block_count: i64,
}
