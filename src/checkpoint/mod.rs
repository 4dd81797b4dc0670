//! The checkpoint container: a safetensors file with named tensors, a manifest and checksums.

pub mod container;
pub mod file;
pub mod header;
