//! Symmetric eigenproblems of the orders that a refresh solves.
//!
//! faer's iteration on the tridiagonal matrix waits on a `hypot` and two divisions in each rotation. The implicit QL
//! iteration here scales the matrix once, and then needs no overflow guards.

use faer::dyn_stack::{MemStack, StackReq};
use faer::reborrow::ReborrowMut;
use faer::{MatMut, MatRef};

use super::simd::vectorize;
pub use super::small_tridiagonal::MAX_ORDER;
use super::small_tridiagonal::{self, NEGLIGIBLE_SQUARE, get_padded_order};

/// The scratch that [`solve`] needs for a matrix of this order.
pub fn compute_scratch(order: usize) -> StackReq {
    StackReq::new_aligned::<f64>(2 * get_padded_order(order).pow(2), 64)
}

/// Eigenpairs, smallest first, of the matrix whose lower triangle is in `matrix`.
/// Returns false if the iteration does not converge, which requires a NaN or an infinity.
pub fn solve(
    arch: pulp::Arch,
    matrix: MatRef<f64>,
    mut values: MatMut<f64>,
    mut vectors: MatMut<f64>,
    stack: &mut MemStack,
) -> bool {
    let order = matrix.nrows();
    let stride = get_padded_order(order);
    let (mut buffer, _) = stack.make_aligned_with(2 * stride * stride, 64, |_| 0.0);
    let (columns, scratch) = buffer.split_at_mut(stride * stride);
    let scale = matrix.norm_max().max(f64::MIN_POSITIVE);
    for column in 0..order {
        for row in column..order {
            let x = matrix[(row, column)] * scale.recip();
            (columns[column * stride + row], columns[row * stride + column]) = (x, x);
        }
    }
    let mut diagonal = [0.0; MAX_ORDER];
    let mut subdiagonal = [0.0; MAX_ORDER];
    let diagonal = &mut diagonal[..order];
    let subdiagonal = &mut subdiagonal[..order];
    let has_converged = vectorize!(arch, |simd| {
        small_tridiagonal::reduce(simd, columns, scratch, diagonal, subdiagonal);
        QlIteration { diagonal, subdiagonal, columns, stride }.run(simd)
    });
    if !has_converged {
        return false;
    }

    let mut ranking: [usize; MAX_ORDER] = std::array::from_fn(|index| index);
    ranking[..order].sort_unstable_by(|&a, &b| diagonal[a].total_cmp(&diagonal[b]).then(a.cmp(&b)));
    for (target, &source) in ranking[..order].iter().enumerate() {
        values[(target, 0)] = diagonal[source] * scale;
        vectors
            .rb_mut()
            .col_mut(target)
            .copy_from(faer::ColRef::from_slice(&columns[source * stride..][..order]));
    }
    true
}

/// Diagonalises a tridiagonal matrix with entries of order 1, and applies each rotation to `columns`.
struct QlIteration<'a> {
    diagonal: &'a mut [f64],
    /// Entry i joins rows i and i + 1. The last is zero.
    subdiagonal: &'a mut [f64],
    columns: &'a mut [f64],
    stride: usize,
}

