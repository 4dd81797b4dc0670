//! The description of a call's optimizer. It is JSON in an attribute, and holds nothing process-specific, so a
//! cached or exported executable runs in any other.

use serde::Deserialize;

use super::abi::{XLA_FFI_DataType_BF16, XLA_FFI_DataType_F16, XLA_FFI_DataType_F32, XLA_FFI_DataType_F64};
use super::mesh::{LeafShard, Mesh};
use crate::error::{Result, ensure, error};
use crate::{Dtype, Optimizer, Param};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    /// As for `nys_create`.
    options: String,
    /// The options of groups 1 and up.
    groups: Vec<String>,
    pub leaves: Vec<Leaf>,
    /// Unused words at the end of the i64 buffer, which give two layouts of equal size different types under `jit`.
    #[serde(default)]
    pub padding_words: u8,
    /// Whether the last operand is an f64, as two words, that replaces the option `clip_norm`.
    #[serde(default)]
    pub has_clip_norm_operand: bool,
    /// Whether each state array that could be sharded is an operand of its own, after the three buffers.
    #[serde(default)]
    pub has_sharded_state: bool,
    /// Set if the leaves are one device's shards. The step then pauses at each all-reduce.
    pub mesh: Option<Mesh>,
}

/// A parameter. Its arrays are dense, and `strides` may list their axes in another order.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Leaf {
    pub name: String,
    shape: Vec<usize>,
    strides: Vec<isize>,
    batch_dims: usize,
    row_dims: usize,
    group: usize,
    pub dtype: FloatType,
    pub grad_dtype: FloatType,
    pub mode: Mode,
    shard: Option<LeafShard>,
}

/// The buffers that a parameter has in the call.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// None: it has no gradient.
    Idle,
    /// The gradient and the weights are operands, and the result is the weights' own buffer.
    InPlace,
    /// The gradient and the weights are operands, and the result is the delta.
    #[serde(rename = "change")]
    Delta,
    /// Only the gradient is an operand, and the result is the delta.
    #[serde(rename = "blind_change")]
    DeltaWithoutWeights,
}

/// By NumPy's names.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FloatType {
    Float32,
    Float64,
    Bfloat16,
    Float16,
}

impl FloatType {
    fn get_dtypes(self) -> (Dtype, i32) {
        match self {
            Self::Float32 => (Dtype::F32, XLA_FFI_DataType_F32),
            Self::Float64 => (Dtype::F64, XLA_FFI_DataType_F64),
            Self::Bfloat16 => (Dtype::Bf16, XLA_FFI_DataType_BF16),
            Self::Float16 => (Dtype::F16, XLA_FFI_DataType_F16),
        }
    }

    pub fn to_xla(self) -> i32 {
        self.get_dtypes().1
    }
}

impl Leaf {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the strides, which registration has validated, address exactly the offsets below the element count.
    fn is_dense(&self) -> bool {
        let axes = self.shape.iter().zip(&self.strides).filter(|(len, _)| **len > 1);
        self.elements() == 0
            || axes.clone().all(|(_, &stride)| stride > 0)
                && axes.map(|(len, &stride)| (len - 1) * stride as usize).sum::<usize>() + 1
                    == self.elements()
    }

    /// The size of its weights.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.get_dtypes().0.size()
    }
}

impl Spec {
    pub fn parse(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|cause| {
            error!(InvalidArgument, "the call's spec is not one that this version of nystep reads: {cause}")
        })
    }

    /// An optimizer on `device` with caller-owned state, for the mesh's `device_index`. It has allocated nothing yet.
    pub fn build(&self, device: &str, device_index: usize) -> Result<Optimizer> {
        // The binding has already inferred each leaf's matrices.
        let options = format!("infer_stacks=off {} state=host device={device}", self.options);
        let mut optimizer = Optimizer::new(&options)?;
        for options in &self.groups {
            optimizer.add_group(options)?;
        }
        optimizer.check_options_are_used()?;
        for leaf in &self.leaves {
            let mut param = Param {
                strides: Some(leaf.strides.clone()),
                dtype: leaf.dtype.get_dtypes().0,
                grad_dtype: Some(leaf.grad_dtype.get_dtypes().0),
                group: leaf.group,
                batch_dims: leaf.batch_dims,
                row_dims: Some(leaf.row_dims).filter(|&dims| dims > 0),
                ..Param::new(&leaf.name, &leaf.shape)
            };
            if let Some((mesh, shard)) = self.mesh.as_ref().zip(leaf.shard.as_ref()) {
                param = mesh.locate_shard(param, shard, device_index)?;
            }
            optimizer.add_param(param)?;
            // A buffer is checked by its number of elements, so the strides may reach no others.
            ensure!(
                leaf.is_dense(),
                InvalidArgument,
                "the strides of parameter {:?} are not dense",
                leaf.name
            );
        }
        if self.mesh.is_some() {
            optimizer.enable_pauses();
        }
        Ok(optimizer)
    }
}
