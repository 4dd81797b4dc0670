//! The statistics, state arrays and options of an optimizer.

use std::ffi::{c_char, c_void};

use super::codes::*;
use super::guard::{nys_error, nys_optimizer, with_optimizer};
use super::pointers::{
    VersionedStruct, read_struct_size, read_text, to_c_string, to_usize, write_struct, write_text,
};
use crate::error::{Result, ensure, error};
use crate::{OptionValue, ParamReport, StateArray};

/// Statistics of a whole optimizer. Start from `NYS_SUMMARY_INIT`.
#[repr(C)]
pub struct nys_summary {
    /// The caller's `sizeof`.
    pub size: u64,
    /// Calls that were applied.
    pub steps_applied: u64,
    /// Calls that were skipped.
    pub steps_skipped: u64,
    /// The norm of the last call's gradients, after the multiplier and before clipping.
    pub grad_norm: f64,
    /// The size of all state arrays.
    pub state_bytes: u64,
    /// The working memory of a step.
    pub scratch_bytes: u64,
    /// Registered parameters.
    pub param_count: u32,
    /// Groups, group 0 included.
    pub group_count: u32,
    /// The batches in which a step runs its shards: the value that "shard_batches" resolves to, or 1 without shards.
    pub shard_batch_count: u64,
}

/// Statistics of one parameter. Start from `NYS_PARAM_REPORT_INIT`.
#[repr(C)]
pub struct nys_param_report {
    /// The caller's `sizeof`.
    pub size: u64,
    /// The rule in force, as the `rule` option names it. Vectors get "adamw" under every matrix rule.
    pub rule: [c_char; 16],
    /// The number of matrices that it is viewed as.
    pub matrices: i64,
    /// The rows of each.
    pub rows: i64,
    /// The columns of each.
    pub columns: i64,
    /// Columns of the left basis; 0 if there is none.
    pub left_rank: i64,
    /// Columns of the right basis; 0 if there is none.
    pub right_rank: i64,
    /// The size of its state arrays.
    pub state_bytes: u64,
    /// The root mean square of its last update, before the learning rate and without decoupled decay.
    pub update_rms: f64,
    /// For the CLEAN rules: the fraction of the last gradient's squared norm in the bases. Otherwise -1.
    pub captured: f64,
    /// Its group.
    pub group: u32,
    /// The number of its state arrays.
    pub state_count: u32,
}

/// One named array of a parameter's state. Start from `NYS_STATE_INFO_INIT`.
#[repr(C)]
pub struct nys_state_info {
    /// The caller's `sizeof`.
    pub size: u64,
    /// Unique within the parameter.
    pub name: [c_char; 48],
    /// The length of each axis.
    pub shape: [i64; 10],
    /// In elements. The array is dense. It is row-major too, unless it has an entry for each weight under
    /// "adamw" or "sgd": then its axes are stored in the order of the weights'.
    pub strides: [i64; 10],
    /// Its size in memory.
    pub bytes: u64,
    /// The array itself, on the optimizer's device, to read until the next `nys_load` or `nys_destroy`.  NULL if the
    /// caller owns it, or if it is not allocated yet.
    pub data: *const c_void,
    /// `NYS_F32` or `NYS_F64`, or `NYS_I64` for the step counts and for packed codes.
    pub dtype: nys_dtype,
    /// The number of axes.
    pub ndim: i32,
    /// The axis along which it is split when the parameter's rows are, or -1 if each shard has all of it.
    pub split_axis: i64,
    /// The axis that runs along the parameter's columns if other processes hold other parts of it, and otherwise -1.
    pub column_split_axis: i64,
    /// 1 if its split axis covers only the parameter's `row_state_range` or `column_state_range`, and otherwise 0.
    pub has_state_range: u64,
}

