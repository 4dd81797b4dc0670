//! Collects and checks the addresses and hyperparameters of one step, in buffers that are reused.

use super::step::Phases;
use crate::backend::decision::SKIP_HISTORY_WORDS;
use crate::backend::{CallerWorkspace, DeviceArgs, ParamPointers, StateScans};
use crate::dtype::Dtype;
use crate::error::{Result, ensure, error};
use crate::memory::{ALIGN, Address, ensure_capacity};
use crate::options::{GroupOptions, Hyperparameters};
use crate::plan::{ParamPlan, Plan};
use crate::tensor::overlap::{self, Region, Span};

/// Which of a parameter's buffers is meant.
#[derive(Clone, Copy)]
enum BufferRole {
    Weights,
    Gradient,
    LowPrecisionWeights,
    Delta,
    State(usize),
    /// All of its state arrays, with the gaps between them.
    PackedState,
    /// The call's workspace, which belongs to no parameter.
    Workspace,
    /// The caller's skip history, likewise.
    SkipHistory,
}

#[derive(Default)]
pub struct StepValidator {
    /// The parameters that have a gradient.
    pub tensors: Vec<ParamPointers>,
    /// Indexed by [`ParamPlan::arrays`]. Empty if the optimizer owns the state.
    pub caller_state: Vec<Address>,
    /// For each parameter whose `caller_state` is packed, the bytes that it covers. Checking those as one span
    /// saves a small matrix 2 µs a step.
    packed_bytes: Vec<Option<usize>>,
    pub hyperparameters: Vec<Hyperparameters>,
    pub device: DeviceArgs,
    pub state_scans: StateScans,
    pub phases: Phases,
    /// Keyed by position in `tensors`.
    spans: Vec<Span<(usize, BufferRole)>>,
    /// For each parameter, the last step that listed it.
    last_listed_steps: Vec<u64>,
    step: u64,
    group_count: usize,
}

impl StepValidator {
    /// Reserves capacity for the largest step under `plan`, so that no later one allocates.
    pub fn begin(
        &mut self,
        plan: &Plan,
        group_count: usize,
        has_caller_state: bool,
        phases: Phases,
    ) -> Result<()> {
        const PURPOSE: &str = "the step's arguments";
        let param_count = plan.params.len();
        let arrays = if has_caller_state { plan.array_count() } else { 0 };
        self.tensors.clear();
        self.hyperparameters.clear();
        self.spans.clear();
        ensure_capacity(&mut self.tensors, param_count, PURPOSE)?;
        ensure_capacity(&mut self.hyperparameters, group_count, PURPOSE)?;
        ensure_capacity(&mut self.spans, 3 * param_count + arrays + 2, PURPOSE)?;
        ensure_capacity(&mut self.caller_state, arrays, PURPOSE)?;
        ensure_capacity(&mut self.packed_bytes, param_count, PURPOSE)?;
        ensure_capacity(&mut self.last_listed_steps, param_count, PURPOSE)?;
        ensure_capacity(&mut self.state_scans.scanned_in, param_count, PURPOSE)?;
        self.state_scans.scanned_in.resize(param_count, None);
        self.caller_state.resize(arrays, Address::default());
        self.packed_bytes.resize(param_count, None);
        self.last_listed_steps.resize(param_count, 0);
        self.device = DeviceArgs::default();
        self.phases = phases;
        self.step += 1;
        self.group_count = group_count;
        Ok(())
    }

    /// Adds one parameter's tensors, and its state arrays if the caller owns them.
    pub fn add(
        &mut self,
        param: &ParamPlan,
        tensors: ParamPointers,
        state: impl Iterator<Item = Address>,
    ) -> Result<()> {
        let name = &param.param.name;
        let is_empty = param.elements() == 0;
        let last_listed_step = std::mem::replace(&mut self.last_listed_steps[tensors.id], self.step);
        ensure!(last_listed_step != self.step, InvalidArgument, "parameter {name:?} is listed twice");
        if tensors.gradient.is_null() {
            return Ok(());
        }
        let is_norm_only = self.phases == Phases::NormOnly;
        let tensors = match is_norm_only {
            true => ParamPointers { id: tensors.id, gradient: tensors.gradient, ..ParamPointers::default() },
            false => tensors,
        };
        let has_delta = !tensors.delta.is_null();
        let has_copy = !tensors.low_precision_weights.is_null();
        let needs_copy = param.param.copy_dtype.is_some() && !has_delta && !is_norm_only;
        ensure!(
            has_delta || is_norm_only || is_empty || !tensors.weights.is_null(),
            InvalidArgument,
            "the weights of parameter {name:?} are a null pointer"
        );
        ensure!(
            has_copy || is_empty || !needs_copy,
            InvalidArgument,
            "the copy of parameter {name:?} is a null pointer"
        );
        ensure!(
            needs_copy || !has_copy,
            InvalidArgument,
            "parameter {name:?} was given a copy, but {}",
            if has_delta { "its weights do not change" } else { "was registered without a copy_dtype" }
        );
        let packed = &mut self.packed_bytes[tensors.id];
        if let Some(slots) = self.caller_state.get_mut(param.arrays()) {
            for ((slot, address), array) in slots.iter_mut().zip(state).zip(&param.state) {
                ensure!(
                    !address.is_null() || array.elements() == 0,
                    InvalidArgument,
                    "state array {:?} of parameter {name:?} is a null pointer",
                    array.name
                );
                let address = if address.is_null() { Address::DANGLING } else { address };
                if std::mem::replace(slot, address) != address {
                    *packed = None;
                    self.state_scans.scanned_in[tensors.id] = None;
                }
            }
            *packed = packed.or_else(|| compute_packed_bytes(param, slots));
        }
        // Frameworks give an empty tensor a null address.
        let weights = if is_empty { Address::DANGLING } else { tensors.weights };
        self.tensors.push(ParamPointers { weights, ..tensors });
        Ok(())
    }

