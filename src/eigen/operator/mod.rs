//! The linear operator that the solvers apply: the caller's matrix, validated, scaled to a norm of about 1, and negated
//! for `which=smallest`.

mod dense;
mod recurrence;
mod sparse;
mod symmetry;

use std::time::Duration;

use faer::MatMut;

pub use dense::{DenseKernel, ProductPair};
pub use recurrence::Recurrence;
pub use sparse::{ROW_COST, SparseKernel};
pub use symmetry::get_rounding_asymmetry;

use super::context::SolveContext;
use super::matrix::MatrixStorage;
use super::operand::{MultiplyFn, OperandSource};
use super::output::{Progress, Work};
use super::panels::{PanelBuffer, PanelOps, PanelRef, WIDTH, stack_diagonals};
use super::problem::Problem;
use super::reporter::Reporter;
use crate::dtype::Dtype;
use crate::error::{Error, Result, ensure, error};
use crate::linalg::dense::floor_power_of_two;
use crate::memory::Address;
use crate::options::eigen::Which;
use crate::parallel::partition::split_chunks;
use crate::random::mix_key;
use symmetry::check_symmetry;

/// From this [`Operator::cost`] on, a product dominates the time of a step. It is also the assumed cost of a callback.
pub const EXPENSIVE_MATVEC_COST: f64 = 100.0;
/// The minimum time between reports that have no estimates.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

enum ProductKernel<'a> {
    Dense(DenseKernel<'a>),
    Sparse(SparseKernel),
    Callback(Callback<'a>),
}

/// The caller's product. It runs on the caller's thread, in the caller's floating-point mode.
struct Callback<'a> {
    multiply: &'a mut MultiplyFn<'a>,
    column_major: bool,
}

pub struct Operator<'a> {
    pub ops: PanelOps<'a>,
    pub reporter: Reporter<'a>,
    kernel: ProductKernel<'a>,
    /// The factor on the caller's matrix: plus or minus a power of two.
    pub scale: f64,
    /// The part of it that is applied before a product, where the product alone would leave the type's range.
    input_scale: f64,
    scratch: PanelBuffer,
    /// The cost of a product with one panel for each row, in sparse entries.
    pub cost: f64,
    pub work: Work,
    /// Whether a probe found an asymmetry that rounding errors do not explain, but that `tol` allows.
    pub is_inexact: bool,
}

impl<'a> Operator<'a> {
    /// `multiply` is present for [`OperandSource::Callback`].
    pub fn new(
        context: SolveContext<'a>,
        multiply: Option<&'a mut MultiplyFn<'a>>,
        reporter: Reporter<'a>,
        problem: &Problem<'a>,
    ) -> Result<Self> {
        let order = problem.order;
        let dtype = problem.dtype;
        let ops = PanelOps::new(context, order, dtype);
        let (kernel, cost) = match problem.source {
            OperandSource::Callback { column_major } => {
                let multiply = multiply.expect("a callback source has a multiply function");
                let cost = problem.transform.and_then(|transform| transform.cost);
                (
                    ProductKernel::Callback(Callback { multiply, column_major }),
                    cost.unwrap_or(EXPENSIVE_MATVEC_COST),
                )
            }
            OperandSource::Stored(matrix) => {
                let kernel = match matrix.storage {
                    MatrixStorage::Sparse(sparse) => {
                        ProductKernel::Sparse(SparseKernel::new(context.pool, &matrix, sparse)?)
                    }
                    MatrixStorage::Dense(strides) => {
                        ProductKernel::Dense(DenseKernel::new(&matrix, strides)?)
                    }
                };
                (kernel, matrix.entry_count() as f64 / order as f64 + ROW_COST as f64)
            }
        };

        Ok(Self {
            ops,
            reporter,
            kernel,
            scale: 1.0,
            input_scale: 1.0,
            scratch: PanelBuffer::default(),
            cost,
            work: Work::default(),
            is_inexact: false,
        })
    }

    /// [`Self::probe`], after filling `x` with random columns.
    pub fn probe_random(&mut self, problem: &Problem, x: PanelRef, y: PanelRef) -> Result<()> {
        let deviation = (problem.order as f64).sqrt().recip();
        self.ops.add_noise(x, [0.0; WIDTH], [deviation; WIDTH], mix_key(problem.options.seed, u64::MAX));
        self.probe(problem, x, y)
    }

