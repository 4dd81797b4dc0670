//! The writer and the reader of a checkpoint's named tensors.
//!
//! Tensor data is passed in *chunks*: a whole tensor, or consecutive parts of one. Each chunk has a key that is unique
//! in the file. The data checksum is the wrapping sum of the chunks' hashes, which are seeded with their keys.

use std::io::{Read, Write};

use safetensors::tensor::TensorInfo;
use serde::Serialize;

use super::file::io_error;
use super::header;
use crate::dtype::Dtype;
use crate::error::{Result, error};

pub struct TensorSpec {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

/// Takes the key and the bytes of a chunk.
pub type ChunkVisitor<'a> = &'a mut dyn FnMut(&str, &[u8]) -> Result<()>;

/// The contents of a checkpoint that is to be written.
pub trait Contents {
    /// The oldest format version that can hold the contents.
    fn get_format_version(&self) -> u32;

    fn build_manifest(&self, data_checksum: String) -> impl Serialize;

    /// The tensors, in file order.
    fn list_tensors(&mut self) -> Vec<TensorSpec>;

    /// Visits the chunks of all tensors, in file order.
    fn for_each_chunk(&mut self, visit: ChunkVisitor) -> Result<()>;
}

pub fn convert_dtype(dtype: Dtype) -> safetensors::Dtype {
    match dtype {
        Dtype::F32 => safetensors::Dtype::F32,
        Dtype::F64 => safetensors::Dtype::F64,
        Dtype::Bf16 => safetensors::Dtype::BF16,
        Dtype::F16 => safetensors::Dtype::F16,
        Dtype::I64 => safetensors::Dtype::I64,
    }
}

/// Assigns consecutive byte ranges to `tensors`.
pub fn assign_offsets(tensors: Vec<TensorSpec>) -> Result<Vec<(String, TensorInfo)>> {
    let mut end = 0usize;
    let describe = |TensorSpec { name, dtype, shape }| {
        let start = end;
        end = (start.checked_add(shape.iter().product::<usize>() * dtype.size()))
            .ok_or_else(|| error!(OutOfMemory, "the size of the state overflows usize"))?;
        Ok((name, TensorInfo { dtype: convert_dtype(dtype), shape, data_offsets: (start, end) }))
    };
    tensors.into_iter().map(describe).collect()
}

fn encode_header(
    contents: &impl Contents,
    tensors: Vec<(String, TensorInfo)>,
    checksum: u64,
) -> Result<Vec<u8>> {
    let manifest = contents.build_manifest(header::format_checksum(checksum));
    header::encode(contents.get_format_version(), &manifest, tensors)
}

/// The number of bytes that [`write()`] produces. It reads no tensor data.
pub fn compute_size(contents: &mut impl Contents) -> Result<usize> {
    let tensors = assign_offsets(contents.list_tensors())?;
    let data_bytes = tensors.last().map_or(0, |(_, info)| info.data_offsets.1);
    Ok(encode_header(contents, tensors, 0)?.len() + data_bytes)
}

/// Writes and flushes a checkpoint. It visits the data twice, because the header holds the checksum.
pub fn write(contents: &mut impl Contents, mut sink: impl Write) -> Result<()> {
    let mut checksum = 0u64;
    contents.for_each_chunk(&mut |key, data| {
        checksum = checksum.wrapping_add(header::hash_tensor(key, data));
        Ok(())
    })?;
    let tensors = assign_offsets(contents.list_tensors())?;
    sink.write_all(&encode_header(contents, tensors, checksum)?).map_err(io_error)?;
    contents.for_each_chunk(&mut |_, data| sink.write_all(data).map_err(io_error))?;
    sink.flush().map_err(io_error)
}

/// Reads the chunks that follow a header. They are unverified until [`Self::finish`] succeeds.
pub struct ChunkReader<R> {
    source: R,
    checksum: u64,
    /// The first tensor with a NaN or an infinity.
    nonfinite_name: Option<String>,
}

impl<R: Read> ChunkReader<R> {
    /// `source` must be positioned where [`header::decode`] left it.
    pub fn new(source: R) -> Self {
        Self { source, checksum: 0, nonfinite_name: None }
    }

    /// Fills `data` with the next chunk, which belongs to the tensor `name`.
    pub fn read_chunk(&mut self, name: &str, key: &str, dtype: Dtype, data: &mut [u8]) -> Result<()> {
        header::read_exact(&mut self.source, data)?;
        self.checksum = self.checksum.wrapping_add(header::hash_tensor(key, data));
        if self.nonfinite_name.is_none() && !is_all_finite(data, dtype) {
            self.nonfinite_name = Some(name.into());
        }
        Ok(())
    }

    /// Fails unless the chunks match `data_checksum` and are finite. The checksum is tested first, so that a corrupted
    /// file is reported as one.
    pub fn finish(self, data_checksum: &str) -> Result<()> {
        header::verify_data(data_checksum, self.checksum)?;
        self.nonfinite_name.map_or(Ok(()), |name| {
            Err(error!(BadCheckpoint, "its tensor {name:?} is not finite: it holds a NaN or an infinity"))
        })
    }
}

/// Whether every element of the little-endian array `data` is finite.
fn is_all_finite(data: &[u8], dtype: Dtype) -> bool {
    // `fold` has no early exit, so it is vectorized.
    match dtype {
        Dtype::F32 => data.as_chunks().0.iter().fold(true, |all, &x| all & f32::from_le_bytes(x).is_finite()),
        Dtype::F64 => data.as_chunks().0.iter().fold(true, |all, &x| all & f64::from_le_bytes(x).is_finite()),
        Dtype::I64 => true,
        Dtype::Bf16 | Dtype::F16 => unreachable!("state arrays are f32, f64 or i64"),
    }
}
