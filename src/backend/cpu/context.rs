//! The addresses and scalar inputs of one matrix during a step.

use std::mem::MaybeUninit;

use faer::MatMut;

use super::tensor::{TensorMatrix, UpdateTarget};

use super::task::{TaskScope, ThreadBuffers};
use crate::backend::{ParamPointers, StepContext};
use crate::ir::{Input, Program, Side, Storage, View, reductions};
use crate::linalg::rounding::StochasticRounding;
use crate::linalg::strided::{Strided, add_partials};
use crate::memory::Address;
use crate::options::{GroupOptions, Hyperparameters, RuleScalar};
use crate::parallel::partition::swap_if;
use crate::plan::{ParamPlan, StepCounts};
use crate::random::mix_key;

/// The temporary memory of one stage. It starts on a cache line.
pub type StageScratch<'a> = &'a mut [MaybeUninit<u8>];

/// A context has exclusive access to its state, scratch, reductions and update target. All of its
/// addresses are valid for the sizes in its program. The operations rely on both invariants.
pub struct MatrixContext<'a> {
    pub tasks: TaskScope,
    pub program: &'a Program,
    scratch_offsets: &'a [usize],
    pub scratch: Address,
    reductions: Address,
    pub gradient: TensorMatrix<'a>,
    pub hyperparameters: &'a Hyperparameters,
    /// Steps applied to the parameter, this one included.
    pub step_number: u64,
    /// `grad_multiplier` times the clipping factor.
    pub multiplier: f64,
    /// Whether the bases are refreshed on this step.
    pub should_refresh: bool,
    param: &'a ParamPlan,
    pub pointers: &'a ParamPointers,
    options: &'a GroupOptions,
    state: &'a [Address],
    /// The index of the matrix in its stack.
    pub index: usize,
    seed: u64,
}

/// One matrix's part of the arena.
pub struct MatrixBuffers<'a> {
    pub program: &'a Program,
    /// The byte offset of each array in `scratch`.
    pub scratch_offsets: &'a [usize],
    pub scratch: Address,
    pub reductions: Address,
    pub index: usize,
}

/// The address of a parameter's step counts.
pub fn get_counts_ptr(step: &StepContext, pointers: &ParamPointers) -> *mut StepCounts {
    step.state[step.param(pointers).arrays().end - 1].cast()
}

impl<'a> MatrixContext<'a> {
    /// # Safety
    /// The addresses in `step` must be valid, and no other context may exist for this matrix or scratch.
    pub unsafe fn new(
        step: &StepContext<'a>,
        pointers: &'a ParamPointers,
        slot: MatrixBuffers<'a>,
        tasks: TaskScope,
        clip_factor: f64,
    ) -> Self {
        let MatrixBuffers { program, scratch_offsets, scratch, reductions, index } = slot;
        let param = step.param(pointers);
        let options = &step.groups[param.param.group];
        let hyperparameters = &step.hyperparameters[param.param.group];
        // SAFETY: the state is valid, and counts are written only between phases.
        let StepCounts { calls, steps } = unsafe { *get_counts_ptr(step, pointers) };
        // SAFETY: this matrix owns the reductions. The flag is stale only in `norms::run`, which ignores it.
        let must_refresh = unsafe { *reductions.cast::<f64>().add(reductions::MUST_REFRESH) } != 0.0;
        let is_refresh_due = || {
            steps == 0 || must_refresh || program.refresh_schedule.is_due(calls.saturating_add(1), options)
        };
        let gradient = TensorMatrix::new(
            pointers.gradient,
            param.param.gradient_dtype(),
            &param.gradient,
            index,
            tasks.arch,
        );
        Self {
            tasks,
            scratch_offsets,
            program,
            scratch,
            reductions,
            gradient: gradient.expect("a step lists only parameters with a gradient"),
            hyperparameters,
            step_number: steps.saturating_add(1),
            multiplier: hyperparameters.grad_multiplier * clip_factor,
            should_refresh: step.refresh.unwrap_or_else(is_refresh_due),
            param,
            pointers,
            options,
            state: &step.state[param.arrays()],
            index,
            seed: step.options.seed,
        }
    }

    pub fn get_shape(&self) -> [usize; 2] {
        [self.program.matrix_shape.rows, self.program.matrix_shape.columns]
    }

    pub fn get_input(&self, input: Input) -> f64 {
        match input {
            Input::Lr => self.hyperparameters.lr,
            Input::Beta1 => self.hyperparameters.beta1,
            Input::Beta2 => self.hyperparameters.beta2,
            Input::Eps => self.hyperparameters.eps,
            Input::WeightDecay => self.hyperparameters.weight_decay,
            Input::Multiplier => self.multiplier,
            Input::Step => self.step_number as f64,
        }
    }

    /// The learning rate times an operation's `lr_scale`.
    pub fn get_scaled_lr(&self, lr_scale: Option<View>) -> f64 {
        // SAFETY: the verifier checked that it is an f64 scalar, which an earlier stage has written.
        self.hyperparameters.lr * lr_scale.map_or(1.0, |scale| unsafe { *self.get_vector::<f64>(&scale) })
    }

    pub fn get_rule_scalar(&self, scalar: RuleScalar) -> f64 {
        self.options.scalars[scalar as usize]
    }

