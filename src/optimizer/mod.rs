//! The optimizer: its groups, its parameters, their state, and its steps.

mod adam_import;
mod checkpoint;
mod copies;
#[cfg(feature = "cuda-backend")]
mod cuda_slices;
mod grad_norm;
mod partition;
mod patterns;
mod pause;
mod raw;
mod records;
mod report;
mod slices;
mod state;
mod step;
mod validator;

use crate::backend::Backend;
pub(crate) use crate::backend::WORKSPACE_ALIGNMENT;
use crate::backend::cpu::Cpu;
#[cfg(feature = "cuda-backend")]
use crate::backend::cuda::Cuda;
pub(crate) use crate::backend::decision::{PARAM_RECORD_OFFSET, ParamRecord, SKIP_HISTORY_WORDS, StepRecord};
pub(crate) use crate::backend::pause::{PausedStep, Progress, stages};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::memory::{Address, ensure_capacity};
use crate::options::{
    CLIP_NORM, Device, GroupOptions, Hyperparameters, OptimizerOptions, OptionOverrides, Scope,
};
use crate::plan::{Param, ParamPlan, Plan, StateArray};
pub use adam_import::AdamMoments;
#[cfg(feature = "cuda-backend")]
pub use cuda_slices::CudaTensors;
use patterns::Patterns;
pub(crate) use pause::Location;
pub use raw::{HyperparameterTable, RawStepArgs, RawTensors};
pub use report::{ParamReport, Report};
pub use slices::Tensors;
use state::OwnedState;
pub use step::{AllReduce, MeshAllReduce, Outcome, RawAllReduce, StepArgs, Sums};
use validator::StepValidator;

/// An optimizer. A call that fails leaves it, and the weights, as they were.
pub struct Optimizer {
    /// By group. Group 0's also hold the optimizer's options.
    overrides: Vec<OptionOverrides>,
    /// This and `groups` are `overrides`, resolved.
    options: OptimizerOptions,
    groups: Vec<GroupOptions>,
    patterns: Patterns,
    plan: Plan,
    /// It is dropped before `state`, and waits for the steps that use that memory.
    backend: Box<dyn Backend>,
    state: OwnedState,
    /// Whether state and scratch are allocated for the current plan.
    is_prepared: bool,
    validator: StepValidator,
    /// Set if steps pause at each all-reduce.
    paused_step: Option<PausedStep>,
}

#[cfg(not(feature = "cuda-backend"))]
fn create_missing_cuda_error() -> crate::Error {
    error!(Unsupported, "device=cuda needs the feature cuda, which this build lacks")
}

impl Optimizer {
    /// An optimizer without parameters. `text` is a string of `name=value` pairs: those of the optimizer,
    /// and those of group 0.
    pub fn new(text: &str) -> Result<Self> {
        let overrides =
            OptionOverrides::default().with(text, &[Scope::Process, Scope::Optimizer, Scope::Group])?;
        let options = overrides.get_optimizer_options();
        let backend: Box<dyn Backend> = match options.device {
            Device::Cpu => Box::new(Cpu::new(options.threads)?),
            #[cfg(feature = "cuda-backend")]
            Device::Cuda(index) => Box::new(Cuda::new(index, options.tf32)?),
            #[cfg(not(feature = "cuda-backend"))]
            Device::Cuda(_) => return Err(create_missing_cuda_error()),
        };
        Ok(Self {
            options,
            groups: vec![overrides.group()],
            overrides: vec![overrides],
            patterns: Patterns::default(),
            plan: Plan::new(options.shard_batches),
            state: OwnedState::default(),
            backend,
            is_prepared: false,
            validator: StepValidator::default(),
            paused_step: None,
        })
    }

    /// Adds a group, whose options are group 0's overridden by `options`, and returns its index.
    pub fn add_group(&mut self, options: &str) -> Result<usize> {
        self.derive_group(0, options)
    }

    fn derive_group(&mut self, parent: usize, options: &str) -> Result<usize> {
        let overrides = self.overrides[parent].with_implemented(options, &[Scope::Group])?;
        let count = self.groups.len() + 1;
        ensure_capacity(&mut self.groups, count, "the groups")?;
        ensure_capacity(&mut self.overrides, count, "the groups")?;
        self.groups.push(overrides.group());
        self.overrides.push(overrides);
        Ok(self.groups.len() - 1)
    }

    /// Changes a group's options, and through group 0 the optimizer's. A change that would alter the layout
    /// of some parameter's state is rejected. The change also reaches the group's parameters that match a pattern,
    /// except for the options that the pattern gives.
    pub fn set(&mut self, group: usize, options: &str) -> Result<()> {
        self.get_group(group)?;
        let scopes = Scope::get_mutable(group);
        let mut changes = vec![(group, self.overrides[group].with_implemented(options, scopes)?)];
        for (derived, pattern_options) in self.patterns.list_derived_groups(group) {
            changes.push((
                derived,
                self.overrides[derived].with(&format!("{options} {pattern_options}"), scopes)?,
            ));
        }
        let rule_configs: Vec<_> = (changes.iter())
            .map(|(group, overrides)| (*group, overrides.group().rule_config))
            .filter(|&(group, rule_config)| rule_config != self.groups[group].rule_config)
            .collect();
        if !rule_configs.is_empty() {
            (self.plan.set_rule_configs(&rule_configs)).map_err(|cause| match cause.kind() {
                ErrorKind::OutOfMemory => cause,
                _ => cause.with_context("the state's layout cannot change"),
            })?;
            self.is_prepared = false;
        }
        changes.into_iter().for_each(|(group, overrides)| self.set_overrides(group, overrides));
        Ok(())
    }

