//! Reads checkpoints. Nothing in the optimizer changes until the entire checkpoint is verified.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use safetensors::tensor::Metadata;

use super::manifest::{Manifest, SavedParam};
use super::{PermutedArray, format_tensor_name};
use crate::backend::Backend;
use crate::checkpoint::container::{ChunkReader, convert_dtype};
use crate::checkpoint::{file, header};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::optimizer::Optimizer;
use crate::optimizer::state::OwnedState;
use crate::options::{OptionOverrides, RuleConfig, Scope};
use crate::plan::{ParamPlan, Plan, StateArray};

/// The options that a saved group has if it does not list them, where those are not the defaults.
const IMPLIED_GROUP_OPTIONS: &str = "role=hidden infer_stacks=off";

impl Optimizer {
    /// Restores the state, the step counts, and the options that were not given explicitly. State that is not finite
    /// is rejected.
    ///
    /// The same parameters must be registered, under the same names, in any order and memory layout.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        file::load(path.as_ref(), &mut |source, len| self.load_stream(source, len))
    }

    /// Like [`Self::load`], from memory.
    pub fn load_from(&mut self, bytes: &[u8]) -> Result<()> {
        self.load_stream(bytes, bytes.len() as u64)
            .map_err(|cause| cause.with_context("cannot load the checkpoint"))
    }

    fn load_stream(&mut self, mut source: impl Read, len: u64) -> Result<()> {
        self.ensure_owns_state()?;
        let (manifest, metadata) =
            header::decode::<Manifest>(&mut source, len, compute_header_bound(&self.plan))?;
        let overrides = self.merge_saved_options(&manifest)?;
        let rule_configs: Vec<_> = overrides.iter().map(|overrides| overrides.group().rule_config).collect();
        let resized_plan = self.plan_saved_layout(&rule_configs)?;
        let layout = resized_plan.as_ref().unwrap_or(&self.plan);
        for saved in &manifest.params {
            let id = layout.find_id(&saved.name).expect("merge_saved_options matched the names");
            check_param(&layout.params[id], saved)?;
        }
        let state = read_state(layout, &*self.backend, &manifest, &metadata, &mut source)?;
        let is_replanned = self.groups.iter().map(|group| group.rule_config).ne(rule_configs.iter().copied());
        let plan = is_replanned.then(|| layout.with_rule_configs(|group| rule_configs[group])).transpose();
        let plan = plan.map_err(|cause| match cause.kind() {
            ErrorKind::OutOfMemory => cause,
            _ => error!(Mismatch, "its options do not match: {cause}"),
        })?;
        self.backend.restore_counters(manifest.steps_applied, manifest.steps_skipped)?;
        if let Some(plan) = plan {
            self.replace_plan(plan);
        }
        self.state = state;
        overrides.into_iter().enumerate().for_each(|(group, overrides)| self.set_overrides(group, overrides));
        Ok(())
    }

    /// The plan with the `rank`, `role`, `momentum_bits` and `infer_stacks` of `rule_configs`, or `None` if they are the
    /// current ones. A load lays the state out again only for those options.
    fn plan_saved_layout(&self, rule_configs: &[RuleConfig]) -> Result<Option<Plan>> {
        let get_rule_config = |group: usize| {
            let RuleConfig { rank, is_rank_auto, role, momentum_bits, infer_stacks, .. } =
                rule_configs[group];
            RuleConfig {
                rank,
                is_rank_auto,
                role,
                momentum_bits,
                infer_stacks,
                ..self.groups[group].rule_config
            }
        };
        let has_changed =
            (0..rule_configs.len()).any(|group| get_rule_config(group) != self.groups[group].rule_config);
        has_changed.then(|| self.plan.with_new_layout(get_rule_config)).transpose()
    }

    /// Matches the parameters by name, and gives each group the options that its parameters were saved with.
    fn merge_saved_options(&self, manifest: &Manifest) -> Result<Vec<OptionOverrides>> {
        let saved: HashMap<&str, &SavedParam> =
            manifest.params.iter().map(|param| (&*param.name, param)).collect();
        if let Some(extra) = manifest.params.iter().find(|param| self.plan.find_id(&param.name).is_none()) {
            return Err(error!(Mismatch, "it holds parameter {:?}, which is not registered", extra.name));
        }
        let mut texts: Vec<Option<(&String, &String)>> = vec![None; self.groups.len()];
        for param in &self.plan.params {
            let name = &param.param.name;
            let saved =
                saved.get(&**name).ok_or_else(|| error!(Mismatch, "it does not hold parameter {name:?}"))?;
            let text = (manifest.groups.get(saved.group))
                .ok_or_else(|| error!(BadCheckpoint, "it is corrupted: it has no group {}", saved.group))?;
            let (first_text, first_name) = *texts[param.param.group].get_or_insert((text, name));
            ensure!(
                first_text == text,
                Mismatch,
                "parameters {first_name:?} and {name:?} share a group here, but were saved with different options"
            );
        }
        let mut merged = self.overrides.clone();
        let mut merge = |group: usize, text: &str, scope: Scope| {
            let saved = OptionOverrides::default().with(text, &[scope]);
            let saved = saved.map_err(|cause| error!(BadCheckpoint, "its options are corrupted: {cause}"))?;
            merged[group]
                .merge_saved(&saved, scope)
                .map_err(|cause| error!(Mismatch, "its options do not match: {cause}"))
        };
        merge(0, &manifest.options, Scope::Optimizer)?;
        for (group, text) in texts.into_iter().enumerate() {
            // A group that has no parameters yet is matched by index, if the group counts are equal.
            let by_index = manifest.groups.get(group).filter(|_| manifest.groups.len() == self.groups.len());
            if let Some(text) = text.map(|(text, _)| text).or(by_index) {
                merge(group, &format!("{IMPLIED_GROUP_OPTIONS} {text}"), Scope::Group)?;
            }
        }
        Ok(merged)
    }
}

