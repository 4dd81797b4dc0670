// The kernel of a generated loop over a wide matrix. A block's warps take neighbouring strips.
#pragma once

#include "loop_inputs.cuh"
#include "loop_outputs.cuh"

static_assert(LOOP_TILE == WARPS * FRAGMENT_WIDTH);

struct LoopContext {
    static constexpr int STRIP_COUNT = WARPS;

    BlockContext block_context;
    Instruction instruction;
    MatrixView operands[MAX_LOOP_OPERANDS];
    double constants[MAX_LOOP_OPERANDS];
    MatrixView gradient;
    Destination destination;

    template <typename T> T *get_elements(int position) const { return operands[position].as<T>().start; }
    double get_input(int index) const { return block_context.get_input(Input(index)); }
    double get_constant(int index) const { return constants[index]; }

    LoopTile get_tile() const {
        const int lens[2] = {int(instruction.rows), int(instruction.columns)};
        const int tiles_per_row = div_ceil<int>(lens[1], instruction.tile[1]);
        LoopTile tile;
        tile.index[0] = block_context.task / tiles_per_row, tile.index[1] = block_context.task % tiles_per_row;
        UNROLLED(side, 2) {
            tile.first[side] = tile.index[side] * instruction.tile[side];
            tile.end[side] = get_min<int>(tile.first[side] + instruction.tile[side], lens[side]);
        }
        return tile;
    }
};

template <typename Loop> __noinline__ void run_scalar_loop(const LoopContext &context) {
    Loop::template run<Access::Scalar>(context);
}

template <typename Loop> inline void run_loop(const Launch &launch) {
    __shared__ LoopContext context;
    BlockContext block_context;
    if (!block_context.locate_job(launch)) return;
    // Different warps resolve the inputs, since each is a chain of dependent loads.
    const PassDescriptor &descriptor = *block_context.descriptor;
    const Instruction &instruction = *in_global(descriptor.instructions);
    const uint32_t lane = get_lane();
    bool is_vectorizable = true;
    if (get_warp() == 0 && lane < descriptor.operand_count) {
        context.operands[lane] = block_context.get_view(lane);
        is_vectorizable = !(Loop::STATE_MATRICES >> lane & 1) || context.operands[lane].is_vectorizable;
    } else if (get_warp() == 1 && lane < descriptor.expr_instruction_count) {
        context.constants[lane] = descriptor.expr_instructions[lane].constant;
    } else if (threadIdx.x == 2 * WARP) {
        context.block_context = block_context, context.instruction = instruction;
    } else if (Loop::READS_GRADIENT && threadIdx.x == 3 * WARP) {
        context.gradient = block_context.get_gradient(false);
        is_vectorizable = context.gradient.is_vectorizable;
    } else if (Loop::WRITES_WEIGHTS && threadIdx.x == 4 * WARP) {
        const double decay = instruction.scalar * block_context.get_input(Input::WeightDecay);
        context.destination = Destination(block_context, false, decay);
        is_vectorizable = context.destination.is_vectorizable();
    }
    is_vectorizable = !__syncthreads_or(!is_vectorizable);
    if constexpr (Loop::READS_GRADIENT || Loop::WRITES_WEIGHTS || Loop::STATE_MATRICES != 0) {
        if (!is_vectorizable) return run_scalar_loop<Loop>(context);
    }
    Loop::template run<Access::Vector>(context);
}
