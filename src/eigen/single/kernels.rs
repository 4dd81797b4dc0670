//! The SIMD loops of [`VectorSet`](super::vectors::VectorSet).
//!
//! Each address must be a vector of `T` with the order of `ops`, padded with zeros to a multiple of [`MAX_LANES`]. A
//! vector that is written must not be a source too, nor be accessed by anything else.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use pulp::Simd;

use crate::eigen::panels::PanelOps;
use crate::linalg::simd::{MAX_LANES, Real, SimdVector, vectorize};
use crate::memory::Address;
use crate::parallel::partition::split_chunks;

/// Rows of a target that stay in cache while its sources are read. Their sums are in the vectors' type, and the sum of
/// those is in f64.
const CHUNK_ROWS: usize = 1024;
/// The sources that share each load of a target.
const GROUP_LEN: usize = 4;
/// Rows that a rotation buffers.
pub const ROTATION_ROWS: usize = 128;

/// The chunks of a band of rows, with the padding after the last band.
#[inline(always)]
fn split_padded(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    assert!(rows.start.is_multiple_of(MAX_LANES));
    split_chunks(rows.start..rows.end.next_multiple_of(MAX_LANES), CHUNK_ROWS)
}

/// Adds the inner products of `LEN` sources with `N` targets over `rows` to `totals`.
///
/// # Safety
/// The addresses must be arrays of `T` that have `rows`, which must be a whole number of SIMD vectors.
#[inline(always)]
unsafe fn add_dots<T: Real, S: Simd, const N: usize, const LEN: usize>(
    simd: S,
    sources: &[Address; LEN],
    targets: [Address; N],
    rows: Range<usize>,
    totals: &mut [[f64; N]],
) {
    let zero = SimdVector::<T, S>::splat_f64(simd, 0.0);
    // Two sets of sums, so that they do not wait on each addition.
    let mut even = [[zero; N]; LEN];
    let mut odd = even;
    macro_rules! add_row {
        ($sums:ident, $row:expr) => {
            for (sums, source) in $sums.iter_mut().zip(sources) {
                for (sum, target) in sums.iter_mut().zip(targets) {
                    // SAFETY: guaranteed by the caller.
                    *sum = unsafe {
                        SimdVector::load(simd, source.cast::<T>().add($row))
                            .mul_add(SimdVector::load(simd, target.cast::<T>().add($row)), *sum)
                    };
                }
            }
        };
    }
    let lane_count = SimdVector::<T, S>::LEN;
    let mut row = rows.start;
    while N == 1 && row + 2 * lane_count <= rows.end {
        add_row!(even, row);
        add_row!(odd, row + lane_count);
        row += 2 * lane_count;
    }
    while row < rows.end {
        add_row!(even, row);
        row += lane_count;
    }
    for source in 0..LEN {
        for target in 0..N {
            totals[source][target] += (even[source][target] + odd[source][target]).sum().as_f64();
        }
    }
}

/// Multiplies `rows` of each target by `factor`, and adds `LEN` terms.
///
/// # Safety
/// As for [`add_dots`]. Nothing else may access those rows of the targets.
#[inline(always)]
unsafe fn add_terms<T: Real, S: Simd, const N: usize, const LEN: usize>(
    simd: S,
    targets: [Address; N],
    factor: f64,
    terms: &[(Address, [f64; N]); LEN],
    rows: Range<usize>,
) {
    let factor = SimdVector::<T, S>::splat_f64(simd, factor);
    let mut sources = [Address::DANGLING; LEN];
    let mut coefficients = [[factor; N]; LEN];
    for index in 0..LEN {
        sources[index] = terms[index].0;
        for (coefficient, &value) in coefficients[index].iter_mut().zip(&terms[index].1) {
            *coefficient = SimdVector::splat_f64(simd, value);
        }
    }
    let mut row = rows.start;
    while row < rows.end {
        // SAFETY: guaranteed by the caller.
        unsafe {
            let mut sums = [factor; N];
            for (sum, target) in sums.iter_mut().zip(targets) {
                *sum = factor * SimdVector::load(simd, target.cast::<T>().add(row));
            }
            for (source, coefficients) in sources.iter().zip(&coefficients) {
                let term = SimdVector::load(simd, source.cast::<T>().add(row));
                for (sum, coefficient) in sums.iter_mut().zip(coefficients) {
                    *sum = coefficient.mul_add(term, *sum);
                }
            }
            for (sum, target) in sums.iter().zip(targets) {
                sum.store(target.cast::<T>().add(row));
            }
        }
        row += SimdVector::<T, S>::LEN;
    }
}

