//! Computes the factor's values, one supernode at a time. Each first receives the updates of the earlier supernodes
//! that have a row in its columns.

use std::ops::Range;
use std::rc::Rc;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};

use super::narrow::NarrowColumns;
use super::{Ldlt, PURPOSE, Structure, Supernode};
use crate::eigen::matrix::Matrix;
use crate::eigen::panels::WIDTH;
use crate::eigen::reporter::Poll;
use crate::error::{Result, error};
use crate::memory::{Block, allocate_filled, ensure_capacity};
use crate::parallel::partition::split_chunks;

/// The depth and the width of a dense product between two polls.
const TILE_LEN: usize = 128;
/// An update with fewer multiplications than this is not worth a dense product.
const MIN_PRODUCT_COST: usize = 512;
/// Without a dense product, this many columns of a source share each pass over the target.
const GROUP_LEN: usize = 4;
/// Up to this many columns are eliminated without a dense product.
const LEAF_COLUMNS: usize = 8;
const COLUMNS_PER_POLL: usize = 64;
/// Ends a list of supernodes.
const NO_SUPERNODE: u32 = u32::MAX;
/// Marks a row that the current supernode does not have.
const NO_ROW: u32 = u32::MAX;

/// For each supernode, a linked list of the earlier ones whose next update goes to it.
struct PendingUpdates {
    /// The supernode of each column.
    owners: Vec<u32>,
    heads: Vec<u32>,
    links: Vec<u32>,
    /// For each supernode, the number of rows of its pattern whose columns it has updated.
    finished_counts: Vec<u32>,
}

impl PendingUpdates {
    fn new(structure: &Structure) -> Result<Self> {
        let count = structure.supernodes.len();
        let mut owners = allocate_filled(structure.permutation.len(), 0, PURPOSE)?;
        structure
            .supernodes
            .iter()
            .zip(0..)
            .for_each(|(node, index)| owners[node.columns.clone()].fill(index));
        Ok(Self {
            owners,
            heads: allocate_filled(count, NO_SUPERNODE, PURPOSE)?,
            links: allocate_filled(count, NO_SUPERNODE, PURPOSE)?,
            finished_counts: allocate_filled(count, 0, PURPOSE)?,
        })
    }

    /// Adds `source` to the list of the supernode that has the column `pattern[finished_count]`, if there is one.
    fn push(&mut self, source: usize, pattern: &[u32], finished_count: usize) {
        if let Some(&row) = pattern.get(finished_count) {
            let head = &mut self.heads[self.owners[row as usize] as usize];
            self.links[source] = std::mem::replace(head, source as u32);
            self.finished_counts[source] = finished_count as u32;
        }
    }

    /// Removes a source from the list of `target`, and returns it with its finished count.
    fn pop(&mut self, target: usize) -> Option<(usize, usize)> {
        let source = self.heads[target] as usize;
        self.heads[target] = *self.links.get(source)?;
        Some((source, self.finished_counts[source] as usize))
    }
}

/// The update of a supernode by an earlier one.
struct Update<'a> {
    source: &'a Supernode,
    source_values: &'a [f64],
    /// The first row of the source's values that is in the target's columns.
    first_row: usize,
    /// The target's row for each of the source's from `first_row` on.
    target_rows: &'a [u32],
    /// The number of those that are in the target's diagonal block.
    column_count: usize,
}

impl Update<'_> {
    /// Applies `LEN` columns of the source from `start` on.
    fn apply_columns<const LEN: usize>(&self, start: usize, target: &mut [f64], target_height: usize) {
        let height = self.source.height();
        let row_count = self.target_rows.len();
        let pivots: [f64; LEN] =
            std::array::from_fn(|offset| self.source_values[(start + offset) * (height + 1)]);
        let columns: [&[f64]; LEN] = std::array::from_fn(|offset| {
            &self.source_values[(start + offset) * height + self.first_row..][..row_count]
        });
        for index in 0..self.column_count {
            let factors: [f64; LEN] = std::array::from_fn(|offset| pivots[offset] * columns[offset][index]);
            let target = &mut target[self.target_rows[index] as usize * target_height..];
            for row in index..row_count {
                target[self.target_rows[row] as usize] -=
                    (0..LEN).map(|offset| factors[offset] * columns[offset][row]).sum::<f64>();
            }
        }
    }
}

