//! The factor's narrow supernodes as compressed columns, for solves with a single vector. For those, the setup of a
//! supernode's loops would cost more than its arithmetic.

use std::ops::Range;

use super::{PURPOSE, Structure};
use crate::error::Result;
use crate::memory::ensure_capacity;

/// A supernode of at most this many columns is narrow.
const MAX_COLUMNS: usize = 4;

struct Column {
    index: u32,
    /// The number of its entries below the diagonal.
    entry_count: u32,
    reciprocal_pivot: f64,
}

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Entry {
    row: u32,
    value: f64,
}

/// Consecutive narrow supernodes, and the wide one after them.
pub struct Segment {
    columns: Range<usize>,
    entries: Range<usize>,
    /// An index of [`Structure::supernodes`].
    pub wide_index: Option<usize>,
}

#[derive(Default)]
pub struct NarrowColumns {
    columns: Vec<Column>,
    entries: Vec<Entry>,
    pub segments: Vec<Segment>,
}

impl NarrowColumns {
    pub fn new(structure: &Structure, values: &[f64]) -> Result<Self> {
        let mut narrow = Self::default();
        let narrow_nodes = structure.supernodes.iter().filter(|node| node.columns.len() <= MAX_COLUMNS);
        let entry_count =
            narrow_nodes.clone().map(|node| node.get_value_range().len() - node.columns.len()).sum();
        ensure_capacity(&mut narrow.columns, structure.permutation.len(), PURPOSE)?;
        ensure_capacity(&mut narrow.entries, entry_count, PURPOSE)?;
        ensure_capacity(
            &mut narrow.segments,
            structure.supernodes.len() - narrow_nodes.count() + 1,
            PURPOSE,
        )?;
        for (index, node) in structure.supernodes.iter().enumerate() {
            if node.columns.len() > MAX_COLUMNS {
                narrow.end_segment(Some(index));
                continue;
            }
            for (column, values) in
                node.columns.clone().zip(values[node.get_value_range()].chunks_exact(node.height()))
            {
                let values = &values[column - node.columns.start..];
                let rows = (column as u32 + 1..node.columns.end as u32)
                    .chain(structure.get_pattern(node).iter().copied());
                narrow.entries.extend(rows.zip(&values[1..]).map(|(row, &value)| Entry { row, value }));
                narrow.columns.push(Column {
                    index: column as u32,
                    entry_count: values.len() as u32 - 1,
                    reciprocal_pivot: values[0].recip(),
                });
            }
        }
        narrow.end_segment(None);
        Ok(narrow)
    }

    fn end_segment(&mut self, wide_index: Option<usize>) {
        let last = self.segments.last();
        let columns = last.map_or(0, |segment| segment.columns.end)..self.columns.len();
        let entries = last.map_or(0, |segment| segment.entries.end)..self.entries.len();
        self.segments.push(Segment { columns, entries, wide_index });
    }

    /// x ← (LD)⁻¹ x, for the narrow columns of `segment`.
    pub fn solve_lower(&self, segment: &Segment, x: &mut [f64]) {
        let mut remaining = &self.entries[segment.entries.clone()];
        for column in &self.columns[segment.columns.clone()] {
            let entries;
            (entries, remaining) = remaining.split_at(column.entry_count as usize);
            let solved = x[column.index as usize];
            x[column.index as usize] = solved * column.reciprocal_pivot;
            for &Entry { row, value } in entries {
                x[row as usize] -= value * solved;
            }
        }
    }

    /// x ← L⁻ᵀ x, for the same columns.
    pub fn solve_upper(&self, segment: &Segment, x: &mut [f64]) {
        let mut remaining = &self.entries[segment.entries.clone()];
        for column in self.columns[segment.columns.clone()].iter().rev() {
            let entries;
            (remaining, entries) = remaining.split_at(remaining.len() - column.entry_count as usize);
            // The first rows were solved last, so their terms come last.
            let terms = entries.iter().rev().map(|&Entry { row, value }| value * x[row as usize]);
            x[column.index as usize] -= terms.sum::<f64>();
        }
    }
}
