// The inputs of a sweep's instructions. A block copies its pass's tables to shared memory once, with all addresses
// resolved, since each instruction would otherwise wait on a chain of dependent loads.
#pragma once

#include "destination.cuh"

struct SweepContext {
    BlockContext block_context;
    Instruction instructions[MAX_INSTRUCTIONS];
    ExprInstruction expr_instructions[MAX_EXPR_INSTRUCTIONS];
    MatrixView views[MAX_OPERANDS];
    double inputs[sizeof(ParamStatus::inputs) / sizeof(double)];
    double uniforms[MAX_UNIFORMS];
    // These two are set only for an instruction that uses the caller's tensors.
    MatrixView gradient;
    Destination destination;
    // Four sums for each thread, between barriers.
    Vec4<double> partial_sums[THREADS];
};

inline SweepContext &get_context() {
    __shared__ SweepContext context;
    return context;
}

inline void load_context(const BlockContext &block_context) {
    SweepContext &context = get_context();
    const PassDescriptor &descriptor = *block_context.descriptor;
    for (uint32_t index = threadIdx.x; index < descriptor.operand_count; index += THREADS)
        context.views[index] = block_context.get_view(index);
    for (uint32_t index = threadIdx.x; index < descriptor.expr_instruction_count; index += THREADS)
        context.expr_instructions[index] = descriptor.expr_instructions[index];
    // From the other end of the block, so that the copies run in different warps.
    const uint32_t reversed = THREADS - 1 - threadIdx.x;
    if (reversed < descriptor.instruction_count) context.instructions[reversed] = descriptor.instructions[reversed];
    const uint32_t input = reversed - 3 * WARP;
    if (input < sizeof(context.inputs) / sizeof(double)) context.inputs[input] = block_context.get_input(Input(input));
    if (input == 0) context.block_context = block_context;
}

// The indices that a task takes of the side that its sweep divides.
struct Range {
    int64_t first, end;
};
