//! Enqueues the phases of steps under one plan.

use std::ops::Range;
use std::sync::Arc;

use super::arena::DeviceArena;
use super::arg_buffer::ArgBuffer;
use super::dispatch::{Command, DispatchInputs, Dispatcher};
use crate::backend::cuda::abi::{GroupDescriptor, HostFlags, NORM_PASS, ParamEntry, StepDescriptor};
use crate::backend::cuda::driver::Libraries;
use crate::backend::cuda::driver::{ContextGuard, CudaStream, Kernel};
use crate::backend::cuda::lower::Executable;
use crate::backend::cuda::pointer::Ptr;
use crate::backend::decision::RankSums;
use crate::backend::{AllReduce, ParamPointers, StepContext};
use crate::dtype::Dtype;
use crate::error::Result;
use crate::options::Hyperparameters;
use crate::plan::StateArray;

/// The bytes of state for which the scan launches a block.
const SCAN_BLOCK_BYTES: usize = 128 << 10;

/// How the host takes part in a call.
#[derive(Clone, Copy)]
pub struct CallMode {
    pub flags: Ptr<HostFlags>,
    pub is_awaited: bool,
    /// A graph always scans the caller's state, which may be written between its replays.
    pub is_captured: bool,
}

/// Where a phase's work goes.
#[derive(Clone, Copy)]
pub struct Queue<'a> {
    pub context_guard: &'a ContextGuard,
    pub stream: CudaStream,
    pub libraries: &'a Libraries,
    pub executables: &'a [Arc<Executable>],
    /// Whether the device holds the tables that were last sent. The replay of a graph overwrites them.
    pub are_args_cached: bool,
}

pub struct Runner {
    pub arena: DeviceArena,
    /// For measuring, which begins with the entries, and for updating.
    arg_buffers: [ArgBuffer; 2],
    dispatcher: Dispatcher,
    /// The current call.
    step: Option<StepDescriptor>,
    scan_block_count: u32,
}

impl Runner {
    pub fn new(arena: DeviceArena) -> Result<Self> {
        let [first, second] =
            arena.get_arg_buffers().map(|start| ArgBuffer::new(start, arena.arg_buffer_bytes));
        Ok(Self {
            arg_buffers: [first?, second?],
            dispatcher: Dispatcher::new(&arena)?,
            step: None,
            scan_block_count: 0,
            arena,
        })
    }

    fn get_descriptor(&self) -> &StepDescriptor {
        self.step.as_ref().expect("the call has been measured")
    }