/// One option with the value in force. Start from `NYS_OPTION_INIT`.
#[repr(C)]
pub struct nys_option {
    /// The caller's `sizeof`.
    pub size: u64,
    /// The option's name, NUL-terminated.
    pub name: [c_char; 32],
    /// The value of any kind as `nys_options` formats it, NUL-terminated.
    pub text: [c_char; 48],
    /// The value if `kind` is `NYS_OPTION_FLOAT`, and otherwise 0.
    pub number: f64,
    /// The value if `kind` is `NYS_OPTION_INTEGER` or `NYS_OPTION_BOOL`, and otherwise 0.
    pub integer: u64,
    /// The `NYS_OPTION_` constant of the value's type. `rank` is an integer or the string "auto".
    pub kind: u32,
    /// The number of options that `nys_options` lists for the group, which is at least 1.
    pub count: u32,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers.
unsafe impl VersionedStruct for nys_option {
    const INIT: &str = "NYS_OPTION_INIT";
}
// SAFETY: it starts with its size, has no padding, and holds only numbers.
unsafe impl VersionedStruct for nys_summary {
    const INIT: &str = "NYS_SUMMARY_INIT";
}
// SAFETY: likewise.
unsafe impl VersionedStruct for nys_param_report {
    const INIT: &str = "NYS_PARAM_REPORT_INIT";
}
// SAFETY: likewise, with one pointer.
unsafe impl VersionedStruct for nys_state_info {
    const INIT: &str = "NYS_STATE_INFO_INIT";
}

impl nys_param_report {
    fn new(report: &ParamReport, state_count: usize) -> Self {
        let [matrices, rows, columns] = report.matrices.map(|len| len as i64);
        let [left_rank, right_rank] = report.ranks.map(|len| len as i64);
        Self {
            size: 0,
            rule: to_c_string(report.rule.name()),
            matrices,
            rows,
            columns,
            left_rank,
            right_rank,
            state_bytes: report.state_bytes as u64,
            update_rms: report.update_rms,
            captured: report.captured.unwrap_or(-1.0),
            group: report.group as u32,
            state_count: state_count as u32,
        }
    }
}

impl nys_state_info {
    fn new(array: &StateArray, data: *const c_void) -> Self {
        Self {
            size: 0,
            name: to_c_string(&array.name),
            shape: std::array::from_fn(|axis| array.shape.get(axis).map_or(0, |&len| len as i64)),
            strides: std::array::from_fn(|axis| array.strides.get(axis).map_or(0, |&stride| stride as i64)),
            bytes: array.bytes() as u64,
            data,
            dtype: encode_dtype(array.dtype),
            ndim: array.shape.len() as i32,
            split_axis: array.split_axis.map_or(-1, |axis| axis as i64),
            column_split_axis: array.column_split_axis.map_or(-1, |axis| axis as i64),
            has_state_range: array.has_state_range.into(),
        }
    }
}

/// Fills `summary`, unless it is NULL, and `params` for the first `count` parameters.
///
/// The sizes are known before anything is allocated. In `params` only the first entry needs initialising.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_report(
    optimizer: *mut nys_optimizer,
    summary: *mut nys_summary,
    params: *mut nys_param_report,
    count: i64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            optimizer.wait()?;
            Ok(write_report(optimizer, summary, params, to_usize(count, "count")?)?)
        })
    }
}

