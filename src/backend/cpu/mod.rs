//! The CPU backend: rayon for threads, pulp for the fused passes, faer for large products and
//! factorizations.

mod all_reduce;
mod arena;
mod context;
mod decision;
mod executor;
mod ops;
mod pause;
mod schedule;
mod task;
mod tensor;

use std::sync::Arc;

use arena::Arena;
use context::{MatrixContext, get_counts_ptr};
use executor::BatchExecutor;
use ops::copy;
use ops::state_scan::StateScan;
pub use pause::count_pause_bytes;
use schedule::Schedule;
use task::CHUNK_LEN;

use super::cache::ProgramCache;
use super::decision::{SKIP_LIMIT, SkipHistory};
use super::pause::{PausedStep, Progress};
use super::{
    AllReduce, Allocation, Backend, DeviceMemory, ParamPointers, ParamStats, SkipReason, StepContext,
    StepStats,
};
use crate::error::{Result, ensure};
use crate::ir::reductions;
use crate::linalg::simd::detect_arch;
use crate::linalg::simd::with_real;
use crate::memory::{Address, Block};
use crate::parallel::get_core_count;
use crate::parallel::partition::split_tiles;
use crate::plan::Plan;

/// Per-parameter data that persists between steps.
#[derive(Clone, Copy, Default)]
struct ParamHistory {
    stats: ParamStats,
    skips: SkipHistory,
}

pub struct Cpu {
    executor: BatchExecutor,
    schedules: ProgramCache<Schedule>,
    arena: Arena,
    history: Vec<ParamHistory>,
    stats: StepStats,
    /// The result of the current step's state scan.
    state_skip_reason: Option<SkipReason>,
    has_pauses: bool,
}

impl Cpu {
    /// `thread_count` of 0 means every core that the process may use.
    pub fn new(thread_count: usize) -> Result<Self> {
        let thread_count = if thread_count == 0 { get_core_count() } else { thread_count };
        Ok(Self {
            executor: BatchExecutor::new(detect_arch()?, thread_count),
            schedules: ProgramCache::new(),
            arena: Arena::default(),
            history: Vec::new(),
            stats: StepStats::default(),
            state_skip_reason: None,
            has_pauses: false,
        })
    }

    fn get_schedules(&self, plan: &Plan) -> Vec<Arc<Schedule>> {
        self.schedules.all(plan, |program| Schedule::new(program.clone()))
    }

    /// Runs the programs of one batch from one all-reduce to the next. A skipped step only zeroes the deltas.
    ///
    /// # Safety
    /// That batch of `step` must be enqueued, and its addresses must be valid.
    unsafe fn run_round(&self, step: &StepContext, round: usize) {
        let clip_factor = decision::compute_clip_factor(self.stats.norm, step.options.clip_norm);
        let arena = &self.arena;
        let run_program = |context: &MatrixContext| {
            if round == 0 || context.program.matrix_shape.is_shard() {
                arena.get_schedule(context.pointers.id).run(context, round);
            }
        };
        // SAFETY: the caller's contract.
        unsafe {
            if self.stats.skip_reason.is_none() {
                self.executor.for_each_matrix(step, arena, clip_factor, &run_program);
            } else if step.tensors.iter().any(|pointers| !pointers.delta.is_null()) {
                self.executor.for_each_matrix(step, arena, 1.0, &write_zero_delta);
            }
        }
    }

    /// Counts the step, and keeps its statistics.
    ///
    /// # Safety
    /// The step's addresses must be valid, and no context may exist.
    unsafe fn commit_counts(&mut self, step: &StepContext) {
        for pointers in step.tensors {
            // SAFETY: the caller's contract.
            let counts = unsafe { &mut *get_counts_ptr(step, pointers) };
            let matrix_count = step.param(pointers).matrices;
            counts.calls = counts.calls.saturating_add(1);
            if self.stats.skip_reason.is_none() {
                counts.steps = counts.steps.saturating_add(1);
                let [update_squared_norm, captured_fraction_sum] =
                    [reductions::UPDATE_SQUARED_NORM, reductions::CAPTURED_FRACTION]
                        // SAFETY: every matrix has these reductions.
                        .map(|index| unsafe { self.arena.sum_reduction(pointers.id, matrix_count, index) });
                self.history[pointers.id].stats = ParamStats {
                    update_squared_norm,
                    captured_fraction: captured_fraction_sum / matrix_count as f64,
                };
            }
        }
    }

