//! Tests, in memory that does not grow with the tile count, whether a stream of tiles has found the eigenpairs.
//!
//! Both tests weight tile t by t(t + 1)(t + 2), as the stream's running means do:
//!
//! - **Coverage** counts the tiles that contain each entry of a sample. A missing or repeated tile changes the matrix.
//! - **The residual** is that of Aᵀ. The iterate converges to eigenvectors of the sum of the tiles, so the residual of
//!   the transpose is large both before convergence and when that sum is not symmetric.

use std::ops::Range;

use faer::{Mat, MatRef};

use crate::eigen::dsrg::MatrixTile;
use crate::error::{Result, ensure};
use crate::linalg::dense;
use crate::parallel::ThreadPool;

/// The sample is a grid of entries with at most this many rows and columns.
const MAX_GRID_SIDE: usize = 64;
/// How far an entry's coverage may differ from the mean, as a fraction of it.
const COVERAGE_TOLERANCE: f64 = 0.3;
/// The limit on a residual, relative to its eigenvalue.
const RESIDUAL_TOLERANCE: f64 = 0.1;
/// An eigenvalue counts as zero if it and its residual are within this fraction of the eigenvalues' root mean square.
const ZERO_TOLERANCE: f64 = 0.02;
/// Its residual may also be this fraction of the magnitude of the eigenvalues that were not found.
const ZERO_RESIDUAL_TOLERANCE: f64 = 0.05;

/// Indices into [`ConvergenceMonitor::totals`].
#[derive(Clone, Copy)]
enum Accumulator {
    /// Σ share, without weights.
    Passes,
    WeightedShares,
    /// The weighted sum of the tiles' squared Frobenius norms.
    WeightedSquares,
    /// The number of tiles whose share was not their area over n².
    CustomShares,
}

pub struct ConvergenceMonitor {
    /// The weighted count for each entry of the grid.
    pub coverage: Mat<f64>,
    /// (n, k): the weighted sum of tileᵀ X̄.
    pub transposed_images: Mat<f64>,
    /// (4, 1), indexed by [`Accumulator`].
    pub totals: Mat<f64>,
}

impl ConvergenceMonitor {
    pub fn new(order: usize, k: usize) -> Result<Self> {
        let side = order.min(MAX_GRID_SIDE);
        let transposed_images = dense::zeros(order, k)?;
        Ok(Self { coverage: dense::zeros(side, side)?, transposed_images, totals: Mat::zeros(4, 1) })
    }

    fn get_total(&self, accumulator: Accumulator) -> f64 {
        self.totals[(accumulator as usize, 0)]
    }

    /// The matrix's row or column for a row or column of the grid. The first and the last are included.
    fn get_matrix_index(&self, grid_index: usize) -> usize {
        grid_index * (self.transposed_images.nrows() - 1) / (self.coverage.nrows() - 1).max(1)
    }

    /// The rows of the grid among `len` rows of the matrix from `start`; likewise for columns.
    fn get_grid_range(&self, start: usize, len: usize) -> Range<usize> {
        let count_below = |end: usize| {
            (0..self.coverage.nrows()).take_while(|&index| self.get_matrix_index(index) < end).count()
        };
        count_below(start)..count_below(start + len)
    }

    /// Adds tile number `count`, counted from 1. `norms` are the norms of the columns of X̄, which is `mean`.
    pub fn record_tile(&mut self, tile: &MatrixTile, share: f64, count: u64, mean: &Mat<f64>, norms: &[f64]) {
        let weight = count as f64 * (count as f64 + 1.0) * (count as f64 + 2.0);
        let [rows, columns] = [0, 1].map(|axis| self.get_grid_range(tile.corner[axis], tile.shape[axis]));
        for column in columns {
            self.coverage.col_as_slice_mut(column)[rows.clone()].iter_mut().for_each(|sum| *sum += weight);
        }
        for (index, norm) in norms.iter().enumerate() {
            let vector = &mean.col_as_slice(index)[tile.corner[0]..];
            let image = &mut self.transposed_images.col_as_slice_mut(index)[tile.corner[1]..];
            let factor = weight / norm;
            tile.for_each_entry(|row, column, x| image[column] += factor * x * vector[row]);
        }
        let mut squared_norm = 0.0;
        tile.for_each_entry(|_, _, x| squared_norm += x * x);
        let area_share = (tile.shape[0] * tile.shape[1]) as f64 / (mean.nrows() as f64).powi(2);
        let is_custom = (share / area_share - 1.0).abs() > 1e-6;
        for (accumulator, term) in [
            (Accumulator::Passes, share),
            (Accumulator::WeightedShares, weight * share),
            (Accumulator::WeightedSquares, weight * squared_norm),
            (Accumulator::CustomShares, f64::from(is_custom)),
        ] {
            self.totals[(accumulator as usize, 0)] += term;
        }
    }

