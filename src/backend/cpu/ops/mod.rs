//! One module for each operation. `codes`, `pass`, `prefetch` and `paired_gemm` are shared building blocks.

mod codes;
pub mod copy;
pub mod eigen;
mod elementwise;
pub mod fused_loop;
pub mod fused_update;
pub mod matmul;
pub mod norms;
mod paired_gemm;
mod pass;
mod prefetch;
pub mod project;
pub mod qr;
pub mod sort_columns;
pub mod state_scan;
pub mod update;
