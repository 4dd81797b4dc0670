//! Eigenpairs of a matrix that arrives as samples or as tiles, and is never stored in full.

mod checkpoint;
mod convergence;
mod estimate;
mod samples;
mod tiles;

use super::context::with_context;
use super::dsrg::MatrixTile;
use super::matrix::Matrix;
use super::output::{Output, check_count};
use crate::error::{Result, ensure, error};
use crate::options::eigen::{EigenOptions, STREAM, Which};
use estimate::StreamEstimate;
use samples::SampleSketch;
use tiles::TileSolver;

/// Sums of the squares of larger entries could overflow.
const MAX_ENTRY_MAGNITUDE: f64 = 1e100;

enum StreamState {
    Empty,
    Samples(SampleSketch),
    Tiles(TileSolver),
}

/// The k leading eigenpairs of a streamed n × n matrix, in memory that grows with nk. The first push decides
/// whether it takes samples or tiles. A push that is rejected changes nothing.
///
/// ```
/// use nystep::eigen::{Matrix, Output, Stream};
///
/// let mut stream = Stream::new(3, 1, "")?;
/// stream.push_samples(Matrix::row_major([2, 3], &[3.0, 0.0, 0.0, 0.0, 1.0, 0.0])?)?;
/// let mut values = [0.0];
/// stream.read(&mut Output::new(&mut values))?;
/// assert!((values[0] - 4.5).abs() < 1e-12);
/// # Ok::<(), nystep::Error>(())
/// ```
pub struct Stream {
    order: usize,
    k: usize,
    options: EigenOptions,
    state: StreamState,
}

impl Stream {
    /// `options` may set `threads` and `seed`, for samples `center`, and for tiles `which`.
    pub fn new(order: usize, k: usize, options: &str) -> Result<Self> {
        let options = EigenOptions::parse(options, STREAM)?;
        check_count(k, order)?;
        ensure!(
            options.which != Which::Magnitude,
            Unsupported,
            "a stream finds one end of the spectrum, not which=magnitude, LM, SM or BE"
        );
        Ok(Self { order, k, options, state: StreamState::Empty })
    }

    /// n and k.
    pub fn shape(&self) -> [usize; 2] {
        [self.order, self.k]
    }

    /// The samples or tiles that have been pushed.
    pub fn count(&self) -> u64 {
        match &self.state {
            StreamState::Empty => 0,
            StreamState::Samples(samples) => samples.count,
            StreamState::Tiles(tiles) => tiles.count,
        }
    }

    /// Adds the rows of `batch` as samples x. The stream's matrix is the mean of xxᵀ, or with `center=on` the
    /// covariance. The result does not depend on how samples are split into batches.
    pub fn push_samples(&mut self, batch: Matrix) -> Result<()> {
        let order = self.order;
        let [count, len] = batch.shape;
        ensure!(
            len == order,
            InvalidArgument,
            "the samples have {len} columns, but the stream's n is {order}"
        );
        ensure!(
            !matches!(self.state, StreamState::Tiles(_)),
            InvalidArgument,
            "this stream takes tiles, not samples"
        );
        ensure!(
            self.options.which == Which::Largest,
            Unsupported,
            "a stream of samples finds only which=largest"
        );
        check_entries(batch).map_err(|cause| cause.with_context("samples"))?;
        if count == 0 {
            return Ok(());
        }
        if let StreamState::Empty = self.state {
            self.state = StreamState::Samples(SampleSketch::new(order, self.k)?);
        }
        let StreamState::Samples(samples) = &mut self.state else {
            unreachable!("the state was checked above")
        };
        // Below this length, the small eigenproblem between two products takes longer than both.
        let element_count = if order >= 2048 { count * order } else { 0 };
        with_context(self.options.threads, element_count, |context| {
            samples.push(context.pool, batch, self.options.center)
        })
    }

    /// Takes a DSRG step on the tile whose first entry is at `corner`. Tiles must cover both triangles evenly,
    /// many times, preferably in shuffled order.
    ///
    /// `share` is the fraction of one pass that the tile represents, and only scales the eigenvalues. `None` means
    /// its area over n². If a pass omits the tiles that are zero and has K others, give 1/K.
    pub fn push_tile(&mut self, tile: Matrix, corner: [usize; 2], share: Option<f64>) -> Result<()> {
        let order = self.order;
        let [row_count, column_count] = tile.shape;
        ensure!(
            corner[0].saturating_add(row_count) <= order && corner[1].saturating_add(column_count) <= order,
            InvalidArgument,
            "a tile of shape ({row_count}, {column_count}) at {corner:?} does not fit in a matrix of order {order}"
        );
        ensure!(
            row_count * column_count > 0,
            InvalidArgument,
            "the tile has shape ({row_count}, {column_count}); expected at least one entry"
        );
        let share = share.unwrap_or((row_count * column_count) as f64 / (order * order) as f64);
        ensure!((1e-30..=1.0).contains(&share), InvalidArgument, "share must be in (0, 1], not {share}");
        ensure!(
            !matches!(self.state, StreamState::Samples(_)),
            InvalidArgument,
            "this stream takes samples, not tiles"
        );
        ensure!(!self.options.center, Unsupported, "center=on is for samples, not tiles");
        check_entries(tile).map_err(|cause| cause.with_context("tile"))?;
        let sign = self.get_sign();
        with_context(1, 0, |_| {
            if let StreamState::Empty = self.state {
                self.state = StreamState::Tiles(TileSolver::new(order, self.k, self.options.seed)?);
            }
            let StreamState::Tiles(tiles) = &mut self.state else {
                unreachable!("the state was checked above")
            };
            tiles.push(&MatrixTile::new(tile, corner, sign), share)
        })
    }

    fn get_sign(&self) -> f64 {
        if self.options.which == Which::Smallest { -1.0 } else { 1.0 }
    }

    /// Writes the current eigenpairs. If tiles have covered the matrix unevenly, or too few times, it writes them and
    /// returns `NotConverged`.
    pub fn read(&self, output: &mut Output) -> Result<()> {
        let value_count = output.check(self.order)?;
        ensure!(
            value_count == self.k,
            InvalidArgument,
            "values has length {value_count}; expected the stream's k, which is {}",
            self.k
        );
        with_context(self.options.threads, self.order * self.k / 4, |context| {
            let StreamEstimate { values, vectors, status } = match &self.state {
                StreamState::Empty => Err(error!(InvalidArgument, "nothing has been pushed to the stream")),
                StreamState::Samples(samples) => samples.read(context.pool),
                StreamState::Tiles(tiles) => tiles.read(context.pool),
            }?;
            output
                .values
                .iter_mut()
                .zip(values)
                .for_each(|(slot, value)| *slot = self.get_sign() * value + 0.0);
            output.set_vectors(vectors.as_ref());
            status
        })
    }
}

fn check_entries(matrix: Matrix) -> Result<()> {
    let largest = matrix.compute_max_abs()?;
    ensure!(
        largest <= MAX_ENTRY_MAGNITUDE,
        InvalidArgument,
        "an entry's magnitude is {largest:e}; the limit is {MAX_ENTRY_MAGNITUDE:e}"
    );
    Ok(())
}
