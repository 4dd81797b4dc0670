//! A parameter's description and its validation.

use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::options::Role;
use crate::tensor::{Axis, MAX_DIMS, MeshShard, Shard, dense_strides, zip_axes};

const MAX_NAME_BYTES: usize = 1024;
/// Bounds element counts and offsets, far enough below 2⁶³ that sizes derived from them cannot overflow.
const MAX_ELEMENTS: usize = 1 << 42;

pub(super) fn is_within_element_limit(lens: &[usize]) -> bool {
    lens.iter().fold(1, |product, &len| len.max(1).saturating_mul(product)) <= MAX_ELEMENTS
}

/// A parameter's description. Only shapes are registered; memory is borrowed one step at a time.
///
/// A rule operates on matrices: the leading `batch_dims` axes count separate ones, the next `row_dims` axes are
/// their rows, and the rest their columns.
#[derive(Clone, Debug, Default)]
pub struct Param {
    /// Unique within the optimizer. It keys checkpoints and random numbers. Empty means `param<id>`.
    pub name: String,
    /// Length of each axis. Empty for a scalar.
    pub shape: Vec<usize>,
    /// Strides of the weights, in elements. `None` means row-major.
    pub strides: Option<Vec<isize>>,
    /// Strides of the gradient. `None` means those of the weights.
    pub grad_strides: Option<Vec<isize>>,
    /// Strides of the low-precision copy. `None` means those of the weights.
    pub copy_strides: Option<Vec<isize>>,
    /// Type of the weights. 16-bit weights are rounded stochastically.
    pub dtype: Dtype,
    /// Type of the gradient. `None` means that of the weights.
    pub grad_dtype: Option<Dtype>,
    /// Type of a lower-precision copy of the weights that each step also writes.
    pub copy_dtype: Option<Dtype>,
    /// The group whose options apply.
    pub group: usize,
    /// How many leading axes count separate matrices.
    pub batch_dims: usize,
    /// How many axes make up the rows. `None` means one, after any axes of length 1, and permits `infer_stacks`.
    pub row_dims: Option<usize>,
    /// Set if other processes hold the other rows.
    pub shard: Option<Shard>,
    /// Its other splits, and the processes that share it.
    pub mesh: MeshShard,
    /// Whether no other process steps it, so that the gradients' norm sums it across processes.
    pub is_exclusive: bool,
    /// Its role if the group has `role=auto`. `None` means that the name and the shape determine it.
    pub role: Option<Role>,
}

impl Param {
    /// Row-major f32 weights and gradients, in group 0.
    pub fn new(name: impl Into<String>, shape: &[usize]) -> Self {
        Self { name: name.into(), shape: shape.to_vec(), ..Self::default() }
    }

    pub(crate) fn gradient_dtype(&self) -> Dtype {
        self.grad_dtype.unwrap_or(self.dtype)
    }

    pub(crate) fn weight_axes(&self) -> Vec<Axis> {
        let row_major = || dense_strides(&self.shape, 0..self.shape.len());
        zip_axes(&self.shape, &self.strides.clone().unwrap_or_else(row_major))
    }

    pub(crate) fn gradient_axes(&self) -> Vec<Axis> {
        self.get_axes(self.grad_strides.as_deref())
    }

    pub(crate) fn copy_axes(&self) -> Vec<Axis> {
        self.get_axes(self.copy_strides.as_deref())
    }

    /// `None` means the weights' strides.
    fn get_axes(&self, strides: Option<&[isize]>) -> Vec<Axis> {
        strides.map_or_else(|| self.weight_axes(), |strides| zip_axes(&self.shape, strides))
    }

    /// The first axis that belongs to the columns.
    fn find_first_column_axis(&self) -> usize {
        let unit_axes = self.shape[self.batch_dims..].iter().take_while(|&&len| len == 1).count();
        let default = if self.is_shard() { 1 } else { unit_axes + 1 };
        (self.batch_dims + self.row_dims.unwrap_or(default)).min(self.shape.len())
    }

