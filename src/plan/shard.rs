//! A shard's position in its unsharded parameter.

use super::Param;
use super::param::is_within_element_limit;
use crate::error::{Result, ensure, error};
use crate::ir::{MatrixShape, Sharding, Side};
use crate::options::{Rule, RuleConfig};
use crate::tensor::{MeshShard, Split};

/// The program of a shard of columns grows with the blocks of the unsharded matrix.
const MAX_DIVIDED_BLOCK_COUNT: usize = 1 << 16;

/// The names of the stack, the rows and the columns, and of the fields of `nys_param` that split each.
const SPLIT_NAMES: [[&str; 3]; 3] = [
    ["matrices", "matrix_offset", "global_matrices"],
    ["rows", "row_offset", "global_rows"],
    ["columns", "column_offset", "global_columns"],
];

impl Param {
    /// The splits of the stack, the rows and the columns.
    pub(crate) fn get_splits(&self) -> [Option<Split>; 3] {
        let rows = self.shard.map(|shard| Split { global_len: shard.global_rows, offset: shard.row_offset });
        [self.mesh.stack, rows, self.mesh.columns]
    }

    /// Whether other processes hold other matrices, rows or columns of it.
    pub(crate) fn is_shard(&self) -> bool {
        self.shard.is_some() || self.mesh.columns.is_some() || self.mesh.stack.is_some()
    }

    /// The matrices, rows and columns of the unsharded parameter.
    pub(crate) fn get_global_matrices(&self) -> [usize; 3] {
        let splits = self.get_splits();
        let lens = self.matrices();
        std::array::from_fn(|index| splits[index].map_or(lens[index], |split| split.global_len))
    }

    /// The global indices of its first matrix, row and column.
    pub(crate) fn get_offsets(&self) -> [usize; 3] {
        self.get_splits().map(|split| split.map_or(0, |split| split.offset))
    }

    /// `row_shard_len` and `column_shard_len`, where they are given.
    pub(crate) fn get_shard_lens(&self) -> [Option<usize>; 2] {
        [self.mesh.row_shard_len, self.mesh.column_shard_len].map(|len| (len > 0).then_some(len))
    }

    pub(crate) fn get_replica_count(&self) -> usize {
        self.mesh.replica_count.max(1)
    }

    /// The unsharded parameter's element count if its rows or columns are divided, and otherwise 0.
    pub(super) fn count_batched_weights(&self) -> u128 {
        let is_batched = self.shard.is_some() || self.mesh.columns.is_some();
        if is_batched { self.get_global_matrices().iter().product::<usize>() as u128 } else { 0 }
    }

    /// See [`ParamPlan::first_weight`](super::ParamPlan::first_weight).
    pub(super) fn compute_first_weight(&self, rule: Rule) -> usize {
        let [_, row_offset, column_offset] = self.get_offsets();
        let column_stride = if rule.is_elementwise() { self.matrices()[1] } else { 1 };
        row_offset * self.get_global_matrices()[2] + column_offset * column_stride
    }

