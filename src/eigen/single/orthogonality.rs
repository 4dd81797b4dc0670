//! Bounds how far Lanczos vectors have drifted from orthogonality, so that a run with cheap products reorthogonalises
//! only every few steps.
//!
//! The components of the vectors along an earlier Ritz vector with the value θ obey the Lanczos recurrence,
//! βⱼ ωⱼ₊₁ = (θ − αⱼ) ωⱼ − βⱼ₋₁ ωⱼ₋₁, plus the errors of a step (Paige, 1976; Grcar, 1981).

#[derive(Clone, Copy, Default)]
pub struct OrthogonalityLoss {
    /// The lowest and the highest θ.
    pub spectrum: [f64; 2],
    /// The error of one step.
    pub noise: f64,
    /// The loss that calls for a reorthogonalisation. With 0, every step does.
    pub limit: f64,
    /// The bound on ω for the last vector.
    current: f64,
    /// The bound on βω for the vector before it.
    previous_term: f64,
}

impl OrthogonalityLoss {
    /// Whether the last vector is the one that was last reorthogonalised.
    pub fn is_zero(&self) -> bool {
        self.current == 0.0
    }

    /// Accounts for a step with the coefficients α = `entry` and β = `coupling`. Returns whether the caller must
    /// reorthogonalise the new vector, and the one before it unless [`Self::is_zero`] held.
    pub fn advance(&mut self, entry: f64, coupling: f64) -> bool {
        let distance = (entry - self.spectrum[0]).abs().max((self.spectrum[1] - entry).abs());
        let term = distance * self.current + self.previous_term + self.noise;
        if term < self.limit * coupling {
            self.previous_term = coupling * self.current;
            self.current = term / coupling;
            return false;
        }
        self.reset();
        true
    }

    /// Records that the last two vectors have been reorthogonalised.
    pub fn reset(&mut self) {
        self.current = 0.0;
        self.previous_term = 0.0;
    }
}
