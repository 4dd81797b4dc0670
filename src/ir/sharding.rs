//! The part of a matrix that one process holds, and the all-reduces that a program needs for the other parts.
//!
//! The all-reduce is the only collective. An all-gather is the sum of zero-padded parts, and a reduce-scatter is a sum
//! of which each process keeps a range.

use super::{AllReduce, Builder, Dim, DimKind, MatrixShape, Op, Side, View};
use crate::tensor::{Split, StateRange};

/// Each field is indexed by [`Side`]. The default describes an unsharded matrix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sharding {
    pub splits: [Option<Split>; 2],
    /// The set of mesh axes that divide the side. It is empty for a side without a split.
    pub mesh_axes: [u32; 2],
    /// The range of the side whose state this process stores. The opposite side then has a split.
    pub state_ranges: [Option<StateRange>; 2],
    /// If the side is divided regularly: no shard is longer than this, and each starts at a multiple of it.
    pub shard_lens: [Option<usize>; 2],
}

impl MatrixShape {
    /// Whether other processes hold other rows or other columns.
    pub fn is_shard(&self) -> bool {
        self.sharding.splits != [None; 2]
    }

    /// The side's split, which for an undivided side covers all of it.
    pub fn get_split(&self, side: Side) -> Split {
        self.sharding.splits[side].unwrap_or(Split { global_len: [self.rows, self.columns][side], offset: 0 })
    }

    /// The shape of the first shard, without any state range's elements. All processes get the same one.
    ///
    /// `None` for an unsharded matrix, and if a side is divided irregularly.
    pub fn get_nominal_shard(&self) -> Option<Self> {
        let [rows, columns] = Side::BOTH.map(|side| match self.sharding.splits[side] {
            Some(_) => self.sharding.shard_lens[side],
            None => Some(self.get_split(side).global_len),
        });
        let sharding = Sharding {
            splits: self.sharding.splits.map(|split| split.map(|split| Split { offset: 0, ..split })),
            state_ranges: self
                .sharding
                .state_ranges
                .map(|range| range.and(Some(StateRange { start: 0, len: 0 }))),
            ..self.sharding
        };
        self.is_shard().then_some(Self { rows: rows?, columns: columns?, sharding, ..*self })
    }

    /// The global index of the first element of `dim`.
    pub fn get_global_offset(&self, dim: Dim) -> usize {
        match dim.kind {
            DimKind::Fixed => 0,
            DimKind::Local(side) => self.get_split(side).offset,
            DimKind::StateRange(side) => {
                self.get_split(side).offset + self.sharding.state_ranges[side].map_or(0, |range| range.start)
            }
        }
    }
}

/// The sums and the gathers that a [`Builder`] has recorded.
#[derive(Default)]
pub(super) struct Collectives {
    /// Arrays that hold a sum over local elements only, each with the mesh axes of the remaining elements.
    partial_sums: Vec<(u32, View)>,
    /// State ranges that have not been written since they were gathered, each with the result.
    gathered: Vec<(View, View)>,
}

/// The part of `full` that starts at `offset` along its `side`, and has the length of `dim`.
pub(super) fn get_window(full: View, side: Side, dim: Dim, offset: usize) -> View {
    let oriented = side.orient(full);
    side.orient(View { rows: dim, offset: oriented.offset + offset * oriented.row_stride, ..oriented })
}

impl Builder {
    fn get_sharding(&self) -> Sharding {
        self.get_matrix_shape().sharding
    }

    fn get_local_dim(&self, side: Side) -> Dim {
        [self.rows, self.columns][side]
    }

    /// Whether other processes hold other parts of `side`.
    pub fn is_split(&self, side: Side) -> bool {
        self.get_sharding().splits[side].is_some()
    }

    /// The length of `dim` over all shards.
    pub fn get_global_len(&self, dim: Dim) -> usize {
        match dim.kind {
            DimKind::Fixed => dim.len,
            DimKind::Local(side) | DimKind::StateRange(side) => {
                self.get_matrix_shape().get_split(side).global_len
            }
        }
    }

    /// The part of `side` for which this process stores thin state, and computes on it.
    pub fn get_state_dim(&self, side: Side) -> Dim {
        let range = self.get_sharding().state_ranges[side];
        range
            .map_or(self.get_local_dim(side), |range| Dim { len: range.len, kind: DimKind::StateRange(side) })
    }

