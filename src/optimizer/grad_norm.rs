//! The global norm of gradients, without a step.

use super::Optimizer;
use super::raw::{RawStepArgs, RawTensors};
use super::slices::Tensors;
use super::step::{Phases, StepArgs};
use crate::error::Result;

impl Optimizer {
    /// The norm that a step with these gradients would report, which is a NaN or an infinity if one is not finite.
    ///
    /// Each entry has a parameter's id and its [`Tensors`], of which [`Tensors::from_gradient`] suffices. It changes no
    /// weight, state or statistic, and `clip_norm` does not apply.
    pub fn compute_grad_norm<'a, I>(&mut self, tensors: I, args: StepArgs) -> Result<f64>
    where
        I: IntoIterator<Item = (usize, Tensors<'a>), IntoIter: ExactSizeIterator>,
    {
        let norm = self.run_slices(tensors.into_iter(), true, args, Phases::NormOnly)?;
        Ok(norm.expect("the call ends with the norm"))
    }

    /// Like [`Self::compute_grad_norm`], on any device. It waits for the result, and ignores `tensors.weights`.
    ///
    /// # Safety
    /// As for [`Self::step_raw`].
    pub unsafe fn compute_grad_norm_raw(
        &mut self,
        tensors: RawTensors,
        args: &StepArgs,
        raw_args: RawStepArgs,
    ) -> Result<f64> {
        // SAFETY: the caller's contract.
        let norm = unsafe { self.run_raw(tensors, args, raw_args, Phases::NormOnly) }?;
        Ok(norm.expect("the call ends with the norm"))
    }
}
