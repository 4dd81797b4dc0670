//! `infer_stacks`: distinguishes (experts, rows, columns) from a 1-D convolution's (out, in, length).
//!
//! Saved states depend on the result: see the table in `tests/python/core/test_stacks.py`.

use super::Param;
use super::name::{ParamName, contains_any_word};
use crate::options::{Rule, RuleConfig};

/// The shortest side of the matrices in a stack that its name does not identify. Few convolution kernels are as long.
const MIN_MATRIX_SIDE: usize = 64;

/// Whether the first axis of `param` counts separate matrices, although its `batch_dims` is 0.
pub fn is_implicit_stack(param: &Param, config: RuleConfig) -> bool {
    // Under `stiefel` the matrices define the constraint, which only the caller can choose.
    let is_enabled = config.infer_stacks && !config.rule.is_elementwise() && config.rule != Rule::Stiefel;
    let has_default_axes = param.batch_dims == 0 && param.row_dims.is_none() && !param.is_shard();
    let [count, rows, columns] = param.shape[..] else { return false };
    if !is_enabled || !has_default_axes || count < 2 {
        return false;
    }
    let name = ParamName::new(&param.name);
    let (layer, _) = name.get_layer_and_parent();
    if layer.contains("conv") {
        return false;
    }
    name.iter_segments().take(2).any(|segment| contains_any_word(segment, &["experts"]))
        || rows.min(columns) >= MIN_MATRIX_SIDE.max(count) && rows.max(columns) > count
}
