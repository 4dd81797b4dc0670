//! Copies the parameters' statuses to the host without a wait.

use crate::backend::cuda::abi::ParamStatus;
use crate::backend::cuda::driver::{ContextGuard, CudaStream};
use crate::backend::cuda::driver::{DeviceEvent, PinnedBuffer};
use crate::backend::cuda::pointer::Ptr;
use crate::error::Result;

pub struct Readback {
    source: Ptr<ParamStatus>,
    target: PinnedBuffer,
    status_count: usize,
    copied: DeviceEvent,
    is_in_flight: bool,
}

impl Readback {
    pub fn new(context_guard: &ContextGuard, source: Ptr<ParamStatus>, status_count: usize) -> Result<Self> {
        let target = PinnedBuffer::new(context_guard, status_count * size_of::<ParamStatus>())?;
        Ok(Self {
            source,
            target,
            status_count,
            copied: DeviceEvent::new(context_guard)?,
            is_in_flight: false,
        })
    }

    pub fn is_in_flight(&self) -> bool {
        self.is_in_flight
    }

    /// Enqueues a copy.
    ///
    /// # Safety
    /// `stream` must be valid and not capturing. The source and `self` must live until the copy is done.
    pub unsafe fn enqueue_copy(&mut self, context_guard: &ContextGuard, stream: CudaStream) -> Result<()> {
        let bytes = self.status_count * size_of::<ParamStatus>();
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe {
            context_guard.enqueue_download(self.source.cast(), self.target.start, bytes, stream)?;
            self.copied.record(context_guard, stream)?;
        }
        self.is_in_flight = true;
        Ok(())
    }

    /// The statuses, once for each copy, as soon as it is done.
    pub fn poll_statuses(&mut self) -> Option<&[ParamStatus]> {
        if !self.is_in_flight || !self.copied.is_complete() {
            return None;
        }
        self.is_in_flight = false;
        // SAFETY: the copy has filled the memory, and the next one needs `&mut self`.
        Some(unsafe { std::slice::from_raw_parts(self.target.start.cast(), self.status_count) })
    }
}
