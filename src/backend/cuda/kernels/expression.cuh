// Evaluates elementwise expressions with an accumulator machine.
//
// A thread applies each instruction to ROWS × COLUMNS elements in its registers. With 32 elements the cost of decoding
// is small beside that of the memory traffic.
#pragma once

#include "codes.cuh"
#include "element_group.cuh"
#include "sweep_context.cuh"

template <typename T, int ROWS, int COLUMNS> struct Evaluator {
    using Values = Vec<T, COLUMNS>[ROWS];
    using Group = ElementGroup<COLUMNS>;
    static constexpr bool IS_VECTORIZED = COLUMNS == 4;

    template <typename Visit> static void visit_elements(Visit visit) {
        UNROLLED(row, ROWS)
            UNROLLED(column, COLUMNS) visit(row, column);
    }

    static void load(Values &values, const MatrixView &view, const Group &group) {
        if constexpr (!IS_VECTORIZED) {
            const auto read = [&](auto get_element) {
                UNROLLED(row, ROWS)
                    values[row].data[0] = group(row).count ? T(get_element(group(row).row, group.column)) : 0;
            };
            const bool is_plain = view.start && !view.row_axes;
            if (is_plain && view.dtype == Dtype::F32) read(view.as<float>());
            else if (is_plain && view.dtype == Dtype::F64) read(view.as<double>());
            else read([&](int64_t row, int64_t column) { return view.load<T>(row, column); });
        } else {
            load_group(values, view, group);
        }
    }

    static void store(const Values &values, const MatrixView &view, const Group &group) {
        if constexpr (!IS_VECTORIZED) {
            const auto write = [&](auto matrix) {
                UNROLLED(row, ROWS)
                    if (group(row).count) matrix(group(row).row, group.column) = values[row].data[0];
            };
            if (view.dtype == Dtype::F32) write(view.as<float>());
            else if (view.dtype == Dtype::F64) write(view.as<double>());
            else
                UNROLLED(row, ROWS)
                    if (group(row).count) view.store(group(row).row, group.column, values[row].data[0]);
        } else {
            store_group(values, view, group);
        }
    }

    // Applies `values` as the update of the weights, and returns its sum of squares.
    static T apply_update(const Values &values, const Group &group) {
        const Destination &destination = get_context().destination;
        Vec4<T> weights[ROWS], update[ROWS] = {};
        visit_elements([&](int row, int column) { update[row].data[column] = values[row].data[column]; });
        if constexpr (IS_VECTORIZED) {
            if (destination.is_vectorizable() && group.has_whole_vectors) {
                destination.weights.load<Access::Vector>(weights, group);
                return destination.apply_update<Access::Vector>(weights, update, group);
            }
        }
        destination.weights.load<Access::Scalar>(weights, group);
        return destination.apply_update<Access::Scalar>(weights, update, group);
    }

    static CodeMatrix get_codes(const ExprInstruction &instruction, int step_offset) {
        const SweepContext &context = get_context();
        return {context.block_context, context.views[instruction.index], uint32_t(instruction.constant), step_offset};
    }

    static T get_scalar(const ExprInstruction &instruction) {
        const SweepContext &context = get_context();
        return T(instruction.source == Source::Uniform ? context.uniforms[instruction.index]
                 : instruction.source == Source::Input ? context.inputs[instruction.index]
                                                       : instruction.constant);
    }

    // Runs the common instructions whose operand is a scalar, without a copy of it for each element. Returns false for
    // the others.
    static bool apply_scalar(Values &result, const ExprInstruction &instruction) {
        const T y = get_scalar(instruction);
        const auto apply = [&](auto operation) {
            visit_elements([&](int row, int column) { result[row].data[column] = operation(result[row].data[column]); });
            return true;
        };
        switch (instruction.opcode) {
        case ExprOpcode::Add: return apply([=](T x) { return x + y; });
        case ExprOpcode::Mul: return apply([=](T x) { return x * y; });
        case ExprOpcode::Min: return apply([=](T x) { return fmin(x, y); });
        case ExprOpcode::Max: return apply([=](T x) { return fmax(x, y); });
        case ExprOpcode::Square: return apply([](T x) { return square(x); });
        default: return false;
        }
    }

    // Prefetches what `instruction` reads from memory for `group`, so that its loads do not wait one after another.
    static void prefetch(const Instruction &instruction, const Group &group) {
        if constexpr (IS_VECTORIZED) {
            const SweepContext &context = get_context();
            // The operands that it has read or stored, by their index modulo 64.
            uint64_t visited = 0;
#pragma unroll 1
            for (uint32_t position = instruction.code[0]; position < instruction.code[1]; position++) {
                const ExprInstruction &access = context.expr_instructions[position];
                const uint64_t bit = uint64_t(1) << access.index % 64;
                const bool is_operand = access.source == Source::Operand;
                if (access.source == Source::Gradient || (is_operand && !(visited & bit)))
                    prefetch_group<ROWS>(is_operand ? context.views[access.index] : context.gradient, group);
                if (is_operand || access.opcode == ExprOpcode::Store) visited |= bit;
            }
            if (instruction.opcode == Opcode::ApplyUpdate) prefetch_group<ROWS>(context.destination.weights, group);
        }
    }

    // Runs the instructions from `first` to `end`, and leaves the last result in `result`.
    static void evaluate(Values &result, uint32_t first, uint32_t end, const Group &group, int64_t column_count) {
        SweepContext &context = get_context();
        Values stack[IS_VECTORIZED ? VECTOR_STACK_DEPTH : MAX_STACK_DEPTH];
        int depth = 0;
        visit_elements([&](int row, int column) { result[row].data[column] = 0; });
#pragma unroll 1
        for (uint32_t position = first; position < end; position++) {
            const ExprInstruction instruction = context.expr_instructions[position];
            const Source source = instruction.source;
            if (IS_VECTORIZED && source <= Source::Uniform && apply_scalar(result, instruction)) continue;
            Values operand;
            const auto fill = [&](auto get_value) {
                visit_elements([&](int row, int column) { operand[row].data[column] = get_value(row, column); });
            };
            const auto apply = [&](auto operation) {
                visit_elements([&](int row, int column) {
                    result[row].data[column] = operation(result[row].data[column], operand[row].data[column]);
                });
            };

            if (source == Source::Operand || source == Source::Gradient || source == Source::Weights) {
                load(operand,
                     source == Source::Operand    ? context.views[instruction.index]
                     : source == Source::Gradient ? context.gradient
                                                  : context.destination.weights,
                     group);
            } else if (source == Source::Codes) {
                const CodeMatrix codes = get_codes(instruction, -1);
                UNROLLED(row, ROWS) codes.decode(operand[row], codes.fetch(group(row)), group(row));
            } else if (source == Source::Stack) {
                depth--;
                fill([&](int row, int column) { return stack[depth][row].data[column]; });
            } else if (!IS_VECTORIZED && (source == Source::Gaussian || source == Source::FreshGaussian)) {
                const uint64_t key =
                    context.block_context.get_random_key(instruction.index, source == Source::FreshGaussian);
                const int64_t row_offset = int64_t(instruction.constant);
                fill([&](int row, int) {
                    return sample_gaussian(key, uint32_t((row_offset + group(row).row) * column_count + group.column));
                });
            } else {
                const T scalar = get_scalar(instruction);
                fill([=](int, int) { return scalar; });
            }

            switch (instruction.opcode) {
            case ExprOpcode::Push:
                visit_elements([&](int row, int column) { stack[depth][row].data[column] = result[row].data[column]; });
                depth++;
                [[fallthrough]];
            case ExprOpcode::Set: apply([](T, T y) { return y; }); break;
            case ExprOpcode::Add: apply([](T x, T y) { return x + y; }); break;
            case ExprOpcode::Sub: apply([](T x, T y) { return x - y; }); break;
            case ExprOpcode::ReverseSub: apply([](T x, T y) { return y - x; }); break;
            case ExprOpcode::Mul: apply([](T x, T y) { return x * y; }); break;
            case ExprOpcode::Div: apply([](T x, T y) { return x / y; }); break;
            case ExprOpcode::ReverseDiv: apply([](T x, T y) { return y / x; }); break;
            case ExprOpcode::Min: apply([](T x, T y) { return fmin(x, y); }); break;
            case ExprOpcode::Max: apply([](T x, T y) { return fmax(x, y); }); break;
            case ExprOpcode::Abs: apply([](T x, T) { return fabs(x); }); break;
            case ExprOpcode::Square: apply([](T x, T) { return square(x); }); break;
            case ExprOpcode::Sqrt: apply([](T x, T) { return sqrt(x); }); break;
            case ExprOpcode::IsPositive: apply([](T x, T) { return heaviside(x); }); break;
            case ExprOpcode::Flush: apply([](T x, T) { return flush(x); }); break;
            case ExprOpcode::Store: store(result, context.views[instruction.index], group); break;
            case ExprOpcode::Encode:
                if constexpr (IS_VECTORIZED) {
                    const CodeMatrix codes = get_codes(instruction, 0);
                    UNROLLED(row, ROWS) codes.encode(result[row], group(row));
                }
                break;
            case ExprOpcode::Pow:
                if constexpr (!IS_VECTORIZED) apply([](T x, T y) { return T(power(x, y)); });
                break;
            case ExprOpcode::ReversePow:
                if constexpr (!IS_VECTORIZED) apply([](T x, T y) { return T(power(y, x)); });
                break;
            }
        }
    }
};

