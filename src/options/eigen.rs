//! The options of the eigensolvers.

use serde::{Deserialize, Serialize};

use super::table::{SEED, THREADS};
use super::value::Domain::{self, Between, Integers, OneOf, Switch};
use super::value::{Accessor, Field, OptionValue, accessor, create_unknown_error, split_pairs};
use crate::error::{Result, ensure};

/// The names that each function accepts.
pub const EIGS: &[&str] = &[
    "which",
    "sigma",
    "tol",
    "max_passes",
    "block_size",
    "factor_memory",
    "method",
    "tiles",
    "step",
    "threads",
    "seed",
];
pub const SVDS: &[&str] = &["tol", "max_passes", "block_size", "threads", "seed"];
pub const STREAM: &[&str] = &["center", "which", "threads", "seed"];
pub const NYSTROM: &[&str] = &["threads", "seed"];

static OPTIONS: &[Accessor<EigenOptions>] = &[
    accessor!("which", which_name: OneOf(&["largest", "smallest", "magnitude", "LA", "SA", "LM", "SM", "BE"])),
    accessor!("sigma", sigma: Between(f64::MIN, f64::MAX)),
    accessor!("block_size", block_size: OneOf(&["auto", "1", "8"])),
    accessor!("factor_memory", factor_memory: Integers(0, u64::MAX)),
    accessor!("tol", tol: Between(0.0, 1.0)),
    accessor!("max_passes", max_passes: Integers(1, 1 << 48)),
    accessor!("method", dsrg as ["auto", "dsrg"]),
    accessor!("tiles", tiles: Integers(1, 1024)),
    accessor!("step", step: Between(1e-300, 1e300)),
    accessor!("center", center: Switch),
    accessor!("threads", threads: THREADS),
    accessor!("seed", seed: SEED),
];

/// The requested end of the spectrum. With `sigma`, that is the spectrum of (A − σI)⁻¹.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Which {
    #[default]
    Largest,
    Smallest,
    Magnitude,
}

/// A request that is not for one end of the spectrum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TwoSided {
    /// Half of the pairs from each end, and an odd one from the upper end.
    BothEnds,
    /// The eigenvalues that are farthest from `sigma`.
    Farthest,
}

/// The value of the option `which`, whose meaning depends on `sigma`.
#[derive(Clone, Copy, Debug)]
pub struct WhichName(&'static str);

impl Field for WhichName {
    fn from_value(value: OptionValue) -> Option<Self> {
        if let OptionValue::Keyword(name) = value { Some(Self(name)) } else { None }
    }

    fn to_value(&self) -> OptionValue {
        OptionValue::Keyword(self.0)
    }
}

/// `None` selects a default that depends on the problem.
#[derive(Clone, Copy, Debug, Default)]
pub struct EigenOptions {
    pub which_name: Option<WhichName>,
    /// `Magnitude` for a two-sided request.
    pub which: Which,
    pub two_sided: Option<TwoSided>,
    pub sigma: Option<f64>,
    /// The vectors in each product: 1 or 8.
    pub block_size: Option<usize>,
    /// The limit on the size of a factor of A − σI, in bytes.
    pub factor_memory: Option<u64>,
    pub tol: Option<f64>,
    pub max_passes: Option<u64>,
    pub dsrg: bool,
    /// Tiles along each side.
    pub tiles: Option<usize>,
    /// The c of DSRG's step size c/t.
    pub step: Option<f64>,
    pub center: bool,
    /// 0 means every core that the process may use.
    pub threads: usize,
    pub seed: u64,
}

impl EigenOptions {
    pub fn parse(text: &str, known_names: &[&str]) -> Result<Self> {
        Self::parse_with_defaults(text, known_names, Self::default())
    }

    /// Like [`Self::parse`]. An option that `text` does not set has its value in `defaults`.
    pub fn parse_with_defaults(text: &str, known_names: &[&str], defaults: Self) -> Result<Self> {
        let mut options = defaults;
        for (name, value) in split_pairs(text)? {
            let option = (OPTIONS.iter().find(|option| option.name == name && known_names.contains(&name)))
                .ok_or_else(|| create_unknown_error(name, known_names.iter().copied()))?;
            (option.set)(&mut options, option.domain.parse(name, value)?);
        }
        options.resolve_which()?;
        Ok(options)
    }

    /// Sets `which` and `two_sided` from `which_name`. SciPy's names have the meanings that they have in `eigsh`.
    fn resolve_which(&mut self) -> Result<()> {
        let has_sigma = self.sigma.is_some();
        let name = self.which_name.map_or(if has_sigma { "LM" } else { "LA" }, |name| name.0);
        ensure!(
            !(has_sigma && matches!(name, "largest" | "smallest")),
            InvalidOption,
            "which={name} is ambiguous with sigma: omit which for the eigenvalues nearest to sigma, or use LA for \
             those above it and SA for those below it"
        );
        self.which = match name {
            "largest" | "LA" => Which::Largest,
            "smallest" | "SA" => Which::Smallest,
            _ => Which::Magnitude,
        };
        match name {
            "BE" => self.two_sided = Some(TwoSided::BothEnds),
            "SM" if has_sigma => self.two_sided = Some(TwoSided::Farthest),
            "SM" => self.sigma = Some(0.0),
            _ => {}
        }
        Ok(())
    }
}
