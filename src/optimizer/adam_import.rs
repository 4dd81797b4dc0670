//! Converts the two moments of an Adam or AdamW optimizer to a parameter's state.

use std::marker::PhantomData;

use super::Optimizer;
use super::slices::Tensors;
use super::step::StepArgs;
use crate::dtype::{Dtype, Element};
use crate::error::{Result, ensure};
use crate::linalg::simd::Real;
use crate::memory::ensure_capacity;
use crate::options::{GroupOptions, Rule};
use crate::plan::{Param, ParamPlan, StateArray};
use crate::rules::adam_replay::{REPLAY_STEP_COUNT, compute_replayed_gradient, get_replay_scale};
use crate::tensor::{Axes, zip_axes};

/// The state of Adam for one parameter, as PyTorch and optax store it: without bias correction.
#[derive(Clone, Copy, Debug)]
pub struct AdamMoments<'a, E> {
    /// The running mean of the gradient, row-major in the parameter's shape.
    pub mean: &'a [E],
    /// The running mean of its square, likewise.
    pub variance: &'a [E],
    /// The number of steps that Adam has applied.
    pub step_count: u64,
    /// The β₁ and β₂ of those steps.
    pub betas: [f64; 2],
}

/// Validated moments with the factors that remove their bias.
struct Converter<'a, E, T> {
    moments: AdamMoments<'a, E>,
    corrections: [f64; 2],
    state_type: PhantomData<T>,
}

/// 1 − βᵗ.
fn compute_bias(beta: f64, step_count: u64) -> f64 {
    1.0 - beta.powf(step_count as f64)
}

fn allocate_zeroed<T: Clone + Default>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    ensure_capacity(&mut vector, len, "the converted moments")?;
    vector.resize(len, T::default());
    Ok(vector)
}

impl Optimizer {
    /// Replaces the state of parameter `id` by one that continues from Adam's `moments`, which are f32 or f64.
    ///
    /// Under `adamw` it is exact. Other rules get the same momentum and the same gradient scale; `sgd` and `stiefel`
    /// are rejected.
    pub fn import_adam_moments<E: Element + Into<f64>>(
        &mut self,
        id: usize,
        moments: AdamMoments<E>,
    ) -> Result<()> {
        ensure!(
            !self.options.has_caller_state,
            InvalidArgument,
            "with state=host the caller owns the state, so the import needs its arrays"
        );
        let arrays = self.convert_adam_moments(id, moments)?;
        self.state.extend_to(&self.plan, &*self.backend)?;
        // It waits for the device, and makes it read the step counts again.
        self.wait()?;
        let stats = self.backend.get_step_stats();
        self.backend.restore_counters(stats.applied_count, stats.skipped_count)?;
        for (bytes, index) in arrays.iter().zip(self.plan.params[id].arrays()) {
            let mut fill = |memory: &mut [u8]| {
                memory.copy_from_slice(bytes);
                Ok(())
            };
            // SAFETY: the array has that size, and no step is running.
            unsafe { self.backend.write(self.state.addresses[index], bytes.len(), &mut fill) }?;
        }
        Ok(())
    }

    /// The bytes of each of [`Self::state_arrays`] that [`Self::import_adam_moments`] would write.
    pub fn convert_adam_moments<E: Element + Into<f64>>(
        &self,
        id: usize,
        moments: AdamMoments<E>,
    ) -> Result<Vec<Vec<u8>>> {
        let param = self.get_param(id)?;
        let arrays = check_moments(param, &moments).and_then(|()| match param.param.dtype.compute_dtype() {
            Dtype::F64 => Converter::<E, f64>::new(moments).convert(self, param),
            _ => Converter::<E, f32>::new(moments).convert(self, param),
        });
        arrays.map_err(|cause| {
            cause.with_context(format_args!(
                "cannot import Adam's moments for parameter {:?}",
                param.param.name
            ))
        })
    }

    /// A CPU optimizer with the options of `param`'s group, and a row-major copy of it in the compute dtype.
    fn create_replay_optimizer(&self, param: &ParamPlan) -> Result<Self> {
        let registered = param.to_registered_param();
        let mut optimizer = Self::new(&format!(
            "{} threads={} seed={} clip_norm=0 nonfinite=error",
            self.options(registered.group)?,
            self.options.threads,
            self.options.seed
        ))?;
        optimizer.add_param(Param {
            dtype: registered.dtype.compute_dtype(),
            batch_dims: registered.batch_dims,
            row_dims: registered.row_dims,
            role: registered.role,
            ..Param::new(registered.name, &registered.shape)
        })?;
        assert_eq!(optimizer.plan.params[0].state, param.state);
        Ok(optimizer)
    }
}

