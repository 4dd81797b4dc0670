//! The implementation of [`Backend`] and [`DeviceMemory`].

use std::ptr::null_mut;
use std::sync::Arc;

use super::arena::DeviceArena;
use super::copy::launch_copy;
use super::predictor::ConditionPredictor;
use super::readback::Readback;
use super::runner::{CallMode, Queue, Runner};
use super::status_mirror::StatusMirror;
use super::stream_sync::StreamSync;
use super::validator::PointerValidator;
use super::workspace::{DeviceWorkspace, check_workspace};
use crate::backend::cuda::abi::{HostFlags, RANK_MISMATCH, REMOTE_STATE, SKIPPED};
use crate::backend::cuda::driver::Libraries;
use crate::backend::cuda::driver::{ContextGuard, CudaStream, Gpu};
use crate::backend::cuda::lower;
use crate::backend::cuda::lower::{Executable, PassKind, RARE_CONDITIONS};

use crate::backend::cache::ProgramCache;
use crate::backend::decision::{SKIP_LIMIT, create_skip_limit_error};
use crate::backend::pause::{PausedStep, Progress};
use crate::backend::{
    AllReduce, Allocation, Backend, DeviceMemory, ParamPointers, ParamStats, SkipReason, StepContext,
    StepStats,
};
use crate::error::{Result, ensure, error};
use crate::memory::Address;
use crate::plan::Plan;

pub struct Cuda {
    gpu: Arc<Gpu>,
    tf32: bool,
    program_cache: ProgramCache<Executable>,
    /// One for each of the prepared plan's programs.
    executables: Vec<Arc<Executable>>,
    /// For each parameter, the matrices before its own.
    matrix_offsets: Vec<usize>,
    runner: Option<Runner>,
    readback: Option<Readback>,
    workspace: DeviceWorkspace,
    libraries: Libraries,
    stream_sync: StreamSync,
    validator: PointerValidator,
    predictor: ConditionPredictor,
    status_mirror: StatusMirror,
    /// Whether the device's status block may be newer than the host's.
    is_mirror_stale: bool,
    /// These two describe the current call.
    is_capturing: bool,
    is_awaited: bool,
    has_pauses: bool,
    /// The id and the workspace of the pause with which the last call ended.
    pub(super) last_pause: Option<(u64, Address)>,
}

fn get_stream(step: &StepContext) -> CudaStream {
    step.device.stream.cast()
}

fn allocate_host_buffer(len: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| error!(OutOfMemory, "cannot allocate {len} bytes to copy a state array"))
}

impl Cuda {
    /// `None` means the device of the calling thread's context.
    pub fn new(index: Option<u16>, tf32: bool) -> Result<Self> {
        let gpu = Gpu::open(index).map_err(|cause| cause.with_context("device=cuda is not available"))?;
        Ok(Self {
            stream_sync: StreamSync::new(&gpu.enter()?)?,
            libraries: Libraries::new(gpu.clone()),
            gpu,
            tf32,
            program_cache: ProgramCache::new(),
            executables: Vec::new(),
            matrix_offsets: Vec::new(),
            runner: None,
            readback: None,
            workspace: DeviceWorkspace::default(),
            validator: PointerValidator::default(),
            predictor: ConditionPredictor::default(),
            status_mirror: StatusMirror::new(0, 0),
            is_mirror_stale: false,
            is_capturing: false,
            is_awaited: false,
            has_pauses: false,
            last_pause: None,
        })
    }

    fn get_executables(&self, plan: &Plan) -> Vec<Arc<Executable>> {
        let target = lower::Target { tf32: self.tf32, multiprocessor_count: self.gpu.multiprocessor_count };
        self.program_cache.all(plan, |program| lower::lower(program, target))
    }

    fn prepare_libraries(
        &mut self,
        context_guard: &ContextGuard,
        plan: &Plan,
        executables: &[Arc<Executable>],
    ) -> Result<()> {
        for param in &plan.params {
            let prepared = executables[param.program].passes.iter().try_for_each(|pass| match &pass.kind {
                PassKind::Gemm(_) => self.libraries.prepare_products(context_guard),
                PassKind::Solve(solve) => self.libraries.prepare_solve(context_guard, solve),
                _ => Ok(()),
            });
            prepared.map_err(|cause| cause.with_context(format_args!("parameter {:?}", param.param.name)))?;
        }
        Ok(())
    }

