//! The descriptors that a step's kernels read. The host writes them and uploads them before the launches.

use bytemuck::{NoUninit, Zeroable};

use crate::backend::cuda::abi::{CHUNK_WORDS, UploadChunk};
use crate::backend::cuda::driver::{ContextGuard, CudaStream, Kernel};
use crate::backend::cuda::pointer::Ptr;
use crate::error::{Result, error};

pub struct ArgBuffer {
    start: Ptr<u64>,
    words: Vec<u64>,
    /// What the device will hold when the work enqueued so far is done.
    sent: Vec<u64>,
}

/// An empty vector that can take `len` elements without allocating.
pub fn create_reserved_vec<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector
        .try_reserve_exact(len)
        .map_err(|cause| error!(OutOfMemory, "cannot hold the tables of a step: {cause}"))?;
    Ok(vector)
}

impl ArgBuffer {
    pub fn new(start: Ptr<u64>, bytes: usize) -> Result<Self> {
        let len = bytes / size_of::<u64>();
        Ok(Self { start, words: create_reserved_vec(len)?, sent: create_reserved_vec(len)? })
    }

    pub fn clear(&mut self) {
        self.words.clear();
    }

    /// Where the next value will be stored on the device.
    pub fn get_end<T>(&self) -> Ptr<T> {
        self.start.add(self.words.len()).cast()
    }

    /// Appends the values, and returns where the first will be stored on the device.
    pub fn extend<T: NoUninit>(&mut self, values: impl IntoIterator<Item = T>) -> Ptr<T> {
        const { assert!(size_of::<T>().is_multiple_of(size_of::<u64>())) };
        let first = self.get_end();
        for value in values {
            let words = bytemuck::bytes_of(&value).as_chunks().0;
            assert!(
                self.words.len() + words.len() <= self.words.capacity(),
                "the argument buffer has capacity for any step"
            );
            self.words.extend(words.iter().copied().map(u64::from_ne_bytes));
        }
        first
    }

    /// Whether the last upload was of the same words.
    pub fn is_sent(&self) -> bool {
        self.sent.starts_with(&self.words)
    }

    /// Enqueues the upload of the parts that have changed or, if the device's copy is not `is_cached`, of all.
    ///
    /// # Safety
    /// The stream must be valid, and the table's memory allocated.
    pub unsafe fn upload(
        &mut self,
        context_guard: &ContextGuard,
        stream: CudaStream,
        is_cached: bool,
    ) -> Result<()> {
        for (index, words) in self.words.chunks(CHUNK_WORDS).enumerate() {
            let range = index * CHUNK_WORDS..index * CHUNK_WORDS + words.len();
            if !is_cached || self.sent.get(range.clone()) != Some(words) {
                let mut chunk = UploadChunk {
                    target: self.start.add(range.start),
                    len: words.len() as u64,
                    ..UploadChunk::zeroed()
                };
                chunk.words[..words.len()].copy_from_slice(words);
                // SAFETY: the caller guarantees this function's preconditions.
                unsafe { context_guard.launch(Kernel::Upload, 1, &chunk, stream) }?;
                self.sent.resize(self.sent.len().max(range.end), 0);
                self.sent[range].copy_from_slice(words);
            }
        }
        Ok(())
    }
}
