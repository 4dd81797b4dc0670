// A generated loop over matrices of at most 32 columns, as an instruction of a sweep. A block's warps take neighbouring
// rows, so a lane can also compute the vectors that have an element for each of its rows.
#pragma once

#include "loop_inputs.cuh"
#include "loop_outputs.cuh"
#include "sweep_context.cuh"

struct ThinContext {
    static constexpr int STRIP_COUNT = 1;

    const BlockContext &block_context;
    const Instruction &instruction;
    const MatrixView *operands;
    Range range;

    template <typename T> T *get_elements(int position) const { return operands[position].as<T>().start; }
    double get_input(int index) const { return get_context().inputs[index]; }
    double get_constant(int index) const { return get_context().expr_instructions[instruction.code[0] + index].constant; }

    LoopTile get_tile() const {
        return {{int(block_context.task), 0}, {int(range.first), 0}, {int(range.end), int(instruction.columns)}};
    }
};

using ThinCursor = Cursor<16, ThinContext>;

// The product of the stream `left` and the square operand RIGHT, which it keeps in one of two buffers of shared memory.
template <typename Left, int RIGHT, int BUFFER> struct ThinProductInput : Stream {
    using Cache = Vec4<float>[PRODUCT_STEPS][4][WARP];
    static_assert((BUFFER + 1) * sizeof(Cache) <= sizeof(SweepContext::partial_sums) && 4 * PRODUCT_STEPS == WARPS);

    Left &left;
    Accumulator<float, 2> sums;

    static Cache &get_cache() { return reinterpret_cast<Cache *>(get_context().partial_sums)[BUFFER]; }

    ThinProductInput(const ThinCursor &cursor, Left &left) : left(left) {
        const Strided<float> right = cursor.context.operands[RIGHT].as<float>();
        const int step = get_warp() / 4, line = get_warp() % 4, column = get_right_offset() + line;
        Vec4<float> loaded;
        UNROLLED(k, 4) {
            const int row = step * FRAGMENT_DEPTH + get_inner_offset() + k;
            loaded.data[k] = get_max(row, column) < cursor.column_count ? right(row, column) : 0;
        }
        get_cache()[step][line][get_lane()] = loaded;
        __syncthreads();
    }

    void decode(const ThinCursor &) {
        sums = {};
        UNROLLED(step, PRODUCT_STEPS) {
            Fragment<float, 2> rows;
            Fragment<float, 4> right;
            UNROLLED(index, 8) rows.data[index / 4][index % 4] = left[index / 4 * 8 + step * 4 + index % 4];
            UNROLLED(line, 4) {
                const Vec4<float> cached = get_cache()[step][line][get_lane()];
                UNROLLED(k, 4) right.data[line][k] = cached.data[k];
            }
            sums.add_product<false>(rows, right);
        }
    }

    float operator[](int index) const { return sums.get_vector(index / 8, index / 4 % 2).data[index % 4]; }
};

// A vector with an element for each row.
template <typename T, int OPERAND> struct RowOutput : BufferedStream<T> {
    void commit(const ThinCursor &cursor) {
        // The other lanes of these rows may still have to read the old elements.
        __syncwarp();
        UNROLLED(row, 2)
            if (cursor.column == 0 && cursor.has_row(row))
                cursor.context.get_elements<T>(OPERAND)[cursor.row + row] = (*this)[8 * row];
    }
};

// Replaces each element by the sum of its row.
template <typename T> inline void sum_rows(const ThinCursor &cursor, T (&values)[16]) {
    UNROLLED(row, 2) {
        T sum = 0;
        UNROLLED(index, 8) sum += cursor.has_vector(index / 4) ? values[8 * row + index] : 0;
        sum = sum_lanes(sum, 4);
        UNROLLED(index, 8) values[8 * row + index] = sum;
    }
}

// `x` in the first column and 0 in the others, so that a sum counts each element of a vector once.
template <typename T> inline T keep_first_column(const ThinCursor &cursor, int index, T x) {
    return index % 8 == 0 && cursor.column == 0 ? x : 0;
}

template <typename Loop, Access ACCESS> __noinline__ void run_thin_loop_with(const Instruction &instruction, Range range) {
    const SweepContext &context = get_context();
    Loop::template run<ACCESS>(ThinContext{context.block_context, instruction, context.views + instruction.operands, range});
}

template <typename Loop> inline void run_thin_loop(const Instruction &instruction, Range range) {
    bool is_vectorizable = true;
    UNROLLED(position, int(MAX_LOOP_OPERANDS))
        if (Loop::STATE_MATRICES >> position & 1)
            is_vectorizable &= get_context().views[instruction.operands + position].is_vectorizable;
    if (is_vectorizable) run_thin_loop_with<Loop, Access::Vector>(instruction, range);
    else if constexpr (Loop::STATE_MATRICES != 0) run_thin_loop_with<Loop, Access::Scalar>(instruction, range);
}
