//! Thick-restart block Lanczos, on a Chebyshev filter of the matrix where that saves time.
//!
//! A random block of b columns finds up to b copies of each eigenvalue. One panel is fastest, so a cold run has
//! b = 8. If eight of the values that it finds agree, there may be more, and it is replaced by a run with b ≥ k.

mod filter;
mod filter_selector;
mod krylov;
mod measurement;
mod orthonormalise;
mod solver;
mod warm_start;

use super::direct;
use super::matrix::Matrix;
use super::operator::Operator;
use super::output::Output;
use super::panels::WIDTH;
use super::problem::{Problem, StopReason};
use super::shift_invert::Router;
use crate::error::Result;
use krylov::Krylov;
use solver::{BasisLengths, LanczosSolver, SolverOutcome};

/// Whether the widest basis is small relative to the matrix.
pub fn is_applicable(problem: &Problem) -> bool {
    let width = problem.k.div_ceil(WIDTH).max(get_first_width(problem));
    problem.order > 160.max(WIDTH * (BasisLengths::new(problem.k, width, true).capacity + 3 * width))
}

/// The panels in a block of the first run.
fn get_first_width(problem: &Problem) -> usize {
    if problem.start.is_some() { (problem.k + warm_start::GUARD_COUNT).div_ceil(WIDTH) } else { 1 }
}

fn start_cold<'a, 'b: 'a>(
    operator: &Operator<'b>,
    problem: &'a Problem<'a>,
    width: usize,
) -> Result<LanczosSolver<'a>> {
    let mut solver = LanczosSolver::new(operator, problem, width)?;
    initialise_block(&mut solver.krylov, problem, None)?;
    Ok(solver)
}

/// Returns `None`, and leaves `output` unchanged, if it yields to the `router` or to the dense solver.
pub fn solve(
    operator: &mut Operator,
    problem: &Problem,
    router: &mut Router,
    output: &mut Output,
) -> Result<Option<StopReason>> {
    let relaxed_problem = problem.relax_tolerance();
    let mut problem = problem;
    let ops = operator.ops;
    let full_width = problem.k.div_ceil(WIDTH);
    let mut solver = LanczosSolver::new(operator, problem, get_first_width(problem))?;
    if problem.start.is_some() {
        operator.probe_random(problem, solver.krylov.panels()[0], solver.krylov.panels()[1])?;
        initialise_block(&mut solver.krylov, problem, problem.start)?;
        solver.is_warm = true;
    } else {
        // The probe's product is that of the first step.
        initialise_block(&mut solver.krylov, problem, None)?;
        operator.probe(problem, solver.krylov.panels()[0], solver.krylov.panels()[1])?;
        solver.krylov.finish_step()?;
    }
    if operator.is_inexact {
        problem = &relaxed_problem;
        solver.problem = problem;
    }
    let result = loop {
        match solver.converge(operator, router)? {
            SolverOutcome::Rerouted => return Ok(None),
            SolverOutcome::ClusterDetected => {
                drop(solver);
                solver = start_cold(operator, problem, full_width)?;
            }
            // Errors accumulate in a decomposition over its restarts, and a new one is free of them.
            SolverOutcome::Measured(result)
                if result.stop_reason == StopReason::Stalled && !solver.is_final =>
            {
                let width = full_width.max(solver.krylov.width);
                let old = std::mem::replace(&mut solver, LanczosSolver::new(operator, problem, width)?);
                solver.guaranteed_copies = old.guaranteed_copies;
                solver.is_warm = old.is_warm;
                solver.is_final = true;
                for (&source, &target) in old.krylov.panels().iter().zip(&solver.krylov.panels()[..width]) {
                    ops.sum_scaled(&[source], &[1.0], target);
                }
                solver.krylov.begin()?;
            }
            SolverOutcome::Measured(result)
                if result.stop_reason == StopReason::Converged
                    && solver.is_warm
                    && warm_start::is_guess_displaced(problem, &solver.krylov)? =>
            {
                drop(solver);
                solver = start_cold(operator, problem, 1)?;
            }
            SolverOutcome::Measured(result) => break result,
        }
    };

    if result.stop_reason.is_failure() && direct::is_affordable(problem) {
        return Ok(None);
    }

    let ranking = problem.rank_values(&result.values);
    let panels = solver.krylov.panels();
    let [values, residuals] = [&result.values, &result.residuals]
        .map(|unsorted| ranking.iter().map(|&index| unsorted[index]).collect::<Vec<_>>());
    output.record(operator.create_progress(&values, &residuals, result.converged));
    if let Some(vectors) = output.vectors {
        let arrays: Vec<_> = ranking.iter().map(|index| panels[index / WIDTH].as_ptr()).collect();
        // SAFETY: `row` is within the panels, and no task writes them.
        let entry = |row: usize, column: usize| unsafe {
            arrays[column].read((row * WIDTH + ranking[column] % WIDTH) as isize)
        };
        let shape = [problem.order, problem.k];
        // SAFETY: the bands are disjoint.
        ops.map_bands(|rows| unsafe { vectors.write(shape, rows, entry) });
    }
    Ok(Some(result.stop_reason))
}

/// Begins from a block of the guesses, padded with random columns.
///
/// A guess gets noise of √tol along every direction. Without it, an eigenvector that is not a leading one
/// would pass at once; [`warm_start`] covers the eigenvalues that are too close for the noise to reveal.
fn initialise_block(krylov: &mut Krylov, problem: &Problem, guesses: Option<Matrix>) -> Result<()> {
    let ops = krylov.ops;
    let mut squared_norms = vec![0.0; WIDTH * krylov.width];
    if let Some(guesses) = guesses {
        let mut max_abs = vec![f64::MIN_POSITIVE; guesses.column_count()];
        let panels = krylov.panels();
        guesses.for_each_entry(|_, column, x| max_abs[column] = max_abs[column].max(x.abs()));
        guesses.for_each_entry(|row, column, x| {
            let x = x / max_abs[column];
            squared_norms[column] += x * x;
            panels[column / WIDTH].set_element(row, column % WIDTH, x);
        });
    }
    let noise = problem.tol.max(problem.epsilon()).sqrt();
    for (index, squared_norms) in squared_norms.as_chunks::<WIDTH>().0.iter().enumerate() {
        let scales = squared_norms
            .map(|squared_norm| if squared_norm > 0.0 { 1.0 / (noise * squared_norm.sqrt()) } else { 0.0 });
        let key = krylov.next_key();
        ops.add_noise(krylov.panels()[index], scales, [1.0; WIDTH], key);
    }
    krylov.begin()
}
