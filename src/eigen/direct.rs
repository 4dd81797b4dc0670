//! The dense solver, for a matrix that is not much larger than a Lanczos basis would be, or on which
//! Lanczos has failed.

use std::ops::Range;

use faer::{Mat, MatRef};

use super::operand::OperandSource;
use super::operator::Operator;
use super::output::Output;
use super::panels::WIDTH;
use super::problem::{Problem, RESIDUAL_FLOOR, RESOLUTION, StopReason};
use super::solution::Solution;
use super::tridiagonal::FactoredEigenvectors;
use crate::dtype::Dtype;
use crate::error::Result;
use crate::linalg::dense;
use crate::parallel::partition::split_chunks;

/// Up to this order it needs seconds, and under a gigabyte.
pub const MAX_FALLBACK_ORDER: usize = 4096;
/// The columns of a dense product between two polls.
const POLL_COLUMNS: usize = 128;

/// Whether it may serve as the fallback for Lanczos.
pub fn is_affordable(problem: &Problem) -> bool {
    problem.order <= MAX_FALLBACK_ORDER && problem.options.max_passes.is_none()
}

/// Its estimated time, in passes over the matrix.
pub fn estimate_cost_in_passes(operator: &Operator) -> u64 {
    let order = operator.ops.order as f64;
    (order + 0.2 * order * order / operator.cost) as u64
}

pub fn solve(operator: &mut Operator, problem: &Problem, output: &mut Output) -> Result<StopReason> {
    if operator.work.products < WIDTH as u64 * operator.work.passes.max(1) {
        operator.validate(problem)?;
    }
    let solution = Solution::catch_cancellation(DenseSolver { operator, problem }.solve(), problem)?;
    Ok(solution.write(operator, output))
}

/// The eigenvectors for a range of the eigenvalues.
struct Level {
    indices: Range<usize>,
    /// In terms of `basis`, if there is one.
    vectors: FactoredEigenvectors,
    basis: Option<Mat<f64>>,
}

struct DenseSolver<'a, 'b> {
    operator: &'a mut Operator<'b>,
    problem: &'a Problem<'a>,
}

impl DenseSolver<'_, '_> {
    fn poll(&mut self) -> Result<()> {
        self.operator.poll(self.problem.k)
    }

    /// The operator's product with the matrix of `column_count` columns whose entries are `get_entry(row, column)`.
    fn apply(&mut self, column_count: usize, get_entry: impl Fn(usize, usize) -> f64) -> Result<Mat<f64>> {
        let mut product = dense::zeros(self.problem.order, column_count)?;
        for columns in split_chunks(0..column_count, WIDTH) {
            self.poll()?;
            let get_entry = |row, column| get_entry(row, columns.start + column);
            self.operator.multiply_columns(get_entry, product.get_mut(.., columns.clone()))?;
        }
        Ok(product)
    }

    /// The operator's entries.
    fn copy_matrix(&mut self) -> Result<Mat<f64>> {
        let order = self.problem.order;
        let OperandSource::Stored(matrix) = self.problem.source else {
            return self.apply(order, |row, column| f64::from(row == column));
        };
        self.operator.count_pass(order);
        matrix.copy_symmetric(self.operator.scale)
    }

    fn multiply(&mut self, left: MatRef<f64>, right: MatRef<f64>) -> Result<Mat<f64>> {
        let mut product = dense::zeros(left.nrows(), right.ncols())?;
        for columns in split_chunks(0..right.ncols(), POLL_COLUMNS) {
            self.poll()?;
            let pool = self.operator.ops.context.pool;
            dense::multiply_tall_into(
                pool,
                product.get_mut(.., columns.clone()),
                left,
                right.get(.., columns),
            );
        }
        Ok(product)
    }

    /// The descending eigenvalues of the symmetric part of `matrix`, and its eigenvectors.
    fn decompose(&mut self, matrix: MatRef<f64>) -> Result<(Vec<f64>, FactoredEigenvectors)> {
        let order = matrix.nrows();
        let mut lower = dense::zeros(order, order)?;
        for column in 0..order {
            self.poll()?;
            (column..order)
                .for_each(|row| lower[(row, column)] = 0.5 * (matrix[(row, column)] + matrix[(column, row)]));
        }
        let arch = self.operator.ops.context.arch;
        FactoredEigenvectors::new(arch, lower, self.problem.k, &mut || self.poll())
    }

