//! Large matrix products, on faer.

use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::reborrow::ReborrowMut;
use faer::{Accum, MatMut, MatRef, Par};

use super::simd::Real;

/// product ← scale · left · right, added to `product` with [`Accum::Add`]. `product` should be row-major. If
/// `is_symmetric`, only its upper triangle is computed, and then mirrored.
pub fn multiply<T: Real>(
    mut product: MatMut<T>,
    accumulate: Accum,
    left: MatRef<T>,
    right: MatRef<T>,
    scale: T,
    is_symmetric: bool,
) {
    // faer is fastest with a column-major result.
    triangular::matmul(
        product.rb_mut().transpose_mut(),
        if is_symmetric { BlockStructure::TriangularLower } else { BlockStructure::Rectangular },
        accumulate,
        right.transpose(),
        BlockStructure::Rectangular,
        left.transpose(),
        BlockStructure::Rectangular,
        scale,
        Par::Seq,
    );
    if is_symmetric {
        for row in 1..product.nrows() {
            (0..row).for_each(|column| product[(row, column)] = product[(column, row)]);
        }
    }
}
