//! A block Lanczos decomposition B V = V T + W R Eᵀ, where B is a filter of the operator, with full
//! reorthogonalisation and thick restarts. Lengths count panels.

use faer::{Mat, MatRef};

use super::filter::Filter;
use super::orthonormalise::orthonormalise;
use crate::eigen::operator::{Operator, Recurrence, create_nonfinite_error};
use crate::eigen::panels::{PanelBuffer, PanelOps, PanelRef, WIDTH};
use crate::eigen::problem::Problem;
use crate::error::Result;
use crate::linalg::dense::{self, Eigenpairs};
use crate::random::mix_key;

/// The eigenpairs of T, by descending sort key.
pub struct RitzPairs {
    pub values: Vec<f64>,
    pub vectors: Mat<f64>,
    /// ‖B V s − value · V s‖ for each.
    pub residuals: Vec<f64>,
}

pub struct RayleighQuotients {
    pub values: Vec<f64>,
    pub residuals: Vec<f64>,
}

pub struct Krylov<'a> {
    pub ops: PanelOps<'a>,
    /// V, then W, then free panels. The last `width` are the filter's scratch block.
    buffer: PanelBuffer,
    pub width: usize,
    pub capacity: usize,
    /// The length of V.
    pub len: usize,
    /// Steps since [`Self::begin`].
    pub steps: usize,
    /// B W is orthogonal to the panels before this one.
    first_coupled: usize,
    /// The lower triangle of T.
    projected: Mat<f64>,
    remainder: Mat<f64>,
    /// The loss of orthogonality that is not corrected.
    pub tolerance: f64,
    key: u64,
}

impl<'a> Krylov<'a> {
    pub fn new(ops: PanelOps<'a>, width: usize, capacity: usize, key: u64) -> Result<Self> {
        let buffer = ops.allocate(capacity + 2 * width)?;
        let projected = dense::zeros(WIDTH * capacity, WIDTH * capacity)?;
        Ok(Self {
            ops,
            buffer,
            width,
            capacity,
            len: 0,
            steps: 0,
            first_coupled: 0,
            projected,
            remainder: Mat::new(),
            tolerance: 0.0,
            key,
        })
    }

    pub fn panels(&self) -> &[PanelRef<'_>] {
        self.buffer.panels()
    }

    /// Raises the capacity of V by `extra` panels.
    pub fn grow(&mut self, extra: usize) -> Result<()> {
        let order = WIDTH * (self.capacity + extra);
        let old_order = WIDTH * self.capacity;
        let mut projected = dense::zeros(order, order)?;
        projected.submatrix_mut(0, 0, old_order, old_order).copy_from(&self.projected);
        self.buffer.append(self.ops.allocate(extra)?);
        self.projected = projected;
        self.capacity += extra;
        Ok(())
    }

    pub fn next_key(&mut self) -> u64 {
        self.key = mix_key(self.key, 0);
        self.key
    }

    pub fn is_full(&self) -> bool {
        self.len + self.width > self.capacity
    }

    /// Resets the decomposition, with the first `width` panels as the starting block.
    pub fn begin(&mut self) -> Result<()> {
        self.len = 0;
        self.steps = 0;
        self.first_coupled = 0;
        let key = self.next_key();
        orthonormalise(&self.ops, &self.panels()[..self.width], self.width, 0, 0.0, key).map(drop)
    }

    /// Moves W into V, and finds the next.
    pub fn step(&mut self, operator: &mut Operator, filter: &Filter) -> Result<()> {
        let width = self.width;
        let end = self.len + width;
        let panels = self.panels();
        filter.apply(
            operator,
            &panels[self.len..end],
            &panels[end..end + width],
            &panels[panels.len() - width..],
        )?;
        self.finish_step()
    }

    /// The rest of a step, once the block after W holds B W.
    pub fn finish_step(&mut self) -> Result<()> {
        let key = self.next_key();
        let width = self.width;
        let end = self.len + width;
        self.steps += 1;
        let factors = orthonormalise(
            &self.ops,
            &self.panels()[..end + width],
            width,
            self.first_coupled,
            self.tolerance,
            key,
        )?;
        let mut rows = self.projected.submatrix_mut(WIDTH * self.len, 0, WIDTH * width, WIDTH * end);
        rows.copy_from(factors.overlap.transpose());
        self.remainder = factors.remainder;
        self.first_coupled = self.len;
        self.len = end;
        Ok(())
    }

