//! Wrappers of the CUDA driver, cuBLAS and cuSOLVER that report every failure as an error.

mod api;
mod commands;
mod gemm;
mod gpu;
mod libraries;
mod loader;
mod module;
mod resources;

pub use gemm::Gemm;
pub use gpu::{ContextGuard, CudaStream, Gpu, is_default_stream};
pub use libraries::{Factorisation, Libraries, Solve};
pub use module::{Kernel, list_loop_sources};
pub use resources::{DeviceBuffer, DeviceEvent, PinnedBuffer};
