//! Turns one phase of a call into launches.
//!
//! Matrices that share a program form a batch, and batches that fit the scratch together form a batch group. The batches
//! of a batch group advance in step: one launch serves all whose next pass uses the same kernel, whatever their shapes.

use std::ops::Range;
use std::sync::Arc;

use super::arena::DeviceArena;
use super::arg_buffer::{ArgBuffer, create_reserved_vec};
use crate::backend::cuda::abi::{Base, Launch, LaunchJob, MatrixIndex, ParamEntry};
use crate::backend::cuda::driver::Kernel;
use crate::backend::cuda::driver::{Gemm, Solve};
use crate::backend::cuda::lower::{DevicePass, Executable, PassKind};
use crate::backend::cuda::pointer::Ptr;
use crate::backend::{ParamPointers, StepContext};
use crate::error::Result;

pub enum Command {
    Launch {
        kernel: Kernel,
        blocks: u32,
        launch: Launch,
    },
    MatMul {
        gemm: Arc<Gemm>,
        pointers: Ptr<Ptr<u8>>,
        count: usize,
    },
    Solve {
        solve: Solve,
        scratch: Ptr<u8>,
        stride: usize,
        count: usize,
    },
    /// Each array has an entry for f32 and one for f64.
    AllReduce {
        buffers: [Ptr<u8>; 2],
        bytes: [usize; 2],
        mesh_axes: u32,
    },
}

/// One matrix. Those of a batch differ only in their index in the call.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BatchMember {
    /// Its batch in the plan. Each of those starts a batch group.
    shard_batch: usize,
    /// Shards come first, in the order of the call, which all processes share. Their programs may differ.
    unsharded_key: Option<(usize, u32)>,
    entry: u32,
    index: u32,
    program: usize,
    /// The conditions that this step may be for it.
    conditions: u32,
}

struct Batch {
    members: Range<usize>,
    program: usize,
    conditions: u32,
    scratch: Ptr<u8>,
    all_reduce_buffers: [Ptr<u8>; 2],
    /// Its next pass.
    pass: usize,
}

/// The order in which ready passes are launched. A pass that waits can share its launch with more batches, which matters
/// most for eigenproblems, since many take as long as one. Sums across processes wait until all shards have reached one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LaunchPriority {
    Early(Kernel),
    Library,
    Late(Kernel),
    Eigen,
    AllReduce,
}

/// It keeps its buffers, so that a step allocates nothing.
pub struct Dispatcher {
    members: Vec<BatchMember>,
    batches: Vec<Batch>,
    pub commands: Vec<Command>,
}

/// What a phase is planned from.
#[derive(Clone, Copy)]
pub struct DispatchInputs<'a> {
    pub step: &'a StepContext<'a>,
    pub executables: &'a [Arc<Executable>],
    pub arena: &'a DeviceArena,
    pub entries: Ptr<ParamEntry>,
}

impl Dispatcher {
    pub fn new(arena: &DeviceArena) -> Result<Self> {
        Ok(Self {
            members: create_reserved_vec(arena.matrices)?,
            batches: create_reserved_vec(arena.jobs)?,
            commands: create_reserved_vec(arena.jobs)?,
        })
    }