/// Dense products with parts of supernodes.
struct Multiplier<'a, 'b> {
    scaled: Vec<f64>,
    poll: &'a mut Poll<'b>,
}

/// The first `len` elements of `buffer`, which grows to hold them.
fn borrow_prefix(buffer: &mut Vec<f64>, len: usize) -> Result<&mut [f64]> {
    ensure_capacity(buffer, len, PURPOSE)?;
    buffer.resize(len.max(buffer.len()), 0.0);
    Ok(&mut buffer[..len])
}

impl Multiplier<'_, '_> {
    /// Writes or adds −L D Kᵀ to `target`. L is the `columns` of the supernode `source` from `first_row` down, and K is
    /// as many of the first rows of L as `target` has columns.
    fn multiply(
        &mut self,
        target: MatMut<f64>,
        accumulation: Accum,
        source: MatRef<f64>,
        first_row: usize,
        columns: Range<usize>,
    ) -> Result<()> {
        (self.poll)()?;
        let width = target.ncols();
        let scaled = borrow_prefix(&mut self.scaled, width * columns.len())?;
        for (scaled, column) in scaled.chunks_exact_mut(width).zip(columns.clone()) {
            let pivot = source[(column, column)];
            scaled
                .iter_mut()
                .zip(source.get(first_row.., column).iter())
                .for_each(|(scaled, entry)| *scaled = pivot * entry);
        }
        let scaled = MatRef::from_row_major_slice(scaled, columns.len(), width);
        matmul(target, accumulation, source.get(first_row.., columns), scaled, -1.0, Par::Seq);
        Ok(())
    }

    fn apply_update(
        &mut self,
        update: &Update,
        target: &mut [f64],
        target_height: usize,
        buffer: &mut Vec<f64>,
    ) -> Result<()> {
        let depth = update.source.columns.len();
        if depth * update.column_count * update.target_rows.len() < MIN_PRODUCT_COST || depth <= GROUP_LEN {
            for columns in split_chunks(0..depth, GROUP_LEN) {
                match columns.len() {
                    1 => update.apply_columns::<1>(columns.start, target, target_height),
                    2 => update.apply_columns::<2>(columns.start, target, target_height),
                    3 => update.apply_columns::<3>(columns.start, target, target_height),
                    _ => update.apply_columns::<GROUP_LEN>(columns.start, target, target_height),
                }
            }
            return if update.column_count < COLUMNS_PER_POLL { Ok(()) } else { (self.poll)() };
        }
        let source = MatRef::from_column_major_slice(update.source_values, update.source.height(), depth);
        for tile in split_chunks(0..update.column_count, TILE_LEN) {
            let rows = &update.target_rows[tile.start..];
            let product = borrow_prefix(buffer, rows.len() * tile.len())?;
            for columns in split_chunks(0..depth, TILE_LEN) {
                let accumulation = if columns.start == 0 { Accum::Replace } else { Accum::Add };
                let product = MatMut::from_column_major_slice_mut(product, rows.len(), tile.len());
                self.multiply(product, accumulation, source, update.first_row + tile.start, columns)?;
            }
            for (index, terms) in product.chunks_exact(rows.len()).enumerate() {
                let target = &mut target[rows[index] as usize * target_height..];
                rows.iter().zip(terms).skip(index).for_each(|(&row, term)| target[row as usize] += term);
            }
        }
        Ok(())
    }

    /// Eliminates `columns` of a supernode, which have all updates from earlier columns. Returns false if a pivot is
    /// zero or is not finite.
    fn eliminate(&mut self, values: &mut [f64], height: usize, columns: Range<usize>) -> Result<bool> {
        if columns.len() <= LEAF_COLUMNS {
            return Ok(eliminate_leaf(values, height, columns));
        }
        let middle = columns.start + (columns.len() / 2).next_multiple_of(LEAF_COLUMNS).min(TILE_LEN);
        if !self.eliminate(values, height, columns.start..middle)? {
            return Ok(false);
        }
        for tile in split_chunks(middle..columns.end, TILE_LEN) {
            let (source, target) =
                MatMut::from_column_major_slice_mut(&mut values[..height * tile.end], height, tile.end)
                    .split_at_col_mut(tile.start);
            self.multiply(
                target.get_mut(tile.start.., ..),
                Accum::Add,
                source.as_ref(),
                tile.start,
                columns.start..middle,
            )?;
        }
        self.eliminate(values, height, middle..columns.end)
    }
}

