//! The passes that update moments and weights together, element by element.

use pulp::Simd;

use super::pass::{ElementwisePass, LoopBody};
use super::update::WeightWriter;
use crate::backend::cpu::context::{MatrixContext, StageScratch};
use crate::backend::cpu::task::CHUNK_LEN;
use crate::backend::cpu::tensor::get_tile_shape;
use crate::backend::cpu::tensor::panel::{DtypeConfig, Panel};
use crate::ir::{FusedUpdate, MatrixShape};
use crate::linalg::simd::{Real, SimdVector};
use crate::memory::Address;
use crate::options::Hyperparameters;
use crate::parallel::partition::{Partition, split_chunks};

fn partition_elements(matrix_shape: &MatrixShape) -> Partition {
    assert_eq!(matrix_shape.rows, 1);
    Partition::new(matrix_shape.columns, 1 << 17, 1024)
}

pub fn count_scratch_bytes(matrix_shape: &MatrixShape) -> usize {
    partition_elements(matrix_shape).task_count * size_of::<f64>()
}

pub fn run<T: Real>(context: &MatrixContext, op: &FusedUpdate, scratch: StageScratch) {
    let Hyperparameters { lr, beta1, beta2, eps, weight_decay, .. } = *context.hyperparameters;
    let step = context.step_number as f64;
    let get_start = |view| Address::from_ptr(context.get_strided::<T>(view).start);
    match *op {
        FusedUpdate::Adam { ref mean, ref variance, gradient_limit, lr_scale } => {
            let lr = context.get_scaled_lr(lr_scale);
            // Both bias corrections are folded into two scalars, which leaves one square root and one division.
            let sqrt_bias2 = (1.0 - beta2.powf(step)).sqrt();
            let adam = AdamMoments {
                mean: get_start(mean),
                variance: get_start(variance),
                gradient_weights: [1.0 - beta1, 1.0 - beta2].map(T::from_f64),
                beta2: T::from_f64(beta2),
                eps: T::from_f64(eps * sqrt_bias2).max(T::min_positive_value()),
                correction: T::from_f64(sqrt_bias2 / (1.0 - beta1.powf(step))),
            };
            update_elements(context, adam, gradient_limit, lr, lr * weight_decay, scratch)
        }
        FusedUpdate::Momentum { ref velocity, dampening, nesterov, limit } => {
            let is_undamped = context.step_number == 1 || beta1 == 0.0;
            let dampening = if is_undamped { 0.0 } else { context.get_rule_scalar(dampening) };
            let momentum = SgdMomentum {
                velocity: get_start(velocity),
                limit: T::from_f64(limit),
                decay: T::from_f64(weight_decay),
                beta: T::from_f64(beta1),
                gradient_weight: T::from_f64(1.0 - dampening),
                nesterov,
            };
            update_elements(context, momentum, limit, lr, 0.0, scratch)
        }
    }
}

/// The weights decay by the fraction `decay`, and the gradient is clamped to ±`limit`.
fn update_elements<T: Real>(
    context: &MatrixContext,
    moments: impl Moments<T>,
    limit: f64,
    lr: f64,
    decay: f64,
    scratch: StageScratch,
) {
    let partition = partition_elements(&context.program.matrix_shape);
    let destination = context.get_destination();
    let multiplier = T::from_f64(context.multiplier);
    let limit = T::from_f64(limit);
    context.run_update_tasks(partition.task_count, scratch, |task, buffers| {
        let memory = buffers.get_tile::<T>(2 * CHUNK_LEN);
        let mut squared_norm = 0.0;
        for chunk in split_chunks(partition.get_range(task), CHUNK_LEN) {
            let first = chunk.start;
            let tile = [0..1, chunk];
            // SAFETY: this task owns its range of the state and the weights, and a chunk fits a buffer.
            unsafe {
                let gradient = context.gradient.read(&tile, memory.add(CHUNK_LEN));
                let writer = WeightWriter::new(&destination, lr, decay, &tile, memory);
                let body = FusedStep { moments, first, gradient, writer, multiplier, limit };
                squared_norm += ElementwisePass::new(body, get_tile_shape(&tile)).finish(context.tasks.arch);
                destination.close_tile(&tile, memory);
            }
        }
        squared_norm
    });
}

#[derive(Clone, Copy)]
struct FusedStep<T, M> {
    moments: M,
    /// The index of the chunk's first element.
    first: usize,
    gradient: Panel,
    writer: WeightWriter<T>,
    multiplier: T,
    limit: T,
}