    /// Fills `commands`, and appends what they read to `arg_buffer`. `conditions` is asked about each matrix.
    pub fn plan(
        &mut self,
        inputs: DispatchInputs,
        arg_buffer: &mut ArgBuffer,
        conditions: impl Fn(&ParamPointers, usize) -> u32,
    ) {
        let DispatchInputs { step, executables, arena, .. } = inputs;
        self.members.clear();
        self.commands.clear();
        for (entry, tensors) in step.tensors.iter().enumerate() {
            let param = step.param(tensors);
            let matrices = (0..step.plan.get_batch_count()).flat_map(|shard_batch| {
                step.plan.get_batch_matrices(param, shard_batch).map(move |index| (shard_batch, index))
            });
            self.members.extend(matrices.map(|(shard_batch, index)| {
                let program = param.program;
                let conditions = conditions(tensors, index);
                let unsharded_key = (!executables[program].is_shard()).then_some((program, conditions));
                BatchMember {
                    shard_batch,
                    unsharded_key,
                    entry: entry as u32,
                    index: index as u32,
                    program,
                    conditions,
                }
            }));
        }
        self.members.sort_unstable();
        let items = arg_buffer.extend(
            self.members.iter().map(|&BatchMember { entry, index, .. }| MatrixIndex { entry, index }),
        );

        let mut used = 0;
        for index in 0..self.members.len() {
            let BatchMember { shard_batch, program, conditions, .. } = self.members[index];
            let starts_shard_batch = index > 0 && self.members[index - 1].shard_batch != shard_batch;
            if starts_shard_batch || used + executables[program].bytes > arena.group_bytes {
                self.dispatch_group(inputs, arg_buffer, items);
                used = 0;
            }
            match self.batches.last_mut() {
                Some(batch) if (batch.program, batch.conditions) == (program, conditions) => {
                    batch.members.end += 1
                }
                _ => {
                    let (scratch, all_reduce_buffers) = (arena.scratch.add(used), [Ptr::NULL; 2]);
                    self.batches.push(Batch {
                        members: index..index + 1,
                        program,
                        conditions,
                        scratch,
                        all_reduce_buffers,
                        pass: 0,
                    });
                }
            }
            used += executables[program].bytes;
        }
        self.dispatch_group(inputs, arg_buffer, items);
    }

    fn dispatch_group(
        &mut self,
        inputs: DispatchInputs,
        arg_buffer: &mut ArgBuffer,
        items: Ptr<MatrixIndex>,
    ) {
        let mut group = BatchGroup {
            inputs,
            arg_buffer,
            items,
            members: &self.members,
            batches: &mut self.batches,
            commands: &mut self.commands,
        };
        while let Some(priority) = group.select_next_priority() {
            match priority {
                LaunchPriority::Early(kernel) | LaunchPriority::Late(kernel) => group.launch(kernel),
                LaunchPriority::Eigen => group.launch(Kernel::Eigen),
                LaunchPriority::Library => group.call_libraries(),
                LaunchPriority::AllReduce => group.push_all_reduce(),
            }
        }
    }
}

struct BatchGroup<'a> {
    inputs: DispatchInputs<'a>,
    arg_buffer: &'a mut ArgBuffer,
    items: Ptr<MatrixIndex>,
    members: &'a [BatchMember],
    batches: &'a mut Vec<Batch>,
    commands: &'a mut Vec<Command>,
}

impl<'a> DispatchInputs<'a> {
    fn get_next_pass(&self, batch: &Batch) -> Option<&'a DevicePass> {
        self.executables[batch.program].passes.get(batch.pass)
    }
}

