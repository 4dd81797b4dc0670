// The outputs of a step: the weights and their copy, or a buffer for the delta.
#pragma once

#include "block_context.cuh"

struct Destination {
    MatrixView weights, target, low_precision_weights;
    RoundingNoise noise;
    double weight_factor, update_factor;
    bool is_in_place;

    Destination() = default;

    // The weights shrink by the fraction lr · `decay`.
    Destination(const BlockContext &block_context, bool is_transposed, double decay, double lr_scale = 1)
        : is_in_place(!block_context.entry->delta) {
        const TensorLayout &layout = block_context.parameter->weights;
        weights = block_context.get_matrix(block_context.entry->weights, layout.dtype, layout, is_transposed);
        target = is_in_place
                     ? weights
                     : block_context.get_matrix(block_context.entry->delta, layout.dtype, layout, is_transposed);
        const TensorLayout &copy = block_context.parameter->copy;
        low_precision_weights =
            block_context.get_matrix(block_context.entry->low_precision_weights, copy.dtype, copy, is_transposed);
        const uint64_t key = block_context.get_random_key(0, true);
        const uint32_t column_step = uint32_t(key) | 1,
                       row_step = column_step * uint32_t(block_context.parameter->global_columns);
        noise.origin = column_step * uint32_t(block_context.parameter->first_weight) + uint32_t(key >> 32);
        noise.row_step = is_transposed ? column_step : row_step;
        noise.column_step = is_transposed ? row_step : column_step;
        const double lr = block_context.get_input(Input::Lr) * lr_scale;
        weight_factor = is_in_place - lr * decay;
        update_factor = -lr;
    }

    bool is_vectorizable() const {
        return weights.is_vectorizable && target.is_vectorizable && low_precision_weights.is_vectorizable;
    }

    // Writes weight_factor · `values` + update_factor · `update`, and returns the update's sum of squares. `values`
    // holds the old weights, and is overwritten.
    template <Access ACCESS, typename T, int N, typename GetSpan>
    T apply_update(Vec4<T> (&values)[N], const Vec4<T> (&update)[N], GetSpan get_span) const {
        const T weight_scale = T(weight_factor), update_scale = T(update_factor);
        T squared_norm = 0;
        UNROLLED(index, N) {
            const int count = get_span(index).count;
            UNROLLED(offset, 4) {
                const T x = update[index].data[offset];
                values[index].data[offset] = fma(x, update_scale, values[index].data[offset] * weight_scale);
                if (offset < count) squared_norm = fma(x, x, squared_norm);
            }
        }
        target.store<ACCESS>(values, get_span, is_in_place ? &noise : nullptr);
        if (low_precision_weights.start) low_precision_weights.store<ACCESS>(values, get_span);
        return squared_norm;
    }
};
