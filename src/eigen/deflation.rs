//! Finds leading eigenvectors of a function B of the caller's matrix: its shifted inverse, or its Gram matrix.
//!
//! The eigenvalues of B span a far wider range than the caller's, and Lanczos has errors of ε‖B‖. So it runs in stages.
//! A stage *locks* the leading vectors that it can resolve, and the next one runs on PBP, where P projects those out.

use std::ops::Range;
use std::time::Duration;

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::context::SolveContext;
use super::matrix::Scalar;
use super::method;
use super::operand::OperandSource;
use super::operator::Operator;
use super::output::{Output, Progress, Work};
use super::panels::WIDTH;
use super::problem::{Problem, RESIDUAL_FLOOR, StopReason, Transform};
use super::reporter::Reporter;
use crate::error::Result;
use crate::linalg::dense;
use crate::linalg::simd::{Real, vectorize};
use crate::memory::{allocate_filled, ensure_capacity};
use crate::options::eigen::{EigenOptions, Which};
use crate::parallel::in_standard_mode;
use crate::parallel::partition::split_chunks;
use crate::random::{mix_key, sample_gaussian};

/// The fraction of a residual limit that a stage aims at. The rest is for the final extraction.
const TARGET_FRACTION: f64 = 0.5;
/// A stage resolves at least the eigenvalues within this factor of its largest.
const MIN_RESOLVED_RANGE: f64 = 4.0;
/// In the first passes of a stage, the Ritz values may not yet show the leading eigenvalues.
const MIN_PASSES_BEFORE_LOCK: u64 = 3;
/// A standard normal vector's component along an eigenvector is rarely below this.
const MIN_COMPONENT: f64 = 0.01;

pub struct StagedProblem<'a> {
    pub context: SolveContext<'a>,
    pub order: usize,
    pub k: usize,
    pub options: EigenOptions,
    /// See [`Transform::cost`].
    pub cost: Option<f64>,
    /// The residual under B that meets the caller's tolerance. Its arguments are an eigenvalue of B, ‖B‖, and the floor
    /// of the caller's residuals in units of ε‖A‖.
    pub get_limit: &'a dyn Fn(f64, f64, f64) -> f64,
    /// The magnitude from which an eigenvalue of B is expected to be far above the others, as for a singular shift.
    pub min_dominant_value: Option<f64>,
}

pub struct StagedSolution {
    /// The leading vector first.
    pub vectors: Mat<f64>,
    pub stop_reason: StopReason,
    pub work: Work,
}

/// `multiply(x, y, column_count)` sets y to B x, for row-major blocks.
pub type BlockMultiply<'a, T> = dyn FnMut(&[T], &mut [T], usize) -> Result<()> + 'a;

/// block ← block − L Lᵀ block, for a row-major block.
fn project_out<T: Real>(locked: MatRef<T>, block: &mut [T]) {
    let column_count = block.len() / locked.nrows();
    let block = MatMut::from_row_major_slice_mut(block, locked.nrows(), column_count);
    let mut components = Mat::zeros(locked.ncols(), column_count);
    matmul(&mut components, Accum::Replace, locked.transpose(), &block, T::from_f64(1.0), Par::Seq);
    matmul(
        block.transpose_mut(),
        Accum::Add,
        components.transpose(),
        locked.transpose(),
        T::from_f64(-1.0),
        Par::Seq,
    );
}

fn allocate_elements<T: Real>(len: usize) -> Result<Vec<T>> {
    allocate_filled(len, T::from_f64(0.0), "the eigensolver's vectors")
}

pub fn compute_dot<T: Real>(left: &[T], right: &[T]) -> f64 {
    left.iter().zip(right).map(|(a, b)| a.as_f64() * b.as_f64()).sum()
}

/// Makes `vector` orthogonal to `locked`, and of unit length unless it is zero. Returns the norm that it divided by.
fn orthonormalise<T: Real>(locked: MatRef<T>, vector: &mut [T]) -> f64 {
    // Twice, because one projection leaves rounding errors of the size of the components.
    (0..2).for_each(|_| project_out(locked, vector));
    let norm = compute_dot(vector, vector).sqrt();
    if norm > 0.0 {
        vector.iter_mut().for_each(|x| *x = T::from_f64(x.as_f64() / norm));
    }
    norm
}

