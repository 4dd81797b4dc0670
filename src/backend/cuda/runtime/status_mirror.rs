//! The host's copy of the device's status block: the decision, each parameter's status, and each matrix's
//! conditions, in that order. It is refreshed when the host synchronizes.

use crate::backend::cuda::abi::{
    COUNTS_CHANGED, INVALID_HYPERPARAMETERS, NOT_FINITE, ParamStatus, REMOTE_GRADIENT, REMOTE_STATE,
    STATE_NOT_FINITE, StepDecision, TOO_LARGE,
};
use crate::backend::{SkipReason, StepStats};

#[derive(Clone)]
pub struct StatusMirror {
    words: Vec<u64>,
    params: usize,
}

impl StatusMirror {
    pub fn get_status_offset(id: usize) -> usize {
        size_of::<StepDecision>() + id * size_of::<ParamStatus>()
    }

    pub fn bytes(params: usize, matrices: usize) -> usize {
        Self::get_status_offset(params).saturating_add(matrices.div_ceil(2).saturating_mul(size_of::<u64>()))
    }

    /// Before any step.
    pub fn new(applied: u64, skipped: u64) -> Self {
        let decision = StepDecision { applied, skipped, ..StepDecision::default() };
        Self { words: bytemuck::cast_slice(&[decision]).to_vec(), params: 0 }
    }

    /// The same, with capacity for more parameters.
    pub fn resize(&self, params: usize, matrices: usize) -> Self {
        let mut words = self.words[..Self::get_status_offset(self.params) / size_of::<u64>()].to_vec();
        words.resize(Self::bytes(params, matrices) / size_of::<u64>(), 0);
        Self { words, params }
    }

    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.words)
    }

    pub fn get_decision(&self) -> &StepDecision {
        bytemuck::from_bytes(&self.as_bytes()[..size_of::<StepDecision>()])
    }

    pub fn get_statuses(&self) -> &[ParamStatus] {
        bytemuck::cast_slice(
            &self.as_bytes()[Self::get_status_offset(0)..Self::get_status_offset(self.params)],
        )
    }

    pub fn get_conditions(&self) -> &[u32] {
        bytemuck::cast_slice(&self.as_bytes()[Self::get_status_offset(self.params)..])
    }

    pub fn get_step_stats(&self) -> StepStats {
        let StepDecision { applied, skipped, norm, recent_skip_count, skip_reason, nonfinite_state, .. } =
            *self.get_decision();
        let id = (skip_reason >> 2) as usize;
        let skip_reason = match skip_reason & 3 {
            NOT_FINITE => Some(SkipReason::NonFinite(id)),
            TOO_LARGE => Some(SkipReason::Huge(id)),
            INVALID_HYPERPARAMETERS => Some(SkipReason::Hyperparameters(id)),
            _ if skip_reason == COUNTS_CHANGED => Some(SkipReason::CountsChanged),
            _ if skip_reason == STATE_NOT_FINITE => Some(SkipReason::from_state_location(nonfinite_state)),
            _ if skip_reason == REMOTE_STATE => Some(SkipReason::StateElsewhere),
            _ => (skip_reason == REMOTE_GRADIENT).then_some(SkipReason::Elsewhere),
        };
        StepStats { applied_count: applied, skipped_count: skipped, norm, skip_reason, recent_skip_count }
    }
}
