//! The memory layout of strided tensors.

pub mod overlap;
mod shard;

use std::ops::Range;

pub use shard::{MeshShard, Shard, Split, StateRange};

/// The most axes that a parameter may have.
pub const MAX_DIMS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub len: usize,
    /// In elements.
    pub stride: isize,
}

/// Several axes counted by one index, the last fastest.
///
/// Axes of length 1 are dropped and adjacent axes that are contiguous in memory are merged, so a dense run of
/// any shape is a single axis of stride 1. There is always at least one axis.
#[derive(Clone, Debug)]
pub struct Axes {
    outer: Vec<Axis>,
    inner: Axis,
}

/// Evenly spaced elements: a part of the index range given to [`Axes::runs`].
pub struct Run {
    /// Positions within that range.
    pub indices: Range<usize>,
    pub offset: isize,
    pub stride: isize,
}

impl Axes {
    pub fn new(axes: impl IntoIterator<Item = Axis>) -> Self {
        let mut outer: Vec<Axis> = Vec::new();
        for axis in axes.into_iter().filter(|axis| axis.len != 1) {
            match outer.last_mut() {
                Some(last) if Some(last.stride) == axis.stride.checked_mul(axis.len as isize) => {
                    *last = Axis { len: last.len * axis.len, stride: axis.stride };
                }
                _ => outer.push(axis),
            }
        }
        let inner = outer.pop().unwrap_or(Axis { len: 1, stride: 1 });
        Self { outer, inner }
    }

    pub fn iter(&self) -> impl Iterator<Item = Axis> {
        self.outer.iter().copied().chain([self.inner])
    }

    /// The stride, if all elements are evenly spaced.
    #[inline(always)]
    pub fn stride(&self) -> Option<isize> {
        self.outer.is_empty().then_some(self.inner.stride)
    }

    #[inline(always)]
    pub fn is_dense(&self) -> bool {
        self.stride() == Some(1)
    }

    /// Whether the smallest stride of these axes is below that of `other`.
    pub fn is_finer_than(&self, other: &Self) -> bool {
        self.get_min_stride() < other.get_min_stride()
    }

    /// The smallest nonzero stride magnitude among the axes.
    fn get_min_stride(&self) -> usize {
        let strided_axes = self.iter().filter(|axis| axis.len > 1 && axis.stride != 0);
        strided_axes.map(|axis| axis.stride.unsigned_abs()).min().unwrap_or(usize::MAX)
    }

    #[inline(always)]
    pub fn offset(&self, index: usize) -> isize {
        if self.outer.is_empty() {
            return index as isize * self.inner.stride;
        }
        self.get_outer_offset(index / self.inner.len) + (index % self.inner.len) as isize * self.inner.stride
    }

    #[inline(always)]
    fn get_outer_offset(&self, mut index: usize) -> isize {
        let Some((first, rest)) = self.outer.split_first() else { return 0 };
        let mut offset = 0;
        for axis in rest.iter().rev() {
            offset += (index % axis.len) as isize * axis.stride;
            index /= axis.len;
        }
        offset + index as isize * first.stride
    }

    /// Splits `len` consecutive indices from `start` into runs.
    #[inline(always)]
    pub fn runs(&self, start: usize, len: usize) -> impl Iterator<Item = Run> {
        let Axis { len: period, stride } = self.inner;
        let (mut outer, mut inner) =
            if self.outer.is_empty() { (0, start) } else { (start / period, start % period) };
        let mut position = 0;
        std::iter::from_fn(
            #[inline(always)]
            move || {
                (position < len).then(
                    #[inline(always)]
                    || {
                        let indices = position..len.min(position + period - inner);
                        let offset = self.get_outer_offset(outer) + inner as isize * stride;
                        position = indices.end;
                        outer += 1;
                        inner = 0;
                        Run { indices, offset, stride }
                    },
                )
            },
        )
    }
}

/// A tensor seen as a stack of matrices.
#[derive(Clone, Debug)]
pub struct Layout {
    pub stack: Axes,
    pub rows: Axes,
    pub columns: Axes,
    /// The offsets from its lowest element to just past its highest. Empty for an empty tensor.
    pub extent: Range<isize>,
}

impl Layout {
    pub fn new(stack: &[Axis], rows: &[Axis], columns: &[Axis]) -> Self {
        let list_axes = || stack.iter().chain(rows).chain(columns);
        let list_spans = || list_axes().map(|axis| (axis.len as isize - 1) * axis.stride);
        let extent = if list_axes().any(|axis| axis.len == 0) {
            0..0
        } else {
            list_spans().map(|span| span.min(0)).sum()
                ..1 + list_spans().map(|span| span.max(0)).sum::<isize>()
        };
        let [stack, rows, columns] = [stack, rows, columns].map(|axes| Axes::new(axes.iter().copied()));
        Self { stack, rows, columns, extent }
    }

    pub fn axes(&self) -> impl Iterator<Item = Axis> {
        self.stack.iter().chain(self.rows.iter()).chain(self.columns.iter())
    }
}

/// The strides of a dense tensor whose axes are stored in the given order, slowest first.
pub fn dense_strides(shape: &[usize], order: impl DoubleEndedIterator<Item = usize>) -> Vec<isize> {
    let mut strides = vec![0; shape.len()];
    let mut stride = 1;
    for axis in order.rev() {
        strides[axis] = stride;
        stride *= shape[axis].max(1) as isize;
    }
    strides
}

pub fn zip_axes(shape: &[usize], strides: &[isize]) -> Vec<Axis> {
    shape.iter().zip(strides).map(|(&len, &stride)| Axis { len, stride }).collect()
}