/// Locks the leading vectors for as long as each converges in one step of the power method, and has an eigenvalue of at
/// least `min_value`. That takes two products for each, whatever its multiplicity.
fn lock_dominant<T: Real>(
    staged: &StagedProblem,
    min_value: f64,
    vectors: &mut [T],
    locked: &mut Progress,
    multiply: &mut BlockMultiply<T>,
    report: &mut dyn FnMut(Progress) -> bool,
) -> Result<()> {
    let StagedProblem { order, k, options, .. } = *staged;
    let mut iterate = allocate_elements::<T>(order)?;
    for index in 0..k {
        let (previous, rest) = vectors.split_at_mut(index * order);
        let previous = MatRef::from_column_major_slice(previous, order, index);
        let vector = &mut rest[..order];
        let mut apply = |x: &[T], y: &mut [T]| {
            locked.work.passes += 1;
            locked.work.products += 1;
            multiply(x, y, 1).map(|()| orthonormalise(previous, y))
        };
        let key = mix_key(mix_key(options.seed, u64::MAX), index as u64);
        vectorize!(staged.context.arch, |_| {
            for (row, x) in vector.iter_mut().enumerate() {
                *x = T::from_f32(sample_gaussian(key, row as u32));
            }
        });
        project_out(previous, vector);
        if apply(vector, &mut iterate)? < MIN_COMPONENT * min_value {
            break;
        }
        let norm = apply(&iterate, vector)?;
        let cosine = compute_dot(&iterate, vector);
        let value = norm * cosine;
        let residual = norm * (1.0 - cosine * cosine).abs().sqrt();
        let sort_key = match options.which {
            Which::Largest => value,
            Which::Smallest => -value,
            Which::Magnitude => value.abs(),
        };
        let has_converged = residual <= TARGET_FRACTION * (staged.get_limit)(value, norm, RESIDUAL_FLOOR);
        if !has_converged || sort_key < min_value {
            break;
        }
        locked.values.push(value);
        locked.residuals.push(residual);
        locked.work.converged += 1;
        let mut progress = Progress {
            values: locked.values.clone(),
            residuals: locked.residuals.clone(),
            work: locked.work,
        };
        progress.values.resize(k, value);
        progress.residuals.resize(k, f64::INFINITY);
        if !report(progress) {
            break;
        }
    }
    Ok(())
}

/// Multiplies the vectors `indices` by B, and makes them orthonormal to all before them. An error δ in a locked vector
/// with the eigenvalue θ perturbs the next stage by θδ², and the product damps δ along the smaller eigenvalues.
fn purify<T: Real>(
    vectors: &mut [T],
    order: usize,
    indices: Range<usize>,
    block_size: usize,
    multiply: &mut BlockMultiply<T>,
) -> Result<()> {
    let mut blocks = allocate_elements::<T>(2 * order * block_size)?;
    let (x, y) = blocks.split_at_mut(order * block_size);
    for (lane, index) in indices.clone().enumerate() {
        (0..order).for_each(|row| x[row * block_size + lane] = vectors[index * order + row]);
    }
    multiply(x, y, block_size)?;
    for (lane, index) in indices.enumerate() {
        let (previous, rest) = vectors.split_at_mut(index * order);
        let image = &mut x[..order];
        (0..order).for_each(|row| image[row] = y[row * block_size + lane]);
        if orthonormalise(MatRef::from_column_major_slice(previous, order, index), image) > 0.0 {
            rest[..order].copy_from_slice(image);
        }
    }
    Ok(())
}