impl QlIteration<'_> {
    /// Returns whether it converged.
    #[inline(always)]
    fn run<S: pulp::Simd>(self, simd: S) -> bool {
        let Self { diagonal: d, subdiagonal: e, columns, stride } = self;
        let order = d.len();
        let mut first = 0;
        'sweeps: for _ in 0..40 * order {
            // The sweep covers the rows from `first` to the next negligible entry of the subdiagonal.
            let is_negligible = |index: usize| e[index].abs() <= f64::EPSILON * 0.5;
            while first + 1 < order && is_negligible(first) {
                first += 1;
            }
            let Some(last) = (first + 1..order).find(|&index| is_negligible(index)) else {
                return d.iter().chain(&*e).all(|x| x.is_finite());
            };
            // Wilkinson's shift.
            let gap = (d[first + 1] - d[first]) / (2.0 * e[first]);
            let mut g = d[last] - d[first] + e[first] / (gap + (gap * gap + 1.0).sqrt().copysign(gap));
            let mut sine = 1.0;
            let mut cosine = 1.0;
            let mut sine_square = 1.0;
            let mut correction = 0.0;
            for index in (first..last).rev() {
                let f = sine * e[index];
                let b = cosine * e[index];
                let f_square = sine_square * (e[index] * e[index]);
                let square = g * g + f_square;
                if square < NEGLIGIBLE_SQUARE {
                    d[index + 1] -= correction;
                    e[index + 1] = 0.0;
                    e[last] = 0.0;
                    continue 'sweeps;
                }
                // The next rotation's square waits for the quotient alone, so the slower root runs concurrently.
                let root = square.sqrt();
                let inverse = 1.0 / square;
                let shifted_diagonal = d[index + 1] - correction;
                let r = (d[index] - shifted_diagonal) * f + 2.0 * b * g;
                sine = f * inverse * root;
                cosine = g * inverse * root;
                sine_square = f_square * inverse;
                correction = f * r * inverse;
                g = g * r * inverse - b;
                d[index + 1] = shifted_diagonal + correction;
                e[index + 1] = root;

                let (x, y) = columns[index * stride..][..2 * stride].split_at_mut(stride);
                let [s, c, minus_s] = [sine, cosine, -sine].map(|factor| simd.splat_f64s(factor));
                for (x, y) in S::as_mut_simd_f64s(x).0.iter_mut().zip(S::as_mut_simd_f64s(y).0) {
                    (*x, *y) = (
                        simd.mul_add_e_f64s(c, *x, simd.mul_f64s(minus_s, *y)),
                        simd.mul_add_e_f64s(s, *x, simd.mul_f64s(c, *y)),
                    );
                }
            }
            d[first] -= correction;
            e[first] = g;
            e[last] = 0.0;
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use faer::dyn_stack::MemBuffer;
    use faer::{Mat, Side};

    use super::*;

    fn solve_copy(matrix: &Mat<f64>) -> Option<(Mat<f64>, Mat<f64>)> {
        let order = matrix.nrows();
        let mut values = Mat::zeros(order, 1);
        let mut vectors = Mat::zeros(order, order);
        let mut buffer = MemBuffer::new(compute_scratch(order));
        let stack = MemStack::new(&mut buffer);
        solve(pulp::Arch::new(), matrix.as_ref(), values.as_mut(), vectors.as_mut(), stack)
            .then_some((values, vectors))
    }

    #[test]
    fn matches_faer_on_graded_degenerate_and_singular_matrices_at_any_scale() {
        for order in [1, 2, 3, 7, 32, 45, MAX_ORDER] {
            let get_pseudorandom = |i: usize, j: usize| ((7 * i * i + 13 * j + i * j * j) as f64).sin();
            let gram = |decay: f64| {
                let factor = Mat::from_fn(order, order, |i, j| get_pseudorandom(i, j) * decay.powi(j as i32));
                &factor * factor.transpose()
            };
            let entries = |entry: &dyn Fn(usize, usize) -> f64| Mat::from_fn(order, order, entry);
            let matrices = [
                gram(1.0),
                gram(0.3),
                gram(0.0),
                entries(&|_, _| 0.0),
                entries(&|i, j| f64::from(i == j) + 1e-9 * get_pseudorandom(i.max(j), i.min(j))),
                entries(&|i, j| f64::from(i.abs_diff(j) == 1)),
                entries(&|i, j| get_pseudorandom(i.max(j), i.min(j)) * 1e-3f64.powi((i + j) as i32)),
            ];
            for (matrix, scale) in matrices.iter().flat_map(|m| [1.0, 1e-140, 1e140].map(|scale| (m, scale)))
            {
                let (values, vectors) = solve_copy(&(matrix * scale)).unwrap();
                let values = values / scale;
                let tolerance = 1e-13 * matrix.norm_l2();
                let expected = matrix.self_adjoint_eigenvalues(Side::Lower).unwrap();
                assert!(values.col(0).iter().zip(&expected).all(|(a, b)| (a - b).abs() <= tolerance));
                assert!((matrix * &vectors - &vectors * values.col(0).as_diagonal()).norm_max() <= tolerance);
                let deviation = vectors.transpose() * &vectors - Mat::<f64>::identity(order, order);
                assert!(deviation.norm_max() < 1e-13 * order.div_ceil(64) as f64);
            }
        }
    }

    #[test]
    fn a_nan_is_reported() {
        for (order, position) in [(1, (0, 0)), (5, (0, 0)), (5, (3, 1)), (5, (4, 3))] {
            assert!(
                solve_copy(&Mat::from_fn(order, order, |i, j| if (i, j) == position {
                    f64::NAN
                } else {
                    1.0
                }))
                .is_none()
            );
        }
    }
}
