//! A stream of tiles: the tuning-free DSRG step on each, with running means of the iterate X̄ and of X̄ᵀ tile X̄.

use faer::Mat;

use super::convergence::ConvergenceMonitor;
use super::estimate::StreamEstimate;
use crate::eigen::dsrg::{Iterate, MatrixTile, get_averaging_weight};
use crate::error::{ErrorKind, Result};
use crate::linalg::dense::{self, Eigenpairs};
use crate::parallel::ThreadPool;

/// Tiles between two orthonormalisations of the iterate.
const ORTHONORMALISATION_INTERVAL: u64 = 256;

pub struct TileSolver {
    pub iterate: Iterate,
    /// (n, k).
    pub mean: Mat<f64>,
    /// (k, k). Divided by `share`, it estimates X̄ᵀAX̄.
    pub projected: Mat<f64>,
    /// (1, 1): the running mean of the tiles' shares.
    pub share: Mat<f64>,
    pub count: u64,
    /// `None` after a checkpoint of format 1, which has no record of the earlier tiles.
    pub monitor: Option<Box<ConvergenceMonitor>>,
}

impl TileSolver {
    pub fn new(order: usize, k: usize, seed: u64) -> Result<Self> {
        let iterate = Iterate::new(dense::generate_gaussian(order, k, seed)?)?;
        let mean = dense::zeros(order, k)?;
        let monitor = Some(Box::new(ConvergenceMonitor::new(order, k)?));
        Ok(Self { iterate, mean, projected: dense::zeros(k, k)?, share: Mat::zeros(1, 1), count: 0, monitor })
    }

    pub fn push(&mut self, tile: &MatrixTile, share: f64) -> Result<()> {
        let (order, k) = self.mean.shape();
        let mut scratch = dense::zeros(order, 1)?;
        let scratch = scratch.col_as_slice_mut(0);
        if self.count % ORTHONORMALISATION_INTERVAL == ORTHONORMALISATION_INTERVAL - 1 {
            self.iterate.orthonormalise()?;
        }
        self.count += 1;
        (0..k).for_each(|column| self.iterate.step(tile, column, 1.0, None, scratch));
        self.iterate.average_into(&mut self.mean, self.count);

        let weight = get_averaging_weight(self.count);
        let rows = tile.corner[0]..tile.corner[0] + tile.shape[0];
        self.share[(0, 0)] += weight * (share - self.share[(0, 0)]);
        // A mean of unit vectors has a norm slightly below 1.
        let norms: Vec<f64> = self.mean.col_iter().map(|column| column.norm_l2().max(1e-8)).collect();
        for column in 0..k {
            scratch[rows.clone()].fill(0.0);
            tile.add_product(self.mean.col_as_slice(column), scratch);
            for row in 0..k {
                let sample = dense::dot(&self.mean.col_as_slice(row)[rows.clone()], &scratch[rows.clone()]);
                let mean = &mut self.projected[(row, column)];
                *mean += weight * (sample / (norms[row] * norms[column]) - *mean);
            }
        }
        if let Some(monitor) = &mut self.monitor {
            monitor.record_tile(tile, share, self.count, &self.mean, &norms);
        }
        Ok(())
    }

    pub fn read(&self, pool: &ThreadPool) -> Result<StreamEstimate> {
        let Eigenpairs { values, vectors: rotation } =
            dense::compute_symmetrised_eigenpairs(self.projected.as_ref())?;
        let values: Vec<f64> = values.iter().map(|value| value / self.share[(0, 0)]).collect();
        let vectors = dense::multiply_tall(
            pool,
            dense::compute_orthonormal_basis(self.mean.as_ref())?.as_ref(),
            rotation.as_ref(),
        )?;
        let status = self.monitor.as_ref().map_or(Ok(()), |monitor| {
            monitor.check_coverage()?;
            monitor.check_residuals(pool, &values, vectors.as_ref(), rotation.as_ref())
        });
        match status {
            Err(cause) if cause.kind() != ErrorKind::NotConverged => Err(cause),
            status => Ok(StreamEstimate { values, vectors, status }),
        }
    }
}
