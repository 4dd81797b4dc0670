//! The parts of a parameter's name, under the conventions of PyTorch, Flax, Haiku and Flux.

/// The names that frameworks give to a layer's only matrix.
const WEIGHT_NAMES: &[&str] = &["kernel", "w", "weight"];

/// A name in lower case, without the size and type in parentheses that Julia's `Rule` appends.
pub struct ParamName(String);

impl ParamName {
    pub fn new(name: &str) -> Self {
        Self(name.split('(').next().unwrap_or_default().trim_end().to_lowercase())
    }

    /// The path's segments, innermost first.
    pub fn iter_segments(&self) -> impl Iterator<Item = &str> {
        self.0.rsplit(['.', '/'])
    }

    /// The names of the layer that owns the parameter and of that layer's parent. A parameter whose own name is not in
    /// [`WEIGHT_NAMES`] counts as a layer.
    pub fn get_layer_and_parent(&self) -> (&str, &str) {
        let mut segments = self.iter_segments().skip_while(|segment| WEIGHT_NAMES.contains(segment));
        (segments.next().unwrap_or_default(), segments.next().unwrap_or_default())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub fn split_words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|character: char| !character.is_alphabetic()).filter(|word| !word.is_empty())
}

pub fn contains_any_word(text: &str, words: &[&str]) -> bool {
    split_words(text).any(|word| words.contains(&word))
}
