//! The pattern of a sparse matrix, in the format that faer analyses.

use faer::sparse::{FaerError, SymbolicSparseColMatRef};

use crate::eigen::matrix::Matrix;
use crate::error::{Error, Result, ensure, error};
use crate::memory::{allocate_zeros, ensure_capacity};

/// The ordering's workspace is indexed by i32, and is about five times the entry count.
const MAX_ENTRY_COUNT: usize = 1 << 28;
const PURPOSE: &str = "a copy of the sparse matrix";

pub fn convert_error(cause: FaerError) -> Error {
    error!(OutOfMemory, "cannot allocate the sparse factorisation: {cause}")
}

/// Compressed columns with sorted, distinct rows and a full diagonal.
pub struct Pattern {
    offsets: Vec<u32>,
    rows: Vec<u32>,
}

impl Pattern {
    pub fn new(matrix: Matrix) -> Result<Self> {
        let order = matrix.row_count();
        let max_len = matrix.entry_count() + order;
        ensure!(
            max_len <= MAX_ENTRY_COUNT,
            OutOfMemory,
            "the matrix has {max_len} entries with its diagonal; a factorisation takes at most {MAX_ENTRY_COUNT}"
        );
        let mut offsets = vec![0];
        let mut rows = Vec::new();
        ensure_capacity(&mut offsets, order + 1, PURPOSE)?;
        ensure_capacity(&mut rows, max_len, PURPOSE)?;
        for line in 0..order {
            let start = rows.len();
            matrix.for_each_in_line(line, |row, _| rows.push(row as u32));
            if !rows[start..].contains(&(line as u32)) {
                rows.push(line as u32);
            }
            if !rows[start..].is_sorted_by(|a, b| a < b) {
                rows[start..].sort_unstable();
                let mut end = start + 1;
                for position in start + 1..rows.len() {
                    rows[end] = rows[position];
                    end += usize::from(rows[end] != rows[end - 1]);
                }
                rows.truncate(end);
            }
            offsets.push(rows.len() as u32);
        }
        Ok(Self { offsets, rows })
    }

    pub fn as_faer(&self) -> SymbolicSparseColMatRef<'_, u32> {
        let order = self.offsets.len() - 1;
        SymbolicSparseColMatRef::new_checked(order, order, &self.offsets, None, &self.rows)
    }

    /// The entries of `scale` · `matrix` − `shift` · I. `matrix` must be the one that has this pattern.
    pub fn collect_values(&self, matrix: Matrix, scale: f64, shift: f64) -> Result<Vec<f64>> {
        let mut values = allocate_zeros(self.rows.len(), PURPOSE)?;
        for (line, &[start, end]) in self.offsets.array_windows().enumerate() {
            let rows = &self.rows[start as usize..end as usize];
            let get_position =
                |row: usize| start as usize + rows.partition_point(|&other| (other as usize) < row);
            matrix.for_each_in_line(line, |row, entry| values[get_position(row)] += scale * entry);
            values[get_position(line)] -= shift;
        }
        Ok(values)
    }
}