    /// Appends the step to its skip histories, and returns the maximum skip count in any of them.
    ///
    /// # Safety
    /// The step's addresses must be valid.
    unsafe fn record_step(&mut self, step: &StepContext, is_skipped: bool) -> u64 {
        // SAFETY: `skip_history` is null or valid, and only this step accesses it.
        let Some(history) = (unsafe { step.device.skip_history.cast::<SkipHistory>().as_mut() }) else {
            let record = |id: usize| self.history[id].skips.record_step(is_skipped);
            return step.tensors.iter().map(|pointers| pointers.id).map(record).fold(0, u64::max);
        };
        // SAFETY: `consecutive_skip_count` is null or valid.
        if let Some(&skip_count) = unsafe { step.device.consecutive_skip_count.cast::<u32>().as_ref() } {
            history.merge_consecutive_skips(skip_count.into());
        }
        history.record_step(is_skipped)
    }
}

impl Backend for Cpu {
    fn count_scratch_bytes(&self, plan: &Plan) -> usize {
        Arena::new(plan, &self.get_schedules(plan), self.executor.thread_count).bytes
    }

    fn query_workspace_bytes(&mut self, _: &Plan, _: bool) -> Result<usize> {
        Ok(0)
    }

    fn validate_step(&mut self, step: &StepContext, _: bool) -> Result<()> {
        check_no_stream(step.device.stream)?;
        ensure!(
            step.device.hyperparameters.is_none(),
            Unsupported,
            "numbers_device is a CUDA device, but the optimizer runs on the CPU"
        );
        Ok(())
    }

    fn prepare(&mut self, plan: &Plan) -> Result<()> {
        // The old scratch is freed first, to bound the peak memory.
        self.arena = Arena::default();
        self.history.resize(plan.params.len(), ParamHistory::default());
        let arena = Arena::new(plan, &self.get_schedules(plan), self.executor.thread_count);
        self.executor.prepare(plan.params.len())?;
        self.arena = arena.allocate(!self.has_pauses)?;
        Ok(())
    }

    unsafe fn compute_norms(&mut self, step: &StepContext) -> Result<()> {
        let scan = StateScan::new();
        let process_matrix = |context: &MatrixContext| {
            ops::norms::run(context);
            scan.scan_matrix(step, context);
        };
        for batch in 0..step.plan.get_batch_count() {
            self.executor.enqueue(step, &self.arena, batch)?;
            // SAFETY: `step` was just enqueued, and its addresses are valid.
            unsafe { self.executor.for_each_matrix(step, &self.arena, 1.0, &process_matrix) };
        }
        self.state_skip_reason = scan.into_skip_reason();
        Ok(())
    }

    unsafe fn read_norm(&mut self, step: &StepContext, all_reduce: Option<&mut AllReduce>) -> Result<f64> {
        // SAFETY: `compute_norms` has finished, and the state is valid.
        Ok(unsafe { decision::decide_step(step, &self.arena, None, all_reduce) }?.0)
    }

    unsafe fn decide_step(&mut self, step: &StepContext, all_reduce: Option<&mut AllReduce>) -> Result<()> {
        // SAFETY: `compute_norms` has finished, and the state is valid.
        let (norm, skip_reason) =
            unsafe { decision::decide_step(step, &self.arena, self.state_skip_reason, all_reduce) }?;
        // SAFETY: the caller's skip history is valid for this step.
        let recent_skip_count = unsafe { self.record_step(step, skip_reason.is_some()) };
        self.stats = StepStats {
            applied_count: self.stats.applied_count + u64::from(skip_reason.is_none()),
            skipped_count: self.stats.skipped_count + u64::from(skip_reason.is_some()),
            norm,
            skip_reason,
            recent_skip_count,
        };
        self.stats.check_skip_reason(step)
    }