impl<T: Real, M: Moments<T>> LoopBody<T> for FusedStep<T, M> {
    /// The caller's tensors are often in small pages, at whose ends the processor's own prefetching stops.
    const PREFETCH_DISTANCE: [usize; 2] = [0, CHUNK_LEN];

    #[inline(always)]
    fn get_inputs(&self) -> [Option<Panel>; 2] {
        [Some(self.gradient), Some(self.writer.panels.source)]
    }

    #[inline(always)]
    unsafe fn process_vector<S: Simd>(&self, simd: S, column: usize) -> SimdVector<T, S> {
        // SAFETY: the vector at `column` is in bounds for every operand.
        unsafe {
            let gradient = (self.gradient.load(simd, 0, column) * SimdVector::splat(simd, self.multiplier))
                .clamp_abs(self.limit);
            let weights = self.writer.panels.source.load(simd, 0, column);
            let update = self.moments.update_moments(self.first + column, gradient, weights);
            self.writer.store(column, weights, update);
            update
        }
    }

    fn matches_config(&self, config: DtypeConfig) -> bool {
        self.writer.panels.matches_config(config) && self.gradient.dtype == config.gradient
    }

    #[inline(always)]
    fn specialize(&self, config: DtypeConfig) -> Self {
        Self {
            gradient: Panel { dtype: config.gradient, ..self.gradient },
            writer: self.writer.specialize(config),
            ..*self
        }
    }
}

trait Moments<T: Real>: Copy + Sync {
    /// Updates a vector of the moments, from index `offset`, and returns the direction of the step.
    ///
    /// # Safety
    /// The vector at `offset` must be in bounds, and no other task may access it.
    unsafe fn update_moments<S: Simd>(
        &self,
        offset: usize,
        gradient: SimdVector<T, S>,
        weights: SimdVector<T, S>,
    ) -> SimdVector<T, S>;
}

#[derive(Clone, Copy)]
struct AdamMoments<T> {
    mean: Address,
    variance: Address,
    /// 1 − β₁ and 1 − β₂.
    gradient_weights: [T; 2],
    beta2: T,
    eps: T,
    correction: T,
}

impl<T: Real> Moments<T> for AdamMoments<T> {
    #[inline(always)]
    unsafe fn update_moments<S: Simd>(
        &self,
        offset: usize,
        gradient: SimdVector<T, S>,
        _: SimdVector<T, S>,
    ) -> SimdVector<T, S> {
        let simd = gradient.simd();
        // SAFETY: the vector at `offset` is in bounds, and this task owns it.
        unsafe {
            let mean_ptr = self.mean.cast::<T>().add(offset);
            let variance_ptr = self.variance.cast::<T>().add(offset);
            let mean = SimdVector::load(simd, mean_ptr);
            let variance = SimdVector::load(simd, variance_ptr);
            let mean = (gradient - mean).mul_add(SimdVector::splat(simd, self.gradient_weights[0]), mean);
            let variance = (gradient * SimdVector::splat(simd, self.gradient_weights[1]))
                .mul_add(gradient, variance * SimdVector::splat(simd, self.beta2));
            mean.store(mean_ptr);
            variance.store(variance_ptr);
            mean * SimdVector::splat(simd, self.correction)
                / (variance.sqrt() + SimdVector::splat(simd, self.eps))
        }
    }
}

#[derive(Clone, Copy)]
struct SgdMomentum<T> {
    velocity: Address,
    limit: T,
    decay: T,
    beta: T,
    /// 1 − dampening.
    gradient_weight: T,
    nesterov: bool,
}

impl<T: Real> Moments<T> for SgdMomentum<T> {
    #[inline(always)]
    unsafe fn update_moments<S: Simd>(
        &self,
        offset: usize,
        gradient: SimdVector<T, S>,
        weights: SimdVector<T, S>,
    ) -> SimdVector<T, S> {
        let simd = gradient.simd();
        let gradient = weights.mul_add(SimdVector::splat(simd, self.decay), gradient);
        let beta = SimdVector::splat(simd, self.beta);
        // SAFETY: the vector at `offset` is in bounds, and this task owns it.
        unsafe {
            let velocity = SimdVector::load(simd, self.velocity.cast::<T>().add(offset)) * beta;
            let velocity = gradient
                .mul_add(SimdVector::splat(simd, self.gradient_weight), velocity)
                .clamp_abs(self.limit);
            velocity.store(self.velocity.cast::<T>().add(offset));
            if self.nesterov { velocity.mul_add(beta, gradient) } else { velocity }
        }
    }
}
