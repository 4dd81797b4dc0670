//! Measures Ritz pairs against the operator itself: their residuals, their deflated residuals, and the rounding
//! noise of the products.

use faer::Mat;

use super::krylov::{Krylov, RayleighQuotients};
use crate::eigen::operator::{Operator, Recurrence, create_nonfinite_error};
use crate::eigen::panels::{PanelOps, PanelRef, WIDTH};
use crate::eigen::thresholds::{Relaxation, ResidualSummary, Thresholds, summarize_ratios};
use crate::error::Result;

/// It is not a power of two, so a vector that is multiplied by it incurs different rounding errors.
const RESCALING: f64 = 0.7;

/// The requested pairs' Rayleigh quotients and true residuals.
pub struct Measurement {
    pub values: Vec<f64>,
    pub residuals: Vec<f64>,
    /// For an unresolved pair, the residual without its components along the other requested vectors.
    deflated_residuals: Vec<f64>,
    /// The largest [`DeflatedNorms::noise`] among those pairs.
    pub noise: Option<f64>,
}

impl Measurement {
    /// Measures the first `k` vectors of `krylov`. Each panel with an unresolved pair takes one extra pass.
    pub fn new(
        operator: &mut Operator,
        krylov: &mut Krylov,
        k: usize,
        thresholds: &Thresholds,
        max_extra_passes: u64,
    ) -> Result<Self> {
        let RayleighQuotients { values, mut residuals } = krylov.measure(operator, k)?;
        residuals.truncate(k);
        let is_unresolved = |&index: &usize| {
            let needs_noise =
                |relaxation| thresholds.needs_noise(values[index], residuals[index], relaxation);
            needs_noise(Relaxation::Strict) || needs_noise(Relaxation::Stalled)
        };
        let unresolved: Vec<usize> = (0..k).filter(is_unresolved).collect();
        let mut deflated_residuals = residuals.clone();
        let mut noise = None;
        for (indices, _) in unresolved.chunk_by(|a, b| a / WIDTH == b / WIDTH).zip(0..max_extra_passes) {
            let key = krylov.next_key();
            let vectors = &krylov.panels()[..k.div_ceil(WIDTH)];
            let columns = measure_deflated(operator, vectors, &values, indices[0] / WIDTH, key)?;
            for &index in indices {
                deflated_residuals[index] = columns[index % WIDTH].residual;
                noise = Some(columns[index % WIDTH].noise.max(noise.unwrap_or(0.0)));
            }
        }
        Ok(Self { values: values[..k].to_vec(), residuals, deflated_residuals, noise })
    }

    /// Compares each residual with its limits.
    pub fn summarize(&self, thresholds: &Thresholds, relaxation: Relaxation) -> ResidualSummary {
        summarize_ratios(self.values.iter().enumerate().map(|(index, &value)| {
            let normwise = self.residuals[index] / thresholds.get_normwise(value, relaxation);
            normwise.max(self.deflated_residuals[index] / thresholds.get_deflated(value, relaxation))
        }))
    }
}

/// Norms for one approximate eigenvector x, where P projects out all of them.
#[derive(Clone, Copy)]
struct DeflatedNorms {
    /// The norm of P(Ax − λx), together with the errors in λ that the other components cause.
    residual: f64,
    /// ‖P(Ax′ − Ax)‖, where x′ differs from x by rounding errors.
    noise: f64,
}

/// Measures the columns of `vectors[panel_index]` in one pass. `vectors` are orthonormal, and `values` holds the
/// Rayleigh quotient of each of their columns.
fn measure_deflated(
    operator: &mut Operator,
    vectors: &[PanelRef],
    values: &[f64],
    panel_index: usize,
    key: u64,
) -> Result<[DeflatedNorms; WIDTH]> {
    let ops = operator.ops;
    let buffer = ops.allocate(3)?;
    let [perturbed, image, difference] = std::array::from_fn(|index| buffer.panels()[index]);
    let original = vectors[panel_index];
    let perturbation = ops.dtype.epsilon() / (ops.order as f64).sqrt();
    ops.sum_scaled(&[original], &[RESCALING], perturbed);
    ops.add_noise(perturbed, [1.0; WIDTH], [perturbation; WIDTH], key);
    operator.apply(
        Recurrence::PRODUCT_ONLY,
        &[original, perturbed],
        &[original, perturbed],
        &[image, difference],
    )?;
    ops.sum_scaled(&[difference, image], &[1.0 / RESCALING, -1.0], difference);

    let noise_norms = project_out(&ops, vectors, difference)?.remainder_norms;
    let Deflation { components: couplings, remainder_norms } = project_out(&ops, vectors, image)?;
    Ok(std::array::from_fn(|column| {
        let own_index = panel_index * WIDTH + column;
        // A coupling c to an eigenvalue at distance d shifts this one by at most min(c, c²/d).
        let shifts = (0..values.len()).filter(|&index| index != own_index).map(|index| {
            let coupling = couplings[(index, column)].abs();
            coupling.min(coupling * coupling / (values[index] - values[own_index]).abs())
        });
        DeflatedNorms {
            residual: shifts.fold(remainder_norms[column], f64::hypot),
            noise: noise_norms[column],
        }
    }))
}

struct Deflation {
    components: Mat<f64>,
    remainder_norms: [f64; WIDTH],
}

/// Removes from `target` its components along `basis`.
fn project_out(ops: &PanelOps, basis: &[PanelRef], target: PanelRef) -> Result<Deflation> {
    let sources = [basis, &[target]].concat();
    let basis_size = WIDTH * basis.len();
    let components = ops.compute_inner_products(basis, &[target]);
    let mut products = components.clone();
    // Twice, because one projection leaves rounding errors of the size of the components.
    for _ in 0..2 {
        let coefficients = Mat::from_fn(basis_size + WIDTH, WIDTH, |row, column| {
            if row < basis_size { -products[(row, column)] } else { f64::from(row - basis_size == column) }
        });
        products = ops.combine(&sources, coefficients.as_ref(), &[target], &sources);
    }
    if !products.is_all_finite() {
        return Err(create_nonfinite_error());
    }
    let remainder_norms = std::array::from_fn(|column| products[(basis_size + column, column)].sqrt());
    Ok(Deflation { components, remainder_norms })
}
