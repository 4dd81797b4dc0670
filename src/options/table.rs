//! The rules, and the name, scope, field, domain and default of every option of the optimizer.

use super::value::Domain::{self, Between, Fraction, Integers, IntegersOrAuto, OneOf, Switch, SwitchOr};
use super::value::OptionValue::{self, Bool, CudaDevice, Float, Integer, Keyword};
use super::value::{Accessor, Field, accessor};
use Rule::*;
use Scope::{Group, Optimizer, Process};

macro_rules! define_rules {
    ($($(#[$attribute:meta])* $rule:ident = $name:literal,)*) => {
        /// An update rule.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Rule {
            $($(#[$attribute])* $rule,)*
        }
        const RULES: &[Rule] = &[$($rule),*];
        const RULE_NAMES: &[&str] = &[$($name),*];
    };
}

define_rules! {
    /// Adam in two low-rank bases, with the residual gradient retained. The default.
    #[default]
    Clean = "clean",
    /// Adam on only the core between two low-rank bases.
    CleanCore = "clean-core",
    /// AdamW, as in PyTorch.
    AdamW = "adamw",
    /// SGD with momentum, as in PyTorch.
    Sgd = "sgd",
    /// Momentum orthogonalised by Newton–Schulz iterations.
    Muon = "muon",
    /// Adam in the full eigenbases of Shampoo's preconditioner.
    Soap = "soap",
    /// Adam with one scalar variance, on the matrices with orthonormal columns or rows.
    Stiefel = "stiefel",
    /// Quantized momentum, orthogonalized exactly in a low-rank basis and approximately outside it.
    CleanPolar = "clean-polar",
}

/// What a matrix does in its model. `muon` and `clean-polar` apply only to hidden matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Any matrix between the embeddings and the head.
    Hidden,
    /// A table whose rows are looked up.
    Embedding,
    /// The output layer, or an embedding that is tied to it.
    Head,
}

const ROLE_NAMES: &[&str] = &["hidden", "embedding", "head", "auto"];

impl Role {
    /// The value of the `role` option that selects it.
    pub fn name(self) -> &'static str {
        ROLE_NAMES[self as usize]
    }
}

impl Rule {
    /// The value of the `rule` option that selects it.
    pub fn name(self) -> &'static str {
        RULE_NAMES[self as usize]
    }

    /// Whether it updates each element independently of the shape.
    pub(crate) fn is_elementwise(self) -> bool {
        matches!(self, AdamW | Sgd)
    }

    /// Whether other processes may hold other rows or columns of its matrices.
    pub(crate) fn supports_shards(self) -> bool {
        matches!(self, Clean | CleanCore | CleanPolar | Muon | AdamW | Sgd)
    }

    /// Whether the processes that share a side of a matrix can divide that side's state.
    pub(crate) fn supports_state_ranges(self) -> bool {
        matches!(self, Clean | CleanCore | CleanPolar)
    }
}

/// How `clean`'s step responds to the alignment of the gradient with the momentum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Boost {
    Off,
    On,
    #[default]
    Full,
}

/// The options that determine a rule's program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RuleConfig {
    pub rule: Rule,
    pub rank: usize,
    /// Whether `rank` is only an upper bound, which the plan lowers for each matrix that needs too much memory.
    pub is_rank_auto: bool,
    pub transport: bool,
    pub tables: bool,
    pub boost: Boost,
    pub refresh_first: u64,
    pub nesterov: bool,
    pub ns_steps: usize,
    pub max_side: usize,
    pub momentum_bits: usize,
    pub block_size: usize,
    /// `None` is `auto`.
    pub role: Option<Role>,
    pub infer_stacks: bool,
    /// Whether `clean-polar` has delegated the parameter to `rule`, which then applies the role's learning rate.
    pub scales_lr: bool,
}

/// A hyperparameter that is not an argument of the step, and that only some rules read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuleScalar {
    Mu,
    Rho,
    Dampening,
    EmbeddingLrScale,
    HeadLrScale,
    VectorLrScale,
}

/// The slots that the backends have for [`RuleScalar`] values.
pub const MAX_RULE_SCALARS: usize = 8;
/// The largest rank that `rank=auto` selects.
const MAX_AUTO_RANK: usize = 32;
pub const MAX_SHARD_BATCHES: usize = 1024;
const MAX_PERIOD: u64 = u32::MAX as u64;
const LR_SCALE: Domain = Between(0.0, 1e6);
const POSITIVE_RHO: Domain = Between(1e-6, 1e12);
pub const CLIP_NORM: Domain = Between(0.0, 1e30);
pub const EPS: Domain = Between(1e-30, 1e12);
pub const WEIGHT_DECAY: Domain = Between(0.0, 1e6);
pub const SEED: Domain = Integers(0, u64::MAX);
pub const THREADS: Domain = Integers(0, 1024);

