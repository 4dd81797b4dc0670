// Packs and unpacks the IR's `Codes`, with the CPU backend's dither.
#pragma once

#include "block_context.cuh"

// One matrix's codes. A thread accesses up to four consecutive ones, which share a 32-bit word.
struct CodeMatrix {
    uint32_t *words;
    int64_t row_stride;
    uint32_t bit_count, key, first_index, column_count;

    // `step_offset` is −1 for the codes that the previous step wrote.
    CodeMatrix(const BlockContext &block_context, const MatrixView &view, uint32_t bit_count, int step_offset)
        : words(in_global(reinterpret_cast<uint32_t *>(view.start))), row_stride(2 * view.row_stride),
          bit_count(bit_count) {
        const ParamDescriptor &parameter = *block_context.parameter;
        key = uint32_t(mix(mix(0, block_context.get_global_index()), in_global(parameter.status)->step + step_offset));
        column_count = uint32_t(parameter.global_columns);
        first_index = uint32_t(parameter.first_weight);
    }

    float get_dither(Span span, int offset) const {
        return sample_uniform(key, first_index + uint32_t(span.row) * column_count + uint32_t(span.column) + offset);
    }

    uint32_t *get_word(Span span) const { return words + span.row * row_stride + uint64_t(span.column) * bit_count / 32; }

    uint32_t fetch(Span span) const { return span.count ? *get_word(span) : 0; }

    template <typename T, int N> void decode(Vec<T, N> &values, uint32_t word, Span span) const {
        const uint32_t bits = word >> uint32_t(span.column) * bit_count % 32;
        const float shift = 1.f - float(1 << (bit_count - 1));
        UNROLLED(offset, N) {
            const uint32_t code = bits >> offset * bit_count & ((1 << bit_count) - 1);
            values.data[offset] = T(float(code) + shift - get_dither(span, offset));
        }
    }

    template <typename T> void encode(const Vec4<T> &values, Span span) const {
        if (!span.count) return;
        const float shift = float(1 << (bit_count - 1)) - 0.5f, max_code = float((1 << bit_count) - 1);
        uint32_t bits = 0;
        UNROLLED(offset, 4) {
            const float level = float(values.data[offset]) + (shift + get_dither(span, offset));
            if (offset < span.count) bits |= uint32_t(fmin(fmax(level, 0.f), max_code)) << offset * bit_count;
        }
        if (bit_count == 8) *get_word(span) = bits;
        else reinterpret_cast<uint16_t *>(get_word(span))[span.column / 4 % 2] = uint16_t(bits);
    }
};
