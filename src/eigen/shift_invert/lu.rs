//! faer's LU factorisations with partial pivoting, for an A − σI on which LDLᵀ is unstable.

use faer::dyn_stack::{MemBuffer, MemStack, StackReq};
use faer::linalg::lu::partial_pivoting;
use faer::perm::PermRef;
use faer::sparse::SparseColMatRef;
use faer::sparse::linalg::LuError;
use faer::sparse::linalg::lu::{LuRef, NumericLu, SymbolicLu, factorize_symbolic_lu};
use faer::{Conj, Mat, MatMut, MatRef, Par};

use super::pattern::convert_error;
use crate::eigen::panels::WIDTH;
use crate::error::Result;
use crate::linalg::dense::{self, allocate_scratch};
use crate::memory::{allocate_filled, ensure_headroom};

const PURPOSE: &str = "the factorisation";

enum Factors {
    Dense { matrix: Mat<f64>, permutation: [Vec<u32>; 2] },
    Sparse(Box<(SymbolicLu<u32>, NumericLu<u32, f64>)>),
}

pub struct Lu {
    factors: Factors,
    /// faer solves in a column-major panel.
    panel: Mat<f64>,
    scratch: MemBuffer,
}

impl Lu {
    fn new(factors: Factors, order: usize, requirement: StackReq) -> Result<Self> {
        Ok(Self { factors, panel: dense::zeros(order, WIDTH)?, scratch: allocate_scratch(requirement)? })
    }

    pub fn factorise_dense(mut matrix: Mat<f64>) -> Result<Self> {
        let order = matrix.nrows();
        let mut forward = allocate_filled(order, 0, PURPOSE)?;
        let mut inverse = allocate_filled(order, 0, PURPOSE)?;
        let requirement = partial_pivoting::factor::lu_in_place_scratch::<u32, f64>(
            order,
            order,
            Par::Seq,
            Default::default(),
        );
        partial_pivoting::factor::lu_in_place(
            matrix.as_mut(),
            &mut forward,
            &mut inverse,
            Par::Seq,
            MemStack::new(&mut allocate_scratch(requirement)?),
            Default::default(),
        );
        let requirement = partial_pivoting::solve::solve_in_place_scratch::<u32, f64>(order, WIDTH, Par::Seq);
        Self::new(Factors::Dense { matrix, permutation: [forward, inverse] }, order, requirement)
    }

    /// The factors must have at most `max_entry_count` entries. `None` if a column has no pivot.
    pub fn factorise_sparse(
        matrix: SparseColMatRef<u32, f64>,
        max_entry_count: usize,
    ) -> Result<Option<Self>> {
        let symbolic = factorize_symbolic_lu(matrix.symbolic(), Default::default()).map_err(convert_error)?;
        let mut numeric = NumericLu::new();
        let mut scratch =
            allocate_scratch(symbolic.factorize_numeric_lu_scratch::<f64>(Par::Seq, Default::default()))?;
        // faer allocates the frontal matrices infallibly.
        ensure_headroom(max_entry_count.saturating_mul(3 * size_of::<f64>()), PURPOSE)?;
        let stack = MemStack::new(&mut scratch);
        match symbolic.factorize_numeric_lu(&mut numeric, matrix, Par::Seq, stack, Default::default()) {
            Ok(_) => {
                let requirement = symbolic.solve_in_place_scratch::<f64>(WIDTH, Par::Seq);
                Self::new(Factors::Sparse(Box::new((symbolic, numeric))), matrix.nrows(), requirement)
                    .map(Some)
            }
            Err(LuError::SymbolicSingular { .. }) => Ok(None),
            Err(LuError::Generic(cause)) => Err(convert_error(cause)),
        }
    }

    /// y ← (LU)⁻¹ x, for row-major blocks of at most [`WIDTH`] columns.
    pub fn solve(&mut self, x: &[f64], y: &mut [f64], column_count: usize) {
        let order = self.panel.nrows();
        let mut block = self.panel.get_mut(.., ..column_count);
        block.copy_from(MatRef::from_row_major_slice(x, order, column_count));
        let stack = MemStack::new(&mut self.scratch);
        match &self.factors {
            Factors::Dense { matrix, permutation: [forward, inverse] } => {
                let permutation = PermRef::new_checked(forward, inverse, order);
                let matrix = matrix.as_ref();
                partial_pivoting::solve::solve_in_place(
                    matrix,
                    matrix,
                    permutation,
                    block.as_mut(),
                    Par::Seq,
                    stack,
                );
            }
            Factors::Sparse(parts) => {
                LuRef::new_unchecked(&parts.0, &parts.1).solve_in_place_with_conj(
                    Conj::No,
                    block.as_mut(),
                    Par::Seq,
                    stack,
                );
            }
        }
        MatMut::from_row_major_slice_mut(y, order, column_count).copy_from(&block);
    }
}