/// `report` receives estimates of B's pairs, and returns whether to continue.
pub fn solve<T: Real + Scalar>(
    staged: &StagedProblem,
    multiply: &mut BlockMultiply<T>,
    report: &mut dyn FnMut(Progress) -> bool,
) -> Result<StagedSolution> {
    let StagedProblem { order, k, options, cost, .. } = *staged;
    let dtype = <T as Real>::DTYPE;
    // The closures below are the library's own, so they run in its floating-point mode.
    let context = SolveContext { caller_mode: in_standard_mode(|mode| mode), ..staged.context };
    let mut vectors = allocate_elements::<T>(order * k)?;
    let mut locked = Progress { values: Vec::new(), residuals: Vec::new(), work: Work::default() };
    // Blocks find such eigenvalues in a short first stage.
    if let Some(min_value) = staged.min_dominant_value
        && options.block_size == Some(1)
        && options.max_passes.is_none()
    {
        lock_dominant(staged, min_value, &mut vectors, &mut locked, multiply, report)?;
    }
    let stop_reason = loop {
        let locked_count = locked.values.len();
        if locked_count == k {
            break StopReason::Converged;
        }
        let (locked_vectors, stage_vectors) = vectors.split_at_mut(order * locked_count);
        let locked_vectors = MatRef::from_column_major_slice(locked_vectors, order, locked_count);
        let locked_norm = locked.values.first().map_or(0.0, |value| value.abs());
        let get_target = |value: f64, norm: f64| {
            TARGET_FRACTION * (staged.get_limit)(value, norm.max(locked_norm), RESIDUAL_FLOOR)
        };
        let max_passes = options.max_passes.map(|passes| passes.saturating_sub(locked.work.passes).max(1));
        let seed = mix_key(options.seed, locked_count as u64);
        let source = OperandSource::Callback { column_major: false };
        let options = EigenOptions { max_passes, seed, sigma: None, ..options };
        let problem = Problem {
            transform: Some(Transform { cost, get_limit: &get_target }),
            ..Problem::new(source, order, k - locked_count, dtype, options)
        };
        let get_floor = |values: &[f64]| RESIDUAL_FLOOR * dtype.epsilon() * values[0].abs();
        let count_resolvable = |values: &[f64]| {
            let norm = values[0].abs();
            let is_resolvable = |value: &&f64| {
                let limit = (staged.get_limit)(**value, norm.max(locked_norm), problem.get_stalled_floor());
                MIN_RESOLVED_RANGE * value.abs() >= norm || get_floor(values) <= TARGET_FRACTION * limit
            };
            values.iter().take_while(is_resolvable).count().max(1)
        };
        let append_to_locked = |stage: &Progress| Progress {
            values: [&locked.values[..], &stage.values].concat(),
            residuals: [&locked.residuals[..], &stage.residuals].concat(),
            work: Work {
                passes: locked.work.passes + stage.work.passes,
                products: locked.work.products + stage.work.products,
                converged: locked_count as u64 + stage.work.converged,
            },
        };

        let mut projected = Vec::new();
        let mut multiply_deflated = |x: &[u8], y: &mut [u8], column_count: usize| {
            let x: &[T] = bytemuck::cast_slice(x);
            let y: &mut [T] = bytemuck::cast_slice_mut(y);
            if locked_count == 0 {
                return multiply(x, y, column_count);
            }
            projected.clear();
            ensure_capacity(&mut projected, x.len(), "the eigensolver's vectors")?;
            projected.extend_from_slice(x);
            project_out(locked_vectors, &mut projected);
            multiply(&projected, y, column_count)?;
            project_out(locked_vectors, y);
            Ok(())
        };
        let mut is_cancelled = false;
        let mut early_lock_count = None;
        // A stage that cannot resolve every pair ends once its leading ones have converged. A block has enough copies
        // of those to rank one panel of them.
        let mut monitor = |stage: &Progress| {
            is_cancelled = !report(append_to_locked(stage));
            let resolvable_count = count_resolvable(&stage.values);
            let lock_count = resolvable_count.min(WIDTH);
            let has_converged =
                stage.values.iter().zip(&stage.residuals).take(lock_count).all(|(&value, &residual)| {
                    residual <= get_target(value, stage.values[0].abs()).max(get_floor(&stage.values))
                });
            let has_blocks =
                stage.work.products > stage.work.passes && stage.work.passes >= MIN_PASSES_BEFORE_LOCK;
            early_lock_count =
                (has_blocks && has_converged && resolvable_count < problem.k).then_some(lock_count);
            !is_cancelled && early_lock_count.is_none()
        };
        let mut values = vec![0.0; problem.k];
        let mut residuals = vec![0.0; problem.k];
        let mut output = Output::new(&mut values).with_residuals(&mut residuals).with_columns(stage_vectors);
        let reporter = Reporter::new(Some(&mut monitor), Duration::ZERO, context.caller_mode);
        let mut operator = Operator::new(context, Some(&mut multiply_deflated), reporter, &problem)?;
        let stop_reason = method::solve(&mut operator, &problem, &mut output)?;
        drop(operator);

        let work = output.work;
        let lock_count = locked_count + early_lock_count.unwrap_or_else(|| count_resolvable(&values));
        locked = append_to_locked(&Progress { values, residuals, work });
        if is_cancelled || stop_reason == StopReason::OutOfPasses || lock_count == k {
            break stop_reason;
        }
        locked.values.truncate(lock_count);
        locked.residuals.truncate(lock_count);
        let block_size = if work.products > work.passes { WIDTH } else { 1 };
        for indices in split_chunks(locked_count..lock_count, block_size) {
            purify(&mut vectors, order, indices, block_size, multiply)?;
            locked.work.passes += 1;
            locked.work.products += block_size as u64;
        }
    };
    let vectors = dense::from_fn(order, k, |row, column| vectors[order * column + row].as_f64())?;
    Ok(StagedSolution { vectors, stop_reason, work: locked.work })
}
