//! The 16-bit formats, to and from f32. Nothing here branches, so loops over these functions vectorise,
//! and nothing makes an f32 subnormal, which the floating-point mode would flush.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use pulp::Simd;

use super::simd::{MAX_LANES, Real, SimdVector};

const SIGN: u32 = 0x8000_0000;
const INFINITY: u32 = 0x7f80_0000;
const QUIET: u32 = SIGN >> 9;
/// The difference between the exponent biases of f32 and f16, in an f32's exponent field.
const REBIAS: u32 = (127 - 15) << 23;
const F16_MIN_POSITIVE: f32 = half::f16::MIN_POSITIVE.to_f32_const();
const F16_MAX: f32 = half::f16::MAX.to_f32_const();

#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
fn from_f16(bits: u16) -> f32 {
    let magnitude = u32::from(bits & 0x7fff) << 13;
    let subnormal = (f32::from_bits(magnitude + REBIAS + (1 << 23)) - F16_MIN_POSITIVE).to_bits();
    let normal = if magnitude >= 0x7c00 << 13 { magnitude | INFINITY } else { magnitude + REBIAS };
    f32::from_bits(if magnitude < 1 << 23 { subnormal } else { normal } | (u32::from(bits) << 16) & SIGN)
}

/// Rounds to the nearest, and ties to even.
#[inline(always)]
pub fn to_bf16(x: f32) -> u16 {
    // A test for NaN would become a branch. Instead a NaN is kept from carrying into the sign, and made quiet.
    let magnitude = (x.to_bits() & !SIGN).min(INFINITY | QUIET);
    let quiet = (INFINITY.wrapping_sub(magnitude) & SIGN) >> 9;
    (((magnitude + 0x7fff + ((magnitude >> 16) & 1)) | quiet | x.to_bits() & SIGN) >> 16) as u16
}

/// Rounds up or down with the probabilities that leave no bias, given uniform `noise`.
///
/// A NaN stays one, unless every bit of its mantissa's upper half is set. No arithmetic makes such a NaN.
#[inline(always)]
pub fn to_bf16_stochastic(x: f32, noise: u32) -> u16 {
    (x.to_bits().wrapping_add(noise >> 16) >> 16) as u16
}

/// Rounds to the nearest, and ties to even. It saturates, and never overflows.
#[inline(always)]
fn to_f16(x: f32) -> u16 {
    let magnitude = if x.abs() < F16_MAX { x.abs() } else { F16_MAX };
    // At one half, an f32 has the spacing of a subnormal f16, so the addition does the rounding.
    let subnormal = (magnitude + 0.5).to_bits() - 0.5f32.to_bits();
    let bits = magnitude.to_bits();
    let normal = bits.wrapping_sub(REBIAS).wrapping_add(0xfff + ((bits >> 13) & 1)) >> 13;
    let rounded = if magnitude < F16_MIN_POSITIVE { subnormal } else { normal };
    (if x.is_nan() { 0x7e00 } else { rounded } | (x.to_bits() & SIGN) >> 16) as u16
}

/// Like [`to_bf16_stochastic`], but the result is still an f32, which [`encode_f16`] does not round further.
#[inline(always)]
pub fn round_f16_stochastic(x: f32, noise: u32) -> f32 {
    // Subnormals have the spacing of the lowest normal binade, so they are rounded there.
    let shift = if x.abs() < F16_MIN_POSITIVE { F16_MIN_POSITIVE } else { 0.0 };
    (f32::from_bits(((x.abs() + shift).to_bits() + (noise >> 19)) & !0x1fff) - shift).copysign(x)
}

/// # Safety
/// One vector of elements must be readable, and `simd` must come from `vectorize!`.
#[inline(always)]
pub unsafe fn decode_f16<T: Real, S: Simd>(simd: S, elements: *const u16) -> SimdVector<T, S> {
    let mut decoded = [0f32; MAX_LANES];
    let out = decoded.as_mut_ptr();
    // SAFETY: each arm reads and writes one vector's number of elements. `vectorize!` checks for F16C with AVX2.
    unsafe {
        match SimdVector::<T, S>::LEN {
            #[cfg(target_arch = "x86_64")]
            4 => _mm_storeu_ps(out, _mm_cvtph_ps(_mm_loadu_si64(elements.cast()))),
            #[cfg(target_arch = "x86_64")]
            8 => _mm256_storeu_ps(out, _mm256_cvtph_ps(_mm_loadu_si128(elements.cast()))),
            #[cfg(target_arch = "x86_64")]
            16 => _mm512_storeu_ps(out, _mm512_cvtph_ps(_mm256_loadu_si256(elements.cast()))),
            lane_count => (0..lane_count).for_each(|lane| *out.add(lane) = from_f16(*elements.add(lane))),
        }
    }
    let mut vector = SimdVector::<T, S>::splat_f64(simd, 0.0);
    for (lane, out) in vector.as_mut_slice().iter_mut().enumerate() {
        *out = T::from_f32(decoded[lane]);
    }
    vector
}

