//! The truncated singular value decomposition.
//!
//! With G the matrix or its transpose, whichever is not wide, Lanczos finds the leading eigenvectors V of GᵀG. It runs
//! in [stages](super::deflation), so the square does not cost the small singular values their accuracy. The SVD of
//! G V then gives the singular values and both sets of vectors.

mod products;

use faer::{Mat, MatMut, MatRef};

use super::context::{SolveContext, with_context};
use super::deflation::{self, StagedProblem, compute_dot};
use super::matrix::{Scalar, check_dimension};
use super::operand::{Operand, OperandSource};
use super::operator::{ROW_COST, create_nonfinite_error};
use super::output::{Output, Progress, VectorsMut, Work};
use super::panels::WIDTH;
use super::problem::{Problem, StopReason};
use super::reporter::Reporter;
use super::solve::Extras;
use crate::error::{Result, ensure, error};
use crate::linalg::dense::{self, QrFactors, SingularTriplets};
use crate::linalg::simd::{Real, with_real};
use crate::memory::allocate_filled;
use crate::options::eigen::{EigenOptions, SVDS};
use crate::parallel::partition::{split_chunks, swap_if};
use products::Products;

/// Arrays that receive the k largest singular values of an m × n matrix, in descending order, and their vectors.
pub struct SingularOutput<'a> {
    /// The values, the residuals max(‖Av − σu‖, ‖Aᵀu − σv‖), the work, and as its vectors the m × k matrix U.
    pub left: Output<'a>,
    pub(crate) right_vectors: Option<VectorsMut<'a>>,
}

impl<'a> SingularOutput<'a> {
    /// Requests what `left` has arrays for.
    pub fn new(left: Output<'a>) -> Self {
        Self { left, right_vectors: None }
    }

    /// Also requests the right singular vectors, one after another: the row-major k × n matrix Vᵀ.
    pub fn with_right_vectors<T: Scalar>(self, vectors: &'a mut [T]) -> Self {
        Self { right_vectors: Some(VectorsMut::new(vectors, true)), ..self }
    }
}

/// Fails unless a matrix of this shape has `k` singular values.
pub(crate) fn check_triplet_count(k: usize, shape: [usize; 2]) -> Result<()> {
    shape.into_iter().try_for_each(check_dimension)?;
    let [row_count, column_count] = shape;
    let max_count = row_count.min(column_count);
    ensure!(
        (1..=max_count).contains(&k),
        InvalidArgument,
        "k, the number of singular values, is {k}; expected 1 to {max_count} for the shape ({row_count}, {column_count})"
    );
    Ok(())
}

/// Finds as many of the largest singular values as `output` has capacity for, and their vectors.
///
/// The errors `NotConverged` and `Cancelled` fill `output` with the current estimates. Other errors leave it unchanged.
pub fn svds<'a>(operand: impl Into<Operand<'a>>, options: &str, output: &mut SingularOutput) -> Result<()> {
    svds_with(operand.into(), options, Extras::default(), output)
}

/// Like [`svds`], with a progress callback.
pub fn svds_with(operand: Operand, options: &str, extras: Extras, output: &mut SingularOutput) -> Result<()> {
    let options = EigenOptions::parse(options, SVDS)?;
    let [row_count, column_count] = operand.shape;
    let k = output.left.values.len();
    check_triplet_count(k, operand.shape)?;
    output.left.check(row_count)?;
    output
        .right_vectors
        .iter()
        .try_for_each(|vectors| vectors.check_len("right_vectors", column_count * k))?;
    ensure!(extras.start.is_none(), Unsupported, "svds takes no warm start");
    let problem = Problem::new(operand.source, row_count.min(column_count), k, operand.dtype(), options);
    let element_count = operand.source.count_elements(problem.order) + 8 * problem.order * k;
    with_context(options.threads, element_count, |context| {
        let progress = extras.progress.map(|progress| progress as &mut dyn FnMut(&Progress) -> bool);
        let reporter = Reporter::new(progress, extras.progress_interval, context.caller_mode);
        with_real!(problem.dtype, solve(context, operand, &problem, reporter, output))?
            .into_result(&problem, &output.left)
    })
}

