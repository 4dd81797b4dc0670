//! cuBLAS for large products, and cuSOLVER for large factorisations. Each is loaded only if a plan needs it.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::cublas::sys as blas;
use cudarc::cusolver::sys as solver;

use super::api::library;
use super::gemm::Gemm;
use super::gpu::{ContextGuard, CudaStream, Gpu};
use super::loader::{CUBLAS, CUSOLVER};
use crate::backend::cuda::pointer::Ptr;
use crate::dtype::Dtype;
use crate::error::{Result, ensure, error};
use crate::memory::Address;

/// What NVIDIA recommends for Hopper. With its own, cuBLAS allocates nothing and gives the same bits on any stream.
const BLAS_WORKSPACE: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Factorisation {
    /// The matrix becomes its eigenvectors, and the vector its eigenvalues, ascending.
    Eigen,
    /// The matrix becomes its Q.
    Qr,
}

/// A factorisation in place, of a square column-major matrix.
#[derive(Clone, Copy)]
pub struct Solve {
    pub kind: Factorisation,
    pub dtype: Dtype,
    pub order: usize,
    /// Offsets in a matrix's scratch.
    pub matrix: usize,
    pub vector: usize,
}

pub struct Libraries {
    gpu: Arc<Gpu>,
    blas: blas::cublasHandle_t,
    solver: solver::cusolverDnHandle_t,
    /// The current call's. The libraries take turns on one stream, so they share it.
    pub workspace: Ptr<u8>,
    /// The maximum that any prepared library call needs.
    pub workspace_bytes: usize,
}

/// cuSOLVER's workspace begins with an `info` for each call of a [`Solve`], padded to this size.
const INFO_BYTES: usize = 256;

// SAFETY: both libraries let a handle move between threads.
unsafe impl Send for Libraries {}

impl Libraries {
    pub fn new(gpu: Arc<Gpu>) -> Self {
        Self { gpu, blas: null_mut(), solver: null_mut(), workspace: Ptr::NULL, workspace_bytes: 0 }
    }

    pub fn prepare_products(&mut self, _: &ContextGuard) -> Result<()> {
        if self.blas.is_null() {
            self.blas = take_idle_handle(&self.gpu.idle_blas_handles);
        }
        // SAFETY: no function is called unless the library is there.
        unsafe {
            if self.blas.is_null() {
                ensure!(
                    CUBLAS.load(self.gpu.driver_version),
                    Unsupported,
                    "its large products need cuBLAS, but libcublas cannot be loaded"
                );
                library!(blas::cublasCreate_v2(&mut self.blas))?;
            }
        }
        self.workspace_bytes = self.workspace_bytes.max(BLAS_WORKSPACE);
        Ok(())
    }

    pub fn prepare_solve(&mut self, _: &ContextGuard, solve: &Solve) -> Result<()> {
        if self.solver.is_null() {
            self.solver = take_idle_handle(&self.gpu.idle_solver_handles);
        }
        // SAFETY: no function is called unless the library is there, and a query follows no pointer.
        let bytes = unsafe {
            if self.solver.is_null() {
                ensure!(
                    CUSOLVER.load(self.gpu.driver_version),
                    Unsupported,
                    "its factorisations need cuSOLVER, but libcusolver cannot be loaded"
                );
                library!(solver::cusolverDnCreate(&mut self.solver))?;
            }
            INFO_BYTES + self.factorise(solve, None)? * solve.dtype.size()
        };
        self.workspace_bytes = self.workspace_bytes.max(bytes);
        Ok(())
    }

    /// `pointers` has the address of each of the `count` products, then of each left, then of each right.
    ///
    /// # Safety
    /// The addresses, the workspace and the stream must be valid, and [`Self::prepare_products`] must have succeeded.
    pub unsafe fn multiply(
        &self,
        _: &ContextGuard,
        gemm: &Gemm,
        pointers: Ptr<Ptr<u8>>,
        count: usize,
        stream: CudaStream,
    ) -> Result<()> {
        // SAFETY: the caller guarantees this function's preconditions. Setting the stream forgets the workspace.
        unsafe {
            library!(blas::cublasSetStream_v2(self.blas, stream.cast()))?;
            library!(blas::cublasSetWorkspace_v2(self.blas, self.workspace.raw(), BLAS_WORKSPACE))?;
            gemm.enqueue(self.blas, pointers, count)
        }
    }

