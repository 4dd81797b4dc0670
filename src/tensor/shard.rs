//! The position of a process's part in a tensor that several processes share.

use serde::{Deserialize, Serialize};

/// The position of a parameter's rows in a taller matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shard {
    /// Rows of the whole matrix.
    pub global_rows: usize,
    /// Index of the first local row.
    pub row_offset: usize,
}

/// The position of the local matrices, rows or columns among those of all processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Split {
    /// Their count in the unsharded parameter.
    pub global_len: usize,
    /// The index of the first local one.
    pub offset: usize,
}

/// A range of the local rows or columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StateRange {
    /// The local index of the first one.
    pub start: usize,
    /// Their count, which may be 0.
    pub len: usize,
}

/// How a parameter is sharded, apart from the [`Shard`] of its rows. The default describes no further sharding.
///
/// A set of mesh axes has a bit for each axis of the caller's process mesh. The optimizer only forms unions of these
/// sets, and passes them to the all-reduce. The empty set means all processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MeshShard {
    /// Set if other processes hold the other columns.
    pub columns: Option<Split>,
    /// Set if other processes hold the other matrices of the stack.
    pub stack: Option<Split>,
    /// The mesh axes that divide the rows.
    pub row_axes: u32,
    /// The mesh axes that divide the columns.
    pub column_axes: u32,
    /// The number of processes that hold this same shard. 0 means 1.
    pub replica_count: usize,
    /// The rows whose state this process stores. The processes that share these rows must partition them. `None` means
    /// that each stores all. It needs divided columns, and applies to the CLEAN rules.
    pub row_state: Option<StateRange>,
    /// The same for the columns. It needs divided rows.
    pub column_state: Option<StateRange>,
    /// If the rows are divided regularly: no shard has more than this many, and each starts at a multiple of it. It
    /// lets the processes agree on a step with less scratch and traffic. 0 means any division.
    pub row_shard_len: usize,
    /// The same for the columns.
    pub column_shard_len: usize,
}