/// An upper bound on the header bytes that the plan's parameters take.
fn compute_header_bound(plan: &Plan) -> u64 {
    // A name is in each tensor's key and in the manifest, where escaping can make it 7 times as long. The constant
    // covers a shape and offsets, or a group's options.
    // The saved options may give a parameter more arrays than it has now.
    const MAX_STATE_ARRAYS: usize = 32;
    let get_bytes = |param: &ParamPlan| {
        (param.state.len().max(MAX_STATE_ARRAYS) + 2) as u64 * (7 * param.param.name.len() as u64 + 512)
    };
    plan.params.iter().map(get_bytes).sum()
}

fn check_param(ParamPlan { param, rule, .. }: &ParamPlan, saved: &SavedParam) -> Result<()> {
    macro_rules! ensure_equal {
        ($label:literal, $saved:expr, $current:expr) => {
            ensure!(
                $saved == $current,
                Mismatch,
                "parameter {:?} was saved with {} {:?}, but has {:?} here",
                param.name,
                $label,
                $saved,
                $current
            );
        };
    }
    ensure_equal!("shape", saved.shape, param.shape);
    ensure_equal!("rule", saved.rule, rule.name());
    ensure_equal!("shard", saved.shard, param.shard);
    ensure_equal!("column split", saved.column_split, param.mesh.columns);
    ensure_equal!("stack split", saved.stack_split, param.mesh.stack);
    ensure_equal!("row state range", saved.row_state, param.mesh.row_state);
    ensure_equal!("column state range", saved.column_state, param.mesh.column_state);
    if !rule.is_elementwise() {
        ensure_equal!("[matrices, rows, columns]", saved.matrices, param.matrices());
    }
    Ok(())
}

/// Reads the tensors into new memory, after checking that they are the plan's state arrays.
fn read_state(
    plan: &Plan,
    backend: &dyn Backend,
    manifest: &Manifest,
    metadata: &Metadata,
    source: &mut impl Read,
) -> Result<OwnedState> {
    let mut arrays: HashMap<String, (usize, &StateArray)> = HashMap::new();
    for param in &plan.params {
        for (position, array) in param.arrays().zip(&param.state) {
            let name = format_tensor_name(param, array);
            let hint = "compare the rank, the other options and the dtype";
            let info =
                metadata.info(&name).ok_or_else(|| error!(Mismatch, "it has no tensor {name:?}; {hint}"))?;
            let dtype = convert_dtype(array.dtype);
            ensure!(
                info.dtype == dtype && info.shape == array.shape,
                Mismatch,
                "tensor {name:?} is {} {:?}; expected {dtype} {:?}; {hint}",
                info.dtype,
                info.shape,
                array.shape
            );
            arrays.insert(name, (position, array));
        }
    }
    let names = metadata.offset_keys();
    if let Some(extra) = names.iter().find(|name| !arrays.contains_key(*name)) {
        return Err(error!(
            Mismatch,
            "its tensor {extra:?} matches no state array; compare the rank and the other options"
        ));
    }

    let mut state = OwnedState::default();
    let mut reader = ChunkReader::new(source);
    state.extend_to(plan, backend)?;
    for name in &names {
        let (position, array) = arrays[name];
        let mut fill = |memory: &mut [u8]| {
            let mut permuted = PermutedArray::new(array)?;
            let data = permuted.as_mut().map_or(&mut *memory, |permuted| &mut permuted.row_major);
            reader.read_chunk(name, name, array.dtype, data)?;
            for (element, range) in permuted.iter_mut().flat_map(PermutedArray::iter_elements) {
                memory[range].copy_from_slice(element);
            }
            Ok(())
        };
        // SAFETY: the array is new, and nothing else refers to it.
        unsafe { backend.write(state.addresses[position], array.bytes(), &mut fill) }?;
    }
    reader.finish(&manifest.data_checksum)?;
    Ok(state)
}
