//! Buffer assignment: scratch arrays whose lifetimes do not overlap share memory.

use std::ops::Range;

use super::fusion::{Stage, fuse_loops};
use super::{Op, Program, Storage};
use crate::memory::ALIGN;

impl Program {
    /// An upper bound on the bytes that a matrix passes to one all-reduce.
    pub fn count_all_reduce_bytes(&self) -> usize {
        let sizes = self.ops.iter().map(|(_, op)| match op {
            Op::AllReduce(op) => op.sums.iter().map(|sum| sum.len() * sum.dtype.size()).sum(),
            _ => 0,
        });
        sizes.fold(0, usize::max)
    }

    /// One matrix's scratch arrays and all-reduce buffer, without the temporaries that depend on the backend.
    pub fn estimate_scratch_bytes(&self) -> usize {
        let stages = fuse_loops(self, |_, _| false);
        let mut allocator = BufferAllocator::new(self, stages.iter().enumerate());
        stages.iter().enumerate().for_each(|(index, stage)| allocator.begin_stage(index, stage));
        allocator.bytes + self.count_all_reduce_bytes()
    }
}

/// Assigns the offsets of one matrix's scratch by first fit, stage after stage.
pub struct BufferAllocator<'a> {
    program: &'a Program,
    /// For each scratch array that has no offset yet, the last stage that uses it.
    last_stages: Vec<Option<usize>>,
    /// The byte ranges in use, in order, each with its last stage.
    live_ranges: Vec<(Range<usize>, usize)>,
    stage_index: usize,
    /// The offset of each scratch array that the stages so far have used.
    pub offsets: Vec<usize>,
    pub bytes: usize,
}

impl<'a> BufferAllocator<'a> {
    /// `stages` has each stage with its index in time. Stages that run concurrently share an index.
    pub fn new<'s>(program: &'a Program, stages: impl Iterator<Item = (usize, &'s Stage)>) -> Self {
        let mut last_stages = vec![None; program.arrays.len()];
        for (index, stage) in stages {
            stage.accesses.iter().for_each(|access| last_stages[access.array] = Some(index));
        }
        let offsets = vec![0; program.arrays.len()];
        Self { program, last_stages, live_ranges: Vec::new(), stage_index: 0, offsets, bytes: 0 }
    }

    /// Frees what earlier stages used last, and allocates the arrays that `stage` uses first.
    pub fn begin_stage(&mut self, index: usize, stage: &Stage) {
        self.stage_index = index;
        self.live_ranges.retain(|(_, last_stage)| *last_stage >= index);
        for access in &stage.accesses {
            let array = self.program.arrays[access.array];
            if let (Storage::Scratch, Some(last_stage)) =
                (array.storage, self.last_stages[access.array].take())
            {
                self.offsets[access.array] = self.allocate(array.bytes(), last_stage);
            }
        }
    }

    /// The offset of a buffer for the current stage alone.
    pub fn allocate_temporary(&mut self, bytes: usize) -> usize {
        self.allocate(bytes, self.stage_index)
    }

    fn allocate(&mut self, bytes: usize, last_stage: usize) -> usize {
        let bytes = bytes.next_multiple_of(ALIGN);
        let mut start = 0;
        let mut position = 0;
        while let Some((range, _)) =
            self.live_ranges.get(position).filter(|(range, _)| range.start < start + bytes)
        {
            start = range.end;
            position += 1;
        }
        self.live_ranges.insert(position, (start..start + bytes, last_stage));
        self.bytes = self.bytes.max(start + bytes);
        start
    }
}
