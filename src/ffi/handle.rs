//! Creating an optimizer, and registering groups and parameters.

use std::ffi::c_char;

use super::codes::{nys_dtype, nys_status, parse_dtype, parse_role};
use super::guard::{create_handle, destroy_handle, nys_error, nys_optimizer, with_optimizer};
use super::pointers::{
    VersionedStruct, read_array, read_optional_array, read_struct, read_text, store_result, to_usize,
};
use crate::error::{Result, ensure};
use crate::tensor::MAX_DIMS;
use crate::{MeshShard, Optimizer, Param, Shard, Split, StateRange};

/// A parameter's description. Start from `NYS_PARAM_INIT`. Nothing that it points to is kept.
///
/// A rule operates on matrices: the leading `batch_dims` axes count separate ones, the next `row_dims` axes are
/// their rows, and the rest their columns. With fewer than 2 rows or columns, a matrix rule
/// falls back to AdamW.
#[repr(C)]
pub struct nys_param {
    /// The caller's `sizeof`.
    pub size: u64,
    /// Unique within the optimizer, in UTF-8. It keys checkpoints and random numbers. NULL means `param<id>`.
    pub name: *const c_char,
    /// The length of each axis.
    pub shape: *const i64,
    /// The weights' strides, in elements and of either sign. NULL means row-major.
    pub strides: *const i64,
    /// The gradient's strides. NULL means the same as the weights'.
    pub grad_strides: *const i64,
    /// The number of axes, from 0 to 8.
    pub ndim: i32,
    /// How many leading axes count separate matrices.
    pub batch_dims: i32,
    /// How many axes make up the rows. 0 means one, after any axes of length 1. If `batch_dims` is 0 too, the option
    /// `infer_stacks` applies.
    pub row_dims: i32,
    /// The group whose options apply.
    pub group: u32,
    /// The weights' type. 0 means `NYS_F32`. 16-bit weights are rounded stochastically.
    pub dtype: nys_dtype,
    /// The gradient's type. 0 means the same as the weights'.
    pub grad_dtype: nys_dtype,
    /// The type of a low-precision copy of the weights that each step also writes. 0 means that there is none.
    pub copy_dtype: nys_dtype,
    /// Must be 0.
    pub reserved: u32,
    /// If other processes hold other rows of these matrices: the unsharded row count. Otherwise 0.
    pub global_rows: i64,
    /// With `global_rows`: the index of the first row held here.
    pub row_offset: i64,
    /// 1 if no other process steps this parameter, as for one that `nys_deal` registers, and otherwise 0. With 1,
    /// steps need `all_reduce`, and the gradient norm sums the parameter across processes.
    pub is_exclusive: u64,
    /// An `NYS_ROLE_` constant, from a caller that knows the layer's type. It applies if the group has `role=auto`.
    pub role: u64,
    /// The strides of the low-precision copy. NULL means the same as the weights'.
    pub copy_strides: *const i64,
    /// If other processes hold other columns of these matrices: the unsharded column count. Otherwise 0.
    pub global_columns: i64,
    /// With `global_columns`: the index of the first column held here.
    pub column_offset: i64,
    /// If other processes hold other matrices of this stack: the unsharded matrix count. Otherwise 0.
    pub global_matrices: i64,
    /// With `global_matrices`: the index of the first matrix held here.
    pub matrix_offset: i64,
    /// With `global_rows`: a bit for each axis of the caller's process mesh that divides the rows, which
    /// `mesh_all_reduce` receives. 0 means that all processes divide them.
    pub row_mesh_axes: u32,
    /// The same with `global_columns`. It has no bit in common with `row_mesh_axes`.
    pub column_mesh_axes: u32,
    /// For a shard: the number of processes that hold this same shard. 0 means 1.
    pub replica_count: i64,
    /// With `global_columns`: the start and the end of the range of local rows whose state this process stores under
    /// the CLEAN rules. The processes that hold the same rows must partition them. NULL means that each
    /// stores all.
    pub row_state_range: *const i64,
    /// The same for the local columns, with `global_rows`.
    pub column_state_range: *const i64,
    /// With `global_rows`, if the rows are divided regularly: no shard has more than this many, and each that is not
    /// empty starts at a multiple of it. All processes give the same number, from which they agree on a step with less
    /// scratch and traffic. 0 means any division.
    pub row_shard_len: i64,
    /// The same with `global_columns`.
    pub column_shard_len: i64,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl VersionedStruct for nys_param {
    const INIT: &str = "NYS_PARAM_INIT";
}

impl nys_param {
    /// # Safety
    /// The pointers must satisfy the API's contract.
    pub(super) unsafe fn convert(&self, name: &str) -> Result<Param> {
        let ndim = to_usize(self.ndim, "ndim")?;
        ensure!(ndim <= MAX_DIMS, InvalidArgument, "ndim is {ndim}; the limit is {MAX_DIMS}");
        ensure!(self.reserved == 0, Unsupported, "reserved is {}; expected 0", self.reserved);
        let is_exclusive = self.is_exclusive;
        ensure!(is_exclusive <= 1, InvalidArgument, "is_exclusive is {is_exclusive}; expected 0 or 1");
        let rows = parse_split((self.global_rows, "global_rows"), (self.row_offset, "row_offset"))?;
        // SAFETY: the API's contract.
        let shape = unsafe { read_array(self.shape, ndim, "shape") }?;
        let read_strides = |pointer: *const i64, name| -> Result<_> {
            // SAFETY: the API's contract.
            let strides = unsafe { read_optional_array(pointer, ndim, name) }?;
            Ok(strides.map(|strides| strides.iter().map(|&stride| stride as isize).collect()))
        };
        Ok(Param {
            name: name.into(),
            shape: shape.iter().map(|&len| to_usize(len, "a length in its shape")).collect::<Result<_>>()?,
            strides: read_strides(self.strides, "strides")?,
            grad_strides: read_strides(self.grad_strides, "grad_strides")?,
            copy_strides: read_strides(self.copy_strides, "copy_strides")?,
            dtype: parse_dtype(self.dtype, "dtype")?.unwrap_or_default(),
            grad_dtype: parse_dtype(self.grad_dtype, "grad_dtype")?,
            copy_dtype: parse_dtype(self.copy_dtype, "copy_dtype")?,
            group: self.group as usize,
            batch_dims: to_usize(self.batch_dims, "batch_dims")?,
            row_dims: Some(to_usize(self.row_dims, "row_dims")?).filter(|&dims| dims > 0),
            shard: rows.map(|rows| Shard { global_rows: rows.global_len, row_offset: rows.offset }),
            // SAFETY: the API's contract.
            mesh: unsafe { self.convert_mesh() }?,
            is_exclusive: is_exclusive == 1,
            role: parse_role(self.role)?,
        })
    }