/// # Safety
/// The pointers must satisfy the API's contract.
unsafe fn write_report(
    optimizer: &crate::Optimizer,
    summary: *mut nys_summary,
    params: *mut nys_param_report,
    count: usize,
) -> Result<()> {
    let report = optimizer.try_report()?;
    let param_count = report.params.len();
    ensure!(
        count <= param_count,
        InvalidArgument,
        "count is {count}, but {param_count} parameters are registered"
    );
    // SAFETY: the API's contract.
    unsafe {
        let entry_size = if count > 0 { read_struct_size(params, "params")? } else { 0 };
        if !summary.is_null() {
            let result = nys_summary {
                size: 0,
                steps_applied: report.steps_applied,
                steps_skipped: report.steps_skipped,
                grad_norm: report.grad_norm,
                state_bytes: report.state_bytes as u64,
                scratch_bytes: report.scratch_bytes as u64,
                param_count: param_count as u32,
                group_count: optimizer.group_count() as u32,
                shard_batch_count: report.shard_batch_count as u64,
            };
            write_struct(summary, read_struct_size(summary, "summary")?, &result);
        }
        for (id, param) in report.params.iter().take(count).enumerate() {
            let entry = nys_param_report::new(param, optimizer.state_arrays(id)?.len());
            write_struct(params.byte_add(id * entry_size), entry_size, &entry);
        }
    }
    Ok(())
}

/// Describes array `index` of a parameter's state. `nys_param_report.state_count` is their number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_state_array(
    optimizer: *mut nys_optimizer,
    id: u32,
    index: u32,
    info: *mut nys_state_info,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            let id = id as usize;
            let index = index as usize;
            let arrays = optimizer.state_arrays(id)?;
            let create_error = || {
                error!(InvalidArgument, "parameter {id} has no state array {index}: it has {}", arrays.len())
            };
            let result = nys_state_info::new(
                arrays.get(index).ok_or_else(create_error)?,
                optimizer.get_state_pointer(id, index),
            );
            write_struct(info, read_struct_size(info, "info")?, &result);
            Ok(())
        })
    }
}

/// Writes the report as a table, NUL-terminated. It shows the rule and the matrices chosen for each parameter.
///
/// Its size in bytes is written to `needed`, unless that is NULL. A NULL buffer with a capacity of 0 only
/// queries the size; any other buffer that is too small is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_describe(
    optimizer: *mut nys_optimizer,
    buffer: *mut c_char,
    capacity: u64,
    needed: *mut u64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            optimizer.wait()?;
            Ok(write_text(&optimizer.try_report()?.to_string(), buffer, capacity, needed)?)
        })
    }
}

/// Writes a group's options with the values in force, as text that `nys_set` accepts for that group.
/// The buffer is as for `nys_describe`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_options(
    optimizer: *mut nys_optimizer,
    group: u32,
    buffer: *mut c_char,
    capacity: u64,
    needed: *mut u64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            Ok(write_text(&optimizer.options(group as usize)?, buffer, capacity, needed)?)
        })
    }
}

/// Reads the option `name` of a group, with the value in force. Every group also reports the handle's options by name.
///
/// If `name` is NULL, it reads option `index` of those that `nys_options` lists for the group; `index` must be less
/// than `nys_option.count`. Otherwise `index` is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_get_option(
    optimizer: *mut nys_optimizer,
    group: u32,
    name: *const c_char,
    index: u32,
    option: *mut nys_option,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            let options = optimizer.list_options(group as usize)?;
            let count = options.len() as u32;
            let (name, value) = if name.is_null() {
                *options.get(index as usize).ok_or_else(|| {
                    error!(InvalidArgument, "index is {index}; expected less than the option count {count}")
                })?
            } else {
                let name = read_text(name, "name")?;
                (name, optimizer.get_option(group as usize, name)?)
            };
            let (kind, number, integer) = match value {
                OptionValue::Float(number) => (NYS_OPTION_FLOAT, number, 0),
                OptionValue::Integer(integer) => (NYS_OPTION_INTEGER, 0.0, integer),
                OptionValue::Bool(is_on) => (NYS_OPTION_BOOL, 0.0, is_on.into()),
                OptionValue::Keyword(_) | OptionValue::CudaDevice(_) => (NYS_OPTION_STRING, 0.0, 0),
            };
            let text = to_c_string(&value.to_string());
            let result = nys_option { size: 0, name: to_c_string(name), text, number, integer, kind, count };
            write_struct(option, read_struct_size(option, "option")?, &result);
            Ok(())
        })
    }
}
