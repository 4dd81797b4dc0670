//! ZeRO-1 assignment of unsharded parameters to ranks, with balanced loads.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::error::{Result, ensure};

use super::Optimizer;
use crate::plan::{Param, ParamPlan, Plan, estimate_step_cost};

impl Optimizer {
    /// Assigns `params` to `rank_count` processes so that their steps take about equally long, registers those
    /// of process `rank` in their order, and returns the owner of each. Every process that gives the same
    /// parameters and options gets the same partition.
    ///
    /// Steps then need an all-reduce, through which the clipping norm and the decision to skip cover all
    /// processes. Sending each gradient to its owner, and the new weights back, is left to the caller.
    pub fn partition_params(
        &mut self,
        params: Vec<Param>,
        rank: usize,
        rank_count: usize,
    ) -> Result<Vec<usize>> {
        ensure!(rank < rank_count, InvalidArgument, "rank is {rank}, but there are {rank_count} ranks");
        self.register_atomically(|optimizer| optimizer.register_partition(params, rank, rank_count))
    }

    fn register_partition(
        &mut self,
        params: Vec<Param>,
        rank: usize,
        rank_count: usize,
    ) -> Result<Vec<usize>> {
        // Each process plans them all, so that all reject an invalid one together.
        let mut full_plan = self.plan.try_clone()?;
        for (index, param) in params.into_iter().enumerate() {
            let context = match &*param.name {
                "" => format!("parameter {index}"),
                name => self.format_param_label(name),
            };
            self.add_exclusive_param(&mut full_plan, param).map_err(|cause| cause.with_context(context))?;
        }
        let new_params = &full_plan.params[self.plan.params.len()..];
        full_plan.ensure_headroom_per_param("the parameters' owners")?;
        let estimate_cost = |param: &ParamPlan| {
            let refresh_every = self.groups[param.param.group].refresh_every;
            param.matrices as u128 * estimate_step_cost(&full_plan.programs[param.program], refresh_every)
        };
        let owners = assign_ranks(&new_params.iter().map(estimate_cost).collect::<Vec<_>>(), rank_count);

        let mut plan = self.plan.try_clone()?;
        for (param, _) in new_params.iter().zip(&owners).filter(|&(_, &owner)| owner == rank) {
            plan.add(param.to_registered_param(), self.groups[param.param.group].rule_config)?;
        }
        self.replace_plan(plan);
        Ok(owners)
    }

    fn add_exclusive_param(&mut self, plan: &mut Plan, param: Param) -> Result<usize> {
        // A default name would come from the id, which differs between processes.
        ensure!(!param.name.is_empty(), InvalidArgument, "it needs a name to be partitioned");
        param.check()?;
        let group = self.resolve_group(&param.name, param.group)?;
        plan.add(Param { is_exclusive: true, group, ..param }, self.groups[group].rule_config)
    }
}

/// Longest-processing-time scheduling: the maximum load is at most 4/3 of the optimum. Returns the owner of each cost.
fn assign_ranks(costs: &[u128], rank_count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..costs.len()).collect();
    order.sort_by_key(|&index| Reverse(costs[index]));
    let mut loads: BinaryHeap<_> = (0..rank_count.min(costs.len())).map(|rank| Reverse((0, rank))).collect();
    let mut owners = vec![0; costs.len()];
    for index in order {
        if let Some(mut least_loaded) = loads.peek_mut() {
            let Reverse((load, rank)) = &mut *least_loaded;
            *load += costs[index];
            owners[index] = *rank;
        }
    }
    owners
}
