//! Validates and enqueues steps, and owns their device memory.

mod arena;
mod arg_buffer;
mod backend;
mod copy;
mod dispatch;
mod pause;
mod predictor;
mod readback;
mod runner;
mod status_mirror;
mod stream_sync;
mod validator;
mod workspace;

pub use backend::Cuda;
pub use pause::{count_pause_bytes, download, upload};
