//! A device's primary context and its loaded kernels.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::api::{describe_status, driver, driver_status};
use super::loader::DRIVER;
use super::module::{get_image, list_kernels};
use crate::error::{Result, ensure};
use crate::memory::Address;

/// The PTX is for this compute capability and later ones.
const MIN_CAPABILITY: i32 = 8;
/// In the driver's numbering, the CUDA version of the compiler that made the PTX.
const MIN_DRIVER_VERSION: i32 = 12020;

pub type CudaStream = sys::CUstream;

/// Whether it is the null, the legacy or the per-thread stream, whose meaning depends on the thread.
pub fn is_default_stream(stream: CudaStream) -> bool {
    stream.addr() <= 2
}

/// A device with the kernels loaded. All handles on it share one.
///
/// It lives as long as the process, and so do the libraries' handles: unloading a module or destroying such a handle
/// synchronizes the context, which would invalidate the capture of any stream.
pub struct Gpu {
    pub ordinal: i32,
    pub multiprocessor_count: usize,
    /// In the driver's numbering, such as 12020 for CUDA 12.2.
    pub driver_version: i32,
    /// The cuBLAS handles that no optimizer is using.
    pub idle_blas_handles: Mutex<Vec<Address>>,
    /// The same for cuSOLVER.
    pub idle_solver_handles: Mutex<Vec<Address>>,
    /// It changes when the device is reset, which destroys the module and those handles.
    context_id: u64,
    device: sys::CUdevice,
    pub(super) context: sys::CUcontext,
    module: sys::CUmodule,
    pub(super) functions: Vec<sys::CUfunction>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

/// While it lives, the device's context is the thread's. All calls that need a context go through it.
pub struct ContextGuard(pub Arc<Gpu>);

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: it pops what `enter` pushed.
        drop(unsafe { driver!(cuCtxPopCurrent_v2(&mut null_mut())) });
    }
}

/// Starts the driver, and returns the selected device's ordinal and the driver version.
fn choose_device(index: Option<u16>) -> Result<(i32, i32)> {
    // SAFETY: no function is called unless the library is there, and each gets valid pointers.
    unsafe {
        ensure!(DRIVER.load(0), Unsupported, "the NVIDIA driver is missing: libcuda cannot be loaded");
        let status = driver_status!(cuInit(0))?;
        ensure!(
            status == CUresult::CUDA_SUCCESS,
            Unsupported,
            "the NVIDIA driver cannot start: {}",
            describe_status(status)
        );
        let mut version = 0;
        let mut count = 0;
        let mut ordinal = 0;
        driver!(cuDriverGetVersion(&mut version))?;
        let [actual, workspace_lens] = [version, MIN_DRIVER_VERSION]
            .map(|version| format!("{}.{}", version / 1000, version % 1000 / 10));
        ensure!(
            version >= MIN_DRIVER_VERSION,
            Unsupported,
            "the NVIDIA driver is for CUDA {actual}, and {workspace_lens} is needed"
        );
        driver!(cuDeviceGetCount(&mut count))?;
        match index {
            Some(index) => ordinal = index.into(),
            // A thread that has no context yet would get device 0 from the runtime too.
            None => drop(driver_status!(cuCtxGetDevice(&mut ordinal))),
        }
        ensure!(ordinal < count, Unsupported, "there is no GPU {ordinal}: the driver sees {count}");
        Ok((ordinal, version))
    }
}

