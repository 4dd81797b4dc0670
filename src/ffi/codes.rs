//! The constants of the C API. None is ever renumbered.

use crate::error::{Result, error};
use crate::{Dtype, ErrorKind, Role};

/// The result of a call: `NYS_OK`, or one of the codes after it.
pub type nys_status = i32;

/// Success.
pub const NYS_OK: nys_status = 0;
/// From `nys_outcome` only: the last step had a non-finite gradient and changed nothing.
pub const NYS_SKIPPED: nys_status = 1;
/// A null pointer, a wrong count, an invalid shape or a number out of range.
pub const NYS_INVALID_ARGUMENT: nys_status = 2;
/// An unknown option, or a value that the option does not take.
pub const NYS_INVALID_OPTION: nys_status = 3;
/// A buffer that the step writes shares memory with another buffer.
pub const NYS_OVERLAP: nys_status = 4;
/// A well-formed request that this library or this rule does not support.
pub const NYS_UNSUPPORTED: nys_status = 5;
/// State, scratch or threads could not be allocated.
pub const NYS_OUT_OF_MEMORY: nys_status = 6;
/// A matrix or a state array was not finite; or a gradient, under `nonfinite=error` or in 100 of the last 200 steps.
pub const NYS_NONFINITE: nys_status = 7;
/// A file could not be read or written.
pub const NYS_IO: nys_status = 8;
/// A checkpoint is truncated, corrupted or of an unknown format.
pub const NYS_BAD_CHECKPOINT: nys_status = 9;
/// A valid checkpoint does not match this optimizer.
pub const NYS_MISMATCH: nys_status = 10;
/// The caller's callback reported a failure.
pub const NYS_CALLBACK: nys_status = 11;
/// Another call is using the handle.
pub const NYS_BUSY: nys_status = 12;
/// An internal error, in this call or an earlier one. The handle can only be destroyed.
pub const NYS_PANIC: nys_status = 13;
/// A matrix that must be symmetric is not.
pub const NYS_NOT_SYMMETRIC: nys_status = 14;
/// An eigensolver stopped before it met its tolerance.
pub const NYS_NOT_CONVERGED: nys_status = 15;
/// The progress callback cancelled the solve.
pub const NYS_CANCELLED: nys_status = 16;
/// The CUDA driver or one of its libraries reported a failure. A step may then be partly applied.
pub const NYS_DEVICE_ERROR: nys_status = 17;

/// An element type: DLPack's type code in the low byte, its bits in the next, and one lane above them.
/// 0 stands for the default that each field states.
pub type nys_dtype = u32;

/// IEEE single precision.
pub const NYS_F32: nys_dtype = 0x01_20_02;
/// IEEE double precision.
pub const NYS_F64: nys_dtype = 0x01_40_02;
/// IEEE half precision.
pub const NYS_F16: nys_dtype = 0x01_10_02;
/// Brain floating point: the upper half of an f32.
pub const NYS_BF16: nys_dtype = 0x01_10_04;
/// Signed 64-bit integers, for step counts, packed codes and sparse indices.
pub const NYS_I64: nys_dtype = 0x01_40_00;
/// Signed 32-bit integers, for sparse indices.
pub const NYS_I32: nys_dtype = 0x01_20_00;

/// Host memory, by DLPack's device code.
pub const NYS_DEVICE_CPU: u32 = 1;
/// Memory of a CUDA device, by DLPack's device code.
pub const NYS_DEVICE_CUDA: u32 = 2;

/// Refresh the bases when `refresh_every` or `refresh_first` schedules it.
pub const NYS_REFRESH_AUTO: u32 = 0;
/// Refresh the bases on this step.
pub const NYS_REFRESH_NOW: u32 = 1;
/// Do not refresh the bases on this step.
pub const NYS_REFRESH_NEVER: u32 = 2;

/// The parameter's name and shape determine its role.
pub const NYS_ROLE_AUTO: u32 = 0;
/// A matrix between the embeddings and the head.
pub const NYS_ROLE_HIDDEN: u32 = 1;
/// A table whose rows are looked up.
pub const NYS_ROLE_EMBEDDING: u32 = 2;
/// The output layer, or an embedding that is tied to it.
pub const NYS_ROLE_HEAD: u32 = 3;

/// `nys_option.number` holds the option's value.
pub const NYS_OPTION_FLOAT: u32 = 1;
/// `nys_option.integer` holds the option's value.
pub const NYS_OPTION_INTEGER: u32 = 2;
/// `nys_option.integer` is 1 for `on` and 0 for `off`.
pub const NYS_OPTION_BOOL: u32 = 3;
/// Only `nys_option.text` holds the option's value.
pub const NYS_OPTION_STRING: u32 = 4;

pub(super) fn encode_status(kind: ErrorKind) -> nys_status {
    match kind {
        ErrorKind::InvalidArgument => NYS_INVALID_ARGUMENT,
        ErrorKind::InvalidOption => NYS_INVALID_OPTION,
        ErrorKind::Overlap => NYS_OVERLAP,
        ErrorKind::Unsupported => NYS_UNSUPPORTED,
        ErrorKind::OutOfMemory => NYS_OUT_OF_MEMORY,
        ErrorKind::NonFinite => NYS_NONFINITE,
        ErrorKind::Io => NYS_IO,
        ErrorKind::BadCheckpoint => NYS_BAD_CHECKPOINT,
        ErrorKind::Mismatch => NYS_MISMATCH,
        ErrorKind::Callback => NYS_CALLBACK,
        ErrorKind::NotSymmetric => NYS_NOT_SYMMETRIC,
        ErrorKind::NotConverged => NYS_NOT_CONVERGED,
        ErrorKind::Cancelled => NYS_CANCELLED,
        ErrorKind::Device => NYS_DEVICE_ERROR,
    }
}

pub(super) fn encode_dtype(dtype: Dtype) -> nys_dtype {
    match dtype {
        Dtype::F32 => NYS_F32,
        Dtype::F64 => NYS_F64,
        Dtype::F16 => NYS_F16,
        Dtype::Bf16 => NYS_BF16,
        Dtype::I64 => NYS_I64,
    }
}

/// The role of a code in `nys_param.role`. `None` for `NYS_ROLE_AUTO`.
pub(super) fn parse_role(code: u64) -> Result<Option<Role>> {
    match u32::try_from(code) {
        Ok(NYS_ROLE_AUTO) => Ok(None),
        Ok(NYS_ROLE_HIDDEN) => Ok(Some(Role::Hidden)),
        Ok(NYS_ROLE_EMBEDDING) => Ok(Some(Role::Embedding)),
        Ok(NYS_ROLE_HEAD) => Ok(Some(Role::Head)),
        _ => Err(error!(InvalidArgument, "role is {code}; expected an NYS_ROLE_ constant, from 0 to 3")),
    }
}

/// The float type of a code in the field `name`. `None` for 0.
pub(super) fn parse_dtype(code: nys_dtype, name: &str) -> Result<Option<Dtype>> {
    /// DLPack's `kDLComplex`.
    const COMPLEX: u32 = 5;
    match [Dtype::F32, Dtype::F64, Dtype::F16, Dtype::Bf16]
        .into_iter()
        .find(|&dtype| encode_dtype(dtype) == code)
    {
        None if code & 0xff == COMPLEX => {
            Err(error!(Unsupported, "{name} is complex; complex tensors are not supported"))
        }
        None if code != 0 => {
            Err(error!(Unsupported, "{name} is {code:#x}; expected NYS_F32, NYS_F64, NYS_BF16 or NYS_F16"))
        }
        dtype => Ok(dtype),
    }
}