/// Stores [`to_f16`] of each lane.
///
/// # Safety
/// One vector of elements must be writable, and the instruction set must come from `vectorize!`.
#[inline(always)]
pub unsafe fn encode_f16<T: Real, S: Simd>(mut vector: SimdVector<T, S>, elements: *mut u16) {
    let lanes = vector.as_mut_slice();
    // SAFETY: as in `decode_f16`.
    unsafe {
        // The instructions that clamp return their second operand if it is a NaN.
        match (size_of::<T>(), lanes.len()) {
            #[cfg(target_arch = "x86_64")]
            (4, 8) => {
                let x = _mm256_min_ps(_mm256_set1_ps(F16_MAX), _mm256_loadu_ps(lanes.as_ptr().cast()));
                let x = _mm256_max_ps(_mm256_set1_ps(-F16_MAX), x);
                _mm_storeu_si128(elements.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x))
            }
            #[cfg(target_arch = "x86_64")]
            (4, 16) => {
                let x = _mm512_min_ps(_mm512_set1_ps(F16_MAX), _mm512_loadu_ps(lanes.as_ptr().cast()));
                let x = _mm512_max_ps(_mm512_set1_ps(-F16_MAX), x);
                _mm256_storeu_si256(elements.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x))
            }
            _ => {
                for (index, lane) in lanes.iter().enumerate() {
                    *elements.add(index) = to_f16(lane.as_f32());
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::linalg::simd::vectorize;

    fn to_f16_stochastic(x: f32, noise: u32) -> u16 {
        to_f16(round_f16_stochastic(x, noise))
    }

    #[test]
    fn f16_vectors_convert_as_scalars_do() {
        vectorize!(pulp::Arch::new(), |simd| for bits in (0..=u32::MAX).step_by(1 << 12) {
            let x = f32::from_bits(bits);
            let mut encoded = [0; MAX_LANES];
            // SAFETY: `encoded` holds the widest vector.
            let decoded = unsafe {
                encode_f16(SimdVector::splat(simd, x), encoded.as_mut_ptr());
                decode_f16::<f32, _>(simd, encoded.as_ptr()).as_mut_slice()[0]
            };
            let expected = from_f16(to_f16(x));
            assert!(decoded.to_bits() == expected.to_bits() || decoded.is_nan() && x.is_nan(), "{x:e}");
        })
    }

    #[test]
    fn every_16_bit_number_decodes_as_in_the_half_crate() {
        let is_identical = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        for bits in 0..=u16::MAX {
            assert!(is_identical(from_f16(bits), f16::from_bits(bits).to_f32()), "{bits:#x}");
            assert!(is_identical(from_bf16(bits), bf16::from_bits(bits).to_f32()), "{bits:#x}");
        }
    }

    #[test]
    fn rounding_to_nearest_is_as_in_the_half_crate() {
        // Multiples of 2¹² include every tie.
        for bits in (0..=u32::MAX).step_by(1 << 12).chain((0..=u32::MAX).step_by(4099)) {
            let x = f32::from_bits(bits);
            if x.is_nan() {
                assert!(from_f16(to_f16(x)).is_nan() && from_bf16(to_bf16(x)).is_nan());
            } else {
                assert_eq!(to_bf16(x), bf16::from_f32(x).to_bits(), "{x:e}");
                assert_eq!(to_f16(x), f16::from_f32(x.clamp(-F16_MAX, F16_MAX)).to_bits(), "{x:e}");
            }
        }
    }

    #[test]
    fn stochastic_rounding_has_no_bias_and_keeps_exact_numbers() {
        let list_noise_levels = || (0..1u32 << 16).map(|level| level << 16);
        for x in [1.0001f32, -0.99999, 3.3e-5, -1.7e-8, 6.1e-5, 1234.567, 0.0, 0.5] {
            let mean = |round: &dyn Fn(u32) -> f32| {
                list_noise_levels().map(|noise| f64::from(round(noise))).sum::<f64>() / 65536.0
            };
            assert_eq!(mean(&|noise| from_bf16(to_bf16_stochastic(x, noise))), f64::from(x));
            assert!(
                (mean(&|noise| from_f16(to_f16_stochastic(x, noise))) - f64::from(x)).abs() < 4e-12,
                "{x}"
            );
        }
        for bits in (0..0x7c00).chain(0x8000..0xfc00) {
            assert_eq!([0, u32::MAX].map(|noise| to_f16_stochastic(from_f16(bits), noise)), [bits; 2]);
            assert_eq!([0, u32::MAX].map(|noise| to_bf16_stochastic(from_bf16(bits), noise)), [bits; 2]);
        }
    }
}