    /// Fails unless the tiles have covered the sampled entries evenly. With custom shares there is no such test, since
    /// tiles may then be omitted or overlap.
    pub fn check_coverage(&self) -> Result<()> {
        if self.get_total(Accumulator::CustomShares) > 0.0 {
            return Ok(());
        }
        let side = self.coverage.nrows();
        let get_ratio =
            |entry: (usize, usize)| self.coverage[entry] / self.get_total(Accumulator::WeightedShares);
        let entries = (0..side * side).map(|index| (index / side, index % side));
        let outlier =
            entries.max_by(|&a, &b| (get_ratio(a) - 1.0).abs().total_cmp(&(get_ratio(b) - 1.0).abs()));
        let (row, column) = outlier.expect("the grid is not empty");
        let ratio = get_ratio((row, column));
        ensure!(
            (ratio - 1.0).abs() <= COVERAGE_TOLERANCE,
            NotConverged,
            "the tiles cover the matrix unevenly: after {:.1} passes, entry ({}, {}), counted from 0, has {ratio:.2} \
             times the mean coverage; expected 1 ± {COVERAGE_TOLERANCE}. Push all tiles of both triangles hundreds of \
             times, or give share if tiles of zeros are omitted",
            self.get_total(Accumulator::Passes),
            self.get_matrix_index(row),
            self.get_matrix_index(column)
        );
        Ok(())
    }

    /// Fails unless the pairs have small residuals. `vectors` are X̄ · `rotation`.
    pub fn check_residuals(
        &self,
        pool: &ThreadPool,
        values: &[f64],
        vectors: MatRef<f64>,
        rotation: MatRef<f64>,
    ) -> Result<()> {
        let share_sum = self.get_total(Accumulator::WeightedShares);
        let scaled_rotation =
            dense::from_fn(values.len(), values.len(), |row, column| rotation[(row, column)] / share_sum)?;
        let images = dense::multiply_tall(pool, self.transposed_images.as_ref(), scaled_rotation.as_ref())?;
        let order = vectors.nrows() as f64;
        let mean_square = self.get_total(Accumulator::WeightedSquares) / share_sum / order;
        let found_mean_square = values.iter().map(|value| value * value).sum::<f64>() / order;
        let zero_limit = ZERO_TOLERANCE * mean_square.sqrt();
        // A residual r shifts an eigenvalue by about r² over its distance from the eigenvalues that were not found.
        let rest_magnitude = (mean_square - found_mean_square).max(0.0).sqrt();
        for (index, residual) in
            dense::compute_residuals(images.as_ref(), vectors, values).into_iter().enumerate()
        {
            let magnitude = values[index].abs();
            let limit = if magnitude <= zero_limit {
                zero_limit.max(ZERO_RESIDUAL_TOLERANCE * rest_magnitude)
            } else {
                RESIDUAL_TOLERANCE * (magnitude * magnitude.max(rest_magnitude)).sqrt()
            };
            ensure!(
                residual <= limit,
                NotConverged,
                "after {:.1} passes over the tiles, eigenpair {index}, counted from 0, has a residual of about \
                 {residual:.1e}; expected at most {limit:.1e}. Either more passes are needed, or the tiles do not add \
                 up to a symmetric matrix",
                self.get_total(Accumulator::Passes)
            );
        }
        Ok(())
    }
}
