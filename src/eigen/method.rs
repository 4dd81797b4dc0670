//! Selects the method for a problem, and the next one if that fails.

use super::operand::OperandSource;
use super::operator::Operator;
use super::output::Output;
use super::problem::{Problem, StopReason};
use super::shift_invert::Router;
use super::{direct, dsrg, lanczos, shift_invert, single, two_sided};
use crate::error::{Result, ensure};

pub fn solve(operator: &mut Operator, problem: &Problem, output: &mut Output) -> Result<StopReason> {
    let options = problem.options;
    if options.dsrg {
        return dsrg::solve(operator, problem, output);
    }
    let stop_reason = match (options.two_sided, options.sigma, problem.source) {
        (None, None, _) => iterate(operator, problem, output)?,
        _ if !lanczos::is_applicable(problem) => None,
        (Some(request), ..) => Some(two_sided::solve(operator, problem, request)?.write(operator, output)),
        (None, Some(sigma), OperandSource::Stored(matrix)) => {
            let solution = shift_invert::solve_near(operator, problem, matrix, sigma)?;
            (!solution.stop_reason.is_failure() || !direct::is_affordable(problem))
                .then(|| solution.write(operator, output))
        }
        (None, Some(_), OperandSource::Callback { .. }) => {
            ensure!(
                problem.order <= direct::MAX_FALLBACK_ORDER,
                Unsupported,
                "sigma and which=SM factorise the matrix, so an operator may have at most {} rows, not {}: pass the \
                 matrix's entries, or pass an operator that applies the inverse with which=magnitude",
                direct::MAX_FALLBACK_ORDER,
                problem.order
            );
            None
        }
    };
    stop_reason.map_or_else(|| direct::solve(operator, problem, output), Ok)
}

/// Runs Lanczos for one end of the spectrum. `None` leaves the problem to the dense solver.
fn iterate(operator: &mut Operator, problem: &Problem, output: &mut Output) -> Result<Option<StopReason>> {
    let mut router = Router::new(problem);
    let mut is_single = single::is_preferred(problem);
    let should_examine_entries = router.is_open() && !problem.is_dense() && lanczos::is_applicable(problem);
    if should_examine_entries || (is_single && matches!(problem.source, OperandSource::Stored(_))) {
        operator.validate(problem)?;
    }
    if should_examine_entries {
        router.examine_entries(operator, problem);
    }
    // It repeats only after a change that happens once: to blocks, or to a router that has a factorisation.
    loop {
        if let Some(inverse) = router.take_inverse() {
            let solution = shift_invert::solve_smallest(operator, problem, inverse)?;
            if !solution.stop_reason.is_failure() {
                return Ok(Some(solution.write(operator, output)));
            }
        }
        if is_single {
            if let Some(solution) = single::solve(operator, problem, &mut router)? {
                return Ok(Some(solution.write(operator, output)));
            }
            is_single = router.has_inverse();
        } else if !lanczos::is_applicable(problem) {
            return Ok(None);
        } else {
            let stop_reason = lanczos::solve(operator, problem, &mut router, output)?;
            if !router.has_inverse() {
                return Ok(stop_reason);
            }
        }
    }
}

/// The passes that an iterative method may still take.
pub fn count_remaining_passes(operator: &Operator, problem: &Problem) -> u64 {
    let max_passes = problem.options.max_passes.unwrap_or(match direct::is_affordable(problem) {
        true => direct::estimate_cost_in_passes(operator),
        false => 20 * problem.order.max(5000) as u64,
    });
    max_passes.saturating_sub(operator.work.passes)
}