    unsafe fn apply_step(
        &mut self,
        step: &StepContext,
        mut all_reduce: Option<&mut AllReduce>,
    ) -> Result<()> {
        let is_applied = self.stats.skip_reason.is_none();
        // SAFETY: `step` is enqueued and its addresses are valid. Counts are written when no context exists.
        unsafe {
            let batch_count = step.plan.get_batch_count();
            for batch in 0..batch_count {
                // A single batch is still enqueued from the norm pass.
                if batch_count > 1 {
                    self.executor.enqueue(step, &self.arena, batch)?;
                }
                for round in 0.. {
                    self.run_round(step, round);
                    let Some(all_reduce) = all_reduce.as_mut().filter(|_| is_applied) else { break };
                    if !all_reduce::complete_sums(step, &self.arena, batch, round, all_reduce)? {
                        break;
                    }
                }
            }
            self.commit_counts(step);
        }
        Ok(())
    }

    fn enable_pauses(&mut self) {
        self.has_pauses = true;
    }

    unsafe fn advance_step(&mut self, step: &StepContext, paused: &mut PausedStep) -> Result<Progress> {
        // SAFETY: the trait's contract.
        unsafe { self.run_to_pause(step, paused) }
    }

    unsafe fn write_copies(&mut self, plan: &Plan, tensors: &[ParamPointers], stream: Address) -> Result<()> {
        check_no_stream(stream)?;
        for pointers in tensors {
            let param = &plan.params[pointers.id];
            let shape = &plan.programs[param.program].matrix_shape;
            // SAFETY: the trait's contract.
            unsafe { with_real!(shape.compute_dtype, copy::run(param, shape, pointers, self.executor.arch)) };
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll_skip_count(&self) -> u64 {
        self.stats.skipped_count
    }

    fn is_skip_limit_reached(&self) -> bool {
        self.stats.recent_skip_count >= SKIP_LIMIT
    }

    fn get_step_stats(&self) -> StepStats {
        self.stats
    }

    fn restore_counters(&mut self, applied_count: u64, skipped_count: u64) -> Result<()> {
        self.stats = StepStats { applied_count, skipped_count, ..StepStats::default() };
        self.history.fill(ParamHistory::default());
        Ok(())
    }

    fn get_param_stats(&self, id: usize) -> ParamStats {
        self.history.get(id).map_or_else(ParamStats::default, |history| history.stats)
    }
}

impl DeviceMemory for Cpu {
    fn allocate(&self, bytes: usize, purpose: &str) -> Result<Allocation> {
        let block = Block::zeroed(bytes, purpose)?;
        Ok(Allocation { start: block.start(), _owner: Box::new(block) })
    }

    unsafe fn read(
        &self,
        start: Address,
        len: usize,
        visit: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the range is inside an allocation that no step is using.
        visit(unsafe { std::slice::from_raw_parts(start.0, len) })
    }

    unsafe fn write(
        &self,
        start: Address,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the range is inside an allocation that no step is using.
        fill(unsafe { std::slice::from_raw_parts_mut(start.0, len) })
    }
}

fn check_no_stream(stream: Address) -> Result<()> {
    ensure!(stream.is_null(), Unsupported, "a stream was given, but the optimizer runs on the CPU");
    Ok(())
}

/// A skipped step zeroes the delta, which the caller adds to its weights.
fn write_zero_delta(context: &MatrixContext) {
    let destination = context.get_destination();
    let [rows, columns] = context.get_shape();
    if destination.is_delta {
        for tile in split_tiles([0..rows, 0..columns], [1, CHUNK_LEN]) {
            // SAFETY: the tile is inside the context's destination.
            unsafe { destination.target.scatter(&tile, [0f32; CHUNK_LEN].as_ptr(), None) };
        }
    }
}
