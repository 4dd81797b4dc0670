//! Large products, through cuBLAS.

use std::ffi::c_void;

use cudarc::cublas::sys as blas;

use super::api::library;
use crate::backend::cuda::abi::Operand;
use crate::backend::cuda::pointer::Ptr;
use crate::dtype::Dtype;
use crate::error::{Result, error};
use crate::ir::Batch;

/// product ← sign · left · right, plus the old product if it `accumulates`.
#[derive(Clone, Copy)]
pub struct Gemm {
    /// Product, left, right. The product has the factors' dtype, or is f32 if they are f16.
    pub operands: [Operand; 3],
    /// Rows, columns, depth.
    pub sizes: [usize; 3],
    pub sign: f64,
    pub accumulates: bool,
    pub batch: Batch,
    /// Whether f32 operands may be rounded to TF32.
    pub tf32: bool,
    /// The blocks into which each side of the product is divided. If there are several, the product is symmetric,
    /// and only the blocks on and above the diagonal are computed.
    pub blocks_per_side: usize,
    /// Repeats the whole batch on consecutive ranges of the inner index, each into its own partial sum.
    pub depth_batch: Batch,
}

impl Gemm {
    /// The entries that one matrix adds to cuBLAS's batch.
    pub fn get_block_count(&self) -> usize {
        self.depth_batch.count * self.batch.count * self.blocks_per_side * (self.blocks_per_side + 1) / 2
    }

    /// For each block, the offset in bytes of its part of `operands[role]` from the start of that array.
    pub fn get_block_offsets(&self, role: usize) -> impl Iterator<Item = usize> + use<> {
        let operand = self.operands[role];
        let block_size = (self.sizes[0] / self.blocks_per_side * operand.dtype.size()) as i64;
        let row_step = if role == 2 { 0 } else { operand.row_stride * block_size };
        let column_step = if role == 1 { 0 } else { operand.column_stride * block_size };
        let offsets = (0..self.blocks_per_side as i64).flat_map(move |column| {
            (0..=column).map(move |row| (operand.offset + row * row_step + column * column_step) as usize)
        });
        let [starts, depth_starts] = [self.batch, self.depth_batch].map(|batch| {
            (0..batch.count).map(move |index| index * batch.strides[role] * operand.dtype.size())
        });
        depth_starts
            .flat_map(move |first| starts.clone().map(move |start| first + start))
            .flat_map(move |start| offsets.clone().map(move |offset| start + offset))
    }

    /// # Safety
    /// `handle` must have its stream and workspace set, and `pointers` must hold valid addresses for `count` products.
    pub unsafe fn enqueue(
        &self,
        handle: blas::cublasHandle_t,
        pointers: Ptr<Ptr<u8>>,
        count: usize,
    ) -> Result<()> {
        use blas::cublasComputeType_t::*;
        use blas::cublasOperation_t::*;
        let ([product, left, right], [rows, columns, depth]) = (self.operands, self.sizes);
        let [rows, columns] = [rows, columns].map(|len| len / self.blocks_per_side);
        // cuBLAS sees the transpose of a row-major matrix, so it is asked for productᵀ = rightᵀ · leftᵀ.
        let get_op_and_pitch = |operand: Operand, rows: usize, columns: usize| match operand.column_stride {
            1 => (CUBLAS_OP_N, operand.row_stride.max(columns as i64).max(1) as i32),
            stride => (CUBLAS_OP_T, stride.max(rows as i64).max(1) as i32),
        };
        let [(_, pitch), left, right] = [
            get_op_and_pitch(product, rows, columns),
            get_op_and_pitch(left, rows, depth),
            get_op_and_pitch(right, depth, columns),
        ];
        let single = [self.sign as f32, self.accumulates.into()];
        let double = [self.sign, self.accumulates.into()];
        let [product_dtype, left_dtype, right_dtype] = self.operands.map(|operand| match operand.dtype {
            Dtype::F64 => blas::cudaDataType::CUDA_R_64F,
            Dtype::F16 => blas::cudaDataType::CUDA_R_16F,
            _ => blas::cudaDataType::CUDA_R_32F,
        });
        let compute = match self.operands[1].dtype {
            Dtype::F64 => CUBLAS_COMPUTE_64F,
            Dtype::F32 if self.tf32 => CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => CUBLAS_COMPUTE_32F,
        };
        let [alpha, beta]: [*const c_void; 2] = match product.dtype {
            Dtype::F64 => double.each_ref().map(|x| (&raw const *x).cast()),
            _ => single.each_ref().map(|x| (&raw const *x).cast()),
        };
        // SAFETY: the caller guarantees this function's preconditions.
        unsafe {
            library!(blas::cublasGemmBatchedEx(
                handle,
                right.0,
                left.0,
                columns as i32,
                rows as i32,
                depth as i32,
                alpha,
                pointers.add(2 * count).raw(),
                right_dtype,
                right.1,
                pointers.add(count).raw(),
                left_dtype,
                left.1,
                beta,
                pointers.raw(),
                product_dtype,
                pitch,
                count as i32,
                compute,
                blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT
            ))
        }
    }
}
