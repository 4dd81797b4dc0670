// The GPU-specific intrinsics. The emulator replaces them with CPU implementations.
#ifndef NYSTEP_INTRINSICS
#define NYSTEP_INTRINSICS

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
using uintptr_t = unsigned long long;

// Defines a kernel of one argument. `blocks` of it should fit a multiprocessor.
#define KERNEL(name, Argument, argument, blocks) \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks) name(const __grid_constant__ Argument argument)

extern __shared__ __align__(32) uint8_t dynamic_shared[];

// The compiler cannot infer the address space of a pointer that is loaded from a table. It would keep each load through
// one behind every store to shared memory.
template <typename T> inline T *in_global(T *pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

inline float from_f16(uint16_t bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

inline uint16_t round_to_f16(float x) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

// `low` is in the low half.
inline uint32_t round_to_f16_pair(float low, float high) {
    uint32_t bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// One aligned store to global memory. The compiler would split some of these into a store for each word.
inline void store_words(void *address, const uint32_t (&words)[2]) {
    asm volatile("st.global.v2.b32 [%0], {%1,%2};" : : "l"(address), "r"(words[0]), "r"(words[1]) : "memory");
}

inline void store_words(void *address, const uint32_t (&words)[4]) {
    asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};"
                 :
                 : "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

inline void prefetch_to_l2(const void *address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

// C (16×8) += A (16×8) · B (8×8), by a whole warp. Lane 4g + t holds
// a = A[g][t], A[g + 8][t], A[g][t + 4], A[g + 8][t + 4]; b = B[t][g], B[t + 4][g]; and
// c = C[g][2t], C[g][2t + 1], C[g + 8][2t], C[g + 8][2t + 1]. The 13 low bits of each f32 operand are ignored.
inline void multiply_accumulate(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

inline void multiply_accumulate(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
#pragma unroll
    for (int index = 0; index < 4; index++)
        asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
                     : "+d"(c[index % 2 * 2]), "+d"(c[index % 2 * 2 + 1])
                     : "d"(a[index]), "d"(b[index / 2]));
}

#endif
