// The 16-bit formats, to and from f32, with the results of src/linalg.
#pragma once

constexpr float F16_MAX = 65504.f, F16_MIN_NORMAL = 0x1p-14f;

inline float from_bf16(uint32_t bits) { return __uint_as_float(bits << 16); }

inline uint32_t to_bf16(float x) {
    const uint32_t bits = __float_as_uint(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

// A GPU's NaN has every bit of its mantissa set, so the noise would carry into the sign.
inline uint32_t round_stochastically_to_bf16(float x, uint32_t noise) {
    return x != x ? 0x7fc0 : (__float_as_uint(x) + (noise >> 16)) >> 16;
}

// Saturates, and never overflows.
inline uint32_t to_f16(float x) { return x != x ? 0x7e00 : round_to_f16(clamp_abs(x, F16_MAX)); }

// The same for two numbers that are not NaN. `low` is in the low half.
inline uint32_t to_f16_pair(float low, float high) {
    return round_to_f16_pair(clamp_abs(low, F16_MAX), clamp_abs(high, F16_MAX));
}

inline uint32_t round_stochastically_to_f16(float x, uint32_t noise) {
    const float size = fmin(fabs(x), F16_MAX);
    // Subnormals have the spacing of the lowest normal binade, so they are rounded there.
    const uint32_t biased = __float_as_uint(size + F16_MIN_NORMAL) - (1 << 23);
    const uint32_t bits = size < F16_MIN_NORMAL ? biased : __float_as_uint(size);
    const uint32_t rounded = (bits - ((127 - 15) << 23) + (noise >> 19)) >> 13;
    return x != x ? 0x7e00 : rounded | (__float_as_uint(x) >> 31 << 15);
}
