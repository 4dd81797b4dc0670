//! An optimizer runtime that any trainer can link.
//!
//! Shapes are registered once, and memory is borrowed one step at a time:
//!
//! ```
//! use nystep::{Optimizer, Outcome, Param, StepArgs, Tensors};
//!
//! let mut optimizer = Optimizer::new("rule=clean rank=4 clip_norm=1")?;
//! optimizer.add_param(Param::new("w", &[24, 16]))?;
//!
//! // Minimise ½‖W − 1‖².
//! let mut weights = vec![0f32; 24 * 16];
//! for step in 0..200 {
//!     let gradient: Vec<f32> = weights.iter().map(|w| w - 1.0).collect();
//!     let args = StepArgs::new(0.03 * (1.0 - f64::from(step) / 200.0));
//!     assert_eq!(optimizer.step([Tensors::new(&mut weights, &gradient)], args)?, Outcome::Applied);
//! }
//! assert!(weights.iter().all(|w| (w - 1.0).abs() < 0.01));
//! # Ok::<(), nystep::Error>(())
//! ```
//!
//! The C API in `include/nystep.h` offers the same calls over raw pointers.
//!
//! The default features are `cuda`, `eigen` and `xla`. `docs/platforms.md` describes them.

// The shared modules have items that only one feature uses. The build with every feature reports unused ones.
#![cfg_attr(
    not(all(feature = "cuda-backend", feature = "eigen", feature = "xla")),
    allow(dead_code, unused_imports)
)]

mod backend;
mod checkpoint;
mod dtype;
#[cfg(feature = "eigen")]
pub mod eigen;
mod error;
pub mod ffi;
mod ir;
mod linalg;
mod memory;
mod optimizer;
/// cbindgen:ignore
mod options;
mod parallel;
mod plan;
mod random;
mod rules;
mod tensor;

#[cfg(feature = "cuda-backend")]
pub use cudarc;
pub use dtype::{Dtype, Element};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
#[cfg(feature = "cuda-backend")]
pub use optimizer::CudaTensors;
pub use optimizer::{
    AdamMoments, AllReduce, HyperparameterTable, MeshAllReduce, Optimizer, Outcome, ParamReport,
    RawAllReduce, RawStepArgs, RawTensors, Report, StepArgs, Sums, Tensors,
};
pub use options::{Hyperparameters, OptionValue, Role, Rule};
pub use plan::{Param, StateArray};
pub use tensor::{MeshShard, Shard, Split, StateRange};