    /// The eigenvectors of the eigenvalues with these indices, which must be within `level`.
    fn compute_vectors(&mut self, level: &Level, indices: impl Iterator<Item = usize>) -> Result<Mat<f64>> {
        let indices: Vec<usize> = indices.map(|index| index - level.indices.start).collect();
        let vectors = level.vectors.compute_vectors(&indices, &mut || self.poll())?;
        match &level.basis {
            Some(basis) => self.multiply(basis.as_ref(), vectors.as_ref()),
            None => Ok(vectors),
        }
    }

    /// The dense solver's errors are of the size ε‖A‖. If a requested eigenvalue is not far above that, the problem is
    /// solved again on the span of all such eigenvectors, with new products. The large eigenvalues have no component in
    /// that span, so only the products' own errors remain. `values` descend.
    fn refine_small_pairs(&mut self, values: &mut [f64], outer: &Level) -> Result<Option<Level>> {
        let norm = values[outer.indices.start].abs().max(values[outer.indices.end - 1].abs());
        let limit = RESIDUAL_FLOOR * self.problem.epsilon() * norm / RESOLUTION;
        let indices =
            values.partition_point(|&value| value >= limit)..values.partition_point(|&value| value > -limit);
        if !self
            .problem
            .select_values(values, self.operator.scale)
            .iter()
            .any(|index| indices.contains(index))
        {
            return Ok(None);
        }
        let basis = self.compute_vectors(outer, indices.clone())?;
        let images = self.apply(indices.len(), |row, column| basis[(row, column)])?;
        let projected = self.multiply(basis.transpose(), images.as_ref())?;
        let (small_values, vectors) = self.decompose(projected.as_ref())?;
        // Rounding must not move a value past those outside the range.
        for (value, small_value) in values[indices.clone()].iter_mut().zip(small_values) {
            *value = small_value.clamp(-limit, limit);
        }
        Ok(Some(Level { indices, vectors, basis: Some(basis) }))
    }

    fn solve(&mut self) -> Result<Solution> {
        let problem = &if self.operator.is_inexact { self.problem.relax_tolerance() } else { *self.problem };
        let Problem { order, k, .. } = *problem;
        let matrix = self.copy_matrix()?;
        let (mut values, vectors) = self.decompose(matrix.as_ref())?;
        let mut levels = vec![Level { indices: 0..order, vectors, basis: None }];
        // Stored f32 entries are exact in f64, where the dense solver is more accurate than any product in f32.
        let should_refine =
            problem.dtype == Dtype::F64 || matches!(problem.source, OperandSource::Callback { .. });
        // Two refinements reach ε‖A‖ times a further ε, below which the eigenvectors' errors dominate.
        while should_refine
            && levels.len() < 3
            && let Some(level) = self.refine_small_pairs(&mut values, &levels[levels.len() - 1])?
        {
            levels.push(level);
        }

        let selected = problem.select_values(&values, self.operator.scale);
        let get_depth = |index: usize| levels.iter().rposition(|level| level.indices.contains(&index));
        let mut vectors = dense::zeros(order, k)?;
        for (depth, level) in levels.iter().enumerate() {
            let columns = (0..k).filter(|&column| get_depth(selected[column]) == Some(depth));
            let level_vectors =
                self.compute_vectors(level, columns.clone().map(|column| selected[column]))?;
            columns
                .zip(level_vectors.col_iter())
                .for_each(|(column, vector)| vectors.col_mut(column).copy_from(vector));
        }
        let norm = values[0].abs().max(values[order - 1].abs());
        let values: Vec<f64> = selected.iter().map(|&index| values[index]).collect();
        let images = self.multiply(matrix.as_ref(), vectors.as_ref())?;
        let residuals = dense::compute_residuals(images.as_ref(), vectors.as_ref(), &values);
        let converged = problem.count_converged(&values, &residuals, problem.epsilon() * norm);
        let stop_reason = match () {
            () if !self.operator.report_progress(&values, &residuals, converged) => StopReason::Cancelled,
            () if converged == k => StopReason::Converged,
            () => StopReason::Stalled,
        };
        Ok(Solution { values, residuals, vectors, converged, stop_reason })
    }
}