    fn describe(
        &mut self,
        step: &StepContext,
        mode: CallMode,
        omitted: impl Fn(&ParamPointers) -> u32,
    ) -> StepDescriptor {
        let arg_buffer = &mut self.arg_buffers[0];
        let arena = &self.arena;
        let groups = step.groups.iter().zip(step.hyperparameters).take(arena.groups).map(
            |(options, hyperparameters)| GroupDescriptor {
                hyperparameters: hyperparameters.row(),
                scalars: options.scalars,
                refresh_every: options.refresh_every,
                refresh_first: options.rule_config.refresh_first,
            },
        );
        arg_buffer.clear();
        let groups = arg_buffer.extend(groups);
        // The addresses of the state follow the entries. They seldom change, and so are seldom sent.
        let mut state = arg_buffer.get_end::<ParamEntry>().add(step.tensors.len()).cast();
        let mut shards = 0;
        let has_shards = step.has_shards();
        self.scan_block_count = 0;
        let entries = arg_buffer.extend(step.tensors.iter().map(|tensors| {
            let [weights, gradient, low_precision_weights, delta] =
                [tensors.weights, tensors.gradient, tensors.low_precision_weights, tensors.delta]
                    .map(Ptr::from);
            let param = step.param(tensors);
            let is_shard = param.param.is_shard();
            let scan_block_count =
                if step.needs_state_scan(tensors) || step.options.has_caller_state && mode.is_captured {
                    param.state.iter().map(StateArray::bytes).sum::<usize>().div_ceil(SCAN_BLOCK_BYTES) as u32
                } else {
                    0
                };
            let entry = ParamEntry {
                parameter: arena.get_param_descriptor(tensors.id),
                weights,
                gradient,
                low_precision_weights,
                delta,
                state,
                shard_hash: if is_shard { step.hash_shard(param, shards) } else { 0 },
                options_hash: step.hash_group_options(param, has_shards).unwrap_or(0),
                first_scan_block: self.scan_block_count,
                scan_block_count,
                omitted_conditions: omitted(tensors).into(),
            };
            state = state.add(param.state.len());
            self.scan_block_count += scan_block_count;
            shards += u64::from(is_shard);
            entry
        }));
        let arrays = step.tensors.iter().flat_map(|tensors| &step.state[step.param(tensors).arrays()]);
        arg_buffer.extend(arrays.copied().map(Ptr::<u8>::from));
        let (hyperparameters, hyperparameter_dtype) = step.device.hyperparameters.unwrap_or_default();
        StepDescriptor {
            decision: arena.get_status_block(),
            flags: mode.flags,
            is_awaited: mode.is_awaited.into(),
            options_hash: step.hash_handle_options(has_shards),
            coverage: step.compute_coverage(),
            caller_history: step.device.skip_history.into(),
            consecutive_skip_count: step.device.consecutive_skip_count.into(),
            step_record: step.device.step_record.into(),
            device_clip_norm: step.device.clip_norm.into(),
            entries,
            entry_count: step.tensors.len() as u64,
            groups,
            hyperparameters: hyperparameters.into(),
            ranges: Hyperparameters::bounds(),
            seed: step.options.seed,
            clip_norm: step.options.clip_norm,
            hyperparameter_dtype,
            refresh: step.refresh.map_or(-1, i32::from),
        }
    }

    /// `omitted` gives a parameter's [`ParamEntry::omitted_conditions`].
    ///
    /// # Safety
    /// The preconditions of [`Backend`](crate::backend::Backend)'s phases must hold, and the stream must be valid.
    pub unsafe fn compute_norms(
        &mut self,
        queue: Queue,
        step: &StepContext,
        mode: CallMode,
        omitted: impl Fn(&ParamPointers) -> u32,
    ) -> Result<()> {
        self.step = Some(self.describe(step, mode, omitted));
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe {
            self.plan_phase(0, queue, step, |_, _| NORM_PASS)?;
            self.enqueue_commands(queue, 0..self.dispatcher.commands.len(), None)?;
            if self.scan_block_count > 0 {
                queue.context_guard.launch(
                    Kernel::ScanState,
                    self.scan_block_count,
                    self.get_descriptor(),
                    queue.stream,
                )?;
            }
        }
        Ok(())
    }

    /// Describes a call that continues a step. Returns whether it has the tensors of the last call.
    ///
    /// # Safety
    /// As for [`Self::compute_norms`].
    pub unsafe fn upload_descriptor(
        &mut self,
        queue: Queue,
        step: &StepContext,
        mode: CallMode,
    ) -> Result<bool> {
        self.step = Some(self.describe(step, mode, |_| 0));
        let is_sent = self.arg_buffers[0].is_sent();
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { self.arg_buffers[0].upload(queue.context_guard, queue.stream, queue.are_args_cached) }?;
        Ok(is_sent)
    }

