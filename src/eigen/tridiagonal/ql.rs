//! The implicit QL iteration on a tridiagonal matrix. It records its rotations, and applies them in reverse to the
//! coordinate vectors of the requested eigenvalues.

use faer::Mat;
use pulp::Arch;

use crate::eigen::reporter::Poll;
use crate::error::{Result, ensure};
use crate::linalg::dense;
use crate::linalg::simd::vectorize;
use crate::memory::{allocate_zeros, ensure_capacity};
use crate::parallel::partition::split_chunks;

/// The eigenvectors that the rotations are applied to at once. One row of them stays in registers.
const BATCH_COLUMNS: usize = 32;
const MAX_SWEEPS_PER_VALUE: usize = 100;

#[derive(Clone, Copy)]
struct Rotation {
    cosine: f64,
    sine: f64,
}

/// Rotations of adjacent coordinates, from the pair (`last` − 1, `last`) towards lower indices.
struct Sweep {
    last: usize,
    rotation_count: usize,
}

pub struct Rotations {
    arch: Arch,
    sweeps: Vec<Sweep>,
    rotations: Vec<Rotation>,
    /// The coordinate at which each eigenvalue, in descending order, converged.
    coordinates: Vec<usize>,
}

impl Rotations {
    /// Also returns the descending eigenvalues. `subdiagonal` ends with a zero.
    pub fn new(
        arch: Arch,
        mut diagonal: Vec<f64>,
        mut subdiagonal: Vec<f64>,
        poll: &mut Poll,
    ) -> Result<(Vec<f64>, Self)> {
        let coordinates = (0..diagonal.len()).collect();
        let mut result = Self { arch, sweeps: Vec::new(), rotations: Vec::new(), coordinates };
        result.diagonalise(&mut diagonal, &mut subdiagonal, poll)?;
        result.coordinates.sort_by(|&a, &b| diagonal[b].total_cmp(&diagonal[a]));
        Ok((result.coordinates.iter().map(|&coordinate| diagonal[coordinate]).collect(), result))
    }

    /// The implicit QL iteration with Wilkinson's shift.
    fn diagonalise(&mut self, diagonal: &mut [f64], subdiagonal: &mut [f64], poll: &mut Poll) -> Result<()> {
        let order = diagonal.len();
        let norm = diagonal.iter().zip(&*subdiagonal).fold(0.0, |max, (a, b)| (a.abs() + b.abs()).max(max));
        for first in 0..order {
            poll()?;
            for sweep_count in 0.. {
                // The relative test keeps the small eigenvalues of a graded matrix accurate. Within a cluster, the
                // rounding errors of a long sweep can keep an entry at a few ε‖T‖.
                let floor = norm * (sweep_count.max(4) / 4 - 1) as f64;
                let is_negligible = |&index: &usize| {
                    subdiagonal[index].abs()
                        <= f64::EPSILON * floor.max(diagonal[index].abs() + diagonal[index + 1].abs())
                };
                let last = (first..order - 1).find(is_negligible).unwrap_or(order - 1);
                if last == first {
                    break;
                }
                ensure!(sweep_count < MAX_SWEEPS_PER_VALUE, NonFinite, "the arithmetic overflowed");
                let old_count = self.rotations.len();
                let sweep_capacity = self.sweeps.len() + 1;
                ensure_capacity(
                    &mut self.rotations,
                    old_count + last - first,
                    "the dense solver's rotations",
                )?;
                ensure_capacity(&mut self.sweeps, sweep_capacity, "the dense solver's rotations")?;
                run_sweep(&mut diagonal[first..=last], &mut subdiagonal[first..=last], &mut self.rotations);
                self.sweeps.push(Sweep { last, rotation_count: self.rotations.len() - old_count });
            }
        }
        Ok(())
    }

