//! What a device must provide: the phases of a step, over the programs of a plan.

mod cache;
mod context;
pub mod cpu;
#[cfg(feature = "cuda-backend")]
pub mod cuda;
pub mod decision;
pub mod pause;
mod stats;

use context::get_bits;
pub use context::{CallerWorkspace, DeviceArgs, ParamPointers, StateScans, StepContext, WORKSPACE_ALIGNMENT};
use pause::{PausedStep, Progress};
use stats::get_squared_norm_limit;
pub use stats::{ParamStats, SkipReason, StepStats};

use crate::dtype::Dtype;
use crate::error::Result;
use crate::memory::Address;
use crate::plan::Plan;

/// The caller's sum over processes: it replaces `count` elements at an address, in place. The last argument is the set
/// of mesh axes to sum over, or 0 for all processes.
pub type AllReduce<'a> = dyn FnMut(Address, usize, Dtype, u32) -> Result<()> + 'a;

/// Zeroed memory of a backend, which is freed with its owner.
pub struct Allocation {
    pub start: Address,
    pub _owner: Box<dyn Send>,
}

/// A device that runs programs. It holds no rule, and no state but scratch.
///
/// The phases of a step are called in order with the same [`StepContext`].
pub trait Backend: DeviceMemory + Send {
    /// The memory that [`Self::prepare`] would hold for `plan`, which it does not allocate.
    fn count_scratch_bytes(&self, plan: &Plan) -> usize;

    /// The size of the [`CallerWorkspace`] that a step under `plan` needs. It does not wait for any step.
    fn query_workspace_bytes(&mut self, plan: &Plan, is_prepared: bool) -> Result<usize>;

    /// Rejects a step that this device cannot run. If it is not `is_prepared`, [`Self::prepare`] comes next.
    fn validate_step(&mut self, step: &StepContext, is_prepared: bool) -> Result<()>;

    /// Allocates all that steps under `plan` need.
    fn prepare(&mut self, plan: &Plan) -> Result<()>;

    /// Computes the gradients' sums of squares, and scans the caller's state. It writes scratch only.
    ///
    /// # Safety
    /// The addresses in `step` must be valid for the plan's layouts, and no output may alias other memory.
    unsafe fn compute_norms(&mut self, step: &StepContext) -> Result<()>;

    /// Ends a call after [`Self::compute_norms`]: it waits for the global norm, and records nothing.
    ///
    /// # Safety
    /// As for [`Self::decide_step`]. [`Self::synchronize`] must have preceded the call.
    unsafe fn read_norm(&mut self, step: &StepContext, all_reduce: Option<&mut AllReduce>) -> Result<f64>;

    /// Finds the clipping factor, and whether to apply or skip. It writes only scratch and skip histories. Under
    /// `nonfinite=error` or with an all-reduce it waits. If it has the decision, it fails for a fatal skip.
    ///
    /// # Safety
    /// As for [`Self::compute_norms`], which must have succeeded for `step`.
    unsafe fn decide_step(&mut self, step: &StepContext, all_reduce: Option<&mut AllReduce>) -> Result<()>;

    /// Runs each parameter's program, its refresh included if that is due, unless the step is skipped.
    ///
    /// # Safety
    /// As for [`Self::compute_norms`]. [`Self::decide_step`] must have succeeded for `step`.
    unsafe fn apply_step(&mut self, step: &StepContext, all_reduce: Option<&mut AllReduce>) -> Result<()>;

    /// Makes [`Self::prepare`] omit the memory that [`PausedStep::workspace`] replaces. Steps must then go through
    /// [`Self::advance_step`].
    fn enable_pauses(&mut self);

    /// Runs the phases from `paused.progress` to the next all-reduce or to their end, and returns the new progress.
    ///
    /// # Safety
    /// As for [`Self::compute_norms`]. The addresses in `paused` must be valid, and its workspace and the step's
    /// tensors must hold what the previous call left in them.
    unsafe fn advance_step(&mut self, step: &StepContext, paused: &mut PausedStep) -> Result<Progress>;

    /// Rounds the weights of `tensors` to their low-precision copies, as a step does. It needs no [`Self::prepare`].
    ///
    /// # Safety
    /// The weights and the copies must be valid for the plan's layouts, and no copy may alias other memory.
    unsafe fn write_copies(&mut self, plan: &Plan, tensors: &[ParamPointers], stream: Address) -> Result<()>;

    /// Whether a graph is capturing the current step, which then has not run.
    fn is_capturing(&self) -> bool {
        false
    }

    /// Waits until all steps are done, and brings [`Self::get_step_stats`] and [`Self::get_param_stats`] up to date.
    fn synchronize(&mut self) -> Result<()>;

    /// The skips among the steps that are already done. It does not wait.
    fn poll_skip_count(&self) -> u64;

    /// Whether a step that is already done has reached [`decision::SKIP_LIMIT`]. It does not wait.
    fn is_skip_limit_reached(&self) -> bool;

    fn get_step_stats(&self) -> StepStats;

    /// Starts again from the counts of a checkpoint.
    fn restore_counters(&mut self, applied_count: u64, skipped_count: u64) -> Result<()>;

    fn get_param_stats(&self, id: usize) -> ParamStats;
}

/// The memory of a backend's device.
pub trait DeviceMemory {
    /// `purpose` goes into the error.
    fn allocate(&self, bytes: usize, purpose: &str) -> Result<Allocation>;

    /// Passes `visit` a host view of this backend's memory.
    ///
    /// # Safety
    /// The range must be inside an [`Allocation`] that no step is using.
    unsafe fn read(
        &self,
        start: Address,
        len: usize,
        visit: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()>;

    /// Lets `fill` write a range of this backend's memory.
    ///
    /// # Safety
    /// As for [`Self::read`].
    unsafe fn write(
        &self,
        start: Address,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()>;
}