    /// Like [`Self::set`] for `clip_norm`, without text or allocation. It holds until the options next change.
    pub(crate) fn override_clip_norm(&mut self, clip_norm: f64) -> Result<()> {
        let [min, max] = CLIP_NORM.get_bounds();
        ensure!(
            CLIP_NORM.contains(clip_norm),
            InvalidArgument,
            "clip_norm is {clip_norm}; expected a number in [{min}, {max:e}]"
        );
        self.options.clip_norm = clip_norm;
        Ok(())
    }

    /// Rejects a pattern that has matched no parameter, and an option of group 0 that no group's rule implements.
    /// Creation cannot, because a group that is added later may inherit it.
    pub fn check_options_are_used(&self) -> Result<()> {
        self.patterns.check_all_matched()?;
        self.overrides[0].check_variants_are_used(&self.groups)
    }

    fn set_overrides(&mut self, group: usize, overrides: OptionOverrides) {
        if group == 0 {
            self.options = overrides.get_optimizer_options();
        }
        self.groups[group] = overrides.group();
        self.overrides[group] = overrides;
    }

    fn replace_plan(&mut self, plan: Plan) {
        self.plan = plan;
        self.is_prepared = false;
    }

    /// Registers a parameter, before the first step or between any two, and returns its id. Ids count up
    /// from 0.
    pub fn add_param(&mut self, mut param: Param) -> Result<usize> {
        let context = self.format_param_label(&param.name);
        if param.name.is_empty() {
            param.name = format!("param{}", self.plan.params.len());
        }
        let register = |optimizer: &mut Self| {
            param.check()?;
            let group = optimizer.resolve_group(&param.name, param.group)?;
            optimizer.plan.add(Param { group, ..param }, optimizer.groups[group].rule_config)
        };
        let id = self.register_atomically(register).map_err(|cause| cause.with_context(context))?;
        self.is_prepared = false;
        Ok(id)
    }

    /// The label that errors use for the next parameter, if it has this `name`.
    pub fn format_param_label(&self, name: &str) -> String {
        match name {
            "" => format!("parameter {}", self.plan.params.len()),
            _ => format!("parameter {:?}", name.chars().take(200).collect::<String>()),
        }
    }

    /// The arrays of a parameter's state, in the order in which a caller that owns them passes them.
    pub fn state_arrays(&self, id: usize) -> Result<&[StateArray]> {
        Ok(&self.get_param(id)?.state)
    }

    /// The bytes of a state array that the optimizer owns on the CPU. `None` until a step or a load has
    /// allocated it.
    pub fn state_data(&self, id: usize, array: usize) -> Option<&[u8]> {
        let address = self.get_state_address(id, array).filter(|_| self.options.device == Device::Cpu)?;
        // SAFETY: the array is initialised, and only calls that borrow the optimizer mutably write it.
        Some(unsafe { std::slice::from_raw_parts(address.0, self.plan.params[id].state[array].bytes()) })
    }

    fn get_state_address(&self, id: usize, array: usize) -> Option<Address> {
        self.state.addresses.get(self.plan.params.get(id)?.arrays().nth(array)?).copied()
    }

    /// The address on the optimizer's device of a state array that it owns. Null until that is allocated.
    pub fn get_state_pointer(&self, id: usize, array: usize) -> *const std::ffi::c_void {
        self.get_state_address(id, array).unwrap_or_default().cast()
    }

    /// Whether it has the option `state=host`.
    pub fn has_caller_state(&self) -> bool {
        self.options.has_caller_state
    }

    /// The number of groups, including group 0.
    pub fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// The hyperparameters that a step with this `lr` and `grad_multiplier` uses for each group.
    pub fn list_hyperparameters(
        &self,
        lr: f64,
        grad_multiplier: f64,
    ) -> impl Iterator<Item = Hyperparameters> {
        self.groups.iter().map(move |group| Hyperparameters::from_group(group, lr, grad_multiplier))
    }

    /// Waits for the steps that a device is still running, which reports and outcomes omit until then.
    pub fn wait(&mut self) -> Result<()> {
        self.backend.synchronize()
    }

    fn get_group(&self, group: usize) -> Result<&GroupOptions> {
        let count = self.groups.len();
        self.groups
            .get(group)
            .ok_or_else(|| error!(InvalidArgument, "there is no group {group}: there are {count}"))
    }

    pub(crate) fn get_param(&self, id: usize) -> Result<&ParamPlan> {
        let count = self.plan.params.len();
        self.plan
            .params
            .get(id)
            .ok_or_else(|| error!(InvalidArgument, "there is no parameter {id}: there are {count}"))
    }

    /// Allocates the state and scratch of the current plan.
    fn prepare(&mut self) -> Result<()> {
        if !self.is_prepared {
            if !self.options.has_caller_state {
                self.state.extend_to(&self.plan, &*self.backend)?;
            }
            self.plan.ensure_headroom_per_param("the step's schedules")?;
            self.backend.prepare(&self.plan)?;
            self.is_prepared = true;
        }
        Ok(())
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Optimizer")
            .field("groups", &self.groups)
            .field("params", &self.plan.params.len())
            .finish()
    }
}
