//! The phases of a step: validate, compute the norms, decide whether to skip, and update.

use super::Optimizer;
use crate::backend::decision::{SKIP_LIMIT, create_skip_limit_error};
use crate::backend::{self, Backend, SkipReason, StepContext};
use crate::dtype::Dtype;
use crate::error::{Result, ensure, error};
use crate::memory::Address;
use crate::options::{Device, Hyperparameters};
use crate::parallel::in_standard_mode;
use crate::plan::ParamPlan;

/// Values to replace, in place, by their sums over all processes.
#[derive(Debug)]
pub enum Sums<'a> {
    /// Single precision.
    F32(&'a mut [f32]),
    /// Double precision.
    F64(&'a mut [f64]),
}

/// The caller's all-reduce. It is called on the caller's thread, and an `Err` gives the reason for a failure.
pub type AllReduce<'a> = dyn FnMut(Sums) -> std::result::Result<(), String> + 'a;

/// Like [`AllReduce`], over the processes that differ from this one only along a set of mesh axes. The empty set, 0,
/// means all processes. See [`MeshShard`](crate::MeshShard).
pub type MeshAllReduce<'a> = dyn FnMut(Sums, u32) -> std::result::Result<(), String> + 'a;

/// Like [`MeshAllReduce`], given an address on the optimizer's device, an element count, a dtype and the mesh axes.
pub type RawAllReduce<'a> = dyn FnMut(*mut u8, usize, Dtype, u32) -> std::result::Result<(), String> + 'a;

/// The arguments of a step besides the tensors.
#[non_exhaustive]
pub struct StepArgs<'a> {
    /// The learning rate, which each group multiplies by its `lr_scale`.
    pub lr: f64,
    /// A factor on every gradient, applied before clipping. It undoes loss scaling or accumulation.
    pub grad_multiplier: f64,
    /// One for each group, instead of the two fields above and of the groups' options.
    pub numbers: Option<&'a [Hyperparameters]>,
    /// Whether to refresh the bases. `None` follows `refresh_every` and `refresh_first`.
    pub refresh: Option<bool>,
    /// Needed if any parameter is a shard. With it the norm and the skip decision cover all processes.
    pub all_reduce: Option<&'a mut AllReduce<'a>>,
    /// It replaces `all_reduce`, and is needed if any parameter has mesh axes.
    pub mesh_all_reduce: Option<&'a mut MeshAllReduce<'a>>,
}

impl StepArgs<'_> {
    /// A step at this learning rate.
    pub fn new(lr: f64) -> Self {
        Self {
            lr,
            grad_multiplier: 1.0,
            numbers: None,
            refresh: None,
            all_reduce: None,
            mesh_all_reduce: None,
        }
    }
}

/// The result of a step that was accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Weights and state were updated.
    Applied,
    /// A gradient was not finite, so no weight and no moment changed.
    Skipped {
        /// The id of the first such parameter. `None` if another process found it.
        param: Option<usize>,
    },
}

/// The phases that a call runs.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phases {
    #[default]
    All,
    /// It ends with the gradients' norm, and needs no weights.
    NormOnly,
}

impl Optimizer {
    /// The outcome of the last step. Before the first it is [`Outcome::Applied`].
    pub fn outcome(&self) -> Outcome {
        match self.backend.get_step_stats().skip_reason {
            None => Outcome::Applied,
            Some(
                SkipReason::NonFinite(id)
                | SkipReason::Huge(id)
                | SkipReason::Hyperparameters(id)
                | SkipReason::State { id, .. },
            ) => Outcome::Skipped { param: Some(id) },
            Some(SkipReason::Elsewhere | SkipReason::StateElsewhere | SkipReason::CountsChanged) => {
                Outcome::Skipped { param: None }
            }
        }
    }

    /// The number of skipped steps among those that the device has finished. It does not wait.
    pub fn poll_skip_count(&self) -> u64 {
        self.backend.poll_skip_count()
    }

