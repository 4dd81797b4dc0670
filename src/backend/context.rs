//! The inputs of a step, and the hashes that check that all processes agree on them.

use std::hash::{Hash, Hasher};
use std::num::Wrapping;

use super::decision::Coverage;
use crate::dtype::Dtype;
use crate::memory::Address;
use crate::options::{GroupOptions, Hyperparameters, OptimizerOptions};
use crate::plan::{ParamPlan, Plan};
use crate::random::mix_key;
use crate::tensor::{MeshShard, StateRange};

/// One parameter's memory, for the duration of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ParamPointers {
    pub id: usize,
    /// Null only if `delta` is not, and then it reads as zeros.
    pub weights: Address,
    pub gradient: Address,
    /// Null if the parameter has no low-precision copy.
    pub low_precision_weights: Address,
    /// If not null, it receives the delta, and the weights are only read.
    pub delta: Address,
}

/// Everything that one step reads. It has been checked before a backend sees it.
#[derive(Clone, Copy)]
pub struct StepContext<'a> {
    pub plan: &'a Plan,
    /// The parameters that have a gradient.
    pub tensors: &'a [ParamPointers],
    /// Indexed by [`ParamPlan::arrays`].
    pub state: &'a [Address],
    pub options: OptimizerOptions,
    /// This and `hyperparameters` are indexed by group.
    pub groups: &'a [GroupOptions],
    pub hyperparameters: &'a [Hyperparameters],
    /// Overrides the refresh schedule.
    pub refresh: Option<bool>,
    pub has_all_reduce: bool,
    pub state_scans: &'a StateScans,
    pub device: DeviceArgs,
}

/// Which parameters' caller-owned state is known to be finite.
#[derive(Default)]
pub struct StateScans {
    /// It grows whenever the caller may have written the state.
    epoch: u64,
    /// By id, the epoch of the last scan.
    pub scanned_in: Vec<Option<u64>>,
}

impl StateScans {
    pub fn invalidate_all(&mut self) {
        self.epoch += 1;
    }

    pub fn mark_scanned(&mut self, id: usize) {
        self.scanned_in[id] = Some(self.epoch);
    }
}

/// The arguments of a step that only the C API has. Their addresses are on the optimizer's device.
#[derive(Clone, Copy, Default)]
pub struct DeviceArgs {
    pub stream: Address,
    /// A table on the device, with a row for each group, that replaces [`StepContext::hyperparameters`].
    pub hyperparameters: Option<(Address, Dtype)>,
    pub workspace: Option<CallerWorkspace>,
    /// With `state=host`: whether only the handle's own steps have written the state since its last step.
    pub state_unchanged: bool,
    /// Whether the caller guarantees that its state arrays are aligned and overlap nothing.
    pub is_state_disjoint: bool,
    /// If not null, the caller's [`super::decision::SkipHistory`], which replaces those of the parameters.
    pub skip_history: Address,
    /// If not null, a `u32` with the consecutive skips before this step, which `skip_history` may lack.
    pub consecutive_skip_count: Address,
    /// If not null, it receives a [`super::decision::StepRecord`], and each parameter's counts are followed by space
    /// for a [`super::decision::ParamRecord`].
    pub step_record: Address,
    /// If not null, an `f64` on a GPU that replaces the option `clip_norm`.
    pub clip_norm: Address,
}

/// The alignment of a [`CallerWorkspace`], in bytes, which is the one that cuBLAS requires.
pub const WORKSPACE_ALIGNMENT: usize = 256;

/// Device memory that the caller provides for one step.
#[derive(Clone, Copy, Default)]
pub struct CallerWorkspace {
    pub start: Address,
    pub bytes: usize,
}

impl CallerWorkspace {
    /// Whether it shares a byte with the `bytes` from `start` on.
    pub fn overlaps(&self, start: Address, bytes: usize) -> bool {
        let own_start = self.start.0.addr();
        let other_start = start.0.addr();
        own_start.max(other_start)
            < own_start.saturating_add(self.bytes).min(other_start.saturating_add(bytes))
    }
}