    /// Reports, once, a failure that an earlier step signalled and that only the host clears.
    fn check_flags(&mut self, plan: &Plan) -> Result<()> {
        let HostFlags {
            caller_skip_count,
            counts_changed,
            nonfinite_state,
            remote_failure,
            eigensolver_failed,
            ..
        } = self.stream_sync.read_flags();
        if caller_skip_count | counts_changed | nonfinite_state | remote_failure | eigensolver_failed == 0 {
            return Ok(());
        }
        // The steps that are still enqueued may signal the same failure.
        self.stream_sync.synchronize()?;
        let flags = self.stream_sync.read_flags();
        self.stream_sync.write_flags(HostFlags {
            skip_limit_reached: flags.skip_limit_reached,
            skip_count: flags.skip_count,
            ..HostFlags::default()
        });
        self.predictor.forget_counts();
        ensure!(
            flags.eigensolver_failed == 0,
            Device,
            "an eigenproblem of an earlier step did not converge, so the state holds a NaN or an infinity"
        );
        let describe =
            |skip_reason: SkipReason| format!("an earlier step was skipped: {}", skip_reason.describe(plan));
        if let Some(location) = flags.nonfinite_state.checked_sub(1) {
            return Err(error!(NonFinite, "{}", describe(SkipReason::from_state_location(location))));
        }
        ensure!(flags.remote_failure != REMOTE_STATE, NonFinite, "{}", describe(SkipReason::StateElsewhere));
        ensure!(
            flags.remote_failure != RANK_MISMATCH,
            InvalidArgument,
            "an earlier step was skipped: the processes disagree on their shards or options"
        );
        ensure!(flags.counts_changed == 0, InvalidArgument, "{}", describe(SkipReason::CountsChanged));
        Err(create_skip_limit_error(
            flags.caller_skip_count,
            "a gradient was not finite, or a number was out of range",
        ))
    }

    /// Starts to copy the counts to the host, if it cannot predict them yet.
    ///
    /// # Safety
    /// The call's stream must be valid and not capturing.
    unsafe fn request_counts(&mut self, step: &StepContext) -> Result<()> {
        let Some(readback) = &mut self.readback else { return Ok(()) };
        if readback.is_in_flight() || !self.predictor.needs_copy(step) {
            return Ok(());
        }
        let context_guard = self.gpu.enter_for_stream(get_stream(step))?;
        // SAFETY: the caller guarantees this function's preconditions. The copy is part of the step, which is waited for before anything is freed.
        unsafe {
            readback.enqueue_copy(&context_guard, get_stream(step))?;
            self.predictor.begin_copy();
            self.stream_sync.end_step(&context_guard, get_stream(step))
        }
    }

    /// Waits for `stream`, and reads the device's status block.
    fn download_statuses(&mut self, context_guard: &ContextGuard, stream: CudaStream) -> Result<()> {
        let Some(runner) = &self.runner else { return Ok(()) };
        // SAFETY: the two status blocks have one size.
        unsafe {
            context_guard.download(
                runner.arena.get_status_block().cast(),
                self.status_mirror.as_bytes_mut(),
                stream,
            )
        }
    }

    /// Gives the device the host's status block. No step may be running.
    fn upload_statuses(&mut self, context_guard: &ContextGuard) -> Result<()> {
        let Some(Runner { arena, .. }) = &self.runner else { return Ok(()) };
        self.status_mirror = self.status_mirror.resize(self.matrix_offsets.len(), arena.matrices);
        // SAFETY: the arena has capacity for a status block of that size.
        unsafe { context_guard.upload(arena.get_status_block().cast(), self.status_mirror.as_bytes()) }
    }

    pub(super) fn get_runner(&mut self) -> &mut Runner {
        self.runner.as_mut().expect("the plan is prepared")
    }

    /// The layout of the memory that one call needs. The scratch of a step that pauses is not in it.
    fn create_workspace(&self, arena: &DeviceArena) -> DeviceWorkspace {
        DeviceWorkspace::new(
            self.libraries.workspace_bytes,
            if self.has_pauses { 0 } else { arena.scratch_bytes },
        )
    }