    /// y ← A x, for random columns x of unit length. That one product finds the scale, reveals any entry that is not
    /// finite, and gives an xᵀAx whose asymmetry is that of A, in the Frobenius norm.
    pub fn probe(&mut self, problem: &Problem, x: PanelRef, y: PanelRef) -> Result<()> {
        let ops = self.ops;
        let source = problem.source;

        let shift = 2f64.powi(if ops.dtype == Dtype::F64 { 500 } else { 50 });
        let mut max_abs = self.compute_max_of_product(x, y)?;
        if !self.is_in_safe_range(max_abs) {
            // It may have overflowed, or lost terms to underflow.
            self.input_scale = if max_abs < 1.0 { shift } else { 1.0 / shift };
            self.scale = self.input_scale;
            max_abs = self.compute_max_of_product(x, y)?;
        }
        if !max_abs.is_finite() {
            let OperandSource::Stored(matrix) = source else { return Err(create_nonfinite_error()) };
            return Err(error!(NonFinite, "{}", matrix.describe_nonfinite()));
        }
        let rescale = self.normalise_scale(problem, max_abs);
        let products = ops.combine(&[y], stack_diagonals(&[rescale]).as_ref(), &[y], &[x, y]);
        let (quadratic_form, gram) = products.split_at_row(WIDTH);
        self.is_inexact = check_symmetry(problem, x, quadratic_form, gram)?;
        Ok(())
    }

    /// Whether a product with this largest magnitude has neither overflowed nor lost terms to underflow.
    pub fn is_in_safe_range(&self, max_abs: f64) -> bool {
        let safe_limit = if self.ops.dtype == Dtype::F64 { 1e100 } else { 1e15 };
        (1.0 / safe_limit..safe_limit).contains(&max_abs)
    }

    /// Sets the scale from the largest magnitude in a product at the current scale. Returns the factor by which it
    /// changed.
    pub fn normalise_scale(&mut self, problem: &Problem, max_abs: f64) -> f64 {
        let sign = if problem.options.which == Which::Smallest { -1.0 } else { 1.0 };
        let magnitude = (self.scale.abs() / floor_power_of_two(max_abs)).clamp(1e-300, 1e300);
        let scale = sign * floor_power_of_two(magnitude);
        scale / std::mem::replace(&mut self.scale, scale)
    }

    /// Whether its products stay in the type's range without scaled inputs, as [`Self::multiply_vector`] requires.
    pub fn has_safe_range(&self) -> bool {
        self.input_scale == 1.0
    }

    /// y ← A x for one vector, where A is the caller's matrix without [`Self::scale`].
    ///
    /// # Safety
    /// `x` and `y` must be distinct, aligned arrays of the operator's order and type, which nothing else accesses.
    pub unsafe fn multiply_vector(&mut self, x: Address, y: Address) -> Result<()> {
        self.count_pass(1);
        let PanelOps { context, order, dtype, .. } = self.ops;
        // SAFETY: guaranteed by the caller. The matrix is symmetric.
        unsafe {
            match &mut self.kernel {
                ProductKernel::Sparse(sparse) => sparse.multiply_vector(context.pool, x, y),
                ProductKernel::Dense(dense) => {
                    dense.multiply_vector(context.pool, dense.is_column_major(), x, y)
                }
                ProductKernel::Callback(callback) => {
                    let [x, y] =
                        [x, y].map(|array| std::ptr::slice_from_raw_parts_mut(array.0, order * dtype.size()));
                    context.caller_mode.run(|| (callback.multiply)(&*x, &mut *y, 1))?;
                }
            }
        }
        Ok(())
    }

    /// The operator's product with the matrix whose entries are `get_entry(row, column)`, written to `product`.
    pub fn multiply_columns(
        &mut self,
        get_entry: impl Fn(usize, usize) -> f64,
        mut product: MatMut<f64>,
    ) -> Result<()> {
        let ops = self.ops;
        let buffer = ops.allocate(2)?;
        let x = buffer.panels()[0];
        let y = buffer.panels()[1];
        for columns in split_chunks(0..product.ncols(), WIDTH) {
            for row in 0..ops.order {
                columns
                    .clone()
                    .enumerate()
                    .for_each(|(lane, column)| x.set_element(row, lane, get_entry(row, column)));
            }
            self.apply(Recurrence::PRODUCT_ONLY, &[x], &[x], &[y])?;
            for row in 0..ops.order {
                columns
                    .clone()
                    .enumerate()
                    .for_each(|(lane, column)| product[(row, column)] = y.get_element(row, lane));
            }
        }
        if product.is_all_finite() { Ok(()) } else { Err(create_nonfinite_error()) }
    }

    /// Runs [`Self::probe`] on temporary panels.
    pub fn validate(&mut self, problem: &Problem) -> Result<()> {
        let buffer = self.ops.allocate(2)?;
        self.probe_random(problem, buffer.panels()[0], buffer.panels()[1])
    }

    /// y ← A x. Returns the largest magnitude in y, which is not finite if any entry is not.
    fn compute_max_of_product(&mut self, x: PanelRef, y: PanelRef) -> Result<f64> {
        self.apply(Recurrence::PRODUCT_ONLY, &[x], &[x], &[y])?;
        Ok(self.ops.compute_max_abs(y))
    }

