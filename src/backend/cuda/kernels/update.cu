// The third pass: a product of thin factors, fused with the write to the weights.
//
// Each warp moves down a strip of 32 columns, 16 rows at a time. The weights and the gradient of those rows are in
// flight during their product.

#include "fragment.cuh"
#include "tile.cuh"

template <typename T, bool TF32> struct Update {
    static constexpr int ROWS = 16, TERMS = 2, STEPS = 2, CHUNK = STEPS * FRAGMENT_DEPTH;
    // In f32, each thread keeps the first chunk of its strip's factors in shared memory.
    static constexpr bool HAS_CACHE = sizeof(T) == 4;
    using Cache = Vec4<T>[TERMS][STEPS][4][THREADS];
    static_assert(!HAS_CACHE || sizeof(Cache) == UPDATE_F32_SHARED);

    static constexpr bool WRITES_WEIGHTS = true, DECAYS = true;

    MatrixView gradient;
    Destination destination;
    Tile<int> tile;
    // These are indexed by side. Scales and gains are null if the operation has none.
    const T *scales[2], *gains[2];
    FragmentSource<T, true> factors[2][TERMS];
    T limit, threshold;
    bool has_uncached_chunks;

    Update() = default;

    Update(const BlockContext &block_context, const PassInputs &inputs) : limit(T(inputs.instruction.scalar)) {
        gradient = inputs.gradient;
        destination = inputs.destination;
        tile = Tile<int>(block_context, inputs, block_context.task);
        UNROLLED(side, 2) {
            const int axis = side != inputs.is_transposed;
            scales[side] = inputs.get_elements<T>(1 + axis);
            gains[side] = inputs.get_elements<T>(3 + axis);
            UNROLLED(term, TERMS) {
                const int position = 5 + 2 * term + axis;
                factors[side][term] = {inputs.operands[position].as<T>(), tile.end[side],
                                       inputs.column_counts[position]};
            }
        }
        has_uncached_chunks = !HAS_CACHE || get_max(factors[0][0].inner_end, factors[0][1].inner_end) > CHUNK;
        threshold = scales[0] ? *inputs.get_elements<T>(9) : T(-1);
        if (!scales[0]) gradient = MatrixView(nullptr, gradient.dtype, 0, 0);
    }

    bool is_vectorizable() const {
        return tile.is_vectorizable() && gradient.is_vectorizable && destination.is_vectorizable();
    }

    template <Access ACCESS> double run() const {
        const int strip_count = round_up_to_power_of_two(div_ceil(tile.end[1] - tile.first[1], FRAGMENT_WIDTH), WARPS);
        const int first_row = tile.first[0] + get_warp() / strip_count * ROWS;
        double squared_norm = 0;
        for (int strip = tile.first[1] + get_warp() % strip_count * FRAGMENT_WIDTH; strip < tile.end[1];
             strip += strip_count * FRAGMENT_WIDTH)
            squared_norm += update_strip<ACCESS>(strip, first_row, WARPS / strip_count * ROWS);
        return squared_norm;
    }

    static Cache &get_cache() { return *reinterpret_cast<Cache *>(dynamic_shared); }

    // The right factor, times the column gains.
    Fragment<T, 4> load_right(int term, int strip, int inner) const {
        Fragment<T, 4> fragment;
        factors[1][term].load(fragment, strip + get_right_offset(), inner);
        UNROLLED(line, 4) {
            const T gain = load_coefficient(gains[1], 1, strip + get_right_offset() + line, 1);
            UNROLLED(k, 4) fragment.data[line][k] *= gain;
        }
        round_fragment<TF32>(fragment);
        return fragment;
    }

    void fill_cache(int strip) const {
#pragma unroll 1
        for (int term = 0; term < TERMS; term++)
            UNROLLED(step, STEPS) {
                const Fragment<T, 4> fragment = load_right(term, strip, step * FRAGMENT_DEPTH);
                UNROLLED(line, 4) {
                    const T(&x)[4] = fragment.data[line];
                    get_cache()[term][step][line][threadIdx.x] = {x[0], x[1], x[2], x[3]};
                }
            }
    }

    void add_cached_products(Accumulator<T, 2> &sums, int row) const {
        Fragment<T, 2> left[TERMS][STEPS];
        UNROLLED(term, TERMS)
            UNROLLED(step, STEPS) factors[0][term].load(left[term][step], row, step * FRAGMENT_DEPTH);
        UNROLLED(term, TERMS)
            UNROLLED(step, STEPS) {
                Fragment<T, 4> right;
                UNROLLED(line, 4) {
                    const Vec4<T> cached = get_cache()[term][step][line][threadIdx.x];
                    UNROLLED(k, 4) right.data[line][k] = cached.data[k];
                }
                round_fragment<TF32>(left[term][step]);
                sums.template add_product<TF32>(left[term][step], right);
            }
    }

    __noinline__ Accumulator<T, 2> compute_uncached_products(int row, int strip) const {
        Accumulator<T, 2> sums = {};
#pragma unroll 1
        for (int term = 0; term < TERMS; term++) {
#pragma unroll 2
            for (int inner = HAS_CACHE ? CHUNK : 0; inner < factors[0][term].inner_end; inner += FRAGMENT_DEPTH) {
                Fragment<T, 2> left;
                factors[0][term].load(left, row, inner);
                const Fragment<T, 4> right = load_right(term, strip, inner);
                round_fragment<TF32>(left);
                sums.template add_product<TF32>(left, right);
            }
        }
        return sums;
    }

    // An element of a side's scales or gains, or `absent` if there are none.
    T load_coefficient(const T *vector, int side, int index, T absent) const {
        return vector && index < tile.end[side] ? in_global(vector)[index] : absent;
    }

    template <Access ACCESS> double update_strip(int strip, int first_row, int row_step) const {
        if constexpr (HAS_CACHE) fill_cache(strip);
        __shared__ Vec4<T> all_column_scales[WARPS][FRAGMENT_WIDTH / 4];
        Vec4<T> *column_scales = all_column_scales[get_warp()];
        __syncwarp();
        column_scales[get_lane() / 4].data[get_lane() % 4] = load_coefficient(scales[1], 1, strip + get_lane(), 0);
        __syncwarp();

        double squared_norm = 0;
        for (int top = first_row; top < tile.end[0]; top += row_step) {
            const int own_row = top + get_left_offset<2>();
            const auto get_span = [&](int index) {
                return tile.get_span<ACCESS>(own_row + index / 2, strip + Accumulator<T, 2>::get_column(index % 2));
            };
            Accumulator<T, 2> sums = {};
            if (has_uncached_chunks) sums = compute_uncached_products(own_row, strip);
            Packed<T> packed_gradient[4], packed_weights[4];
            gradient.fetch<ACCESS>(packed_gradient, get_span);
            destination.weights.fetch<ACCESS>(packed_weights, get_span);
            T row_scales[2], row_gains[2];
            UNROLLED(row, 2) {
                row_scales[row] = load_coefficient(scales[0], 0, own_row + row, 0);
                row_gains[row] = load_coefficient(gains[0], 0, own_row + row, 1);
            }
            if constexpr (HAS_CACHE) add_cached_products(sums, own_row);

            Vec4<T> update[4], weights[4];
            gradient.decode<ACCESS>(update, packed_gradient);
            UNROLLED(index, 4)
                UNROLLED(offset, 4) {
                    const int row = index / 2, half = index % 2;
                    const T product = sums.get_vector(row, half).data[offset] * row_gains[row];
                    T &x = update[index].data[offset];
                    const T scaled = x * column_scales[Accumulator<T, 2>::get_column(half) / 4].data[offset];
                    x = fabs(x) > threshold ? clamp_abs(fma(scaled, row_scales[row], product), limit) : 0;
                }
            destination.weights.decode<ACCESS>(weights, packed_weights);
            squared_norm += destination.apply_update<ACCESS>(weights, update, get_span);
        }
        return squared_norm;
    }
};

KERNEL(update_tf32, Launch, launch, 2) { run_pass<Update<float, true>>(launch); }
KERNEL(update_f32, Launch, launch, 2) { run_pass<Update<float, false>>(launch); }
KERNEL(update_f64, Launch, launch, 1) { run_pass<Update<double, false>>(launch); }
