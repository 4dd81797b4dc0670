//! Calls to the NVIDIA libraries, with their statuses converted to errors.
//!
//! `cudarc::driver::result` and the messages of `DriverError` use cudarc's loader, which panics if a library or a
//! symbol is missing.

use std::ffi::CStr;

use cudarc::driver::sys::CUresult;

use crate::error::{Error, Result, error};

/// Calls a function of the driver, and returns its status. It fails if the driver has no such function.
macro_rules! driver_status {
    ($function:ident($($argument:expr),*)) => {
        $crate::backend::cuda::driver::loader::call_function!(DRIVER, cudarc::driver::sys::$function, $function($($argument),*))
    };
}

/// Calls a function of the driver, and turns its failure into an error that names both.
macro_rules! driver {
    ($function:ident($($argument:expr),*)) => {
        $crate::backend::cuda::driver::api::driver_status!($function($($argument),*))
            .and_then(|status| $crate::backend::cuda::driver::api::check_status(stringify!($function), status))
    };
}
pub(super) use {driver, driver_status};

pub fn check_status(function: &str, status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(report_out_of_memory(function)),
        _ => Err(error!(Device, "{function} failed: {}", describe_status(status))),
    }
}

/// Batch-size searches, such as Accelerate's, look for the words " out of memory." in a message.
pub fn report_out_of_memory(function: &str) -> Error {
    error!(OutOfMemory, "CUDA out of memory. {function} failed")
}

pub fn describe_status(status: CUresult) -> String {
    let mut text = std::ptr::null();
    // SAFETY: the driver writes a static string, or leaves the pointer null.
    let text = unsafe {
        drop(driver_status!(cuGetErrorString(status, &mut text)));
        if text.is_null() { c"unknown" } else { CStr::from_ptr(text) }
    };
    format!("{} (CUDA error {})", text.to_string_lossy(), status as u32)
}

/// Calls a function of either library, and turns its failure into an error that names both.
macro_rules! library {
    (blas::$function:ident($($argument:expr),*)) => {
        library!(CUBLAS, cudarc::cublas::sys::$function, $function($($argument),*))
    };
    (solver::$function:ident($($argument:expr),*)) => {
        library!(CUSOLVER, cudarc::cusolver::sys::$function, $function($($argument),*))
    };
    ($library:ident, $declaration:path, $function:ident($($argument:expr),*)) => {
        $crate::backend::cuda::driver::loader::call_function!($library, $declaration, $function($($argument),*)).and_then(
            |status| {
                status.result().map_err(|cause| match format!("{:?}", cause.0) {
                    name if name.ends_with("ALLOC_FAILED") => {
                        $crate::backend::cuda::driver::api::report_out_of_memory(stringify!($function))
                    }
                    name => error!(Device, "{} failed: {name}", stringify!($function)),
                })
            },
        )
    };
}
pub(super) use library;
