//! Option strings: `name=value` pairs, which only this module parses.

pub mod eigen;
mod table;
mod value;

use std::collections::{BTreeMap, BTreeSet};

use crate::error::{Result, ensure, error};
pub use table::{
    Boost, CLIP_NORM, Device, GroupOptions, MAX_RULE_SCALARS, MAX_SHARD_BATCHES, OptimizerOptions, Role,
    Rule, RuleConfig, RuleScalar, Scope,
};
use table::{EPS, OPTIONS, OptionSpec, RULE_DOMAINS, ResolvedOptions, WEIGHT_DECAY};
use value::{Domain, create_unknown_error, split_pairs};
pub use value::{OptionValue, format_options};

/// The options that were given or loaded. The others take the default of the rule in force.
#[derive(Clone, Debug, Default)]
pub struct OptionOverrides {
    /// Keyed by index in [`OPTIONS`].
    values: BTreeMap<usize, OptionValue>,
    /// The keys of `values` that came from an option string, and not from a checkpoint.
    explicit_indices: BTreeSet<usize>,
    resolved: ResolvedOptions,
}

impl OptionOverrides {
    /// These options overridden by `text`, which may name only options of `scopes`.
    pub fn with(&self, text: &str, scopes: &[Scope]) -> Result<Self> {
        let mut overrides = self.clone();
        for (name, value) in split_pairs(text)? {
            let index = find_index(name)?;
            let OptionSpec { scope, accessor, .. } = &OPTIONS[index];
            let restriction = match scope {
                Scope::Process => "can be given only when the optimizer is created",
                Scope::Optimizer => {
                    "belongs to the whole optimizer: give it at creation, or set it on group 0"
                }
                Scope::Group => "belongs to a group",
            };
            ensure!(scopes.contains(scope), InvalidOption, "option {name} {restriction}");
            overrides.values.insert(index, accessor.domain.parse(name, value)?);
            overrides.explicit_indices.insert(index);
        }
        overrides.resolve();
        overrides.check_rule_domains()?;
        Ok(overrides)
    }

    /// Like [`Self::with`], but `text` may not select a variant that the resulting rule does not implement.
    pub fn with_implemented(&self, text: &str, scopes: &[Scope]) -> Result<Self> {
        let overrides = self.with(text, scopes)?;
        let pairs = split_pairs(text)?;
        overrides.check_variants(|spec| pairs.iter().all(|&(name, _)| name != spec.accessor.name))?;
        Ok(overrides)
    }

    /// Checks that some rule in `groups`, which inherit these options, implements each variant that they select.
    pub fn check_variants_are_used(&self, groups: &[GroupOptions]) -> Result<()> {
        self.check_variants(|spec| groups.iter().any(|group| spec.rules.contains(&group.rule_config.rule)))
    }

    /// `is_allowed` is called for each explicit option whose value is not in force.
    fn check_variants(&self, is_allowed: impl Fn(&OptionSpec) -> bool) -> Result<()> {
        for index in &self.explicit_indices {
            let spec = &OPTIONS[*index];
            let value = self.values[index];
            ensure!(
                value == self.read(spec) || is_allowed(spec),
                InvalidOption,
                "rule {} does not implement option {}={value}; remove it, or give it to a group whose rule is {}",
                self.resolved.config.rule,
                spec.accessor.name,
                spec.rules.iter().map(|rule| rule.name()).collect::<Vec<_>>().join(" or ")
            );
        }
        Ok(())
    }

    fn check_rule_domains(&self) -> Result<()> {
        for (rule, name, domain) in
            RULE_DOMAINS.iter().filter(|(rule, ..)| *rule == self.resolved.config.rule)
        {
            let value = self.get(name, self)?;
            ensure!(
                domain.parse(name, &value.to_string()).is_ok(),
                InvalidOption,
                "option {name} must be {domain} for rule {rule}, not {value}"
            );
        }
        Ok(())
    }

    /// Takes the values of `saved` for the options of `scope`, except for explicit ones under `load_options=unset`.
    ///
    /// A value that is already in force as a default remains a default, so that a later group with another rule gets
    /// that rule's default.
    pub fn merge_saved(&mut self, saved: &Self, scope: Scope) -> Result<()> {
        for (index, spec) in OPTIONS.iter().enumerate().filter(|(_, spec)| spec.scope == scope) {
            let is_replaceable =
                self.resolved.optimizer.loads_all_options || !self.explicit_indices.contains(&index);
            if is_replaceable && self.read(spec) != saved.read(spec) {
                self.values.insert(index, saved.read(spec));
                self.resolve();
            }
        }
        self.check_rule_domains()
    }

