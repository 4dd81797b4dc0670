//! Products of a large dense matrix with thin ones, on the micro-kernel that reads it in place.

use std::marker::PhantomData;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use pulp::Arch;

use crate::dtype::Dtype;
use crate::eigen::matrix::Matrix;
use crate::error::Result;
use crate::linalg::float_ptr::FloatPtr;
use crate::linalg::simd::{Real, with_real};
use crate::linalg::strided::Strided;
use crate::linalg::thin_gemm::ThinGemm;
use crate::memory::{Address, Block};
use crate::parallel::ThreadPool;
use crate::parallel::partition::{Partition, split_tiles, swap_if};

/// The addresses of x and y in y ← A x.
pub struct ProductPair {
    pub input: Address,
    pub output: Address,
}

/// A dense matrix whose strides are not negative.
pub struct DenseKernel<'a> {
    start: Address,
    dtype: Dtype,
    shape: [usize; 2],
    strides: [usize; 2],
    _copy: Option<Block>,
    borrow: PhantomData<Matrix<'a>>,
}

impl<'a> DenseKernel<'a> {
    /// It borrows the matrix's memory, unless a stride is negative.
    pub fn new(matrix: &Matrix<'a>, strides: [isize; 2]) -> Result<Self> {
        let Matrix { values: start, dtype, shape, .. } = *matrix;
        if let [Ok(row_stride), Ok(column_stride)] = strides.map(usize::try_from) {
            return Ok(Self {
                start,
                dtype,
                shape,
                strides: [row_stride, column_stride],
                _copy: None,
                borrow: PhantomData,
            });
        }
        let copy = Block::zeroed(
            matrix.entry_count().saturating_mul(dtype.size()),
            "a copy of the reversed matrix",
        )?;
        let start = copy.start();
        // SAFETY: the copy has an element for every entry.
        matrix.for_each_entry(|row, column, x| unsafe {
            FloatPtr { start, dtype }.write(row * shape[1] + column, x)
        });
        Ok(Self { start, dtype, shape, strides: [shape[1], 1], _copy: Some(copy), borrow: PhantomData })
    }

    /// Whether its columns have the smaller stride, which makes a product with its transpose the faster.
    pub fn is_column_major(&self) -> bool {
        self.strides[0] < self.strides[1]
    }

    /// y ← A x for each of `pairs`, or Aᵀx if `transposed`, in one pass over A.
    ///
    /// # Safety
    /// Each input and output must be a row-major array of A's type, with as many rows as the product needs and `width`
    /// columns, which is a multiple of `arch`'s vector length. No output may overlap another array.
    pub unsafe fn multiply(
        &self,
        pool: &ThreadPool,
        arch: Arch,
        transposed: bool,
        width: usize,
        pairs: &[ProductPair],
    ) {
        // SAFETY: guaranteed by the caller.
        unsafe { with_real!(self.dtype, multiply(self, pool, arch, transposed, width, pairs)) }
    }

    /// y ← A x for one vector, or Aᵀx if `transposed`.
    ///
    /// # Safety
    /// `x` and `y` must be distinct arrays of A's type, with as many elements as the product needs.
    pub unsafe fn multiply_vector(&self, pool: &ThreadPool, transposed: bool, x: Address, y: Address) {
        // SAFETY: guaranteed by the caller.
        unsafe { with_real!(self.dtype, multiply_vector(self, pool, transposed, x, y)) }
    }
}

/// # Safety
/// As for [`DenseKernel::multiply_vector`], and `T` must be the matrix's type.
unsafe fn multiply_vector<T: Real>(
    dense: &DenseKernel,
    pool: &ThreadPool,
    transposed: bool,
    x: Address,
    y: Address,
) {
    let [height, depth] = swap_if(transposed, dense.shape);
    let [row_stride, column_stride] = swap_if(transposed, dense.strides).map(|stride| stride as isize);
    let partition = Partition::new(height, 384, 256);
    // SAFETY: guaranteed by the caller, and each task writes its own rows.
    pool.fork(partition.task_count, &|task| unsafe {
        let rows = partition.get_range(task);
        let matrix =
            MatRef::from_raw_parts(dense.start.cast::<T>(), height, depth, row_stride, column_stride);
        let input = MatRef::from_raw_parts(x.cast::<T>(), depth, 1, 1, 0);
        let output = MatMut::from_raw_parts_mut(y.cast::<T>().add(rows.start), rows.len(), 1, 1, 0);
        matmul(
            output,
            Accum::Replace,
            matrix.subrows(rows.start, rows.len()),
            input,
            T::from_f64(1.0),
            Par::Seq,
        );
    });
}

/// # Safety
/// As for [`DenseKernel::multiply`], and `T` must be the matrix's type.
unsafe fn multiply<T: Real>(
    dense: &DenseKernel,
    pool: &ThreadPool,
    arch: Arch,
    transposed: bool,
    width: usize,
    pairs: &[ProductPair],
) {
    let [height, depth] = swap_if(transposed, dense.shape);
    let [row_stride, column_stride] = swap_if(transposed, dense.strides);
    // A tile stays in cache from one pair to the next, is long along the contiguous axis, and has sums short enough to
    // be accurate.
    let (tile_shape, grain_size) =
        if row_stride < column_stride { ([2048, 32], 768) } else { ([12, 256], 192) };
    let partition = Partition::new(height, grain_size.min(height.div_ceil(2)).max(1), 256);
    pool.fork(partition.task_count, &|task| {
        let matrix = Strided::<T> { start: dense.start.cast(), row_stride, column_stride };
        for [rows, columns] in split_tiles([partition.get_range(task), 0..depth], tile_shape) {
            let left = Strided { start: matrix.ptr_at(rows.start, columns.start), ..matrix };
            for pair in pairs {
                let right = Strided::row_major(pair.input.cast::<T>(), width).skip_rows(columns.start);
                let out = Strided::row_major(pair.output.cast::<T>(), width).skip_rows(rows.start);
                let product =
                    ThinGemm::new([rows.len(), width, columns.len()], [left, right, out], columns.start > 0);
                // SAFETY: each task writes its own rows. Those of x are whole vectors, so none is copied.
                unsafe { product.run(arch, std::ptr::null_mut(), ()) };
            }
        }
    });
}
