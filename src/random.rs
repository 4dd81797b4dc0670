//! Counter-based random numbers: each is a function of a key and an index, so nothing needs saving.

/// Mixes one more number into a key, with SplitMix64's finaliser.
pub fn mix_key(key: u64, value: u64) -> u64 {
    let mut x = key.wrapping_add(value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// MurmurHash3's 32-bit finaliser.
#[inline(always)]
fn hash_u32(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
    x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    x ^ (x >> 16)
}

#[inline(always)]
fn hash_index(key: u64, index: u32) -> u32 {
    hash_u32(index.wrapping_mul(0x9e37_79b9).wrapping_add(key as u32))
}

/// A uniform number in [0, 1).
#[inline(always)]
pub fn sample_uniform(key: u64, index: u32) -> f32 {
    (hash_index(key, index) >> 16) as i32 as f32 / 65536.0
}

/// A standard normal number, by Box and Muller's method. Short series replace `ln` and `sin`, so that
/// a loop over indices vectorises and every platform gets the same bits. They are accurate to about 1e-5.
#[inline(always)]
pub fn sample_gaussian(key: u64, index: u32) -> f32 {
    let first = hash_index(key, index);
    let second = hash_u32(first ^ (key >> 32) as u32);
    let uniform = |bits: u32| ((bits >> 9) as i32 as f32 + 0.5) / (1 << 23) as f32;

    // ln u = e ln 2 + 2 atanh((f − 1)/(f + 1)), for u = f·2ᵉ with f in [1, 2).
    let bits = uniform(first).to_bits();
    let exponent = (bits >> 23) as i32 - 127;
    let fraction = f32::from_bits((bits & 0x7f_ffff) | 0x3f80_0000);
    let y = (fraction - 1.0) / (fraction + 1.0);
    let y2 = y * y;
    let atanh = y * (1.0 + y2 * (1.0 / 3.0 + y2 * (1.0 / 5.0 + y2 * (1.0 / 7.0))));
    let log = exponent as f32 * std::f32::consts::LN_2 + 2.0 * atanh;

    let angle = (uniform(second) - 0.5) * std::f32::consts::PI;
    let a2 = angle * angle;
    let sine = angle
        * (1.0 + a2 * (-1.0 / 6.0 + a2 * (1.0 / 120.0 + a2 * (-1.0 / 5040.0 + a2 * (1.0 / 362_880.0)))));
    (-2.0 * log).abs().sqrt() * sine
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaussians_have_the_moments_and_tails_of_the_normal_distribution() {
        let draws: Vec<f64> =
            (0..1_000_000).map(|index| sample_gaussian(mix_key(1, 2), index).into()).collect();
        let mean = |f: &dyn Fn(usize) -> f64| (1..draws.len()).map(f).sum::<f64>() / draws.len() as f64;
        assert!(mean(&|i| draws[i]).abs() < 4e-3);
        assert!((mean(&|i| draws[i].powi(2)) - 1.0).abs() < 6e-3);
        assert!((mean(&|i| draws[i].powi(4)) - 3.0).abs() < 4e-2);
        assert!((mean(&|i| f64::from(draws[i].abs() > 3.0)) - 0.0027).abs() < 2e-4);
        assert!(mean(&|i| draws[i] * draws[i - 1]).abs() < 4e-3);
    }
}
