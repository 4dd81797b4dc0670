//! The plan that options and shapes determine: each parameter's rule, program and state layout.

mod auto_rank;
mod batches;
mod cost;
mod name;
mod param;
mod role;
mod shard;
mod stack;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use crate::dtype::Dtype;
use crate::error::{Result, ensure, error};
use crate::ir::{DimKind, MatrixShape, Program, Side};
use crate::memory::{ensure_capacity, ensure_headroom};
use crate::options::{Role, Rule, RuleConfig};
use crate::rules;
use crate::tensor::{Axis, Layout, dense_strides};
use auto_rank::select_rank;
use batches::ShardFootprint;
pub use cost::estimate_step_cost;
pub use param::Param;
use role::{apply_role, infer_role};
use stack::is_implicit_stack;

/// One named array of a parameter's state. All zeros is the state before the first step.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateArray {
    /// Unique within the parameter.
    pub name: String,
    /// f32 or f64, or i64 for the step counts and for packed codes.
    pub dtype: Dtype,
    /// Length of each axis.
    pub shape: Vec<usize>,
    /// In elements. The array is dense. It is row-major too, unless it has an entry for each weight of
    /// an elementwise rule: then its axes are stored in the order of the weights'.
    pub strides: Vec<isize>,
    /// The axis along which it is split when the parameter's rows are. `None` if each shard has all of it.
    pub split_axis: Option<usize>,
    /// The axis that runs along the parameter's columns, if other processes hold other parts of it.
    pub column_split_axis: Option<usize>,
    /// Whether its split axis covers only the parameter's `row_state` or `column_state`.
    pub has_state_range: bool,
}

impl StateArray {
    /// A row-major array of which each shard has all.
    fn new(name: &str, dtype: Dtype, shape: Vec<usize>) -> Self {
        let strides = dense_strides(&shape, 0..shape.len());
        Self {
            name: name.into(),
            dtype,
            shape,
            strides,
            split_axis: None,
            column_split_axis: None,
            has_state_range: false,
        }
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Its size in memory.
    pub fn bytes(&self) -> usize {
        self.elements().saturating_mul(self.dtype.size())
    }
}

/// The last array of every parameter's state.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct StepCounts {
    /// Calls that had a gradient. They schedule the refreshes.
    pub calls: u64,
    /// Steps applied. They give the bias corrections.
    pub steps: u64,
}

#[derive(Clone)]
pub struct ParamPlan {
    /// As registered, except that an inferred stack has a `batch_dims` of 1.
    pub param: Param,
    is_stack_inferred: bool,
    /// The rule in force, which for a vector, a narrow matrix, an embedding or a head may not be its group's.
    pub rule: Rule,
    /// `None` for a vector or a scalar.
    pub role: Option<Role>,
    /// Index in [`Plan::programs`].
    pub program: usize,
    /// How many times the program runs. An elementwise rule gets one matrix of one row.
    pub matrices: usize,
    pub weights: Layout,
    pub gradient: Layout,
    /// The layout of the low-precision copy.
    pub copy: Layout,
    /// The program's arrays, each stacked over the matrices, then the [`StepCounts`].
    pub state: Vec<StateArray>,
    /// The position of its first array among the state arrays of all parameters.
    pub first_array: usize,
    /// The sum of [`Param::count_batched_weights`] over the earlier parameters.
    pub first_batched_weight: u128,
    /// Keys its random numbers. It comes from the name, so that the order of registration does not matter.
    pub key: u64,
    /// The index of its first weight for the random numbers that each weight has. Under a matrix rule, and for a shard
    /// of rows, it is the index in the unsharded matrix. Otherwise it only keeps the shards of one matrix apart.
    pub first_weight: usize,
}

impl ParamPlan {
    /// The parameter as it was registered.
    pub fn to_registered_param(&self) -> Param {
        let batch_dims = if self.is_stack_inferred { 0 } else { self.param.batch_dims };
        Param { batch_dims, ..self.param.clone() }
    }

    pub fn elements(&self) -> usize {
        self.param.shape.iter().product()
    }

