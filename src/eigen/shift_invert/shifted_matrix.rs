//! Predicts the size and cost of a matrix's factor, and factorises it with any shift.

use std::rc::Rc;

use faer::Side;
use faer::dyn_stack::MemStack;
use faer::perm::PermRef;
use faer::sparse::SparseColMatRef;
use faer::sparse::linalg::cholesky::{
    CholeskySymbolicParams, SymbolicCholeskyRaw, SymmetricOrdering, factorize_symbolic_cholesky,
};
use faer::sparse::linalg::qr::factorize_symbolic_qr;
use faer::sparse::linalg::{SupernodalThreshold, SymbolicSupernodalParams, amd};

use super::factor::Factor;
use super::ldlt::{Ldlt, Structure};
use super::lu::Lu;
use super::pattern::{Pattern, convert_error};
use crate::eigen::matrix::Matrix;
use crate::eigen::problem::Problem;
use crate::eigen::reporter::Poll;
use crate::error::{Result, ensure};
use crate::linalg::dense::allocate_scratch;
use crate::memory::allocate_filled;

const DEFAULT_MAX_FACTOR_BYTES: u64 = 2 << 30;
const PURPOSE: &str = "the factorisation";
/// Supernodes are merged up to each column count while at most that fraction of their entries are zeros.
const RELAXATION: &[(usize, f64)] = &[(16, 0.25), (48, 0.1), (usize::MAX, 0.05)];

/// Costs, in sparse entries of a product with a panel.
const COST_PER_MULTIPLICATION: f64 = 0.08;
const SPARSE_FACTOR_COST_PER_ENTRY: f64 = 15.0;
const SOLVE_COST_PER_ENTRY: f64 = 2.0;

struct SparseAnalysis {
    pattern: Pattern,
    /// The fill-reducing permutation and its inverse.
    permutation: [Vec<u32>; 2],
}

pub struct ShiftedMatrix<'a> {
    pub matrix: Matrix<'a>,
    sparse: Option<SparseAnalysis>,
    /// It is computed for the first LDLᵀ factorisation.
    structure: Option<Rc<Structure>>,
    max_bytes: u64,
    /// The entries of L in LDLᵀ, and the multiplications that compute them.
    entry_count: f64,
    multiplication_count: f64,
}

impl<'a> ShiftedMatrix<'a> {
    /// Orders the matrix. It fails with `OutOfMemory` if the factor would exceed `factor_memory`.
    pub fn new(matrix: Matrix<'a>, problem: &Problem) -> Result<Self> {
        let order = problem.order;
        let mut shifted = Self {
            matrix,
            sparse: None,
            structure: None,
            max_bytes: problem.options.factor_memory.unwrap_or(DEFAULT_MAX_FACTOR_BYTES),
            entry_count: (order as f64).powi(2) / 2.0,
            multiplication_count: (order as f64).powi(3) / 6.0,
        };
        if problem.is_dense() {
            shifted.check_size(order.saturating_mul(order))?;
            return Ok(shifted);
        }
        let pattern = Pattern::new(matrix)?;
        let columns = pattern.as_faer();
        let mut forward = allocate_filled(order, 0, PURPOSE)?;
        let mut inverse = allocate_filled(order, 0, PURPOSE)?;
        let mut scratch = allocate_scratch(amd::order_scratch::<u32>(order, columns.row_idx().len()))?;
        let counts =
            amd::order(&mut forward, &mut inverse, columns, Default::default(), MemStack::new(&mut scratch))
                .map_err(convert_error)?;
        shifted.entry_count = counts.n_div + order as f64;
        shifted.multiplication_count = counts.n_mult_subs_ldl;
        shifted.check_size(shifted.entry_count as usize)?;
        shifted.sparse = Some(SparseAnalysis { pattern, permutation: [forward, inverse] });
        Ok(shifted)
    }

    fn check_size(&self, entry_count: usize) -> Result<()> {
        let bytes = entry_count.saturating_mul(size_of::<f64>());
        ensure!(
            bytes as u64 <= self.max_bytes,
            OutOfMemory,
            "the factor of A - sigma I needs about {bytes} bytes, but factor_memory is {}",
            self.max_bytes
        );
        Ok(())
    }

    /// The cost of [`Self::factorise_ldlt`], in sparse entries of a product with a panel.
    pub fn get_factor_cost(&self) -> f64 {
        let cost_per_entry =
            if self.sparse.is_some() { SPARSE_FACTOR_COST_PER_ENTRY } else { SOLVE_COST_PER_ENTRY };
        COST_PER_MULTIPLICATION * self.multiplication_count + cost_per_entry * self.entry_count
    }

    /// The cost of a solve with one panel for each row, in the same unit.
    pub fn get_solve_cost(&self) -> f64 {
        SOLVE_COST_PER_ENTRY * self.entry_count / self.matrix.row_count() as f64
    }

    fn compute_structure(&self) -> Result<Structure> {
        let order = self.matrix.row_count();
        let Some(SparseAnalysis { pattern, permutation: [forward, inverse] }) = &self.sparse else {
            return Structure::for_dense(order);
        };
        let ordering = SymmetricOrdering::Custom(PermRef::new_checked(forward, inverse, order));
        let params = CholeskySymbolicParams {
            supernodal_flop_ratio_threshold: SupernodalThreshold(-1.0),
            supernodal_params: SymbolicSupernodalParams { relax: Some(RELAXATION) },
            ..Default::default()
        };
        let symbolic = factorize_symbolic_cholesky(pattern.as_faer(), Side::Lower, ordering, params)
            .map_err(convert_error)?;
        let SymbolicCholeskyRaw::Supernodal(symbolic) = symbolic.raw() else {
            unreachable!("every ratio is above a negative threshold")
        };
        Structure::for_sparse(symbolic, forward)
    }

    /// LDLᵀ of `scale` · A − `shift` · I, without pivoting. `None` if a pivot is zero.
    pub fn factorise_ldlt(&mut self, scale: f64, shift: f64, poll: &mut Poll) -> Result<Option<Factor>> {
        let structure = match &self.structure {
            Some(structure) => structure.clone(),
            None => self.structure.insert(Rc::new(self.compute_structure()?)).clone(),
        };
        Ok(Ldlt::new(structure, self.matrix, scale, shift, poll)?.map(Factor::Ldlt))
    }

    /// LU of the same, with partial pivoting. `None` if a column has no pivot.
    pub fn factorise_lu(&self, scale: f64, shift: f64) -> Result<Option<Factor>> {
        let factor = if let Some(SparseAnalysis { pattern, .. }) = &self.sparse {
            // For any pivots, L and U fit in the pattern of the QR factorisation with the same column order.
            let max_entry_count = factorize_symbolic_qr(pattern.as_faer(), Default::default())
                .map_err(convert_error)?
                .len_val();
            self.check_size(max_entry_count)?;
            let values = pattern.collect_values(self.matrix, scale, shift)?;
            Lu::factorise_sparse(SparseColMatRef::new(pattern.as_faer(), &values), max_entry_count)?
        } else {
            let mut copy = self.matrix.copy_symmetric(scale)?;
            (0..copy.nrows()).for_each(|index| copy[(index, index)] -= shift);
            Some(Lu::factorise_dense(copy)?)
        };
        Ok(factor.map(Box::new).map(Factor::Lu))
    }
}
