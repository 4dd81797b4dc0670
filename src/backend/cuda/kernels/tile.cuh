// The common structure of the passes over a full-size tensor. Each block takes one tile.
#pragma once

#include "destination.cuh"

// What every pass is constructed from.
struct PassInputs {
    static constexpr int MAX_OPERANDS = 10;

    Instruction instruction;
    MatrixView operands[MAX_OPERANDS];
    int column_counts[MAX_OPERANDS];
    MatrixView gradient;
    Destination destination;
    bool is_transposed;

    template <typename T> T *get_elements(int position) const {
        return reinterpret_cast<T *>(operands[position].start);
    }
};

// A block's tile, transposed if necessary so that its rows are contiguous in memory. A matrix's sides fit an int, which
// saves registers, but a tensor that is seen as one row needs an int64_t.
template <typename Index> struct Tile {
    // By side: its index among the tiles, its range, and the length of the matrix's side.
    Index index[2], first[2], end[2], len[2];

    Tile() = default;

    Tile(const BlockContext &block_context, const PassInputs &inputs, uint32_t tile_index) {
        const Instruction &instruction = inputs.instruction;
        const int64_t *shape = block_context.parameter->shape;
        const uint32_t tiles_per_row = uint32_t(get_max<int64_t>(div_ceil<int64_t>(shape[1], instruction.tile[1]), 1));
        UNROLLED(side, 2) {
            const int axis = side != inputs.is_transposed;
            index[side] = axis ? tile_index % tiles_per_row : tile_index / tiles_per_row;
            len[side] = Index(shape[axis]);
            first[side] = index[side] * Index(instruction.tile[axis]);
            end[side] = get_min<Index>(first[side] + instruction.tile[axis], len[side]);
        }
    }

    // The part of four elements from (row, column) on that is inside the tile.
    template <Access ACCESS> Span get_span(Index row, Index column) const {
        if (row >= end[0] || column >= end[1]) return {row, column, 0};
        return {row, column, ACCESS == Access::Vector ? 4 : int(get_min<Index>(end[1] - column, 4))};
    }

    bool is_vectorizable() const { return end[1] % 4 == 0; }
};

// Out of line, so that its calls do not affect the registers of the vectorized loop.
template <typename Pass> __noinline__ double run_scalar(const Pass &pass) {
    return pass.template run<Access::Scalar>();
}

// Different warps resolve the inputs, since each is a chain of dependent loads.
template <typename Pass> inline void load_inputs(PassInputs &inputs, const BlockContext &block_context) {
    const ParamDescriptor &parameter = *block_context.parameter;
    const bool is_transposed = (Pass::WRITES_WEIGHTS ? parameter.weights : parameter.gradient).column_major;
    if (threadIdx.x < block_context.descriptor->operand_count) {
        inputs.operands[threadIdx.x] = block_context.get_view(threadIdx.x);
        inputs.column_counts[threadIdx.x] = block_context.get_operand(threadIdx.x).columns;
    } else if (threadIdx.x == WARP) {
        inputs.instruction = *in_global(block_context.descriptor->instructions);
        inputs.is_transposed = is_transposed;
    } else if (threadIdx.x == 2 * WARP) {
        inputs.gradient = block_context.get_gradient(is_transposed);
    } else if (Pass::WRITES_WEIGHTS && threadIdx.x == 3 * WARP) {
        inputs.destination =
            Destination(block_context, is_transposed, Pass::DECAYS ? block_context.get_input(Input::WeightDecay) : 0);
    }
}

// One thread constructs the pass in shared memory, which leaves the registers to its loop. `run` returns each thread's
// part of the sum that is the first operand.
template <typename Pass> inline void run_pass(const Launch &launch) {
    __shared__ PassInputs inputs;
    __shared__ Pass pass;
    __shared__ double *partial_sum;
    BlockContext block_context;
    if (!block_context.locate_job(launch)) return;
    load_inputs<Pass>(inputs, block_context);
    __syncthreads();
    if (threadIdx.x == 0)
        pass = Pass(block_context, inputs), partial_sum = inputs.get_elements<double>(0) + block_context.task;
    __syncthreads();
    const double sum = block_sum(pass.is_vectorizable() ? pass.template run<Access::Vector>() : run_scalar(pass));
    if (threadIdx.x == 0) *partial_sum = sum;
}
