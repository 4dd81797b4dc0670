// The CPU backend's random numbers (src/random.rs), so that a run can move between the two.
#pragma once

inline uint64_t mix(uint64_t key, uint64_t value) {
    uint64_t x = key + (value + 1) * 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
}

inline uint32_t hash_u32(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85ebca6b;
    x = (x ^ (x >> 13)) * 0xc2b2ae35;
    return x ^ (x >> 16);
}

__noinline__ float sample_gaussian(uint64_t key, uint32_t index) {
    const uint32_t first = hash_u32(index * 0x9e3779b9 + uint32_t(key));
    const uint32_t second = hash_u32(first ^ uint32_t(key >> 32));
    const auto uniform = [](uint32_t bits) { return (float(bits >> 9) + 0.5f) / (1 << 23); };

    const uint32_t bits = __float_as_uint(uniform(first));
    const float fraction = __uint_as_float((bits & 0x7fffff) | 0x3f800000);
    const float y = (fraction - 1) / (fraction + 1), y2 = y * y;
    const float atanh = y * (1 + y2 * (1.f / 3 + y2 * (1.f / 5 + y2 * (1.f / 7))));
    const float log = float(int(bits >> 23) - 127) * 0.69314718f + 2 * atanh;

    const float angle = (uniform(second) - 0.5f) * 3.14159265f, a2 = angle * angle;
    const float sine = angle * (1 + a2 * (-1.f / 6 + a2 * (1.f / 120 + a2 * (-1.f / 5040 + a2 * (1.f / 362880)))));
    return sqrt(fabs(-2 * log)) * sine;
}

// The noise for stochastic rounding.
struct RoundingNoise {
    uint32_t origin, row_step, column_step;

    uint32_t get(int64_t row, int64_t column) const {
        return origin + uint32_t(row) * row_step + uint32_t(column) * column_step;
    }
};