    /// Checks that the caller's hyperparameters have a row for each group.
    pub fn check_row_count(&self, row_count: usize) -> Result<()> {
        let expected = self.group_count;
        ensure!(
            row_count == expected,
            InvalidArgument,
            "numbers were given for {row_count} groups; expected {expected}"
        );
        Ok(())
    }

    /// Takes the hyperparameters from a table with a row for each group.
    ///
    /// # Safety
    /// Unless `is_on_device`, `data` must be null or readable for the size of that table.
    pub unsafe fn set_table(&mut self, data: Address, dtype: Dtype, is_on_device: bool) -> Result<()> {
        let size = dtype.size();
        ensure!(
            matches!(dtype, Dtype::F32 | Dtype::F64),
            Unsupported,
            "numbers_dtype must be f32 or f64, not {dtype}"
        );
        ensure!(!data.is_null(), InvalidArgument, "numbers is a null pointer");
        ensure!(
            data.0.addr().is_multiple_of(size),
            InvalidArgument,
            "numbers is not aligned to {size} bytes"
        );
        if is_on_device {
            self.device.hyperparameters = Some((data, dtype));
            return Ok(());
        }
        self.hyperparameters.extend((0..self.group_count).map(|group| {
            // SAFETY: the caller's contract.
            let [lr, beta1, beta2, eps, weight_decay, grad_multiplier] = unsafe {
                match dtype {
                    Dtype::F64 => *data.cast::<[f64; 6]>().add(group),
                    _ => (*data.cast::<[f32; 6]>().add(group)).map(f64::from),
                }
            };
            Hyperparameters { lr, beta1, beta2, eps, weight_decay, grad_multiplier }
        }));
        Ok(())
    }

    /// Validates the hyperparameters of the table, or else `explicit_rows`, or else those of the groups' options.
    pub fn resolve_hyperparameters(
        &mut self,
        groups: &[GroupOptions],
        explicit_rows: Option<&[Hyperparameters]>,
        lr: f64,
        grad_multiplier: f64,
    ) -> Result<()> {
        let get_row = |group: &GroupOptions| Hyperparameters::from_group(group, lr, grad_multiplier);
        if self.device.hyperparameters.is_some() {
            // The device validates its table, and skips the step if that is invalid.
            let get_placeholder = |group| Hyperparameters {
                lr: 0.0,
                weight_decay: 0.0,
                grad_multiplier: 1.0,
                ..get_row(group)
            };
            self.hyperparameters.extend(groups.iter().map(get_placeholder));
        } else if let Some(rows) = explicit_rows.filter(|_| self.hyperparameters.is_empty()) {
            self.check_row_count(rows.len())?;
            self.hyperparameters.extend(rows);
        } else if self.hyperparameters.is_empty() {
            // An `lr_scale` of 0 must not hide an invalid `lr`.
            Hyperparameters { lr, ..get_row(&groups[0]) }.check()?;
            self.hyperparameters.extend(groups.iter().map(get_row));
        }
        for (group, row) in self.hyperparameters.iter().enumerate() {
            row.check().map_err(|cause| cause.with_context(format_args!("group {group}")))?;
        }
        Ok(())
    }

    /// Checks the tensors against the resolved hyperparameters and against each other.
    pub fn check_tensors(&mut self, plan: &Plan, has_all_reduce: bool) -> Result<()> {
        // The order of summation, in the norm and across processes, must not depend on the caller's order.
        self.tensors.sort_unstable_by_key(|tensors| tensors.id);
        for tensors in &self.tensors {
            let param = &plan.params[tensors.id].param;
            let lacks_weights = tensors.weights.is_null() && self.phases == Phases::All;
            ensure!(
                !lacks_weights || self.hyperparameters[param.group].weight_decay == 0.0,
                InvalidArgument,
                "the weights of parameter {:?} are a null pointer, but weight_decay needs them",
                param.name
            );
            ensure!(
                !lacks_weights || !plan.programs[plan.params[tensors.id].program].reads_weights(),
                InvalidArgument,
                "the weights of parameter {:?} are a null pointer, but its rule needs them",
                param.name
            );
            ensure!(
                !param.is_shard() || has_all_reduce,
                InvalidArgument,
                "parameter {:?} is a shard, so the step needs an all_reduce",
                param.name
            );
            ensure!(
                !param.is_exclusive || has_all_reduce,
                InvalidArgument,
                "parameter {:?} is exclusive to this rank, so the step needs an all_reduce",
                param.name
            );
        }
        // Only a check of each state array distinguishes an overlap from a tensor in a gap, and names the array.
        self.check_memory(plan, true).or_else(|_| self.check_memory(plan, false))
    }

