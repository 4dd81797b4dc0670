//! Optimizer steps.

use std::ffi::c_void;

use super::codes::*;
use super::guard::{Failure, nys_error, nys_optimizer, with_locked_handle, with_optimizer};
use super::pointers::{
    VersionedStruct, check_pointer, read_array, read_optional_array, read_struct, to_usize,
};
use crate::error::{Result, ensure, error};
use crate::optimizer::{SKIP_HISTORY_WORDS, WORKSPACE_ALIGNMENT};
use crate::{Dtype, HyperparameterTable, Optimizer, RawStepArgs, RawTensors, StepArgs};

/// The columns of `nys_step_args.numbers`: lr, beta1, beta2, eps, weight_decay, grad_multiplier.
pub const NYS_NUMBERS_PER_GROUP: usize = 6;

/// The alignment of `nys_step_args.workspace`, in bytes.
pub const NYS_WORKSPACE_ALIGNMENT: usize = 256;
const _: () = assert!(NYS_WORKSPACE_ALIGNMENT == WORKSPACE_ALIGNMENT);

/// The length of `nys_step_args.skip_history`.
pub const NYS_SKIP_HISTORY_WORDS: usize = 4;
const _: () = assert!(NYS_SKIP_HISTORY_WORDS == SKIP_HISTORY_WORDS);

/// Replaces `count` numbers of type `NYS_F32` or `NYS_F64` by their sums over all processes, in place, and
/// returns 0, or anything else for a failure. It is called on the thread that called the step. On a
/// device `data` is in device memory, and the sum must be ordered on `stream`.
pub type nys_all_reduce = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        data: *mut c_void,
        count: i64,
        dtype: nys_dtype,
        stream: *mut c_void,
    ) -> i32,
>;

/// Like `nys_all_reduce`, over the processes that differ from this one only along `mesh_axes`. That is a parameter's
/// `row_mesh_axes`, its `column_mesh_axes`, or their union. 0 means all processes.
pub type nys_mesh_all_reduce = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        data: *mut c_void,
        count: i64,
        dtype: nys_dtype,
        mesh_axes: u32,
        stream: *mut c_void,
    ) -> i32,
>;