    /// Records that `sum` was reduced along `dims`.
    pub(super) fn track_sum(&mut self, dims: &[Dim], sum: View) -> View {
        let is_summed = |side| {
            dims.iter()
                .any(|dim| dim.kind == DimKind::Local(side) || matches!(dim.kind, DimKind::StateRange(_)))
        };
        let sides = Side::BOTH.into_iter().filter(|&side| self.is_split(side) && is_summed(side));
        if let Some(mesh_axes) = sides.map(|side| self.get_sharding().mesh_axes[side]).reduce(|a, b| a | b) {
            self.collectives.partial_sums.push((mesh_axes, self.get_full_view(sum.array)));
        }
        sum
    }

    /// Completes all partial sums, with one all-reduce for each set of mesh axes.
    pub(super) fn reduce_partial_sums(&mut self) {
        let mut partial_sums = std::mem::take(&mut self.collectives.partial_sums);
        partial_sums.sort_by_key(|&(mesh_axes, _)| mesh_axes);
        for group in partial_sums.chunk_by(|a, b| a.0 == b.0) {
            let sums = group.iter().map(|&(_, sum)| sum).collect();
            self.push(Op::AllReduce(AllReduce { sums, mesh_axes: group[0].0 }));
        }
    }

    /// Completes the partial sums if `op` reads one, and forgets the gathers of what it writes.
    pub(super) fn prepare_collectives(&mut self, op: &Op) {
        let Collectives { partial_sums, gathered } = &mut self.collectives;
        for output in op.get_outputs() {
            gathered.retain(|(part, _)| part.array != output.array);
        }
        if op.get_inputs().iter().any(|input| partial_sums.iter().any(|(_, sum)| sum.array == input.array)) {
            self.reduce_partial_sums();
        }
    }

    /// New scratch with `part` at `offset` along its `side`, and the parts of the processes that divide `divided_side`.
    fn gather(&mut self, part: View, side: Side, full_dim: Dim, offset: usize, divided_side: Side) -> View {
        let View { rows, columns, .. } = side.orient(View { rows: full_dim, ..side.orient(part) });
        let full = self.add_scratch(rows, columns, part.dtype);
        self.assign(full, 0.0);
        self.assign(get_window(full, side, side.orient(part).rows, offset), part);
        self.track_sum(&[self.get_local_dim(divided_side)], full)
    }

    /// A vector or a thin matrix with a row for each local row or column, from this process's state range of it.
    pub fn gather_state_range(&mut self, part: View) -> View {
        let DimKind::StateRange(side) = part.rows.kind else { return part };
        if let Some(&(_, full)) = self.collectives.gathered.iter().find(|(view, _)| *view == part) {
            return full;
        }
        let start = self.get_sharding().state_ranges[side].map_or(0, |range| range.start);
        let full = self.gather(part, Side::Rows, self.get_local_dim(side), start, side.opposite());
        self.collectives.gathered.push((part, full));
        full
    }

    /// The reverse of [`Self::gather_state_range`], for a view whose rows run along `side`.
    pub(super) fn take_state_range(&mut self, full: View, side: Side) -> View {
        self.find_state_window(full, side).map_or(full, |window| self.eval_as(full.dtype, window))
    }

    /// Updates `part` after a write to `full`, which [`Self::gather_state_range`] returned for it.
    pub fn store_state_range(&mut self, part: View, full: View) {
        if let DimKind::StateRange(side) = part.rows.kind
            && let Some(window) = self.find_state_window(full, side)
        {
            self.assign(part, window);
        }
    }

    /// The rows of `full`, which run along `side`, whose state this process stores. `None` if that state is not divided.
    fn find_state_window(&self, full: View, side: Side) -> Option<View> {
        let range = self.get_sharding().state_ranges[side]?;
        Some(get_window(full, Side::Rows, self.get_state_dim(side), range.start))
    }

    /// Applies `body` to a matrix of the gradient's shape with all of its `side`, and returns the local part of the
    /// result. Each process that divides `side` repeats the work.
    pub fn map_gathered(
        &mut self,
        matrix: View,
        side: Side,
        body: impl FnOnce(&mut Self, View) -> View,
    ) -> View {
        let local_dim = self.get_local_dim(side);
        let Split { global_len, offset } = self.get_matrix_shape().get_split(side);
        let full_dim = Dim::fixed(global_len);
        if !self.is_split(side) {
            return get_window(body(self, get_window(matrix, side, full_dim, 0)), side, local_dim, 0);
        }
        let full = self.gather(matrix, side, full_dim, offset, side);
        let result = body(self, full);
        self.eval(get_window(result, side, local_dim, offset))
    }
}
