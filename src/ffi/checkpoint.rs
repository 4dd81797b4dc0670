//! Saving, loading, and importing Adam's state.

use std::ffi::{c_char, c_void};

use super::codes::{nys_dtype, nys_status, parse_dtype};
use super::guard::{nys_error, nys_optimizer, with_optimizer};
use super::pointers::{VersionedStruct, borrow_output_buffer, read_array, read_path, read_struct, to_usize};
use crate::error::{Result, ensure, error};
use crate::{AdamMoments, Dtype, Element, Optimizer};

/// Writes a checkpoint: a safetensors file with the state, the options, a format version and checksums.
///
/// It goes to a temporary file beside `path` and is then renamed, so a failure or a killed process leaves any
/// older file intact. The weights are not part of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_save(
    optimizer: *mut nys_optimizer,
    path: *const c_char,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe { with_optimizer(optimizer, err, |optimizer| Ok(optimizer.save(read_path(path)?)?)) }
}

/// Restores the state, the step counts, and the options that were not given explicitly. State that is not finite
/// is rejected.
///
/// The same parameters must be registered, under the same names, in any order and memory layout. On
/// failure the optimizer is unchanged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_load(
    optimizer: *mut nys_optimizer,
    path: *const c_char,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe { with_optimizer(optimizer, err, |optimizer| Ok(optimizer.load(read_path(path)?)?)) }
}

/// Like `nys_save`, to memory.
///
/// Its size in bytes is written to `needed`, unless that is NULL. A NULL buffer with a capacity of 0 only
/// queries the size; any other buffer that is too small is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_save_buffer(
    optimizer: *mut nys_optimizer,
    buffer: *mut c_void,
    capacity: u64,
    needed: *mut u64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            match borrow_output_buffer(buffer.cast(), capacity, needed, optimizer.checkpoint_bytes()?)? {
                Some(destination) => Ok(optimizer.save_to(destination)?),
                None => Ok(()),
            }
        })
    }
}

/// Like `nys_load`, from the `size` bytes at `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_load_buffer(
    optimizer: *mut nys_optimizer,
    buffer: *const c_void,
    size: u64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            Ok(optimizer.load_from(read_array(buffer.cast(), size as usize, "buffer")?)?)
        })
    }
}

/// The state of Adam or AdamW for one parameter, as PyTorch and optax store it: without bias correction. Start from
/// `NYS_ADAM_MOMENTS_INIT`.
#[repr(C)]
pub struct nys_adam_moments {
    /// The caller's `sizeof`.
    pub size: u64,
    /// The running mean of the gradient: in host memory, and row-major in the parameter's shape.
    pub mean: *const c_void,
    /// The running mean of its square, likewise.
    pub variance: *const c_void,
    /// The number of elements in each.
    pub element_count: i64,
    /// The number of steps that Adam has applied.
    pub step_count: u64,
    /// The decay of `mean` in those steps.
    pub beta1: f64,
    /// The decay of `variance` in those steps.
    pub beta2: f64,
    /// With `state=host`: the arrays that receive the result, as `nys_state_array` lists them, in host memory.
    pub state: *const *mut c_void,
    /// The number of entries in `state`.
    pub state_count: u32,
    /// Of `mean` and `variance`: `NYS_F32` or `NYS_F64`. 0 means `NYS_F32`.
    pub dtype: nys_dtype,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and nullable pointers.
unsafe impl VersionedStruct for nys_adam_moments {
    const INIT: &str = "NYS_ADAM_MOMENTS_INIT";
}

/// Replaces the state of parameter `id` by one that continues from Adam's `moments`.
///
/// Under "adamw" it is exact. Other rules get the same momentum and the same gradient scale, at the cost of about ten
/// steps on the CPU. "sgd", "stiefel" and a shard under a matrix rule are rejected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_import_adam(
    optimizer: *mut nys_optimizer,
    id: u32,
    moments: *const nys_adam_moments,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            let moments = read_struct(moments, "moments")?;
            Ok(match parse_dtype(moments.dtype, "dtype")?.unwrap_or_default() {
                Dtype::F32 => moments.import::<f32>(optimizer, id as usize),
                Dtype::F64 => moments.import::<f64>(optimizer, id as usize),
                other => Err(error!(Unsupported, "dtype is {other}; expected f32 or f64")),
            }?)
        })
    }
}

impl nys_adam_moments {
    /// # Safety
    /// The API's contract.
    unsafe fn import<E: Element + Into<f64>>(&self, optimizer: &mut Optimizer, id: usize) -> Result<()> {
        let len = to_usize(self.element_count, "element_count")?;
        // SAFETY: the API's contract.
        let [mean, variance] = [(self.mean, "mean"), (self.variance, "variance")]
            .map(|(start, name)| unsafe { read_array(start.cast::<E>(), len, name) });
        let betas = [self.beta1, self.beta2];
        let moments = AdamMoments { mean: mean?, variance: variance?, step_count: self.step_count, betas };
        if self.state.is_null() && self.state_count == 0 {
            return optimizer.import_adam_moments(id, moments);
        }
        ensure!(
            optimizer.has_caller_state(),
            InvalidArgument,
            "state is not null; expected null without the option state=host"
        );
        let arrays = optimizer.state_arrays(id)?;
        let (actual, expected) = (self.state_count as usize, arrays.len());
        ensure!(
            actual == expected,
            InvalidArgument,
            "state_count is {actual}; expected {expected} state arrays"
        );
        // SAFETY: the API's contract.
        let targets = unsafe { read_array(self.state, actual, "state") }?.to_vec();
        for (target, array) in targets.iter().zip(arrays) {
            let name = &array.name;
            ensure!(
                !target.is_null() || array.bytes() == 0,
                InvalidArgument,
                "state array {name:?} is a null pointer"
            );
        }
        for (bytes, target) in optimizer.convert_adam_moments(id, moments)?.iter().zip(targets) {
            // SAFETY: the target has the array's size. The moments, which it may alias, are no longer read.
            unsafe { target.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        Ok(())
    }
}
