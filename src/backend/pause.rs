//! A step that returns to its caller at each all-reduce, for a host whose collectives cannot run in a callback.
//!
//! Everything that outlives a call is in the caller's memory, so any handle with the same plan can take the next call.

use std::collections::BTreeSet;

use bytemuck_derive::{Pod, Zeroable};

use super::decision::RankSums;
use crate::dtype::Dtype;
use crate::error::{Error, Result, ensure, error};
use crate::ir::{Op, Program};
use crate::memory::Address;
use crate::plan::Plan;

/// The values of [`Progress::stage`].
pub mod stages {
    pub const START: u64 = 0;
    /// The step waits for the all-reduce of its [`RankSums`](super::RankSums).
    pub const DECISION: u64 = 1;
    /// It waits for the all-reduces of one round of its programs.
    pub const UPDATE: u64 = 2;
    pub const FINISHED: u64 = 3;
}

/// Where a step has paused. All zeros starts a step.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Progress {
    pub stage: u64,
    /// What the backend needs to continue that stage.
    pub position: [u64; 3],
}

impl Progress {
    pub(super) fn create_error(self) -> Error {
        error!(InvalidArgument, "no step pauses at stage {} and position {:?}", self.stage, self.position)
    }
}

/// The caller's buffer for one kind of all-reduce.
#[derive(Clone, Copy)]
pub struct SumBuffer {
    pub mesh_axes: u32,
    pub dtype: Dtype,
    /// In elements, like `len`.
    pub capacity: usize,
    pub start: Address,
    /// The elements that the caller must sum before the next call.
    pub len: usize,
}

/// The arguments and results of one call. Its addresses are on the optimizer's device.
pub struct PausedStep {
    pub progress: Progress,
    /// Zeros before the first call of a step, and unchanged between calls.
    pub workspace: Address,
    pub workspace_bytes: usize,
    pub sums: Vec<SumBuffer>,
}

impl PausedStep {
    /// It lists the buffers that `plan` needs, without their addresses.
    pub fn new(plan: &Plan) -> Self {
        let all_kinds = plan.programs.iter().flat_map(|program| &program.ops).flat_map(|(_, op)| match op {
            Op::AllReduce(op) => op.sums.iter().map(|sum| (op.mesh_axes, sum.dtype == Dtype::F64)).collect(),
            _ => Vec::new(),
        });
        let kinds: BTreeSet<_> = all_kinds.chain([(0, true)]).collect();
        let sums = kinds.into_iter().map(|(mesh_axes, is_f64)| {
            let dtype = if is_f64 { Dtype::F64 } else { Dtype::F32 };
            let lens: Vec<_> =
                plan.programs.iter().map(|program| find_max_sum_len(program, mesh_axes, dtype)).collect();
            let min_capacity = if (mesh_axes, is_f64) == (0, true) { RankSums::LEN } else { 1 };
            let capacity = plan.compute_max_batch_sum(|program| lens[program]).max(min_capacity);
            SumBuffer { mesh_axes, dtype, capacity, start: Address::default(), len: 0 }
        });
        Self {
            progress: Progress::default(),
            workspace: Address::default(),
            workspace_bytes: 0,
            sums: sums.collect(),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.progress.stage == stages::FINISHED
    }

    /// The source and the target of the copy between a backend's `data` and the caller's buffer for its all-reduce.
    pub(super) fn locate_copy(
        &mut self,
        direction: Direction,
        data: Address,
        len: usize,
        dtype: Dtype,
        mesh_axes: u32,
    ) -> Result<[Address; 2]> {
        let buffer = (self.sums.iter_mut())
            .find(|buffer| (buffer.mesh_axes, buffer.dtype) == (mesh_axes, dtype) && len <= buffer.capacity)
            .ok_or_else(|| {
                error!(InvalidArgument, "no buffer holds {len} {dtype} sums over mesh axes {mesh_axes}")
            })?;
        Ok(match direction {
            Direction::ToCaller => {
                buffer.len = len;
                [data, buffer.start]
            }
            Direction::FromCaller => [buffer.start, data],
        })
    }

    pub(super) fn check_workspace(&self, required_bytes: usize) -> Result<()> {
        let Self { workspace, workspace_bytes, .. } = *self;
        // No kernel loads a wider vector from an address that it assumes to be aligned.
        ensure!(
            workspace_bytes >= required_bytes && workspace.0.addr().is_multiple_of(16),
            InvalidArgument,
            "the paused step's workspace has {workspace_bytes} bytes at {:p}; expected at least {required_bytes} at \
             a multiple of 16",
            workspace.0
        );
        Ok(())
    }
}

/// A call ends with a copy of its partial sums to the caller, and the next begins with a copy of their totals.
#[derive(Clone, Copy)]
pub(super) enum Direction {
    ToCaller,
    FromCaller,
}

fn find_max_sum_len(program: &Program, mesh_axes: u32, dtype: Dtype) -> usize {
    let lens = program.ops.iter().map(|(_, op)| match op {
        Op::AllReduce(op) if op.mesh_axes == mesh_axes => {
            op.sums.iter().filter(|sum| sum.dtype == dtype).map(|sum| sum.len()).sum()
        }
        _ => 0,
    });
    lens.fold(0, usize::max)
}
