//! Selects the tile and the column of each step.

use super::iterate::Iterate;
use super::tile::MatrixTile;
use crate::eigen::problem::Problem;
use crate::error::Result;
use crate::memory::ensure_headroom;
use crate::random::mix_key;

/// The tiles, and the order of their visits.
pub struct Sampler<'a> {
    pub tiles: Vec<MatrixTile<'a>>,
    /// For each tile, in proportion to its Frobenius norm.
    probabilities: Vec<f64>,
    /// tr A / n.
    pub mean_value: f64,
    key: u64,
    draw_count: u64,
}

impl<'a> Sampler<'a> {
    pub fn new(mut tiles: Vec<MatrixTile<'a>>, problem: &Problem) -> Result<Self> {
        ensure_headroom(size_of::<f64>() * (problem.order + 2 * tiles.len()), "the tiles' norms")?;
        let is_on_diagonal = |tile: &MatrixTile| tile.corner[0] == tile.corner[1];
        let mut trace = 0.0;
        for tile in tiles.iter().filter(|tile| is_on_diagonal(tile)) {
            tile.for_each_entry(|row, column, x| trace += if row == column { x } else { 0.0 });
        }
        let mean_value = trace / problem.order as f64;
        if problem.options.step.is_none() {
            tiles.iter_mut().filter(|tile| is_on_diagonal(tile)).for_each(|tile| tile.shift = mean_value);
        }
        let norm = |tile: &MatrixTile| {
            let mut squared_norm = 0.0;
            let mut diagonal = vec![0.0; if is_on_diagonal(tile) { tile.shape[0] } else { 0 }];
            tile.for_each_entry(|row, column, x| match diagonal.get_mut(row).filter(|_| row == column) {
                Some(entry) => *entry += x,
                None => squared_norm += x * x,
            });
            (squared_norm + diagonal.iter().map(|x| x * x).sum::<f64>()).sqrt()
        };
        let norms: Vec<f64> = tiles.iter().map(norm).collect();
        let total = norms.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let probabilities = norms.iter().map(|norm| norm / total).collect();
        Ok(Self { tiles, probabilities, mean_value, key: mix_key(problem.options.seed, 1), draw_count: 0 })
    }

    /// A uniform random number in [0, 1).
    fn draw_uniform(&mut self) -> f64 {
        self.draw_count += 1;
        (mix_key(self.key, self.draw_count) >> 11) as f64 / (1u64 << 53) as f64
    }

    fn draw_index(&mut self, count: usize) -> usize {
        (self.draw_uniform() * count as f64) as usize
    }

    /// Takes as many of the paper's steps as there are tiles and columns. `epoch` is the number of earlier calls.
    pub fn run_random_epoch(
        &mut self,
        iterate: &mut Iterate,
        step_constant: f64,
        epoch: u64,
        scratch: &mut [f64],
    ) {
        let k = iterate.x.ncols();
        let mut cumulative = self.probabilities.clone();
        (1..cumulative.len()).for_each(|index| cumulative[index] += cumulative[index - 1]);
        let step_count = (self.tiles.len() * k) as u64;
        for step in epoch * step_count + 1..=(epoch + 1) * step_count {
            let point = self.draw_uniform();
            let column = self.draw_index(k);
            let index = cumulative.partition_point(|&end| end <= point);
            if let Some(tile) = self.tiles.get(index) {
                iterate.step(
                    tile,
                    column,
                    k as f64 / self.probabilities[index],
                    Some(step_constant / step as f64),
                    scratch,
                );
            }
        }
    }

    /// Visits each tile in proportion to its norm, with weights that add up to one pass.
    pub fn run_shuffled_epoch(&mut self, iterate: &mut Iterate, scratch: &mut [f64]) {
        let count = self.tiles.len() as f64;
        let count_visits = |index: usize| (count * self.probabilities[index]).round().max(1.0);
        let mut visits: Vec<(usize, f64)> = (0..self.tiles.len())
            .flat_map(|index| {
                std::iter::repeat_n((index, count_visits(index).recip()), count_visits(index) as usize)
            })
            .collect();
        for last in (1..visits.len()).rev() {
            visits.swap(last, self.draw_index(last + 1));
        }
        for (index, weight) in visits {
            (0..iterate.x.ncols())
                .for_each(|column| iterate.step(&self.tiles[index], column, weight, None, scratch));
        }
    }
}
