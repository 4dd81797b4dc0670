//! Leading eigenpairs of symmetric matrices, stored or streamed, truncated SVDs and Nyström sketches.
//!
//! ```
//! use nystep::eigen::{Matrix, Output, eigs};
//!
//! // The path on three vertices, in compressed rows.
//! let path = Matrix::csr([3, 3], &[0, 1, 3, 4], &[1, 0, 2, 1], &[1.0; 4])?;
//!
//! let mut values = [0.0; 2];
//! let mut vectors = [0.0; 3 * 2];
//! eigs(path, "which=largest", &mut Output::new(&mut values).with_rows(&mut vectors))?;
//! assert!((values[0] - 2f64.sqrt()).abs() < 1e-12 && values[1].abs() < 1e-12);
//! # Ok::<(), nystep::Error>(())
//! ```

mod context;
mod deflation;
mod direct;
mod dsrg;
mod entry_bounds;
mod lanczos;
mod matrix;
mod method;
mod nystrom;
mod operand;
mod operator;
mod output;
mod panels;
mod problem;
mod reporter;
mod shift_invert;
mod single;
mod solution;
mod solve;
mod stream;
mod svds;
mod thin_product;
mod thresholds;
mod tridiagonal;
mod two_sided;

pub(crate) use matrix::{Compressed, MatrixStorage};
pub use matrix::{Index, Matrix, Scalar};
pub use nystrom::nystrom;
pub(crate) use operand::MultiplyFn;
pub use operand::Operand;
pub use output::{Output, Progress, Work};
pub(crate) use output::{VectorsMut, check_count};
pub use solve::{Extras, eigs, eigs_with};
pub use stream::Stream;
pub(crate) use svds::check_triplet_count;
pub use svds::{SingularOutput, svds, svds_with};
