//! Prevents a warm start from missing an eigenvalue that its guesses are orthogonal to.
//!
//! Good guesses converge sooner than random vectors can reveal such an eigenvalue. So the block also has random
//! columns, and the run continues until the *guard vectors*, the Ritz pairs after the requested ones, have nearly
//! converged too. They grow from those columns, so a larger eigenvalue would have appeared before them. If one does, it
//! displaces a guess, which then is mistaken for a guard vector; that run is discarded for a cold one.

use super::filter::Filter;
use super::krylov::{Krylov, RitzPairs};
use crate::eigen::panels::WIDTH;
use crate::eigen::problem::Problem;
use crate::error::Result;
use crate::linalg::dense;
use crate::options::eigen::Which;
use crate::parallel::partition::split_chunks;

/// The minimum number of columns that a block has beyond the k requested ones. All of those are random.
pub const GUARD_COUNT: usize = 2;
/// The largest component that a guard may have along eigenvectors that belong among the requested ones.
const MAX_MISSED_COMPONENT: f64 = 0.01;

/// Whether the guards are known to belong below the requested pairs. A guard that is tied with those needs only a
/// residual of `tie_limit`.
pub fn has_guards_converged(problem: &Problem, ritz: &RitzPairs, filter: &Filter, tie_limit: f64) -> bool {
    // With which=magnitude there is a guard at each end of the spectrum.
    let guard_count = if problem.options.which == Which::Magnitude { 2 } else { 1 };
    let last_key = problem.get_sort_key(ritz.values[problem.k - 1]);
    (problem.k..problem.k + guard_count).all(|index| {
        let Some(&image) = ritz.values.get(index) else { return false };
        let residual = ritz.residuals[index];
        residual <= MAX_MISSED_COMPONENT * (last_key - problem.get_sort_key(image))
            || residual * filter.get_min_residual_factor(image) <= tie_limit
    })
}

/// Whether some combination of the guesses is mostly outside the span of the requested vectors, which are the first k
/// of `krylov`.
pub fn is_guess_displaced(problem: &Problem, krylov: &Krylov) -> Result<bool> {
    let Some(start) = problem.start else { return Ok(false) };
    let mut guesses = dense::zeros(problem.order, start.column_count())?;
    start.for_each_entry(|row, column, x| guesses[(row, column)] = x);
    for column in 0..guesses.ncols() {
        dense::normalise(guesses.subcols_mut(column, 1));
    }
    let mut overlaps = dense::zeros(problem.k, guesses.ncols())?;
    for (panel_index, indices) in split_chunks(0..problem.k, WIDTH).enumerate() {
        let panel = krylov.panels()[panel_index];
        let vectors = dense::from_fn(problem.order, indices.len(), |row, lane| panel.get_element(row, lane))?;
        overlaps
            .subrows_mut(indices.start, indices.len())
            .copy_from(dense::multiply(vectors.transpose(), guesses.as_ref()));
    }
    // For coefficients c, cᵀ · excess · c is the squared norm of the combination within the span, less half of all.
    let gram = dense::compute_gram(krylov.ops.context.pool, guesses.as_ref());
    let excess = dense::multiply(overlaps.transpose(), overlaps.as_ref()) - &gram * 0.5;
    let min_excess = dense::compute_eigenpairs(excess.as_ref())?.values[guesses.ncols() - 1];
    // Guesses that are linearly dependent give 0, with rounding errors.
    Ok(min_excess < -1e-10 * gram.norm_max())
}