// Each of the first `instruction.rows` instructions has the index at which one uniform's code starts, and the next one
// has its end. Consecutive uniforms go to different warps, since their code diverges.
__noinline__ void evaluate_uniforms(const Instruction &instruction) {
    SweepContext &context = get_context();
    const int uniform = get_lane() * WARPS + get_warp();
    if (uniform >= instruction.rows) return;
    const ExprInstruction *bounds = context.expr_instructions + instruction.code[0] + uniform;
    Vec<double, 1> result[1];
    Evaluator<double, 1, 1>::evaluate(result, bounds[0].index, bounds[1].index, {0, 0, 0, 1, 1, false}, 1);
    context.uniforms[uniform] = result[0].data[0];
}

// Sums the threads' sums of the `lane_count` × COLUMNS columns from `left` on.
template <int COLUMNS>
inline void store_column_sums(const Instruction &instruction, const double (&sums)[COLUMNS], int64_t left,
                              int lane_count) {
    SweepContext &context = get_context();
    UNROLLED(column, COLUMNS) context.partial_sums[threadIdx.x].data[column] = sums[column];
    __syncthreads();
    if (int(threadIdx.x) < lane_count * COLUMNS && left + threadIdx.x < instruction.columns) {
        double sum = 0;
        for (int thread = threadIdx.x / COLUMNS; thread < int(THREADS); thread += lane_count)
            sum += context.partial_sums[thread].data[threadIdx.x % COLUMNS];
        context.views[instruction.operands]
            .as<double>()
            .start[context.block_context.task * instruction.columns + left + threadIdx.x] = sum;
    }
    __syncthreads();
}