    pub fn arrays(&self) -> std::ops::Range<usize> {
        self.first_array..self.first_array + self.state.len()
    }
}

#[derive(Clone, Default)]
pub struct Plan {
    pub params: Vec<ParamPlan>,
    /// One for each distinct rule configuration and shape. Entries are only ever added.
    pub programs: Vec<Arc<Program>>,
    program_index: HashMap<(RuleConfig, MatrixShape), usize>,
    /// The results of [`select_rank`], by unsharded shape.
    auto_ranks: HashMap<(RuleConfig, MatrixShape), Option<usize>>,
    ids: HashMap<String, usize>,
    /// The ids of each group's parameters.
    group_members: HashMap<usize, Vec<usize>>,
    /// Indexed like `programs`.
    shard_footprints: Vec<ShardFootprint>,
    /// `None` is `auto`.
    batch_count_option: Option<usize>,
    /// Planning a parameter resets it.
    auto_batch_count: OnceLock<usize>,
}

impl Plan {
    pub fn new(batch_count_option: Option<usize>) -> Self {
        Self { batch_count_option, ..Self::default() }
    }

    pub fn find_id(&self, name: &str) -> Option<usize> {
        self.ids.get(name).copied()
    }

    /// State arrays over all parameters.
    pub fn array_count(&self) -> usize {
        self.params.last().map_or(0, |last| last.arrays().end)
    }

    /// Checks that there is memory for a report or a backend's tables: a row for each parameter, which may be
    /// padded to the longest name, and a schedule for each program.
    pub fn ensure_headroom_per_param(&self, purpose: &str) -> Result<()> {
        let name_bytes = self.params.iter().map(|param| param.param.name.len()).max().unwrap_or(0);
        ensure_headroom(
            self.params.len() * (2048 + 8 * name_bytes) + self.programs.len() * (128 << 10),
            purpose,
        )
    }

    /// An upper bound on the memory that describes every state array, in a copy of the plan or in the header of a
    /// checkpoint.
    pub fn estimate_metadata_bytes(&self) -> usize {
        self.params.iter().map(|param| (param.state.len() + 1) * (1024 + 16 * param.param.name.len())).sum()
    }

    pub fn try_clone(&self) -> Result<Self> {
        ensure_headroom(
            self.estimate_metadata_bytes() + (self.programs.len() + self.auto_ranks.len()) * 1024,
            "a copy of the parameters' table",
        )?;
        Ok(self.clone())
    }

    pub fn add(&mut self, param: Param, rule_config: RuleConfig) -> Result<usize> {
        param.check()?;
        ensure!(!self.ids.contains_key(&param.name), InvalidArgument, "that name is already registered");
        let count = self.params.len() + 1;
        ensure_capacity(&mut self.params, count, "the parameters' table")?;
        (self.ids.try_reserve(1).and(self.group_members.try_reserve(1)))
            .and_then(|()| self.group_members.entry(param.group).or_default().try_reserve(1))
            .map_err(|_| error!(OutOfMemory, "cannot allocate the index of {count} parameters"))?;
        let planned =
            self.plan_param(param, rule_config, self.array_count(), self.count_batched_weights())?;
        self.ids.insert(planned.param.name.clone(), self.params.len());
        self.group_members.entry(planned.param.group).or_default().push(self.params.len());
        self.params.push(planned);
        Ok(self.params.len() - 1)
    }

    /// The plan under other configurations of the groups, provided that every parameter's state stays as it is.
    pub fn with_rule_configs(&self, get_rule_config: impl Fn(usize) -> RuleConfig) -> Result<Self> {
        let mut plan = self.try_clone()?;
        for id in 0..self.params.len() {
            (plan.params[id].program, plan.params[id].role) =
                plan.replan_param(id, get_rule_config(self.params[id].param.group))?;
        }
        Ok(plan)
    }

