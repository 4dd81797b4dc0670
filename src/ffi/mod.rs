//! The C API, from which cbindgen writes `include/nystep.h`. It only converts pointers and statuses.
//!
//! Every function shares one safety contract, stated at the top of the header: a pointer that is not
//! null must be valid for what it is declared to point to, for the duration of the call.

#![expect(non_camel_case_types, reason = "the names are C's")]
#![expect(clippy::missing_safety_doc, reason = "the exported functions share the contract above")]

mod checkpoint;
mod codes;
#[cfg(feature = "eigen")]
mod eigen;
mod guard;
mod handle;
#[cfg(feature = "eigen")]
mod matrix;
mod partition;
mod pointers;
mod report;
mod step;
#[cfg(feature = "eigen")]
mod stream;
#[cfg(feature = "xla")]
mod xla;

pub use checkpoint::*;
pub use codes::*;
#[cfg(feature = "eigen")]
pub use eigen::*;
pub use guard::{nys_error, nys_optimizer};
pub use handle::*;
#[cfg(feature = "eigen")]
pub use matrix::*;
pub use partition::*;
pub use report::*;
pub use step::*;
#[cfg(feature = "eigen")]
pub use stream::*;
