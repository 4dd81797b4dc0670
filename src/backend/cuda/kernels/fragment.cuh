// A warp's matrix product on tensor cores, with operands that go from global memory straight to registers.
//
// A product is invariant under any permutation of its inner index, and its rows and columns can be permuted too. So
// each lane is given a block of adjacent elements, which it can load as vectors in either orientation.
#pragma once

#include "view.cuh"

constexpr int FRAGMENT_DEPTH = 16, FRAGMENT_WIDTH = 32;

// Lane 4g + t holds the inner indices 4t to 4t + 3, for N consecutive outer indices.
template <typename T, int N> struct Fragment {
    // By outer index, then by inner index.
    T data[N][4];
};

// The offset of a lane's first outer index in a left operand of 8N rows, and in a right operand of 32 columns.
template <int N> inline int get_left_offset() { return get_lane() / 4 * N; }
inline int get_right_offset() { return get_lane() / 8 * 4 + get_lane() / 4 % 2 * 16; }
inline int get_inner_offset() { return get_lane() % 4 * 4; }

// To the nearest, once tensor cores have ignored the 13 low bits.
inline float round_to_tf32(float x) { return __uint_as_float(__float_as_uint(x) + 0x1000); }

// With TF32, an operand must go through this before a product.
template <bool TF32, typename T, int N> inline void round_fragment(Fragment<T, N> &fragment) {
    if constexpr (TF32)
        UNROLLED(outer, N)
            UNROLLED(k, 4) fragment.data[outer][k] = round_to_tf32(fragment.data[outer][k]);
}

// An operand, as a matrix with a row for each outer index. It reads as zeros beyond its two ends.
//
// Its stride is 1 along the inner index if INNER_IS_CONTIGUOUS, and along the outer index otherwise.
template <typename T, bool INNER_IS_CONTIGUOUS> struct FragmentSource {
    const T *start;
    int64_t stride;
    int outer_end, inner_end;
    bool is_vectorizable;

    FragmentSource() = default;

    FragmentSource(Strided<T> matrix, int outer_end, int inner_end)
        : start(matrix.start), stride(INNER_IS_CONTIGUOUS ? matrix.row_stride : matrix.column_stride),
          outer_end(outer_end), inner_end(inner_end) {
        const int contiguous_end = INNER_IS_CONTIGUOUS ? inner_end : outer_end;
        is_vectorizable = (stride | contiguous_end) % 4 == 0 && reinterpret_cast<uintptr_t>(start) % 16 == 0;
    }

    // `outer` is the lane's own first index, and `inner` the fragment's.
    template <int N> void load(Fragment<T, N> &fragment, int outer, int inner) const {
        static_assert(INNER_IS_CONTIGUOUS || N == 4);
        inner += get_inner_offset();
        const int line_count = INNER_IS_CONTIGUOUS ? outer_end - outer : inner_end - inner;
        const int element_count = INNER_IS_CONTIGUOUS ? inner_end - inner : outer_end - outer;
        const T *first = in_global(start) + (INNER_IS_CONTIGUOUS ? outer * stride + inner : inner * stride + outer);
        Vec4<T> lines[N] = {};
        if (is_vectorizable) {
            UNROLLED(line, N) {
                if (line < line_count && element_count > 0)
                    lines[line] = *reinterpret_cast<const Vec4<T> *>(first + line * stride);
            }
        } else {
            UNROLLED(line, N)
                UNROLLED(offset, 4) {
                    if (line < line_count && offset < element_count)
                        lines[line].data[offset] = first[line * stride + offset];
                }
        }
        UNROLLED(line, N)
            UNROLLED(offset, 4) {
                if constexpr (INNER_IS_CONTIGUOUS) fragment.data[line][offset] = lines[line].data[offset];
                else fragment.data[offset][line] = lines[line].data[offset];
            }
    }
};

// 8N × 32 sums. A lane has N consecutive rows from `get_left_offset<N>`, and two vectors in each.
template <typename T, int N> struct Accumulator {
    T data[N / 2][4][4];

    // The first column of a lane's vector `half`.
    static int get_column(int half, int lane = get_lane()) { return lane % 4 * 4 + 16 * half; }

    Vec4<T> get_vector(int row, int half) const {
        Vec4<T> vector;
        UNROLLED(offset, 4) vector.data[offset] = data[row / 2][offset][row % 2 * 2 + half];
        return vector;
    }

    // Without TF32, an f32 operand is split into two TF32 numbers, which leaves an error of 2⁻²² in each product.
    template <bool TF32> void add_product(const Fragment<T, N> &left, const Fragment<T, 4> &right) {
        if constexpr (TF32 || sizeof(T) == 8) {
            UNROLLED(k, 2)
                UNROLLED(pair, N / 2)
                    UNROLLED(line, 4) multiply(data[pair][line], left, pair, right.data[line], k);
        } else {
            Fragment<T, N> left_high, left_low;
            UNROLLED(row, N) split(left.data[row], left_high.data[row], left_low.data[row]);
            UNROLLED(line, 4) {
                T high[4], low[4];
                split(right.data[line], high, low);
                UNROLLED(pair, N / 2) {
                    // Tensor cores truncate their sums, which would bias a long one.
                    T sums[4] = {};
                    UNROLLED(k, 2) multiply(sums, left_low, pair, high, k), multiply(sums, left_high, pair, low, k);
                    UNROLLED(k, 2) multiply(sums, left_high, pair, high, k);
                    UNROLLED(index, 4) data[pair][line][index] += sums[index];
                }
            }
        }
    }

  private:
    static void multiply(T (&sums)[4], const Fragment<T, N> &left, int pair, const T (&right)[4], int k) {
        const T(&upper)[4] = left.data[2 * pair], (&lower)[4] = left.data[2 * pair + 1];
        multiply_accumulate(sums, {upper[2 * k], lower[2 * k], upper[2 * k + 1], lower[2 * k + 1]},
                            {right[2 * k], right[2 * k + 1]});
    }

    static void split(const T (&x)[4], T (&high)[4], T (&low)[4]) {
        UNROLLED(k, 4) {
            high[k] = __uint_as_float(__float_as_uint(round_to_tf32(x[k])) & ~0x1fffu);
            low[k] = round_to_tf32(x[k] - high[k]);
        }
    }
};

// A result in global memory, with `column_count` contiguous elements in each row.
template <typename T> struct ProductTarget {
    T *start;
    int64_t row_stride;
    int column_count;
    bool is_vectorizable;

    ProductTarget() = default;

    ProductTarget(T *start, int64_t row_stride, int column_count)
        : start(start), row_stride(row_stride), column_count(column_count),
          is_vectorizable((row_stride | column_count) % 4 == 0 && reinterpret_cast<uintptr_t>(start) % 16 == 0) {}

    Vec4<T> load(int row, int column) const {
        const T *first = in_global(start) + row * row_stride + column;
        Vec4<T> vector = {};
        if (is_vectorizable) {
            if (column < column_count) vector = *reinterpret_cast<const Vec4<T> *>(first);
        } else {
            UNROLLED(offset, 4)
                if (column + offset < column_count) vector.data[offset] = first[offset];
        }
        return vector;
    }

    void store(int row, int column, const Vec4<T> &vector) const {
        T *first = in_global(start) + row * row_stride + column;
        if (is_vectorizable) {
            if (column < column_count) *reinterpret_cast<Vec4<T> *>(first) = vector;
        } else {
            UNROLLED(offset, 4)
                if (column + offset < column_count) first[offset] = vector.data[offset];
        }
    }
};
