// Strided matrices of any floating-point type, read and written by element or in groups of four.
//
// A read has two steps, `fetch` and `decode`, so that a thread can have many loads in flight. Both take arrays, and
// branch on the type outside the loop over them.
#pragma once

#include "block.cuh"
#include "codec.cuh"
#include "random.cuh"

template <typename T, int COUNT> struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) Vec { T data[COUNT]; };
template <typename T> using Vec4 = Vec<T, 4>;

inline void store_vector(Vec4<double> *address, const Vec4<double> &x) { *address = x; }

inline void store_vector(Vec4<float> *address, const Vec4<float> &x) {
    store_words(address, {__float_as_uint(x.data[0]), __float_as_uint(x.data[1]), __float_as_uint(x.data[2]),
                          __float_as_uint(x.data[3])});
}

inline void store_vector(Vec4<uint16_t> *address, const Vec4<uint16_t> &x) {
    const uint32_t words[2] = {x.data[0] | uint32_t(x.data[1]) << 16, x.data[2] | uint32_t(x.data[3]) << 16};
    store_words(address, words);
}

// A matrix whose type is known at compile time.
template <typename T> struct Strided {
    T *start;
    int64_t row_stride, column_stride;

    T &operator()(int64_t row, int64_t column) const { return start[row * row_stride + column * column_stride]; }
    Strided transpose() const { return {start, column_stride, row_stride}; }
};

enum class Access {
    // One instruction for four elements. It needs `is_vectorizable`, and counts of 0 or 4.
    Vector,
    // One for each element, in any layout. It calls functions, which costs registers.
    Scalar,
};

// `count` consecutive elements of a row, at most four.
struct Span {
    int64_t row, column;
    int count;
};

// The bits of four elements, none of which is wider than T.
template <typename T> struct Packed {
    uint32_t word[sizeof(T)];

    // With Access::Scalar, each element starts a word of its own.
    template <typename Element> void set(int index, Element bits) {
        if constexpr (sizeof(Element) < 8) word[index] = bits;
        else word[2 * index] = uint32_t(bits), word[2 * index + 1] = uint32_t(bits >> 32);
    }
};

inline int get_element_size(Dtype dtype) { return dtype == Dtype::F64 ? 8 : dtype == Dtype::F32 ? 4 : 2; }

__noinline__ int64_t compute_offset(const AxisList *axes, int64_t index) {
    int64_t offset = 0;
#pragma unroll 1
    for (int64_t axis = axes->count - 1; axis > 0; axis--) {
        offset += index % axes->len[axis] * axes->stride[axis];
        index /= axes->len[axis];
    }
    return offset + index * axes->stride[0];
}

// If `start` is null it reads as zeros.
struct MatrixView {
    uint8_t *start;
    int64_t row_stride, column_stride;
    // Null unless a side has several axes.
    const AxisList *row_axes, *column_axes;
    Dtype dtype;
    // Whether four elements from a column that is a multiple of four are contiguous and aligned.
    bool is_vectorizable;

    MatrixView() = default;

    MatrixView(uint8_t *start, Dtype dtype, int64_t row_stride, int64_t column_stride)
        : start(start), row_stride(row_stride), column_stride(column_stride), row_axes(nullptr), column_axes(nullptr),
          dtype(dtype) {
        const bool is_aligned = reinterpret_cast<uintptr_t>(start) % (get_element_size(dtype) == 2 ? 8 : 16) == 0;
        is_vectorizable = !start || (column_stride == 1 && row_stride % 4 == 0 && is_aligned);
    }

    MatrixView(uint8_t *start, Dtype dtype, const AxisList *rows, const AxisList *columns, bool has_one_row)
        : MatrixView(start, dtype, has_one_row ? 0 : rows->stride[0], columns->stride[0]) {
        if (start && (rows->count > 1 || columns->count > 1))
            row_axes = rows, column_axes = columns, is_vectorizable = false;
    }

    template <typename T> Strided<T> as() const {
        return {in_global(reinterpret_cast<T *>(start)), row_stride, column_stride};
    }

