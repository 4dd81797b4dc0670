//! Decides from the squared norms whether a step is applied, and computes its clipping factor.

use super::arena::Arena;
use super::context::get_counts_ptr;
use crate::backend::decision::{HashSums, RankSums};
use crate::backend::{AllReduce, SkipReason, StepContext, get_bits, get_squared_norm_limit};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::ir::reductions;
use crate::memory::Address;
use crate::random::mix_key;

/// What one process knows before the first all-reduce.
pub struct LocalNorms {
    replicated_squared_norm: f64,
    partitioned_squared_norm: f64,
    skip_reason: Option<SkipReason>,
}

impl LocalNorms {
    /// `state_skip_reason` is the result of the state's scan.
    ///
    /// # Safety
    /// The norms of `step` must be in `arena`.
    pub unsafe fn new(step: &StepContext, arena: &Arena, state_skip_reason: Option<SkipReason>) -> Self {
        let mut replicated_squared_norm = 0.0;
        let mut partitioned_squared_norm = 0.0;
        let mut skip_reason = state_skip_reason;
        for pointers in step.tensors {
            let param = step.param(pointers);
            // SAFETY: every matrix has this reduction, and its tasks have finished.
            let unscaled = unsafe {
                arena.sum_reduction(pointers.id, param.matrices, reductions::GRADIENT_SQUARED_NORM)
            };
            let squared_norm = unscaled * step.hyperparameters[param.param.group].grad_multiplier.powi(2);
            if !unscaled.is_finite() {
                skip_reason.get_or_insert(SkipReason::NonFinite(pointers.id));
            } else if squared_norm > get_squared_norm_limit(param) {
                skip_reason.get_or_insert(SkipReason::Huge(pointers.id));
            }
            if param.param.is_shard() || param.param.is_exclusive {
                partitioned_squared_norm += squared_norm / param.param.get_replica_count() as f64;
            } else {
                replicated_squared_norm += squared_norm;
            }
        }
        Self { replicated_squared_norm, partitioned_squared_norm, skip_reason }
    }

    /// # Safety
    /// The state of `step` must be valid.
    pub unsafe fn create_sums(&self, step: &StepContext) -> RankSums {
        RankSums {
            squared_norm: self.partitioned_squared_norm,
            skip_count: self.skip_reason.is_some().into(),
            nonfinite_state_count: matches!(self.skip_reason, Some(SkipReason::State { .. })).into(),
            rank_count: 1.0,
            // SAFETY: the state of `step` is valid.
            shards: HashSums::new(unsafe { hash_shards(step) }),
            options: HashSums::new(hash_options(step)),
            coverage: step.compute_coverage(),
        }
    }
}

/// The global norm, and the reason to skip if there is one. `state_skip_reason` is the result of the state's scan.
///
/// # Safety
/// The norms of `step` must be in `arena`, and its state must be valid.
pub unsafe fn decide_step(
    step: &StepContext,
    arena: &Arena,
    state_skip_reason: Option<SkipReason>,
    all_reduce: Option<&mut AllReduce>,
) -> Result<(f64, Option<SkipReason>)> {
    // SAFETY: the caller's contract.
    let local @ LocalNorms { replicated_squared_norm, mut partitioned_squared_norm, mut skip_reason } =
        unsafe { LocalNorms::new(step, arena, state_skip_reason) };
    if let Some(all_reduce) = all_reduce {
        // SAFETY: the caller's contract.
        let mut sums = unsafe { local.create_sums(step) };
        all_reduce(Address::from_ptr(&raw mut sums), RankSums::LEN, Dtype::F64, 0)?;
        sums.check_agreement()?;
        partitioned_squared_norm = sums.squared_norm;
        skip_reason = state_skip_reason
            .or((sums.nonfinite_state_count > 0.0).then_some(SkipReason::StateElsewhere))
            .or(skip_reason)
            .or((sums.skip_count > 0.0).then_some(SkipReason::Elsewhere));
    }
    Ok(((replicated_squared_norm + partitioned_squared_norm).sqrt(), skip_reason))
}

/// The hash for [`RankSums::shards`].
///
/// # Safety
/// The step's state must be valid.
unsafe fn hash_shards(step: &StepContext) -> u64 {
    let shards = step.iter_shards();
    let hashes = shards.zip(0..).map(|(pointers, position)| {
        // SAFETY: the counts are part of the valid state.
        let counts = unsafe { *get_counts_ptr(step, pointers) };
        mix_key(mix_key(step.hash_shard(step.param(pointers), position), counts.calls), counts.steps)
    });
    hashes.fold(0, u64::wrapping_add)
}

/// The hash for [`RankSums::options`].
fn hash_options(step: &StepContext) -> u64 {
    let has_shards = step.has_shards();
    let hashes = step.tensors.iter().map(|pointers| step.param(pointers)).filter_map(|param| {
        let hyperparameters = step.hyperparameters[param.param.group].row().map(get_bits);
        Some(hyperparameters.into_iter().fold(step.hash_group_options(param, has_shards)?, mix_key))
    });
    hashes.fold(step.hash_handle_options(has_shards), u64::wrapping_add)
}

/// The factor of `torch.nn.utils.clip_grad_norm_`.
pub fn compute_clip_factor(norm: f64, clip_norm: f64) -> f64 {
    if clip_norm > 0.0 { (clip_norm / (norm + 1e-6)).min(1.0) } else { 1.0 }
}
