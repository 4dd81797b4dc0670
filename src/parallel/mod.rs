//! Thread pools, the partitioning of work into tasks, and the floating-point mode of those tasks.

mod float_mode;
mod job_slot;
pub mod partition;
mod pool;

pub use float_mode::{FloatMode, in_standard_mode};
pub use pool::{THREAD_PREFIX, ThreadPool, fork_nested, get_core_count, get_worker_index};
