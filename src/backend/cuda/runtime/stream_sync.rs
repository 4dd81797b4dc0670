//! The event that orders a handle's steps, and the flags that they write to host memory.

use crate::backend::cuda::abi::HostFlags;
use crate::backend::cuda::driver::{ContextGuard, CudaStream, is_default_stream};
use crate::backend::cuda::driver::{DeviceEvent, PinnedBuffer};
use crate::backend::cuda::pointer::Ptr;
use crate::error::Result;
use crate::memory::Address;

pub struct StreamSync {
    /// Holds the [`HostFlags`].
    flags: PinnedBuffer,
    /// Marks the end of the last step, which was on `stream`.
    done: DeviceEvent,
    stream: Option<Address>,
}

impl StreamSync {
    pub fn new(context_guard: &ContextGuard) -> Result<Self> {
        Ok(Self {
            flags: PinnedBuffer::new(context_guard, size_of::<HostFlags>())?,
            done: DeviceEvent::new(context_guard)?,
            stream: None,
        })
    }

    pub fn get_device_flags(&self) -> Ptr<HostFlags> {
        self.flags.device_start.cast()
    }

    pub fn read_flags(&self) -> HostFlags {
        // SAFETY: the memory is allocated, and the device writes each field whole.
        unsafe { self.flags.start.cast::<HostFlags>().read_volatile() }
    }

    /// No step may be running.
    pub fn write_flags(&mut self, flags: HostFlags) {
        // SAFETY: the memory is allocated.
        unsafe { self.flags.start.cast::<HostFlags>().write_volatile(flags) }
    }

    /// Makes a step on another stream than the last follow that step, since they share their tables.
    ///
    /// # Safety
    /// `stream` must be valid.
    pub unsafe fn begin_step(&self, context_guard: &ContextGuard, stream: CudaStream) -> Result<()> {
        // The default streams are the same number on every thread, but need not be the same stream.
        if self.stream.is_some_and(|last| last != Address::from_ptr(stream) || is_default_stream(stream)) {
            // SAFETY: the caller guarantees this function's preconditions.
            unsafe { self.done.block_stream(context_guard, stream) }?;
        }
        Ok(())
    }

    /// # Safety
    /// `stream` must be valid.
    pub unsafe fn end_step(&mut self, context_guard: &ContextGuard, stream: CudaStream) -> Result<()> {
        self.stream = Some(Address::from_ptr(stream));
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { self.done.record(context_guard, stream) }
    }

    /// Waits for every step that was not captured.
    pub fn synchronize(&self) -> Result<()> {
        self.stream.map_or(Ok(()), |_| self.done.synchronize())
    }
}
