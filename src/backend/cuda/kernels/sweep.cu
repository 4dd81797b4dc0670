// Expressions, thin products and sums. A block takes a range of the rows through all the instructions of its pass.

#include "expression.cuh"
#include "generated_thin_loops.cuh"
#include "product.cuh"

template <typename T> __noinline__ void add_partial_sums(const Instruction &instruction, Range range) {
    constexpr int COUNT = 4, BATCH = 32 / sizeof(T);
    const MatrixView *views = get_context().views + instruction.operands;
    T *total = views[0].as<T>().start;
    const T *partials = views[1].as<T>().start;
    const int64_t len = instruction.rows, partial_count = instruction.depth;
    if (len == 1 && range.first < range.end) {
        double sum = 0;
        for (int64_t index = threadIdx.x; index < partial_count; index += THREADS) sum += partials[index];
        sum = block_sum(sum);
        if (threadIdx.x == 0) *total = T(sum);
        return;
    }
    for (int64_t first = range.first + threadIdx.x; first < range.end; first += COUNT * THREADS) {
        T sums[COUNT] = {};
        for (int64_t batch = 0; batch < partial_count; batch += BATCH) {
            T terms[BATCH][COUNT];
            UNROLLED(partial, BATCH)
                UNROLLED(index, COUNT) {
                    const bool is_inside = batch + partial < partial_count && first + index * int(THREADS) < range.end;
                    terms[partial][index] = is_inside ? partials[(batch + partial) * len + first + index * THREADS] : 0;
                }
            UNROLLED(partial, BATCH)
                UNROLLED(index, COUNT) sums[index] += terms[partial][index];
        }
        UNROLLED(index, COUNT)
            if (first + index * int(THREADS) < range.end) total[first + index * THREADS] = sums[index];
    }
}

__noinline__ void rank_keys(const Instruction &instruction, Range range) {
    const MatrixView *views = get_context().views + instruction.operands;
    for (int64_t index = range.first + threadIdx.x; index < range.end; index += THREADS)
        views[0].as<int64_t>().start[index] = compute_rank(views[1].as<double>().start, instruction.rows, index);
}

__noinline__ void permute_columns(const Instruction &instruction, Range range) {
    const MatrixView *views = get_context().views + instruction.operands;
    const int64_t *ranks = views[2].as<int64_t>().start;
    for (int64_t row = range.first + get_warp(); row < range.end; row += WARPS)
        for (int64_t column = get_lane(); column < instruction.columns; column += WARP)
            views[0].store(row, ranks[column], views[1].load<double>(row, column));
}

// The range counts elements. A skipped step must write zeros for a caller that adds the delta to its weights.
__noinline__ void clear_delta(Range range) {
    const BlockContext &block_context = get_context().block_context;
    if (!block_context.entry->delta) return;
    const TensorLayout &layout = block_context.parameter->weights;
    const MatrixView delta = block_context.get_matrix(block_context.entry->delta, layout.dtype, layout, false);
    const int64_t column_count = block_context.parameter->shape[1];
    for (int64_t index = range.first + threadIdx.x; index < range.end; index += THREADS)
        delta.store(index / column_count, index % column_count, 0.0);
}

template <typename T> inline void run_instruction(const Instruction &instruction) {
    const int64_t first = get_context().block_context.task * instruction.task_len;
    const int64_t len = instruction.opcode == Opcode::PartialMatMul ? instruction.depth : instruction.rows;
    const Range range = {first, get_min(first + instruction.task_len, len)};
    switch (instruction.opcode) {
    case Opcode::Uniforms: return evaluate_uniforms(instruction);
    case Opcode::MatMul:
    case Opcode::PartialMatMul: return multiply<T>(instruction, range);
    case Opcode::AddPartialSums: return add_partial_sums<T>(instruction, range);
    case Opcode::Rank: return rank_keys(instruction, range);
    case Opcode::Permute: return permute_columns(instruction, range);
    case Opcode::Loop: return dispatch_thin_loop(instruction, range);
    case Opcode::Clear: return clear_delta(range);
    default: return dispatch_expression<T>(instruction, range);
    }
}

KERNEL(sweep, Launch, launch, 2) {
    BlockContext block_context;
    if (!block_context.locate_job(launch)) return;
    load_context(block_context);
    const uint32_t instruction_count = block_context.descriptor->instruction_count;
    for (uint32_t index = 0; index < instruction_count; index++) {
        __syncthreads();
        const Instruction &instruction = get_context().instructions[index];
        if (instruction.dtype == Dtype::F64) run_instruction<double>(instruction);
        else run_instruction<float>(instruction);
    }
}