    /// The first entry of each eigenvector.
    pub fn compute_first_row(&self) -> Vec<f64> {
        let mut row = vec![0.0; self.coordinates.len()];
        row[0] = 1.0;
        let mut rotations = self.rotations.iter();
        for sweep in &self.sweeps {
            let indices = (sweep.last - sweep.rotation_count..sweep.last).rev();
            for (index, &Rotation { cosine, sine }) in indices.zip(&mut rotations) {
                let upper = row[index];
                let lower = row[index + 1];
                row[index] = cosine * upper - sine * lower;
                row[index + 1] = sine * upper + cosine * lower;
            }
        }
        self.coordinates.iter().map(|&coordinate| row[coordinate]).collect()
    }

    /// The eigenvectors of the eigenvalues with these indices.
    pub fn compute_vectors(&self, indices: &[usize], poll: &mut Poll) -> Result<Mat<f64>> {
        let order = self.coordinates.len();
        let mut vectors = dense::zeros(order, indices.len())?;
        let mut batch = allocate_zeros(order * BATCH_COLUMNS, "the dense solver's vectors")?;
        let batch = batch.as_chunks_mut::<BATCH_COLUMNS>().0;
        for columns in split_chunks(0..indices.len(), BATCH_COLUMNS) {
            batch.fill([0.0; BATCH_COLUMNS]);
            for (lane, column) in columns.clone().enumerate() {
                batch[self.coordinates[indices[column]]][lane] = 1.0;
            }
            let mut remaining = &self.rotations[..];
            for sweep in self.sweeps.iter().rev() {
                poll()?;
                let rotations;
                (remaining, rotations) = remaining.split_at(remaining.len() - sweep.rotation_count);
                let rows = &mut batch[sweep.last - sweep.rotation_count..=sweep.last];
                vectorize!(self.arch, |_| rotate_rows(rows, rotations));
            }
            for (lane, column) in columns.enumerate() {
                (0..order).for_each(|row| vectors[(row, column)] = batch[row][lane]);
            }
        }
        Ok(vectors)
    }
}

/// One QL step on an unreduced block. `rotations` must have capacity for a rotation for each subdiagonal entry.
fn run_sweep(diagonal: &mut [f64], subdiagonal: &mut [f64], rotations: &mut Vec<Rotation>) {
    let last = diagonal.len() - 1;
    let slope = (diagonal[1] - diagonal[0]) / (2.0 * subdiagonal[0]);
    let shift = diagonal[0] - subdiagonal[0] / (slope + slope.hypot(1.0).copysign(slope));
    let mut pivot = diagonal[last] - shift;
    let mut rotation = Rotation { cosine: 1.0, sine: 1.0 };
    let mut correction = 0.0;
    for index in (0..last).rev() {
        let bulge = rotation.sine * subdiagonal[index];
        let coupling = rotation.cosine * subdiagonal[index];
        let square = bulge * bulge + pivot * pivot;
        let radius = if square > 1e-280 { square.sqrt() } else { bulge.hypot(pivot) };
        subdiagonal[index + 1] = radius;
        if radius == 0.0 {
            // The bulge underflowed, so the block splits here.
            diagonal[index + 1] -= correction;
            subdiagonal[last] = 0.0;
            return;
        }
        rotation = Rotation { cosine: pivot / radius, sine: bulge / radius };
        rotations.push(rotation);
        let corrected = diagonal[index + 1] - correction;
        let mixed = (diagonal[index] - corrected) * rotation.sine + 2.0 * rotation.cosine * coupling;
        correction = rotation.sine * mixed;
        diagonal[index + 1] = corrected + correction;
        pivot = rotation.cosine * mixed - coupling;
    }
    diagonal[0] -= correction;
    subdiagonal[0] = pivot;
    subdiagonal[last] = 0.0;
}

/// Applies one sweep's `rotations`, last first, to the adjacent pairs of `rows`.
#[inline(always)]
fn rotate_rows(rows: &mut [[f64; BATCH_COLUMNS]], rotations: &[Rotation]) {
    let mut upper = rows[0];
    for (index, &Rotation { cosine, sine }) in rotations.iter().rev().enumerate() {
        let lower = rows[index + 1];
        let row = &mut rows[index];
        for lane in 0..BATCH_COLUMNS {
            row[lane] = cosine * upper[lane] + sine * lower[lane];
            upper[lane] = cosine * lower[lane] - sine * upper[lane];
        }
    }
    rows[rotations.len()] = upper;
}
