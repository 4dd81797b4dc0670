//! Owners of the driver's device memory, page-locked memory and events.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use super::api::{driver, driver_status};
use super::gpu::{ContextGuard, CudaStream, Gpu};
use crate::backend::cuda::pointer::Ptr;
use crate::error::Result;

/// Page-locked host memory, which the device can write. Its owner waits for those writes before it drops it.
pub struct PinnedBuffer {
    gpu: Arc<Gpu>,
    pub start: *mut u8,
    /// The same memory, as the device addresses it.
    pub device_start: Ptr<u8>,
}

// SAFETY: the driver lets any thread use and free the memory.
unsafe impl Send for PinnedBuffer {}

impl PinnedBuffer {
    /// Allocates `bytes` zeros, aligned for any number.
    pub fn new(context_guard: &ContextGuard, bytes: usize) -> Result<Self> {
        let mut start = null_mut();
        // SAFETY: the context is current, each call gets valid pointers, and the range is the allocation.
        unsafe {
            driver!(cuMemHostAlloc(&mut start, bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            let mut memory =
                Self { gpu: context_guard.0.clone(), start: start.cast(), device_start: Ptr::NULL };
            memory.start.write_bytes(0, bytes);
            driver!(cuMemHostGetDevicePointer_v2(&mut memory.device_start.0, start, 0))?;
            Ok(memory)
        }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemHostAlloc`, and nothing uses it any more.
        drop(self.gpu.run_relaxed(|| unsafe { driver!(cuMemFreeHost(self.start.cast())) }));
    }
}

/// A position in a stream. It is never recorded during a capture.
pub struct DeviceEvent {
    gpu: Arc<Gpu>,
    handle: sys::CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for DeviceEvent {}

impl DeviceEvent {
    pub fn new(context_guard: &ContextGuard) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the context is current, and the pointer is valid.
        unsafe { driver!(cuEventCreate(&mut handle, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self { gpu: context_guard.0.clone(), handle })
    }

    /// Moves the event to the end of `stream`.
    ///
    /// # Safety
    /// `stream` must be valid.
    pub unsafe fn record(&self, _: &ContextGuard, stream: CudaStream) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { driver!(cuEventRecord(self.handle, stream)) }
    }

    /// Makes later work on `stream` wait for the event.
    ///
    /// # Safety
    /// `stream` must be valid.
    pub unsafe fn block_stream(&self, _: &ContextGuard, stream: CudaStream) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { driver!(cuStreamWaitEvent(stream, self.handle, 0)) }
    }

    /// Whether the work before the event is done. It does not wait. A failure of that work shows in a later call.
    pub fn is_complete(&self) -> bool {
        // SAFETY: the event is live.
        let status = self.gpu.run_relaxed(|| unsafe { driver_status!(cuEventQuery(self.handle)) });
        matches!(status, Ok(CUresult::CUDA_SUCCESS))
    }

    /// Waits for the work before the event, and for no other.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        self.gpu.run_relaxed(|| unsafe { driver!(cuEventSynchronize(self.handle)) })
    }
}

impl Drop for DeviceEvent {
    fn drop(&mut self) {
        // SAFETY: the event is this one's own.
        drop(self.gpu.run_relaxed(|| unsafe { driver!(cuEventDestroy_v2(self.handle)) }));
    }
}

/// Memory that the device can use. Its owner waits for the steps that use it before it drops it.
pub struct DeviceBuffer {
    pub start: Ptr<u8>,
    gpu: Arc<Gpu>,
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemAlloc`, and nothing uses it any more.
        drop(self.gpu.run_relaxed(|| unsafe { driver!(cuMemFree_v2(self.start.0)) }));
    }
}

impl ContextGuard {
    /// Zeros, which any stream may use at once. `purpose` goes into the error.
    pub fn allocate(&self, bytes: usize, purpose: &str) -> Result<DeviceBuffer> {
        let mut start = 0;
        // SAFETY: the pointer is valid, and the range is the allocation.
        unsafe {
            driver!(cuMemAlloc_v2(&mut start, bytes.max(1))).map_err(|cause| {
                cause.with_context(format_args!(
                    "cannot allocate {bytes} bytes on GPU {} for {purpose}",
                    self.0.ordinal
                ))
            })?;
            let memory = DeviceBuffer { start: Ptr::new(start), gpu: self.0.clone() };
            driver!(cuMemsetD8Async(start, 0, bytes, null_mut()))?;
            driver!(cuStreamSynchronize(null_mut()))?;
            Ok(memory)
        }
    }
}