fn check_moments<E: Copy + Into<f64>>(param: &ParamPlan, moments: &AdamMoments<E>) -> Result<()> {
    let rule = param.rule;
    ensure!(
        !matches!(rule, Rule::Sgd | Rule::Stiefel),
        Unsupported,
        "rule {rule} has no state that they determine"
    );
    ensure!(
        rule == Rule::AdamW || !param.param.is_shard(),
        Unsupported,
        "rule {rule} needs the whole matrix: convert it unsharded, and split each array along its split_axis"
    );
    for (name, beta) in ["beta1", "beta2"].into_iter().zip(moments.betas) {
        ensure!((0.0..1.0).contains(&beta), InvalidArgument, "{name} is {beta}; expected a number in [0, 1)");
    }
    let step_count = moments.step_count;
    ensure!(
        step_count <= i64::MAX as u64,
        InvalidArgument,
        "step_count is {step_count}; expected less than 2^63"
    );
    let limit = if param.param.dtype == Dtype::F64 { f64::MAX } else { f32::MAX.into() };
    for (name, elements, minimum) in [("mean", moments.mean, -limit), ("variance", moments.variance, 0.0)] {
        let (len, expected) = (elements.len(), param.elements());
        ensure!(len == expected, InvalidArgument, "{name} has {len} elements; expected {expected}");
        for (index, element) in elements.iter().map(|&element| element.into()).enumerate() {
            ensure!(
                (minimum..=limit).contains(&element),
                InvalidArgument,
                "element {index} of {name} is {element:e}; expected a number in [{minimum:e}, {limit:e}]"
            );
            ensure!(
                step_count > 0 || element == 0.0,
                InvalidArgument,
                "step_count is 0, but element {index} of {name} is {element:e}; expected 0"
            );
        }
    }
    Ok(())
}

impl<'a, E: Copy + Into<f64>, T: Real + Element + Default + bytemuck::NoUninit> Converter<'a, E, T> {
    fn new(moments: AdamMoments<'a, E>) -> Self {
        let corrections = moments.betas.map(|beta| compute_bias(beta, moments.step_count));
        Self { moments, corrections, state_type: PhantomData }
    }

    fn convert(&self, optimizer: &Optimizer, param: &ParamPlan) -> Result<Vec<Vec<u8>>> {
        let group = &optimizer.groups[param.param.group];
        if self.moments.step_count == 0 {
            param.state.iter().map(|array| allocate_zeroed(array.bytes())).collect()
        } else if param.rule == Rule::AdamW {
            self.copy_moments(param, [group.beta1, group.beta2])
        } else {
            self.replay_moments(optimizer.create_replay_optimizer(param)?, group)
        }
    }

    /// AdamW's own arrays. If `betas` are not the saved ones, the bias-corrected moments are preserved.
    fn copy_moments(&self, param: &ParamPlan, betas: [f64; 2]) -> Result<Vec<Vec<u8>>> {
        let AdamMoments { mean, variance, step_count, .. } = self.moments;
        let mut arrays = Vec::new();
        for (index, source) in [mean, variance].into_iter().enumerate() {
            let factor = compute_bias(betas[index], step_count) / self.corrections[index];
            arrays.push(Self::store_scaled(&param.state[index], source, factor)?);
        }
        arrays.push(bytemuck::cast_slice(&[step_count; 2]).to_vec());
        Ok(arrays)
    }

    fn store_scaled(array: &StateArray, row_major: &[E], factor: f64) -> Result<Vec<u8>> {
        let mut bytes = allocate_zeroed(array.bytes())?;
        let axes = Axes::new(zip_axes(&array.shape, &array.strides));
        for (index, &element) in row_major.iter().enumerate() {
            let scaled = T::from_f64(element.into() * factor);
            ensure!(scaled.is_finite(), InvalidArgument, "{} overflows {}", array.name, array.dtype);
            bytes[axes.offset(index) as usize * size_of::<T>()..][..size_of::<T>()]
                .copy_from_slice(bytemuck::bytes_of(&scaled));
        }
        Ok(bytes)
    }

    /// The state that `optimizer` has after the gradients of [`compute_replayed_gradient`].
    fn replay_moments(&self, mut optimizer: Optimizer, group: &GroupOptions) -> Result<Vec<Vec<u8>>> {
        let AdamMoments { mean, variance, .. } = self.moments;
        let mut weights = allocate_zeroed::<T>(mean.len())?;
        let mut gradients = [allocate_zeroed::<T>(mean.len())?, allocate_zeroed(mean.len())?];
        for (parity, gradient) in gradients.iter_mut().enumerate() {
            for ((element, &mean), &variance) in gradient.iter_mut().zip(mean).zip(variance) {
                let mean = mean.into() / self.corrections[0];
                let mean_square = variance.into() / self.corrections[1];
                *element = T::from_f64(compute_replayed_gradient(mean, mean_square, group.beta1, parity));
            }
        }
        for step in 1..=REPLAY_STEP_COUNT {
            let args = StepArgs {
                grad_multiplier: get_replay_scale(group.rule_config.rule, step),
                ..StepArgs::new(0.0)
            };
            optimizer.step([Tensors::new(&mut weights, &gradients[step % 2])], args)?;
        }
        let copy_array = |array: usize| {
            let source = optimizer.state_data(0, array).expect("a step has allocated the state");
            let mut bytes = allocate_zeroed(source.len())?;
            bytes.copy_from_slice(source);
            Ok(bytes)
        };
        (0..optimizer.plan.params[0].state.len()).map(copy_array).collect()
    }
}
