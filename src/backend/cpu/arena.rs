//! All of the CPU backend's memory for one plan, laid out in a single block.

use std::sync::Arc;

use super::context::MatrixBuffers;
use super::schedule::Schedule;
use super::task::THREAD_BUFFER_BYTES;
use crate::error::Result;
use crate::memory::{Address, Block, LayoutBuilder};
use crate::plan::Plan;

struct ParamBuffers {
    schedule: Arc<Schedule>,
    /// The reductions of the parameter's matrices, `reductions_bytes` apart.
    reductions_offset: usize,
    reductions_bytes: usize,
    /// For a shard, the offset of its first matrix in [`Arena::shard_scratch`].
    first_scratch: Option<usize>,
}

#[derive(Default)]
pub struct Arena {
    block: Block,
    pub bytes: usize,
    /// The reductions and the shards' scratch, which a step retains across its all-reduces. They end the block, unless
    /// the caller provides them.
    pub retained: Address,
    pub retained_bytes: usize,
    params: Vec<ParamBuffers>,
    /// Scratch for the matrices in progress. Slot k fits any matrix except for the k largest.
    slot_offsets: Vec<usize>,
    /// A shard waits for other processes in mid-step, so each matrix of a batch has scratch of its own from here on.
    shard_scratch: usize,
    all_reduce_offset: usize,
}

impl Arena {
    /// The layout, with nothing allocated. `schedules` has one for each of the plan's programs.
    pub fn new(plan: &Plan, schedules: &[Arc<Schedule>], thread_count: usize) -> Self {
        let mut layout = LayoutBuilder::default();
        layout.reserve(thread_count * THREAD_BUFFER_BYTES);
        let mut slot_sizes = Vec::new();
        let mut retained = LayoutBuilder::default();
        let shard_scratch = retained.reserve(plan.compute_max_batch_sum(|program| schedules[program].bytes));
        let mut batch_bytes = vec![0usize; plan.get_batch_count()];
        let params = plan.params.iter().map(|param| {
            let schedule = schedules[param.program].clone();
            let reductions_bytes = schedule.program.get_reduction_count() * size_of::<f64>();
            let reductions_offset = retained.reserve(reductions_bytes.saturating_mul(param.matrices));
            let mut first_scratch = None;
            if schedule.program.matrix_shape.is_shard() {
                for (batch, bytes) in batch_bytes.iter_mut().enumerate() {
                    let matrix_count = plan.get_batch_matrices(param, batch).len();
                    first_scratch = first_scratch.or((matrix_count > 0).then_some(*bytes));
                    *bytes = bytes.saturating_add(matrix_count.saturating_mul(schedule.bytes));
                }
            } else {
                slot_sizes.extend(std::iter::repeat_n(schedule.bytes, param.matrices.min(thread_count)));
            }
            ParamBuffers { schedule, reductions_offset, reductions_bytes, first_scratch }
        });
        let params = params.collect();
        slot_sizes.sort_unstable_by_key(|&bytes| std::cmp::Reverse(bytes));
        let slot_offsets = (0..thread_count)
            .map(|worker_slot| layout.reserve(slot_sizes.get(worker_slot).copied().unwrap_or(0)))
            .collect();
        let all_reduce_offset = layout
            .reserve(plan.compute_max_batch_sum(|program| plan.programs[program].count_all_reduce_bytes()));
        Self {
            block: Block::default(),
            bytes: layout.bytes.saturating_add(retained.bytes),
            retained: Address::default(),
            retained_bytes: retained.bytes,
            params,
            shard_scratch,
            slot_offsets,
            all_reduce_offset,
        }
    }

    pub fn allocate(self, includes_retained: bool) -> Result<Self> {
        let retained_offset = self.bytes - self.retained_bytes;
        let block = Block::zeroed(if includes_retained { self.bytes } else { retained_offset }, "scratch")?;
        Ok(Self { retained: block.start().add(retained_offset), block, ..self })
    }

    pub fn get_thread_buffers(&self) -> Address {
        self.block.start()
    }

    /// The slot size that a matrix of this parameter needs.
    pub fn get_slot_bytes(&self, id: usize) -> usize {
        let buffers = &self.params[id];
        if buffers.first_scratch.is_some() { 0 } else { buffers.schedule.bytes }
    }

    pub fn get_schedule(&self, id: usize) -> &Schedule {
        &self.params[id].schedule
    }

    fn get_reductions(&self, id: usize, index: usize) -> Address {
        let buffers = &self.params[id];
        self.retained.add(buffers.reductions_offset + index * buffers.reductions_bytes)
    }

    /// The sum of reduction `index` over the `matrix_count` matrices of parameter `id`.
    ///
    /// # Safety
    /// `matrix_count` and `index` must be in bounds for the parameter, and no task may be running.
    pub unsafe fn sum_reduction(&self, id: usize, matrix_count: usize, index: usize) -> f64 {
        let get_ptr = |matrix| self.get_reductions(id, matrix).add(index * size_of::<f64>()).cast::<f64>();
        // SAFETY: the element is in bounds, and no task writes it.
        (0..matrix_count).map(|matrix| unsafe { *get_ptr(matrix) }).sum()
    }

    /// `batch_start` is the parameter's first matrix in the batch of matrix `index`.
    pub fn get_buffers(
        &self,
        id: usize,
        index: usize,
        batch_start: usize,
        worker_slot: usize,
    ) -> MatrixBuffers<'_> {
        let ParamBuffers { schedule, first_scratch, .. } = &self.params[id];
        let scratch =
            first_scratch.map_or(self.block.start().add(self.slot_offsets[worker_slot]), |first_scratch| {
                // A parameter that continues from an earlier batch is the first one in this batch.
                let start = if batch_start == 0 { first_scratch } else { 0 };
                self.retained.add(self.shard_scratch + start + (index - batch_start) * schedule.bytes)
            });
        MatrixBuffers {
            program: &schedule.program,
            scratch_offsets: &schedule.offsets,
            scratch,
            reductions: self.get_reductions(id, index),
            index,
        }
    }

    pub fn get_all_reduce_buffer(&self) -> Address {
        self.block.start().add(self.all_reduce_offset)
    }
}