    int64_t get_offset(int64_t row, int64_t column) const {
        if (row_axes) return compute_offset(row_axes, row) + compute_offset(column_axes, column);
        return row * row_stride + column * column_stride;
    }

    // The four elements from the start of a span, if `is_vectorizable`.
    template <typename Element> Vec4<Element> *get_vector(Span span) const {
        return reinterpret_cast<Vec4<Element> *>(as<Element>().start + (span.row * row_stride + span.column));
    }

    template <typename T> __noinline__ T load(int64_t row, int64_t column) const {
        if (!start) return 0;
        const int64_t offset = get_offset(row, column);
        if (dtype == Dtype::F32) return T(as<float>().start[offset]);
        if (dtype == Dtype::F64) return T(as<double>().start[offset]);
        const uint16_t bits = as<uint16_t>().start[offset];
        return dtype == Dtype::Bf16 ? from_bf16(bits) : from_f16(bits);
    }

    template <typename T> void store(int64_t row, int64_t column, T x) const {
        scatter<T>({row, column, 1}, {x}, nullptr);
    }

    // Loads the span `get_span(index)` for each index, with zeros after its count.
    template <Access ACCESS, typename T, int N, typename GetSpan>
    void fetch(Packed<T> (&packed)[N], GetSpan get_span) const {
        UNROLLED(index, N) packed[index] = {};
        if (!start) return;
        if (ACCESS == Access::Scalar && (row_axes || sizeof(T) == 8)) {
            UNROLLED(index, N) packed[index] = gather<T>(get_span(index));
            return;
        }
        with_element<T>([&](auto element) {
            using Element = decltype(element);
            UNROLLED(index, N) {
                const Span span = get_span(index);
                if constexpr (ACCESS == Access::Vector) {
                    if (span.count == 0) continue;
                    const auto loaded = *reinterpret_cast<Vec<uint32_t, sizeof(Element)> *>(get_vector<Element>(span));
                    UNROLLED(word, int(sizeof(Element))) packed[index].word[word] = loaded.data[word];
                } else {
                    const Element *first = &as<Element>()(span.row, span.column);
                    UNROLLED(offset, 4)
                        if (offset < span.count) packed[index].set(offset, first[offset * column_stride]);
                }
            }
        });
    }

    template <Access ACCESS, typename T, int N> void decode(Vec4<T> (&values)[N], const Packed<T> (&packed)[N]) const {
        const auto convert = [&](auto get_value) {
            UNROLLED(index, N)
                UNROLLED(offset, 4) values[index].data[offset] = get_value(packed[index].word, offset);
        };
        const auto get_half = [](const uint32_t *words, int offset) {
            return ACCESS == Access::Vector ? words[offset / 2] >> offset % 2 * 16 : words[offset];
        };
        if (dtype == Dtype::Bf16) {
            convert([&](const uint32_t *words, int offset) { return from_bf16(get_half(words, offset)); });
        } else if (dtype == Dtype::F16) {
            convert([&](const uint32_t *words, int offset) { return from_f16(uint16_t(get_half(words, offset))); });
        } else if (sizeof(T) == 4 || dtype == Dtype::F32) {
            convert([](const uint32_t *words, int offset) { return __uint_as_float(words[offset]); });
        } else if constexpr (sizeof(T) == 8) {
            convert([](const uint32_t *words, int offset) {
                return __hiloint2double(words[2 * offset + 1], words[2 * offset]);
            });
        }
    }

    template <Access ACCESS, typename T, int N, typename GetSpan>
    void load(Vec4<T> (&values)[N], GetSpan get_span) const {
        Packed<T> packed[N];
        fetch<ACCESS>(packed, get_span);
        decode<ACCESS>(values, packed);
    }

