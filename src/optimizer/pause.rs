//! Steps that return at each all-reduce, for the XLA handlers. See [`crate::backend::pause`].

use super::Optimizer;
use super::step::StepArgs;
use crate::backend::cpu;
#[cfg(feature = "cuda-backend")]
use crate::backend::cuda;
use crate::backend::pause::PausedStep;
use crate::error::Result;
use crate::memory::Address;
use crate::options::Device;

/// Where a call's buffers are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Location {
    Cpu,
    Cuda { index: u16, stream: Address },
}

impl Location {
    /// Waits for the stream, if there is one.
    ///
    /// # Safety
    /// `source` must hold as many bytes as `target`, and the stream must be valid.
    pub unsafe fn read(self, source: Address, target: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                Self::Cpu => target.as_mut_ptr().copy_from_nonoverlapping(source.0, target.len()),
                #[cfg(feature = "cuda-backend")]
                Self::Cuda { index, stream } => cuda::download(index, stream, source, target)?,
                #[cfg(not(feature = "cuda-backend"))]
                Self::Cuda { .. } => return Err(super::create_missing_cuda_error()),
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::read`].
    pub unsafe fn write(self, source: &[u8], target: Address) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                Self::Cpu => target.0.copy_from_nonoverlapping(source.as_ptr(), source.len()),
                #[cfg(feature = "cuda-backend")]
                Self::Cuda { index, stream } => cuda::upload(index, stream, source, target)?,
                #[cfg(not(feature = "cuda-backend"))]
                Self::Cuda { .. } => return Err(super::create_missing_cuda_error()),
            }
        }
        Ok(())
    }
}

impl Optimizer {
    /// Makes each later call of [`Self::step_raw`] run to the next all-reduce. All parameters must be registered, and
    /// no step taken.
    pub(crate) fn enable_pauses(&mut self) {
        self.backend.enable_pauses();
        self.paused_step = Some(PausedStep::new(&self.plan));
    }

    /// The further arguments of the next call, and the results of the last one.
    pub(crate) fn get_paused_step(&mut self) -> Option<&mut PausedStep> {
        self.paused_step.as_mut()
    }

    /// The size of [`PausedStep::workspace`] on `device`, which need not be present.
    pub(crate) fn count_pause_bytes(&self, device: Device) -> Result<usize> {
        match device {
            Device::Cpu => Ok(cpu::count_pause_bytes(&self.plan)),
            #[cfg(feature = "cuda-backend")]
            Device::Cuda(_) => Ok(cuda::count_pause_bytes(&self.plan, self.options.tf32)),
            #[cfg(not(feature = "cuda-backend"))]
            Device::Cuda(_) => Err(super::create_missing_cuda_error()),
        }
    }

    /// # Safety
    /// As for [`Self::finish_step`], and the addresses in `paused` must be valid too.
    pub(super) unsafe fn run_to_pause(&mut self, args: &StepArgs, paused: &mut PausedStep) -> Result<()> {
        for buffer in &mut paused.sums {
            buffer.len = 0;
        }
        let (backend, context) = self.create_context(args, true);
        // SAFETY: the caller's contract.
        paused.progress = unsafe { backend.advance_step(&context, paused) }?;
        Ok(())
    }
}
