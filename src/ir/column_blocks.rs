//! Work on blocks of columns, where the columns are divided among processes and a block may span several shards.

use std::ops::Range;

use super::sharding::get_window;
use super::{Builder, Dim, Side, View};

/// The most all-reduces into which one transfer is divided to bound its buffer.
pub(crate) const MAX_TRANSFER_COUNT: usize = 64;

/// A matrix's blocks, and the columns at which its shards may start. All processes have the same.
#[derive(Clone, Copy)]
struct BlockGrid {
    column_count: usize,
    width: usize,
    /// Every shard starts at a multiple of this.
    alignment: usize,
}

impl BlockGrid {
    fn count_blocks(self) -> usize {
        self.column_count.div_ceil(self.width)
    }

    fn get_columns(self, blocks: Range<usize>) -> Range<usize> {
        blocks.start * self.width..blocks.end * self.width
    }

    /// The blocks inside which a shard may start.
    fn list_shared_blocks(self) -> Vec<usize> {
        let is_shared = |&block: &usize| {
            let Range { start, end } = self.get_columns(block..block + 1);
            (start + 1).next_multiple_of(self.alignment) < end.min(self.column_count)
        };
        (0..self.count_blocks()).filter(is_shared).collect()
    }

    /// Whole blocks that hold the `len` columns from `offset`. Their number does not depend on `offset`, so that equal
    /// shards have equal scratch and equal sums.
    fn find_cover(self, offset: usize, len: usize) -> Range<usize> {
        let starts = (0..self.width).map(|shard| shard * self.alignment % self.width);
        let max_overhang = starts.max().unwrap_or(0);
        let count = (max_overhang + len).div_ceil(self.width).clamp(1, self.count_blocks());
        let first = (offset / self.width).min(self.count_blocks() - count);
        self.get_columns(first..first + count)
    }
}

/// A matrix of the local rows whose first column has the global index `start`.
#[derive(Clone, Copy)]
struct Columns {
    matrix: View,
    start: usize,
}

impl Columns {
    fn get_end(self) -> usize {
        self.start + self.matrix.columns.len
    }

    fn take(self, range: &Range<usize>) -> View {
        let offset = if range.is_empty() { 0 } else { range.start - self.start };
        get_window(self.matrix, Side::Columns, Dim::fixed(range.len()), offset)
    }
}

impl Builder {
    /// Applies `body` to a matrix of the gradient's shape, whose blocks of `width` columns it must treat separately.
    ///
    /// A shard of columns passes only the blocks around its own, with zeros for some columns that it does not need.
    /// The processes exchange only the blocks that span shards.
    pub fn map_column_blocks(
        &mut self,
        matrix: View,
        width: usize,
        body: impl FnOnce(&mut Self, View) -> View,
    ) -> View {
        let sharding = self.get_matrix_shape().sharding;
        let Some(split) = sharding.splits[Side::Columns] else { return body(self, matrix) };
        let shard_len = sharding.shard_lens[Side::Columns];
        let grid = BlockGrid { column_count: split.global_len, width, alignment: shard_len.unwrap_or(1) };
        let local = Columns { matrix, start: split.offset };
        let local_range = local.start..local.get_end();
        let cover = grid.find_cover(local.start, shard_len.unwrap_or(local_range.len()));
        let shared_blocks = grid.list_shared_blocks();
        if shared_blocks.is_empty() && cover == local_range {
            let result = body(self, local.take(&cover));
            return get_window(result, Side::Columns, matrix.columns, 0);
        }

        let blocks = self.add_scratch(matrix.rows, Dim::fixed(cover.len()), matrix.dtype);
        let blocks = Columns { matrix: self.assign(blocks, 0.0), start: cover.start };
        // A transfer's buffer is about as large as a shard.
        let blocks_per_transfer = (shard_len.unwrap_or(grid.column_count).div_ceil(width))
            .max(shared_blocks.len().div_ceil(MAX_TRANSFER_COUNT));
        for transfer in shared_blocks.chunks(blocks_per_transfer) {
            self.exchange_blocks(grid, transfer, local, blocks);
        }
        self.copy_common_columns(blocks, local);
        let result = body(self, blocks.matrix);
        self.eval(get_window(result, Side::Columns, matrix.columns, local.start - cover.start))
    }

    /// Gathers `blocks` from each process's `source`, and copies them to `target` as far as it overlaps them.
    fn exchange_blocks(&mut self, grid: BlockGrid, blocks: &[usize], source: Columns, target: Columns) {
        let View { rows, columns, dtype, .. } = source.matrix;
        let buffer = self.add_scratch(rows, Dim::fixed(blocks.len() * grid.width), dtype);
        self.assign(buffer, 0.0);
        let mut used_len = 0;
        let runs = blocks.chunk_by(|block, next| block + 1 == *next).map(|run| {
            let range = used_len..used_len + run.len() * grid.width;
            used_len = range.end;
            Columns { matrix: buffer.take_columns(range), start: run[0] * grid.width }
        });
        let runs: Vec<_> = runs.collect();
        runs.iter().for_each(|&run| self.copy_common_columns(run, source));
        self.track_sum(&[columns], buffer);
        // A process that needs none of the result still takes part.
        self.reduce_partial_sums();
        runs.iter().for_each(|&run| self.copy_common_columns(target, run));
    }

    /// It records an empty copy too, so that the arrays' lifetimes do not depend on the shard's offset.
    fn copy_common_columns(&mut self, target: Columns, source: Columns) {
        let common = target.start.max(source.start)..target.get_end().min(source.get_end());
        self.assign(target.take(&common), source.take(&common));
    }
}
