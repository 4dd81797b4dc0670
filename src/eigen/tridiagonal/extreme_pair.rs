//! One extreme eigenpair of Lanczos's tridiagonal matrix, in time that is linear in its order.

/// The shifts that one pass tests. Their divisions overlap.
const SHIFT_COUNT: usize = 8;
/// Each pass narrows the interval ninefold, so this many reach the rounding error.
const EXACT_PASSES: usize = 17;

#[derive(Default)]
pub struct Tridiagonal {
    pub diagonal: Vec<f64>,
    /// Entry i is non-negative, and couples the rows i and i + 1. The last couples to the next Lanczos vector.
    pub couplings: Vec<f64>,
}

pub struct RitzPair {
    pub value: f64,
    /// Of unit length.
    pub vector: Vec<f64>,
    pub residual: f64,
}

impl Tridiagonal {
    /// Each diagonal entry, with its coupling to the previous row.
    fn iterate_rows(&self) -> impl Iterator<Item = (f64, f64)> {
        self.diagonal.iter().copied().zip([0.0].into_iter().chain(self.couplings.iter().copied()))
    }

    /// An upper bound on the largest eigenvalue of `sign` · T, which tightens with `pass_count`.
    pub fn bound_largest(&self, sign: f64, pass_count: usize) -> f64 {
        let mut lower = self.diagonal.iter().fold(f64::NEG_INFINITY, |max, entry| max.max(sign * entry));
        let max_coupling = self.iterate_rows().fold(0.0, |max, (_, coupling)| coupling.max(max));
        let mut upper = lower + 2.0 * max_coupling;
        for _ in 0..pass_count {
            let spacing = (upper - lower) / (SHIFT_COUNT + 1) as f64;
            let shifts: [f64; SHIFT_COUNT] =
                std::array::from_fn(|index| lower + spacing * (index + 1) as f64);
            // A shift exceeds every eigenvalue if all pivots of shift · I − sign · T are positive.
            let mut pivots = [1.0; SHIFT_COUNT];
            let mut min_pivots = [1.0; SHIFT_COUNT];
            for (entry, coupling) in self.iterate_rows() {
                for lane in 0..SHIFT_COUNT {
                    pivots[lane] = shifts[lane] - sign * entry - coupling * coupling / pivots[lane];
                    min_pivots[lane] =
                        if pivots[lane] < min_pivots[lane] { pivots[lane] } else { min_pivots[lane] };
                }
            }
            let below_count = min_pivots.iter().take_while(|&&pivot| pivot <= 0.0).count();
            upper = shifts.get(below_count).copied().unwrap_or(upper);
            lower = shifts[..below_count].last().copied().unwrap_or(lower);
        }
        upper
    }

    /// The pair of T whose eigenvalue is the largest if `sign` is 1, and the smallest if it is −1.
    pub fn compute_extreme_pair(&self, sign: f64) -> RitzPair {
        let order = self.diagonal.len();
        let bound = self.bound_largest(sign, EXACT_PASSES);
        let norm = self.iterate_rows().fold(bound.abs(), |max, (_, coupling)| coupling.max(max));
        let min_pivot = (f64::EPSILON * norm).max(1e-100);
        let get_pivot = |pivot: &mut f64, (entry, coupling): (f64, f64)| {
            *pivot = (bound + min_pivot - sign * entry - coupling * coupling / *pivot).max(min_pivot);
            Some(*pivot)
        };
        let pivots: Vec<f64> = self.iterate_rows().scan(1.0, get_pivot).collect();
        // Inverse iteration. With positive couplings, the eigenvector has no negative entry.
        let mut vector = vec![1.0; order];
        for _ in 0..3 {
            (1..order)
                .for_each(|row| vector[row] += self.couplings[row - 1] / pivots[row - 1] * vector[row - 1]);
            let mut next = 0.0;
            for row in (0..order).rev() {
                next = (vector[row] + self.couplings[row] * next) / pivots[row];
                vector[row] = next;
            }
            let length = vector.iter().map(|x| x * x).sum::<f64>().sqrt();
            vector.iter_mut().for_each(|x| *x /= length);
        }
        let residual = self.couplings[order - 1] * vector[order - 1];
        vector.iter_mut().skip(1).step_by(2).for_each(|x| *x *= sign);
        RitzPair { value: sign * bound, vector, residual }
    }
}