    /// Factorises one matrix, and waits for cuSOLVER's `info`. Only a first step or a refresh gets here, and it has
    /// already waited for its decision.
    ///
    /// # Safety
    /// `scratch`, the workspace and `stream` must be valid, and [`Self::prepare_solve`] must have succeeded for `solve`.
    pub unsafe fn solve(
        &self,
        context_guard: &ContextGuard,
        solve: &Solve,
        scratch: Ptr<u8>,
        stream: CudaStream,
    ) -> Result<()> {
        let functions: &[&str] = match solve.kind {
            Factorisation::Eigen => &["syevd"],
            Factorisation::Qr => &["geqrf", "orgqr"],
        };
        let mut infos = [0i32; 2];
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe {
            library!(solver::cusolverDnSetStream(self.solver, stream.cast()))?;
            self.factorise(solve, Some(scratch))?;
            context_guard.download(
                self.workspace,
                bytemuck::cast_slice_mut(&mut infos[..functions.len()]),
                stream,
            )?;
        }
        for (function, info) in functions.iter().zip(infos) {
            ensure!(
                info == 0,
                Device,
                "cuSOLVER's {function} returned info {info} for a matrix of order {}; the step is partly applied",
                solve.order
            );
        }
        Ok(())
    }

    /// Returns the elements of workspace that it needs. Without `scratch` it does no more than that.
    ///
    /// # Safety
    /// The cuSOLVER handle must exist. With `scratch`, the contract of [`Self::solve`] applies.
    unsafe fn factorise(&self, solve: &Solve, scratch: Option<Ptr<u8>>) -> Result<usize> {
        const VECTORS: solver::cusolverEigMode_t = solver::cusolverEigMode_t::CUSOLVER_EIG_MODE_VECTOR;
        const LOWER: solver::cublasFillMode_t = solver::cublasFillMode_t::CUBLAS_FILL_MODE_LOWER;
        let (handle, n, mut workspace_lens) = (self.solver, solve.order as i32, [0; 2]);
        let [a, vector] =
            [solve.matrix, solve.vector].map(|index| scratch.map_or(Ptr::NULL, |scratch| scratch.add(index)));
        let info = self.workspace;
        let work = self.workspace.add(INFO_BYTES);
        macro_rules! call_solver {
            ($syevd_size:ident $syevd:ident $geqrf_size:ident $geqrf:ident $orgqr_size:ident $orgqr:ident) => {{
                let a = a.raw();
                let vector = vector.raw();
                let work = work.raw();
                let info = info.raw::<i32>();
                if solve.kind == Factorisation::Eigen {
                    library!(solver::$syevd_size(
                        handle,
                        VECTORS,
                        LOWER,
                        n,
                        a,
                        n,
                        vector,
                        &mut workspace_lens[0]
                    ))?;
                    if scratch.is_some() {
                        library!(solver::$syevd(
                            handle,
                            VECTORS,
                            LOWER,
                            n,
                            a,
                            n,
                            vector,
                            work,
                            workspace_lens[0],
                            info
                        ))?;
                    }
                } else {
                    library!(solver::$geqrf_size(handle, n, n, a, n, &mut workspace_lens[0]))?;
                    library!(solver::$orgqr_size(handle, n, n, n, a, n, vector, &mut workspace_lens[1]))?;
                    if scratch.is_some() {
                        library!(solver::$geqrf(handle, n, n, a, n, vector, work, workspace_lens[0], info))?;
                        library!(solver::$orgqr(
                            handle,
                            n,
                            n,
                            n,
                            a,
                            n,
                            vector,
                            work,
                            workspace_lens[1],
                            info.wrapping_add(1)
                        ))?;
                    }
                }
            }};
        }
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe {
            if solve.dtype == Dtype::F64 {
                call_solver!(cusolverDnDsyevd_bufferSize cusolverDnDsyevd cusolverDnDgeqrf_bufferSize cusolverDnDgeqrf
                      cusolverDnDorgqr_bufferSize cusolverDnDorgqr);
            } else {
                call_solver!(cusolverDnSsyevd_bufferSize cusolverDnSsyevd cusolverDnSgeqrf_bufferSize cusolverDnSgeqrf
                      cusolverDnSorgqr_bufferSize cusolverDnSorgqr);
            }
        }
        Ok(workspace_lens[0].max(workspace_lens[1]) as usize)
    }
}

impl Drop for Libraries {
    /// Leaves the handles to later optimizers; see [`Gpu`].
    fn drop(&mut self) {
        for (handle, pool) in [
            (Address::from_ptr(self.blas), &self.gpu.idle_blas_handles),
            (Address::from_ptr(self.solver), &self.gpu.idle_solver_handles),
        ] {
            pool.lock().unwrap_or_else(PoisonError::into_inner).extend((!handle.is_null()).then_some(handle));
        }
    }
}

/// An idle handle, or null if there is none.
fn take_idle_handle<T>(pool: &Mutex<Vec<Address>>) -> *mut T {
    pool.lock().unwrap_or_else(PoisonError::into_inner).pop().unwrap_or_default().cast()
}
