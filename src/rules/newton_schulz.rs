//! Newton–Schulz iterations X ← X (a + bA + cA²), where A = XᵀX, run on A alone.
//!
//! That is Gram Newton–Schulz (Zhang, Amsel, Chen and Dao, 2026). Every matrix here is a polynomial in A, so every
//! product is symmetric. A may be a stack of square blocks, each of which is iterated by itself.

use crate::ir::{Builder, View};

/// The quintic of Jordan et al. (2024), chosen for its slope at zero.
const QUINTIC: [f64; 3] = [3.4445, -4.7750, 2.0315];

/// The number of iterations from each freshly computed A to the next. Each iteration multiplies the rounding errors of
/// A's small eigenvalues by a², and a long run would diverge on one that was rounded below zero.
pub fn split_iterations(iteration_count: usize) -> impl Iterator<Item = usize> {
    [2, 3].into_iter().cycle().scan(iteration_count, |remaining, run_len: usize| {
        let len = run_len.min(*remaining);
        *remaining -= len;
        (len > 0).then_some(len)
    })
}

/// What `iteration_count` iterations multiply X by. `square` is A², and is overwritten.
pub fn compute_factor(ir: &mut Builder, mut gram: View, square: View, iteration_count: usize) -> View {
    let mut quintic = evaluate_quintic(ir, gram, square);
    let mut factor = quintic;
    for _ in 1..iteration_count {
        let half = ir.matmul_stacks(gram, quintic);
        gram = ir.matmul_stacks(quintic, half);
        let square = ir.matmul_stacks(gram, gram);
        quintic = evaluate_quintic(ir, gram, square);
        factor = ir.matmul_stacks(quintic, factor);
    }
    factor
}

/// `square` ← a + bA + cA².
fn evaluate_quintic(ir: &mut Builder, gram: View, square: View) -> View {
    let [a, b, c] = QUINTIC;
    ir.assign(square, c * square + b * gram);
    ir.assign(square.diagonals(), square.diagonals() + a);
    square
}