    /// One pass over the matrix, for a block of panels. `out` may be `previous`, but not `x`.
    pub fn apply(
        &mut self,
        recurrence: Recurrence,
        x: &[PanelRef],
        previous: &[PanelRef],
        out: &[PanelRef],
    ) -> Result<()> {
        let ops = self.ops;
        let width = x.len();
        self.count_pass(WIDTH * width);
        let mut recurrence =
            Recurrence { product: recurrence.product * (self.scale / self.input_scale), ..recurrence };
        let is_fused = matches!(self.kernel, ProductKernel::Sparse(_));
        if self.scratch.panels().len() < 3 * width && !(is_fused && self.input_scale == 1.0) {
            self.scratch = ops.allocate(3 * width)?;
        }
        let scratch = |index: usize| &self.scratch.panels()[index * width..][..width];
        let mut x = x;
        if self.input_scale != 1.0 {
            for (&source, &target) in x.iter().zip(scratch(0)) {
                ops.sum_scaled(&[source], &[self.input_scale], target);
            }
            x = scratch(0);
            recurrence.current /= self.input_scale;
        }
        match self.kernel {
            ProductKernel::Sparse(ref sparse) => {
                (0..width).for_each(|index| {
                    sparse.multiply(&ops, recurrence, x[index], previous[index], out[index])
                });
                return Ok(());
            }
            ProductKernel::Dense(ref dense) => {
                let locate = |(&x, &y)| ProductPair { input: ops.get_address(x), output: ops.get_address(y) };
                let pairs: Vec<_> = x.iter().zip(scratch(1)).map(locate).collect();
                // SAFETY: the inputs and outputs are distinct panels of the matrix's order and type, and the matrix is
                // symmetric.
                unsafe { dense.multiply(ops.context.pool, ops.arch, dense.is_column_major(), WIDTH, &pairs) };
            }
            ProductKernel::Callback(ref mut callback) => {
                for (&x, &y) in x.iter().zip(scratch(1)) {
                    callback.apply(&ops, x, y, scratch(2)[0])?;
                }
            }
        }
        let factors = [recurrence.product, recurrence.current, recurrence.previous];
        for index in 0..width {
            let sources = [scratch(1)[index], x[index], previous[index]];
            ops.sum_scaled(&sources, &factors, out[index]);
        }
        Ok(())
    }

    pub fn count_pass(&mut self, vector_count: usize) {
        self.work.passes += 1;
        self.work.products += vector_count as u64;
    }

    /// Estimates of the scaled operator's pairs, in the caller's units.
    pub fn create_progress(&self, values: &[f64], residuals: &[f64], converged: usize) -> Progress {
        Progress {
            values: values.iter().map(|value| value / self.scale + 0.0).collect(),
            residuals: residuals.iter().map(|residual| residual / self.scale.abs()).collect(),
            work: Work { converged: converged as u64, ..self.work },
        }
    }

    /// Calls the progress callback, if there is one and its interval has elapsed. Returns whether to continue.
    pub fn report_progress(&mut self, values: &[f64], residuals: &[f64], converged: usize) -> bool {
        if !self.reporter.is_due() {
            return !self.reporter.is_cancelled;
        }
        let progress = self.create_progress(values, residuals, converged);
        self.reporter.report(&progress)
    }

    /// Reports progress from a computation that has no estimates of the `k` pairs, which infinite residuals express.
    /// Fails with `Cancelled` if the progress callback has cancelled.
    pub fn poll(&mut self, k: usize) -> Result<()> {
        if self.reporter.is_due_after(POLL_INTERVAL) {
            self.report_progress(&vec![0.0; k], &vec![f64::INFINITY; k], 0);
        }
        ensure!(!self.reporter.is_cancelled, Cancelled, "the progress callback cancelled");
        Ok(())
    }
}

pub fn create_nonfinite_error() -> Error {
    error!(NonFinite, "a product with the matrix holds a NaN or an infinity")
}

impl Callback<'_> {
    /// y ← A x. If the callback takes column-major blocks, `transposed` is the scratch panel for its result.
    fn apply(&mut self, ops: &PanelOps, x: PanelRef, y: PanelRef, transposed: PanelRef) -> Result<()> {
        let multiply = &mut self.multiply;
        let mut call = |x: PanelRef, y: PanelRef| {
            assert!(ops.get_address(x) != ops.get_address(y));
            // SAFETY: the panels are distinct, and the callback has no other view of them.
            ops.context
                .caller_mode
                .run(|| unsafe { multiply(&*x.as_bytes_ptr(), &mut *y.as_bytes_ptr(), WIDTH) })
        };
        if !self.column_major {
            return call(x, y);
        }
        ops.transpose(x, y, true);
        call(y, transposed)?;
        ops.transpose(transposed, y, false);
        Ok(())
    }
}
