//! Chebyshev polynomials of the operator, which trade orthogonalisation for cheaper products.
//!
//! The degree is odd, so the polynomial increases monotonically beyond the interval that it damps, on both sides.
//! Eigenvalues there keep their order, and a wrong estimate of the far end of the spectrum only costs time.

use crate::eigen::operator::{Operator, Recurrence};
use crate::eigen::panels::PanelRef;
use crate::error::Result;

/// T_degree((A − centre) / radius).
#[derive(Clone, Copy)]
pub struct Filter {
    pub degree: u64,
    centre: f64,
    radius: f64,
}

/// Bounds on the spectrum, from the Ritz values. With `which=magnitude` these are magnitudes.
#[derive(Clone, Copy)]
pub struct SpectrumBounds {
    pub first: f64,
    /// The last requested value. The true one is no smaller.
    pub last: f64,
    /// The value one block width after `last`.
    pub next: f64,
    /// An estimate of the unrequested end of the spectrum. `None` if both ends are requested.
    pub bottom: Option<f64>,
}

impl Filter {
    pub const IDENTITY: Self = Self { degree: 1, centre: 0.0, radius: 1.0 };

    /// A filter of at most this degree, under which the last requested eigenvalue grows by about cosh(`gain`) and
    /// the first by no more than `max_dynamic_range` times that. It damps the spectrum up to the next value, or to
    /// `max_cutoff`.
    ///
    /// While the gain is small, a Lanczos step on the filter is as effective as `degree` steps on A.
    pub fn design(
        bounds: SpectrumBounds,
        max_cutoff: f64,
        gain: f64,
        max_degree: f64,
        max_dynamic_range: f64,
    ) -> Self {
        let SpectrumBounds { first, last, next, bottom } = bounds;
        let create_filter = |cutoff: f64, degree: u64| {
            let bottom = bottom.unwrap_or(-cutoff);
            Self { degree, centre: (cutoff + bottom) / 2.0, radius: (cutoff - bottom) / 2.0 }
        };
        let linear = create_filter(next, 1);
        if linear.radius <= 0.0 || last <= bottom.unwrap_or(0.0) {
            return Self::IDENTITY;
        }
        let degree = (gain / linear.get_growth_rate(last))
            .min(max_dynamic_range.ln() / (linear.get_growth_rate(first) - linear.get_growth_rate(last)))
            .min(max_degree);
        if degree < 3.0 {
            return Self::IDENTITY;
        }
        let degree = (degree as u64 - 1) | 1;
        // The last requested value must be outside the damped interval, even if it is equal to the next.
        let margin = (gain.min(1.5) / degree as f64).cosh();
        let cutoff = bottom.map_or(last / margin, |bottom| bottom + 2.0 * (last - bottom) / (1.0 + margin));
        create_filter(cutoff.min(next.max(max_cutoff)), degree)
    }

    /// The logarithm of the growth at `value` for each degree.
    fn get_growth_rate(&self, value: f64) -> f64 {
        ((value - self.centre) / self.radius).max(1.0).acosh()
    }

    /// The ratio of the first value's image to the last one's.
    pub fn get_dynamic_range(&self, bounds: SpectrumBounds) -> f64 {
        (self.degree as f64 * (self.get_growth_rate(bounds.first) - self.get_growth_rate(bounds.last))).exp()
    }

    /// Like [`Self::get_dynamic_range`], for Ritz values of the filter, by descending sort key.
    pub fn get_observed_dynamic_range(&self, images: &[f64]) -> f64 {
        if self.degree == 1 {
            1.0
        } else {
            images[0].abs().max(1.0) / images[images.len() - 1].abs().max(1.0)
        }
    }

    /// Whether only one number maps to `image`, and it is above the damped interval.
    pub fn is_above_damped_interval(&self, image: f64) -> bool {
        self.degree == 1 || image > 1.001
    }

    /// The outermost eigenvalue of A that the filter maps to `image`.
    pub fn get_preimage(&self, image: f64) -> f64 {
        let degree = self.degree as f64;
        let x = match image {
            _ if self.degree == 1 => image,
            -1.0..=1.0 => (image.acos() / degree).cos(),
            _ => (image.abs().acosh() / degree).cosh().copysign(image),
        };
        self.centre + self.radius * x
    }

    /// The approximate ratio of a pair's residual under A to its residual under the filter.
    pub fn get_residual_factor(&self, image: f64) -> f64 {
        if self.degree == 1 {
            1.0
        } else {
            (self.get_preimage(image) - self.centre).abs() / image.abs().max(1.0)
        }
    }

    /// The minimum of [`Self::get_residual_factor`]. It holds if the residual consists of eigenvectors whose
    /// eigenvalues are close to the pair's, such as copies of it.
    pub fn get_min_residual_factor(&self, image: f64) -> f64 {
        if self.degree == 1 {
            return 1.0;
        }
        let step = 1e-3 * image.abs().max(1.0).copysign(image);
        ((self.get_preimage(image + step) - self.get_preimage(image)) / step)
            .abs()
            .min(self.get_residual_factor(image))
    }

    /// out ← filter · x.
    pub fn apply(
        &self,
        operator: &mut Operator,
        x: &[PanelRef],
        out: &[PanelRef],
        scratch: &[PanelRef],
    ) -> Result<()> {
        let first =
            Recurrence { product: 1.0 / self.radius, current: -self.centre / self.radius, previous: 0.0 };
        operator.apply(first, x, x, out)?;
        let step = Recurrence { product: 2.0 * first.product, current: 2.0 * first.current, previous: -1.0 };
        for pair in 0..self.degree / 2 {
            operator.apply(step, out, if pair == 0 { x } else { scratch }, scratch)?;
            operator.apply(step, scratch, out, out)?;
        }
        Ok(())
    }
}