    /// # Safety
    /// As for the phases of a [`Backend`].
    pub(super) unsafe fn begin_call(&mut self, step: &StepContext) -> Result<CallMode> {
        let context_guard = self.gpu.enter_for_stream(get_stream(step))?;
        let regions = self.workspace.locate_regions(&context_guard, step)?;
        self.libraries.workspace = regions.libraries;
        self.get_runner().arena.scratch = regions.scratch;
        if !self.is_capturing {
            if let Some(statuses) = self.readback.as_mut().and_then(Readback::poll_statuses) {
                self.predictor.end_copy(statuses);
            }
            // SAFETY: the caller's contract.
            unsafe { self.stream_sync.begin_step(&context_guard, get_stream(step)) }?;
        }
        self.predictor.begin_call(step, self.is_capturing);
        self.is_awaited =
            self.predictor.find_reason_to_wait(step, &self.executables, self.is_capturing).is_some();
        Ok(CallMode {
            flags: self.stream_sync.get_device_flags(),
            is_awaited: self.is_awaited,
            is_captured: self.is_capturing,
        })
    }

    /// # Safety
    /// As for the phases of a [`Backend`].
    pub(super) unsafe fn enqueue_norms(&mut self, step: &StepContext, mode: CallMode) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            self.enqueue(step, |runner, queue, conditions| {
                // A step that waits for its decision predicts nothing.
                let omitted = |tensors: &ParamPointers| match mode.is_awaited {
                    true => 0,
                    false => {
                        queue.executables[step.param(tensors).program].conditions
                            & RARE_CONDITIONS
                            & !conditions(tensors, 0)
                    }
                };
                runner.compute_norms(queue, step, mode, omitted)
            })
        }
    }

    /// Reads the statuses, and fails for a fatal skip.
    pub(super) fn await_decision(&mut self, step: &StepContext) -> Result<()> {
        self.download_statuses(&self.gpu.enter_for_stream(get_stream(step))?, get_stream(step))?;
        self.status_mirror.get_decision().sums.check_agreement()?;
        self.status_mirror.get_step_stats().check_skip_reason(step)
    }

    /// # Safety
    /// As for the phases of a [`Backend`].
    pub(super) unsafe fn end_call(&mut self, step: &StepContext) -> Result<()> {
        self.predictor.end_call(
            step,
            self.is_capturing,
            self.is_awaited.then(|| self.status_mirror.get_statuses()),
        );
        // SAFETY: the caller's contract.
        if self.is_capturing { Ok(()) } else { unsafe { self.request_counts(step) } }
    }

    /// Runs a phase. Whatever it has enqueued comes before the next step, even if it fails.
    ///
    /// # Safety
    /// As for the phases of a [`Backend`].
    pub(super) unsafe fn enqueue<T>(
        &mut self,
        step: &StepContext,
        phase: impl FnOnce(&mut Runner, Queue, GetConditions) -> Result<T>,
    ) -> Result<T> {
        let context_guard = self.gpu.enter_for_stream(get_stream(step))?;
        let stream = get_stream(step);
        let Self {
            libraries,
            executables,
            predictor,
            status_mirror,
            matrix_offsets,
            is_awaited,
            is_capturing,
            runner,
            ..
        } = self;
        let queue = Queue {
            context_guard: &context_guard,
            stream,
            libraries,
            executables,
            are_args_cached: !predictor.has_graph(),
        };
        // Only a buffer for a delta needs anything done on a skipped step.
        let enabled_conditions =
            if step.tensors.iter().any(|tensors| !tensors.delta.is_null()) { !0 } else { !SKIPPED };
        let conditions = |tensors: &ParamPointers, index: usize| match *is_awaited {
            true => status_mirror.get_conditions()[matrix_offsets[tensors.id] + index] & enabled_conditions,
            false => predictor.predict_conditions(step, tensors, *is_capturing) & enabled_conditions,
        };
        let enqueued = phase(runner.as_mut().expect("the plan is prepared"), queue, &conditions);
        self.is_mirror_stale = true;
        if self.is_capturing {
            return enqueued;
        }
        // SAFETY: the caller guarantees this function's preconditions.
        let recorded = unsafe { self.stream_sync.end_step(&context_guard, stream) };
        enqueued.and_then(|result| recorded.map(|()| result))
    }
}

pub(super) type GetConditions<'a> = &'a dyn Fn(&ParamPointers, usize) -> u32;

impl Drop for Cuda {
    /// Waits for its own steps alone: synchronizing the context would invalidate the capture of any stream.
    fn drop(&mut self) {
        drop(self.stream_sync.synchronize());
    }
}

