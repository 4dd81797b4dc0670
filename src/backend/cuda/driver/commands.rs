//! Copies, launches and queries in the current context.

use std::ffi::c_void;
use std::ptr::null_mut;

use bytemuck::NoUninit;
use cudarc::driver::sys;

use super::api::driver;
use super::gpu::{ContextGuard, CudaStream};
use super::module::Kernel;
use crate::backend::cuda::abi;
use crate::backend::cuda::pointer::Ptr;
use crate::error::{Result, ensure, error};

impl ContextGuard {
    /// Copies to the device, and waits for that.
    ///
    /// # Safety
    /// The target must have sufficient capacity, and no step may be using it.
    pub unsafe fn upload(&self, target: Ptr<u8>, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { self.upload_on_stream(target, bytes, null_mut()) }
    }

    /// Copies to the device after the work on `stream`, and waits for that.
    ///
    /// # Safety
    /// The target must have sufficient capacity, and `stream` must be valid.
    pub unsafe fn upload_on_stream(&self, target: Ptr<u8>, bytes: &[u8], stream: CudaStream) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe {
            driver!(cuMemcpyHtoDAsync_v2(target.0, bytes.as_ptr().cast(), bytes.len(), stream))?;
            driver!(cuStreamSynchronize(stream))
        }
    }

    /// # Safety
    /// `stream` must be valid, and both ranges must stay valid until the copy is complete.
    pub unsafe fn enqueue_copy(
        &self,
        source: Ptr<u8>,
        target: Ptr<u8>,
        bytes: usize,
        stream: CudaStream,
    ) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { driver!(cuMemcpyDtoDAsync_v2(target.0, source.0, bytes, stream)) }
    }

    /// # Safety
    /// `stream` must be valid, and both ranges must stay valid until the copy is complete.
    pub unsafe fn enqueue_download(
        &self,
        source: Ptr<u8>,
        target: *mut u8,
        bytes: usize,
        stream: CudaStream,
    ) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { driver!(cuMemcpyDtoHAsync_v2(target.cast(), source.0, bytes, stream)) }
    }

    /// Copies from the device after the work on `stream`, and waits for that.
    ///
    /// # Safety
    /// The source must hold that many bytes.
    pub unsafe fn download(&self, source: Ptr<u8>, bytes: &mut [u8], stream: CudaStream) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe {
            self.enqueue_download(source, bytes.as_mut_ptr(), bytes.len(), stream)?;
            driver!(cuStreamSynchronize(stream))
        }
    }

    /// Waits for every stream: a step's own may be gone by now, or a graph may have replayed it on another.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the context is current.
        unsafe { driver!(cuCtxSynchronize()) }
    }

    /// # Safety
    /// The argument must be the kernel's, and all that it points to must be valid until the kernel has run.
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        blocks: u32,
        argument: &impl NoUninit,
        stream: CudaStream,
    ) -> Result<()> {
        let (index, shared) = kernel.get_index_and_shared_bytes();
        let threads = abi::THREADS as u32;
        let mut arguments = [std::ptr::from_ref(argument).cast_mut().cast::<c_void>()];
        // SAFETY: the caller guarantees this function's preconditions. The driver copies the argument before it returns.
        unsafe {
            driver!(cuLaunchKernel(
                self.0.functions[index],
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared as u32,
                stream,
                arguments.as_mut_ptr(),
                null_mut()
            ))
        }
    }

    /// Whether the stream is being captured to a graph. It fails for a stream of another context.
    ///
    /// # Safety
    /// The stream must be valid.
    pub unsafe fn is_capturing(&self, stream: CudaStream) -> Result<bool> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut context = null_mut();
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe {
            driver!(cuStreamIsCapturing(stream, &mut status))?;
            if status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
                return Ok(true);
            }
            driver!(cuStreamGetCtx(stream, &mut context))?;
            ensure!(
                context == self.0.context || self.0.owns_green_stream(stream, context)?,
                InvalidArgument,
                "the stream is not of GPU {}'s primary context, nor of one of its green contexts",
                self.0.ordinal
            );
        }
        Ok(false)
    }

    /// Fails unless the address is in this device's memory, or in managed memory.
    pub fn check_address(&self, address: Ptr<u8>) -> Result<()> {
        use sys::CUpointer_attribute::*;
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
        ];
        let mut values = [0i32; 3];
        let mut pointers = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        // SAFETY: none of these attributes is wider than an i32. An unknown address is no failure.
        unsafe {
            driver!(cuPointerGetAttributes(3, attributes.as_mut_ptr(), pointers.as_mut_ptr(), address.0))
        }?;
        let ([kind, ordinal, managed], own) = (values, self.0.ordinal);
        if managed == 0 && kind != sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as i32 {
            return Err(error!(
                InvalidArgument,
                "it is not in a GPU's memory, but the optimizer runs on GPU {own}"
            ));
        }
        ensure!(
            managed != 0 || ordinal == own,
            InvalidArgument,
            "it is on GPU {ordinal}, but the optimizer runs on GPU {own}"
        );
        Ok(())
    }
}
