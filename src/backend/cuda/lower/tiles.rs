//! The tiles into which the full-size passes cut a matrix.
//!
//! They depend only on the shape and the device, so a matrix gets the same bits whatever else is in the call. Large
//! tiles leave fewer partial sums to write and read again, and small ones fill the device.

/// A model has many matrices, so one need only give a block to every 16th multiprocessor.
pub const MULTIPROCESSORS_PER_BLOCK: usize = 16;
/// A smaller tile would spend most of its time reading its tables.
const MIN_TILE_ELEMENTS: usize = 16384;

/// The limits of one kernel, by rows and columns.
#[derive(Clone, Copy)]
pub struct TileLimits {
    pub max_size: [usize; 2],
    pub multiple: [usize; 2],
}

pub struct Tiling {
    /// The rows and columns of a tile.
    pub tile: [usize; 2],
    /// The tiles along each side. An empty side has one.
    pub counts: [usize; 2],
}

impl Tiling {
    pub fn new(shape: [usize; 2], limits: TileLimits, multiprocessor_count: usize) -> Self {
        // Equal tiles of at most about `limit` along one side.
        let divide = |side: usize, limit: usize| {
            let len = shape[side].max(1);
            len.div_ceil(len.div_ceil(limit.clamp(limits.multiple[side], limits.max_size[side])))
                .next_multiple_of(limits.multiple[side])
        };
        let block_count = (multiprocessor_count / MULTIPROCESSORS_PER_BLOCK).max(1);
        let elements = (shape[0] * shape[1] / block_count).max(MIN_TILE_ELEMENTS);
        let columns = divide(1, if shape[0] == 1 { elements } else { usize::MAX });
        let tile = [divide(0, elements / columns), columns];
        Self { tile, counts: [0, 1].map(|side| shape[side].div_ceil(tile[side]).max(1)) }
    }

    pub fn get_task_count(&self) -> usize {
        self.counts[0] * self.counts[1]
    }
}