/// The arguments of a step besides weights and gradients. Start from `NYS_STEP_ARGS_INIT`; most trainers set
/// only `lr`.
#[repr(C)]
pub struct nys_step_args {
    /// The caller's `sizeof`.
    pub size: u64,
    /// The learning rate, which each group multiplies by its `lr_scale`. At 0 only the state changes.
    pub lr: f64,
    /// A factor on every gradient, applied before clipping. It undoes loss scaling or accumulation.
    /// 0 means 1.
    pub grad_multiplier: f64,
    /// The CUDA stream to enqueue the step on; NULL is the default stream. It must be NULL on the CPU.
    pub stream: *mut c_void,
    /// Parallel to the weights: the low-precision copy of each parameter that has a `copy_dtype`, and NULL for the others.
    pub copies: *const *mut c_void,
    /// Parallel to the weights. An entry that is not NULL receives the delta of those weights, in their
    /// type and strides: zeros if the step is skipped. The weights are then only read, and may be NULL if
    /// there is no decay.
    pub changes: *const *mut c_void,
    /// With `state=host`: the state arrays of each parameter of the call in turn, as `nys_state_array`
    /// lists them. They must be all zero before the first step. Those of a parameter without a gradient
    /// keep their indices, but are not read.
    pub state: *const *mut c_void,
    /// The number of entries in `state`.
    pub state_count: i64,
    /// If not NULL, a table with a row of `NYS_NUMBERS_PER_GROUP` for each group, used instead of `lr`,
    /// `grad_multiplier`, `lr_scale` and the options that its columns name.
    pub numbers: *const c_void,
    /// The number of rows in `numbers`.
    pub numbers_count: u32,
    /// `NYS_F32` or `NYS_F64`. 0 means `NYS_F64`.
    pub numbers_dtype: nys_dtype,
    /// The location of `numbers`: the host, or the optimizer's device. 0 means `NYS_DEVICE_CPU`.
    pub numbers_device: u32,
    /// One of the `NYS_REFRESH_` constants.
    pub refresh: u32,
    /// Needed if any parameter is a shard. With it the norm and the skip decision cover all processes.
    pub all_reduce: nys_all_reduce,
    /// Passed to `all_reduce` or `mesh_all_reduce`.
    pub all_reduce_context: *mut c_void,
    /// If not NULL, memory on the optimizer's GPU for the step's temporary arrays, aligned to
    /// `NYS_WORKSPACE_ALIGNMENT`. Its address and contents may change between steps, and later work on `stream`
    /// may reuse it. If it is NULL, the handle allocates its own once. The CPU does not use it.
    pub workspace: *mut c_void,
    /// The size of `workspace`: at least what `nys_workspace_size` returns.
    pub workspace_bytes: u64,
    /// With `state=host`: 1 if only this handle's steps have written the call's state arrays since its last
    /// successful step, and otherwise 0. With 0 the step scans the arrays, and fails if one is not finite. With 1 it
    /// scans only those that it has not scanned since the last 0, and a GPU omits the passes of a first step or a
    /// refresh that is not due. If a wrong 1 omits a pass that is needed, the device skips the step, and a later
    /// call fails.
    pub state_unchanged: u64,
    /// If not NULL, `NYS_SKIP_HISTORY_WORDS` words on the optimizer's device, in which the step records its outcome
    /// instead of the handle's own history. Each of several runs that share a handle can then count its own skips.
    /// They are zero at first. Bit k % 64 of word k / 64 is set if the step k steps before the last was skipped.
    pub skip_history: *mut u64,
    /// It replaces `all_reduce`, and is needed if any parameter has `row_mesh_axes` or `column_mesh_axes`.
    pub mesh_all_reduce: nys_mesh_all_reduce,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and nullable pointers.
unsafe impl VersionedStruct for nys_step_args {
    const INIT: &str = "NYS_STEP_ARGS_INIT";
}

/// Updates every parameter that has a gradient, or none of them.
///
/// `weights` and `grads` have `count` entries, one for each registered parameter, by id. Each points to the
/// element whose indices are all 0. A NULL gradient leaves its parameter unchanged, without decay.
///
/// `NYS_OK` means that the call was accepted. If a gradient is not finite, no weight and no moment changes,
/// and `nys_outcome` reports the skip.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_step(
    optimizer: *mut nys_optimizer,
    weights: *const *mut c_void,
    grads: *const *const c_void,
    count: i64,
    args: *const nys_step_args,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_locked_handle(optimizer, err, |optimizer| {
            let call = StepCall { ids: None, weights: Some(weights), grads, count, args };
            Ok(call.run(optimizer, |optimizer, tensors, args, raw| optimizer.step_raw(tensors, args, raw))?)
        })
    }
}

/// Like `nys_step`, for the `count` parameters in `ids`, to which the other arrays are parallel.
///
/// A trainer can update each layer during the backward pass, and free its gradient. Each call updates all
/// of its parameters or none. It is rejected under `clip_norm`, which needs every gradient at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_step_some(
    optimizer: *mut nys_optimizer,
    ids: *const u32,
    weights: *const *mut c_void,
    grads: *const *const c_void,
    count: i64,
    args: *const nys_step_args,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_locked_handle(optimizer, err, |optimizer| {
            let call = StepCall { ids: Some(ids), weights: Some(weights), grads, count, args };
            Ok(call.run(optimizer, |optimizer, tensors, args, raw| optimizer.step_raw(tensors, args, raw))?)
        })
    }
}

