//! The start of a checkpoint: a safetensors header whose metadata holds our manifest.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Result, ensure, error};
use crate::memory::ensure_headroom;

/// The newest version. A file has the oldest one that can hold it: 2 adds the convergence checks of a stream of tiles.
const FORMAT_VERSION: u32 = 2;
const VERSION_KEY: &str = "nystep_format";
const MANIFEST_KEY: &str = "nystep_manifest";
const CHECKSUM_KEY: &str = "nystep_checksum";
/// The limit that other safetensors readers set. Only a checkpoint of very many parameters exceeds it.
const STANDARD_HEADER_LIMIT: u64 = 100_000_000;
/// An upper bound on the memory that parsing and indexing a header takes for each of its bytes.
const PARSED_BYTES_PER_HEADER_BYTE: usize = 24;

/// Keyed by name, so that two tensors cannot be swapped undetected, and a tool may reorder the file.
pub fn hash_tensor(name: &str, data: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(data, xxh3_64(name.as_bytes()))
}

pub fn format_checksum(checksum: u64) -> String {
    format!("{checksum:016x}")
}

/// A fuzzer cannot guess a checksum, so its builds skip the comparison.
fn checksums_match(recorded: &str, computed: &str) -> bool {
    cfg!(fuzzing) || recorded == computed
}

/// `computed` is the wrapping sum of [`hash_tensor`] over the tensors that were read.
pub fn verify_data(recorded: &str, computed: u64) -> Result<()> {
    ensure!(
        checksums_match(recorded, &format_checksum(computed)),
        BadCheckpoint,
        "it is corrupted: its tensors do not match their checksum"
    );
    Ok(())
}

/// Covers the manifest and each tensor's name, type and shape.
fn compute_header_checksum<'a>(
    manifest: &str,
    tensors: impl Iterator<Item = (&'a String, &'a TensorInfo)>,
) -> String {
    let hashes = tensors.map(|(name, info)| {
        let description = serde_json::json!([info.dtype, info.shape]).to_string();
        hash_tensor(name, description.as_bytes())
    });
    format_checksum(hashes.fold(xxh3_64(manifest.as_bytes()), u64::wrapping_add))
}

/// A value in the header's JSON object.
#[derive(Serialize)]
#[serde(untagged)]
enum HeaderEntry<'a> {
    Metadata(BTreeMap<&'static str, String>),
    Tensor { data_offsets: (usize, usize), dtype: Dtype, shape: &'a [usize] },
}

/// The bytes before the tensors' data. The tensors must be contiguous.
pub fn encode(
    version: u32,
    manifest: &impl Serialize,
    tensors: Vec<(String, TensorInfo)>,
) -> Result<Vec<u8>> {
    let manifest = serde_json::to_string(manifest).expect("a manifest is plain data");
    let checksum = compute_header_checksum(&manifest, tensors.iter().map(|(name, info)| (name, info)));
    let metadata = [(VERSION_KEY, version.to_string()), (MANIFEST_KEY, manifest), (CHECKSUM_KEY, checksum)];
    // The keys are sorted, so equal states give equal files.
    let entries: BTreeMap<&str, HeaderEntry> = (tensors.iter())
        .map(|(name, TensorInfo { dtype, shape, data_offsets })| {
            (name.as_str(), HeaderEntry::Tensor { data_offsets: *data_offsets, dtype: *dtype, shape })
        })
        .chain([("__metadata__", HeaderEntry::Metadata(metadata.into()))])
        .collect();
    let mut bytes = vec![0; 8];
    serde_json::to_writer(&mut bytes, &entries)
        .map_err(|cause| error!(Io, "cannot write its header: {cause}"))?;
    bytes.resize(bytes.len().next_multiple_of(8), b' ');
    let header_len = bytes.len() as u64 - 8;
    bytes[..8].copy_from_slice(&header_len.to_le_bytes());
    Ok(bytes)
}

pub fn read_exact(source: &mut impl Read, buffer: &mut [u8]) -> Result<()> {
    source.read_exact(buffer).map_err(|cause| error!(Io, "cannot read it: {cause}"))
}

/// Reads and verifies the header of a checkpoint of `len` bytes. No size that it claims is allocated
/// before it has been checked against `len`. The header may exceed the usual limit by `extra_header_bytes`.
pub fn decode<M: DeserializeOwned>(
    source: &mut impl Read,
    len: u64,
    extra_header_bytes: u64,
) -> Result<(M, Metadata)> {
    ensure!(len >= 8, BadCheckpoint, "it is truncated: it has only {len} bytes");
    let mut prefix = [0; 8];
    read_exact(source, &mut prefix)?;
    let header_len = u64::from_le_bytes(prefix);
    let limit = STANDARD_HEADER_LIMIT + extra_header_bytes;
    ensure!(
        header_len <= limit,
        BadCheckpoint,
        "it is corrupted, not a safetensors file, or for many more parameters: it claims a header of {header_len} bytes, over the limit of {limit}"
    );
    ensure!(
        header_len <= len - 8,
        BadCheckpoint,
        "it is truncated: it has {len} bytes, but its header alone claims {header_len}"
    );
    let mut json = bytemuck::try_zeroed_vec(header_len as usize)
        .map_err(|()| error!(OutOfMemory, "cannot allocate {header_len} bytes for its header"))?;
    read_exact(source, &mut json)?;
    ensure_headroom(json.len().saturating_mul(PARSED_BYTES_PER_HEADER_BYTE), "its parsed header")?;
    let metadata: Metadata = serde_json::from_slice(&json).map_err(|cause| {
        error!(BadCheckpoint, "its header is corrupted, or it is not a safetensors file: {cause}")
    })?;

    drop(json);
    let declared_bytes = metadata.data_len() as u64;
    let actual_bytes = len - 8 - header_len;
    ensure!(
        declared_bytes <= actual_bytes,
        BadCheckpoint,
        "it is truncated: its header claims {declared_bytes} bytes of tensors, but {actual_bytes} follow"
    );
    ensure!(
        declared_bytes == actual_bytes,
        BadCheckpoint,
        "it is corrupted: {} bytes follow its last tensor",
        actual_bytes - declared_bytes
    );

    let empty = HashMap::new();
    let get_entry = |key: &str| {
        (metadata.metadata().as_ref().unwrap_or(&empty).get(key)).ok_or_else(|| {
            error!(BadCheckpoint, "it is corrupted or not a nystep checkpoint: its metadata has no {key}")
        })
    };
    let version = get_entry(VERSION_KEY)?;
    ensure!(
        (1..=FORMAT_VERSION).any(|known| *version == known.to_string()),
        BadCheckpoint,
        "its format version is {version:?}, and this library reads versions 1 to {FORMAT_VERSION}"
    );
    let manifest = get_entry(MANIFEST_KEY)?;
    let tensors = metadata.tensors();
    ensure!(
        checksums_match(
            get_entry(CHECKSUM_KEY)?,
            &compute_header_checksum(manifest, tensors.iter().map(|(name, &info)| (name, info)))
        ),
        BadCheckpoint,
        "it is corrupted: its header does not match its checksum"
    );
    let manifest = serde_json::from_str(manifest).map_err(|cause| {
        error!(BadCheckpoint, "its manifest is corrupted, or is that of another kind of handle: {cause}")
    })?;
    Ok((manifest, metadata))
}
