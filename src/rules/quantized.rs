//! Full-size state in 4 or 8 bits for each element.
//!
//! The rows and then the columns are scaled to a root mean square of 1, and the result is rounded to a uniform grid
//! with subtractive dither. The error is then unbiased and independent of the value, except where it is clamped.

use crate::dtype::Dtype;
use crate::ir::{Builder, Codes, Dim, Expr, FLUSH_THRESHOLD, Math, View};

/// A full-size matrix in the state.
#[derive(Clone, Copy)]
pub enum StoredMatrix {
    Exact(View),
    Quantized { codes: Codes, row_scale: View, column_scale: View },
}

/// The grid spacing in standard deviations, at which clamping and rounding errors of a Gaussian are balanced.
fn get_grid_spacing(bit_count: usize) -> f64 {
    if bit_count == 4 { 0.38 } else { 0.04 }
}

impl StoredMatrix {
    /// A `bit_count` of 32 means the compute dtype.
    pub fn declare(ir: &mut Builder, name: &str, bit_count: usize) -> Self {
        if bit_count == 32 {
            return Self::Exact(ir.add_full_state(name));
        }
        let word_count = Dim { len: (ir.columns.len * bit_count).div_ceil(64), ..ir.columns };
        let words = ir.add_state(format!("{name}_codes"), ir.rows, word_count, Dtype::I64);
        let [row_scale, column_scale] = [("row", ir.rows), ("column", ir.columns)]
            .map(|(side, len)| ir.add_state(format!("{name}_{side}_scale"), len, Dim::ONE, ir.compute_dtype));
        Self::Quantized { codes: Codes { words, bit_count }, row_scale, column_scale }
    }

    /// What the previous step stored.
    pub fn load(self, ir: &Builder) -> Expr {
        match self {
            Self::Exact(matrix) => matrix.into(),
            Self::Quantized { codes, row_scale, column_scale } => {
                ir.decode(codes) * column_scale.t() * row_scale
            }
        }
    }

    /// `squares` are the squares of `matrix`, in a precision that can hold them.
    pub fn store(self, ir: &mut Builder, matrix: View, squares: Expr) {
        let (codes, row_scale, column_scale) = match self {
            Self::Exact(target) => {
                ir.assign(target, matrix.flush());
                return;
            }
            Self::Quantized { codes, row_scale, column_scale } => (codes, row_scale, column_scale),
        };
        let [row_sums, _] = ir.sum_rows_and_columns(squares);
        ir.assign(row_scale, (row_sums / ir.get_global_len(ir.columns) as f64).sqrt().flush());
        // A row whose squares underflow has the scale 0, and is stored as zeros.
        let row_factor = ir.eval(row_scale.heaviside() / row_scale.max(FLUSH_THRESHOLD));
        let column_sums = ir.sum_columns((matrix * row_factor).square());
        let column_rms = (column_sums / ir.get_global_len(ir.rows) as f64).sqrt();
        ir.assign(column_scale, (column_rms * get_grid_spacing(codes.bit_count)).flush());
        let column_factor = ir.eval(1.0 / column_scale.max(FLUSH_THRESHOLD));
        ir.encode(codes, matrix * row_factor * column_factor.t());
    }
}
