//! The three-term recurrence that is fused into a product with the operator.

/// out ← product · A x + current · x + previous · (the panel before x).
#[derive(Clone, Copy)]
pub struct Recurrence {
    pub product: f64,
    pub current: f64,
    pub previous: f64,
}

impl Recurrence {
    pub const PRODUCT_ONLY: Self = Self { product: 1.0, current: 0.0, previous: 0.0 };
}
