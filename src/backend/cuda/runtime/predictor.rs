//! What the host can predict about a step without waiting for the device.
//!
//! The device decides whether a step is skipped, is the first or refreshes, and a kernel that is not needed returns
//! at once. The host launches every pass that might be needed: all of them until it has read a parameter's counts,
//! and from then on those that the counts select. The device checks each prediction; see `Entry::omitted_conditions`.
//!
//! The host waits for the decision only before a call that it cannot take back: a library's on a rare condition, or a
//! sum across processes.

use std::sync::Arc;

use crate::backend::cuda::abi::{ParamStatus, SKIPPED};
use crate::backend::cuda::lower::{Executable, RARE_CONDITIONS, get_condition_bit};
use crate::backend::{ParamPointers, StepContext};
use crate::ir::Condition;

/// What the host knows about one parameter's counts.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum CountKnowledge {
    #[default]
    Unknown,
    /// The parameter's [`ParamStatus`] on the device describes its last call.
    OnDevice,
    /// That status is being copied to the host, and `later_calls` have been enqueued after the copy.
    Copying { later_calls: u64 },
    /// The parameter has had an applied step, and `calls` calls.
    Known { calls: u64 },
}

impl CountKnowledge {
    /// The counts after the call that `status` describes and `later_calls` more.
    fn from_status(status: &ParamStatus, later_calls: u64) -> Self {
        if status.step > 1 || status.is_skipped == 0 {
            Self::Known { calls: status.calls.saturating_add(1).saturating_add(later_calls) }
        } else {
            Self::OnDevice
        }
    }
}

#[derive(Default)]
pub struct ConditionPredictor {
    /// Indexed by parameter id.
    counts: Vec<CountKnowledge>,
    has_shards: bool,
    /// Whether a call has begun and not ended. If it failed, its effect on the counts is unknown.
    is_call_open: bool,
    /// Whether a step has been captured. A graph may then have replayed it any number of times.
    has_graph: bool,
}

impl ConditionPredictor {
    /// Adopts a new plan. Any copy of the statuses is abandoned.
    pub fn prepare(&mut self, param_count: usize, has_shards: bool) {
        self.counts.resize(param_count, CountKnowledge::Unknown);
        for counts in self.counts.iter_mut().filter(|counts| matches!(counts, CountKnowledge::Copying { .. }))
        {
            *counts = CountKnowledge::OnDevice;
        }
        self.has_shards = has_shards;
    }

    pub fn forget_counts(&mut self) {
        self.counts.fill(CountKnowledge::Unknown);
    }

    pub fn has_graph(&self) -> bool {
        self.has_graph
    }

    /// Whether the counts that the host knows still hold for `step`. A caller that owns the state may reset it
    /// between the replays of a graph.
    fn trusts_counts(step: &StepContext, is_capturing: bool) -> bool {
        !step.options.has_caller_state || step.device.state_unchanged && !is_capturing
    }

    /// The conditions that `step` may be for a parameter.
    pub fn predict_conditions(&self, step: &StepContext, tensors: &ParamPointers, is_capturing: bool) -> u32 {
        let calls = match self.counts[tensors.id] {
            CountKnowledge::Known { calls } if Self::trusts_counts(step, is_capturing) => Some(calls),
            _ => None,
        };
        let param = step.param(tensors);
        let program = &step.plan.programs[param.program];
        let may_be_due = || {
            let options = &step.groups[param.param.group];
            let is_due = |calls: u64| program.refresh_schedule.is_due(calls.saturating_add(1), options);
            is_capturing || self.has_graph || program.refresh_trigger.is_some() || calls.is_none_or(is_due)
        };
        let mut conditions =
            get_condition_bit(Condition::Always) | get_condition_bit(Condition::Later) | SKIPPED;
        if calls.is_none() {
            conditions |= get_condition_bit(Condition::First);
        }
        if step.refresh.unwrap_or_else(may_be_due) {
            conditions |= get_condition_bit(Condition::Refresh) | get_condition_bit(Condition::LaterRefresh);
        }
        conditions
    }

    /// Why `step` must wait for its decision, if it must.
    pub fn find_reason_to_wait(
        &self,
        step: &StepContext,
        executables: &[Arc<Executable>],
        is_capturing: bool,
    ) -> Option<&'static str> {
        let calls_library = |tensors: &ParamPointers| {
            let library_conditions =
                executables[step.param(tensors).program].library_conditions & RARE_CONDITIONS;
            library_conditions != 0
                && library_conditions & self.predict_conditions(step, tensors, is_capturing) != 0
        };
        if step.options.fails_on_nonfinite {
            Some("nonfinite=error")
        } else if self.has_shards {
            Some("a shard")
        } else if step.has_all_reduce && !is_capturing {
            // A failure must reach all processes in the same call, or some would enter the next all-reduce alone.
            Some("an all-reduce")
        } else {
            step.tensors
                .iter()
                .any(calls_library)
                .then_some("a first step or a refresh that may call cuBLAS or cuSOLVER")
        }
    }

    /// Forgets the counts if the last call did not end.
    pub fn discard_failed_call(&mut self) {
        if std::mem::take(&mut self.is_call_open) {
            self.forget_counts();
        }
    }

    /// Records a call that is about to be enqueued.
    pub fn begin_call(&mut self, step: &StepContext, is_capturing: bool) {
        if !Self::trusts_counts(step, is_capturing) {
            self.forget_counts();
        }
        self.has_graph |= is_capturing;
        self.is_call_open = true;
    }

    /// Records a call that has been enqueued whole. `statuses` are its own, if it waited for them.
    pub fn end_call(&mut self, step: &StepContext, is_capturing: bool, statuses: Option<&[ParamStatus]>) {
        self.is_call_open = false;
        for tensors in step.tensors.iter().filter(|_| !is_capturing) {
            let counts = &mut self.counts[tensors.id];
            *counts = match (statuses, *counts) {
                (Some(statuses), _) => CountKnowledge::from_status(&statuses[tensors.id], 0),
                (None, CountKnowledge::Unknown | CountKnowledge::OnDevice) => CountKnowledge::OnDevice,
                (None, CountKnowledge::Copying { later_calls }) => {
                    CountKnowledge::Copying { later_calls: later_calls + 1 }
                }
                (None, CountKnowledge::Known { calls }) => {
                    CountKnowledge::Known { calls: calls.saturating_add(1) }
                }
            };
        }
    }

    /// Whether a copy of the statuses after `step` would improve later predictions.
    pub fn needs_copy(&self, step: &StepContext) -> bool {
        Self::trusts_counts(step, false)
            && step.tensors.iter().any(|tensors| self.counts[tensors.id] == CountKnowledge::OnDevice)
    }

    /// Records that a copy of the statuses has been enqueued after the last call.
    pub fn begin_copy(&mut self) {
        for counts in self.counts.iter_mut().filter(|counts| **counts == CountKnowledge::OnDevice) {
            *counts = CountKnowledge::Copying { later_calls: 0 };
        }
    }

    /// Takes the result of that copy.
    pub fn end_copy(&mut self, statuses: &[ParamStatus]) {
        for (counts, status) in self.counts.iter_mut().zip(statuses) {
            if let CountKnowledge::Copying { later_calls } = *counts {
                *counts = CountKnowledge::from_status(status, later_calls);
            }
        }
    }
}