    /// # Safety
    /// As for [`Self::convert`].
    unsafe fn convert_mesh(&self) -> Result<MeshShard> {
        let read_range = |pointer: *const i64, name| -> Result<_> {
            // SAFETY: the API's contract.
            let Some(&[start, end]) = (unsafe { read_optional_array(pointer, 2, name) })? else {
                return Ok(None);
            };
            ensure!(
                (0..=end).contains(&start),
                InvalidArgument,
                "{name} is [{start}, {end}]; expected 0 <= start <= end"
            );
            Ok(Some(StateRange { start: to_usize(start, name)?, len: to_usize(end - start, name)? }))
        };
        Ok(MeshShard {
            columns: parse_split(
                (self.global_columns, "global_columns"),
                (self.column_offset, "column_offset"),
            )?,
            stack: parse_split(
                (self.global_matrices, "global_matrices"),
                (self.matrix_offset, "matrix_offset"),
            )?,
            row_axes: self.row_mesh_axes,
            column_axes: self.column_mesh_axes,
            replica_count: to_usize(self.replica_count, "replica_count")?,
            row_state: read_range(self.row_state_range, "row_state_range")?,
            column_state: read_range(self.column_state_range, "column_state_range")?,
            row_shard_len: to_usize(self.row_shard_len, "row_shard_len")?,
            column_shard_len: to_usize(self.column_shard_len, "column_shard_len")?,
        })
    }
}

/// Each argument is a field's value and its name.
fn parse_split(
    (global_len, len_name): (i64, &str),
    (offset, offset_name): (i64, &str),
) -> Result<Option<Split>> {
    let global_len = to_usize(global_len, len_name)?;
    let offset = to_usize(offset, offset_name)?;
    ensure!(
        global_len > 0 || offset == 0,
        InvalidArgument,
        "{offset_name} is {offset}; expected 0 without {len_name}"
    );
    Ok((global_len > 0).then_some(Split { global_len, offset }))
}

/// The library's version, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn nys_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Creates an optimizer without parameters. On failure `*optimizer` is NULL.
///
/// `options` is a string of `name=value` pairs, separated by spaces or commas: those of the handle, and
/// those of group 0. NULL or "" gives the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_create(
    options: *const c_char,
    optimizer: *mut *mut nys_optimizer,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe { create_handle(optimizer, err, || Optimizer::new(read_text(options, "options")?)) }
}

/// Frees an optimizer and joins its threads. NULL is allowed.
///
/// Returns `NYS_BUSY`, and frees nothing, if another call is using it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_destroy(optimizer: *mut nys_optimizer) -> nys_status {
    // SAFETY: the API's contract.
    unsafe { destroy_handle(optimizer) }
}

/// Adds a group, whose options are group 0's overridden by `options`. Its index goes to `group`, unless
/// that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_add_group(
    optimizer: *mut nys_optimizer,
    options: *const c_char,
    group: *mut u32,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            store_result(group, optimizer.add_group(read_text(options, "options")?)? as u32);
            Ok(())
        })
    }
}

/// Gives `options` to each parameter that is registered later and whose whole name matches `pattern`, in which `*`
/// matches any text, `?` any character and `[...]` one of a set. They override those of its group and of earlier
/// patterns. A step fails if a pattern has matched no parameter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_add_pattern(
    optimizer: *mut nys_optimizer,
    pattern: *const c_char,
    options: *const c_char,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            Ok(optimizer.add_pattern(read_text(pattern, "pattern")?, read_text(options, "options")?)?)
        })
    }
}

/// Changes a group's options between steps, and through group 0 the handle's.
///
/// A change that would alter the layout of some parameter's state, such as its rule or rank, is rejected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_set(
    optimizer: *mut nys_optimizer,
    group: u32,
    options: *const c_char,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            Ok(optimizer.set(group as usize, read_text(options, "options")?)?)
        })
    }
}

/// Registers a parameter, before the first step or between any two. Ids count up from 0, and the new
/// one goes to `id`, unless that is NULL. State is allocated by the next step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_add_param(
    optimizer: *mut nys_optimizer,
    param: *const nys_param,
    id: *mut u32,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_optimizer(optimizer, err, |optimizer| {
            let param = read_struct(param, "param")?;
            let name = read_text(param.name, "the parameter's name")?;
            let param = param
                .convert(name)
                .map_err(|cause| cause.with_context(optimizer.format_param_label(name)))?;
            store_result(id, optimizer.add_param(param)? as u32);
            Ok(())
        })
    }
}
