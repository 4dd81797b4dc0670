// Reductions over a warp and over a block. Every sum has one fixed order.
#pragma once

// Fully unrolled, so that `index` can select a register.
#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

constexpr int WARP = 32, WARPS = THREADS / WARP;

template <typename T> inline T get_min(T a, T b) { return b < a ? b : a; }
template <typename T> inline T get_max(T a, T b) { return a < b ? b : a; }
template <typename T> inline T clamp_abs(T x, T limit) { return fmin(fmax(x, -limit), limit); }
template <typename T> inline T square(T x) { return x * x; }
template <typename T> inline T heaviside(T x) { return T(x > 0); }
template <typename T> inline T flush(T x) { return fabs(x) > T(FLUSH_THRESHOLD) ? x : 0; }
template <typename T> inline T div_ceil(T dividend, T divisor) { return (dividend + divisor - 1) / divisor; }

inline int get_lane() { return threadIdx.x % WARP; }
inline int get_warp() { return threadIdx.x / WARP; }

// The smallest power of two that is at least `count`, up to `limit`.
inline int round_up_to_power_of_two(int64_t count, int limit) {
    int result = 1;
    while (result < limit && result < count) result *= 2;
    return result;
}

// The sum over each run of `lane_count` threads, which is a power of two up to a warp.
template <typename T> inline T sum_lanes(T x, int lane_count = WARP) {
    for (int distance = lane_count / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
    return x;
}

// Combines every thread's `x`, and gives each of them the result.
template <typename T, typename Combine> inline T block_reduce(T x, Combine combine) {
    __shared__ T warp_results[WARPS];
    for (int distance = WARP / 2; distance > 0; distance /= 2) x = combine(x, __shfl_xor_sync(~0u, x, distance));
    if (get_lane() == 0) warp_results[get_warp()] = x;
    __syncthreads();
    x = warp_results[0];
    for (int warp = 1; warp < WARPS; warp++) x = combine(x, warp_results[warp]);
    __syncthreads();
    return x;
}

__noinline__ double block_sum(double x) {
    return block_reduce(x, [](double a, double b) { return a + b; });
}

// The position of key `index` in descending order. Ties keep their order.
inline int64_t compute_rank(const double *keys, int64_t count, int64_t index) {
    const double key = keys[index];
    int64_t rank = 0;
    for (int64_t other = 0; other < count; other++) rank += keys[other] > key || (keys[other] == key && other < index);
    return rank;
}

// Out of line, since `pow` expands to many instructions.
__noinline__ double power(double base, double exponent) { return pow(base, exponent); }
