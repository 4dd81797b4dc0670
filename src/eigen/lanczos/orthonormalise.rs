//! Makes a block orthonormal, and orthogonal to a basis, whatever its rank.

use faer::Mat;

use crate::eigen::operator::create_nonfinite_error;
use crate::eigen::panels::{PanelOps, PanelRef, WIDTH};
use crate::error::Result;
use crate::linalg::dense::{self, Eigenpairs};
use crate::random::mix_key;

/// Each round gains half the digits, so a column is either independent or negligible after a few.
const MAX_ROUNDS: u64 = 16;

/// old block = basis · overlap + new block · remainder.
pub struct BlockFactors {
    pub overlap: Mat<f64>,
    pub remainder: Mat<f64>,
}

/// The block is the last `width` of `panels`, and the others are the orthonormal basis. In exact arithmetic
/// it is already orthogonal to those before `first_coupled`, so the first round omits them.
///
/// A round takes C = basisᵀ W and (w, U) = eig(WᵀW − CᵀC), and sets W ← (W − basis · C) U w^(−½). A column that holds
/// only rounding errors is replaced by a random one, keyed by `key`. Errors of at most
/// `tolerance` are not corrected.
pub fn orthonormalise(
    ops: &PanelOps,
    panels: &[PanelRef],
    width: usize,
    mut first_coupled: usize,
    tolerance: f64,
    key: u64,
) -> Result<BlockFactors> {
    let block = &panels[panels.len() - width..];
    let column_count = WIDTH * width;
    let basis_size = WIDTH * panels.len() - column_count;
    let epsilon = ops.dtype.epsilon();
    let mut factors = BlockFactors {
        overlap: Mat::zeros(basis_size, column_count),
        remainder: Mat::identity(column_count, column_count),
    };
    let mut products = ops.compute_inner_products(&panels[first_coupled..], block);
    let mut initial_norms = None;
    for round in 0..MAX_ROUNDS {
        if !products.is_all_finite() {
            return Err(create_nonfinite_error());
        }
        if round > 0 && first_coupled == 0 && zero_small_overlaps(&mut products, tolerance) {
            return Ok(factors);
        }
        let (overlap, gram) = products.split_at_row(basis_size - WIDTH * first_coupled);
        let norms: Vec<f64> = (0..column_count).map(|column| gram[(column, column)].sqrt()).collect();
        let initial_norms: &Vec<f64> = initial_norms.get_or_insert_with(|| norms.clone());
        let is_negligible = |column: usize| {
            let weights = factors.remainder.row(column).iter().zip(initial_norms);
            norms[column] < 0.5
                && weights.into_iter().all(|(weight, initial_norm)| {
                    norms[column] * weight.abs() <= 4.0 * epsilon * initial_norm
                })
        };
        let negligible: Vec<bool> = (0..column_count).map(is_negligible).collect();
        if negligible.contains(&true) {
            for (index, (&panel, negligible)) in
                block.iter().zip(negligible.as_chunks::<WIDTH>().0).enumerate()
            {
                let key = mix_key(mix_key(key, round), index as u64);
                ops.add_noise(
                    panel,
                    negligible.map(|negligible| f64::from(!negligible)),
                    negligible.map(f64::from),
                    key,
                );
            }
            (0..column_count)
                .filter(|&column| negligible[column])
                .for_each(|column| factors.remainder.row_mut(column).fill(0.0));
            first_coupled = 0;
            products = ops.compute_inner_products(panels, block);
            continue;
        }

        let projected_gram = gram - dense::multiply(overlap.transpose(), overlap);
        let projected_gram = Mat::from_fn(column_count, column_count, |row, column| {
            projected_gram[(row, column)] / (norms[row] * norms[column])
        });
        let Eigenpairs { values, vectors } = dense::compute_eigenpairs(projected_gram.as_ref())?;
        let roots: Vec<f64> = values.iter().map(|value| value.max(16.0 * epsilon).sqrt()).collect();
        let whitener = Mat::from_fn(column_count, column_count, |row, column| {
            vectors[(row, column)] / (norms[row] * roots[column])
        });
        let inverse = Mat::from_fn(column_count, column_count, |row, column| {
            vectors[(column, row)] * norms[column] * roots[row]
        });
        let mut overlap_rows = factors.overlap.subrows_mut(WIDTH * first_coupled, overlap.nrows());
        overlap_rows += dense::multiply(overlap, factors.remainder.as_ref());
        factors.remainder = dense::multiply(inverse.as_ref(), factors.remainder.as_ref());

        let projector = Mat::from_fn(products.nrows(), column_count, |row, column| {
            if row < overlap.nrows() {
                -overlap[(row, column)]
            } else {
                f64::from(row - overlap.nrows() == column)
            }
        });
        let coefficients = dense::multiply(projector.as_ref(), whitener.as_ref());
        // Rounding errors grow by 1/w, so a round with little cancellation is the last.
        let is_last = first_coupled == 0 && values[column_count - 1] > 0.25;
        products = ops.combine(
            &panels[first_coupled..],
            coefficients.as_ref(),
            block,
            if is_last { &[] } else { panels },
        );
        if is_last {
            return Ok(factors);
        }
        first_coupled = 0;
    }
    unreachable!("a basis is far smaller than its space, so random columns are independent of it")
}

/// Zeros each panel's products with the block if they are within `tolerance` of zero, so that the next pass skips that
/// panel. Returns whether the block is already orthonormal.
fn zero_small_overlaps(products: &mut Mat<f64>, tolerance: f64) -> bool {
    let column_count = products.ncols();
    let (mut overlap, gram) = products.split_at_row_mut(products.nrows() - column_count);
    let error = (&gram - Mat::<f64>::identity(column_count, column_count)).norm_max();
    if error > 0.5 / column_count as f64 {
        return false;
    }
    for first in (0..overlap.nrows()).step_by(WIDTH) {
        let mut panel = overlap.as_mut().subrows_mut(first, WIDTH);
        if panel.norm_max() <= tolerance {
            panel.fill(0.0);
        }
    }
    error <= tolerance && overlap.norm_max() == 0.0
}
