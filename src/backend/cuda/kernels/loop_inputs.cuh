// The streams that a generated loop reads. A number among the template arguments is the index of an operand.
#pragma once

#include "codes.cuh"
#include "loop.cuh"

// A dense matrix of f32, or of f16 as uint16_t.
template <typename Element, int OPERAND, Access ACCESS> struct MatrixInput : Stream {
    Vec<uint32_t, 2 * sizeof(Element)> words[2];

    template <typename At> void fetch(const At &cursor) {
        constexpr int WORD_COUNT = sizeof(Element);
        UNROLLED(index, 4) {
            if (index % 2 == 0) words[index / 2] = {};
            if (cursor(index).count == 0) continue;
            const Element *first = cursor.template locate<Element>(OPERAND, index);
            uint32_t *target = words[index / 2].data + index % 2 * WORD_COUNT;
            if constexpr (ACCESS == Access::Scalar) {
                UNROLLED(offset, 4) target[offset] = __float_as_uint(first[offset]);
            } else if constexpr (sizeof(Element) == 2 && At::VECTOR_STEP == 4) {
                if (index % 2 == 0) words[index / 2] = *reinterpret_cast<const Vec4<uint32_t> *>(first);
            } else {
                const auto loaded = *reinterpret_cast<const Vec<uint32_t, WORD_COUNT> *>(first);
                UNROLLED(word, WORD_COUNT) target[word] = loaded.data[word];
            }
        }
    }

    float operator[](int index) const {
        if constexpr (sizeof(Element) == 4) return __uint_as_float(words[index / 8].data[index % 8]);
        else return from_f16(uint16_t(words[index / 8].data[index % 8 / 2] >> index % 2 * 16));
    }
};

template <Access ACCESS> struct GradientInput : BufferedStream<float> {
    Packed<float> packed[4];

    template <typename At> void fetch(const At &cursor) { cursor.context.gradient.template fetch<ACCESS>(packed, cursor); }
    template <typename At> void decode(const At &cursor) { cursor.context.gradient.template decode<ACCESS>(values, packed); }
};

// A vector with an element for each row.
template <typename T, int OPERAND> struct RowInput : Stream {
    T values[2];

    template <typename At> void fetch(const At &cursor) {
        UNROLLED(index, 2)
            values[index] = cursor.has_row(index) ? cursor.context.template get_elements<T>(OPERAND)[cursor.row + index] : 0;
    }

    T operator[](int index) const { return values[index / 8]; }
};

// A vector with an element for each column.
template <typename T, int OPERAND> struct ColumnInput : Stream {
    T values[8];

    template <typename At> explicit ColumnInput(const At &cursor) {
        const T *vector = cursor.context.template get_elements<T>(OPERAND);
        UNROLLED(index, 8)
            values[index] = cursor.has_vector(index / 4) ? vector[cursor(index / 4).column + index % 4] : 0;
    }

    T operator[](int index) const { return values[index % 8]; }
};

// The codes that the previous step wrote.
template <int OPERAND> struct CodesInput : BufferedStream<float> {
    CodeMatrix codes;
    uint32_t words[4];

    template <typename Context>
    CodesInput(const Context &context, double bit_count)
        : codes(context.block_context, context.operands[OPERAND], uint32_t(bit_count), -1) {}

    template <typename At> void fetch(const At &cursor) { UNROLLED(index, 4) words[index] = codes.fetch(cursor(index)); }

    template <typename At> void decode(const At &cursor) {
        UNROLLED(index, 4) codes.decode(values[index], words[index], cursor(index));
    }
};

constexpr int PRODUCT_STEPS = RANK_CHUNK / FRAGMENT_DEPTH;
using FactorCache = Vec4<float>[PRODUCT_STEPS][4][THREADS];

inline FactorCache &get_factor_cache() {
    __shared__ FactorCache cache;
    return cache;
}

// The product of the operands LEFT and LEFT + 1, which have a row for each row and for each column of the matrix. Each
// thread keeps its part of the second in shared memory, so a loop can have only one.
template <bool TF32, int LEFT> struct ProductInput : Stream {
    FragmentSource<float, true> left_source;
    Fragment<float, 2> left[PRODUCT_STEPS];
    Accumulator<float, 2> sums;

    template <typename At> explicit ProductInput(const At &cursor) {
        const auto &context = cursor.context;
        const int depth = int(context.instruction.depth);
        left_source = {context.operands[LEFT].template as<float>(), cursor.tile.end[0], depth};
        const FragmentSource<float, true> right_source(context.operands[LEFT + 1].template as<float>(), cursor.tile.end[1], depth);
        // This order of the factor's rows gives each lane the columns that `cursor` has.
        const int offset = At::VECTOR_STEP == 4 ? get_left_offset<4>() : get_right_offset();
        UNROLLED(step, PRODUCT_STEPS) {
            Fragment<float, 4> right;
            right_source.load(right, cursor.strip + offset, step * FRAGMENT_DEPTH);
            round_fragment<TF32>(right);
            UNROLLED(line, 4) {
                const float(&x)[4] = right.data[line];
                get_factor_cache()[step][line][threadIdx.x] = {x[0], x[1], x[2], x[3]};
            }
        }
    }

    template <typename At> void fetch(const At &cursor) {
        UNROLLED(step, PRODUCT_STEPS) left_source.load(left[step], cursor.row, step * FRAGMENT_DEPTH);
    }

    template <typename At> void decode(const At &) {
        sums = {};
        UNROLLED(step, PRODUCT_STEPS) {
            Fragment<float, 4> right;
            UNROLLED(line, 4) {
                const Vec4<float> cached = get_factor_cache()[step][line][threadIdx.x];
                UNROLLED(k, 4) right.data[line][k] = cached.data[k];
            }
            round_fragment<TF32>(left[step]);
            sums.template add_product<TF32>(left[step], right);
        }
    }

    float operator[](int index) const { return sums.get_vector(index / 8, index / 4 % 2).data[index % 4]; }
};