/// Writes to `norm` the gradient norm that a step would report, without taking one. It is a NaN or an infinity if a
/// gradient is not finite. It changes no weight, state or statistic, and on a GPU it waits for the result.
///
/// `ids`, `grads`, `count` and `args` are as for `nys_step_some`, except that `clip_norm` is allowed. NULL `ids` mean
/// all parameters, as in `nys_step`. `args` gives the multiplier, the stream, the all-reduce and any state of the
/// caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_compute_grad_norm(
    optimizer: *mut nys_optimizer,
    ids: *const u32,
    grads: *const *const c_void,
    count: i64,
    args: *const nys_step_args,
    norm: *mut f64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_locked_handle(optimizer, err, |optimizer| {
            check_pointer(norm, "norm")?;
            let call = StepCall { ids: (!ids.is_null()).then_some(ids), weights: None, grads, count, args };
            *norm = call.run(optimizer, |optimizer, tensors, args, raw| {
                optimizer.compute_grad_norm_raw(tensors, args, raw)
            })?;
            Ok(())
        })
    }
}

/// Rounds the weights to their low-precision copies as a step does, and changes nothing else. Call it after restoring the
/// weights from a checkpoint.
///
/// `weights` and `copies` have `count` entries, one for each registered parameter. A NULL copy is left out. On a GPU the
/// work is enqueued on `stream`, which must be NULL on the CPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_write_copies(
    optimizer: *mut nys_optimizer,
    weights: *const *mut c_void,
    copies: *const *mut c_void,
    count: i64,
    stream: *mut c_void,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract. `count` is checked before any array of that length is read.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            let count = to_usize(count, "count")?;
            optimizer.check_step_count(count, false)?;
            let weights = read_array(weights, count, "weights")?;
            Ok(optimizer.write_copies_raw(weights, read_array(copies, count, "copies")?, stream)?)
        })
    }
}

/// Writes to `count` the number of skipped steps among those that the device has finished. Unlike `nys_report`,
/// it does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_poll_skip_count(
    optimizer: *mut nys_optimizer,
    count: *mut u64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_locked_handle(optimizer, err, |optimizer| {
            check_pointer(count, "count")?;
            *count = optimizer.poll_skip_count();
            Ok(())
        })
    }
}

/// Writes to `bytes` the size of the `nys_step_args.workspace` that a step needs; 0 on the CPU.
///
/// It does not wait for the device. The size can change with `nys_add_param`, `nys_deal`, `nys_set` and a load.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_workspace_size(
    optimizer: *mut nys_optimizer,
    bytes: *mut u64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_locked_handle(optimizer, err, |optimizer| {
            check_pointer(bytes, "bytes")?;
            *bytes = optimizer.query_workspace_bytes()? as u64;
            Ok(())
        })
    }
}

/// Waits for the last step. Returns `NYS_OK` if it was applied, or `NYS_SKIPPED` with a message that names
/// the parameter whose gradient was not finite.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_outcome(optimizer: *mut nys_optimizer, err: *mut nys_error) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_locked_handle(optimizer, err, |optimizer| {
            optimizer.wait()?;
            if optimizer.outcome() != crate::Outcome::Applied {
                crate::memory::ensure_headroom(0, "the reason for the skipped step")?;
            }
            optimizer
                .skip_reason()
                .map_or(Ok(()), |reason| Err(Failure(NYS_SKIPPED, format!("the step was skipped: {reason}"))))
        })
    }
}

/// The arguments that `nys_step`, `nys_step_some` and `nys_compute_grad_norm` share.
struct StepCall {
    ids: Option<*const u32>,
    weights: Option<*const *mut c_void>,
    grads: *const *const c_void,
    count: i64,
    args: *const nys_step_args,
}