impl<'a> StepContext<'a> {
    pub fn param(&self, pointers: &ParamPointers) -> &'a ParamPlan {
        &self.plan.params[pointers.id]
    }

    /// Whether the step must check that a parameter's state is finite.
    pub fn needs_state_scan(&self, pointers: &ParamPointers) -> bool {
        self.options.has_caller_state
            && self.state_scans.scanned_in[pointers.id] != Some(self.state_scans.epoch)
    }

    pub(super) fn iter_shards(&self) -> impl Iterator<Item = &'a ParamPointers> {
        self.tensors.iter().filter(|pointers| self.param(pointers).param.is_shard())
    }

    pub(super) fn has_shards(&self) -> bool {
        self.iter_shards().next().is_some()
    }

    /// Identifies the step's shard number `position` across processes.
    pub(super) fn hash_shard(&self, param: &ParamPlan, position: u64) -> u64 {
        let ParamPlan { param, key, first_batched_weight, .. } = param;
        let MeshShard { row_axes, column_axes, row_state, column_state, .. } = param.mesh;
        let shape = (param.get_global_matrices(), param.dtype.compute_dtype());
        let is_split = param.get_splits().map(|split| split.is_some());
        let mesh = (
            is_split,
            row_axes,
            column_axes,
            param.get_replica_count(),
            row_state.is_some(),
            column_state.is_some(),
            param.get_shard_lens(),
        );
        let batches = (first_batched_weight, self.plan.count_batched_weights(), self.plan.get_batch_count());
        compute_hash((position, key, shape, mesh, batches))
    }

    /// The handle's options that all processes must share.
    pub(super) fn hash_handle_options(&self, has_shards: bool) -> u64 {
        let OptimizerOptions { clip_norm, fails_on_nonfinite, seed, .. } = self.options;
        compute_hash((get_bits(clip_norm), fails_on_nonfinite, has_shards.then_some((seed, self.refresh))))
    }

    /// A parameter's group options, except for its [`Hyperparameters`], which may be on the device. `None` if the processes
    /// need not share them.
    pub(super) fn hash_group_options(&self, param: &ParamPlan, has_shards: bool) -> Option<u64> {
        (has_shards && !param.param.is_exclusive).then(|| {
            let GroupOptions { rule_config, refresh_every, scalars, .. } = self.groups[param.param.group];
            // The default name of a replicated parameter holds its id, which depends on the partition.
            let key = param.param.is_shard().then_some(param.key);
            compute_hash((key, rule_config, refresh_every, scalars.map(get_bits)))
        })
    }

    pub(super) fn compute_coverage(&self) -> Coverage {
        let mut actual = Wrapping(0);
        let mut expected = Wrapping(0);
        for ParamPlan { param, key, .. } in self.iter_shards().map(|pointers| self.param(pointers)) {
            let hash_index = |axis: usize, index: usize| {
                Wrapping(if index == 0 {
                    0
                } else {
                    mix_key(mix_key(*key, axis as u64), index as u64) as u32
                })
            };
            let offsets = param.get_offsets();
            let global_lens = param.get_global_matrices();
            // Each item is an axis among the stack, the rows and the columns, with a range of its local indices.
            let mut add_block = |ranges: &[(usize, StateRange)]| {
                let hash_range = |&(axis, StateRange { start, len }): &(usize, StateRange)| {
                    hash_index(axis, offsets[axis] + start + len) - hash_index(axis, offsets[axis] + start)
                };
                actual += ranges.iter().map(hash_range).product::<Wrapping<u32>>();
                let whole: Wrapping<u32> =
                    ranges.iter().map(|&(axis, _)| hash_index(axis, global_lens[axis])).product();
                expected += whole * Wrapping(param.get_replica_count() as u32);
            };
            let lens = param.matrices();
            let block @ [stack, ..] = [0, 1, 2].map(|axis| (axis, StateRange { start: 0, len: lens[axis] }));
            add_block(&block);
            for (axis, range) in [(1, param.mesh.row_state), (2, param.mesh.column_state)] {
                range.inspect(|&range| add_block(&[stack, (axis, range)]));
            }
        }
        Coverage { actual: actual.0.into(), expected: expected.0.into() }
    }
}

fn compute_hash(value: impl Hash) -> u64 {
    let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The same for both zeros.
pub(super) fn get_bits(value: f64) -> u64 {
    (value + 0.0).to_bits()
}
