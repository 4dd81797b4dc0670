//! Runs the tasks of an operation, each with the buffers of its thread.

use pulp::Arch;

use crate::linalg::strided::Strided;
use crate::linalg::thin_gemm::{MAX_COPIED_DEPTH, PANEL};
use crate::memory::Address;
use crate::parallel::{fork_nested, get_worker_index};

/// The maximum number of elements in one chunk of a row.
pub const CHUNK_LEN: usize = 1024;
const CHUNK_BYTES: usize = CHUNK_LEN * size_of::<f64>();
const GEMM_SCRATCH_BYTES: usize = MAX_COPIED_DEPTH * PANEL * size_of::<f64>();
const TILE_BYTES: usize = 5 << 18;
pub const THREAD_BUFFER_BYTES: usize = CHUNK_BYTES + GEMM_SCRATCH_BYTES + TILE_BYTES;

/// A tile of this shape stays in the L2 cache between the passes over it.
pub const TILE_SHAPE: [usize; 2] = [48, 768];
/// A prefetched tile must fit in the L2 cache beside the thin operands.
pub const PREFETCHED_TILE_SHAPE: [usize; 2] = [24, TILE_SHAPE[1]];
/// An odd number of cache lines, so that a column maps to many cache sets.
pub const TILE_STRIDE: usize = TILE_SHAPE[1] + 16;

/// One thread's buffers. A task may use them freely, since it starts no other task.
#[derive(Clone, Copy)]
pub struct ThreadBuffers(Address);

impl ThreadBuffers {
    /// A buffer of [`CHUNK_LEN`] elements.
    pub fn get_chunk<T>(self) -> *mut T {
        self.0.cast()
    }

    /// The micro-kernel's packing buffer.
    pub fn get_gemm_scratch<T>(self) -> *mut T {
        self.0.add(CHUNK_BYTES).cast()
    }

    /// Four buffers of [`TILE_SHAPE`], in the memory of [`Self::get_tile`].
    pub fn get_tiles<T: Copy>(self) -> [Strided<T>; 4] {
        let tiles = Strided::row_major(self.get_tile(4 * TILE_SHAPE[0] * TILE_STRIDE), TILE_STRIDE);
        [0, 1, 2, 3].map(|index| tiles.skip_rows(index * TILE_SHAPE[0]))
    }

    /// A buffer of `len` elements.
    pub fn get_tile<T>(self, len: usize) -> *mut T {
        assert!(len * size_of::<T>() <= TILE_BYTES);
        self.0.add(CHUNK_BYTES + GEMM_SCRATCH_BYTES).cast()
    }
}

#[derive(Clone, Copy)]
pub struct TaskScope {
    pub arch: Arch,
    /// [`THREAD_BUFFER_BYTES`] for each thread.
    pub thread_buffers: Address,
    /// Whether tasks run in the optimizer's thread pool, and not on the calling thread.
    pub is_pooled: bool,
}

impl TaskScope {
    pub fn get_buffers(&self) -> ThreadBuffers {
        let thread = if self.is_pooled { get_worker_index() } else { 0 };
        ThreadBuffers(self.thread_buffers.add(thread * THREAD_BUFFER_BYTES))
    }

    /// Runs tasks `0..count`, which may start more.
    pub fn fork(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        if self.is_pooled { fork_nested(count, task) } else { (0..count).for_each(task) }
    }

    /// Runs tasks `0..count`, which start no others.
    pub fn for_each(&self, count: usize, task: impl Fn(usize, ThreadBuffers) + Sync) {
        self.fork(count, &|index| task(index, self.get_buffers()));
    }
}
