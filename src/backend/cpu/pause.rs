//! Runs a step from one all-reduce to the next. The caller's workspace holds the arena's retained part.
//!
//! [`Progress::position`] is the state scan's result before the decision, and then the batch, the round and the norm.

use std::sync::Arc;

use super::arena::Arena;
use super::schedule::Schedule;
use super::{Cpu, all_reduce, decision};
use crate::backend::decision::RankSums;
use crate::backend::pause::{Direction, PausedStep, Progress, stages};
use crate::backend::{Backend, SkipReason, StepContext, StepStats};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::memory::Address;
use crate::plan::Plan;

/// The size of [`PausedStep::workspace`].
pub fn count_pause_bytes(plan: &Plan) -> usize {
    let schedules: Vec<_> =
        plan.programs.iter().map(|program| Arc::new(Schedule::new(program.clone()))).collect();
    Arena::new(plan, &schedules, 1).retained_bytes
}

/// # Safety
/// The addresses in `paused`, and those that the result is called with, must be valid.
unsafe fn create_copier(
    paused: &mut PausedStep,
    direction: Direction,
) -> impl FnMut(Address, usize, Dtype, u32) -> Result<()> {
    move |data, len, dtype, mesh_axes| {
        let [source, target] = paused.locate_copy(direction, data, len, dtype, mesh_axes)?;
        // SAFETY: both hold `len` elements, and only one is the caller's.
        unsafe { target.0.copy_from_nonoverlapping(source.0, len * dtype.size()) };
        Ok(())
    }
}

impl Cpu {
    /// # Safety
    /// As for [`Backend::advance_step`].
    pub(super) unsafe fn run_to_pause(
        &mut self,
        step: &StepContext,
        paused: &mut PausedStep,
    ) -> Result<Progress> {
        paused.check_workspace(self.arena.retained_bytes)?;
        self.arena.retained = paused.workspace;
        let progress = paused.progress;
        // SAFETY: the caller's contract.
        unsafe {
            match (progress.stage, progress.position) {
                (stages::START, _) => self.pause_for_decision(step, paused),
                (stages::DECISION, [is_nonfinite, id, array]) => {
                    let [id, array] = [id, array].map(|index| index as usize);
                    if step.plan.params.get(id).is_none_or(|param| array >= param.state.len()) {
                        return Err(progress.create_error());
                    }
                    self.state_skip_reason = (is_nonfinite != 0).then_some(SkipReason::State { id, array });
                    self.decide_step(step, Some(&mut create_copier(paused, Direction::FromCaller)))?;
                    self.run_batches(step, paused, 0, 0)
                }
                (stages::UPDATE, [batch, round, norm_bits]) if batch < step.plan.get_batch_count() as u64 => {
                    let [batch, round] = [batch, round].map(|index| index as usize);
                    self.stats = StepStats { norm: f64::from_bits(norm_bits), ..StepStats::default() };
                    let mut copy = create_copier(paused, Direction::FromCaller);
                    if !all_reduce::complete_sums(step, &self.arena, batch, round, &mut copy)? {
                        return Err(progress.create_error());
                    }
                    drop(copy);
                    self.run_batches(step, paused, batch, round + 1)
                }
                _ => Err(progress.create_error()),
            }
        }
    }

    /// # Safety
    /// As for [`Backend::advance_step`].
    unsafe fn pause_for_decision(&mut self, step: &StepContext, paused: &mut PausedStep) -> Result<Progress> {
        // SAFETY: the caller's contract.
        unsafe {
            self.compute_norms(step)?;
            let mut sums =
                decision::LocalNorms::new(step, &self.arena, self.state_skip_reason).create_sums(step);
            let data = Address::from_ptr(&raw mut sums);
            create_copier(paused, Direction::ToCaller)(data, RankSums::LEN, Dtype::F64, 0)?;
        }
        let position = match self.state_skip_reason {
            Some(SkipReason::State { id, array }) => [1, id as u64, array as u64],
            _ => [0; 3],
        };
        Ok(Progress { stage: stages::DECISION, position })
    }

    /// Continues from `round` of `first_batch`.
    ///
    /// # Safety
    /// As for [`Backend::advance_step`]. The decision must be in `self.stats`.
    unsafe fn run_batches(
        &mut self,
        step: &StepContext,
        paused: &mut PausedStep,
        first_batch: usize,
        mut round: usize,
    ) -> Result<Progress> {
        for batch in first_batch..step.plan.get_batch_count() {
            self.executor.enqueue(step, &self.arena, batch)?;
            // SAFETY: the batch is enqueued, and the caller's contract covers the addresses.
            let has_sums = unsafe {
                self.run_round(step, round);
                let mut copy = create_copier(paused, Direction::ToCaller);
                self.stats.skip_reason.is_none()
                    && all_reduce::complete_sums(step, &self.arena, batch, round, &mut copy)?
            };
            if has_sums {
                let position = [batch as u64, round as u64, self.stats.norm.to_bits()];
                return Ok(Progress { stage: stages::UPDATE, position });
            }
            round = 0;
        }
        // SAFETY: every batch has finished.
        unsafe { self.commit_counts(step) };
        Ok(Progress { stage: stages::FINISHED, ..Progress::default() })
    }
}