/// G, multiplied by a power of two that keeps GᵀG within the range of `T`.
struct TallMatrix<'a, T> {
    products: Products<'a>,
    source: OperandSource<'a>,
    /// Whether G is the transpose of the caller's matrix.
    is_transposed: bool,
    shape: [usize; 2],
    /// The first product sets it.
    scale: Option<f64>,
    /// A panel of G's height.
    intermediate: Vec<T>,
}

impl<T: Real> TallMatrix<'_, T> {
    /// y ← G x, or Gᵀx if `transposed`.
    fn multiply(&mut self, transposed: bool, x: &[T], y: &mut [T], column_count: usize) -> Result<()> {
        self.products.multiply(transposed != self.is_transposed, x, y, column_count)?;
        let scale = match self.scale {
            Some(scale) => scale,
            None => {
                let max_abs = f64::from_bits(y.iter().map(|y| y.as_f64().abs().to_bits()).fold(0, u64::max));
                if !max_abs.is_finite() {
                    let OperandSource::Stored(matrix) = self.source else {
                        return Err(create_nonfinite_error());
                    };
                    return Err(error!(NonFinite, "{}", matrix.describe_nonfinite()));
                }
                *self.scale.insert(dense::floor_power_of_two(max_abs).recip())
            }
        };
        y.iter_mut().for_each(|y| *y *= T::from_f64(scale));
        Ok(())
    }

    /// y ← GᵀG x.
    fn multiply_gram(&mut self, x: &[T], y: &mut [T], column_count: usize) -> Result<()> {
        let is_first = self.scale.is_none();
        let mut intermediate = std::mem::take(&mut self.intermediate);
        let image = &mut intermediate[..self.shape[0] * column_count];
        self.multiply(false, x, image, column_count)?;
        self.multiply(true, image, y, column_count)?;
        if is_first && matches!(self.source, OperandSource::Callback { .. }) {
            let [actual, expected] = [compute_dot(x, y), compute_dot(image, image)];
            ensure!(
                !actual.is_finite() || (actual - expected).abs() <= 0.1 * expected,
                InvalidArgument,
                "the operator's transposed product does not match its product: x'(A'(A x)) is {:.2} times |A x|^2",
                actual / expected
            );
        }
        self.intermediate = intermediate;
        Ok(())
    }

    /// G · vectors, or Gᵀ · vectors if `transposed`, in blocks of `block_size` columns.
    fn multiply_columns(
        &mut self,
        transposed: bool,
        vectors: MatRef<f64>,
        block_size: usize,
    ) -> Result<Mat<f64>> {
        let [height, depth] = swap_if(transposed, self.shape);
        let mut product = dense::zeros(height, vectors.ncols())?;
        let mut blocks =
            allocate_filled((depth + height) * block_size, T::from_f64(0.0), "a block of vectors")?;
        let (x, y) = blocks.split_at_mut(depth * block_size);
        for columns in split_chunks(0..vectors.ncols(), block_size) {
            let input = MatMut::from_row_major_slice_mut(x, depth, block_size).get_mut(.., ..columns.len());
            faer::zip!(input, vectors.get(.., columns.clone()))
                .for_each(|faer::unzip!(x, entry)| *x = T::from_f64(*entry));
            self.multiply(transposed, x, y, block_size)?;
            let output = MatRef::from_row_major_slice(y, height, block_size).get(.., ..columns.len());
            faer::zip!(product.get_mut(.., columns), output)
                .for_each(|faer::unzip!(entry, y)| *entry = y.as_f64());
        }
        if product.is_all_finite() { Ok(product) } else { Err(create_nonfinite_error()) }
    }
}

