//! A Lanczos decomposition A V = V T + w cᵀ with thick restarts. V is the first `len` vectors and w the next, and cᵀ is
//! the row after T.
//!
//! It reorthogonalises in every step for the caller's products, and otherwise only as often as the tolerance requires.

use faer::Mat;
use pulp::Arch;

use super::Estimates;
use super::orthogonality::OrthogonalityLoss;
use super::vectors::VectorSet;
use crate::eigen::operator::Operator;
use crate::eigen::problem::Problem;
use crate::eigen::thresholds::{SpectrumScale, Thresholds};
use crate::eigen::tridiagonal::FactoredEigenvectors;
use crate::error::Result;
use crate::linalg::dense;
use crate::options::eigen::Which;
use crate::random::mix_key;

const MAX_ORTHOGONALISATION_ROUNDS: usize = 4;
/// The fraction of the smallest residual limit that the loss of orthogonality may add to the decomposition.
const LOSS_FRACTION: f64 = 0.05;
/// Above this loss, the Ritz values would change too.
const MAX_LOSS: f64 = 1e-9;

/// The number of vectors in V. A longer basis saves products, and costs orthogonalisation.
pub fn get_capacity(problem: &Problem) -> usize {
    if problem.has_caller_products() { (3 * problem.k + 32).max(96) } else { 2 * problem.k + 28 }
}

/// The eigenpairs of T, by descending sort key.
pub struct RitzPairs {
    pub estimates: Estimates,
    /// Their rows are in reverse order.
    vectors: FactoredEigenvectors,
    /// The index in `vectors` of each pair.
    ranking: Vec<usize>,
    /// The signed residuals.
    couplings: Vec<f64>,
}

pub struct Decomposition<'a> {
    pub problem: &'a Problem<'a>,
    pub vectors: VectorSet<'a>,
    /// The lower triangle of T, and then cᵀ.
    projected: Mat<f64>,
    pub len: usize,
    pub steps: usize,
    pub scale: SpectrumScale,
    /// The largest difference between an entry of VᵀAV and its transpose.
    pub asymmetry: f64,
    pub loss: OrthogonalityLoss,
    /// The largest component that a delayed reorthogonalisation has removed, which is an error of the decomposition.
    max_correction: f64,
}

impl<'a> Decomposition<'a> {
    /// The first two of `vectors` must be a unit vector and its product with the caller's matrix. `factor` is the
    /// operator's scale.
    pub fn new(problem: &'a Problem<'a>, vectors: VectorSet<'a>, factor: f64) -> Result<Self> {
        let capacity = get_capacity(problem);
        let mut decomposition = Self {
            problem,
            vectors,
            projected: dense::zeros(capacity + 1, capacity)?,
            len: 0,
            steps: 0,
            scale: SpectrumScale { norm: 0.0, far_magnitude: 0.0, factor },
            asymmetry: 0.0,
            loss: OrthogonalityLoss::default(),
            max_correction: 0.0,
        };
        decomposition.finish_step()?;
        Ok(decomposition)
    }