/// The inner products of each source with the targets.
///
/// # Safety
/// See the module's documentation.
pub unsafe fn compute_dots<T: Real, const N: usize>(
    ops: &PanelOps,
    sources: &[Address],
    targets: [Address; N],
) -> Vec<[f64; N]> {
    let arch = ops.context.arch;
    let partials = ops.map_bands(|rows| {
        let mut totals = vec![[0.0; N]; sources.len()];
        let (groups, rest) = sources.as_chunks::<GROUP_LEN>();
        // SAFETY: guaranteed by the caller.
        vectorize!(arch, |simd| unsafe {
            for rows in split_padded(rows) {
                let (group_totals, rest_totals) = totals.as_chunks_mut::<GROUP_LEN>();
                for (group, totals) in groups.iter().zip(group_totals) {
                    add_dots::<T, _, N, GROUP_LEN>(simd, group, targets, rows.clone(), totals);
                }
                for (&source, totals) in rest.iter().zip(rest_totals.chunks_mut(1)) {
                    add_dots::<T, _, N, 1>(simd, &[source], targets, rows.clone(), totals);
                }
            }
        });
        totals
    });
    let sum_partials = |source: usize| {
        std::array::from_fn(|target| partials.iter().map(|totals| totals[source][target]).sum())
    };
    (0..sources.len()).map(sum_partials).collect()
}

/// Multiplies each target by `factor`, and adds the terms. Returns the norms.
///
/// # Safety
/// See the module's documentation.
pub unsafe fn combine<T: Real, const N: usize>(
    ops: &PanelOps,
    targets: [Address; N],
    factor: f64,
    terms: &[(Address, [f64; N])],
) -> [f64; N] {
    let arch = ops.context.arch;
    let partials = ops.map_bands(|rows| {
        let mut squared_norms = [[[0.0]]; N];
        let (groups, rest) = terms.as_chunks::<GROUP_LEN>();
        // SAFETY: guaranteed by the caller, and the bands are disjoint.
        vectorize!(arch, |simd| unsafe {
            for rows in split_padded(rows) {
                match *rest {
                    [a] => add_terms::<T, _, N, 1>(simd, targets, factor, &[a], rows.clone()),
                    [a, b] => add_terms::<T, _, N, 2>(simd, targets, factor, &[a, b], rows.clone()),
                    [a, b, c] => add_terms::<T, _, N, 3>(simd, targets, factor, &[a, b, c], rows.clone()),
                    _ => add_terms::<T, _, N, 0>(simd, targets, factor, &[], rows.clone()),
                }
                for group in groups {
                    add_terms::<T, _, N, GROUP_LEN>(simd, targets, 1.0, group, rows.clone());
                }
                for (target, total) in targets.into_iter().zip(&mut squared_norms) {
                    add_dots::<T, _, 1, 1>(simd, &[target], [target], rows.clone(), total);
                }
            }
        });
        squared_norms
    });
    std::array::from_fn(|target| partials.iter().map(|squares| squares[target][0][0]).sum::<f64>().sqrt())
}

/// Replaces the first vectors from `start` on by their product with `coefficients`.
///
/// # Safety
/// See the module's documentation.
pub unsafe fn rotate<T: Real>(ops: &PanelOps, start: Address, stride: usize, coefficients: MatRef<f64>) {
    let (source_count, target_count) = coefficients.shape();
    let coefficients =
        Mat::from_fn(source_count, target_count, |row, column| T::from_f64(coefficients[(row, column)]));
    ops.map_bands(|rows| {
        let mut buffer = Mat::zeros(ROTATION_ROWS, target_count);
        for rows in split_chunks(rows, ROTATION_ROWS) {
            let column_count = source_count.max(target_count);
            // SAFETY: guaranteed by the caller, and the bands are disjoint.
            let chunk = unsafe {
                MatMut::from_raw_parts_mut(
                    start.cast::<T>().add(rows.start),
                    rows.len(),
                    column_count,
                    1,
                    stride as isize,
                )
            };
            let mut product = buffer.get_mut(..rows.len(), ..);
            let sources = chunk.as_ref().get(.., ..source_count);
            matmul(&mut product, Accum::Replace, sources, &coefficients, T::from_f64(1.0), Par::Seq);
            chunk.get_mut(.., ..target_count).copy_from(&product);
        }
    });
}