impl Backend for Cuda {
    fn count_scratch_bytes(&self, plan: &Plan) -> usize {
        let arena = DeviceArena::new(plan, &self.get_executables(plan));
        arena.bytes.saturating_add(self.create_workspace(&arena).bytes)
    }

    fn query_workspace_bytes(&mut self, plan: &Plan, prepared: bool) -> Result<usize> {
        if prepared {
            return Ok(self.workspace.bytes);
        }
        let executables = self.get_executables(plan);
        self.prepare_libraries(&self.gpu.enter()?, plan, &executables)?;
        Ok(self.create_workspace(&DeviceArena::new(plan, &executables)).bytes)
    }

    fn validate_step(&mut self, step: &StepContext, prepared: bool) -> Result<()> {
        let context_guard = self.gpu.enter_for_stream(get_stream(step))?;
        // SAFETY: the API's contract covers the stream.
        self.is_capturing = unsafe { context_guard.is_capturing(get_stream(step)) }?;
        self.validator.check(&context_guard, step)?;
        self.predictor.discard_failed_call();
        if self.is_capturing {
            ensure!(
                prepared,
                Unsupported,
                "the first step allocates, so take one before a graph captures any"
            );
            ensure!(
                !self.workspace.needs_allocation(step),
                Unsupported,
                "a graph cannot capture the first step without a workspace, which allocates one"
            );
            if let Some(reason) = self.predictor.find_reason_to_wait(step, &self.executables, true) {
                return Err(error!(
                    Unsupported,
                    "a graph cannot capture this step, which waits for the device: it has {reason}"
                ));
            }
        }
        if step.device.workspace.is_some() {
            let required_bytes = self.query_workspace_bytes(step.plan, prepared)?;
            check_workspace(&context_guard, &mut self.validator, step, required_bytes)?;
        }
        if self.is_capturing { Ok(()) } else { self.check_flags(step.plan) }
    }

    fn prepare(&mut self, plan: &Plan) -> Result<()> {
        self.synchronize()?;
        let context_guard = self.gpu.enter()?;
        let executables = self.get_executables(plan);
        // The old memory goes first, so that the two never sum.
        self.runner = None;
        self.readback = None;
        self.workspace = DeviceWorkspace::default();
        self.prepare_libraries(&context_guard, plan, &executables)?;
        let runner = Runner::new(DeviceArena::new(plan, &executables).allocate(
            &context_guard,
            plan,
            &executables,
        )?)?;
        let statuses = runner.arena.get_status_block().cast::<u8>().add(StatusMirror::get_status_offset(0));
        self.readback = Some(Readback::new(&context_guard, statuses.cast(), plan.params.len())?);
        self.workspace = self.create_workspace(&runner.arena);
        self.executables = executables;
        let counts = plan
            .params
            .iter()
            .scan(0, |before, param| Some(std::mem::replace(before, *before + param.matrices)));
        self.matrix_offsets = counts.collect();
        self.predictor.prepare(plan.params.len(), plan.params.iter().any(|param| param.param.is_shard()));
        self.runner = Some(runner);
        self.upload_statuses(&context_guard)
    }

