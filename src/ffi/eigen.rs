//! Eigenpairs and singular triplets of a stored matrix or an operator, and Nyström sketches.

use std::ffi::{c_char, c_void};
use std::time::Duration;

use super::codes::{nys_dtype, nys_status};
use super::guard::{nys_error, run_guarded};
use super::matrix::{check_address, nys_matrix, parse_real_dtype, read_matrix};
use super::pointers::{
    VersionedStruct, borrow_array_mut, read_struct, read_struct_size, read_text, to_usize, write_struct,
};
use crate::Dtype;
use crate::eigen::{self, Extras, Output, Progress, SingularOutput, VectorsMut, Work};
use crate::error::{Result, ensure, error};

/// The output arrays for k eigenpairs. Start from `NYS_EIGENPAIRS_INIT`, and point it at arrays of your own.
#[repr(C)]
pub struct nys_eigenpairs {
    /// The caller's `sizeof`.
    pub size: u64,
    /// An array of k eigenvalues, in the order that `which` selects.
    pub values: *mut f64,
    /// An array of n × k elements: the orthonormal eigenvectors, as columns. NULL omits them.
    pub vectors: *mut c_void,
    /// For `nys_eigs`: an array for the k norms of A x - value x, or NULL.
    pub residuals: *mut f64,
    /// The type of `vectors`: `NYS_F32` or `NYS_F64`. 0 means the matrix's, and `NYS_F64` for a stream.
    pub dtype: nys_dtype,
    /// 0 if `vectors` is row-major. 1 if it is column-major, so that each eigenvector is contiguous.
    pub column_major: u32,
    /// Set by `nys_eigs`: the number of passes over the matrix.
    pub passes: i64,
    /// Set by `nys_eigs`: the number of vectors multiplied by the matrix.
    pub products: i64,
    /// Set by `nys_eigs`: the number of pairs that meet the tolerance.
    pub converged: i64,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl VersionedStruct for nys_eigenpairs {
    const INIT: &str = "NYS_EIGENPAIRS_INIT";
}

impl nys_eigenpairs {
    /// The arrays, for `k` pairs of length `order`.
    ///
    /// # Safety
    /// Each array that is not null must be writable at that size for `'a`.
    pub(super) unsafe fn borrow_output<'a>(
        &self,
        [order, k]: [usize; 2],
        default: Dtype,
    ) -> Result<Output<'a>> {
        eigen::check_count(k, order)?;
        ensure!(
            self.column_major <= 1,
            InvalidArgument,
            "column_major is {}; expected 0 or 1",
            self.column_major
        );
        let dtype = parse_real_dtype(self.dtype, "the eigenpairs' dtype")?.unwrap_or(default);
        // SAFETY: the API's contract.
        unsafe {
            let mut output = Output::new(borrow_array_mut(self.values, k, "values")?);
            if !self.residuals.is_null() {
                output.residuals = Some(borrow_array_mut(self.residuals, k, "residuals")?);
            }
            if !self.vectors.is_null() {
                let start = check_address(self.vectors, dtype.size(), "vectors")?;
                output.vectors = Some(VectorsMut::from_raw(start, dtype, order * k, self.column_major == 1));
            }
            Ok(output)
        }
    }
}

/// The progress of `nys_eigs` or `nys_svds`. It and its arrays are valid only during the callback.
#[repr(C)]
pub struct nys_eigs_status {
    /// The library's `sizeof`.
    pub size: u64,
    /// The length of both arrays.
    pub k: i64,
    /// Estimates of the eigenvalues.
    pub values: *const f64,
    /// Estimates of their residuals.
    pub residuals: *const f64,
    /// Passes over the matrix so far.
    pub passes: i64,
    /// Vectors multiplied so far.
    pub products: i64,
    /// The number of pairs whose estimates meet the tolerance.
    pub converged: i64,
}

/// Returns 0 to continue, or anything else to cancel. It is called on the caller's thread.
pub type nys_progress =
    Option<unsafe extern "C" fn(context: *mut c_void, status: *const nys_eigs_status) -> i32>;

