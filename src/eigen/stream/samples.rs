//! A stream of samples, kept as Σ xxᵀ ≈ FFᵀ + ρI + BBᵀ.
//!
//! F has r orthogonal columns, a few more than are requested, and B buffers new samples. When B is full the two
//! are merged as CLEAN merges a sketch into its basis:
//!
//! ```text
//! K = [F, B]        (w, V) = eig(KᵀK)        σ = Σ (w after the first r) / (n − r)
//! F' = K V √(1 − (σ + e)/w), over the first r        ρ' = ρ + σ
//! ```
//!
//! The truncated trace is distributed over all directions. If it were discarded, the kept directions would gain noise
//! that the others lose, and a weak component would never displace them.
//!
//! A direction that arrives late would still be truncated at every merge. So, as in Frequent Directions, a merge that
//! truncates an eigenvalue δ removes a trace of at least δr/2, and at most δ in any direction: e takes the deficit
//! from the last columns of F. Hence, for any order of the samples and any j < r/2,
//!
//! ```text
//! ‖Σ xxᵀ − FFᵀ − ρI‖ ≤ Σ δ ≤ (the sum of the eigenvalues of Σ xxᵀ after the first j) / (r/2 − j)
//! ```
//!
//! Noise is truncated in many directions at once, and then e is 0.

use faer::Mat;

use super::estimate::StreamEstimate;
use crate::eigen::matrix::{CooEntry, Matrix, MatrixStorage};
use crate::error::{Result, error};
use crate::linalg::dense::{self, Eigenpairs};
use crate::memory::ensure_headroom;
use crate::parallel::ThreadPool;

pub struct SampleSketch {
    /// (n, 2r): F, then B.
    pub columns: Mat<f64>,
    /// (n, 1). It stays zero unless samples are centred.
    pub mean: Mat<f64>,
    /// (1, 1): ρ.
    pub floor: Mat<f64>,
    pub count: u64,
    /// (n, r). Allocated with the rest, so that a push cannot fail half-way for lack of it.
    scratch: Mat<f64>,
}

impl SampleSketch {
    pub fn new(order: usize, k: usize) -> Result<Self> {
        let rank = (2 * k + 8).next_multiple_of(8).min(order);
        let [columns, mean, scratch] = [2 * rank, 1, rank].map(|columns| dense::zeros(order, columns));
        Ok(Self { columns: columns?, mean: mean?, floor: Mat::zeros(1, 1), count: 0, scratch: scratch? })
    }

    fn rank(&self) -> usize {
        self.scratch.ncols()
    }

    pub fn push(&mut self, pool: &ThreadPool, batch: Matrix, center: bool) -> Result<()> {
        let order = batch.column_count();
        let rank = self.rank();
        // A sparse batch's entries, by sample.
        let mut entries = Vec::new();
        if let MatrixStorage::Sparse(_) = batch.storage {
            (entries.try_reserve_exact(batch.entry_count()))
                .map_err(|_| error!(OutOfMemory, "cannot allocate a copy of the samples"))?;
            batch.for_each_entry(|row, column, x| {
                entries.push(CooEntry { row: row as u32, column: column as u32, value: x })
            });
            ensure_headroom(size_of_val(&entries[..]), "sorting the samples")?;
            entries.sort_by_key(|entry| entry.row);
        }
        let mut entries = entries.into_iter().peekable();
        let mut next_row = 0;
        while next_row < batch.row_count() {
            let buffered_count = (self.count % rank as u64) as usize;
            let first = rank + buffered_count;
            let len = (rank - buffered_count).min(batch.row_count() - next_row);
            let mut destination = self.columns.subcols_mut(first, len);
            if let MatrixStorage::Dense(_) = batch.storage {
                batch
                    .get_block([next_row..next_row + len, 0..order])
                    .for_each_entry(|row, column, x| destination[(column, row)] = x);
            }
            while let Some(CooEntry { row, column, value: x }) =
                entries.next_if(|entry| (entry.row as usize) < next_row + len)
            {
                destination[(column as usize, row as usize - next_row)] += x;
            }
            for column in first..first + len {
                self.count += 1;
                if center {
                    self.center_sample(column);
                }
            }
            next_row += len;
            if buffered_count + len == rank {
                self.floor[(0, 0)] += merge(pool, &self.columns, &mut self.scratch)?;
                self.columns.subcols_mut(0, rank).copy_from(&self.scratch);
                self.columns.subcols_mut(rank, rank).fill(0.0);
            }
        }
        Ok(())
    }

    /// Welford's update: the scatter about the mean grows by yyᵀ, with y = √(1 − 1/t) (x − the mean before x).
    fn center_sample(&mut self, column: usize) {
        let weight = 1.0 / self.count as f64;
        let scale = (1.0 - weight).sqrt();
        for (x, mean) in self.columns.col_as_slice_mut(column).iter_mut().zip(self.mean.col_as_slice_mut(0)) {
            let deviation = *x - *mean;
            *x = scale * deviation;
            *mean += weight * deviation;
        }
    }

    pub fn read(&self, pool: &ThreadPool) -> Result<StreamEstimate> {
        let mut factor = dense::zeros(self.columns.nrows(), self.rank())?;
        let floor = self.floor[(0, 0)] + merge(pool, &self.columns, &mut factor)?;
        let Eigenpairs { values, vectors } = dense::compute_factor_eigenpairs(pool, factor)?;
        let values = values.iter().map(|value| (value + floor) / self.count as f64).collect();
        Ok(StreamEstimate { values, vectors, status: Ok(()) })
    }
}

/// Writes F' to `factor`, and returns σ.
fn merge(pool: &ThreadPool, columns: &Mat<f64>, factor: &mut Mat<f64>) -> Result<f64> {
    let (order, rank) = factor.shape();
    let Eigenpairs { values, vectors } =
        dense::compute_eigenpairs(dense::compute_gram(pool, columns.as_ref()).as_ref())?;
    let truncated_trace = values[rank..].iter().sum::<f64>().max(0.0);
    let floor_increment = if order > rank { truncated_trace / (order - rank) as f64 } else { 0.0 };
    let max_truncated = if order > rank { values[rank].max(floor_increment) } else { 0.0 };
    let mut deficit = 0.5 * rank as f64 * max_truncated - truncated_trace - rank as f64 * floor_increment;
    let mut scales = vec![0.0; rank];
    for index in (0..rank).rev() {
        let extra = deficit.clamp(0.0, max_truncated - floor_increment);
        deficit -= extra;
        if values[index] > floor_increment + extra {
            scales[index] = (1.0 - (floor_increment + extra) / values[index]).sqrt();
        }
    }
    let coefficients = dense::from_fn(2 * rank, rank, |row, column| vectors[(row, column)] * scales[column])?;
    dense::multiply_tall_into(pool, factor.as_mut(), columns.as_ref(), coefficients.as_ref());
    Ok(floor_increment)
}