    /// Why the last step was skipped, if it was.
    pub fn skip_reason(&self) -> Option<String> {
        Some(self.backend.get_step_stats().skip_reason?.describe(&self.plan))
    }

    /// The bytes of workspace that a step needs on a GPU, for the parameters and options so far; 0 on the CPU.
    pub fn query_workspace_bytes(&mut self) -> Result<usize> {
        if !self.is_prepared {
            self.plan.ensure_headroom_per_param("the step's schedules")?;
        }
        self.backend.query_workspace_bytes(&self.plan, self.is_prepared)
    }

    /// Checks that a step may take `count` parameters, which are all of them unless `is_partial`.
    pub fn check_step_count(&self, count: usize, is_partial: bool) -> Result<()> {
        let param_count = self.plan.params.len();
        ensure!(
            count == param_count || is_partial && count < param_count,
            InvalidArgument,
            "the step's count is {count}, but {param_count} parameters are registered"
        );
        Ok(())
    }

    /// Checks that a step may use an all-reduce that takes no mesh axes.
    pub fn check_plain_all_reduce(&self, has_mesh_all_reduce: bool) -> Result<()> {
        ensure!(
            !has_mesh_all_reduce,
            InvalidArgument,
            "all_reduce and mesh_all_reduce are both set; expected one"
        );
        for ParamPlan { param, .. } in &self.plan.params {
            ensure!(
                param.mesh.row_axes | param.mesh.column_axes == 0,
                InvalidArgument,
                "parameter {:?} has mesh axes, so the step needs a mesh_all_reduce instead of an all_reduce",
                param.name
            );
        }
        Ok(())
    }