    /// The plan under other configurations of the groups, with every parameter's state laid out again.
    pub fn with_new_layout(&self, get_rule_config: impl Fn(usize) -> RuleConfig) -> Result<Self> {
        let mut plan = self.try_clone()?;
        let mut first_array = 0;
        for (id, planned) in self.params.iter().enumerate() {
            let rule_config = get_rule_config(planned.param.group);
            plan.params[id] = plan.plan_param(
                planned.to_registered_param(),
                rule_config,
                first_array,
                planned.first_batched_weight,
            )?;
            first_array = plan.params[id].arrays().end;
        }
        Ok(plan)
    }

    /// Gives some groups other configurations, in time proportional to their sizes. It fails, and changes nothing,
    /// unless every parameter's state stays as it is.
    pub fn set_rule_configs(&mut self, rule_configs: &[(usize, RuleConfig)]) -> Result<()> {
        let members = rule_configs.iter().enumerate().flat_map(|(position, (group, _))| {
            self.group_members.get(group).into_iter().flatten().map(move |&id| (id, position))
        });
        let member_count = members.clone().count();
        ensure_headroom(8 * member_count * size_of::<usize>(), "the group's parameters")?;
        let members: Vec<_> = members.collect();
        let program_count = self.programs.len();
        let mut programs = Vec::with_capacity(member_count);
        let result = members.iter().try_for_each(|&(id, position)| {
            self.replan_param(id, rule_configs[position].1).map(|program| programs.push(program))
        });
        if result.is_err() {
            self.programs.truncate(program_count);
            self.shard_footprints.truncate(program_count);
            self.program_index.retain(|_, index| *index < program_count);
        }
        result?;
        for ((id, _), (program, role)) in members.into_iter().zip(programs) {
            self.params[id].program = program;
            self.params[id].role = role;
        }
        Ok(())
    }

    /// A parameter's program index and role under `rule_config`, provided that its rule and state stay as they are.
    fn replan_param(&mut self, id: usize, rule_config: RuleConfig) -> Result<(usize, Option<Role>)> {
        let old = &self.params[id];
        let new = self.plan_param(
            old.to_registered_param(),
            rule_config,
            old.first_array,
            old.first_batched_weight,
        )?;
        let old = &self.params[id];
        ensure!(
            (new.rule, &new.state) == (old.rule, &old.state),
            InvalidOption,
            "parameter {:?} has state laid out for rule {} with ranks {:?}, not for {} with ranks {:?}",
            old.param.name,
            old.rule,
            self.programs[old.program].ranks,
            new.rule,
            self.programs[new.program].ranks
        );
        Ok((new.program, new.role))
    }

    /// `rule_config` with the rank that the `unsharded` matrix gets, or with the rule AdamW if no rank is within the memory limits.
    fn resolve_rank(&mut self, rule_config: RuleConfig, unsharded: MatrixShape) -> RuleConfig {
        if !rule_config.is_rank_auto || rule_config.rule.is_elementwise() {
            return rule_config;
        }
        match *self
            .auto_ranks
            .entry((rule_config, unsharded))
            .or_insert_with(|| select_rank(rule_config, unsharded))
        {
            Some(rank) => RuleConfig { rank, is_rank_auto: false, ..rule_config },
            None => RuleConfig { rule: Rule::AdamW, scales_lr: false, ..rule_config },
        }
    }