impl StepCall {
    /// Converts the arguments, and passes them to `method`.
    ///
    /// # Safety
    /// The API's contract.
    unsafe fn run<R>(
        self,
        optimizer: &mut Optimizer,
        method: impl FnOnce(&mut Optimizer, RawTensors, &StepArgs, RawStepArgs) -> Result<R>,
    ) -> Result<R> {
        let Self { ids, weights, grads, count, args } = self;
        // SAFETY: the API's contract. `count` is checked before any array of that length is read.
        unsafe {
            let args = read_struct(args, "args")?;
            let count = to_usize(count, "count")?;
            optimizer.check_step_count(count, ids.is_some())?;
            let state_count = to_usize(args.state_count, "state_count")?;
            ensure!(
                !args.state.is_null() || state_count == 0,
                InvalidArgument,
                "state is a null pointer, but state_count is {state_count}"
            );
            let state = read_array(args.state, state_count, "state")?;
            let tensors = RawTensors {
                ids: ids.map(|ids| read_array(ids, count, "ids")).transpose()?,
                weights: weights.map_or(Ok(&[][..]), |weights| read_array(weights, count, "weights"))?,
                grads: read_array(grads, count, "grads")?,
                low_precision_weights: read_optional_array(args.copies, count, "copies")?,
                deltas: read_optional_array(args.changes, count, "changes")?,
                state: (!args.state.is_null()).then_some(state),
            };
            if args.all_reduce.is_some() {
                optimizer.check_plain_all_reduce(args.mesh_all_reduce.is_some())?;
            }
            let mut all_reduce = |data: *mut u8, len: usize, dtype, mesh_axes| {
                let nys_step_args { all_reduce_context: context, stream, .. } = args;
                let dtype = encode_dtype(dtype);
                let code = match (args.mesh_all_reduce, args.all_reduce) {
                    (Some(callback), _) => {
                        callback(context, data.cast(), len as i64, dtype, mesh_axes, stream)
                    }
                    (None, Some(callback)) => callback(context, data.cast(), len as i64, dtype, stream),
                    (None, None) => unreachable!("a step without a callback has no all-reduce"),
                };
                if code == 0 { Ok(()) } else { Err(format!("the callback returned {code}")) }
            };
            let has_callback = args.all_reduce.is_some() || args.mesh_all_reduce.is_some();
            let raw_args =
                RawStepArgs { all_reduce: has_callback.then_some(&mut all_reduce), ..args.parse_raw_args()? };
            method(optimizer, tensors, &args.parse_step_args()?, raw_args)
        }
    }
}

impl nys_step_args {
    fn parse_step_args(&self) -> Result<StepArgs<'static>> {
        let refresh = match self.refresh {
            NYS_REFRESH_AUTO => None,
            NYS_REFRESH_NOW => Some(true),
            NYS_REFRESH_NEVER => Some(false),
            other => {
                return Err(error!(InvalidArgument, "refresh is {other}; expected a NYS_REFRESH_ constant"));
            }
        };
        let grad_multiplier = if self.grad_multiplier == 0.0 { 1.0 } else { self.grad_multiplier };
        Ok(StepArgs { grad_multiplier, refresh, ..StepArgs::new(self.lr) })
    }

    fn parse_raw_args<'a>(&self) -> Result<RawStepArgs<'a>> {
        let Self { stream, workspace, workspace_bytes, state_unchanged, skip_history, .. } = *self;
        ensure!(
            !workspace.is_null() || workspace_bytes == 0,
            InvalidArgument,
            "workspace is a null pointer, but workspace_bytes is {workspace_bytes}"
        );
        ensure!(
            state_unchanged <= 1,
            InvalidArgument,
            "state_unchanged is {state_unchanged}; expected 0 or 1"
        );
        let has_table = !self.numbers.is_null() || self.numbers_count != 0;
        Ok(RawStepArgs {
            hyperparameters: has_table.then(|| self.parse_table()).transpose()?,
            stream,
            workspace: (!workspace.is_null()).then_some((workspace, workspace_bytes as usize)),
            state_unchanged: state_unchanged == 1,
            skip_history,
            ..RawStepArgs::default()
        })
    }

    fn parse_table(&self) -> Result<HyperparameterTable> {
        let device = self.numbers_device;
        ensure!(
            matches!(device, 0 | NYS_DEVICE_CPU | NYS_DEVICE_CUDA),
            Unsupported,
            "numbers_device is {device}; expected a NYS_DEVICE_ constant"
        );
        Ok(HyperparameterTable {
            data: self.numbers,
            row_count: self.numbers_count as usize,
            dtype: parse_dtype(self.numbers_dtype, "numbers_dtype")?.unwrap_or(Dtype::F64),
            is_on_device: device == NYS_DEVICE_CUDA,
        })
    }
}