impl Gpu {
    /// `None` means the device of the calling thread's context.
    pub fn open(index: Option<u16>) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Arc<Gpu>>> = Mutex::new(Vec::new());
        let (ordinal, driver_version) = choose_device(index)?;
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let latest = open.iter().rfind(|gpu| gpu.ordinal == ordinal);
        if let Some(gpu) = latest.filter(|gpu| gpu.query_context_id().is_ok_and(|id| id == gpu.context_id)) {
            return Ok(gpu.clone());
        }
        let gpu = Arc::new(Self::load(ordinal, driver_version)?);
        open.push(gpu.clone());
        Ok(gpu)
    }

    fn load(ordinal: i32, driver_version: i32) -> Result<Self> {
        let mut device = 0;
        let mut major = 0;
        let mut context = null_mut();
        // SAFETY: the driver has started, and each call gets valid pointers.
        unsafe {
            driver!(cuDeviceGet(&mut device, ordinal))?;
            driver!(cuDeviceGetAttribute(
                &mut major,
                Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                device
            ))?;
            ensure!(
                major >= MIN_CAPABILITY,
                Unsupported,
                "GPU {ordinal} has compute capability {major}.x, and {MIN_CAPABILITY}.0 is needed"
            );
            let mut multiprocessor_count = 0;
            driver!(cuDeviceGetAttribute(
                &mut multiprocessor_count,
                Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                device
            ))?;
            let image = get_image(major, driver_version)?;
            driver!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            let mut gpu = Self {
                ordinal,
                multiprocessor_count: multiprocessor_count as usize,
                driver_version,
                idle_blas_handles: Mutex::default(),
                idle_solver_handles: Mutex::default(),
                context_id: 0,
                device,
                context,
                module: null_mut(),
                functions: Vec::new(),
            };
            gpu.context_id = gpu.query_context_id()?;
            driver!(cuCtxPushCurrent_v2(context))?;
            let loaded = gpu.load_kernels(&image);
            loaded.and(driver!(cuCtxPopCurrent_v2(&mut null_mut()))).map(|()| gpu)
        }
    }

    fn query_context_id(&self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the context is retained, and the pointer is valid.
        unsafe { driver!(cuCtxGetId(self.context, &mut id)) }.map(|()| id)
    }

    /// # Safety
    /// The device's context must be current.
    unsafe fn load_kernels(&mut self, image: &[u8]) -> Result<()> {
        const SHARED: sys::CUfunction_attribute =
            sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the context is current, and the image is a cubin, or PTX that ends with a NUL.
        unsafe {
            driver!(cuModuleLoadData(&mut self.module, image.as_ptr().cast()))?;
            for (name, shared) in list_kernels() {
                let mut function = null_mut();
                driver!(cuModuleGetFunction(&mut function, self.module, name.as_ptr()))?;
                driver!(cuFuncSetAttribute(function, SHARED, shared as i32))?;
                self.functions.push(function);
            }
        }
        Ok(())
    }

    pub fn enter(self: &Arc<Self>) -> Result<ContextGuard> {
        // SAFETY: the context is retained.
        unsafe { self.push_context(self.context) }
    }

    /// Like [`Self::enter`], for work on `stream`. A default stream belongs to the thread's context, so that stays
    /// current if it is a green context of this device.
    pub fn enter_for_stream(self: &Arc<Self>, stream: CudaStream) -> Result<ContextGuard> {
        let mut context = null_mut();
        // SAFETY: the pointer is valid, a default stream is valid in any context, and the thread's context is live.
        unsafe {
            if is_default_stream(stream) {
                driver!(cuCtxGetCurrent(&mut context))?;
            }
            if !context.is_null() && context != self.context && self.owns_green_stream(stream, context)? {
                return self.push_context(context);
            }
        }
        self.enter()
    }

    /// # Safety
    /// `context` must stay live until the result is dropped.
    unsafe fn push_context(self: &Arc<Self>, context: sys::CUcontext) -> Result<ContextGuard> {
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { driver!(cuCtxPushCurrent_v2(context)) }?;
        Ok(ContextGuard(self.clone()))
    }

    /// Whether `stream` belongs to a green context of this device, which shares the primary context's memory,
    /// modules and events.
    ///
    /// # Safety
    /// `stream` must be valid, and `context` must be its context.
    pub(super) unsafe fn owns_green_stream(
        self: &Arc<Self>,
        stream: CudaStream,
        context: sys::CUcontext,
    ) -> Result<bool> {
        let mut green_context = null_mut();
        let mut device = 0;
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe {
            // A driver from before CUDA 12.4 lacks the function, and has no green contexts.
            if driver!(cuStreamGetGreenCtx(stream, &mut green_context)).is_err() || green_context.is_null() {
                return Ok(false);
            }
            let _current = self.push_context(context)?;
            driver!(cuCtxGetDevice(&mut device))?;
        }
        Ok(device == self.device)
    }

    /// Runs `operation` in the device's context, and in the capture mode in which freeing memory or querying an event
    /// does not invalidate the capture of an unrelated stream.
    pub fn run_relaxed<T>(self: &Arc<Self>, operation: impl FnOnce() -> Result<T>) -> Result<T> {
        let _current = self.enter()?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is valid.
        unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        let result = operation();
        // SAFETY: as above.
        unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut mode)) }.and(result)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: only a `Gpu` that failed to load is dropped, so nothing has used the module.
        unsafe {
            if !self.module.is_null() && driver!(cuCtxPushCurrent_v2(self.context)).is_ok() {
                drop(driver!(cuModuleUnload(self.module)));
                drop(driver!(cuCtxPopCurrent_v2(&mut null_mut())));
            }
            drop(driver!(cuDevicePrimaryCtxRelease_v2(self.device)));
        }
    }
}