/// The optional arguments of `nys_eigs` and `nys_svds`. Start from `NYS_EIGS_ARGS_INIT`.
#[repr(C)]
pub struct nys_eigs_args {
    /// The caller's `sizeof`.
    pub size: u64,
    /// A warm start, or NULL: a dense matrix of n rows whose 1 to k columns are guesses at eigenvectors. It
    /// may be the memory that receives the eigenvectors.
    pub start: *const nys_matrix,
    /// Called as the estimates improve, unless it is NULL.
    pub progress: nys_progress,
    /// Passed to `progress`.
    pub progress_context: *mut c_void,
    /// The minimum time, in seconds, before each call of `progress`.
    pub progress_interval: f64,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl VersionedStruct for nys_eigs_args {
    const INIT: &str = "NYS_EIGS_ARGS_INIT";
}

/// Finds k eigenpairs of a symmetric matrix, each as often as it is repeated. Both triangles of the matrix
/// must be given. `args` may be NULL.
///
/// `options` may set `which` (largest, smallest, magnitude, or SciPy's LA, SA, LM, SM, BE), `sigma`, `tol`,
/// `max_passes`, `block_size`, `factor_memory`, `method` (auto, dsrg), `threads` and `seed`, and for dsrg
/// `tiles` and `step`. For an operator, `block_size` defaults to 8 unless the matrix sets `any_columns`.
///
/// `NYS_NOT_CONVERGED` and `NYS_CANCELLED` fill `pairs` with the current estimates. Other failures leave it unchanged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_eigs(
    matrix: *const nys_matrix,
    k: i64,
    options: *const c_char,
    args: *const nys_eigs_args,
    pairs: *mut nys_eigenpairs,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        run_guarded(err, || {
            crate::memory::ensure_headroom(0, "the call's temporary data")?;
            let matrix = read_struct(matrix, "matrix")?;
            let operand = matrix.borrow_operand()?;
            let size = read_struct_size(pairs, "pairs")?;
            let mut pairs_copy = read_struct(pairs, "pairs")?;
            let mut output =
                pairs_copy.borrow_output([operand.order()?, to_usize(k, "k")?], operand.dtype())?;
            let options = read_text(options, "options")?;
            let result = with_extras(args, |extras| eigen::eigs_with(operand, options, extras, &mut output));
            if output.work.passes > 0 {
                [pairs_copy.passes, pairs_copy.products, pairs_copy.converged] = convert_work(output.work);
                write_struct(pairs, size, &pairs_copy);
            }
            Ok(result?)
        })
    }
}

/// The output arrays for k singular triplets of an m × n matrix. Start from `NYS_SINGULAR_TRIPLETS_INIT`, and point
/// it at arrays of your own.
#[repr(C)]
pub struct nys_singular_triplets {
    /// The caller's `sizeof`.
    pub size: u64,
    /// An array of k singular values, largest first.
    pub values: *mut f64,
    /// An array of m × k elements: U, whose columns are the left singular vectors. NULL omits it.
    pub left_vectors: *mut c_void,
    /// An array of n × k elements: V, whose columns are the right singular vectors. NULL omits it.
    pub right_vectors: *mut c_void,
    /// An array for the k residuals, or NULL. Each is the larger norm of A v - value u and A' u - value v.
    pub residuals: *mut f64,
    /// The type of U and V: `NYS_F32` or `NYS_F64`. 0 means the matrix's.
    pub dtype: nys_dtype,
    /// 0 if U and V are row-major. 1 if they are column-major, so that each vector is contiguous.
    pub column_major: u32,
    /// Set by `nys_svds`: the number of passes, each with the matrix and then with its transpose.
    pub passes: i64,
    /// Set by `nys_svds`: the number of vectors multiplied by the matrix, and as many by its transpose.
    pub products: i64,
    /// Set by `nys_svds`: the number of triplets that meet the tolerance.
    pub converged: i64,
}

// SAFETY: it starts with its size, has no padding, and holds only numbers and pointers.
unsafe impl VersionedStruct for nys_singular_triplets {
    const INIT: &str = "NYS_SINGULAR_TRIPLETS_INIT";
}

impl nys_singular_triplets {
    /// The arrays, for `k` triplets of a matrix of this shape.
    ///
    /// # Safety
    /// Each array that is not null must be writable at that size for `'a`.
    unsafe fn borrow_output<'a>(
        &self,
        shape: [usize; 2],
        k: usize,
        default: Dtype,
    ) -> Result<SingularOutput<'a>> {
        eigen::check_triplet_count(k, shape)?;
        let Self { size, values, residuals, dtype, column_major, passes, products, converged, .. } = *self;
        let borrow_side = |vectors, order| {
            let pairs = nys_eigenpairs {
                size,
                values,
                vectors,
                residuals,
                dtype,
                column_major,
                passes,
                products,
                converged,
            };
            // SAFETY: guaranteed by the caller. Only the last result's values and residuals are kept.
            unsafe { pairs.borrow_output([order, k], default) }
                .map_err(|cause| cause.with_context("triplets"))
        };
        let right_vectors = borrow_side(self.right_vectors, shape[1])?.vectors;
        Ok(SingularOutput { left: borrow_side(self.left_vectors, shape[0])?, right_vectors })
    }
}