// Evaluates the rows in `range`. Neighbouring threads take neighbouring columns.
template <typename T, int ROWS, int COLUMNS>
__noinline__ void run_expression(const Instruction &instruction, Range range) {
    using Machine = Evaluator<T, ROWS, COLUMNS>;
    SweepContext &context = get_context();
    const Opcode opcode = instruction.opcode;
    // A row's sum is taken within one warp.
    const int lane_count = round_up_to_power_of_two(div_ceil<int64_t>(instruction.columns, COLUMNS),
                                                    opcode == Opcode::RowAndColumnSums ? WARP : THREADS);
    const int lane = threadIdx.x & (lane_count - 1), own_row = threadIdx.x / lane_count,
              row_step = THREADS / lane_count;
    const int warp_row = get_warp() * WARP / lane_count;

    const auto get_group = [&](int64_t top, int64_t left) {
        ElementGroup<COLUMNS> group;
        group.first_row = top + own_row, group.column = left + lane * COLUMNS, group.row_step = row_step;
        const int remaining_rows = int(get_min<int64_t>(range.end - group.first_row, ROWS * row_step));
        group.row_count = div_ceil(remaining_rows, row_step);
        group.column_count = int(get_max<int64_t>(get_min<int64_t>(instruction.columns - group.column, COLUMNS), 0));
        group.has_whole_vectors = instruction.columns % 4 == 0;
        return group;
    };

    Machine::prefetch(instruction, get_group(range.first, 0));
    double total = 0;
    for (int64_t left = 0; left < instruction.columns; left += lane_count * COLUMNS) {
        double column_sums[COLUMNS] = {};
        for (int64_t top = range.first; top + warp_row < range.end; top += ROWS * row_step) {
            const bool is_last_in_column = top + ROWS * row_step >= range.end;
            const int64_t next_left = is_last_in_column ? left + lane_count * COLUMNS : left;
            if (next_left < instruction.columns)
                Machine::prefetch(instruction, get_group(is_last_in_column ? range.first : top + ROWS * row_step, next_left));
            const ElementGroup<COLUMNS> group = get_group(top, left);
            typename Machine::Values result;
            Machine::evaluate(result, instruction.code[0], instruction.code[1], group, instruction.columns);
            if (opcode == Opcode::Evaluate) continue;
            if (opcode == Opcode::ApplyUpdate) {
                total += Machine::apply_update(result, group);
                continue;
            }

            Machine::visit_elements([&](int row, int column) {
                if (column >= group(row).count) result[row].data[column] = 0;
            });
            UNROLLED(column, COLUMNS) {
                T sum = 0;
                UNROLLED(row, ROWS) sum += result[row].data[column];
                column_sums[column] += sum;
            }
            if (opcode != Opcode::RowAndColumnSums || !context.views[instruction.operands + 1].start) continue;
            double *row_sums = context.views[instruction.operands + 1].as<double>().start;
            UNROLLED(row, ROWS) {
                T sum = 0;
                UNROLLED(column, COLUMNS) sum += result[row].data[column];
                sum = sum_lanes(sum, lane_count);
                if (lane == 0 && row < group.row_count)
                    row_sums[group(row).row] = left ? row_sums[group(row).row] + sum : sum;
            }
        }
        if (opcode == Opcode::RowAndColumnSums) store_column_sums(instruction, column_sums, left, lane_count);
        else
            UNROLLED(column, COLUMNS) total += column_sums[column];
    }
    if (opcode == Opcode::ApplyUpdate || opcode == Opcode::ReduceSum) {
        total = block_sum(total);
        if (threadIdx.x == 0)
            context.views[instruction.operands].as<double>().start[context.block_context.task] = total;
    }
}

__noinline__ void load_tensors(const Instruction &instruction) {
    SweepContext &context = get_context();
    if (threadIdx.x == 0) context.gradient = context.block_context.get_gradient(false);
    if (threadIdx.x == WARP)
        context.destination =
            Destination(context.block_context, false, instruction.scalar * context.inputs[int(Input::WeightDecay)]);
    __syncthreads();
}

template <typename T> inline void dispatch_expression(const Instruction &instruction, Range range) {
    if (instruction.uses_tensors) load_tensors(instruction);
    if (instruction.width == Width::Vector) run_expression<T, 32 / sizeof(T), 4>(instruction, range);
    else if (instruction.width == Width::Element) run_expression<T, 1, 1>(instruction, range);
    else run_expression<T, 4, 1>(instruction, range);
}
