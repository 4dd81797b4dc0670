//! A matrix's role in its model, and the rule that follows from it.
//!
//! Saved states depend on the inference: see the tables in `tests/python/bindings/test_roles.py`.

use super::Param;
use super::name::{ParamName, contains_any_word, split_words};
use crate::options::{Role, Rule, RuleConfig};

/// The last word of a head's name, as in `lm_head`.
const HEAD_WORDS: &[&str] = &["classifier", "head", "logits", "unembed", "unembedding"];
const HEAD_LAYERS: &[&str] =
    &["embed_out", "logits_dense", "qa_outputs", "score", "seq_relationship", "vocab_projector"];
/// The last layer of a head that has several, as in `lm_head.decoder`.
const NESTED_HEAD_LAYERS: &[&str] = &["decoder", "fc", "out_proj"];
const EMBEDDING_WORDS: &[&str] = &["emb", "embed", "embedder", "embedding", "embeddings", "wte", "wpe"];
/// They mark a hidden matrix, whatever its shape.
const HIDDEN_WORDS: &[&str] = &[
    "attention",
    "attn",
    "densereludense",
    "ffn",
    "lora",
    "mapping",
    "mlp",
    "patch",
    "proj",
    "project",
    "projection",
];

/// An unnamed matrix has a row for each token of a vocabulary if it has at least this many rows,
const MIN_VOCABULARY_SIZE: usize = 1000;
/// this many rows for each column, which is more than the layers of an MLP have,
const MIN_VOCABULARY_RATIO: usize = 10;
/// and this many columns, which is more than most LoRA factors have.
const MIN_VOCABULARY_WIDTH: usize = 32;
/// From this many rows,
const LARGE_VOCABULARY_SIZE: usize = 30_000;
/// a ratio above this suffices,
const LARGE_VOCABULARY_RATIO: usize = 4;
/// unless the row count is a multiple of this, as it is in most MLPs of that size.
const MLP_WIDTH_MULTIPLE: usize = 1024;

/// The role under `role=auto`. A shape does not distinguish an embedding from a head, and no rule needs that.
pub fn infer_role(param: &Param) -> Role {
    let [stack, rows, columns] = param.get_global_matrices();
    // A table of positions may have the shape (1, positions, width).
    let is_table = stack == 1 && matches!(param.split(&param.shape), [[] | [_], [_] | [_, _], [_]]);
    if !is_table {
        return Role::Hidden;
    }
    let name = ParamName::new(&param.name);
    let (layer, parent) = name.get_layer_and_parent();
    let is_in_hidden_module = contains_any_word(name.as_str(), HIDDEN_WORDS);
    // BERT's blocks have modules named `output` too, but their paths hold an index.
    let is_top_level = !is_in_hidden_module && !name.as_str().contains(char::is_numeric);
    // Flax's kernels are (in, out).
    let is_kernel = name.iter_segments().next() == Some("kernel");
    let (output_count, width) = if is_kernel { (columns, rows) } else { (rows, columns) };
    if is_head_layer(layer, parent) || layer == "output" && is_top_level {
        Role::Head
    } else if is_embedding_layer(layer)
        || layer == "shared" && output_count >= MIN_VOCABULARY_SIZE.max(width + 1)
    {
        Role::Embedding
    } else if param.shape.len() == 2 && !is_in_hidden_module && has_vocabulary_shape(output_count, width) {
        Role::Head
    } else {
        Role::Hidden
    }
}

fn is_head_layer(layer: &str, parent: &str) -> bool {
    let ends_with_head_word =
        |name| split_words(name).next_back().is_some_and(|word| HEAD_WORDS.contains(&word));
    ends_with_head_word(layer) && layer != "pre_classifier"
        || HEAD_LAYERS.contains(&layer)
        || NESTED_HEAD_LAYERS.contains(&layer) && (ends_with_head_word(parent) || parent == "predictions")
}

fn is_embedding_layer(layer: &str) -> bool {
    layer == "relative_attention_bias"
        || contains_any_word(layer, EMBEDDING_WORDS) && !contains_any_word(layer, HIDDEN_WORDS)
}

fn has_vocabulary_shape(token_count: usize, width: usize) -> bool {
    let is_large_vocabulary = token_count >= LARGE_VOCABULARY_SIZE
        && token_count > LARGE_VOCABULARY_RATIO * width
        && !token_count.is_multiple_of(MLP_WIDTH_MULTIPLE);
    width >= MIN_VOCABULARY_WIDTH
        && (token_count >= MIN_VOCABULARY_SIZE.max(MIN_VOCABULARY_RATIO * width) || is_large_vocabulary)
}

/// The configuration of a parameter in a group with `config`. `role` is `None` for a vector or a scalar.
pub fn apply_role(config: RuleConfig, role: Option<Role>) -> RuleConfig {
    let rule = match (config.rule, role) {
        (rule, Some(Role::Hidden)) => rule,
        (Rule::CleanPolar, Some(_)) => Rule::Clean,
        (Rule::Muon, Some(_)) => Rule::AdamW,
        (rule, None) if !rule.is_elementwise() => Rule::AdamW,
        (rule, _) => rule,
    };
    RuleConfig {
        rule,
        role: None,
        scales_lr: config.rule == Rule::CleanPolar && rule != config.rule,
        ..config
    }
}
