//! Householder's reduction of a small symmetric matrix to a tridiagonal one.
//!
//! At these orders a blocked reduction spends most of its time on calls and on the ends of rows. Here the matrix is
//! padded to whole vectors and stored in full, so every loop is over whole vectors.

use pulp::Simd;

use super::simd::SimdVector;

pub const MAX_ORDER: usize = 128;
/// Relative to entries of order 1, a number with a smaller square than this counts as zero.
pub const NEGLIGIBLE_SQUARE: f64 = 1e-200;
/// The rows that are summed at once.
const UNROLL: usize = 4;

/// The row stride and the row count of a padded matrix.
pub fn get_padded_order(order: usize) -> usize {
    order.next_multiple_of(8)
}

/// The trailing rows and columns of a padded matrix, from `first` on. It is extended to whole vectors, so the factors
/// must be zero before `first`.
struct TrailingBlock<'a, S> {
    simd: S,
    matrix: &'a mut [f64],
    order: usize,
    first: usize,
}

impl<S: Simd> TrailingBlock<'_, S> {
    const LANES: usize = SimdVector::<f64, S>::LEN;

    #[inline(always)]
    fn iter_vector_columns(&self) -> impl Iterator<Item = usize> + use<S> {
        (self.first / Self::LANES..self.order.div_ceil(Self::LANES)).map(|index| index * Self::LANES)
    }

    /// sum ← Σ weights[row] · row.
    #[inline(always)]
    fn sum_rows(&self, weights: &[f64; MAX_ORDER], sum: &mut [f64; MAX_ORDER]) {
        let stride = get_padded_order(self.order);
        assert!(stride <= MAX_ORDER && self.matrix.len() == stride * stride);
        for column in self.iter_vector_columns() {
            let mut sums = [SimdVector::splat(self.simd, 0.0); UNROLL];
            // SAFETY: rows and columns are below `stride`, which the vector length and `UNROLL` divide.
            unsafe {
                for group in self.first / UNROLL..self.order.div_ceil(UNROLL) {
                    for (row, sum) in (group * UNROLL..).zip(&mut sums) {
                        let x = SimdVector::load(self.simd, self.matrix.as_ptr().add(row * stride + column));
                        *sum = x.mul_add(SimdVector::splat(self.simd, *weights.get_unchecked(row)), *sum);
                    }
                }
                ((sums[0] + sums[1]) + (sums[2] + sums[3])).store(sum.as_mut_ptr().add(column));
            }
        }
    }

    /// Subtracts left · rightᵀ for each term.
    #[inline(always)]
    fn subtract_outer_products<const COUNT: usize>(&mut self, terms: [[&[f64; MAX_ORDER]; 2]; COUNT]) {
        let stride = get_padded_order(self.order);
        assert!(stride <= MAX_ORDER && self.matrix.len() == stride * stride);
        for row in self.first..self.order {
            let factors = terms.map(|[left, _]| -left[row]);
            for column in self.iter_vector_columns() {
                // SAFETY: as in `sum_rows`.
                unsafe {
                    let entries = self.matrix.as_mut_ptr().add(row * stride + column);
                    let mut x = SimdVector::load(self.simd, entries);
                    for ([_, right], factor) in terms.into_iter().zip(factors) {
                        let right = SimdVector::load(self.simd, right.as_ptr().add(column));
                        x = right.mul_add(SimdVector::splat(self.simd, factor), x);
                    }
                    x.store(entries);
                }
            }
        }
    }
}

/// Factors the padded `matrix`, whose entries are at most 1, as Q T Qᵀ, and overwrites it with Qᵀ. `scratch` must be
/// zeros of the same size. Entry i of `subdiagonal` joins rows i and i + 1 of T, and its last one is zero.
#[inline(always)]
pub fn reduce<S: Simd>(
    simd: S,
    matrix: &mut [f64],
    scratch: &mut [f64],
    diagonal: &mut [f64],
    subdiagonal: &mut [f64],
) {
    let order = diagonal.len();
    let stride = get_padded_order(order);
    // Each reflection is I − vvᵀ. Its v replaces the row that it reduces.
    let mut v = [0.0; MAX_ORDER];
    let mut w = [0.0; MAX_ORDER];
    for index in 0..order {
        let first = index + 1;
        diagonal[index] = matrix[index * stride + index];
        let row = &mut matrix[index * stride..][first..order];
        let Some((head, tail)) = row.split_first_mut() else { break };
        let tail_square: f64 = tail.iter().map(|x| x * x).sum();
        if tail_square < NEGLIGIBLE_SQUARE {
            subdiagonal[index] = *head;
            row.fill(0.0);
            continue;
        }
        let norm = (*head * *head + tail_square).sqrt().copysign(*head);
        subdiagonal[index] = -norm;
        *head += norm;
        let scale = 1.0 / (norm * *head).sqrt();
        row.iter_mut().for_each(|x| *x *= scale);
        v[..first].fill(0.0);
        v[first..order].copy_from_slice(row);

        let mut block = TrailingBlock { simd, matrix, order, first };
        block.sum_rows(&v, &mut w);
        let half_overlap = 0.5 * (first..order).map(|index| v[index] * w[index]).sum::<f64>();
        (first..order).for_each(|index| w[index] -= half_overlap * v[index]);
        block.subtract_outer_products([[&v, &w], [&w, &v]]);
    }
    subdiagonal[order - 1] = 0.0;

    (0..order).for_each(|index| scratch[index * stride + index] = 1.0);
    v.fill(0.0);
    for first in (1..order.saturating_sub(1)).rev() {
        v[first..order].copy_from_slice(&matrix[(first - 1) * stride..][first..order]);
        if v[first] == 0.0 {
            continue;
        }
        let mut block = TrailingBlock { simd, matrix: scratch, order, first };
        block.sum_rows(&v, &mut w);
        block.subtract_outer_products([[&v, &w]]);
    }
    for row in 0..order {
        (0..order).for_each(|column| matrix[row * stride + column] = scratch[column * stride + row]);
    }
}
