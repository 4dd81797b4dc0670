//! The CUDA backend, on cudarc. The driver is loaded when a handle asks for it.
//!
//! A program is lowered to tables that a few kernels interpret, so the embedded PTX serves every rule and shape.
//! An ordinary step only enqueues launches: its decision and its counts stay on the device.

mod abi;
mod driver;
mod lower;
mod pointer;
mod runtime;

pub use runtime::{Cuda, count_pause_bytes, download, upload};