fn solve<'a, T: Real + Scalar>(
    context: SolveContext<'a>,
    operand: Operand<'a>,
    problem: &Problem,
    mut reporter: Reporter,
    output: &mut SingularOutput,
) -> Result<StopReason> {
    let Problem { order, k, tol, options, .. } = *problem;
    let is_transposed = operand.shape[0] < operand.shape[1];
    let shape = swap_if(is_transposed, operand.shape);
    let source = operand.source;
    let cost = match source {
        OperandSource::Stored(matrix) => {
            Some((2 * matrix.entry_count() + ROW_COST * (shape[0] + order)) as f64 / order as f64)
        }
        OperandSource::Callback { .. } => None,
    };
    let mut tall = TallMatrix {
        products: Products::new::<T>(context, operand)?,
        source,
        is_transposed,
        shape,
        scale: None,
        intermediate: allocate_filled(shape[0] * WIDTH, T::from_f64(0.0), "a block of vectors")?,
    };
    // If GᵀG v − σ² v has the norm ρ, the triplet has the residual ρ/σ.
    let get_limit = |value: f64, norm: f64, floor: f64| {
        let floor = floor * problem.epsilon() * norm.sqrt();
        (tol * value.abs()).max(floor * value.abs().sqrt().max(floor))
    };
    let block_size = options.block_size.or(problem.is_dense().then_some(WIDTH));
    let staged = StagedProblem {
        context,
        order,
        k,
        options: EigenOptions { block_size, ..options },
        cost,
        get_limit: &get_limit,
        min_dominant_value: None,
    };
    let scale = std::cell::Cell::new(1.0);
    let mut multiply = |x: &[T], y: &mut [T], column_count| {
        tall.multiply_gram(x, y, column_count)?;
        scale.set(tall.scale.unwrap_or(1.0));
        Ok(())
    };
    let mut report = |mut progress: Progress| {
        for (value, residual) in progress.values.iter_mut().zip(&mut progress.residuals) {
            let singular_value = value.max(0.0).sqrt();
            *residual = (*residual / singular_value).min(residual.sqrt()) / scale.get();
            *value = singular_value / scale.get();
        }
        reporter.report(&progress)
    };
    let found = deflation::solve(&staged, &mut multiply, &mut report)?;

    let has_blocks = found.work.products > found.work.passes || (cost.is_some() && k > 1);
    let block_size = if has_blocks { WIDTH } else { 1 };
    let basis = dense::compute_qr(found.vectors)?.q;
    let QrFactors { q, r } = dense::compute_qr(tall.multiply_columns(false, basis.as_ref(), block_size)?)?;
    let SingularTriplets { values, left, right } = dense::compute_singular_triplets(r.as_ref())?;
    let left = dense::multiply_tall(context.pool, q.as_ref(), left.as_ref())?;
    let right = dense::multiply_tall(context.pool, basis.as_ref(), right.as_ref())?;
    // G v = σ u holds by construction.
    let images = tall.multiply_columns(true, left.as_ref(), block_size)?;
    let residuals = dense::compute_residuals(images.as_ref(), right.as_ref(), &values);
    let converged =
        problem.relax_tolerance().count_converged(&values, &residuals, problem.epsilon() * values[0]);

    let [values, residuals] =
        [values, residuals].map(|scaled| scaled.iter().map(|x| x / scale.get()).collect());
    let passes = k.div_ceil(block_size) as u64;
    let work = Work {
        passes: found.work.passes + passes,
        products: found.work.products + passes * block_size as u64,
        converged: converged as u64,
    };
    output.left.record(Progress { values, residuals, work });
    let [left, right] = swap_if(is_transposed, [left, right]);
    output.left.set_vectors(left.as_ref());
    output.right_vectors.iter_mut().for_each(|vectors| vectors.copy_from(right.as_ref()));
    Ok(found.stop_reason.reconcile(converged == k))
}