/// Finds the k largest singular values of a matrix of any shape, and their vectors. An operator needs
/// `multiply_transposed`. `args` may be NULL, and its `start` must be.
///
/// `options` may set `tol`, `max_passes`, `block_size`, `threads` and `seed`.
///
/// `NYS_NOT_CONVERGED` and `NYS_CANCELLED` fill `triplets` with the current estimates. Other failures leave it
/// unchanged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_svds(
    matrix: *const nys_matrix,
    k: i64,
    options: *const c_char,
    args: *const nys_eigs_args,
    triplets: *mut nys_singular_triplets,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        run_guarded(err, || {
            crate::memory::ensure_headroom(0, "the call's temporary data")?;
            let operand = read_struct(matrix, "matrix")?.borrow_operand()?;
            let size = read_struct_size(triplets, "triplets")?;
            let mut copy = read_struct(triplets, "triplets")?;
            let mut output = copy.borrow_output(operand.shape, to_usize(k, "k")?, operand.dtype())?;
            let options = read_text(options, "options")?;
            let result = with_extras(args, |extras| eigen::svds_with(operand, options, extras, &mut output));
            if output.left.work.passes > 0 {
                [copy.passes, copy.products, copy.converged] = convert_work(output.left.work);
                write_struct(triplets, size, &copy);
            }
            Ok(result?)
        })
    }
}

/// Calls `solve` with the optional arguments.
///
/// # Safety
/// `args` must be null or satisfy the API's contract.
unsafe fn with_extras(args: *const nys_eigs_args, solve: impl FnOnce(Extras) -> Result<()>) -> Result<()> {
    if args.is_null() {
        return solve(Extras::default());
    }
    // SAFETY: the API's contract.
    unsafe {
        let args = read_struct(args, "args")?;
        let start = (!args.start.is_null()).then(|| read_matrix(args.start, "start")).transpose()?;
        let progress_interval = Duration::try_from_secs_f64(args.progress_interval).map_err(|_| {
            error!(
                InvalidArgument,
                "progress_interval is {}; expected a non-negative time in seconds", args.progress_interval
            )
        })?;
        let mut forward_progress = args.progress.map(|callback| {
            move |progress: &Progress| callback(args.progress_context, &convert_progress(progress)) == 0
        });
        let progress = forward_progress.as_mut().map(|forward| forward as &mut dyn FnMut(&Progress) -> bool);
        solve(Extras { start, progress, progress_interval })
    }
}

/// The passes, the products and the converged count.
fn convert_work(work: Work) -> [i64; 3] {
    [work.passes, work.products, work.converged].map(|count| count as i64)
}

fn convert_progress(progress: &Progress) -> nys_eigs_status {
    nys_eigs_status {
        size: size_of::<nys_eigs_status>() as u64,
        k: progress.values.len() as i64,
        values: progress.values.as_ptr(),
        residuals: progress.residuals.as_ptr(),
        passes: progress.work.passes as i64,
        products: progress.work.products as i64,
        converged: progress.work.converged as i64,
    }
}

/// The randomised Nyström approximation U diag(values) U' of G G', for an m × n matrix G, dense or sparse,
/// in two passes over it. `pairs` gets `rank` values, largest first, and U, which is m × rank.
///
/// `test` is a dense m × rank test matrix, or NULL for a Gaussian one. `options` may set `threads` and `seed`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_nystrom(
    matrix: *const nys_matrix,
    rank: i64,
    options: *const c_char,
    test: *const nys_matrix,
    pairs: *mut nys_eigenpairs,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        run_guarded(err, || {
            crate::memory::ensure_headroom(0, "the call's temporary data")?;
            let matrix = read_matrix(matrix, "matrix")?;
            let test = (!test.is_null()).then(|| read_matrix(test, "test")).transpose()?;
            let shape = [matrix.row_count(), to_usize(rank, "rank")?];
            let mut output = read_struct(pairs, "pairs")?.borrow_output(shape, matrix.dtype())?;
            Ok(eigen::nystrom(matrix, read_text(options, "options")?, test, &mut output)?)
        })
    }
}
