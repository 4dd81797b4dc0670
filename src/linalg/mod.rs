//! SIMD vectors, type conversion, matrix products and factorisations.
//!
//! Every call into faer is sequential, because faer's own partitioning depends on the thread count. Only [`dense`]
//! allocates; the other modules take matrix views and scratch memory from the caller.

pub mod convert;
pub mod dense;
pub mod eigh;
pub mod float_ptr;
pub mod gemm;
pub mod packing_buffer;
pub mod qr;
pub mod rounding;
pub mod simd;
pub mod small_eigh;
mod small_tridiagonal;
pub mod strided;
pub mod thin_gemm;