fn eliminate_leaf(values: &mut [f64], height: usize, columns: Range<usize>) -> bool {
    for column in columns.clone() {
        let (earlier, rest) = values.split_at_mut(column * height);
        let target = &mut rest[column..height];
        for index in columns.start..column {
            let source = &earlier[index * height..][..height];
            let factor = source[index] * source[column];
            target.iter_mut().zip(&source[column..]).for_each(|(entry, term)| *entry -= factor * term);
        }
        if !target[0].is_normal() {
            return false;
        }
        let reciprocal = target[0].recip();
        target[1..].iter_mut().for_each(|entry| *entry *= reciprocal);
    }
    true
}

impl Ldlt {
    /// Factorises `scale` · `matrix` − `shift` · I. `None` if a pivot is zero.
    pub fn new(
        structure: Rc<Structure>,
        matrix: Matrix,
        scale: f64,
        shift: f64,
        poll: &mut Poll,
    ) -> Result<Option<Self>> {
        let order = structure.permutation.len();
        let value_count = structure.count_values();
        // Its pages are first touched between polls.
        let mut values: Vec<f64> = bytemuck::try_zeroed_vec(value_count)
            .map_err(|()| error!(OutOfMemory, "cannot allocate {value_count} elements for {PURPOSE}"))?;
        let mut inverse_permutation = allocate_filled(order, 0u32, PURPOSE)?;
        structure
            .permutation
            .iter()
            .zip(0..)
            .for_each(|(&index, position)| inverse_permutation[index as usize] = position);
        let mut local_rows = allocate_filled(order, NO_ROW, PURPOSE)?;
        let mut pending = PendingUpdates::new(&structure)?;
        let mut multiplier = Multiplier { scaled: Vec::new(), poll };
        let mut target_rows = Vec::new();
        let mut product = Vec::new();
        for (index, node) in structure.supernodes.iter().enumerate() {
            let height = node.height();
            let pattern = structure.get_pattern(node);
            let rows = node.columns.clone().chain(pattern.iter().map(|&row| row as usize));
            rows.clone().zip(0..).for_each(|(row, local_row)| local_rows[row] = local_row);
            let (earlier, target) = values[..node.get_value_range().end].split_at_mut(node.first_value);
            for (values, column) in target.chunks_exact_mut(height).zip(node.columns.clone()) {
                if column % COLUMNS_PER_POLL == 0 {
                    (multiplier.poll)()?;
                }
                // A new page that is read before it is written faults twice.
                values.fill(0.0);
                values[column - node.columns.start] = -shift;
                matrix.for_each_in_line(structure.permutation[column] as usize, |row, entry| {
                    // The structure lacks only entries that are stored in one triangle, which symmetry makes
                    // negligible. Entries above the diagonal of the block are never read.
                    if let Some(value) =
                        values.get_mut(local_rows[inverse_permutation[row] as usize] as usize)
                    {
                        *value += scale * entry;
                    }
                });
            }
            while let Some((source_index, finished_count)) = pending.pop(index) {
                let source = &structure.supernodes[source_index];
                let source_pattern = structure.get_pattern(source);
                let rows = &source_pattern[finished_count..];
                target_rows.clear();
                ensure_capacity(&mut target_rows, rows.len(), PURPOSE)?;
                target_rows.extend(rows.iter().map(|&row| local_rows[row as usize]));
                let update = Update {
                    source,
                    source_values: &earlier[source.get_value_range()],
                    first_row: source.columns.len() + finished_count,
                    target_rows: &target_rows,
                    column_count: rows.partition_point(|&row| (row as usize) < node.columns.end),
                };
                multiplier.apply_update(&update, target, height, &mut product)?;
                pending.push(source_index, source_pattern, finished_count + update.column_count);
            }
            if !multiplier.eliminate(target, height, 0..node.columns.len())? {
                return Ok(None);
            }
            pending.push(index, pattern, 0);
            rows.for_each(|row| local_rows[row] = NO_ROW);
        }
        let permuted = Block::zeroed(order * WIDTH * size_of::<f64>(), "the eigensolver's vectors")?;
        let narrow = NarrowColumns::new(&structure, &values)?;
        Ok(Some(Self { structure, values, narrow, permuted }))
    }
}
