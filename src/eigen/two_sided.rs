//! Requests for eigenvalues from both ends of the spectrum, as two solves for one end each.

use super::method;
use super::operator::Operator;
use super::output::Output;
use super::problem::{Problem, StopReason};
use super::solution::Solution;
use crate::error::Result;
use crate::linalg::dense;
use crate::memory::allocate_zeros;
use crate::options::eigen::{EigenOptions, TwoSided, Which};
use crate::random::mix_key;

pub fn solve(operator: &mut Operator, problem: &Problem, request: TwoSided) -> Result<Solution> {
    let Problem { order, k, options, .. } = *problem;
    // The eigenvalues that are farthest from sigma are at the ends of the matrix's own spectrum.
    let (counts, sigma) = match request {
        TwoSided::BothEnds => ([k / 2, k.div_ceil(2)], options.sigma),
        TwoSided::Farthest => ([k, k], None),
    };
    let mut values = vec![0.0; counts[0] + counts[1]];
    let mut vectors = allocate_zeros(order * values.len(), "the eigenvectors of both ends")?;
    let mut stop_reason = StopReason::Converged;
    let mut unconverged_count = 0;
    let parts = [(Which::Smallest, 0..counts[0]), (Which::Largest, counts[0]..values.len())];
    for (which, indices) in parts.into_iter().filter(|(_, indices)| !indices.is_empty()) {
        // If one eigenspace reaches both ends, different seeds give independent vectors from it.
        let seed = mix_key(options.seed, indices.start as u64);
        let options = EigenOptions { which, sigma, seed, two_sided: None, ..options };
        let part = Problem { k: indices.len(), options, start: None, ..*problem };
        let part_vectors = &mut vectors[order * indices.start..order * indices.end];
        let mut output = Output::new(&mut values[indices]).with_columns(part_vectors);
        let part_stop_reason = method::solve(operator, &part, &mut output)?;
        unconverged_count += part.k - output.work.converged as usize;
        if part_stop_reason != StopReason::Converged {
            stop_reason = part_stop_reason;
        }
    }

    values.iter_mut().for_each(|value| *value *= operator.scale);
    let selected = problem.select_values(&values, operator.scale);
    let values: Vec<f64> = selected.iter().map(|&index| values[index]).collect();
    let vectors = dense::from_fn(order, k, |row, column| vectors[order * selected[column] + row])?;
    let vectors = dense::compute_qr(vectors)?.q;
    let mut images = dense::zeros(order, k)?;
    operator.multiply_columns(|row, column| vectors[(row, column)], images.as_mut())?;
    let residuals = dense::compute_residuals(images.as_ref(), vectors.as_ref(), &values);
    let converged = k.saturating_sub(unconverged_count);
    Ok(Solution { values, residuals, vectors, converged, stop_reason })
}