    /// # Safety
    /// As for [`Self::compute_norms`], which must have succeeded for this step.
    pub unsafe fn reduce_norms(&mut self, queue: Queue, all_reduce: Option<&mut AllReduce>) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { queue.context_guard.launch(Kernel::ReduceNorms, 1, self.get_descriptor(), queue.stream) }?;
        all_reduce.map_or(Ok(()), |all_reduce| self.sum_over_ranks(all_reduce))
    }

    pub fn sum_over_ranks(&self, all_reduce: &mut AllReduce) -> Result<()> {
        // The decision begins with its sums.
        all_reduce(self.get_descriptor().decision.into(), RankSums::LEN, Dtype::F64, 0)
    }

    /// # Safety
    /// As for [`Self::reduce_norms`], which must have succeeded for this step.
    pub unsafe fn launch_decision(&self, queue: Queue) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { queue.context_guard.launch(Kernel::DecideStep, 1, self.get_descriptor(), queue.stream) }
    }

    /// `conditions` gives those that the step may be for a matrix of a parameter.
    ///
    /// # Safety
    /// As for [`Self::launch_decision`].
    pub unsafe fn plan_update(
        &mut self,
        queue: Queue,
        step: &StepContext,
        conditions: impl Fn(&ParamPointers, usize) -> u32,
    ) -> Result<()> {
        self.arg_buffers[1].clear();
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { self.plan_phase(1, queue, step, conditions) }
    }

    /// Enqueues the update's commands from index `first` on.
    ///
    /// # Safety
    /// As for [`Self::plan_update`], which must have succeeded for this step.
    pub unsafe fn finish_update(
        &self,
        queue: Queue,
        first: usize,
        all_reduce: Option<&mut AllReduce>,
    ) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe {
            self.enqueue_commands(queue, first..self.dispatcher.commands.len(), all_reduce)?;
            queue.context_guard.launch(Kernel::CommitCounters, 1, self.get_descriptor(), queue.stream)
        }
    }

    /// The indices of the first consecutive all-reduces from index `first` on.
    pub fn find_all_reduces(&self, first: usize) -> Option<Range<usize>> {
        let commands = &self.dispatcher.commands;
        let is_all_reduce = |command: &Command| matches!(command, Command::AllReduce { .. });
        let start = first + commands.get(first..)?.iter().position(is_all_reduce)?;
        Some(start..start + commands[start..].iter().take_while(|command| is_all_reduce(command)).count())
    }

    /// Creates a phase's commands, and uploads what they read.
    ///
    /// # Safety
    /// As for [`Self::compute_norms`].
    unsafe fn plan_phase(
        &mut self,
        phase: usize,
        Queue { context_guard, stream, executables, are_args_cached, .. }: Queue,
        step: &StepContext,
        conditions: impl Fn(&ParamPointers, usize) -> u32,
    ) -> Result<()> {
        let inputs =
            DispatchInputs { step, executables, arena: &self.arena, entries: self.get_descriptor().entries };
        self.dispatcher.plan(inputs, &mut self.arg_buffers[phase], conditions);
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe { self.arg_buffers[phase].upload(context_guard, stream, are_args_cached) }
    }

    /// # Safety
    /// As for [`Self::compute_norms`]. The commands must have been planned for this step.
    pub unsafe fn enqueue_commands(
        &self,
        Queue { context_guard, stream, libraries, .. }: Queue,
        indices: Range<usize>,
        mut all_reduce: Option<&mut AllReduce>,
    ) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions. The commands point into the arena and the call's memory.
        unsafe {
            for command in &self.dispatcher.commands[indices] {
                match *command {
                    Command::Launch { kernel, blocks, ref launch } => {
                        context_guard.launch(kernel, blocks, launch, stream)?
                    }
                    Command::MatMul { ref gemm, pointers, count } => {
                        libraries.multiply(context_guard, gemm, pointers, count, stream)?
                    }
                    Command::Solve { ref solve, scratch, stride, count } => {
                        (0..count).try_for_each(|number| {
                            libraries.solve(context_guard, solve, scratch.add(number * stride), stream)
                        })?
                    }
                    Command::AllReduce { buffers, bytes, mesh_axes } => {
                        let all_reduce = all_reduce.as_mut().expect("a call with a shard has an all-reduce");
                        let buffers = buffers.into_iter().zip(bytes).zip([Dtype::F32, Dtype::F64]);
                        for ((buffer, bytes), dtype) in buffers.filter(|((_, bytes), _)| *bytes > 0) {
                            all_reduce(buffer.into(), bytes / dtype.size(), dtype, mesh_axes)?;
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