/// An entry is `scope, (name, field: domain), default`. After that, `rules => default` gives other rules another
/// default, and `; only rules` marks a variant that only those rules implement.
macro_rules! entry {
    ($scope:expr, $accessor:tt, $default:expr $(, $rules:pat => $rule_default:expr)* $(; only $only:expr)?) => {
        OptionSpec {
            scope: $scope,
            accessor: accessor! $accessor,
            get_default: |rule| match rule { $($rules => $rule_default,)* _ => $default },
            rules: [$(&$only as &[Rule],)? RULES][0],
        }
    };
}

#[rustfmt::skip]
pub static OPTIONS: &[OptionSpec] = &[
    entry!(Process, ("device", optimizer.device: Domain::Device), Keyword("cpu")),
    entry!(Process, ("tf32", optimizer.tf32: Switch), Bool(true)),
    entry!(Process, ("threads", optimizer.threads: THREADS), Integer(0)),
    entry!(Process, ("state", optimizer.has_caller_state as ["handle", "host"]), Keyword("handle")),
    entry!(Process, ("load_options", optimizer.loads_all_options as ["unset", "all"]), Keyword("unset")),
    entry!(Process, ("shard_batches", optimizer.shard_batches: IntegersOrAuto(1, MAX_SHARD_BATCHES as u64)), Keyword("auto")),
    entry!(Optimizer, ("seed", optimizer.seed: SEED), Integer(0)),
    entry!(Optimizer, ("clip_norm", optimizer.clip_norm: CLIP_NORM), Float(0.0)),
    entry!(Optimizer, ("nonfinite", optimizer.fails_on_nonfinite as ["skip", "error"]), Keyword("skip")),
    entry!(Group, ("rule", config.rule: OneOf(RULE_NAMES)), Keyword(Clean.name())),
    entry!(Group, ("lr_scale", group.lr_scale: LR_SCALE), Float(1.0)),
    entry!(Group, ("beta1", group.beta1: Fraction), Float(0.9), Muon | Soap => Float(0.95), CleanPolar => Float(0.7)),
    entry!(Group, ("beta2", group.beta2: Fraction), Float(0.999), Clean | CleanPolar => Float(0.99), Muon | Soap => Float(0.95)),
    entry!(Group, ("eps", group.eps: EPS), Float(1e-8)),
    entry!(Group, ("weight_decay", group.weight_decay: WEIGHT_DECAY), Float(0.0)),
    entry!(Group, ("rank", rank: IntegersOrAuto(1, 4096)), Keyword("auto")),
    entry!(Group, ("refresh_every", group.refresh_every: Integers(1, MAX_PERIOD)), Integer(10), Stiefel => Integer(MAX_PERIOD)),
    entry!(Group, ("refresh_first", config.refresh_first: Integers(0, MAX_PERIOD)), Integer(64)),
    entry!(Group, ("mu", group.scalars[RuleScalar::Mu]: Fraction), Float(0.7), CleanCore => Float(0.95)),
    entry!(Group, ("rho", group.scalars[RuleScalar::Rho]: Between(0.0, 1e12)), Float(0.01)),
    entry!(Group, ("transport", config.transport: Switch), Bool(true)),
    entry!(Group, ("tables", config.tables: Switch), Bool(true)),
    entry!(Group, ("boost", config.boost: SwitchOr("full")), Keyword("full"), CleanPolar => Bool(true)),
    entry!(Group, ("nesterov", config.nesterov: Switch), Bool(false), Muon => Bool(true); only [Sgd, Muon]),
    entry!(Group, ("dampening", group.scalars[RuleScalar::Dampening]: Between(0.0, 1.0)), Float(0.0); only [Sgd]),
    entry!(Group, ("ns_steps", config.ns_steps: Integers(1, 20)), Integer(5), CleanPolar => Integer(2)),
    entry!(Group, ("max_side", config.max_side: Integers(1, 1 << 16)), Integer(10_000)),
    entry!(Group, ("momentum_bits", config.momentum_bits: OneOf(&["4", "8", "32"])), Integer(32), CleanPolar => Integer(4)),
    entry!(Group, ("block_size", config.block_size: Integers(8, 1 << 16)), Integer(512)),
    entry!(Group, ("role", config.role: OneOf(ROLE_NAMES)), Keyword("auto")),
    entry!(Group, ("infer_stacks", config.infer_stacks: Switch), Bool(true)),
    entry!(Group, ("embedding_lr_scale", group.scalars[RuleScalar::EmbeddingLrScale]: LR_SCALE), Float(1.0), CleanPolar => Float(8.0); only [CleanPolar]),
    entry!(Group, ("head_lr_scale", group.scalars[RuleScalar::HeadLrScale]: LR_SCALE), Float(1.0), CleanPolar => Float(2.0); only [CleanPolar]),
    entry!(Group, ("vector_lr_scale", group.scalars[RuleScalar::VectorLrScale]: LR_SCALE), Float(1.0), CleanPolar => Float(5.0); only [CleanPolar]),
];