    /// It must follow a step.
    pub fn compute_ritz_pairs(&self, problem: &Problem) -> Result<RitzPairs> {
        let order = WIDTH * self.len;
        let Eigenpairs { values, vectors } =
            dense::compute_eigenpairs(self.projected.submatrix(0, 0, order, order))?;
        let ranking = problem.rank_ritz_values(&values);
        let vectors = dense::from_fn(order, order, |row, column| vectors[(row, ranking[column])])?;
        Ok(self.build_ritz_pairs(ranking.iter().map(|&index| values[index]).collect(), vectors))
    }

    /// The coefficients of W in B V · vectors: the residuals, in the basis W.
    fn compute_residuals(&self, vectors: MatRef<f64>) -> Mat<f64> {
        let block = WIDTH * self.width;
        dense::multiply(self.remainder.as_ref(), vectors.subrows(vectors.nrows() - block, block))
    }

    fn build_ritz_pairs(&self, values: Vec<f64>, vectors: Mat<f64>) -> RitzPairs {
        let residuals =
            self.compute_residuals(vectors.as_ref()).col_iter().map(|residual| residual.norm_l2()).collect();
        RitzPairs { values, vectors, residuals }
    }

    /// The same pairs, with the `tied` ones recombined so that their residuals ascend.
    pub fn refine_ties(&self, ritz: &RitzPairs, tied: &[usize]) -> Result<RitzPairs> {
        let span =
            dense::from_fn(ritz.values.len(), tied.len(), |row, column| ritz.vectors[(row, tied[column])])?;
        let rotation =
            dense::compute_singular_triplets(self.compute_residuals(span.as_ref()).as_ref())?.right;
        let refined_vectors = dense::multiply(span.as_ref(), rotation.reverse_cols());
        let mut vectors = dense::copy(ritz.vectors.as_ref())?;
        tied.iter()
            .zip(refined_vectors.col_iter())
            .for_each(|(&column, vector)| vectors.col_mut(column).copy_from(vector));
        Ok(self.build_ritz_pairs(ritz.values.clone(), vectors))
    }

    /// Replaces the first panels by V · coefficients.
    pub fn rotate(&self, coefficients: MatRef<f64>) {
        let panels = self.panels();
        self.ops.combine(&panels[..self.len], coefficients, &panels[..coefficients.ncols() / WIDTH], &[]);
    }

    /// Shrinks V to the first `keep` panels of Ritz vectors.
    pub fn restart(&mut self, ritz: &RitzPairs, keep: usize) {
        let keep = keep.min(self.len);
        self.rotate(ritz.vectors.subcols(0, WIDTH * keep));
        self.buffer.rotate_right(keep..self.len + self.width, self.width);
        self.projected.fill(0.0);
        (0..WIDTH * keep).for_each(|index| self.projected[(index, index)] = ritz.values[index]);
        self.len = keep;
        self.first_coupled = 0;
    }

    /// The Rayleigh quotients under the operator itself of the columns of the panels that hold V's first `k`
    /// columns, and their true residuals.
    pub fn measure(&self, operator: &mut Operator, k: usize) -> Result<RayleighQuotients> {
        let mut values = Vec::new();
        let mut residuals = Vec::new();
        let panels = self.panels();
        for block in panels[..k.div_ceil(WIDTH)].chunks(self.width) {
            let images = &panels[panels.len() - block.len()..];
            operator.apply(Recurrence::PRODUCT_ONLY, block, block, images)?;
            for (&x, &image) in block.iter().zip(images) {
                let products = self.ops.compute_inner_products(&[image, x], &[x]);
                let get_quotient =
                    |column: usize| products[(column, column)] / products[(WIDTH + column, column)];
                let coefficients = Mat::from_fn(2 * WIDTH, WIDTH, |row, column| match row {
                    _ if row == WIDTH + column => -get_quotient(column),
                    _ => f64::from(row == column),
                });
                let gram = self.ops.combine(&[image, x], coefficients.as_ref(), &[image], &[image]);
                values.extend((0..WIDTH).map(get_quotient));
                residuals.extend((0..WIDTH).map(|column| gram[(column, column)].sqrt()));
            }
        }
        if !residuals.iter().all(|residual| residual.is_finite()) {
            return Err(create_nonfinite_error());
        }
        Ok(RayleighQuotients { values, residuals })
    }
}
