//! The threads and the floating-point mode of one call.

use pulp::Arch;

use crate::error::Result;
use crate::linalg::packing_buffer::allocate_packing_buffer;
use crate::parallel::{FloatMode, ThreadPool, get_core_count, in_standard_mode};

/// A thread saves more time than it costs from this many elements in each pass.
const MIN_ELEMENTS_PER_THREAD: usize = 1 << 16;
/// The limit for `threads=0`.
const MAX_DEFAULT_THREADS: usize = 64;

#[derive(Clone, Copy)]
pub struct SolveContext<'a> {
    pub arch: Arch,
    /// The floating-point mode that callbacks run in.
    pub caller_mode: FloatMode,
    /// It is spin-waiting, so the solver and its callbacks stay on the calling thread.
    pub pool: &'a ThreadPool,
}

/// Runs `function` in the standard floating-point mode, with a pool whose size suits passes over `element_count`
/// elements. A `max_threads` of 0 means every core. The workers exit before it returns.
pub fn with_context(
    max_threads: usize,
    element_count: usize,
    function: impl FnOnce(SolveContext) -> Result<()>,
) -> Result<()> {
    let thread_count = match (max_threads, element_count / MIN_ELEMENTS_PER_THREAD) {
        (_, 0 | 1) => 1,
        (0, useful_count) => get_core_count().min(useful_count).min(MAX_DEFAULT_THREADS),
        (_, useful_count) => max_threads.min(useful_count),
    };
    allocate_packing_buffer()?;
    let pool = &ThreadPool::with_spin_waiting(thread_count, allocate_packing_buffer)?;
    in_standard_mode(|caller_mode| function(SolveContext { arch: Arch::new(), caller_mode, pool }))
}
