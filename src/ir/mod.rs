//! The intermediate representation between rules and backends.
//!
//! A rule writes its equations once, through a [`Builder`], for one shape of matrix. The result is a
//! [`Program`]: the rule's state arrays, and a straight-line sequence of operations. A backend runs that sequence on
//! a batch of matrices. No operation returns a number to the host, and none branches on one.

mod buffers;
mod builder;
mod column_blocks;
mod display;
mod expr;
pub mod fusion;
#[cfg(test)]
mod fusion_tests;
mod op;
mod sharding;
#[cfg(test)]
mod tests;
mod verify;
mod view;

pub use buffers::BufferAllocator;
pub use builder::Builder;
pub(crate) use column_blocks::MAX_TRANSFER_COUNT;
pub use expr::{Binary, Expr, ExprOp, FLUSH_THRESHOLD, INPUT_COUNT, Input, MAX_STACK_DEPTH, Math, Unary};
pub use op::{
    AllReduce, Batch, FusedUpdate, GradientTerm, MatMul, Op, Project, Projection, ScaledGradient, Sink,
    Update,
};
pub use sharding::Sharding;
pub use view::{Array, Codes, Dim, DimKind, Side, Storage, View};

use bytemuck_derive::NoUninit;

use crate::dtype::Dtype;
use crate::options::GroupOptions;

/// The indices of the f64 values that a backend keeps for each matrix between the phases of a step, and for reports.
pub mod reductions {
    /// Over the local elements.
    pub const GRADIENT_SQUARED_NORM: usize = 0;
    /// Before the learning rate, and without the decay.
    pub const UPDATE_SQUARED_NORM: usize = 1;
    /// The fraction of the gradient's squared norm that is inside the bases.
    pub const CAPTURED_FRACTION: usize = 2;
    /// 1 if the step found [`refresh_trigger`](super::Program::refresh_trigger) at zero, else 0.
    pub const MUST_REFRESH: usize = 3;
    /// If the program needs them: the gradient's sums of squares for each row, then for each column.
    pub const ROW_AND_COLUMN_SUMS: usize = 4;
}

/// See [`Program::refresh_trigger`].
pub const REFRESH_TRIGGER_THRESHOLD: f64 = 1e-60;

/// The matrix that a program is written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixShape {
    pub rows: usize,
    pub columns: usize,
    pub sharding: Sharding,
    /// f32 or f64.
    pub compute_dtype: Dtype,
}

impl MatrixShape {
    /// An unsharded matrix.
    pub fn new(rows: usize, columns: usize, compute_dtype: Dtype) -> Self {
        Self { rows, columns, sharding: Sharding::default(), compute_dtype }
    }
}

/// The steps on which an operation runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Condition {
    Always,
    /// The first applied step, at which the state is all zeros.
    First,
    /// Every applied step except the first.
    Later,
    /// The steps that the program's [`RefreshSchedule`] selects.
    Refresh,
    /// Those refresh steps that are not the first applied step.
    LaterRefresh,
}

impl Condition {
    pub fn is_met(self, is_first: bool, is_refresh: bool) -> bool {
        match self {
            Self::Always => true,
            Self::First => is_first,
            Self::Later => !is_first,
            Self::Refresh => is_refresh,
            Self::LaterRefresh => is_refresh && !is_first,
        }
    }
}

/// Which calls refresh the bases, with `refresh_every` = T. The first applied step always does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u32)]
pub enum RefreshSchedule {
    /// The first `refresh_first` calls, and calls T, 2T, …
    Eager,
    /// Calls 1, 1 + T, 1 + 2T, …
    Periodic,
}

impl RefreshSchedule {
    pub fn is_due(self, call: u64, options: &GroupOptions) -> bool {
        match self {
            Self::Eager => {
                call <= options.rule_config.refresh_first || call.is_multiple_of(options.refresh_every)
            }
            Self::Periodic => (call - 1).is_multiple_of(options.refresh_every),
        }
    }
}

/// A rule's step for one shape of matrix.
#[derive(Clone, Debug)]
pub struct Program {
    pub matrix_shape: MatrixShape,
    pub arrays: Vec<Array>,
    /// The name of each state array, and its index in `arrays`.
    pub state: Vec<(String, usize)>,
    pub ops: Vec<(Condition, Op)>,
    pub refresh_schedule: RefreshSchedule,
    /// An f64 scalar of the state. A step that finds it below [`REFRESH_TRIGGER_THRESHOLD`] refreshes, whatever the
    /// schedule.
    pub refresh_trigger: Option<View>,
    /// Whether the norm pass must compute [`reductions::ROW_AND_COLUMN_SUMS`].
    pub needs_row_and_column_sums: bool,
    /// The column counts of the left and the right basis; 0 for a side without one.
    pub ranks: [usize; 2],
    /// Whether it writes [`reductions::CAPTURED_FRACTION`].
    pub reports_captured_fraction: bool,
    /// Whether the factors of its large f32 products may be rounded to TF32.
    pub allows_tf32: bool,
}

impl Program {
    pub fn get_full_view(&self, array: usize) -> View {
        let Array { rows, columns, dtype, .. } = self.arrays[array];
        View { array, dtype, rows, columns, offset: 0, row_stride: columns.len, column_stride: 1 }
    }

    /// Whether it needs the weights for more than their decay.
    pub fn reads_weights(&self) -> bool {
        self.ops
            .iter()
            .any(|(_, op)| matches!(op, Op::Elementwise(expr, _) if expr.code.contains(&ExprOp::Weights)))
    }

    /// The number of [`reductions`] of each matrix.
    pub fn get_reduction_count(&self) -> usize {
        let MatrixShape { rows, columns, .. } = self.matrix_shape;
        reductions::ROW_AND_COLUMN_SUMS + if self.needs_row_and_column_sums { rows + columns } else { 0 }
    }
}