    /// Sets every field. The first pass finds the rule, on which the defaults depend.
    fn resolve(&mut self) {
        for (&index, &value) in &self.values {
            (OPTIONS[index].accessor.set)(&mut self.resolved, value);
        }
        let rule = self.resolved.config.rule;
        for (index, spec) in OPTIONS.iter().enumerate() {
            let value = self.values.get(&index).copied().filter(|_| spec.rules.contains(&rule));
            (spec.accessor.set)(&mut self.resolved, value.unwrap_or((spec.get_default)(rule)));
        }
    }

    fn read(&self, spec: &OptionSpec) -> OptionValue {
        (spec.accessor.get)(&self.resolved)
    }

    /// The value in force of the option `name`. `first_group` holds the options that belong to no group.
    pub fn get(&self, name: &str, first_group: &Self) -> Result<OptionValue> {
        let spec = &OPTIONS[find_index(name)?];
        Ok(if spec.scope == Scope::Group { self } else { first_group }.read(spec))
    }

    /// Every option of `scopes` with the value in force.
    pub fn list(&self, scopes: &[Scope]) -> impl Iterator<Item = (&'static str, OptionValue)> {
        let specs = OPTIONS.iter().filter(|spec| scopes.contains(&spec.scope));
        specs.map(|spec| (spec.accessor.name, self.read(spec)))
    }

    pub fn get_optimizer_options(&self) -> OptimizerOptions {
        self.resolved.optimizer
    }

    pub fn group(&self) -> GroupOptions {
        self.resolved.get_group()
    }
}

/// The index in [`OPTIONS`] of a name that the caller gave.
fn find_index(name: &str) -> Result<usize> {
    let name = if name == "momentum" { "beta1" } else { name };
    let names = OPTIONS.iter().map(|spec| spec.accessor.name);
    names.clone().position(|known| known == name).ok_or_else(|| match name {
        "lr" | "learning_rate" => error!(
            InvalidOption,
            "unknown option {name:?}: the learning rate is an argument of each step, times lr_scale"
        ),
        _ => create_unknown_error(name, names.chain(["momentum"])),
    })
}

/// The hyperparameters of one group for one step, for callers that store them outside the options.
#[derive(Clone, Copy, Debug)]
pub struct Hyperparameters {
    /// The learning rate, to which `lr_scale` does not apply.
    pub lr: f64,
    /// Decay of the first moment.
    pub beta1: f64,
    /// Decay of the second moment.
    pub beta2: f64,
    /// Lower bound on the square root of the second moment.
    pub eps: f64,
    /// Weight decay.
    pub weight_decay: f64,
    /// Factor on the group's gradients, applied before clipping.
    pub grad_multiplier: f64,
}

impl Hyperparameters {
    /// The name and the domain of each field, in the order of the C API's columns.
    const COLUMNS: [(&str, Domain); 6] = [
        ("lr", Domain::Between(0.0, 1e12)),
        ("beta1", Domain::Fraction),
        ("beta2", Domain::Fraction),
        ("eps", EPS),
        ("weight_decay", WEIGHT_DECAY),
        ("grad_multiplier", Domain::Between(1e-30, 1e30)),
    ];

    pub(crate) fn from_group(group: &GroupOptions, lr: f64, grad_multiplier: f64) -> Self {
        let GroupOptions { lr_scale, beta1, beta2, eps, weight_decay, .. } = *group;
        Self { lr: lr * lr_scale, beta1, beta2, eps, weight_decay, grad_multiplier }
    }

    pub(crate) fn row(&self) -> [f64; 6] {
        [self.lr, self.beta1, self.beta2, self.eps, self.weight_decay, self.grad_multiplier]
    }

    /// The minimum and the maximum of each column.
    pub(crate) fn bounds() -> [[f64; 2]; 6] {
        Self::COLUMNS.map(|(_, domain)| domain.get_bounds())
    }

    pub(crate) fn check(&self) -> Result<()> {
        for ((name, domain), x) in Self::COLUMNS.into_iter().zip(self.row()) {
            ensure!(
                domain.contains(x),
                InvalidArgument,
                "{name} must be {domain}, not {}",
                OptionValue::Float(x)
            );
        }
        Ok(())
    }
}