    pub(super) fn check_shard(&self) -> Result<()> {
        let MeshShard { row_axes, column_axes, replica_count, row_state, column_state, .. } = self.mesh;
        ensure!(
            !self.is_shard() || !self.is_exclusive,
            Unsupported,
            "it is a shard, which cannot be exclusive to one rank"
        );
        ensure!(
            self.is_shard() || replica_count == 0,
            InvalidArgument,
            "replica_count is {replica_count}; expected 0 for a parameter that is not a shard"
        );
        ensure!(
            u32::try_from(replica_count).is_ok(),
            InvalidArgument,
            "replica_count is {replica_count}; the limit is 2^32 - 1"
        );
        let splits @ [_, row_split, column_split] = self.get_splits();
        let lens @ [_, row_count, column_count] = self.matrices();
        for ((split, len), [name, offset_name, global_name]) in splits.into_iter().zip(lens).zip(SPLIT_NAMES)
        {
            let Some(Split { global_len, offset }) = split else { continue };
            ensure!(
                is_within_element_limit(&self.get_global_matrices()),
                InvalidArgument,
                "{global_name} {global_len} overflows the limit of 2^42 elements"
            );
            ensure!(
                offset.saturating_add(len) <= global_len,
                InvalidArgument,
                "its {len} {name} from {offset_name} {offset} do not fit in {global_name} {global_len}"
            );
        }
        for (side, axes, split) in [("row", row_axes, row_split), ("column", column_axes, column_split)] {
            ensure!(
                axes == 0 || split.is_some(),
                InvalidArgument,
                "{side}_mesh_axes is {axes}; expected 0 without global_{side}s"
            );
        }
        self.check_shard_lens()?;
        ensure!(
            row_axes & column_axes == 0,
            InvalidArgument,
            "row_mesh_axes {row_axes} and column_mesh_axes {column_axes} have a common bit"
        );
        for (side, range, len, opposite, opposite_split) in [
            ("row", row_state, row_count, "column", column_split),
            ("column", column_state, column_count, "row", row_split),
        ] {
            let Some(range) = range else { continue };
            ensure!(opposite_split.is_some(), InvalidArgument, "{side}_state_range needs global_{opposite}s");
            let end = range.start.saturating_add(range.len);
            ensure!(
                end <= len,
                InvalidArgument,
                "{side}_state_range ends at {end}, but it has {len} local {side}s"
            );
        }
        Ok(())
    }

    fn check_shard_lens(&self) -> Result<()> {
        for (side, shard_len) in Side::BOTH.into_iter().zip(self.get_shard_lens()) {
            let Some(shard_len) = shard_len else { continue };
            let name = ["row", "column"][side];
            let len = self.matrices()[1 + side as usize];
            let Some(Split { global_len, offset }) = self.get_splits()[1 + side as usize] else {
                return Err(error!(
                    InvalidArgument,
                    "{name}_shard_len is {shard_len}; expected 0 without global_{name}s"
                ));
            };
            ensure!(
                (len..=global_len).contains(&shard_len),
                InvalidArgument,
                "{name}_shard_len is {shard_len}; expected at least its {len} local {name}s and at most global_{name}s {global_len}"
            );
            ensure!(
                len == 0 || offset.is_multiple_of(shard_len),
                InvalidArgument,
                "{name}_offset {offset} is not a multiple of {name}_shard_len {shard_len}"
            );
        }
        Ok(())
    }

    /// The matrix that the rule of `config`, which is not elementwise, is applied to.
    pub(super) fn get_matrix_shape(&self, config: RuleConfig) -> Result<MatrixShape> {
        let RuleConfig { rule, block_size, .. } = config;
        let MeshShard { row_axes, column_axes, row_state, column_state, .. } = self.mesh;
        let [stack_split, row_split, column_split] = self.get_splits();
        if let (Rule::CleanPolar, Some(Split { global_len, .. })) = (rule, column_split) {
            ensure!(
                global_len.div_ceil(block_size) <= MAX_DIVIDED_BLOCK_COUNT,
                Unsupported,
                "global_columns is {global_len}; the limit under rule {rule} is {MAX_DIVIDED_BLOCK_COUNT} times block_size {block_size}"
            );
        }
        let sharding = Sharding {
            splits: [row_split, column_split],
            mesh_axes: [row_axes, column_axes],
            state_ranges: [row_state, column_state]
                .map(|range| range.filter(|_| rule.supports_state_ranges())),
            shard_lens: self.get_shard_lens(),
        };
        for side in Side::BOTH.into_iter().filter(|&side| sharding.splits[side].is_some()) {
            let name = ["row", "column"][side];
            ensure!(rule.supports_shards(), Unsupported, "rule {rule} does not support a shard of {name}s");
            let has_other_processes =
                stack_split.or(sharding.splits[side.opposite()]).is_some() || self.get_replica_count() > 1;
            ensure!(
                sharding.mesh_axes[side] != 0 || !has_other_processes,
                InvalidArgument,
                "{name}_mesh_axes is 0, which means all processes, but the parameter also has another split or replicas"
            );
        }
        let [_, rows, columns] = self.matrices();
        Ok(MatrixShape { rows, columns, sharding, compute_dtype: self.dtype.compute_dtype() })
    }
}
