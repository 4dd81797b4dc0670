//! The doubly stochastic step of Xu, Zhao, Cao and Li (2016): one tile of the matrix, one column of X.
//!
//! ```text
//! u[I] = weight · A[I, J] X[J, c]        g = (I − XXᵀ) u        x_c ← (2 x_c + αg) / (1 + α²‖g‖²/4) − x_c
//! ```
//!
//! The last is the Cayley retraction along one column, which keeps X orthonormal.

use faer::Mat;

use super::tile::MatrixTile;
use crate::error::Result;
use crate::linalg::dense;

/// The iterate, and the accumulators of its adaptive step size.
pub struct Iterate {
    /// (n, k), orthonormal.
    pub x: Mat<f64>,
    /// (k, 1): Σ‖g‖² for each column.
    pub squared_norm_sums: Mat<f64>,
}

impl Iterate {
    pub fn new(start: Mat<f64>) -> Result<Self> {
        let squared_norm_sums = Mat::zeros(start.ncols(), 1);
        Ok(Self { x: dense::compute_qr(start)?.q, squared_norm_sums })
    }

    /// Updates one column, with the step size `step_size`, or 1/√Σ‖g‖² if that is `None`. `g` is scratch of n entries.
    pub fn step(
        &mut self,
        tile: &MatrixTile,
        column: usize,
        weight: f64,
        step_size: Option<f64>,
        g: &mut [f64],
    ) {
        g.fill(0.0);
        tile.add_product(self.x.col_as_slice(column), g);
        let mut rows = tile.corner[0]..tile.corner[0] + tile.shape[0];
        let initial_squared_norm = dense::dot(g, g);
        // Twice, because one projection loses orthogonality.
        for _ in 0..2 {
            let overlaps: Vec<f64> = (0..self.x.ncols())
                .map(|other| dense::dot(&self.x.col_as_slice(other)[rows.clone()], &g[rows.clone()]))
                .collect();
            for (other, overlap) in overlaps.into_iter().enumerate() {
                g.iter_mut().zip(self.x.col_as_slice(other)).for_each(|(g, x)| *g -= overlap * x);
            }
            rows = 0..g.len();
        }
        let norm = dense::dot(g, g).sqrt();
        // The remainder may be only rounding errors, which the adaptive step size would amplify to a full step.
        if norm <= 1e-14 * initial_squared_norm.sqrt() {
            return;
        }
        self.squared_norm_sums[(column, 0)] += (weight * norm).powi(2);
        let step_size = step_size
            .unwrap_or_else(|| self.squared_norm_sums[(column, 0)].max(f64::MIN_POSITIVE).sqrt().recip());
        let step_norm = (step_size * weight * norm).min(1e100);
        let normaliser = 1.0 / (1.0 + step_norm * step_norm / 4.0);
        let x_factor = 2.0 * normaliser - 1.0;
        let g_factor = step_norm * normaliser / norm;
        self.x
            .col_as_slice_mut(column)
            .iter_mut()
            .zip(g)
            .for_each(|(x, g)| *x = x_factor * *x + g_factor * *g);
    }

    /// Restores the orthonormality that rounding errors degrade.
    pub fn orthonormalise(&mut self) -> Result<()> {
        self.x = dense::compute_orthonormal_basis(self.x.as_ref())?;
        Ok(())
    }

    /// mean ← mean + 4/(count + 3) · (X − mean), which discounts the early iterates.
    pub fn average_into(&self, mean: &mut Mat<f64>, count: u64) {
        let weight = get_averaging_weight(count);
        for column in 0..mean.ncols() {
            let pairs = mean.col_as_slice_mut(column).iter_mut().zip(self.x.col_as_slice(column));
            pairs.for_each(|(mean, x)| *mean += weight * (x - *mean));
        }
    }
}

pub fn get_averaging_weight(count: u64) -> f64 {
    4.0 / (count as f64 + 3.0)
}
