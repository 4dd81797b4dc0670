// The streams that a generated loop writes. A number among the template arguments is the index of an operand, which for
// a sum has a partial sum for each tile.
#pragma once

#include "codes.cuh"
#include "destination.cuh"
#include "loop.cuh"

// A dense matrix of f32, or of f16 as uint16_t.
template <typename Element, int OPERAND, Access ACCESS> struct MatrixOutput : BufferedStream<float> {
    uint32_t pack(int index) { return to_f16_pair((*this)[index], (*this)[index + 1]); }

    template <typename At> void commit(const At &cursor) {
        Element *targets[4];
        UNROLLED(index, 4) targets[index] = cursor.template locate<Element>(OPERAND, index);
        UNROLLED(index, 4) {
            if (cursor(index).count == 0) continue;
            const int first = 4 * index;
            if constexpr (ACCESS == Access::Scalar) {
                UNROLLED(offset, 4) targets[index][offset] = values[index].data[offset];
            } else if constexpr (sizeof(Element) == 4) {
                store_vector(reinterpret_cast<Vec4<float> *>(targets[index]), values[index]);
            } else if constexpr (At::VECTOR_STEP == 4) {
                if (index % 2 == 0) store_words(targets[index], {pack(first), pack(first + 2), pack(first + 4), pack(first + 6)});
            } else {
                const uint32_t words[2] = {pack(first), pack(first + 2)};
                store_words(targets[index], words);
            }
        }
    }
};

template <int OPERAND> struct CodesOutput : BufferedStream<float> {
    CodeMatrix codes;

    template <typename Context>
    CodesOutput(const Context &context, double bit_count)
        : codes(context.block_context, context.operands[OPERAND], uint32_t(bit_count), 0) {}

    template <typename At> void commit(const At &cursor) { UNROLLED(index, 4) codes.encode(values[index], cursor(index)); }
};

// The sum of a vector, or 0 if it is outside the matrix.
template <typename T> inline T sum_vector(const Vec4<T> &x, Span span) {
    return span.count ? x.data[0] + x.data[1] + x.data[2] + x.data[3] : 0;
}

template <typename Context> inline void store_tile_sum(const Context &context, int operand, double own_sum) {
    const double sum = block_sum(own_sum);
    if (threadIdx.x == 0) context.template get_elements<double>(operand)[context.block_context.task] = sum;
}

template <typename T, int OPERAND> struct SumOutput : BufferedStream<T> {
    double total = 0;

    template <typename At> void commit(const At &cursor) {
        T sum = 0;
        UNROLLED(index, 4) sum += sum_vector(this->values[index], cursor(index));
        total += sum;
    }

    template <typename At> void finish(const At &cursor) { store_tile_sum(cursor.context, OPERAND, total); }
};

template <typename T> inline auto &get_strip_sums() {
    __shared__ T sums[WARPS][LOOP_TILE];
    return sums;
}

// The warps' sums meet in shared memory, so a loop can have only one of these.
template <typename T, int OPERAND> struct RowSumsOutput : BufferedStream<T> {
    template <typename At> void commit(const At &cursor) {
        UNROLLED(row, 2) {
            T sum = 0;
            UNROLLED(index, 2) sum += sum_vector(this->values[2 * row + index], cursor(2 * row + index));
            sum = sum_lanes(sum, 4);
            if (get_lane() % 4 == 0) get_strip_sums<T>()[get_warp()][cursor.row + row - cursor.tile.first[0]] = sum;
        }
    }

    template <typename At> void finish(const At &cursor) {
        __syncthreads();
        const int row = cursor.tile.first[0] + threadIdx.x;
        if (row >= cursor.tile.end[0]) return;
        double sum = 0;
        UNROLLED(warp, WARPS)
            if (cursor.strip + (warp - get_warp()) * FRAGMENT_WIDTH < cursor.tile.end[1])
                sum += get_strip_sums<T>()[warp][threadIdx.x];
        const auto &context = cursor.context;
        context.template get_elements<double>(OPERAND)[cursor.tile.index[1] * context.instruction.rows + row] = sum;
    }
};

inline auto &get_warp_sums() {
    __shared__ double sums[WARPS][FRAGMENT_WIDTH];
    return sums;
}

template <typename T, int OPERAND> struct ColumnSumsOutput : BufferedStream<T> {
    T sums[8] = {};

    template <typename At> void commit(const At &cursor) {
        UNROLLED(index, 16)
            if (cursor.has_row(index / 8)) sums[index % 8] += (*this)[index];
    }

    template <typename At> void finish(const At &cursor) {
        double *target = cursor.context.template get_elements<double>(OPERAND) + int64_t(cursor.tile.index[0]) * cursor.column_count;
        UNROLLED(index, 8) {
            double sum = sums[index];
            for (int distance = 4; distance < WARP; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
            const int column = cursor(index / 4).column + index % 4;
            if constexpr (At::STRIP_COUNT == 1) {
                if (get_lane() < 4) get_warp_sums()[get_warp()][column] = sum;
            } else {
                if (get_lane() < 4 && cursor.has_vector(index / 4)) target[column] = sum;
            }
        }
        if constexpr (At::STRIP_COUNT == 1) {
            __syncthreads();
            if (int(threadIdx.x) < cursor.column_count) {
                double sum = 0;
                UNROLLED(warp, WARPS) sum += get_warp_sums()[warp][threadIdx.x];
                target[threadIdx.x] = sum;
            }
            __syncthreads();
        }
    }
};

// Applies its values as the update of the weights. The operand is their sum of squares.
template <int OPERAND, Access ACCESS> struct UpdateOutput : BufferedStream<float> {
    Packed<float> packed[4];
    double squared_norm = 0;

    template <typename At> void fetch(const At &cursor) {
        cursor.context.destination.weights.template fetch<ACCESS>(packed, cursor);
    }

    template <typename At> void commit(const At &cursor) {
        const Destination &destination = cursor.context.destination;
        Vec4<float> weights[4];
        destination.weights.decode<ACCESS>(weights, packed);
        squared_norm += destination.apply_update<ACCESS>(weights, values, cursor);
    }

    template <typename At> void finish(const At &cursor) { store_tile_sum(cursor.context, OPERAND, squared_norm); }
};