    /// The index of the matrix in the unsharded stack.
    pub fn get_global_index(&self) -> u64 {
        (self.param.param.mesh.stack.map_or(0, |split| split.offset) + self.index) as u64
    }

    /// The key of one of the matrix's streams of random numbers. Stream 0 is for rounding.
    pub fn compute_random_key(&self, stream: u32, fresh: bool) -> u64 {
        let step = if fresh { self.step_number } else { 0 };
        [self.param.key, self.get_global_index(), stream.into(), step]
            .into_iter()
            .fold(mix_key(0, self.seed), mix_key)
    }

    pub fn get_destination(&self) -> UpdateTarget<'a> {
        let param = &self.param.param;
        let pointers = self.pointers;
        let matrix =
            |start, dtype, layout| TensorMatrix::new(start, dtype, layout, self.index, self.tasks.arch);
        let weights = matrix(pointers.weights, param.dtype, &self.param.weights);
        let delta = matrix(pointers.delta, param.dtype, &self.param.weights);
        let rounding = (delta.is_none() && param.dtype.size() == 2).then(|| {
            StochasticRounding::new(
                self.compute_random_key(0, true),
                self.param.first_weight,
                self.program.matrix_shape.get_split(Side::Columns).global_len,
            )
        });
        UpdateTarget {
            weights,
            target: delta.or(weights).expect("a step has weights or a delta"),
            is_delta: delta.is_some(),
            low_precision: param
                .copy_dtype
                .and_then(|dtype| matrix(pointers.low_precision_weights, dtype, &self.param.copy)),
            rounding,
        }
    }

    /// The address of the first element of `view`.
    #[inline]
    pub fn get_address(&self, view: &View) -> Address {
        let array = &self.program.arrays[view.array];
        let start = match array.storage {
            Storage::State(index) => self.state[index].add(self.index * array.bytes()),
            Storage::Scratch => self.scratch.add(self.scratch_offsets[view.array]),
            Storage::Reductions(offset) => self.reductions.add(offset * size_of::<f64>()),
        };
        start.add(view.offset * view.dtype.size())
    }

    #[inline]
    pub fn get_strided<T>(&self, view: &View) -> Strided<T> {
        assert_eq!(view.dtype.size(), size_of::<T>());
        Strided {
            start: self.get_address(view).cast(),
            row_stride: view.row_stride,
            column_stride: view.column_stride,
        }
    }

    /// The block of `view` that starts at `[row, column]`.
    ///
    /// # Safety
    /// The block must be in bounds. While the result is live, no element may be written through one alias and
    /// accessed through another.
    pub unsafe fn get_block<T>(
        &self,
        view: &View,
        [row, column]: [usize; 2],
        [rows, columns]: [usize; 2],
    ) -> MatMut<'_, T> {
        let start = self.get_strided::<T>(view).ptr_at(row, column);
        let strides = [view.row_stride as isize, view.column_stride as isize];
        // SAFETY: the block is inside an array of this context, and has no conflicting alias.
        unsafe { MatMut::from_raw_parts_mut(start, rows, columns, strides[0], strides[1]) }
    }

    /// # Safety
    /// The aliasing rule of [`Self::get_block`] applies.
    pub unsafe fn get_matrix<T>(&self, view: &View) -> MatMut<'_, T> {
        // SAFETY: the block is exactly `view`.
        unsafe { self.get_block(view, [0, 0], [view.rows.len, view.columns.len]) }
    }

    /// The elements of a contiguous vector.
    pub fn get_vector<T>(&self, view: &View) -> *mut T {
        assert_eq!(view.row_stride, 1);
        self.get_strided(view).start
    }

    /// Runs `task` for `0..count`, and stores the sum of its results, in task order, as the update's squared norm.
    pub fn run_update_tasks(
        &self,
        count: usize,
        scratch: StageScratch,
        task: impl Fn(usize, ThreadBuffers) -> f64 + Sync,
    ) {
        let sums = Address::from_ptr(scratch[..count * size_of::<f64>()].as_mut_ptr());
        let get_sum_ptr = |index| sums.add(index * size_of::<f64>()).cast::<f64>();
        self.tasks.for_each(count, |index, buffers| {
            let sum = task(index, buffers);
            // SAFETY: each task writes its own element of `scratch`.
            unsafe { *get_sum_ptr(index) = sum };
        });
        let total = self.get_reduction_ptr(reductions::UPDATE_SQUARED_NORM);
        // SAFETY: the tasks have finished, and this context owns its reductions.
        unsafe { add_partials(total, Strided::row_major(get_sum_ptr(0), 1), count, 1) };
    }

    /// The sums of squares of the gradient's rows and of its columns, or those of its transpose. They exist only if
    /// the program needs them.
    pub fn get_axis_sums(&self, is_transposed: bool) -> [*mut f64; 2] {
        swap_if(is_transposed, [0, self.get_shape()[0]])
            .map(|offset| self.get_reduction_ptr(reductions::ROW_AND_COLUMN_SUMS + offset))
    }

    /// The address of one of the matrix's reductions.
    pub fn get_reduction_ptr(&self, offset: usize) -> *mut f64 {
        self.reductions.add(offset * size_of::<f64>()).cast()
    }
}
