//! A stream's checkpoint: the optimizer's container, with a manifest of its own. Each tensor is f64, and has a row
//! for each column of the array that it holds.

use std::io::{Read, Write};
use std::path::Path;

use faer::Mat;
use safetensors::tensor::TensorInfo;
use serde::{Deserialize, Serialize};

use super::convergence::ConvergenceMonitor;
use super::samples::SampleSketch;
use super::tiles::TileSolver;
use super::{Stream, StreamState};
use crate::checkpoint::container::{self, ChunkReader, ChunkVisitor, Contents, TensorSpec};
use crate::checkpoint::{file, header};
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::options::eigen::{EigenOptions, Which};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum StreamInput {
    None,
    Samples,
    Tiles,
}

#[derive(Serialize, Deserialize)]
struct StreamManifest {
    stream_input: StreamInput,
    n: usize,
    k: usize,
    count: u64,
    which: Which,
    center: bool,
    seed: u64,
    data_checksum: String,
}

impl StreamState {
    fn list_arrays(&mut self) -> Vec<(&'static str, &mut Mat<f64>)> {
        match self {
            Self::Empty => vec![],
            Self::Samples(SampleSketch { columns, mean, floor, .. }) => {
                vec![("columns", columns), ("mean", mean), ("floor", floor)]
            }
            Self::Tiles(TileSolver { iterate, mean, projected, share, monitor, .. }) => {
                let mut arrays = vec![
                    ("iterate", &mut iterate.x),
                    ("energy", &mut iterate.squared_norm_sums),
                    ("mean", mean),
                    ("projected", projected),
                    ("share", share),
                ];
                if let Some(ConvergenceMonitor { coverage, transposed_images, totals }) =
                    monitor.as_deref_mut()
                {
                    arrays.extend([
                        ("coverage", coverage),
                        ("transposed_images", transposed_images),
                        ("totals", totals),
                    ]);
                }
                arrays
            }
        }
    }

    fn list_tensors(&mut self) -> Vec<TensorSpec> {
        let describe = |(name, array): (&str, &mut Mat<f64>)| TensorSpec {
            name: name.into(),
            dtype: Dtype::F64,
            shape: vec![array.ncols(), array.nrows()],
        };
        self.list_arrays().into_iter().map(describe).collect()
    }

    /// Calls `visit` with the tensor name, the chunk key and the bytes of each column, in file order.
    fn for_each_column(&mut self, mut visit: impl FnMut(&str, &str, &mut [u8]) -> Result<()>) -> Result<()> {
        for (name, array) in self.list_arrays() {
            for column in 0..array.ncols() {
                visit(
                    name,
                    &format!("{name}/{column}"),
                    bytemuck::cast_slice_mut(array.col_as_slice_mut(column)),
                )?;
            }
        }
        Ok(())
    }
}

impl Contents for Stream {
    fn get_format_version(&self) -> u32 {
        if matches!(self.state, StreamState::Tiles(TileSolver { monitor: Some(_), .. })) { 2 } else { 1 }
    }

    fn build_manifest(&self, data_checksum: String) -> impl Serialize {
        StreamManifest {
            stream_input: match self.state {
                StreamState::Empty => StreamInput::None,
                StreamState::Samples(_) => StreamInput::Samples,
                StreamState::Tiles(_) => StreamInput::Tiles,
            },
            n: self.order,
            k: self.k,
            count: self.count(),
            which: self.options.which,
            center: self.options.center,
            seed: self.options.seed,
            data_checksum,
        }
    }

    fn list_tensors(&mut self) -> Vec<TensorSpec> {
        self.state.list_tensors()
    }

    fn for_each_chunk(&mut self, visit: ChunkVisitor) -> Result<()> {
        self.state.for_each_column(|_, key, bytes| visit(key, bytes))
    }
}

impl Stream {
    /// Like [`Optimizer::save`](crate::Optimizer::save).
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        file::save(path.as_ref(), &mut |sink| self.save_to(sink))
    }

    /// The number of bytes that a checkpoint would take now.
    pub fn checkpoint_bytes(&mut self) -> Result<usize> {
        container::compute_size(self)
    }

    /// Writes a checkpoint to a sink, such as a `&mut Vec<u8>`.
    pub fn save_to(&mut self, sink: impl Write) -> Result<()> {
        container::write(self, sink)
    }

    /// Restores a stream of the same n and k, with its options except for `threads`.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        file::load(path.as_ref(), &mut |source, len| self.read_from(source, len))
    }

    /// Like [`Self::load`], from memory.
    pub fn load_from(&mut self, mut bytes: &[u8]) -> Result<()> {
        let len = bytes.len() as u64;
        self.read_from(&mut bytes, len).map_err(|cause| cause.with_context("cannot load the checkpoint"))
    }

    fn read_from(&mut self, mut source: &mut dyn Read, len: u64) -> Result<()> {
        let (manifest, metadata) = header::decode::<StreamManifest>(&mut source, len, 0)?;
        let StreamManifest { stream_input, n, k, count, which, center, seed, data_checksum } = manifest;
        ensure!(
            [n, k] == self.shape(),
            Mismatch,
            "it was saved with n={n} and k={k}, but this stream has n={} and k={}",
            self.order,
            self.k
        );
        let mut state = match stream_input {
            StreamInput::None => StreamState::Empty,
            StreamInput::Samples => {
                let mut samples = SampleSketch::new(n, k)?;
                samples.count = count;
                StreamState::Samples(samples)
            }
            StreamInput::Tiles => {
                let mut tiles = TileSolver::new(n, k, seed)?;
                tiles.count = count;
                tiles.monitor.take_if(|_| metadata.info("coverage").is_none());
                StreamState::Tiles(tiles)
            }
        };
        for (name, expected) in container::assign_offsets(state.list_tensors())? {
            let is_expected = |saved: &TensorInfo| {
                saved.dtype == expected.dtype
                    && saved.shape == expected.shape
                    && saved.data_offsets == expected.data_offsets
            };
            ensure!(
                metadata.info(&name).is_some_and(is_expected),
                BadCheckpoint,
                "it is corrupted: its tensor {name:?} is missing, or has an unexpected dtype, shape or offset"
            );
        }
        let mut reader = ChunkReader::new(source);
        state.for_each_column(|name, key, bytes| reader.read_chunk(name, key, Dtype::F64, bytes))?;
        reader.finish(&data_checksum)?;
        self.options = EigenOptions { which, center, seed, ..self.options };
        self.state = state;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_that_is_not_finite_is_rejected_by_name() {
        let mut stream = Stream::new(8, 2, "threads=1").unwrap();
        let mut samples = SampleSketch::new(8, 2).unwrap();
        samples.mean[(3, 0)] = f64::NAN;
        stream.state = StreamState::Samples(samples);
        let mut checkpoint = Vec::new();
        stream.save_to(&mut checkpoint).unwrap();
        let message = stream.load_from(&checkpoint).unwrap_err().to_string();
        assert!(message.contains("tensor \"mean\" is not finite"), "{message}");
    }
}