    /// Checks the alignment of each buffer, and that no written one overlaps another.
    pub fn check_memory(&mut self, plan: &Plan, uses_packed_spans: bool) -> Result<()> {
        let Self { tensors: all_tensors, caller_state, packed_bytes, .. } = self;
        let checks_state = !caller_state.is_empty() && !self.device.is_state_disjoint;
        self.spans.clear();
        let CallerWorkspace { start, bytes } = self.device.workspace.unwrap_or_default();
        let create_dense = |start, element_size, len| Region { start, element_size, layout: None, len };
        let workspace = create_dense(start, 1, bytes);
        let skip_history = create_dense(self.device.skip_history, size_of::<u64>(), SKIP_HISTORY_WORDS);
        let get_region = |(position, role): (usize, BufferRole)| {
            let tensors = &all_tensors[position];
            let param = &plan.params[tensors.id];
            let (start, dtype, layout) = match role {
                BufferRole::Workspace => return workspace,
                BufferRole::SkipHistory => return skip_history,
                BufferRole::Weights => (tensors.weights, param.param.dtype, &param.weights),
                BufferRole::Gradient => (tensors.gradient, param.param.gradient_dtype(), &param.gradient),
                BufferRole::LowPrecisionWeights => {
                    (tensors.low_precision_weights, param.param.copy_dtype.unwrap_or(Dtype::F32), &param.copy)
                }
                BufferRole::Delta => (tensors.delta, param.param.dtype, &param.weights),
                BufferRole::PackedState => {
                    return create_dense(
                        caller_state[param.first_array],
                        1,
                        packed_bytes[tensors.id].unwrap_or(0),
                    );
                }
                BufferRole::State(index) => {
                    let array = &param.state[index];
                    return create_dense(
                        caller_state[param.first_array + index],
                        array.dtype.size(),
                        array.elements(),
                    );
                }
            };
            Region { start, element_size: dtype.size(), layout: Some(layout), len: 0 }
        };
        let describe = |(position, role): (usize, BufferRole)| {
            let param = &plan.params[all_tensors[position].id];
            let label = match role {
                BufferRole::Workspace => return "the workspace".into(),
                BufferRole::SkipHistory => return "skip_history".into(),
                BufferRole::Weights => "the weights".into(),
                BufferRole::Gradient => "the gradient".into(),
                BufferRole::LowPrecisionWeights => "the copy".into(),
                BufferRole::Delta => "the change".into(),
                BufferRole::PackedState => "the state".into(),
                BufferRole::State(index) => format!("state array {:?}", param.state[index].name),
            };
            format!("{label} of parameter {:?}", param.param.name)
        };
        for (position, tensors) in all_tensors.iter().enumerate() {
            let packed = checks_state && uses_packed_spans && packed_bytes[tensors.id].is_some();
            let arrays = if !checks_state || packed { 0 } else { plan.params[tensors.id].state.len() };
            for role in [
                BufferRole::Weights,
                BufferRole::Gradient,
                BufferRole::LowPrecisionWeights,
                BufferRole::Delta,
            ]
            .into_iter()
            .chain(packed.then_some(BufferRole::PackedState))
            .chain((0..arrays).map(BufferRole::State))
            .chain((position == 0).then_some(BufferRole::Workspace))
            .chain((position == 0).then_some(BufferRole::SkipHistory))
            {
                let key = (position, role);
                let region = get_region(key);
                if region.start.is_null() || region.bytes().is_empty() {
                    continue;
                }
                let size = region.element_size;
                ensure!(
                    region.start.0.addr() & (size - 1) == 0,
                    InvalidArgument,
                    "the address of {} is not aligned to {size} bytes",
                    describe(key)
                );
                let is_written = match role {
                    BufferRole::Gradient => false,
                    BufferRole::Weights => tensors.delta.is_null(),
                    _ => true,
                };
                self.spans.push(Span { bytes: region.bytes(), is_written, key });
            }
        }
        match overlap::find_overlap(&mut self.spans, get_region) {
            Some((first, second)) => {
                Err(error!(Overlap, "{} and {} overlap", describe(first), describe(second)))
            }
            None => Ok(()),
        }
    }
}

/// The bytes from the first array's start to the last one's end, if each is aligned and follows the previous one
/// within `ALIGN` bytes.
fn compute_packed_bytes(param: &ParamPlan, addresses: &[Address]) -> Option<usize> {
    let first = addresses.first()?.0.addr();
    let end = addresses.iter().zip(&param.state).try_fold(first, |end, (address, array)| {
        let start = address.0.addr();
        let is_adjacent = start.checked_sub(end)? < ALIGN && start % array.dtype.size() == 0;
        start.checked_add(array.bytes()).filter(|_| is_adjacent)
    })?;
    Some(end - first)
}
