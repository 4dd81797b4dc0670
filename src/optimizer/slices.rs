//! Steps over Rust slices, whose types and lengths are checked against the parameters.

use std::marker::PhantomData;

use super::Optimizer;
use super::step::{Outcome, Phases, StepArgs, Sums};
use crate::backend::ParamPointers;
use crate::dtype::{Dtype, Element};
use crate::error::{Result, ensure};
use crate::memory::Address;
use crate::options::Device;
use crate::plan::ParamPlan;
use crate::tensor::Layout;

#[derive(Clone, Copy, Debug)]
pub(super) struct Slice {
    pub start: Address,
    pub len: usize,
    pub dtype: Dtype,
}

impl Slice {
    fn new<E: Element>(elements: *const [E]) -> Option<Self> {
        Some(Self { start: Address(elements.cast_mut().cast()), len: elements.len(), dtype: E::DTYPE })
    }
}

/// One parameter's memory for one step.
///
/// Each slice runs exactly from the tensor's lowest element to its highest.
#[derive(Debug, Default)]
pub struct Tensors<'a> {
    pub(super) weights: Option<Slice>,
    pub(super) gradient: Option<Slice>,
    pub(super) low_precision_weights: Option<Slice>,
    pub(super) delta: Option<Slice>,
    pub(super) state: &'a mut [&'a mut [u8]],
    pub(super) borrows: PhantomData<&'a mut [u8]>,
}

impl<'a> Tensors<'a> {
    /// Weights to update in place, and their gradient.
    pub fn new<W: Element, G: Element>(weights: &'a mut [W], gradient: &'a [G]) -> Self {
        Self { weights: Slice::new(&raw mut *weights), gradient: Slice::new(gradient), ..Self::default() }
    }

    /// No gradient: the step leaves this parameter unchanged, and applies no decay.
    pub fn skip() -> Self {
        Self::default()
    }

    /// A gradient alone, for [`Optimizer::compute_grad_norm`].
    pub fn from_gradient<G: Element>(gradient: &'a [G]) -> Self {
        Self { gradient: Slice::new(gradient), ..Self::default() }
    }

    /// A buffer that receives the weight delta. The weights are only read, and only decay needs them.
    pub fn change<W: Element, G: Element>(
        delta: &'a mut [W],
        weights: Option<&'a [W]>,
        gradient: &'a [G],
    ) -> Self {
        let weights = weights.and_then(|weights| Slice::new(weights));
        Self {
            weights,
            gradient: Slice::new(gradient),
            delta: Slice::new(&raw mut *delta),
            ..Self::default()
        }
    }

    /// The low-precision weights of a parameter that was registered with a `copy_dtype`.
    pub fn with_copy<C: Element>(self, low_precision_weights: &'a mut [C]) -> Self {
        Self { low_precision_weights: Slice::new(&raw mut *low_precision_weights), ..self }
    }

    /// With `state=host`: the bytes of each of [`Optimizer::state_arrays`], aligned for its type.
    pub fn with_state(self, state: &'a mut [&'a mut [u8]]) -> Self {
        Self { state, ..self }
    }

    /// `state_bytes` has the length of each state array that comes with these tensors.
    pub(super) fn get_pointers(
        &self,
        id: usize,
        param: &ParamPlan,
        has_caller_state: bool,
        state_bytes: impl Iterator<Item = usize> + Clone,
    ) -> Result<ParamPointers> {
        let name = &param.param.name;
        let get_address = |slice: Option<Slice>, label: &str, expected: Dtype, layout: &Layout| {
            let Some(Slice { start, len, dtype }) = slice else { return Ok(Address::default()) };
            let expected_len = layout.extent.len();
            ensure!(
                (len, dtype) == (expected_len, expected),
                InvalidArgument,
                "parameter {name:?} needs {expected_len} elements of {expected} for its {label}, not {len} of {dtype}"
            );
            Ok(start.offset(-layout.extent.start * dtype.size() as isize))
        };
        if self.gradient.is_some() {
            let expected = param.state.iter().filter(|_| has_caller_state).map(|array| array.bytes());
            ensure!(
                state_bytes.clone().eq(expected.clone()),
                InvalidArgument,
                "parameter {name:?} takes state arrays of {:?} bytes from the caller, not {:?}",
                expected.collect::<Vec<_>>(),
                state_bytes.collect::<Vec<_>>()
            );
        }
        let copy_dtype = param
            .param
            .copy_dtype
            .or(self.low_precision_weights.map(|slice| slice.dtype))
            .unwrap_or_default();
        Ok(ParamPointers {
            id,
            weights: get_address(self.weights, "weights", param.param.dtype, &param.weights)?,
            gradient: get_address(self.gradient, "gradient", param.param.gradient_dtype(), &param.gradient)?,
            low_precision_weights: get_address(self.low_precision_weights, "copy", copy_dtype, &param.copy)?,
            delta: get_address(self.delta, "change", param.param.dtype, &param.weights)?,
        })
    }
}

impl Optimizer {
    /// Takes a step, given the tensors of every parameter in the order of their ids. It updates all of them or none.
    pub fn step<'a, I>(&mut self, tensors: I, args: StepArgs) -> Result<Outcome>
    where
        I: IntoIterator<Item = Tensors<'a>, IntoIter: ExactSizeIterator>,
    {
        self.run_slices(tensors.into_iter().enumerate(), false, args, Phases::All)?;
        Ok(self.outcome())
    }

    /// Takes a step for some parameters, each given with its id. It cannot be used with `clip_norm`.
    pub fn step_some<'a, I>(&mut self, tensors: I, args: StepArgs) -> Result<Outcome>
    where
        I: IntoIterator<Item = (usize, Tensors<'a>), IntoIter: ExactSizeIterator>,
    {
        self.run_slices(tensors.into_iter(), true, args, Phases::All)?;
        Ok(self.outcome())
    }

    pub(super) fn run_slices<'a>(
        &mut self,
        entries: impl ExactSizeIterator<Item = (usize, Tensors<'a>)>,
        is_partial: bool,
        mut args: StepArgs,
        phases: Phases,
    ) -> Result<Option<f64>> {
        ensure!(
            self.options.device == Device::Cpu,
            Unsupported,
            "slices are in host memory; with device=cuda, call step_cuda"
        );
        self.begin_step(entries.len(), is_partial, phases)?;
        for (id, tensors) in entries {
            let state_bytes = tensors.state.iter().map(|bytes| bytes.len());
            let pointers =
                tensors.get_pointers(id, self.get_param(id)?, self.options.has_caller_state, state_bytes)?;
            let state = tensors.state.iter_mut().map(|bytes| Address(bytes.as_mut_ptr()));
            self.validator.add(&self.plan.params[id], pointers, state)?;
        }
        let mut all_reduce = self.take_all_reduce(&mut args)?.map(|mut all_reduce| {
            move |data: *mut u8, len: usize, dtype: Dtype, mesh_axes| {
                // SAFETY: the CPU backend passes `len` numbers of this type, and waits for the call to return.
                let sums = unsafe {
                    match dtype {
                        Dtype::F64 => Sums::F64(std::slice::from_raw_parts_mut(data.cast(), len)),
                        _ => Sums::F32(std::slice::from_raw_parts_mut(data.cast(), len)),
                    }
                };
                all_reduce(sums, mesh_axes)
            }
        });
        // SAFETY: every slice has its layout's type and extent, and stays borrowed for `'a`.
        unsafe { self.finish_step(&args, all_reduce.as_mut().map(|sum| sum as _)) }
    }
}
