// A sweep's thin products, with the accuracy of their dtype. A warp takes 32×32 elements of the result at a time.
#pragma once

#include "sweep_context.cuh"
#include "fragment.cuh"

// The task's range is of the product's rows or, for a partial product, of its inner index.
template <typename T, bool LEFT_BY_INNER, bool RIGHT_BY_INNER>
__noinline__ void multiply_tiles(const Instruction &instruction, Range range) {
    constexpr int SIDE = FRAGMENT_WIDTH;
    SweepContext &context = get_context();
    const MatrixView *views = context.views + instruction.operands;
    const bool is_partial = instruction.opcode == Opcode::PartialMatMul;
    const int first_row = is_partial ? 0 : int(range.first), end_row = int(is_partial ? instruction.rows : range.end);
    const int first_inner = is_partial ? int(range.first) : 0,
              end_inner = int(is_partial ? range.end : instruction.depth);
    const int column_count = int(instruction.columns), tiles_per_row = div_ceil(column_count, SIDE);
    const int tile_count = div_ceil(get_max(end_row - first_row, 0), SIDE) * tiles_per_row;
    // With few tiles and a long sum, the warps share each tile and divide its inner index.
    const bool shares_tiles = tile_count < WARPS / 2 && end_inner - first_inner > 4 * FRAGMENT_DEPTH;

    const auto store = [&](int row, int column, Vec4<T> sums) {
        if (row >= end_row) return;
        Vec4<T> base = {};
        if (views[3].start)
            base = ProductTarget<T>(views[3].as<T>().start, views[3].row_stride, column_count).load(row, column);
        UNROLLED(offset, 4) sums.data[offset] = fma(T(instruction.scalar), sums.data[offset], base.data[offset]);
        T *start =
            views[0].as<T>().start + (is_partial ? context.block_context.task * instruction.rows * column_count : 0);
        ProductTarget<T>(start, views[0].row_stride, column_count).store(row, column, sums);
    };

    for (int tile = shares_tiles ? 0 : get_warp(); tile < tile_count; tile += shares_tiles ? 1 : WARPS) {
        const int own_row = first_row + tile / tiles_per_row * SIDE + get_left_offset<4>();
        const int left_edge = tile % tiles_per_row * SIDE;
        const FragmentSource<T, LEFT_BY_INNER> left_source(views[1].as<T>(), end_row, end_inner);
        const FragmentSource<T, RIGHT_BY_INNER> right_source(views[2].as<T>().transpose(), column_count, end_inner);
        Accumulator<T, 4> sums = {};
#pragma unroll 1
        for (int inner = first_inner + (shares_tiles ? get_warp() * FRAGMENT_DEPTH : 0); inner < end_inner;
             inner += (shares_tiles ? WARPS : 1) * FRAGMENT_DEPTH) {
            Fragment<T, 4> left, right;
            left_source.load(left, own_row, inner);
            right_source.load(right, left_edge + get_right_offset(), inner);
            sums.template add_product<false>(left, right);
        }

        if (!shares_tiles) {
            UNROLLED(index, 8) {
                store(own_row + index / 2, left_edge + sums.get_column(index % 2),
                      sums.get_vector(index / 2, index % 2));
            }
            continue;
        }
        // Each round sums as many of a lane's eight vectors as the buffer holds, one in each warp.
        constexpr int PER_ROUND = sizeof(double) / sizeof(T);
        const auto buffer = reinterpret_cast<Vec4<T>(*)[THREADS]>(context.partial_sums);
        Vec4<T> total = {};
        UNROLLED(round, 8 / PER_ROUND) {
            UNROLLED(slot, PER_ROUND) {
                const int index = round * PER_ROUND + slot;
                buffer[slot][threadIdx.x] = sums.get_vector(index / 2, index % 2);
            }
            __syncthreads();
            if (get_warp() / PER_ROUND == round) {
                UNROLLED(warp, WARPS) {
                    const Vec4<T> partial_sum = buffer[get_warp() % PER_ROUND][warp * WARP + get_lane()];
                    UNROLLED(offset, 4) total.data[offset] += partial_sum.data[offset];
                }
            }
            __syncthreads();
        }
        store(own_row + get_warp() / 2, left_edge + sums.get_column(get_warp() % 2), total);
    }
}

template <typename T> inline void multiply(const Instruction &instruction, Range range) {
    const MatrixView *views = get_context().views + instruction.operands;
    const bool left_by_inner = views[1].column_stride == 1, right_by_inner = views[2].column_stride != 1;
    if (left_by_inner && right_by_inner) multiply_tiles<T, true, true>(instruction, range);
    else if (left_by_inner) multiply_tiles<T, true, false>(instruction, range);
    else if (right_by_inner) multiply_tiles<T, false, true>(instruction, range);
    else multiply_tiles<T, false, false>(instruction, range);
}
