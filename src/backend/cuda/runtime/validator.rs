//! Checks that a call's addresses be stored on the device, so that an invalid one gives an error and not a fault.

use crate::backend::cuda::driver::ContextGuard;
use crate::backend::{ParamPointers, StepContext};
use crate::error::{Result, ensure};
use crate::memory::Address;
use crate::plan::Plan;

/// Caches the last valid address of each argument, since driver queries are slow.
#[derive(Default)]
pub struct PointerValidator {
    tensors: Vec<[Address; 4]>,
    state: Vec<Address>,
    hyperparameters: Address,
    skip_history: Address,
    /// The first and the last byte.
    workspace: [Address; 2],
}

/// Queries the driver unless `address` is null or equals `known`, which it then replaces.
fn check_cached(context_guard: &ContextGuard, known: &mut Address, address: Address) -> Result<()> {
    if address != *known && !address.is_null() {
        context_guard.check_address(address.into())?;
        *known = address;
    }
    Ok(())
}

impl PointerValidator {
    pub fn check_workspace(
        &mut self,
        context_guard: &ContextGuard,
        start: Address,
        last: usize,
    ) -> Result<()> {
        ensure!(!start.is_null(), InvalidArgument, "workspace is null; expected device memory");
        check_cached(context_guard, &mut self.workspace[0], start)
            .map_err(|cause| cause.with_context("workspace"))?;
        check_cached(context_guard, &mut self.workspace[1], start.add(last))
            .map_err(|cause| cause.with_context(format_args!("byte {last} of workspace")))
    }

    pub fn check_tensors(
        &mut self,
        context_guard: &ContextGuard,
        plan: &Plan,
        tensors: &ParamPointers,
    ) -> Result<()> {
        self.tensors.resize(plan.params.len(), Default::default());
        let param = &plan.params[tensors.id];
        let name = &param.param.name;
        let roles = [
            ("weights", tensors.weights),
            ("gradient", tensors.gradient),
            ("copy", tensors.low_precision_weights),
            ("change", tensors.delta),
        ];
        for (known, (role, address)) in
            self.tensors[tensors.id].iter_mut().zip(roles).filter(|_| param.elements() > 0)
        {
            check_cached(context_guard, known, address)
                .map_err(|cause| cause.with_context(format_args!("the {role} of parameter {name:?}")))?;
        }
        Ok(())
    }

    pub fn check(&mut self, context_guard: &ContextGuard, step: &StepContext) -> Result<()> {
        let check = |known: &mut Address, address: Address| check_cached(context_guard, known, address);
        self.state.resize(step.plan.array_count(), Address::default());
        for tensors in step.tensors {
            self.check_tensors(context_guard, step.plan, tensors)?;
            let param = step.param(tensors);
            let name = &param.param.name;
            for (index, array) in param
                .arrays()
                .zip(&param.state)
                .filter(|(_, array)| step.options.has_caller_state && array.elements() > 0)
            {
                check(&mut self.state[index], step.state[index]).map_err(|cause| {
                    cause.with_context(format_args!("state array {:?} of parameter {name:?}", array.name))
                })?;
            }
        }
        check(&mut self.skip_history, step.device.skip_history)
            .map_err(|cause| cause.with_context("skip_history"))?;
        let hyperparameters = step.device.hyperparameters.unwrap_or_default().0;
        check(&mut self.hyperparameters, hyperparameters).map_err(|cause| cause.with_context("numbers"))
    }
}
