//! Rectangular blocks of a matrix.

use crate::eigen::matrix::{CooEntry, Matrix, MatrixStorage};
use crate::parallel::partition::split_tiles;

pub enum TileEntries<'a> {
    Stored(Matrix<'a>),
    /// Indices are relative to the tile.
    Coordinates(Vec<CooEntry>),
}

/// Rows I and columns J of A − shift · I, times `scale`.
pub struct MatrixTile<'a> {
    pub entries: TileEntries<'a>,
    pub corner: [usize; 2],
    pub shape: [usize; 2],
    pub scale: f64,
    /// It is subtracted after scaling, and must be 0 unless I = J.
    pub shift: f64,
}

impl<'a> MatrixTile<'a> {
    pub fn new(matrix: Matrix<'a>, corner: [usize; 2], scale: f64) -> Self {
        Self { entries: TileEntries::Stored(matrix), corner, shape: matrix.shape, scale, shift: 0.0 }
    }

    /// The tiles of a grid of `side` × `side` blocks, row by row.
    pub fn grid(matrix: Matrix<'a>, side: usize, scale: f64) -> Vec<Self> {
        let order = matrix.row_count();
        let is_dense = matches!(matrix.storage, MatrixStorage::Dense(_));
        let blocks = split_tiles([0..order, 0..order], [side; 2]);
        let tile = |block: [std::ops::Range<usize>; 2]| Self {
            corner: block.clone().map(|range| range.start),
            shape: block.clone().map(|range| range.len()),
            entries: if is_dense {
                TileEntries::Stored(matrix.get_block(block))
            } else {
                TileEntries::Coordinates(Vec::new())
            },
            scale,
            shift: 0.0,
        };
        let mut tiles: Vec<Self> = blocks.map(tile).collect();
        let tiles_per_row = order.div_ceil(side);
        if !is_dense {
            matrix.for_each_entry(|row, column, x| {
                if let TileEntries::Coordinates(list) =
                    &mut tiles[row / side * tiles_per_row + column / side].entries
                {
                    list.push(CooEntry {
                        row: (row % side) as u32,
                        column: (column % side) as u32,
                        value: x,
                    });
                }
            });
        }
        tiles
    }

    /// Visits the entries, scaled. Those on the diagonal may be visited as several terms.
    #[inline]
    pub fn for_each_entry(&self, mut visit: impl FnMut(usize, usize, f64)) {
        let mut visit_scaled = |row, column, x: f64| visit(row, column, x * self.scale);
        match &self.entries {
            TileEntries::Stored(matrix) => matrix.for_each_entry(visit_scaled),
            TileEntries::Coordinates(list) => list
                .iter()
                .for_each(|entry| visit_scaled(entry.row as usize, entry.column as usize, entry.value)),
        }
        if self.shift != 0.0 {
            (0..self.shape[0]).for_each(|index| visit(index, index, -self.shift));
        }
    }

    /// y[I] ← y[I] + tile · x[J].
    pub fn add_product(&self, x: &[f64], y: &mut [f64]) {
        let x = &x[self.corner[1]..];
        let y = &mut y[self.corner[0]..];
        self.for_each_entry(|row, column, value| y[row] += value * x[column]);
    }
}
