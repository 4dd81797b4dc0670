//! The buffers that a call has if its parameters are sharded, and its step pauses at each all-reduce.
//!
//! They are its last operands: the device's index, and then, each aliased to a result, the progress, the lengths of
//! the pending sums, the workspace and the sums.

use serde_json::{Value, json};

use super::abi::{XLA_FFI_DataType_F32, XLA_FFI_DataType_U32};
use super::frame::{Buffers, take_aliased};
use super::layout::WORD_BYTES;
use crate::Dtype;
use crate::error::Result;
use crate::memory::Address;
use crate::optimizer::{Location, PausedStep, Progress, stages};

const PROGRESS_WORDS: usize = size_of::<Progress>() / WORD_BYTES;

/// The sizes of the buffers, for the binding.
pub fn describe_buffers(paused: &PausedStep, workspace_bytes: usize) -> Value {
    let sums = paused.sums.iter().map(|sum| json!([sum.mesh_axes, sum.dtype == Dtype::F64, sum.capacity]));
    json!({
        "progress_words": PROGRESS_WORDS,
        "finished": stages::FINISHED,
        "workspace_words": workspace_bytes.div_ceil(WORD_BYTES),
        "sums": sums.collect::<Vec<_>>(),
    })
}

/// Reads the device's index, which selects the handle.
pub fn read_device_index(operands: &Buffers, sum_count: usize, location: Location) -> Result<usize> {
    let operand = operands.get_last(sum_count + 4)?.take(XLA_FFI_DataType_U32, 1)?;
    let mut bytes = [0; WORD_BYTES];
    // SAFETY: the operand has one word, and the stream is XLA's.
    unsafe { location.read(Address::from_ptr(operand), &mut bytes) }?;
    Ok(u32::from_ne_bytes(bytes) as usize)
}

/// The results that the host writes after the call.
pub struct PauseResults {
    progress: Address,
    lens: Address,
}

impl PauseResults {
    /// Gives `paused` the call's buffers and its progress.
    pub fn take(
        operands: &mut Buffers,
        results: &mut Buffers,
        paused: &mut PausedStep,
        location: Location,
    ) -> Result<Self> {
        operands.take(XLA_FFI_DataType_U32, 1)?;
        let progress =
            Address::from_ptr(take_aliased(operands, results, XLA_FFI_DataType_U32, PROGRESS_WORDS)?);
        let lens =
            Address::from_ptr(take_aliased(operands, results, XLA_FFI_DataType_U32, paused.sums.len())?);
        // The backend checks the size, which on a GPU is an upper bound.
        let word_count = operands.peek_len()?;
        paused.workspace =
            Address::from_ptr(take_aliased(operands, results, XLA_FFI_DataType_U32, word_count)?);
        paused.workspace_bytes = word_count * WORD_BYTES;
        for sum in &mut paused.sums {
            let dtype = if sum.dtype == Dtype::F64 { XLA_FFI_DataType_U32 } else { XLA_FFI_DataType_F32 };
            let word_count = sum.capacity * sum.dtype.size() / WORD_BYTES;
            sum.start = Address::from_ptr(take_aliased(operands, results, dtype, word_count)?);
        }
        // SAFETY: the buffer has that size, and the stream is XLA's.
        unsafe { location.read(progress, bytemuck::bytes_of_mut(&mut paused.progress)) }?;
        Ok(Self { progress, lens })
    }

    /// `paused` must be the one that [`Self::take`] was given, in the same call.
    pub fn write(self, paused: &PausedStep, location: Location) -> Result<()> {
        // A longer sum than the maximum selects the same collective.
        let lens: Vec<_> = paused.sums.iter().map(|sum| u32::try_from(sum.len).unwrap_or(u32::MAX)).collect();
        // SAFETY: the buffers have those sizes, and the stream is XLA's.
        unsafe {
            location.write(bytemuck::cast_slice(&lens), self.lens)?;
            location.write(bytemuck::bytes_of(&paused.progress), self.progress)
        }
    }
}
