//! The batches in which shards are stepped.
//!
//! A shard keeps its scratch while it waits for an all-reduce, so shards run in consecutive batches, which share that
//! memory.

use std::ops::Range;

use super::{ParamPlan, Plan};
use crate::ir::Program;
use crate::options::{MAX_SHARD_BATCHES, RuleConfig};
use crate::rules;

const MIN_AUTO_BATCHES: u128 = 12;
/// Scratch of fewer bytes is not worth further collectives.
const MIN_SCRATCH_LIMIT: u128 = 8 << 20;

/// The memory of a matrix's first shard, on which all processes agree. It is zero unless the division is regular.
#[derive(Clone, Copy, Default)]
pub(super) struct ShardFootprint {
    weight_bytes: usize,
    scratch_bytes: usize,
}

impl ShardFootprint {
    pub fn new(rule_config: RuleConfig, program: &Program) -> Self {
        program.matrix_shape.get_nominal_shard().map_or_default(|shape| Self {
            weight_bytes: shape.rows * shape.columns * shape.compute_dtype.size(),
            scratch_bytes: rules::build_program(rule_config, shape).estimate_scratch_bytes(),
        })
    }
}

impl Plan {
    /// The number of batches of a step, which is the same in all processes.
    pub fn get_batch_count(&self) -> usize {
        if self.count_batched_weights() == 0 {
            return 1;
        }
        self.batch_count_option
            .unwrap_or_else(|| *self.auto_batch_count.get_or_init(|| self.select_batch_count()))
    }

    /// Enough batches to keep the shards' scratch within the size of their weights, which is half of AdamW's state.
    fn select_batch_count(&self) -> usize {
        let (mut weight_bytes, mut scratch_bytes) = (0, 0);
        for param in &self.params {
            let footprint = self.shard_footprints[param.program];
            // The local count of a divided stack may differ between processes.
            let matrix_count = param.param.get_global_matrices()[0] as u128;
            weight_bytes += matrix_count * footprint.weight_bytes as u128;
            scratch_bytes += matrix_count * footprint.scratch_bytes as u128;
        }
        let count = scratch_bytes.div_ceil(weight_bytes.max(MIN_SCRATCH_LIMIT));
        count.clamp(MIN_AUTO_BATCHES, MAX_SHARD_BATCHES as u128) as usize
    }

    pub fn count_batched_weights(&self) -> u128 {
        self.params.last().map_or(0, |last| last.first_batched_weight + last.param.count_batched_weights())
    }

    /// The matrices of `param` that run in `batch`. Those that wait for no all-reduce run in the last one.
    ///
    /// The batches are consecutive, and have about equal global weight counts. All processes that hold parts of a matrix
    /// therefore assign it to the same one.
    pub fn get_batch_matrices(&self, param: &ParamPlan, batch: usize) -> Range<usize> {
        let batch_count = self.get_batch_count();
        if !self.programs[param.program].matrix_shape.is_shard() {
            return 0..if batch + 1 == batch_count { param.matrices } else { 0 };
        }
        let weight_count = param.param.count_batched_weights();
        let [start, end] = [batch, batch + 1].map(|boundary| {
            let first_weight = self.count_batched_weights() * boundary as u128 / batch_count as u128;
            let earlier_weights = first_weight.saturating_sub(param.first_batched_weight).min(weight_count);
            (earlier_weights * param.matrices as u128).div_ceil(weight_count) as usize
        });
        start..end
    }

    /// The largest sum over one batch of `get_size`, which is given the program index of each matrix that is a shard.
    pub fn compute_max_batch_sum(&self, get_size: impl Fn(usize) -> usize) -> usize {
        let sum_batch = |batch| {
            let shards =
                self.params.iter().filter(|param| self.programs[param.program].matrix_shape.is_shard());
            shards
                .map(|param| {
                    self.get_batch_matrices(param, batch).len().saturating_mul(get_size(param.program))
                })
                .fold(0, usize::saturating_add)
        };
        (0..self.get_batch_count()).map(sum_batch).fold(0, usize::max)
    }
}
