//! Products written for a tall matrix, which a wide one takes as if it were its transpose.

use crate::ir::{Builder, Side, View};

#[derive(Clone, Copy)]
pub struct Orientation {
    pub is_wide: bool,
}

impl Orientation {
    pub const TALL: Self = Self { is_wide: false };

    pub fn get_short_side(self) -> Side {
        if self.is_wide { Side::Rows } else { Side::Columns }
    }

    pub fn to_tall(self, matrix: View) -> View {
        if self.is_wide { matrix.t() } else { matrix }
    }

    /// The factors of long · small, in the order that gives the result the shape of `long`.
    fn order_factors(self, long: View, small: View) -> (View, View) {
        if self.is_wide { (small.t(), long) } else { (long, small) }
    }

    /// aᵀa.
    pub fn compute_gram(self, ir: &mut Builder, a: View) -> View {
        ir.compute_gram(self.to_tall(a))
    }

    /// aᵀb.
    pub fn compute_inner_product(self, ir: &mut Builder, a: View, b: View) -> View {
        ir.matmul(self.to_tall(a).t(), self.to_tall(b))
    }

    /// long · small.
    pub fn multiply(self, ir: &mut Builder, long: View, small: View) -> View {
        let (left, right) = self.order_factors(long, small);
        ir.matmul(left, right)
    }

    /// base − long · small.
    pub fn compute_residual(self, ir: &mut Builder, base: View, long: View, small: View) -> View {
        let (left, right) = self.order_factors(long, small);
        ir.compute_residual(base, left, right)
    }

    /// sum ← sum + long · small.
    pub fn add_product(self, ir: &mut Builder, sum: View, long: View, small: View) -> View {
        let (left, right) = self.order_factors(long, small);
        ir.add_product(sum, left, right)
    }
}