    fn plan_param(
        &mut self,
        mut param: Param,
        rule_config: RuleConfig,
        first_array: usize,
        first_batched_weight: u128,
    ) -> Result<ParamPlan> {
        (self
            .programs
            .try_reserve(1)
            .and(self.shard_footprints.try_reserve(1))
            .and(self.program_index.try_reserve(1))
            .and(self.auto_ranks.try_reserve(1)))
        .map_err(|_| {
            error!(OutOfMemory, "cannot allocate the index of {} programs", self.programs.len() + 1)
        })?;
        ensure_headroom(0, "the parameter's program")?;
        self.auto_batch_count.take();
        let is_stack_inferred = is_implicit_stack(&param, rule_config);
        if is_stack_inferred {
            param.batch_dims = 1;
        }
        // Every shard of a parameter must get the same role, rule and rank.
        let [stack, rows, columns] = param.get_global_matrices();
        let compute_dtype = param.dtype.compute_dtype();
        let is_matrix = stack > 0 && rows > 1 && columns > 1;
        let role = is_matrix.then(|| rule_config.role.or(param.role).unwrap_or_else(|| infer_role(&param)));
        let rule_config =
            self.resolve_rank(apply_role(rule_config, role), MatrixShape::new(rows, columns, compute_dtype));
        let rule = rule_config.rule;

        let (matrix_shape, matrices) = if rule.is_elementwise() {
            (MatrixShape::new(1, param.shape.iter().product(), compute_dtype), 1)
        } else {
            (param.get_matrix_shape(rule_config)?, param.matrices()[0])
        };
        let program = *self.program_index.entry((rule_config, matrix_shape)).or_insert_with(|| {
            let program = rules::build_program(rule_config, matrix_shape);
            self.shard_footprints.push(ShardFootprint::new(rule_config, &program));
            self.programs.push(Arc::new(program));
            self.programs.len() - 1
        });

        let order = compute_memory_order(&param.weight_axes());
        let [weights, gradient, copy] =
            [param.weight_axes(), param.gradient_axes(), param.copy_axes()].map(|axes| {
                if rule.is_elementwise() {
                    return Layout::new(&[], &[], &order.iter().map(|&axis| axes[axis]).collect::<Vec<_>>());
                }
                let [stack, rows, columns] = param.split(&axes);
                Layout::new(stack, rows, columns)
            });
        let state = build_state_arrays(&param, rule, &self.programs[program], &order);
        let key = xxhash_rust::xxh3::xxh3_64(param.name.as_bytes());
        Ok(ParamPlan {
            first_weight: param.compute_first_weight(rule),
            param,
            is_stack_inferred,
            rule,
            role,
            program,
            matrices,
            weights,
            gradient,
            copy,
            state,
            first_array,
            first_batched_weight,
            key,
        })
    }
}

/// The axes from slowest to fastest. Those of length 1, whose strides are arbitrary, keep their indices.
fn compute_memory_order(axes: &[Axis]) -> Vec<usize> {
    let mut nontrivial_axes: Vec<usize> = (0..axes.len()).filter(|&axis| axes[axis].len > 1).collect();
    nontrivial_axes.sort_by_key(|&axis| (axes[axis].stride.unsigned_abs(), std::cmp::Reverse(axis)));
    (0..axes.len())
        .filter_map(|axis| if axes[axis].len > 1 { nontrivial_axes.pop() } else { Some(axis) })
        .collect()
}

fn build_state_arrays(param: &Param, rule: Rule, program: &Program, order: &[usize]) -> Vec<StateArray> {
    let shape = &param.shape;
    let row_axis = param.batch_dims;
    let arrays = program.state.iter().map(|(name, index)| {
        let array = program.arrays[*index];
        if rule.is_elementwise() {
            let column_axis = shape.len() - param.split(shape)[2].len();
            return StateArray {
                strides: dense_strides(shape, order.iter().copied()),
                split_axis: (row_axis < shape.len()).then_some(row_axis),
                column_split_axis: (param.mesh.columns.is_some() && column_axis < shape.len())
                    .then_some(column_axis),
                ..StateArray::new(name, array.dtype, shape.clone())
            };
        }
        let kinds = [array.rows.kind, array.columns.kind];
        let find_axis = |side| {
            let position = kinds
                .iter()
                .position(|kind| [DimKind::Local(side), DimKind::StateRange(side)].contains(kind));
            position.filter(|_| rule.supports_shards()).map(|position| row_axis + position)
        };
        StateArray {
            split_axis: find_axis(Side::Rows),
            column_split_axis: find_axis(Side::Columns),
            has_state_range: matches!(array.rows.kind, DimKind::StateRange(_)),
            ..StateArray::new(
                name,
                array.dtype,
                [&shape[..row_axis], &[array.rows.len, array.columns.len]].concat(),
            )
        }
    });
    arrays.chain([StateArray::new("counts", Dtype::I64, vec![2])]).collect()
}