impl BatchGroup<'_> {
    /// Moves each batch on to a pass that it may need, and drops those that are done.
    fn select_next_priority(&mut self) -> Option<LaunchPriority> {
        let inputs = self.inputs;
        self.batches.retain_mut(|batch| {
            while let Some(pass) = inputs.get_next_pass(batch) {
                if pass.conditions & batch.conditions != 0 {
                    return true;
                }
                batch.pass += 1;
            }
            false
        });
        let priorities =
            self.batches.iter().filter_map(|batch| inputs.get_next_pass(batch)).map(|pass| match pass.kind {
                PassKind::Launch { kernel: Kernel::Eigen, .. } => LaunchPriority::Eigen,
                PassKind::Launch { kernel, .. } if kernel <= Kernel::Sweep => LaunchPriority::Early(kernel),
                PassKind::Launch { kernel, .. } => LaunchPriority::Late(kernel),
                PassKind::Gemm(_) | PassKind::Solve(_) => LaunchPriority::Library,
                PassKind::AllReduce { .. } => LaunchPriority::AllReduce,
            });
        priorities.min()
    }

    fn launch(&mut self, kernel: Kernel) {
        let DispatchInputs { executables, arena, entries, .. } = self.inputs;
        let (mut launch, mut blocks) = (
            Launch {
                decision: arena.get_status_block(),
                entries,
                jobs: self.arg_buffer.get_end(),
                job_count: 0,
                conditions: 0,
            },
            0,
        );
        for batch in self.batches.iter_mut() {
            let first_pass = batch.pass;
            while let Some(&DevicePass {
                conditions,
                kind: PassKind::Launch { kernel: own, task_count, .. },
                is_concurrent,
            }) = self.inputs.get_next_pass(batch)
                && own == kernel
                && (batch.pass == first_pass || is_concurrent)
            {
                self.arg_buffer.extend([LaunchJob {
                    descriptor: arena.get_pass_descriptor(batch.program, batch.pass),
                    items: self.items.add(batch.members.start),
                    scratch: batch.scratch,
                    scratch_stride: executables[batch.program].bytes as u64,
                    all_reduce_buffers: batch.all_reduce_buffers,
                    first_block: blocks as u64,
                }]);
                launch.job_count += 1;
                launch.conditions |= conditions;
                blocks += task_count * batch.members.len();
                batch.pass += 1;
            }
        }
        let blocks = i32::try_from(blocks).expect("the block count fits an i32") as u32;
        self.commands.push(Command::Launch { kernel, blocks, launch });
    }

    fn call_libraries(&mut self) {
        let DispatchInputs { step, executables, .. } = self.inputs;
        for batch in self.batches.iter_mut() {
            let scratch = batch.scratch;
            let stride = executables[batch.program].bytes;
            let count = batch.members.len();
            self.commands.push(match self.inputs.get_next_pass(batch).map(|pass| &pass.kind) {
                Some(&PassKind::Solve(solve)) => Command::Solve { solve, scratch, stride, count },
                Some(PassKind::Gemm(gemm)) => {
                    let members = &self.members[batch.members.clone()];
                    let pointers = self.arg_buffer.extend(gemm.operands.iter().enumerate().flat_map(
                        |(role, operand)| {
                            members.iter().enumerate().flat_map(move |(number, member)| {
                                let start = if operand.base == Base::State {
                                    let array = step.param(&step.tensors[member.entry as usize]).first_array
                                        + operand.slot as usize;
                                    Ptr::from(step.state[array])
                                        .add(member.index as usize * operand.matrix_stride as usize)
                                } else {
                                    scratch.add(number * stride)
                                };
                                gemm.get_block_offsets(role).map(move |offset| start.add(offset))
                            })
                        },
                    ));
                    Command::MatMul { gemm: gemm.clone(), pointers, count: count * gemm.get_block_count() }
                }
                _ => continue,
            });
            batch.pass += 1;
        }
    }

    /// Every batch that is left waits for one. Those with the same mesh axes share a call, in ascending order of the axes.
    fn push_all_reduce(&mut self) {
        let inputs = self.inputs;
        let get_pending = |batch: &Batch| match inputs.get_next_pass(batch)?.kind {
            PassKind::AllReduce { bytes, mesh_axes } => Some((mesh_axes, bytes)),
            _ => None,
        };
        let first_command = self.commands.len();
        let mut buffers = inputs.arena.get_all_reduce_buffers();
        while let Some((mesh_axes, _)) = self.batches.iter().filter_map(get_pending).min() {
            let mut total = [0; 2];
            for batch in self.batches.iter_mut() {
                let Some((_, bytes)) = get_pending(batch).filter(|&(axes, _)| axes == mesh_axes) else {
                    continue;
                };
                for slot in 0..2 {
                    batch.all_reduce_buffers[slot] = buffers[slot].add(total[slot]);
                    total[slot] += bytes[slot] * batch.members.len();
                }
                batch.pass += 1;
            }
            self.commands.push(Command::AllReduce { buffers, bytes: total, mesh_axes });
            buffers = [0, 1].map(|slot| buffers[slot].add(total[slot]));
        }
        // One launch packs the sums before the calls, and one unpacks them.
        self.launch(Kernel::Sweep);
        self.commands[first_command..].rotate_right(1);
        self.launch(Kernel::Sweep);
    }
}
