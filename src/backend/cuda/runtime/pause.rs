//! Enqueues a step from one all-reduce to the next.
//!
//! The caller's workspace holds a copy of the arena's statuses and reductions, and then the scratch.
//! [`Progress::position`] is the index of the pending command, and a number that identifies the pause.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::arena::DeviceArena;
use super::backend::Cuda;
use super::runner::{Queue, Runner};
use crate::backend::cuda::driver::{ContextGuard, Gpu};
use crate::backend::cuda::lower::{self, Target};
use crate::backend::cuda::pointer::Ptr;
use crate::backend::pause::{Direction, PausedStep, Progress, stages};
use crate::backend::{StepContext, WORKSPACE_ALIGNMENT};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::memory::Address;
use crate::plan::Plan;

/// The workspace is sized before a device is chosen, for any device with up to this many multiprocessors.
const MAX_MULTIPROCESSOR_COUNT: usize = 256;

fn get_scratch_offset(arena: &DeviceArena) -> usize {
    arena.get_retained_bytes().next_multiple_of(WORKSPACE_ALIGNMENT)
}

fn count_workspace_bytes(arena: &DeviceArena) -> usize {
    get_scratch_offset(arena).saturating_add(arena.scratch_bytes)
}

/// The size of [`PausedStep::workspace`].
pub fn count_pause_bytes(plan: &Plan, tf32: bool) -> usize {
    let counts = (0..=MAX_MULTIPROCESSOR_COUNT).step_by(lower::MULTIPROCESSORS_PER_BLOCK).skip(1);
    let sizes = counts.map(|multiprocessor_count| {
        let target = Target { tf32, multiprocessor_count };
        let executables: Vec<_> =
            plan.programs.iter().map(|program| Arc::new(lower::lower(program, target))).collect();
        count_workspace_bytes(&DeviceArena::new(plan, &executables))
    });
    sizes.fold(0, usize::max)
}

fn enter_device(index: u16, stream: Address) -> Result<ContextGuard> {
    Gpu::open(Some(index))?.enter_for_stream(stream.cast())
}

/// Copies from device `index` after the work on `stream`, and waits for that.
///
/// # Safety
/// `stream` must be valid, and `source` must hold as many bytes as `target`.
pub unsafe fn download(index: u16, stream: Address, source: Address, target: &mut [u8]) -> Result<()> {
    // SAFETY: the caller's contract.
    unsafe { enter_device(index, stream)?.download(source.into(), target, stream.cast()) }
}

/// The reverse of [`download`].
///
/// # Safety
/// Likewise.
pub unsafe fn upload(index: u16, stream: Address, source: &[u8], target: Address) -> Result<()> {
    // SAFETY: the caller's contract.
    unsafe { enter_device(index, stream)?.upload_on_stream(target.into(), source, stream.cast()) }
}

/// # Safety
/// The addresses in `paused`, and those that the result is called with, must be valid, and so must the stream.
unsafe fn create_copier(
    queue: Queue,
    paused: &mut PausedStep,
    direction: Direction,
) -> impl FnMut(Address, usize, Dtype, u32) -> Result<()> {
    move |data, len, dtype, mesh_axes| {
        let [source, target] = paused.locate_copy(direction, data, len, dtype, mesh_axes)?.map(Ptr::from);
        // SAFETY: both hold `len` elements.
        unsafe { queue.context_guard.enqueue_copy(source, target, len * dtype.size(), queue.stream) }
    }
}

impl Runner {
    /// Saves or restores the arena's statuses and reductions.
    ///
    /// # Safety
    /// The stream must be valid, and the workspace must have been checked.
    unsafe fn copy_retained(&self, queue: Queue, workspace: Address, direction: Direction) -> Result<()> {
        let own = self.arena.get_status_block().cast();
        let [source, target] = match direction {
            Direction::ToCaller => [own, workspace.into()],
            Direction::FromCaller => [workspace.into(), own],
        };
        // SAFETY: the caller's contract.
        unsafe {
            queue.context_guard.enqueue_copy(source, target, self.arena.get_retained_bytes(), queue.stream)
        }
    }
}

impl Cuda {
    /// # Safety
    /// As for [`Backend::advance_step`](crate::backend::Backend::advance_step).
    pub(super) unsafe fn run_to_pause(
        &mut self,
        step: &StepContext,
        paused: &mut PausedStep,
    ) -> Result<Progress> {
        let progress @ Progress { stage, position: [command_index, pause_id, _] } = paused.progress;
        let workspace = paused.workspace;
        let is_last_pause = self.last_pause.take() == Some((pause_id, workspace));
        // SAFETY: the caller's contract.
        unsafe {
            let mode = self.begin_call(step)?;
            let arena = &mut self.get_runner().arena;
            paused.check_workspace(count_workspace_bytes(arena))?;
            arena.scratch = workspace.add(get_scratch_offset(arena)).into();
            if stage == stages::START {
                self.enqueue_norms(step, mode)?;
                self.enqueue(step, |runner, queue, _| {
                    runner
                        .reduce_norms(queue, Some(&mut create_copier(queue, paused, Direction::ToCaller)))?;
                    runner.copy_retained(queue, workspace, Direction::ToCaller)
                })?;
                return Ok(Progress { stage: stages::DECISION, ..Progress::default() });
            }

            // This handle still has the statuses and the commands, unless another ran in between or a buffer has moved.
            let is_current = self.enqueue(step, |runner, queue, _| {
                let is_current = runner.upload_descriptor(queue, step, mode)? && is_last_pause;
                if !is_current {
                    runner.copy_retained(queue, workspace, Direction::FromCaller)?;
                }
                if stage == stages::DECISION {
                    runner.sum_over_ranks(&mut create_copier(queue, paused, Direction::FromCaller))?;
                    runner.launch_decision(queue)?;
                }
                Ok(is_current)
            })?;
            if !is_current {
                self.await_decision(step)?;
                self.enqueue(step, |runner, queue, conditions| runner.plan_update(queue, step, conditions))?;
            }
            let pending_index = self.enqueue(step, |runner, queue, _| {
                let first = match stage {
                    stages::DECISION => 0,
                    stages::UPDATE => {
                        let totals = (runner.find_all_reduces(command_index as usize))
                            .filter(|totals| totals.start as u64 == command_index)
                            .ok_or_else(|| progress.create_error())?;
                        let mut copy = create_copier(queue, paused, Direction::FromCaller);
                        runner.enqueue_commands(queue, totals.clone(), Some(&mut copy))?;
                        totals.end
                    }
                    _ => return Err(progress.create_error()),
                };
                let Some(sums) = runner.find_all_reduces(first) else {
                    return runner.finish_update(queue, first, None).map(|()| None);
                };
                let mut copy = create_copier(queue, paused, Direction::ToCaller);
                runner.enqueue_commands(queue, first..sums.end, Some(&mut copy))?;
                runner.copy_retained(queue, workspace, Direction::ToCaller).map(|()| Some(sums.start as u64))
            })?;
            let Some(pending_index) = pending_index else {
                self.end_call(step)?;
                return Ok(Progress { stage: stages::FINISHED, ..Progress::default() });
            };
            static NEXT_PAUSE_ID: AtomicU64 = AtomicU64::new(1);
            let pause_id = NEXT_PAUSE_ID.fetch_add(1, Ordering::Relaxed);
            self.last_pause = Some((pause_id, workspace));
            Ok(Progress { stage: stages::UPDATE, position: [pending_index, pause_id, 0] })
        }
    }
}