    /// Splits a list with an item per axis into those of the stack, the rows and the columns.
    pub(crate) fn split<'a, T>(&self, items: &'a [T]) -> [&'a [T]; 3] {
        let (leading, columns) = items.split_at(self.find_first_column_axis());
        [&leading[..self.batch_dims], &leading[self.batch_dims..], columns]
    }

    /// Matrices, rows and columns.
    pub(crate) fn matrices(&self) -> [usize; 3] {
        self.split(&self.shape).map(|lens| lens.iter().product())
    }

    pub(crate) fn check(&self) -> Result<()> {
        let bytes = self.name.len();
        ensure!(
            bytes <= MAX_NAME_BYTES,
            InvalidArgument,
            "its name has {bytes} bytes; the limit is {MAX_NAME_BYTES}"
        );
        self.check_shape()?;
        self.check_shard()?;
        self.check_strides()?;
        self.check_dtypes()
    }

    fn check_shape(&self) -> Result<()> {
        let Self { ref shape, batch_dims, .. } = *self;
        let ndim = shape.len();
        ensure!(ndim <= MAX_DIMS, InvalidArgument, "it has {ndim} axes; the limit is {MAX_DIMS}");
        ensure!(
            is_within_element_limit(shape),
            InvalidArgument,
            "its shape {shape:?} overflows the limit of 2^42 elements"
        );
        ensure!(batch_dims <= ndim, InvalidArgument, "batch_dims is {batch_dims}, but it has {ndim} axes");
        if let Some(row_dims) = self.row_dims {
            let remaining_dims = ndim - batch_dims;
            ensure!(
                row_dims <= remaining_dims.max(1),
                InvalidArgument,
                "row_dims is {row_dims}, but only {remaining_dims} axes follow its batch_dims"
            );
        }
        Ok(())
    }

    fn check_strides(&self) -> Result<()> {
        for (name, strides) in [
            ("strides", &self.strides),
            ("grad_strides", &self.grad_strides),
            ("copy_strides", &self.copy_strides),
        ] {
            let Some(strides) = strides else { continue };
            let stride_count = strides.len();
            let ndim = self.shape.len();
            ensure!(stride_count == ndim, InvalidArgument, "it has {ndim} axes but {stride_count} {name}");
            let extents = self
                .shape
                .iter()
                .zip(strides)
                .map(|(len, stride)| len.saturating_sub(1).saturating_mul(stride.unsigned_abs()));
            ensure!(
                extents.fold(0, usize::saturating_add) < MAX_ELEMENTS,
                InvalidArgument,
                "its {name} {strides:?} overflow the limit of 2^42 elements"
            );
        }
        ensure!(
            self.copy_strides.is_none() || self.copy_dtype.is_some(),
            InvalidArgument,
            "it has copy_strides, but no copy_dtype"
        );
        self.check_no_self_overlap("strides", "weights", self.weight_axes())?;
        self.check_no_self_overlap("copy_strides", "copied weights", self.copy_axes())
    }

    /// Each stride must exceed the extent of the faster axes, or two elements would share an address.
    fn check_no_self_overlap(&self, field: &str, elements: &str, axes: Vec<Axis>) -> Result<()> {
        let mut sorted_axes = axes.clone();
        sorted_axes.retain(|axis| axis.len > 1 && !self.shape.contains(&0));
        sorted_axes.sort_by_key(|axis| axis.stride.unsigned_abs());
        let mut inner_extent = 0;
        for Axis { len, stride } in sorted_axes {
            ensure!(
                stride.unsigned_abs() > inner_extent,
                Overlap,
                "with shape {:?} and {field} {:?} its {elements} overlap themselves",
                self.shape,
                axes.iter().map(|axis| axis.stride).collect::<Vec<_>>()
            );
            inner_extent += (len - 1) * stride.unsigned_abs();
        }
        Ok(())
    }

    fn check_dtypes(&self) -> Result<()> {
        let weights = self.dtype;
        let gradient = self.gradient_dtype();
        ensure!(
            ![Some(weights), Some(gradient), self.copy_dtype].contains(&Some(Dtype::I64)),
            Unsupported,
            "integer tensors are not supported"
        );
        ensure!(
            gradient != Dtype::F64 || weights == Dtype::F64,
            Unsupported,
            "an f64 gradient needs f64 weights, not {weights}"
        );
        if let Some(copy) = self.copy_dtype {
            ensure!(
                copy.size() < weights.size(),
                InvalidArgument,
                "its copy must be narrower than its {weights} weights, not {copy}"
            );
        }
        Ok(())
    }
}
