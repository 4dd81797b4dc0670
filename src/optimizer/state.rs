//! The memory of the state arrays, when the optimizer owns them.

use crate::backend::{Allocation, Backend};
use crate::error::Result;
use crate::memory::{Address, LayoutBuilder, ensure_capacity};
use crate::plan::Plan;

/// A pass reads the same offset of consecutive arrays. If those were a large power of two apart, they would evict each
/// other from the first-level cache.
fn add_padding(bytes: usize) -> usize {
    if bytes > 0 && bytes.is_multiple_of(1 << 20) { bytes + 5 * 256 } else { bytes }
}

#[derive(Default)]
pub struct OwnedState {
    blocks: Vec<Allocation>,
    /// Indexed by [`ParamPlan::arrays`](crate::plan::ParamPlan::arrays).
    pub addresses: Vec<Address>,
}

impl OwnedState {
    /// Allocates zeros for the parameters that have no state yet. They share one block, so that a total
    /// that the system cannot back is rejected now, and not when its pages are first touched.
    pub fn extend_to(&mut self, plan: &Plan, backend: &dyn Backend) -> Result<()> {
        if self.addresses.len() == plan.array_count() {
            return Ok(());
        }
        let mut layout = LayoutBuilder::default();
        let arrays = plan.params.iter().flat_map(|param| &param.state).skip(self.addresses.len());
        let mut offsets = Vec::new();
        ensure_capacity(&mut offsets, plan.array_count() - self.addresses.len(), "the state's offsets")?;
        ensure_capacity(&mut self.addresses, plan.array_count(), "the state's addresses")?;
        offsets.extend(arrays.map(|array| layout.reserve(add_padding(array.bytes()))));
        let block = backend.allocate(layout.bytes, "the optimizer's state")?;
        self.addresses.extend(offsets.into_iter().map(|offset| block.start.add(offset)));
        self.blocks.push(block);
        Ok(())
    }
}
