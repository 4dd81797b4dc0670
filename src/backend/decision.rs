//! The data behind a step's decision that all backends share. cbindgen copies it to the CUDA kernels' header.

use bytemuck_derive::{Pod, Zeroable};

use crate::error::{Error, Result, ensure, error};

/// A skipped step fails if this many of the last [`SKIP_WINDOW`] steps were skipped, itself included. A loss scaler
/// that halves its scale on each skip needs far fewer.
pub const SKIP_LIMIT: u64 = 100;
pub const SKIP_WINDOW: u64 = 200;
pub const SKIP_HISTORY_WORDS: usize = 4;
const _: () = assert!(SKIP_WINDOW.div_ceil(64) == SKIP_HISTORY_WORDS as u64);

/// Bit `k % 64` of word `k / 64` is set if the step `k` steps before the last was skipped.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct SkipHistory {
    pub words: [u64; SKIP_HISTORY_WORDS],
}

/// The statistics of a step, for a caller that keeps them in its state.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct StepRecord {
    pub grad_norm: f32,
    /// One more than the id of the parameter that caused a skip, or 0.
    pub skipped_param: u32,
}

/// The statistics of a parameter's last applied step, [`PARAM_RECORD_OFFSET`] bytes after the start of its counts.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ParamRecord {
    pub update_norm: f32,
    pub captured_fraction: f32,
}

pub const PARAM_RECORD_OFFSET: usize = 48;

/// The part of word `index` that holds the last `step_count` steps.
fn compute_window_mask(step_count: u64, index: usize) -> u64 {
    let bit_count = step_count.saturating_sub(64 * index as u64).min(64);
    !u64::MAX.unbounded_shl(bit_count as u32)
}

impl SkipHistory {
    /// Marks the last `skip_count` steps as skipped.
    pub fn merge_consecutive_skips(&mut self, skip_count: u64) {
        for (index, word) in self.words.iter_mut().enumerate() {
            *word |= compute_window_mask(skip_count, index);
        }
    }

    /// Appends a step, and returns the number of skips in the window.
    pub fn record_step(&mut self, is_skipped: bool) -> u64 {
        let mut carry = u64::from(is_skipped);
        for (index, word) in self.words.iter_mut().enumerate() {
            let shifted = *word << 1 | carry;
            carry = *word >> 63;
            *word = shifted & compute_window_mask(SKIP_WINDOW, index);
        }
        self.count_skips()
    }

    pub fn count_skips(&self) -> u64 {
        self.words.iter().map(|word| u64::from(word.count_ones())).sum()
    }
}

pub fn create_skip_limit_error(skip_count: u64, reason: &str) -> Error {
    error!(NonFinite, "{skip_count} of the last {SKIP_WINDOW} steps were skipped: {reason}")
}

/// The sums over ranks of a hash and of its square. The ranks' hashes are equal only if they have no variance.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct HashSums {
    pub sum: f64,
    pub square_sum: f64,
}

/// The low bits of a hash that [`HashSums`] drops, so that its sums are exact.
pub const HASH_SHIFT: u32 = 48;

impl HashSums {
    pub fn new(hash: u64) -> Self {
        let sum = (hash >> HASH_SHIFT) as f64;
        Self { sum, square_sum: sum * sum }
    }

    fn is_uniform(&self, rank_count: f64) -> bool {
        rank_count * self.square_sum == self.sum * self.sum
    }
}

/// Hashes of global indices, modulo 2³², added up over a rank's shards. The hash of index 0 is 0.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Coverage {
    /// For each shard, the product over its splits of the hash of the end less that of the start. The sum over ranks
    /// telescopes only for an exact cover.
    pub actual: f64,
    /// The same for each unsharded parameter, times its replica count.
    pub expected: f64,
}

/// What the ranks add up in a step's first all-reduce. Every check reads only the sums, so all ranks decide alike.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct RankSums {
    /// Of the gradients that are not replicated.
    pub squared_norm: f64,
    /// The ranks that have a reason to skip.
    pub skip_count: f64,
    /// The ranks whose state is not finite.
    pub nonfinite_state_count: f64,
    pub rank_count: f64,
    /// Of the shards' names, order, shapes and counts. Ranks that differ in those would wait for different sums.
    pub shards: HashSums,
    pub options: HashSums,
    pub coverage: Coverage,
}

impl RankSums {
    /// The number of f64 values.
    pub(super) const LEN: usize = size_of::<Self>() / size_of::<f64>();

    /// Checks that the ranks take the same step.
    pub fn check_agreement(&self) -> Result<()> {
        ensure!(
            self.shards.is_uniform(self.rank_count),
            InvalidArgument,
            "the processes disagree on which shards have a gradient, or on their names, order, global shapes, \
             mesh axes, shard lengths, replica_count, shard_batches or step counts"
        );
        ensure!(
            self.options.is_uniform(self.rank_count),
            InvalidArgument,
            "the processes disagree on options: clip_norm and nonfinite must be equal, and in a step with shards \
             also seed, refresh, and the lr, grad_multiplier and group options of each parameter that is not dealt"
        );
        ensure!(
            f64::from(self.coverage.actual as u64 as u32) * self.rank_count == self.coverage.expected,
            InvalidArgument,
            "the shards of a parameter overlap or omit rows, columns or matrices: over all processes, the ranges \
             that start at row_offset, column_offset and matrix_offset must hold each weight replica_count times, and \
             the state ranges must partition their sides"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skip_history_counts_the_last_200_steps() {
        let outcomes: Vec<bool> = (0..1000u32).map(|step| step * step % 7 < 2 && step < 700).collect();
        let mut history = SkipHistory::default();
        for (step, &is_skipped) in outcomes.iter().enumerate() {
            let expected = outcomes[step.saturating_sub(199)..=step].iter().filter(|&&skip| skip).count();
            assert_eq!(history.record_step(is_skipped), expected as u64);
        }
        history.merge_consecutive_skips(70);
        assert_eq!(history.words, [u64::MAX, 63, 0, 0]);
    }
}
