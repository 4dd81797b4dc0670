//! The entry points of `eigs`, which validate their arguments.

use std::time::Duration;

use super::context::with_context;
use super::matrix::Matrix;
use super::method;
use super::operand::{MultiplyFn, Operand};
use super::operator::Operator;
use super::output::{Output, Progress};
use super::problem::Problem;
use super::reporter::Reporter;
use crate::error::{Result, ensure};
use crate::options::eigen::{EIGS, EigenOptions};

/// The optional arguments of [`eigs_with`].
#[derive(Default)]
#[non_exhaustive]
pub struct Extras<'a> {
    /// A warm start: a dense matrix whose 1 to k columns are guesses at eigenvectors.
    pub start: Option<Matrix<'a>>,
    /// Called on the calling thread as the estimates improve. It returns whether to continue.
    pub progress: Option<&'a mut dyn FnMut(&Progress) -> bool>,
    /// The minimum time before each call of `progress`.
    pub progress_interval: Duration,
}

/// Finds as many eigenpairs as `output` has capacity for, in the part of the spectrum that `which` and `sigma` select.
///
/// The errors `NotConverged` and `Cancelled` fill `output` with the current estimates. Other errors leave it unchanged.
pub fn eigs<'a>(operand: impl Into<Operand<'a>>, options: &str, output: &mut Output) -> Result<()> {
    eigs_with(operand.into(), options, Extras::default(), output)
}

/// Like [`eigs`], with a warm start or a progress callback.
pub fn eigs_with(mut operand: Operand, options: &str, extras: Extras, output: &mut Output) -> Result<()> {
    let defaults = EigenOptions { block_size: operand.default_block_size, ..Default::default() };
    let options = EigenOptions::parse_with_defaults(options, EIGS, defaults)?;
    let order = operand.order()?;
    let k = output.check(order)?;
    ensure!(
        options.dsrg || (options.step.is_none() && options.tiles.is_none()),
        InvalidOption,
        "options step and tiles need method=dsrg"
    );
    if let Some(start) = extras.start {
        start.check_dense("start", order, 1..=k)?;
    }
    ensure!(
        extras.start.is_none() || options.block_size != Some(1),
        InvalidOption,
        "a warm start needs blocks of vectors, but block_size is 1"
    );
    let source = operand.source;
    let problem = Problem { start: extras.start, ..Problem::new(source, order, k, operand.dtype(), options) };
    with_context(options.threads, source.count_elements(order) + 8 * order * k, |context| {
        let multiply = operand.multiply.as_deref_mut().map(|multiply| multiply as &mut MultiplyFn);
        let progress = extras.progress.map(|progress| progress as &mut dyn FnMut(&Progress) -> bool);
        let reporter = Reporter::new(progress, extras.progress_interval, context.caller_mode);
        let mut operator = Operator::new(context, multiply, reporter, &problem)?;
        method::solve(&mut operator, &problem, output)?.into_result(&problem, output)
    })
}
