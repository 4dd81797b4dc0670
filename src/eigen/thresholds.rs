//! The residual norms at which a Lanczos pair counts as converged.
//!
//! Rounding may not allow `tol` · |λ|, so a residual of a few ε‖A‖ passes too. That alone proves nothing about an
//! eigenvalue that is itself of that size. Such a pair is *unresolved*, and must also be as accurate as the products
//! allow. Rounding errors along the other requested eigenvectors do not affect it, so its *deflated* residual omits
//! them, and is compared with the errors that remain: those of the unrequested end of the spectrum, and the measured
//! `noise`.

use super::problem::{Problem, RESIDUAL_FLOOR, RESOLUTION, Transform};

/// It replaces [`RESOLUTION`] when no further run will follow.
const FINAL_RESOLUTION: f64 = 0.03;
/// A residual of at most this multiple of the noise of a product is indistinguishable from that noise.
const NOISE_MARGIN: f64 = 4.0;

/// How far the limits are relaxed. Each level accepts more than the one before.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relaxation {
    Strict,
    /// The residuals no longer decrease.
    Stalled,
    /// They did not decrease in a new decomposition either.
    Final,
}

/// What is known of the scaled operator's spectrum.
#[derive(Clone, Copy)]
pub struct SpectrumScale {
    pub norm: f64,
    /// The magnitude of the unrequested end of the spectrum; 0 for `which=magnitude`.
    pub far_magnitude: f64,
    /// See [`Operator::scale`](super::operator::Operator::scale).
    pub factor: f64,
}

#[derive(Clone, Copy)]
pub struct Thresholds<'a> {
    transform: Option<Transform<'a>>,
    scale: SpectrumScale,
    tol: f64,
    stalled_floor: f64,
    /// ε‖A‖.
    rounding_error: f64,
    /// ε times the magnitude of the unrequested end of the spectrum.
    far_rounding_error: f64,
    noise: f64,
}

impl<'a> Thresholds<'a> {
    /// `noise` is that of a measurement, or 0 before it is known.
    pub fn new(problem: &Problem<'a>, scale: SpectrumScale, noise: f64) -> Self {
        let rounding_error = problem.epsilon() * scale.norm;
        Self {
            transform: problem.transform,
            scale,
            tol: problem.tol,
            stalled_floor: problem.get_stalled_floor(),
            rounding_error,
            far_rounding_error: problem.epsilon() * scale.far_magnitude,
            // The errors of the eigenvectors that are projected out remain in a residual, to second order.
            noise: noise.max(problem.epsilon().sqrt() * rounding_error),
        }
    }

    /// The limit on ‖Ax − λx‖.
    pub fn get_normwise(&self, value: f64, relaxation: Relaxation) -> f64 {
        let floor = if relaxation == Relaxation::Strict { RESIDUAL_FLOOR } else { self.stalled_floor };
        let SpectrumScale { norm, factor, .. } = self.scale;
        let limit = self.transform.map_or(self.tol * value.abs(), |transform| {
            (transform.get_limit)(value / factor, norm / factor.abs()) * factor.abs()
        });
        limit.max(floor * self.rounding_error).max(f64::MIN_POSITIVE)
    }

    /// The limit on the deflated residual. It is at most the normwise limit.
    pub fn get_deflated(&self, value: f64, relaxation: Relaxation) -> f64 {
        // The stages of a transformed problem resolve its small eigenvalues.
        if self.transform.is_some() {
            return self.get_normwise(value, relaxation);
        }
        let is_zero = value.abs() <= RESIDUAL_FLOOR * self.far_rounding_error;
        let floor =
            if is_zero && relaxation != Relaxation::Strict { self.stalled_floor } else { RESIDUAL_FLOOR };
        let resolved = match relaxation {
            // Without a gap to exploit, Lanczos cannot separate zeros from values this far below ε‖A‖.
            Relaxation::Final => {
                (FINAL_RESOLUTION * value.abs()).max(RESOLUTION * RESIDUAL_FLOOR * self.rounding_error)
            }
            _ => RESOLUTION * value.abs(),
        }
        .max(self.tol * value.abs());
        let limit = resolved.max(floor * self.far_rounding_error).max(NOISE_MARGIN * self.noise);
        limit.clamp(f64::MIN_POSITIVE, self.get_normwise(value, relaxation))
    }

    /// The target for a residual's estimate. Estimates are free of rounding errors, so for an unresolved pair
    /// they can fall below the limits, which still improves the eigenvalue. Its error is about residual² / gap, so
    /// that is unnecessary if the `ritz_values` show a wide gap around it and its copies.
    pub fn get_target(&self, value: f64, ritz_values: &[f64]) -> f64 {
        let limit = self.get_deflated(value, Relaxation::Strict);
        if limit <= RESOLUTION * value.abs() || self.transform.is_some() {
            return limit;
        }
        let unit = limit / RESIDUAL_FLOOR;
        let distances = ritz_values.iter().map(|other| (other - value).abs());
        let gap = distances.filter(|&distance| distance > unit).reduce(f64::min).unwrap_or(0.0);
        let target = (gap * unit / RESIDUAL_FLOOR).sqrt().max(unit / 4.0).max(RESOLUTION * value.abs());
        target.clamp(f64::MIN_POSITIVE, limit)
    }

    /// Whether the convergence of a pair depends on the noise and on its deflated residual.
    pub fn needs_noise(&self, value: f64, residual: f64, relaxation: Relaxation) -> bool {
        let without_noise = Self { noise: 0.0, ..*self };
        without_noise.get_deflated(value, relaxation) < residual
            && residual <= self.get_normwise(value, relaxation)
    }
}

#[derive(Default)]
pub struct ResidualSummary {
    /// The largest ratio of a residual to its limit.
    pub max_ratio: f64,
    /// The number of ratios that are at most 1.
    pub converged: usize,
}

pub fn summarize_ratios(ratios: impl Iterator<Item = f64>) -> ResidualSummary {
    ratios.fold(ResidualSummary::default(), |summary, ratio| ResidualSummary {
        max_ratio: ratio.max(summary.max_ratio),
        converged: summary.converged + usize::from(ratio <= 1.0),
    })
}
