//! DSRG-EIGS: stochastic Riemannian ascent of tr(XᵀAX), one tile and one column at a time.
//!
//! With `step=c` it is the paper's method: tiles are drawn in proportion to their norms, columns uniformly, and
//! step t has the size c/t. Without it, A is shifted to a trace of zero, each epoch visits every tile in
//! shuffled order, each column sets its own step size, and the iterates are averaged.

mod iterate;
mod sampler;
mod tile;

use faer::Mat;
pub use iterate::{Iterate, get_averaging_weight};
pub use tile::MatrixTile;

use super::operand::OperandSource;
use super::operator::Operator;
use super::output::Output;
use super::problem::{Problem, StopReason};
use crate::error::{Result, ensure, error};
use crate::linalg::dense::{self, Eigenpairs};
use crate::memory::allocate_zeros;
use crate::options::eigen::Which;
use crate::parallel::ThreadPool;
use sampler::Sampler;

pub const DEFAULT_TOL: f64 = 1e-2;
const DEFAULT_PASSES: u64 = 10_000;
const DEFAULT_TILES: usize = 4;

struct RitzEstimate {
    values: Vec<f64>,
    vectors: Mat<f64>,
    residuals: Vec<f64>,
}

/// The Ritz pairs of the span of `x`, in one pass over `tiles`.
fn compute_ritz_pairs(pool: &ThreadPool, tiles: &[MatrixTile], x: &Mat<f64>) -> Result<RitzEstimate> {
    let basis = dense::compute_orthonormal_basis(x.as_ref())?;
    let mut images = dense::zeros(x.nrows(), x.ncols())?;
    for tile in tiles {
        for column in 0..x.ncols() {
            tile.add_product(basis.col_as_slice(column), images.col_as_slice_mut(column));
        }
    }
    let projected = dense::multiply(basis.transpose(), images.as_ref());
    let Eigenpairs { values, vectors: rotation } = dense::compute_symmetrised_eigenpairs(projected.as_ref())?;
    let [vectors, images] =
        [basis, images].map(|tall| dense::multiply_tall(pool, tall.as_ref(), rotation.as_ref()));
    let vectors = vectors?;
    let residuals = dense::compute_residuals(images?.as_ref(), vectors.as_ref(), &values);
    Ok(RitzEstimate {
        values: values.iter().map(|value| value + tiles[0].shift).collect(),
        vectors,
        residuals,
    })
}

pub fn solve(operator: &mut Operator, problem: &Problem, output: &mut Output) -> Result<StopReason> {
    let order = problem.order;
    let k = problem.k;
    let options = problem.options;
    let OperandSource::Stored(matrix) = problem.source else {
        return Err(error!(
            Unsupported,
            "method=dsrg samples the matrix's entries, so it cannot take an operator"
        ));
    };
    ensure!(
        options.which != Which::Magnitude && options.sigma.is_none(),
        Unsupported,
        "method=dsrg finds one end of the spectrum, so it takes neither sigma nor which=magnitude, LM, SM or BE"
    );
    operator.validate(problem)?;

    let tile_size = order.div_ceil(options.tiles.unwrap_or(DEFAULT_TILES));
    let mut sampler = Sampler::new(MatrixTile::grid(matrix, tile_size, operator.scale), problem)?;
    let mut start = dense::generate_gaussian(order, k, options.seed)?;
    if let Some(guesses) = problem.start {
        let unit = dense::floor_power_of_two(guesses.compute_max_abs()?);
        guesses.for_each_entry(|row, column, x| start[(row, column)] = x / unit);
    }
    let mut iterate = Iterate::new(start)?;
    let mut mean = dense::zeros(order, k)?;
    let mut scratch = allocate_zeros(order, "a vector of the matrix's order")?;
    let max_passes = options.max_passes.unwrap_or(DEFAULT_PASSES);
    let mut next_check_epoch = 8;
    for epoch in 1.. {
        match options.step {
            Some(step_constant) => sampler.run_random_epoch(
                &mut iterate,
                step_constant / operator.scale.abs(),
                epoch - 1,
                &mut scratch,
            ),
            None => sampler.run_shuffled_epoch(&mut iterate, &mut scratch),
        }
        iterate.orthonormalise()?;
        iterate.average_into(&mut mean, if options.step.is_some() { 1 } else { epoch });
        operator.count_pass(k);
        let is_out_of_passes = operator.work.passes + 2 > max_passes;
        // A convergence check costs a pass, so the interval between checks grows. The penultimate epoch has none,
        // because it would exceed `max_passes`.
        if !is_out_of_passes && (epoch < next_check_epoch || operator.work.passes + 3 > max_passes) {
            continue;
        }
        next_check_epoch = epoch + (epoch / 8).max(8);
        let RitzEstimate { values, vectors, residuals } =
            compute_ritz_pairs(operator.ops.context.pool, &sampler.tiles, &mean)?;
        operator.count_pass(k);
        // A large multiple of the identity in A must not make every vector pass. The scaled norm is about 1.
        let get_magnitude = |value: f64| value.abs().min((value - sampler.mean_value).abs());
        let is_converged = |(&value, &residual): (&f64, &f64)| {
            residual <= problem.get_threshold(get_magnitude(value), 100.0 * problem.epsilon())
        };
        let converged = values.iter().zip(&residuals).filter(|&pair| is_converged(pair)).count();

        let stop_reason = match () {
            () if !operator.report_progress(&values, &residuals, converged) => StopReason::Cancelled,
            () if converged == k => StopReason::Converged,
            () if is_out_of_passes => StopReason::OutOfPasses,
            () => continue,
        };
        output.record(operator.create_progress(&values, &residuals, converged));
        output.set_vectors(vectors.as_ref());
        return Ok(stop_reason);
    }
    unreachable!("the passes are limited")
}
