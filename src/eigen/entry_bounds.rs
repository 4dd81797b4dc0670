//! Bounds on the spectrum of a stored symmetric matrix, from one pass over its entries.

use super::matrix::Matrix;

#[derive(Clone, Copy)]
pub struct EntryBounds {
    /// Gershgorin's bounds on the eigenvalues.
    pub lower: f64,
    pub upper: f64,
    /// An estimate of the norm, from below.
    pub norm: f64,
    /// An upper bound on the smallest eigenvalue: the lowest Rayleigh quotient of a coordinate vector or of a constant
    /// one.
    pub min_quotient: f64,
    pub mean_diagonal: f64,
    /// The largest norm of a row, divided by the root mean square of those norms. It is NaN if their squares overflow.
    pub row_norm_ratio: f64,
    /// Whether the diagonal proves that there is a negative eigenvalue.
    pub has_negative_minor: bool,
}

#[derive(Default)]
struct LineSums {
    centre: f64,
    radius: f64,
    sum: f64,
    square_sum: f64,
}

impl EntryBounds {
    /// The bounds for `scale` · `matrix`.
    pub fn new(matrix: Matrix, scale: f64) -> Self {
        let weight = (matrix.row_count() as f64).recip();
        let mut bounds = Self {
            lower: f64::INFINITY,
            upper: f64::NEG_INFINITY,
            norm: 0.0,
            min_quotient: f64::INFINITY,
            mean_diagonal: 0.0,
            row_norm_ratio: 0.0,
            has_negative_minor: false,
        };
        let mut max_square_sum: f64 = 0.0;
        let mut mean_square_sum = 0.0;
        let mut mean_sum = 0.0;
        let mut mean_squared_sum = 0.0;
        for line in 0..matrix.row_count() {
            let mut sums = LineSums::default();
            matrix.for_each_in_line(line, |index, entry| {
                let entry = entry * scale;
                sums.centre += if index == line { entry } else { 0.0 };
                sums.radius += if index == line { 0.0 } else { entry.abs() };
                sums.sum += entry;
                sums.square_sum += entry * entry;
            });
            bounds.lower = bounds.lower.min(sums.centre - sums.radius);
            bounds.upper = bounds.upper.max(sums.centre + sums.radius);
            bounds.min_quotient = bounds.min_quotient.min(sums.centre);
            bounds.mean_diagonal += weight * sums.centre;
            bounds.has_negative_minor |= sums.centre <= 0.0 && sums.square_sum > 0.0;
            max_square_sum = max_square_sum.max(sums.square_sum);
            mean_square_sum += weight * sums.square_sum;
            mean_sum += weight * sums.sum;
            mean_squared_sum += weight * sums.sum * sums.sum;
        }
        let norm = max_square_sum.max(mean_squared_sum).sqrt();
        Self {
            norm: if norm > 0.0 { norm } else { 1.0 },
            min_quotient: bounds.min_quotient.min(mean_sum),
            row_norm_ratio: (max_square_sum / mean_square_sum).sqrt(),
            ..bounds
        }
    }
}
