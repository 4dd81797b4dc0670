//! Writes the low-precision copies from the weights, without a step.

use std::ffi::c_void;

use super::Optimizer;
use super::step::Phases;
use crate::backend::ParamPointers;
use crate::error::{Result, ensure};
use crate::memory::Address;
use crate::parallel::in_standard_mode;

impl Optimizer {
    /// Rounds each parameter's weights to its low-precision copy, as a step does. A trainer calls it after it has
    /// restored the weights. Both slices have an entry for each parameter, and a null copy is left out. On a GPU the
    /// work is enqueued on `stream`.
    ///
    /// # Safety
    /// As for [`Self::step_raw`].
    pub unsafe fn write_copies_raw(
        &mut self,
        weights: &[*mut c_void],
        copies: &[*mut c_void],
        stream: *mut c_void,
    ) -> Result<()> {
        let param_count = self.plan.params.len();
        for (name, len) in [("weights", weights.len()), ("copies", copies.len())] {
            ensure!(len == param_count, InvalidArgument, "{name} has {len} entries; expected {param_count}");
        }
        self.validator.begin(&self.plan, self.groups.len(), false, Phases::All)?;
        for (id, param) in self.plan.params.iter().enumerate().filter(|&(id, _)| !copies[id].is_null()) {
            let name = &param.param.name;
            ensure!(
                param.param.copy_dtype.is_some(),
                InvalidArgument,
                "parameter {name:?} was given a copy, but was registered without a copy_dtype"
            );
            if param.elements() > 0 {
                ensure!(
                    !weights[id].is_null(),
                    InvalidArgument,
                    "the weights of parameter {name:?} are a null pointer"
                );
                self.validator.tensors.push(ParamPointers {
                    id,
                    weights: Address::from_ptr(weights[id]),
                    low_precision_weights: Address::from_ptr(copies[id]),
                    ..ParamPointers::default()
                });
            }
        }
        self.validator.check_memory(&self.plan, false)?;
        // SAFETY: the addresses are valid by contract, and the validator found no overlap.
        in_standard_mode(|_| unsafe {
            self.backend.write_copies(&self.plan, &self.validator.tensors, Address::from_ptr(stream))
        })
    }
}
