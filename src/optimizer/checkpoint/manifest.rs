//! The manifest of an optimizer's checkpoint.

use serde::{Deserialize, Serialize};

use crate::tensor::{Shard, Split, StateRange};

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// The handle's options.
    pub options: String,
    /// Each group's options, including the defaults, so that a later change of a default does not alter a run.
    pub groups: Vec<String>,
    pub params: Vec<SavedParam>,
    pub steps_applied: u64,
    pub steps_skipped: u64,
    /// The wrapping sum of [`hash_tensor`](crate::checkpoint::header::hash_tensor) over all tensors, in hexadecimal.
    pub data_checksum: String,
}

#[derive(Serialize, Deserialize)]
pub struct SavedParam {
    pub name: String,
    pub shape: Vec<usize>,
    /// Matrices, rows and columns.
    pub matrices: [usize; 3],
    pub rule: String,
    pub group: usize,
    pub shard: Option<Shard>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column_split: Option<Split>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack_split: Option<Split>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub row_state: Option<StateRange>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column_state: Option<StateRange>,
}
