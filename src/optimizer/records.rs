//! Writes a CPU step's statistics to the caller's memory. On a GPU the kernel `commit_counters` does.

use super::Optimizer;
use crate::backend::decision::{PARAM_RECORD_OFFSET, ParamRecord, StepRecord};
use crate::optimizer::Outcome;

impl Optimizer {
    /// # Safety
    /// The validator must hold the step that has just run, with a `step_record` that meets its contract.
    pub(super) unsafe fn write_records(&self) {
        let skipped_param = match self.outcome() {
            Outcome::Skipped { param: Some(id) } => id as u32 + 1,
            _ => 0,
        };
        let record = StepRecord { grad_norm: self.backend.get_step_stats().norm as f32, skipped_param };
        // SAFETY: the caller's contract.
        unsafe { self.validator.device.step_record.cast::<StepRecord>().write(record) };
        for tensors in self.validator.tensors.iter().filter(|_| self.outcome() == Outcome::Applied) {
            let stats = self.backend.get_param_stats(tensors.id);
            let record = ParamRecord {
                update_norm: stats.update_squared_norm.sqrt() as f32,
                captured_fraction: stats.captured_fraction as f32,
            };
            let counts = self.validator.caller_state[self.plan.params[tensors.id].arrays().end - 1];
            // SAFETY: the caller's contract.
            unsafe { counts.add(PARAM_RECORD_OFFSET).cast::<ParamRecord>().write(record) };
        }
    }
}