    pub fn get_thresholds(&self) -> Thresholds<'a> {
        Thresholds::new(self.problem, self.scale, 0.0)
    }

    /// The Ritz value and the entry of c for each vector of V, after a restart.
    pub fn iterate_retained(&self) -> impl Iterator<Item = (f64, f64)> {
        (0..self.len).map(|index| (self.projected[(index, index)], self.projected[(self.len, index)]))
    }

    pub fn step(&mut self, operator: &mut Operator) -> Result<()> {
        self.vectors.multiply(operator, self.len, self.len + 1)?;
        self.finish_step()
    }

    /// Moves w into V, once the vector after it holds its product with the caller's matrix.
    fn finish_step(&mut self) -> Result<()> {
        let len = self.len;
        let next = len + 1;
        let mut entry = self.scale.factor * self.vectors.compute_dot(len, next)?;
        let couplings = self.projected.get(len, ..len).iter().copied().chain([entry]);
        let terms: Vec<_> = couplings.map(|x| -x).enumerate().filter(|&(_, x)| x != 0.0).collect();
        let mut norm = self.vectors.combine(next, self.scale.factor, &terms);
        let was_orthogonal = self.loss.is_zero();
        let mut is_independent = !self.loss.advance(entry, norm);
        for round in 0..MAX_ORTHOGONALISATION_ROUNDS {
            if is_independent {
                break;
            }
            let remaining_norm = if round == 0 && !was_orthogonal {
                let (corrections, _) = self.vectors.project_out(0..len, [len, next])?;
                self.max_correction =
                    corrections.iter().fold(self.max_correction, |max, [_, x]| x.abs().max(max));
                let (corrections, [remaining_norm]) = self.vectors.project_out(len..next, [next])?;
                entry += corrections[0][0];
                remaining_norm
            } else {
                let (corrections, [remaining_norm]) = self.vectors.project_out(0..next, [next])?;
                entry += corrections[len][0];
                self.asymmetry = corrections[..len].iter().fold(self.asymmetry, |max, [x]| x.abs().max(max));
                remaining_norm
            };
            is_independent = remaining_norm > (0.7 * norm).max(self.problem.epsilon().powi(2));
            norm = remaining_norm;
        }
        self.projected[(len, len)] = entry;
        self.projected[(next, len)] = if is_independent { norm } else { 0.0 };
        if !is_independent {
            self.vectors.fill_gaussian(next, mix_key(self.problem.options.seed, 2 + self.steps as u64));
            self.vectors.project_out(0..next, [next])?;
            (_, [norm]) = self.vectors.project_out(0..next, [next])?;
        }
        self.vectors.combine(next, norm.recip(), &[]);
        self.len = next;
        self.steps += 1;
        Ok(())
    }

    /// It must follow a step, so that only the last entry of c is not zero.
    pub fn compute_ritz_pairs(&mut self, arch: Arch) -> Result<RitzPairs> {
        let last = self.len - 1;
        // In reverse order, only the rows from before the last restart need reflections.
        let reversed =
            dense::from_fn(self.len, self.len, |row, column| self.projected[(last - column, last - row)])?;
        let (values, vectors) = FactoredEigenvectors::new(arch, reversed, 0, &mut || Ok(()))?;
        self.scale.norm = self.scale.norm.max(values[0].abs()).max(values[last].abs());
        if self.problem.options.which != Which::Magnitude {
            self.scale.far_magnitude = self.scale.far_magnitude.max(values[last].abs());
        }
        let ranking = self.problem.rank_ritz_values(&values);
        let last_row = vectors.compute_first_row();
        let couplings: Vec<f64> =
            ranking.iter().map(|&index| self.projected[(self.len, last)] * last_row[index]).collect();
        let estimates = Estimates {
            values: ranking.iter().map(|&index| values[index]).collect(),
            residuals: couplings.iter().map(|coupling| coupling.abs()).collect(),
        };
        self.update_loss_limit([values[last], values[0]], estimates.values[self.problem.k - 1]);
        Ok(RitzPairs { estimates, vectors, ranking, couplings })
    }

    /// `spectrum` is the range of the Ritz values, and `last_value` the last requested one.
    fn update_loss_limit(&mut self, spectrum: [f64; 2], last_value: f64) {
        let problem = self.problem;
        self.loss.spectrum = [self.loss.spectrum[0].min(spectrum[0]), self.loss.spectrum[1].max(spectrum[1])];
        self.loss.noise = self.loss.noise.max(self.asymmetry).max(problem.epsilon() * self.scale.norm);
        // A negative Ritz value may still rise to zero, whose limit is lower.
        if !problem.has_caller_products() && problem.get_sort_key(last_value) > 0.0 {
            let target = self.get_thresholds().get_target(last_value, &[]);
            self.loss.limit = (LOSS_FRACTION * target / self.scale.norm).min(MAX_LOSS);
        }
    }

    /// Shrinks V to the Ritz vectors with these indices.
    pub fn restart(&mut self, ritz: &RitzPairs, indices: &[usize]) -> Result<()> {
        let len = self.len;
        let keep = indices.len();
        if !self.loss.is_zero() {
            let (components, _) = self.vectors.project_out(0..len, [len])?;
            let coupling = self.projected[(len, len - 1)];
            self.max_correction =
                components.iter().fold(self.max_correction, |max, [x]| (coupling * x).abs().max(max));
            self.loss.reset();
        }
        // Those errors were within the span of V, but later vectors are not orthogonal to its discarded part.
        self.loss.noise = self.loss.noise.max(self.max_correction);
        let unranked: Vec<usize> = indices.iter().map(|&index| ritz.ranking[index]).collect();
        let reversed = ritz.vectors.compute_vectors(&unranked, &mut || Ok(()))?;
        let coefficients =
            dense::from_fn(len + 1, keep + 1, |row, column| match (row < len, column < keep) {
                (true, true) => reversed[(len - 1 - row, column)],
                (is_basis_row, is_basis_column) => f64::from(is_basis_row == is_basis_column),
            })?;
        self.vectors.rotate(coefficients.as_ref())?;
        self.projected.fill(0.0);
        for (position, &index) in indices.iter().enumerate() {
            self.projected[(position, position)] = ritz.estimates.values[index];
            self.projected[(keep, position)] = ritz.couplings[index];
        }
        self.len = keep;
        Ok(())
    }

    /// Restores the orthonormality of the requested vectors, after a restart.
    pub fn orthonormalise_requested(&mut self) -> Result<()> {
        // The vectors of a transformed problem are orthonormalised by its caller.
        if self.loss.limit == 0.0 || self.problem.transform.is_some() {
            return Ok(());
        }
        for index in 0..self.problem.k {
            let (_, [norm]) = self.vectors.project_out(0..index, [index])?;
            self.vectors.combine(index, norm.recip(), &[]);
        }
        Ok(())
    }
}