    /// Removes the all-reduce of either kind from `args`, and returns it as a [`MeshAllReduce`].
    pub(super) fn take_all_reduce<'a>(
        &self,
        args: &mut StepArgs<'a>,
    ) -> Result<Option<impl FnMut(Sums, u32) -> std::result::Result<(), String> + use<'a>>> {
        let mut plain = args.all_reduce.take();
        let mut mesh = args.mesh_all_reduce.take();
        if plain.is_some() {
            self.check_plain_all_reduce(mesh.is_some())?;
        }
        Ok((plain.is_some() || mesh.is_some()).then_some(move |sums: Sums, mesh_axes| match &mut mesh {
            Some(all_reduce) => all_reduce(sums, mesh_axes),
            None => plain.as_mut().expect("one of the two is set")(sums),
        }))
    }

    /// Starts to collect the tensors of `count` parameters.
    pub(super) fn begin_step(&mut self, count: usize, is_partial: bool, phases: Phases) -> Result<()> {
        self.check_step_count(count, is_partial)?;
        ensure!(
            !is_partial || phases == Phases::NormOnly || self.options.clip_norm == 0.0,
            Unsupported,
            "a step over some parameters does not support clip_norm, which needs the norm of all gradients"
        );
        if !self.is_prepared {
            self.check_options_are_used()?;
        }
        self.validator.begin(&self.plan, self.groups.len(), self.options.has_caller_state, phases)
    }

    /// Runs the step whose tensors are in the validator. `all_reduce` replaces the one in `args`. Returns the
    /// norm under [`Phases::NormOnly`].
    ///
    /// # Safety
    /// Every address in the validator must be valid for its parameter's layout, and in use by nothing else.
    pub(super) unsafe fn finish_step(
        &mut self,
        args: &StepArgs,
        all_reduce: Option<&mut RawAllReduce>,
    ) -> Result<Option<f64>> {
        if !self.validator.device.state_unchanged {
            self.validator.state_scans.invalidate_all();
        }
        let mut paused_step = self.paused_step.take();
        let has_all_reduce = all_reduce.is_some() || paused_step.is_some();
        let result = in_standard_mode(|caller_mode| {
            self.validator.resolve_hyperparameters(
                &self.groups,
                args.numbers,
                args.lr,
                args.grad_multiplier,
            )?;
            self.validator.check_tensors(&self.plan, has_all_reduce)?;
            let is_prepared = self.is_prepared;
            let (backend, context) = self.create_context(args, has_all_reduce);
            backend.validate_step(&context, is_prepared)?;
            self.prepare()?;
            if let Some(paused) = &mut paused_step {
                // SAFETY: the caller's contract.
                return unsafe { self.run_to_pause(args, paused) }.map(|()| None);
            }
            let mut all_reduce = all_reduce.map(|all_reduce| {
                move |data: Address, len, dtype, mesh_axes| {
                    (caller_mode.run(|| all_reduce(data.0, len, dtype, mesh_axes)))
                        .map_err(|reason| error!(Callback, "the all-reduce failed: {reason}"))
                }
            });
            // SAFETY: the caller's contract.
            unsafe { self.run_phases(args, all_reduce.as_mut().map(|sum| sum as _)) }
        });
        self.paused_step = paused_step;
        // The caller may repair the state after a failure, by a write that it cannot detect.
        let norm = result.inspect_err(|_| self.validator.state_scans.invalidate_all())?;
        if norm.is_some() || self.paused_step.as_ref().is_some_and(|paused| !paused.is_finished()) {
            return Ok(norm);
        }
        for tensors in self.validator.tensors.iter().filter(|_| !self.backend.is_capturing()) {
            self.validator.state_scans.mark_scanned(tensors.id);
        }
        if self.options.device == Device::Cpu && !self.validator.device.step_record.is_null() {
            // SAFETY: the caller's contract.
            unsafe { self.write_records() };
        }
        self.check_skip_limit().map(|()| None)
    }

    /// Fails a skipped step that has reached the limit.
    fn check_skip_limit(&mut self) -> Result<()> {
        if !self.backend.is_skip_limit_reached() {
            return Ok(());
        }
        self.backend.synchronize()?;
        let skip_count = self.backend.get_step_stats().recent_skip_count;
        match self.skip_reason() {
            Some(reason) if skip_count >= SKIP_LIMIT => Err(create_skip_limit_error(skip_count, &reason)),
            _ => Ok(()),
        }
    }

    pub(super) fn create_context(
        &mut self,
        args: &StepArgs,
        has_all_reduce: bool,
    ) -> (&mut dyn Backend, StepContext<'_>) {
        let context = StepContext {
            plan: &self.plan,
            tensors: &self.validator.tensors,
            state: if self.options.has_caller_state {
                &self.validator.caller_state
            } else {
                &self.state.addresses
            },
            options: self.options,
            groups: &self.groups,
            hyperparameters: &self.validator.hyperparameters,
            refresh: args.refresh,
            has_all_reduce,
            state_scans: &self.validator.state_scans,
            device: self.validator.device,
        };
        (&mut *self.backend, context)
    }

    /// # Safety
    /// As for [`Self::finish_step`].
    unsafe fn run_phases(
        &mut self,
        args: &StepArgs,
        mut all_reduce: Option<&mut backend::AllReduce>,
    ) -> Result<Option<f64>> {
        let is_norm_only = self.validator.phases == Phases::NormOnly;
        let (backend, context) = self.create_context(args, all_reduce.is_some());
        if is_norm_only {
            ensure!(
                !backend.is_capturing(),
                Unsupported,
                "a graph cannot capture the computation of the norm, which waits for the device"
            );
            backend.synchronize()?;
        }
        // SAFETY: the addresses are valid by contract, and the validator found no overlap.
        unsafe {
            backend.compute_norms(&context)?;
            if is_norm_only {
                return backend.read_norm(&context, all_reduce).map(Some);
            }
            backend.decide_step(&context, all_reduce.as_deref_mut())?;
            backend.apply_step(&context, all_reduce).map(|()| None)
        }
    }
}