    unsafe fn compute_norms(&mut self, step: &StepContext) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe {
            let mode = self.begin_call(step)?;
            self.enqueue_norms(step, mode)
        }
    }

    unsafe fn read_norm(&mut self, step: &StepContext, all_reduce: Option<&mut AllReduce>) -> Result<f64> {
        // SAFETY: the trait's contract.
        unsafe { self.enqueue(step, |runner, queue, _| runner.reduce_norms(queue, all_reduce)) }?;
        let context_guard = self.gpu.enter_for_stream(get_stream(step))?;
        let previous_statuses = self.status_mirror.clone();
        self.download_statuses(&context_guard, get_stream(step))?;
        let decision = *std::mem::replace(&mut self.status_mirror, previous_statuses).get_decision();
        self.upload_statuses(&context_guard)?;
        self.is_mirror_stale = false;
        self.predictor.end_call(&StepContext { tensors: &[], ..*step }, false, None);
        decision.sums.check_agreement()?;
        Ok((decision.replicated_squared_norm + decision.sums.squared_norm).sqrt())
    }

    unsafe fn decide_step(&mut self, step: &StepContext, all_reduce: Option<&mut AllReduce>) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe {
            self.enqueue(step, |runner, queue, _| {
                runner.reduce_norms(queue, all_reduce)?;
                runner.launch_decision(queue)
            })
        }?;
        if self.is_awaited { self.await_decision(step) } else { Ok(()) }
    }

    unsafe fn apply_step(&mut self, step: &StepContext, all_reduce: Option<&mut AllReduce>) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe {
            self.enqueue(step, |runner, queue, conditions| {
                runner.plan_update(queue, step, conditions)?;
                runner.finish_update(queue, 0, all_reduce)
            })?;
            self.end_call(step)
        }
    }

    fn enable_pauses(&mut self) {
        self.has_pauses = true;
    }

    unsafe fn advance_step(&mut self, step: &StepContext, paused: &mut PausedStep) -> Result<Progress> {
        // SAFETY: the trait's contract.
        unsafe { self.run_to_pause(step, paused) }
    }

    unsafe fn write_copies(&mut self, plan: &Plan, tensors: &[ParamPointers], stream: Address) -> Result<()> {
        let stream: CudaStream = stream.cast();
        let context_guard = self.gpu.enter_for_stream(stream)?;
        tensors
            .iter()
            .try_for_each(|pointers| self.validator.check_tensors(&context_guard, plan, pointers))?;
        // SAFETY: the trait's contract, and the API's contract covers the stream.
        unsafe {
            ensure!(
                !context_guard.is_capturing(stream)?,
                Unsupported,
                "a graph cannot capture the writing of the copies"
            );
            self.stream_sync.begin_step(&context_guard, stream)?;
            let launched =
                tensors.iter().try_for_each(|pointers| launch_copy(&context_guard, plan, pointers, stream));
            launched.and(self.stream_sync.end_step(&context_guard, stream))
        }
    }

    fn is_capturing(&self) -> bool {
        self.is_capturing
    }

    fn synchronize(&mut self) -> Result<()> {
        if self.is_mirror_stale || self.predictor.has_graph() {
            let context_guard = self.gpu.enter()?;
            context_guard.synchronize()?;
            self.download_statuses(&context_guard, null_mut())?;
            self.is_mirror_stale = false;
            // Until then each step waits, so that the skipped step itself fails.
            let flags = self.stream_sync.read_flags();
            if flags.skip_limit_reached != 0
                && self
                    .status_mirror
                    .get_statuses()
                    .iter()
                    .all(|status| status.skips.count_skips() < SKIP_LIMIT)
            {
                self.stream_sync.write_flags(HostFlags { skip_limit_reached: 0, ..flags });
            }
        }
        Ok(())
    }

    fn poll_skip_count(&self) -> u64 {
        self.stream_sync.read_flags().skip_count
    }

    fn is_skip_limit_reached(&self) -> bool {
        !self.is_capturing && self.stream_sync.read_flags().skip_limit_reached != 0
    }

    fn get_step_stats(&self) -> StepStats {
        self.status_mirror.get_step_stats()
    }

    fn restore_counters(&mut self, applied: u64, skipped: u64) -> Result<()> {
        self.synchronize()?;
        self.status_mirror = StatusMirror::new(applied, skipped);
        self.predictor.forget_counts();
        self.stream_sync.write_flags(HostFlags { skip_count: skipped, ..HostFlags::default() });
        self.upload_statuses(&self.gpu.enter()?)
    }

    fn get_param_stats(&self, id: usize) -> ParamStats {
        let status = self.status_mirror.get_statuses().get(id).copied().unwrap_or_default();
        ParamStats {
            update_squared_norm: status.update_squared_norm,
            captured_fraction: status.captured_fraction,
        }
    }
}

impl DeviceMemory for Cuda {
    fn allocate(&self, bytes: usize, purpose: &str) -> Result<Allocation> {
        let memory = self.gpu.enter()?.allocate(bytes, purpose)?;
        Ok(Allocation { start: memory.start.into(), _owner: Box::new(memory) })
    }

    unsafe fn read(
        &self,
        start: Address,
        len: usize,
        visit: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut bytes = allocate_host_buffer(len)?;
        // SAFETY: the trait's contract.
        unsafe { self.gpu.enter()?.download(start.into(), &mut bytes, null_mut()) }?;
        visit(&bytes)
    }

    unsafe fn write(
        &self,
        start: Address,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut bytes = allocate_host_buffer(len)?;
        fill(&mut bytes)?;
        // SAFETY: the trait's contract.
        unsafe { self.gpu.enter()?.upload(start.into(), &bytes) }
    }
}
