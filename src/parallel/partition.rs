//! Partitions work into tasks by shape alone, so that sums are grouped the same way on any number of threads.

use std::ops::Range;

/// Task boundaries are multiples of this: of the micro-kernel's height, and of a panel's width.
const TASK_ALIGNMENT: usize = 96;

/// An index range in near-equal parts. An empty range has one part.
#[derive(Clone, Copy, Debug)]
pub struct Partition {
    pub len: usize,
    pub task_count: usize,
    task_len: usize,
}

impl Partition {
    /// Parts of about `grain_size` indices, or longer ones if there would be over `max_task_count`.
    pub fn new(len: usize, grain_size: usize, max_task_count: usize) -> Self {
        let task_len = len
            .div_ceil(len.div_ceil(grain_size).clamp(1, max_task_count))
            .max(1)
            .next_multiple_of(TASK_ALIGNMENT);
        Self { len, task_count: len.div_ceil(task_len).max(1), task_len }
    }

    pub fn get_range(&self, task: usize) -> Range<usize> {
        task * self.task_len..self.len.min((task + 1) * self.task_len)
    }
}

/// `range` in chunks of at most `len`.
pub fn split_chunks(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    // Not `step_by`, which divides.
    (0..)
        .map(move |index| range.start + index * len)
        .take_while(move |&start| start < range.end)
        .map(move |start| start..range.end.min(start + len))
}

/// The tiles of a block, row by row.
pub fn split_tiles(
    [rows, columns]: [Range<usize>; 2],
    [height, width]: [usize; 2],
) -> impl Iterator<Item = [Range<usize>; 2]> + Clone {
    split_chunks(rows, height).flat_map(move |rows| {
        split_chunks(columns.clone(), width).map(move |columns| [rows.clone(), columns])
    })
}

/// The tiles of a block, column by column. Each tile is followed by the one below it.
pub fn split_tiles_by_column(
    [rows, columns]: [Range<usize>; 2],
    [height, width]: [usize; 2],
) -> impl Iterator<Item = [Range<usize>; 2]> {
    split_tiles([columns, rows], [width, height]).map(|[columns, rows]| [rows, columns])
}

/// A matrix partitioned along one axis. Sums along that axis need a partial result from each band.
#[derive(Clone, Copy, Debug)]
pub struct BandPartition {
    /// 0 if the bands are sets of rows, 1 if of columns.
    pub axis: usize,
    pub partition: Partition,
    /// The length of the other axis.
    pub other_len: usize,
}

impl BandPartition {
    pub fn new(shape: [usize; 2], axis: usize, grain_size: usize) -> Self {
        Self { axis, partition: Partition::new(shape[axis], grain_size, 64), other_len: shape[1 - axis] }
    }

    /// A band's rows and columns.
    pub fn get_block(&self, task: usize) -> [Range<usize>; 2] {
        swap_if(self.axis == 1, [self.partition.get_range(task), 0..self.other_len])
    }
}

pub fn swap_if<T>(should_swap: bool, [first, second]: [T; 2]) -> [T; 2] {
    if should_swap { [second, first] } else { [first, second] }
}
