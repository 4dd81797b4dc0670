//! The memory that a step needs only while it runs: the libraries' workspace, then a batch group's scratch.
//!
//! Nothing in it outlives a step, so each call may bring its own, at any address and with any contents.

use super::validator::PointerValidator;
use crate::backend::cuda::driver::{ContextGuard, DeviceBuffer};
use crate::backend::cuda::pointer::Ptr;
use crate::backend::{StepContext, WORKSPACE_ALIGNMENT};
use crate::error::{Result, ensure};

#[derive(Default)]
pub struct DeviceWorkspace {
    pub bytes: usize,
    scratch_offset: usize,
    /// For calls that bring none. It is allocated by the first of them.
    owned: Option<DeviceBuffer>,
}

/// Where the parts of the workspace are during one call.
pub struct Regions {
    pub libraries: Ptr<u8>,
    pub scratch: Ptr<u8>,
}

impl DeviceWorkspace {
    /// The layout, with nothing allocated.
    pub fn new(library_bytes: usize, scratch_bytes: usize) -> Self {
        let scratch_offset = library_bytes.next_multiple_of(WORKSPACE_ALIGNMENT);
        Self { bytes: scratch_offset.saturating_add(scratch_bytes), scratch_offset, owned: None }
    }

    /// Whether [`Self::locate_regions`] would allocate.
    pub fn needs_allocation(&self, step: &StepContext) -> bool {
        step.device.workspace.is_none() && self.owned.is_none() && self.bytes > 0
    }

    pub fn locate_regions(&mut self, context_guard: &ContextGuard, step: &StepContext) -> Result<Regions> {
        if self.needs_allocation(step) {
            self.owned = Some(context_guard.allocate(self.bytes, "the workspace")?);
        }
        let start = match (step.device.workspace, &self.owned) {
            (Some(workspace), _) => workspace.start.into(),
            (None, Some(owned)) => owned.start,
            (None, None) => Ptr::NULL,
        };
        Ok(Regions { libraries: start, scratch: start.add(self.scratch_offset) })
    }
}

/// Rejects a caller's workspace that is too small, misaligned, on another device, or over memory that the step
/// reads and that step validation has not compared with it.
pub fn check_workspace(
    context_guard: &ContextGuard,
    validator: &mut PointerValidator,
    step: &StepContext,
    required_bytes: usize,
) -> Result<()> {
    let Some(workspace) = step.device.workspace else { return Ok(()) };
    ensure!(
        workspace.bytes >= required_bytes,
        InvalidArgument,
        "workspace_bytes is {}; expected at least {required_bytes}, which nys_workspace_size returns",
        workspace.bytes
    );
    ensure!(
        workspace.start.0.addr().is_multiple_of(WORKSPACE_ALIGNMENT),
        InvalidArgument,
        "workspace is at {:p}; expected a multiple of {WORKSPACE_ALIGNMENT} bytes",
        workspace.start.0
    );
    if let Some(last) = required_bytes.checked_sub(1) {
        validator.check_workspace(context_guard, workspace.start, last)?;
    }
    if let Some((hyperparameters, dtype)) = step.device.hyperparameters {
        let bytes = step.groups.len() * crate::backend::cuda::abi::HYPERPARAMETER_COUNT * dtype.size();
        ensure!(!workspace.overlaps(hyperparameters, bytes), Overlap, "the workspace and numbers overlap");
    }
    for param in step.plan.params.iter().filter(|_| !step.options.has_caller_state) {
        for (&start, array) in step.state.iter().skip(param.first_array).zip(&param.state) {
            ensure!(
                !workspace.overlaps(start, array.bytes()),
                Overlap,
                "the workspace and state array {:?} of parameter {:?} overlap",
                array.name,
                param.param.name
            );
        }
    }
    Ok(())
}