/// The options whose domain is narrower under one rule.
pub const RULE_DOMAINS: &[(Rule, &str, Domain)] =
    &[(Clean, "rho", POSITIVE_RHO), (CleanPolar, "rho", POSITIVE_RHO)];

pub struct OptionSpec {
    pub scope: Scope,
    pub accessor: Accessor<ResolvedOptions>,
    pub get_default: fn(Rule) -> OptionValue,
    /// The rules that implement it. Under any other rule its default is in force.
    pub rules: &'static [Rule],
}

/// What an option applies to, and when it can be given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// The optimizer, at creation. It describes the process, so checkpoints omit it.
    Process,
    /// The optimizer, at any time.
    Optimizer,
    Group,
}

impl Scope {
    /// The scopes whose options can be changed through `group`.
    pub fn get_mutable(group: usize) -> &'static [Self] {
        if group == 0 { &[Optimizer, Group] } else { &[Group] }
    }
}

/// The value in force of every option. [`Self::get_group`] assembles the last three fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct ResolvedOptions {
    pub optimizer: OptimizerOptions,
    group: GroupOptions,
    pub config: RuleConfig,
    rank: Option<usize>,
}

impl ResolvedOptions {
    pub fn get_group(&self) -> GroupOptions {
        let rank = self.rank.unwrap_or(MAX_AUTO_RANK);
        let rule_config = RuleConfig { rank, is_rank_auto: self.rank.is_none(), ..self.config };
        GroupOptions { rule_config, ..self.group }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct OptimizerOptions {
    pub device: Device,
    pub tf32: bool,
    /// 0 means every core that the process may use.
    pub threads: usize,
    pub has_caller_state: bool,
    pub loads_all_options: bool,
    /// `None` is `auto`.
    pub shard_batches: Option<usize>,
    pub seed: u64,
    /// 0 means no clipping.
    pub clip_norm: f64,
    pub fails_on_nonfinite: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct GroupOptions {
    pub rule_config: RuleConfig,
    pub lr_scale: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub weight_decay: f64,
    pub refresh_every: u64,
    /// Indexed by [`RuleScalar`].
    pub scalars: [f64; MAX_RULE_SCALARS],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    #[default]
    Cpu,
    /// `None` means the calling thread's device.
    Cuda(Option<u16>),
}

impl Field for Device {
    fn from_value(value: OptionValue) -> Option<Self> {
        Some(match value {
            Keyword("cpu") => Self::Cpu,
            CudaDevice(index) => Self::Cuda(Some(index)),
            _ => Self::Cuda(None),
        })
    }

    fn to_value(&self) -> OptionValue {
        let Self::Cuda(index) = self else { return Keyword("cpu") };
        index.map_or(Keyword("cuda"), CudaDevice)
    }
}

impl Field for Rule {
    fn from_value(value: OptionValue) -> Option<Self> {
        RULES.iter().copied().find(|rule| rule.to_value() == value)
    }

    fn to_value(&self) -> OptionValue {
        Keyword(self.name())
    }
}

impl Field for Boost {
    fn from_value(value: OptionValue) -> Option<Self> {
        [Self::Off, Self::On, Self::Full].into_iter().find(|boost| boost.to_value() == value)
    }

    fn to_value(&self) -> OptionValue {
        if *self == Self::Full { Keyword("full") } else { Bool(*self == Self::On) }
    }
}

impl Field for Role {
    fn from_value(value: OptionValue) -> Option<Self> {
        [Self::Hidden, Self::Embedding, Self::Head].into_iter().find(|role| role.to_value() == value)
    }

    fn to_value(&self) -> OptionValue {
        Keyword(self.name())
    }
}

impl std::fmt::Display for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}
