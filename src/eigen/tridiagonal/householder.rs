//! Reduces a symmetric matrix to a tridiagonal one with Householder reflections.

use faer::dyn_stack::MemStack;
use faer::linalg::householder::{
    apply_block_householder_on_the_left_in_place_scratch,
    apply_block_householder_on_the_left_in_place_with_conj, make_householder_in_place,
    upgrade_householder_factor,
};
use faer::{Conj, Mat, Par};
use pulp::Arch;

use crate::eigen::reporter::Poll;
use crate::error::Result;
use crate::linalg::dense;
use crate::linalg::simd::vectorize;
use crate::memory::allocate_zeros;
use crate::parallel::partition::split_chunks;

/// The reflections that are applied at once.
const REFLECTION_BLOCK: usize = 48;
/// Independent partial sums, so that a dot product vectorises.
const LANES: usize = 16;

pub struct Reflections {
    /// The tridiagonal matrix, and the Householder vectors below its subdiagonal.
    reflectors: Mat<f64>,
    /// faer's τ of each reflection I − vvᵀ/τ. It is infinite for the identity.
    taus: Vec<f64>,
}

impl Reflections {
    /// Reduces the matrix with this lower triangle.
    pub fn new(arch: Arch, mut matrix: Mat<f64>, poll: &mut Poll) -> Result<Self> {
        let taus = tridiagonalise(arch, &mut matrix, poll)?;
        Ok(Self { reflectors: matrix, taus })
    }

    /// The diagonal of the tridiagonal matrix, and its subdiagonal followed by a zero.
    pub fn get_diagonals(&self) -> [Vec<f64>; 2] {
        let order = self.reflectors.nrows();
        [
            (0..order).map(|index| self.reflectors[(index, index)]).collect(),
            (1..order).map(|row| self.reflectors[(row, row - 1)]).chain([0.0]).collect(),
        ]
    }

    /// Turns eigenvectors of the tridiagonal matrix into those of the original one.
    pub fn apply(&self, vectors: &mut Mat<f64>, poll: &mut Poll) -> Result<()> {
        const MAX_COLUMNS: usize = 512;
        let order = vectors.nrows();
        let requirement = apply_block_householder_on_the_left_in_place_scratch::<f64>(
            order,
            REFLECTION_BLOCK,
            MAX_COLUMNS.min(vectors.ncols()),
        );
        let mut buffer = dense::allocate_scratch(requirement)?;
        for start in (0..order - 1).step_by(REFLECTION_BLOCK).rev() {
            let width = REFLECTION_BLOCK.min(order - 1 - start);
            if self.taus[start..start + width].iter().all(|tau| tau.is_infinite()) {
                continue;
            }
            let basis = self.reflectors.get(start + 1.., start..start + width);
            let mut factor = Mat::zeros(width, width);
            (0..width).for_each(|index| factor[(index, index)] = self.taus[start + index]);
            upgrade_householder_factor(factor.as_mut(), basis, width, 1, Par::Seq);
            for columns in split_chunks(0..vectors.ncols(), MAX_COLUMNS) {
                poll()?;
                let target = vectors.get_mut(start + 1.., columns);
                let stack = MemStack::new(&mut buffer);
                apply_block_householder_on_the_left_in_place_with_conj(
                    basis,
                    factor.as_ref(),
                    Conj::No,
                    target,
                    Par::Seq,
                    stack,
                );
            }
        }
        Ok(())
    }
}

/// Reduces the lower triangle of `matrix` in place, and returns τ of each reflection. A reflection changes the trailing
/// matrix by −uwᵀ − wuᵀ. That update is deferred, so that it shares one pass with the next reflection's product.
fn tridiagonalise(arch: Arch, matrix: &mut Mat<f64>, poll: &mut Poll) -> Result<Vec<f64>> {
    let order = matrix.nrows();
    let mut taus = Vec::new();
    let mut scratch = allocate_zeros(4 * order, "the dense solver's vectors")?;
    let (update, next_update) = scratch.split_at_mut(2 * order);
    let (mut u, mut w) = update.split_at_mut(order);
    let (mut v, mut y) = next_update.split_at_mut(order);
    let mut has_reflected = false;
    for pivot in 0..order {
        poll()?;
        (pivot..order).for_each(|row| matrix[(row, pivot)] -= u[row] * w[pivot] + w[row] * u[pivot]);
        let first = pivot + 1;
        if first == order {
            break;
        }
        let (mut head, tail) = matrix.get_mut(first.., pivot).split_at_row_mut(1);
        let tau = make_householder_in_place(&mut head[0], tail).tau;
        taus.push(tau);
        // While the columns are reduced already, there is neither a reflection nor a deferred update.
        has_reflected |= tau.is_finite();
        if !has_reflected {
            continue;
        }
        v[first..].copy_from_slice(&matrix.col_as_slice(pivot)[first..]);
        v[first] = 1.0;
        y.fill(0.0);
        vectorize!(arch, |_| {
            for index in first..order {
                let column = &mut matrix.col_as_slice_mut(index)[index..];
                update_and_multiply(column, &u[index..], &w[index..], &v[index..], &mut y[index..]);
            }
        });
        let correction = dense::dot(&y[first..], &v[first..]) / (2.0 * tau);
        (first..order).for_each(|row| y[row] = (y[row] - correction * v[row]) / tau);
        std::mem::swap(&mut u, &mut v);
        std::mem::swap(&mut w, &mut y);
    }
    Ok(taus)
}

/// Subtracts uwᵀ + wuᵀ from a `column` that starts on the diagonal, and adds its terms of the product with `v` to `y`.
#[inline(always)]
fn update_and_multiply(column: &mut [f64], u: &[f64], w: &[f64], v: &[f64], y: &mut [f64]) {
    let len = column.len();
    let [u, w, v] = [&u[..len], &w[..len], &v[..len]];
    let [u_first, w_first, v_first] = [u[0], w[0], v[0]];
    for (((entry, y), u), w) in column.iter_mut().zip(&mut *y).zip(u).zip(w) {
        *entry -= u * w_first + w * u_first;
        *y += *entry * v_first;
    }
    let (column_chunks, column_rest) = column[1..].as_chunks::<LANES>();
    let (v_chunks, v_rest) = v[1..].as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (entries, factors) in column_chunks.iter().zip(v_chunks) {
        for lane in 0..LANES {
            sums[lane] += entries[lane] * factors[lane];
        }
    }
    y[0] += sums.iter().sum::<f64>() + column_rest.iter().zip(v_rest).map(|(a, b)| a * b).sum::<f64>();
}
