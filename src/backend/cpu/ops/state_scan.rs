//! Finds a NaN or an infinity in state that the caller owns.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::backend::cpu::context::MatrixContext;
use crate::backend::{SkipReason, StepContext};
use crate::dtype::Dtype;
use crate::linalg::simd::vectorize;

/// The elements that one task reads.
const TASK_LEN: usize = 1 << 16;

/// The first state array that is not finite, whichever thread finds it.
pub struct StateScan {
    /// The parameter's id in the high half, and the array's index in the low half.
    location: AtomicU64,
}

impl StateScan {
    pub fn new() -> Self {
        Self { location: AtomicU64::new(u64::MAX) }
    }

    pub fn into_skip_reason(self) -> Option<SkipReason> {
        let location = self.location.into_inner();
        (location != u64::MAX).then(|| SkipReason::from_state_location(location))
    }

    /// Scans the context's part of each array, if the step requires it.
    pub fn scan_matrix(&self, step: &StepContext, context: &MatrixContext) {
        if !step.needs_state_scan(context.pointers) {
            return;
        }
        let param = step.param(context.pointers);
        for (index, (array, start)) in param.state.iter().zip(&step.state[param.arrays()]).enumerate() {
            let len = array.elements() / param.matrices;
            context.tasks.for_each(len.div_ceil(TASK_LEN), |task, _| {
                let first = start.add((context.index * len + task * TASK_LEN) * array.dtype.size());
                let count = TASK_LEN.min(len - task * TASK_LEN);
                // SAFETY: the range is in the context's state, which is aligned and not written while the norms are computed.
                let is_finite = vectorize!(context.tasks.arch, |_| unsafe {
                    match array.dtype {
                        Dtype::F32 => is_finite_f32(std::slice::from_raw_parts(first.cast(), count)),
                        Dtype::F64 => is_finite_f64(std::slice::from_raw_parts(first.cast(), count)),
                        _ => true,
                    }
                });
                if !is_finite {
                    self.location
                        .fetch_min((context.pointers.id as u64) << 32 | index as u64, Ordering::Relaxed);
                }
            });
        }
    }
}

/// Incrementing the exponent carries into the sign only for a NaN or an infinity. Without an early exit the loop is
/// vectorized.
#[inline(always)]
fn is_finite_f32(bits: &[u32]) -> bool {
    let mut carries = 0;
    for x in bits {
        carries |= (x & f32::INFINITY.to_bits()) + f32::MIN_POSITIVE.to_bits();
    }
    carries >> 31 == 0
}

#[inline(always)]
fn is_finite_f64(bits: &[u64]) -> bool {
    let mut carries = 0;
    for x in bits {
        carries |= (x & f64::INFINITY.to_bits()) + f64::MIN_POSITIVE.to_bits();
    }
    carries >> 63 == 0
}
