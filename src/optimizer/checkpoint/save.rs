//! Writes checkpoints.

use std::io::Write;
use std::path::Path;

use super::manifest::{Manifest, SavedParam};
use super::{PermutedArray, format_tensor_name};
use crate::checkpoint::container::{self, ChunkVisitor, Contents, TensorSpec};
use crate::checkpoint::file;
use crate::error::Result;
use crate::memory::ensure_headroom;
use crate::optimizer::Optimizer;
use crate::options::{Scope, format_options};
use crate::plan::{ParamPlan, StateArray};

impl Optimizer {
    /// Writes a checkpoint to a temporary file beside `path` and renames it, so that a failure or a killed process
    /// leaves any older file intact.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.ensure_owns_state()?;
        file::save(path.as_ref(), &mut |sink| self.save_to(sink))
    }

    /// The number of bytes that a checkpoint would take now.
    pub fn checkpoint_bytes(&mut self) -> Result<usize> {
        self.ensure_owns_state()?;
        self.backend.synchronize()?;
        self.ensure_header_headroom()?;
        container::compute_size(self)
    }

    /// Writes a checkpoint to a stream, such as a `&mut Vec<u8>`.
    pub fn save_to(&mut self, sink: impl Write) -> Result<()> {
        self.ensure_owns_state()?;
        self.backend.synchronize()?;
        self.state.extend_to(&self.plan, &*self.backend)?;
        self.ensure_header_headroom()?;
        container::write(self, sink)
    }

    fn ensure_header_headroom(&self) -> Result<()> {
        const BYTES_PER_GROUP: usize = 4096;
        let bytes = self.plan.estimate_metadata_bytes() + self.groups.len() * BYTES_PER_GROUP;
        ensure_headroom(bytes, "the checkpoint's header")
    }

    /// Each array with its parameter and its index there. The widest types come first, which aligns all.
    fn list_arrays(&self) -> Vec<((usize, usize), &ParamPlan, &StateArray)> {
        let mut arrays: Vec<_> = (self.plan.params.iter().enumerate())
            .flat_map(|(id, param)| {
                param.state.iter().enumerate().map(move |(index, array)| ((id, index), param, array))
            })
            .collect();
        arrays.sort_by_key(|(_, _, array)| std::cmp::Reverse(array.dtype.size()));
        arrays
    }
}

impl Contents for Optimizer {
    fn get_format_version(&self) -> u32 {
        1
    }

    fn for_each_chunk(&mut self, visit: ChunkVisitor) -> Result<()> {
        for ((id, index), param, array) in self.list_arrays() {
            let name = format_tensor_name(param, array);
            let start = self.get_state_address(id, index).expect("the state is allocated");
            let mut visit_array = |data: &[u8]| match PermutedArray::new(array)? {
                Some(mut permuted) => {
                    permuted
                        .iter_elements()
                        .for_each(|(element, range)| element.copy_from_slice(&data[range]));
                    visit(&name, &permuted.row_major)
                }
                None => visit(&name, data),
            };
            // SAFETY: the array is the optimizer's own, and the caller has waited for all steps.
            unsafe { self.backend.read(start, array.bytes(), &mut visit_array) }?;
        }
        Ok(())
    }

    fn build_manifest(&self, data_checksum: String) -> impl serde::Serialize {
        let stats = self.backend.get_step_stats();
        let params = self.plan.params.iter().map(|ParamPlan { param, rule, .. }| SavedParam {
            name: param.name.clone(),
            shape: param.shape.clone(),
            matrices: param.matrices(),
            rule: rule.to_string(),
            group: param.group,
            shard: param.shard,
            column_split: param.mesh.columns,
            stack_split: param.mesh.stack,
            row_state: param.mesh.row_state,
            column_state: param.mesh.column_state,
        });
        Manifest {
            options: format_options(self.overrides[0].list(&[Scope::Optimizer])),
            groups: self
                .overrides
                .iter()
                .map(|overrides| format_options(overrides.list(&[Scope::Group])))
                .collect(),
            params: params.collect(),
            steps_applied: stats.applied_count,
            steps_skipped: stats.skipped_count,
            data_checksum,
        }
    }

    fn list_tensors(&mut self) -> Vec<TensorSpec> {
        let describe = |(_, param, array): (_, _, &StateArray)| TensorSpec {
            name: format_tensor_name(param, array),
            dtype: array.dtype,
            shape: array.shape.clone(),
        };
        self.list_arrays().into_iter().map(describe).collect()
    }
}
