//! Options that apply to the parameters whose names match a pattern.
//!
//! Parameters that are registered with the same group and match the same patterns share a derived group, so the rest of
//! the optimizer sees only groups.

use std::collections::BTreeMap;

use super::Optimizer;
use crate::error::{Result, ensure, error};
use crate::memory::ensure_headroom;
use crate::options::{OptionOverrides, Scope};

const MAX_PATTERN_BYTES: usize = 1024;
const MAX_PATTERN_COUNT: usize = 4096;

struct PatternOptions {
    pattern: glob::Pattern,
    options: String,
}

#[derive(Default)]
pub struct Patterns {
    entries: Vec<PatternOptions>,
    /// The derived groups, keyed by the registered group and the indices of the matching entries.
    derived_groups: BTreeMap<(usize, Vec<usize>), usize>,
}

impl Patterns {
    fn join_options(&self, indices: &[usize]) -> String {
        indices.iter().map(|&index| &*self.entries[index].options).collect::<Vec<_>>().join(" ")
    }

    /// Each group that is derived from `group`, with the options of its patterns.
    pub fn list_derived_groups(&self, group: usize) -> impl Iterator<Item = (usize, String)> {
        let derived = self.derived_groups.range((group, Vec::new())..(group + 1, Vec::new()));
        derived.map(|((_, indices), &derived)| (derived, self.join_options(indices)))
    }

    pub fn check_all_matched(&self) -> Result<()> {
        let mut is_matched = vec![false; self.entries.len()];
        for &index in self.derived_groups.keys().flat_map(|(_, indices)| indices) {
            is_matched[index] = true;
        }
        let Some(index) = is_matched.iter().position(|is_matched| !is_matched) else { return Ok(()) };
        let pattern = self.entries[index].pattern.as_str();
        Err(error!(InvalidOption, "pattern {pattern:?} matches no parameter that was registered after it"))
    }
}

impl Optimizer {
    /// Gives `options` to each parameter that is registered later and whose whole name matches `pattern`, in which `*`
    /// matches any text, `?` any character and `[…]` one of a set. They override those of its group and of earlier
    /// patterns. A step fails if a pattern has matched no parameter.
    pub fn add_pattern(&mut self, pattern: &str, options: &str) -> Result<()> {
        let len = pattern.len();
        ensure!(
            len <= MAX_PATTERN_BYTES,
            InvalidArgument,
            "the pattern has {len} bytes; the limit is {MAX_PATTERN_BYTES}"
        );
        ensure!(
            self.patterns.entries.len() < MAX_PATTERN_COUNT,
            InvalidArgument,
            "the optimizer already has {MAX_PATTERN_COUNT} patterns, which is the limit"
        );
        ensure_headroom(0, "the pattern")?;
        // In a path `**` would match directories. Here, as in Python's `fnmatch`, it is the same as `*`.
        let mut characters: Vec<char> = pattern.chars().collect();
        characters.dedup_by(|a, b| (*a, *b) == ('*', '*'));
        let parsed = glob::Pattern::new(&String::from_iter(characters))
            .map_err(|cause| error!(InvalidArgument, "pattern {pattern:?} is invalid: {}", cause.msg))?;
        // The rule is not known until a parameter matches. No option has a narrower domain under `adamw`.
        OptionOverrides::default().with("rule=adamw", &[Scope::Group])?.with(options, &[Scope::Group])?;
        self.patterns.entries.push(PatternOptions { pattern: parsed, options: options.into() });
        self.is_prepared = false;
        Ok(())
    }

    /// The group of a parameter that is registered with `name` and `group`. It is added if necessary.
    pub(super) fn resolve_group(&mut self, name: &str, group: usize) -> Result<usize> {
        self.get_group(group)?;
        let entries = self.patterns.entries.iter().enumerate();
        let indices: Vec<usize> =
            entries.filter_map(|(index, entry)| entry.pattern.matches(name).then_some(index)).collect();
        if indices.is_empty() {
            return Ok(group);
        }
        let key = (group, indices);
        if let Some(&derived) = self.patterns.derived_groups.get(&key) {
            return Ok(derived);
        }
        ensure_headroom(0, "the pattern's group")?;
        let derived = self.derive_group(group, &self.patterns.join_options(&key.1))?;
        self.patterns.derived_groups.insert(key, derived);
        Ok(derived)
    }

    /// Runs `register`, and removes the groups that it derived if it fails.
    pub(super) fn register_atomically<T>(
        &mut self,
        register: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let group_count = self.groups.len();
        register(self).inspect_err(|_| {
            self.groups.truncate(group_count);
            self.overrides.truncate(group_count);
            self.patterns.derived_groups.retain(|_, derived| *derived < group_count);
        })
    }
}
