//! Text as windows of bytes, for training and for validation.

use std::error::Error;
use std::path::Path;

use crate::model::CONTEXT;

/// A context, and one more byte as the last target.
pub type Window<'a> = &'a [u8; CONTEXT + 1];

/// Every tenth block of this many bytes is held out, so both parts sample the full text.
const BLOCK_BYTES: usize = 1024;
const MIN_BYTES: usize = 20 * BLOCK_BYTES;
const MAX_BYTES: u64 = 1 << 30;
const VALIDATION_WINDOWS: usize = 192;

pub struct Corpus {
    training: Vec<u8>,
    validation: Vec<u8>,
}

impl Corpus {
    pub fn from_file(path: &Path) -> Result<Self, Box<dyn Error>> {
        let add_path = |cause: &dyn std::fmt::Display| format!("{}: {cause}", path.display());
        let len = path.metadata().map_err(|cause| add_path(&cause))?.len();
        if len > MAX_BYTES {
            return Err(add_path(&format!("the file has {len} bytes; the limit is {MAX_BYTES}")).into());
        }
        let text = std::fs::read_to_string(path).map_err(|cause| add_path(&cause))?;
        Ok(Self::new(&text).map_err(|cause| add_path(&cause))?)
    }

    /// The library's own Rust sources.
    pub fn from_sources() -> Result<Self, Box<dyn Error>> {
        let mut text = String::new();
        for entry in walkdir::WalkDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).sort_by_file_name() {
            let path = entry?.into_path();
            if path.extension().is_some_and(|extension| extension == "rs") {
                text += &std::fs::read_to_string(path)?;
            }
        }
        Ok(Self::new(&text)?)
    }

    fn new(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        if text.len() < MIN_BYTES {
            return Err(format!("the text has {} bytes; at least {MIN_BYTES} are needed", text.len()));
        }
        let mut corpus = Self { training: Vec::new(), validation: Vec::new() };
        for (index, block) in text.as_bytes().chunks(BLOCK_BYTES).enumerate() {
            if index % 10 == 9 { &mut corpus.validation } else { &mut corpus.training }.extend(block);
        }
        Ok(corpus)
    }

    pub fn byte_count(&self) -> usize {
        self.training.len() + self.validation.len()
    }

    pub fn sample_batch(&self, window_count: usize, random: &mut fastrand::Rng) -> Vec<Window<'_>> {
        let starts = std::iter::repeat_with(|| random.usize(..self.training.len() - CONTEXT));
        starts.filter_map(|start| self.training[start..].first_chunk()).take(window_count).collect()
    }

    /// The same held-out windows every time, evenly spread.
    pub fn validation_windows(&self) -> Vec<Window<'_>> {
        let windows = self.validation.as_chunks().0;
        windows.iter().step_by(windows.len().div_ceil(VALIDATION_WINDOWS)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_is_the_same_text() {
        let text = "one line of text\n".repeat(2000);
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(Corpus::new(&windows).unwrap().training, Corpus::new(&text).unwrap().training);
        assert!(Corpus::new("short").is_err_and(|message| message.contains("at least")));
    }
}
