//! The index arrays of a CSR or CSC matrix, and their validation.

use std::ops::Range;

use crate::error::{Result, ensure, error};
use crate::memory::Address;
use crate::parallel::partition::swap_if;

/// The indices of a sparse matrix. A line is a row, or a column if it is compressed `by_columns`.
#[derive(Clone, Copy)]
pub struct Compressed {
    pub by_columns: bool,
    pub offsets: Address,
    pub indices: Address,
    pub entry_count: usize,
    /// Whether offsets and indices are i64, and not i32.
    pub is_i64: bool,
    pub base: i64,
}

impl Compressed {
    /// # Safety
    /// `array` must be `offsets` or `indices`, and have an element at `position`.
    #[inline(always)]
    unsafe fn read(&self, array: Address, position: usize) -> i64 {
        // SAFETY: guaranteed by the caller.
        unsafe {
            if self.is_i64 {
                *array.cast::<i64>().add(position)
            } else {
                (*array.cast::<i32>().add(position)).into()
            }
        }
    }

    /// The positions of a line's entries in `indices` and in the values.
    ///
    /// # Safety
    /// The line must exist.
    #[inline(always)]
    pub unsafe fn get_line_range(&self, line: usize) -> Range<usize> {
        // SAFETY: guaranteed by the caller.
        let offset = |position| unsafe { self.read(self.offsets, position) }.wrapping_sub(self.base) as usize;
        offset(line)..offset(line + 1)
    }

    /// An entry's index within its line, counted from 0.
    ///
    /// # Safety
    /// The entry must exist.
    #[inline(always)]
    pub unsafe fn get_index(&self, entry: usize) -> usize {
        // SAFETY: guaranteed by the caller.
        unsafe { self.read(self.indices, entry) }.wrapping_sub(self.base) as usize
    }

    /// # Safety
    /// `offsets` must have an element for each line and one more, and `indices` must have `entry_count` elements.
    pub unsafe fn check(&self, [row_count, column_count]: [usize; 2]) -> Result<()> {
        let [line_count, line_len] = swap_if(self.by_columns, [row_count, column_count]);
        let axis_name = if self.by_columns { "rows" } else { "columns" };
        // SAFETY: there is an offset for each line and one more, and they are checked before any index is read.
        unsafe {
            let offset = |position| self.read(self.offsets, position);
            ensure!(
                offset(0) == self.base,
                InvalidArgument,
                "the first offset is {}; expected {}",
                offset(0),
                self.base
            );
            if let Some(position) = (0..line_count).find(|&position| offset(position + 1) < offset(position))
            {
                let previous = offset(position);
                let next = offset(position + 1);
                return Err(error!(
                    InvalidArgument,
                    "the offsets decrease from {previous} to {next} after position {position}"
                ));
            }
            let used_count = (offset(line_count) - self.base) as usize;
            ensure!(
                used_count <= self.entry_count,
                InvalidArgument,
                "the offsets span {used_count} entries, but there are only {}",
                self.entry_count
            );
            // A search that may stop early does not vectorise, so it runs only to locate the invalid index.
            if (0..used_count)
                .fold(false, |has_invalid, entry| has_invalid | (self.get_index(entry) >= line_len))
            {
                let entry =
                    (0..used_count).find(|&entry| self.get_index(entry) >= line_len).unwrap_or_default();
                let index = self.read(self.indices, entry);
                let base = self.base;
                return Err(error!(
                    InvalidArgument,
                    "the index at position {entry} is {index}, outside the {line_len} {axis_name} counted from {base}"
                ));
            }
        }
        Ok(())
    }
}
