// The passes that update moments and weights together, element by element.

#include "tile.cuh"

template <typename T> struct Adam {
    static constexpr int MOMENTS = 2;
    static constexpr bool DECAYS = true;
    // The gradient weights are 1 − β₁ and 1 − β₂.
    T gradient_weights[2], beta2, eps, correction;

    Adam() = default;

    Adam(const BlockContext &block_context, const Instruction &) {
        const double betas[2] = {block_context.get_input(Input::Beta1), block_context.get_input(Input::Beta2)};
        // Both bias corrections go into two scalars, which leaves one root and one division.
        const double root_bias2 = sqrt(1 - power(betas[1], block_context.get_input(Input::Step)));
        gradient_weights[0] = T(1 - betas[0]), gradient_weights[1] = T(1 - betas[1]), beta2 = T(betas[1]);
        eps = fmax(T(block_context.get_input(Input::Eps) * root_bias2), T(sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022));
        correction = T(root_bias2 / (1 - power(betas[0], block_context.get_input(Input::Step))));
    }

    // Updates one element's moments, and returns the direction of the step.
    T update_moments(T &mean, T &variance, T gradient, T) const {
        mean = fma(gradient - mean, gradient_weights[0], mean);
        variance = fma(gradient * gradient_weights[1], gradient, variance * beta2);
        return mean * correction / (sqrt(variance) + eps);
    }
};

template <typename T> struct Momentum {
    static constexpr int MOMENTS = 1;
    // The decay goes into the gradient instead.
    static constexpr bool DECAYS = false;
    T limit, coupled_decay, beta, gradient_weight;
    bool nesterov;

    Momentum() = default;

    Momentum(const BlockContext &block_context, const Instruction &instruction)
        : limit(T(instruction.scalar)), coupled_decay(T(block_context.get_input(Input::WeightDecay))),
          beta(T(block_context.get_input(Input::Beta1))), nesterov(instruction.opcode == Opcode::Nesterov) {
        const bool undamped = block_context.parameter->status->step == 1 || block_context.get_input(Input::Beta1) == 0;
        gradient_weight = T(undamped ? 1 : 1 - block_context.get_input(Input(instruction.depth)));
    }

    T update_moments(T &velocity, T &, T gradient, T weight) const {
        gradient = fma(weight, coupled_decay, gradient);
        velocity = clamp_abs(fma(gradient, gradient_weight, velocity * beta), limit);
        return nesterov ? fma(velocity, beta, gradient) : velocity;
    }
};

template <typename T, template <typename> typename Rule> struct Fused {
    static constexpr int MOMENTS = Rule<T>::MOMENTS;
    static constexpr bool WRITES_WEIGHTS = true, DECAYS = Rule<T>::DECAYS;

    Rule<T> rule;
    MatrixView gradient, moments[MOMENTS];
    Destination destination;
    Tile<int64_t> tile;
    T multiplier, limit;

    Fused() = default;

    Fused(const BlockContext &block_context, const PassInputs &inputs)
        : rule(block_context, inputs.instruction), gradient(inputs.gradient), destination(inputs.destination),
          tile(block_context, inputs, block_context.task), multiplier(T(block_context.get_input(Input::Multiplier))),
          limit(T(inputs.instruction.scalar)) {
        UNROLLED(moment, MOMENTS)
            moments[moment] = MatrixView(inputs.operands[1 + moment].start, inputs.instruction.dtype, 0, 1);
    }

    bool is_vectorizable() const {
        return tile.is_vectorizable() && gradient.is_vectorizable && destination.is_vectorizable() &&
               moments[0].is_vectorizable && moments[MOMENTS - 1].is_vectorizable;
    }

    template <Access ACCESS> double run() const {
        constexpr int COUNT = 8 / sizeof(T);
        T squared_norm = 0;
        for (int64_t first = tile.first[1] + 4 * threadIdx.x; first < tile.end[1]; first += COUNT * 4 * THREADS) {
            const auto get_span = [&](int index) { return tile.get_span<ACCESS>(0, first + index * 4 * THREADS); };
            Packed<T> packed_gradient[COUNT], packed_weights[COUNT], packed_moments[MOMENTS][COUNT];
            gradient.fetch<ACCESS>(packed_gradient, get_span);
            destination.weights.fetch<ACCESS>(packed_weights, get_span);
            UNROLLED(moment, MOMENTS)
                get_moment<ACCESS>(moment).template fetch<ACCESS>(packed_moments[moment], get_span);

            Vec4<T> update[COUNT], weights[COUNT], state[MOMENTS][COUNT];
            gradient.decode<ACCESS>(update, packed_gradient);
            destination.weights.decode<ACCESS>(weights, packed_weights);
            UNROLLED(moment, MOMENTS)
                get_moment<ACCESS>(moment).template decode<ACCESS>(state[moment], packed_moments[moment]);
            UNROLLED(index, COUNT)
                UNROLLED(offset, 4) {
                    T &x = update[index].data[offset];
                    x = rule.update_moments(state[0][index].data[offset], state[MOMENTS - 1][index].data[offset],
                                     clamp_abs(x * multiplier, limit), weights[index].data[offset]);
                }
            UNROLLED(moment, MOMENTS) get_moment<ACCESS>(moment).template store<ACCESS>(state[moment], get_span);
            squared_norm += destination.apply_update<ACCESS>(weights, update, get_span);
        }
        return squared_norm;
    }

    // For the vectorized loop, with a dtype that the compiler knows.
    template <Access ACCESS> decltype(auto) get_moment(int index) const {
        if constexpr (ACCESS == Access::Scalar) {
            return moments[index];
        } else {
            MatrixView view = moments[index];
            view.dtype = sizeof(T) == 8 ? Dtype::F64 : Dtype::F32;
            return view;
        }
    }
};

KERNEL(adam_f32, Launch, launch, 3) { run_pass<Fused<float, Adam>>(launch); }
KERNEL(adam_f64, Launch, launch, 2) { run_pass<Fused<double, Adam>>(launch); }
KERNEL(momentum_f32, Launch, launch, 3) { run_pass<Fused<float, Momentum>>(launch); }
KERNEL(momentum_f64, Launch, launch, 2) { run_pass<Fused<double, Momentum>>(launch); }
