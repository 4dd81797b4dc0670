//! Steps over raw pointers, on any device.

use std::ffi::c_void;

use super::Optimizer;
use super::step::{Phases, RawAllReduce, StepArgs};
use crate::backend::{CallerWorkspace, DeviceArgs, ParamPointers};
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::memory::Address;

/// The tensors of [`Optimizer::step_raw`]. All slices except `state` are parallel, and each pointer addresses the
/// element whose indices are all 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct RawTensors<'a> {
    /// The parameters to step. `None` means all, in the order of their ids.
    pub ids: Option<&'a [u32]>,
    /// An entry may be null if its delta is not, and neither decay nor the rule reads the weights.
    pub weights: &'a [*mut c_void],
    /// A null entry leaves its parameter unchanged.
    pub grads: &'a [*const c_void],
    /// Null entries for the parameters without a `copy_dtype`.
    pub low_precision_weights: Option<&'a [*mut c_void]>,
    /// An entry that is not null receives the weight delta, and those weights are only read.
    pub deltas: Option<&'a [*mut c_void]>,
    /// With `state=host`: the [`Optimizer::state_arrays`] of each parameter of the call in turn.
    pub state: Option<&'a [*mut c_void]>,
}

/// A row-major table with the fields of [`Hyperparameters`](crate::Hyperparameters) for each group.
#[derive(Clone, Copy, Debug)]
pub struct HyperparameterTable {
    /// The first element.
    pub data: *const c_void,
    /// It must equal the number of groups.
    pub row_count: usize,
    /// f32 or f64.
    pub dtype: Dtype,
    /// Whether `data` is in CUDA memory.
    pub is_on_device: bool,
}

/// The arguments that only [`Optimizer::step_raw`] takes. The default of each is null or `None`; `nys_step_args`
/// in the C header specifies the fields of the same names.
#[derive(Default)]
#[non_exhaustive]
pub struct RawStepArgs<'a> {
    /// It replaces [`StepArgs::numbers`].
    pub hyperparameters: Option<HyperparameterTable>,
    /// It takes addresses on the optimizer's device. The all-reduces of [`StepArgs`] must be `None`.
    pub all_reduce: Option<&'a mut RawAllReduce<'a>>,
    /// The CUDA stream.
    pub stream: *mut c_void,
    /// The start and the size in bytes of the GPU memory for temporary arrays.
    pub workspace: Option<(*mut c_void, usize)>,
    /// With `state=host`: whether only this optimizer has written the state since its last successful step.
    pub state_unchanged: bool,
    /// The caller's skip history, on the optimizer's device.
    pub skip_history: *mut u64,
    /// The consecutive skips before this step, which `skip_history` may lack, on the optimizer's device.
    pub consecutive_skip_count: *const u32,
    /// See [`DeviceArgs::step_record`].
    pub(crate) step_record: Address,
    /// See [`DeviceArgs::clip_norm`].
    pub(crate) device_clip_norm: Address,
    /// See [`DeviceArgs::is_state_disjoint`].
    pub(crate) is_state_disjoint: bool,
}

impl Optimizer {
    /// Takes a step, or on a GPU enqueues it. [`Self::outcome`] has its outcome after [`Self::wait`].
    ///
    /// # Safety
    /// Every pointer that is not null must be valid for its registered layout or stated size, and nothing else may
    /// access the memory that the step writes until the step has run.
    pub unsafe fn step_raw(
        &mut self,
        tensors: RawTensors,
        args: &StepArgs,
        raw_args: RawStepArgs,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.run_raw(tensors, args, raw_args, Phases::All) }.map(drop)
    }

    /// # Safety
    /// As for [`Self::step_raw`].
    pub(super) unsafe fn run_raw(
        &mut self,
        tensors: RawTensors,
        args: &StepArgs,
        raw_args: RawStepArgs,
        phases: Phases,
    ) -> Result<Option<f64>> {
        let RawStepArgs { workspace, skip_history, state_unchanged, .. } = raw_args;
        ensure!(
            args.all_reduce.is_none() && args.mesh_all_reduce.is_none(),
            InvalidArgument,
            "args.all_reduce or args.mesh_all_reduce is set; expected raw_args.all_reduce"
        );
        ensure!(skip_history.is_aligned(), InvalidArgument, "skip_history is not aligned to 8 bytes");
        let weights = (phases == Phases::All).then_some(tensors.weights);
        let count = weights.map_or(tensors.grads.len(), <[_]>::len);
        self.begin_step(count, tensors.ids.is_some(), phases)?;
        self.validator.device = DeviceArgs {
            stream: Address::from_ptr(raw_args.stream),
            hyperparameters: None,
            workspace: workspace
                .map(|(start, bytes)| CallerWorkspace { start: Address::from_ptr(start), bytes }),
            state_unchanged,
            is_state_disjoint: raw_args.is_state_disjoint,
            skip_history: Address::from_ptr(skip_history),
            consecutive_skip_count: Address::from_ptr(raw_args.consecutive_skip_count),
            step_record: raw_args.step_record,
            clip_norm: raw_args.device_clip_norm,
        };
        self.add_raw_tensors(tensors, weights, count)?;
        // SAFETY: the caller's contract.
        unsafe {
            if let Some(HyperparameterTable { data, row_count, dtype, is_on_device }) =
                raw_args.hyperparameters
            {
                self.validator.check_row_count(row_count)?;
                self.validator.set_table(Address::from_ptr(data), dtype, is_on_device)?;
            }
            self.finish_step(args, raw_args.all_reduce.map(|all_reduce| all_reduce as _))
        }
    }

    fn add_raw_tensors(
        &mut self,
        tensors: RawTensors,
        weights: Option<&[*mut c_void]>,
        count: usize,
    ) -> Result<()> {
        let RawTensors { ids, grads, low_precision_weights, deltas, state, .. } = tensors;
        for (name, len) in [
            ("ids", ids.map(<[_]>::len)),
            ("grads", Some(grads.len())),
            ("low_precision_weights", low_precision_weights.map(<[_]>::len)),
            ("deltas", deltas.map(<[_]>::len)),
        ] {
            let len = len.unwrap_or(count);
            ensure!(
                len == count,
                InvalidArgument,
                "{name} has {len} entries; expected {count}, as in weights"
            );
        }
        let has_caller_state = self.options.has_caller_state;
        ensure!(
            has_caller_state || state.is_none(),
            InvalidArgument,
            "state is not null; expected null without the option state=host"
        );
        let get_id = |index: usize| ids.map_or(index, |ids| ids[index] as usize);
        let mut state = state.unwrap_or_default();
        let mut expected = 0;
        for index in 0..count {
            expected += self.get_param(get_id(index))?.state.len() * usize::from(has_caller_state);
        }
        let actual = state.len();
        ensure!(
            actual == expected,
            InvalidArgument,
            "state_count is {actual}; expected {expected} state arrays"
        );
        for index in 0..count {
            let get_address = |list: Option<&[*mut c_void]>| list.map(|list| Address::from_ptr(list[index]));
            let pointers = ParamPointers {
                id: get_id(index),
                weights: get_address(weights).unwrap_or_default(),
                gradient: Address::from_ptr(grads[index]),
                low_precision_weights: get_address(low_precision_weights).unwrap_or_default(),
                delta: get_address(deltas).unwrap_or_default(),
            };
            let param = &self.plan.params[pointers.id];
            let arrays = state.split_off(..param.state.len()).unwrap_or_default();
            self.validator.add(param, pointers, arrays.iter().map(|&array| Address::from_ptr(array)))?;
        }
        Ok(())
    }
}
