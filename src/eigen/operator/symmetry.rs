//! Tests the symmetry of the operator from one product with a random panel.

use std::collections::BTreeMap;

use faer::MatRef;

use crate::dtype::Dtype;
use crate::eigen::operand::OperandSource;
use crate::eigen::panels::{PanelRef, WIDTH};
use crate::eigen::problem::Problem;
use crate::error::{Result, ensure};
use crate::memory::{allocate_zeros, ensure_headroom};

/// Two products with a relative error of `tol` each may differ by this multiple of it.
const ASYMMETRY_PER_TOL: f64 = 2.0;

/// The relative asymmetry that rounding errors may cause.
pub fn get_rounding_asymmetry(dtype: Dtype) -> f64 {
    if dtype == Dtype::F64 { 1e-10 } else { 1e-5 }
}

/// Fails unless `quadratic_form`, which is xᵀAx, is symmetric relative to `gram`, which is (Ax)ᵀAx. The columns of `x`
/// are random and of unit length. Returns whether the operator is a callback that passes only because of `tol`.
pub fn check_symmetry(
    problem: &Problem,
    x: PanelRef,
    quadratic_form: MatRef<f64>,
    gram: MatRef<f64>,
) -> Result<bool> {
    // Both estimate Frobenius norms, divided by the order.
    let norm = (gram.diagonal().column_vector().sum() / (WIDTH * x.row_count()) as f64).sqrt();
    let asymmetry =
        (quadratic_form - quadratic_form.transpose()).norm_l2() / ((WIDTH * (WIDTH - 1)) as f64).sqrt();
    if asymmetry <= get_rounding_asymmetry(x.dtype()) * norm {
        return Ok(false);
    }
    // The result of a transformed problem is measured against the caller's matrix.
    if problem.transform.is_some() {
        return Ok(problem.has_caller_products());
    }
    let is_callback = problem.has_caller_products();
    ensure!(
        is_callback && asymmetry <= ASYMMETRY_PER_TOL * problem.options.tol.unwrap_or(0.0) * norm,
        NotSymmetric,
        "the matrix is not symmetric: the norm of A - A' is about {:.0e} of A's{}",
        asymmetry / norm,
        match is_callback {
            true => "; if the operator's products are inexact, set tol above their relative error".to_owned(),
            false => describe_asymmetry(problem.source, x).unwrap_or_default(),
        }
    );
    Ok(true)
}

/// Names the entry that differs most from its transpose, in the row where A x and Aᵀx differ most. `None` if the
/// entries are not stored or memory runs out; the error is complete without this detail.
fn describe_asymmetry(source: OperandSource, x: PanelRef) -> Option<String> {
    let OperandSource::Stored(matrix) = source else { return None };
    let order = x.row_count();
    let mut differences = allocate_zeros(order, "the asymmetry of each row").ok()?;
    matrix.for_each_entry(|row, column, value| {
        differences[row] += value * x.get_element(column, 0);
        differences[column] -= value * x.get_element(row, 0);
    });
    let index = (0..order).max_by(|&a, &b| differences[a].abs().total_cmp(&differences[b].abs()))?;
    ensure_headroom(64 * order, "the entries of one row").ok()?;
    let mut pairs = BTreeMap::<usize, [f64; 2]>::new();
    matrix.for_each_entry(|row, column, value| match (row == index, column == index) {
        (true, false) => pairs.entry(column).or_default()[0] += value,
        (false, true) => pairs.entry(row).or_default()[1] += value,
        _ => {}
    });
    let get_difference = |pair: [f64; 2]| (pair[0] - pair[1]).abs();
    let (other, [entry, transposed]) =
        pairs.into_iter().max_by(|a, b| get_difference(a.1).total_cmp(&get_difference(b.1)))?;
    Some(format!(
        "; counted from 0, entry ({index}, {other}) is {entry:?} and entry ({other}, {index}) is {transposed:?}"
    ))
}