    // A 16-bit type is rounded stochastically with `noise`, or to the nearest if that is null.
    template <Access ACCESS, typename T, int N, typename GetSpan>
    void store(const Vec4<T> (&values)[N], GetSpan get_span, const RoundingNoise *noise = nullptr) const {
        if constexpr (ACCESS == Access::Scalar) {
            UNROLLED(index, N) scatter(get_span(index), values[index], noise);
        } else {
            with_encoder<T>(noise, [&](auto encode) {
                using Element = decltype(encode(T(), 0, 0));
                // A copy, which the stores do not make the compiler read again.
                const MatrixView view = *this;
                UNROLLED(index, N) {
                    const Span span = get_span(index);
                    Vec4<Element> encoded;
                    UNROLLED(offset, 4)
                        encoded.data[offset] = encode(values[index].data[offset], span.row, span.column + offset);
                    if (span.count > 0) store_vector(view.get_vector<Element>(span), encoded);
                }
            });
        }
    }

  private:
    template <typename T> __noinline__ Packed<T> gather(Span span) const {
        Packed<T> packed = {};
        int64_t offsets[4];
        UNROLLED(index, 4) offsets[index] = index < span.count ? get_offset(span.row, span.column + index) : 0;
        with_element<T>([&](auto element) {
            UNROLLED(index, 4)
                if (index < span.count) packed.set(index, as<decltype(element)>().start[offsets[index]]);
        });
        return packed;
    }

    template <typename T> __noinline__ void scatter(Span span, Vec4<T> values, const RoundingNoise *noise) const {
        int64_t offsets[4];
        UNROLLED(index, 4) offsets[index] = index < span.count ? get_offset(span.row, span.column + index) : 0;
        with_encoder<T>(noise, [&](auto encode) {
            const auto elements = as<decltype(encode(T(), 0, 0))>().start;
            UNROLLED(index, 4) {
                if (index < span.count)
                    elements[offsets[index]] = encode(values.data[index], span.row, span.column + index);
            }
        });
    }

    // Calls `visit` with a function from a value, its row and its column to an element.
    template <typename T, typename Visit> void with_encoder(const RoundingNoise *noise, Visit visit) const {
        if (dtype == Dtype::F32) {
            visit([](T x, int64_t, int64_t) { return float(x); });
        } else if (sizeof(T) == 8 && dtype == Dtype::F64) {
            visit([](T x, int64_t, int64_t) { return x; });
        } else if (sizeof(T) == 4 && noise && dtype == Dtype::Bf16) {
            visit([local_noise = *noise](T x, int64_t row, int64_t column) {
                return uint16_t(round_stochastically_to_bf16(float(x), local_noise.get(row, column)));
            });
        } else if (sizeof(T) == 4 && noise) {
            visit([local_noise = *noise](T x, int64_t row, int64_t column) {
                return uint16_t(round_stochastically_to_f16(float(x), local_noise.get(row, column)));
            });
        } else if (dtype == Dtype::Bf16) {
            visit([](T x, int64_t, int64_t) { return uint16_t(to_bf16(float(x))); });
        } else {
            visit([](T x, int64_t, int64_t) { return uint16_t(to_f16(float(x))); });
        }
    }

    // Calls `visit` with an unsigned integer of the elements' size.
    template <typename T, typename Visit> void with_element(Visit visit) const {
        if (get_element_size(dtype) == 2) visit(uint16_t());
        else if (sizeof(T) == 4 || dtype == Dtype::F32) visit(uint32_t());
        else if constexpr (sizeof(T) == 8) visit(uint64_t());
    }
};

// The sum of squares in f64. It is taken in f32 unless that would overflow or underflow, since f64 runs at 1/64 of
// f32's rate on consumer GPUs.
template <typename T, int N> inline double sum_squares(const Vec4<T> (&values)[N]) {
    if constexpr (sizeof(T) == 4) {
        float sums[4] = {};
        UNROLLED(index, N)
            UNROLLED(offset, 4) {
                sums[offset] = fma(values[index].data[offset], values[index].data[offset], sums[offset]);
            }
        const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        if (sum > 0x1p-90f && sum < 0x1p126f) return sum;
        uint32_t bits = 0;
        UNROLLED(index, N)
            UNROLLED(offset, 4) bits |= __float_as_uint(values[index].data[offset]);
        if (bits << 1 == 0) return 0;
    }
    double sum = 0;
    UNROLLED(index, N)
        UNROLLED(offset, 4) {
            const double x = values[index].data[offset];
            sum = fma(x, x, sum);
        }
    return sum;
}
