//! Checkpoints: safetensors files with a tensor `<parameter>/<array>` for each state array.

mod load;
mod manifest;
mod save;

use super::Optimizer;
use crate::error::{Result, ensure, error};
use crate::plan::{ParamPlan, StateArray};
use crate::tensor::{Axes, zip_axes};

fn format_tensor_name(param: &ParamPlan, array: &StateArray) -> String {
    format!("{}/{}", param.param.name, array.name)
}

/// A state array that is not row-major in memory, as it always is in the file.
struct PermutedArray {
    axes: Axes,
    element_size: usize,
    /// The array as it is in the file.
    row_major: Vec<u8>,
}

impl PermutedArray {
    /// `None` if the array is row-major already.
    fn new(array: &StateArray) -> Result<Option<Self>> {
        let axes = Axes::new(zip_axes(&array.shape, &array.strides));
        if axes.is_dense() || array.elements() == 0 {
            return Ok(None);
        }
        let row_major = bytemuck::try_zeroed_vec(array.bytes()).map_err(|()| {
            error!(OutOfMemory, "cannot allocate {} bytes to reorder a state array", array.bytes())
        })?;
        Ok(Some(Self { axes, element_size: array.dtype.size(), row_major }))
    }

    /// Each element's bytes in `row_major`, with the range that they take in memory.
    fn iter_elements(&mut self) -> impl Iterator<Item = (&mut [u8], std::ops::Range<usize>)> {
        let axes = &self.axes;
        let size = self.element_size;
        let starts = (0..).map(move |index| axes.offset(index) as usize * size);
        self.row_major.chunks_exact_mut(size).zip(starts.map(move |start| start..start + size))
    }
}

impl Optimizer {
    fn ensure_owns_state(&self) -> Result<()> {
        ensure!(
            !self.options.has_caller_state,
            Unsupported,
            "with state=host the caller owns the state, and saves and loads it"
        );
        Ok(())
    }
}
