//! Distributes the matrices of a step over the threads.
//!
//! Each thread claims matrices in order of descending scratch size, and runs them in its scratch slot.
//! Operations fork into tasks too, which an idle thread can steal.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use pulp::Arch;

use super::arena::Arena;
use super::context::MatrixContext;
use super::task::TaskScope;
use crate::backend::StepContext;
use crate::error::Result;
use crate::linalg::packing_buffer::allocate_packing_buffer;
use crate::memory::ensure_capacity;
use crate::parallel::ThreadPool;

/// Below this cost, in elements plus a per-matrix overhead, waking the pool is slower than running serially.
const MIN_PARALLEL_COST: usize = 1 << 17;

struct QueueEntry {
    /// An index into [`StepContext::tensors`].
    param_index: usize,
    /// Its matrices in the batch.
    matrices: Range<usize>,
    /// The cumulative matrix count, this entry included.
    end: usize,
}

pub struct BatchExecutor {
    pub arch: Arch,
    pub thread_count: usize,
    pool: Option<ThreadPool>,
    queue: Vec<QueueEntry>,
    is_pooled: bool,
}

impl BatchExecutor {
    pub fn new(arch: Arch, thread_count: usize) -> Self {
        Self { arch, thread_count, pool: None, queue: Vec::new(), is_pooled: false }
    }

    pub fn prepare(&mut self, param_count: usize) -> Result<()> {
        ensure_capacity(&mut self.queue, param_count, "the queue of matrices")?;
        allocate_packing_buffer()?;
        self.start_threads()
    }

    fn start_threads(&mut self) -> Result<()> {
        if self.thread_count > 1 && !self.pool.as_ref().is_some_and(ThreadPool::is_alive) {
            self.pool = Some(ThreadPool::with_work_stealing(self.thread_count, allocate_packing_buffer)?);
        }
        Ok(())
    }

    /// Orders the matrices of one batch of a step for [`Self::for_each_matrix`].
    pub fn enqueue(&mut self, step: &StepContext, arena: &Arena, batch: usize) -> Result<()> {
        self.queue.clear();
        self.queue.extend(step.tensors.iter().enumerate().filter_map(|(param_index, pointers)| {
            let matrices = step.plan.get_batch_matrices(step.param(pointers), batch);
            (!matrices.is_empty()).then_some(QueueEntry { param_index, matrices, end: 0 })
        }));
        self.queue.sort_unstable_by_key(|entry| {
            (std::cmp::Reverse(arena.get_slot_bytes(step.tensors[entry.param_index].id)), entry.param_index)
        });
        let mut matrix_count = 0;
        let mut cost = 0usize;
        for entry in &mut self.queue {
            let param = step.param(&step.tensors[entry.param_index]);
            matrix_count += entry.matrices.len();
            entry.end = matrix_count;
            let (element_cost, matrix_cost) =
                if param.rule.is_elementwise() { (1, 512) } else { (4, 1 << 15) };
            cost = cost.saturating_add(
                entry.matrices.len() * (param.elements() / param.matrices * element_cost + matrix_cost),
            );
        }
        self.is_pooled = self.thread_count > 1 && cost >= MIN_PARALLEL_COST;
        if self.is_pooled { self.start_threads() } else { allocate_packing_buffer() }
    }

    /// Runs `job` on a context for each matrix of the batch that was last enqueued.
    ///
    /// # Safety
    /// `step` must be the last one enqueued, with `arena`, and its addresses must be valid.
    pub unsafe fn for_each_matrix(
        &self,
        step: &StepContext,
        arena: &Arena,
        clip_factor: f64,
        job: &(dyn Fn(&MatrixContext) + Sync),
    ) {
        let queue = &self.queue;
        let total_count = self.queue.last().map_or(0, |entry| entry.end);
        let tasks = TaskScope {
            arch: self.arch,
            thread_buffers: arena.get_thread_buffers(),
            is_pooled: self.is_pooled,
        };
        let slot_count = if self.is_pooled { self.thread_count.min(total_count) } else { 1 };
        // Slot k starts with matrix k and continues with later ones, so each matrix fits its scratch.
        let claimed = AtomicUsize::new(slot_count);
        let run_slot = |worker_slot: usize| {
            let mut next = worker_slot..worker_slot + 1;
            let mut position = 0;
            while next.start < total_count {
                for matrix in next.start..next.end.min(total_count) {
                    while queue[position].end <= matrix {
                        position += 1;
                    }
                    let QueueEntry { param_index, matrices, end } = &queue[position];
                    let pointers = &step.tensors[*param_index];
                    let buffers = arena.get_buffers(
                        pointers.id,
                        matrix + matrices.end - end,
                        matrices.start,
                        worker_slot,
                    );
                    // SAFETY: each matrix is claimed once, and a slot runs one at a time.
                    job(&unsafe { MatrixContext::new(step, pointers, buffers, tasks, clip_factor) });
                }
                // While many remain, take several at once, so that threads seldom contend for the counter.
                let batch_len = (total_count.saturating_sub(next.end) / (32 * slot_count)).max(1);
                let start = claimed.fetch_add(batch_len, Ordering::Relaxed);
                next = start..start + batch_len;
            }
        };
        match self.pool.as_ref().filter(|_| self.is_pooled) {
            Some(pool) => pool.fork(slot_count, &run_slot),
            None => run_slot(0),
        }
    }
}
