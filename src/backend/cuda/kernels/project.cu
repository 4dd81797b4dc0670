// The second pass: X = G ∘ (rows · columnsᵀ) times a thin factor on each side, in one read of G.
//
// A block moves down its tile 16 rows at a time. Each warp owns a strip of columns, and holds in registers that
// strip's rows of the right factor R and of the sums XᵀL. The strips' partial sums of XR are summed in shared memory.
// Each tile gives a partial sum of each product, and one block takes RANK_CHUNK of their columns.

#include "project_reader.cuh"

static_assert(RANK_CHUNK == FRAGMENT_WIDTH);

template <typename T, bool TF32> struct Project {
    static constexpr int STRIP = 256 / sizeof(T), GROUPS = STRIP / FRAGMENT_WIDTH, STEPS = STRIP / FRAGMENT_DEPTH;
    static constexpr int ROWS = FRAGMENT_DEPTH;
    // In vectors. With the row orders below, it keeps the lanes of each access in different banks.
    static constexpr int PITCH = STRIP / 4 + 2;
    // A warp's buffer holds its rows of X, and then its part of XR. There are two for each warp, used in turn.
    using Buffer = Vec4<T>[ROWS * PITCH];
    static_assert(2 * WARPS * sizeof(Buffer) <= PROJECT_SHARED && ROWS * PITCH >= 4 * WARP);

    static constexpr bool WRITES_WEIGHTS = false, DECAYS = false;

    MatrixView gradient;
    Tile<int> tile;
    // These are indexed by side: the scales, the factor that has a row for each index, and the partial product.
    const T *scales[2];
    FragmentSource<T, false> factors[2];
    ProductTarget<T> products[2];
    bool is_first_chunk;

    Project() = default;

    Project(const BlockContext &block_context, const PassInputs &inputs) {
        const uint32_t chunk_count = uint32_t(inputs.instruction.depth);
        const int first = block_context.task % chunk_count * RANK_CHUNK;
        gradient = inputs.gradient;
        tile = Tile<int>(block_context, inputs, block_context.task / chunk_count);
        is_first_chunk = first == 0;
        UNROLLED(side, 2) {
            const int axis = side != inputs.is_transposed, rank = inputs.column_counts[5 + axis];
            const int width = get_max(get_min<int>(rank - first, RANK_CHUNK), 0);
            scales[side] = inputs.get_elements<T>(1 + axis);
            Strided<T> factor = inputs.operands[4 - axis].as<T>();
            factor.start += first;
            factors[1 - side] = {factor.transpose(), width, tile.end[1 - side]};
            T *partial = inputs.get_elements<T>(5 + axis) + int64_t(tile.index[1 - side]) * tile.len[side] * rank;
            products[side] = {partial + first, rank, width};
        }
    }

    bool is_vectorizable() const { return tile.is_vectorizable() && gradient.is_vectorizable; }

    template <Access ACCESS> double run() const {
        if constexpr (ACCESS == Access::Vector && sizeof(T) == 4) {
            if (factors[0].is_vectorizable && factors[0].outer_end > 0) {
                if (gradient.dtype == Dtype::F32) return project_bands<VectorReader<Dtype::F32>>();
                if (gradient.dtype == Dtype::Bf16) return project_bands<VectorReader<Dtype::Bf16>>();
                return project_bands<VectorReader<Dtype::F16>>();
            }
        }
        return project_bands<GeneralReader<T, ACCESS>>();
    }

    template <typename Reader> double project_bands() const {
        double squared_norm = 0;
        for (int first = tile.first[1]; first < tile.end[1]; first += WARPS * STRIP) {
            squared_norm += project_band<Reader>(first);
            __syncthreads();
        }
        return is_first_chunk ? squared_norm : 0;
    }

    // Row 4t + j of X is stored as row t + 4j of a buffer. This is the buffer row that a lane reads back.
    static int get_buffer_row(int lane, int index) {
        return lane / 4 % 2 * 2 + lane / 8 % 2 + lane / 16 * 4 + 8 * index;
    }

    template <typename Reader> double project_band(int band) const {
        const int strip = band + get_warp() * STRIP, own_column = strip + get_left_offset<4>();
        const int first_row = tile.first[0], end_row = tile.end[0];
        const int strip_count = div_ceil(tile.end[1] - band, STRIP);
        const Reader reader(gradient, tile, factors[0], scales[0], strip);

        Packed<T> packed[GROUPS][4];
        Fragment<T, 4> left_factor, right_factor[STEPS];
        T row_scales[4], column_scales[GROUPS][4];
        UNROLLED(group, GROUPS) {
            reader.fetch_gradient(packed[group], first_row, group);
            UNROLLED(index, 4) {
                const int column = own_column + group * FRAGMENT_WIDTH + index;
                column_scales[group][index] = column < tile.end[1] ? in_global(scales[1])[column] : 0;
            }
        }
        reader.fetch_left(left_factor, row_scales, first_row);
        UNROLLED(step, STEPS) factors[1].load(right_factor[step], get_right_offset(), strip + step * FRAGMENT_DEPTH);
        UNROLLED(step, STEPS) round_fragment<TF32>(right_factor[step]);

        Accumulator<T, 4> column_sums[GROUPS] = {};
        double squared_norm = 0;
        uint32_t bits = 0;
#pragma unroll 1
        for (int top = first_row; top < end_row; top += ROWS) {
            Buffer *buffers = reinterpret_cast<Buffer *>(dynamic_shared) + top / ROWS % 2 * WARPS;
            Buffer &buffer = buffers[get_warp()];
            // This has no branch, since a multiprocessor has too few warps to hide the latencies around one.
            if (get_warp() < strip_count) {
                reader.prefetch(top);
                round_fragment<TF32>(left_factor);
                UNROLLED(row, 4) row_scales[row] = top + get_inner_offset() + row < end_row ? row_scales[row] : 0;
                T squares[4] = {};
                UNROLLED(group, GROUPS) {
                    Vec4<T> x[4];
                    reader.decode_gradient(x, packed[group]);
                    // In this order, since the product of the two scales alone can overflow.
                    UNROLLED(row, 4)
                        UNROLLED(column, 4) {
                            T &element = x[row].data[column];
                            element = element * column_scales[group][column] * row_scales[row];
                            squares[column] = fma(element, element, squares[column]);
                            if constexpr (sizeof(T) == 4) bits |= __float_as_uint(element);
                        }
                    reader.fetch_gradient(packed[group], top + ROWS, group);

                    Fragment<T, 4> transposed;
                    UNROLLED(row, 4)
                        UNROLLED(column, 4) transposed.data[column][row] = x[row].data[column];
                    round_fragment<TF32>(transposed);
                    UNROLLED(row, 4) buffer[(get_lane() % 4 + 4 * row) * PITCH + group * 8 + get_lane() / 4] = x[row];
                    column_sums[group].template add_product<TF32>(transposed, left_factor);
                }
                squared_norm += (squares[0] + squares[1]) + (squares[2] + squares[3]);
                reader.fetch_left(left_factor, row_scales, top + ROWS);
                multiply_rows(buffer, right_factor);
            }
            __syncthreads();
            if (get_warp() < 4) add_strips(buffers, strip_count, top, band == tile.first[1]);
        }

        UNROLLED(group, GROUPS)
            UNROLLED(index, 4)
                UNROLLED(half, 2) {
                    const int column = own_column + group * FRAGMENT_WIDTH + index;
                    if (column < tile.end[1])
                        products[1].store(column, Accumulator<T, 4>::get_column(half),
                                          column_sums[group].get_vector(index, half));
                }
        const bool is_in_range = (squared_norm > 0x1p-80 && isfinite(squared_norm)) || bits << 1 == 0;
        return is_in_range ? squared_norm : sum_squares_in_f64(own_column);
    }

    // A lane's part of the band's ‖X‖², where f32 would overflow or underflow.
    __noinline__ double sum_squares_in_f64(int own_column) const {
        double sum = 0;
#pragma unroll 1
        for (int row = tile.first[0]; row < tile.end[0]; row++) {
#pragma unroll 1
            for (int index = 0; index < 4 * GROUPS && row % ROWS / 4 == get_lane() % 4; index++) {
                const int column = own_column + index / 4 * FRAGMENT_WIDTH + index % 4;
                if (column < tile.end[1])
                    sum += square(double(gradient.load<T>(row, column) * scales[1][column] * scales[0][row]));
            }
        }
        return sum;
    }

    // Replaces the rows of X in `buffer` by their product with the strip's rows of R.
    static void multiply_rows(Buffer &buffer, const Fragment<T, 4> (&right_factor)[STEPS]) {
        Accumulator<T, 2> sums = {};
        __syncwarp();
        UNROLLED(step, STEPS) {
            Fragment<T, 2> x;
            UNROLLED(row, 2) {
                const Vec4<T> stored = buffer[get_buffer_row(get_lane(), row) * PITCH + step * 4 + get_lane() % 4];
                UNROLLED(k, 4) x.data[row][k] = stored.data[k];
            }
            round_fragment<TF32>(x);
            sums.template add_product<TF32>(x, right_factor[step]);
        }
        __syncwarp();
        UNROLLED(index, 4) buffer[index * WARP + get_lane()] = sums.get_vector(index / 2, index % 2);
    }

    // Sums the strips' partial sums of XR, and those of the tile's earlier bands.
    void add_strips(const Buffer *buffers, int strip_count, int top, bool is_first_band) const {
        const int index = get_warp(), buffer_row = get_buffer_row(get_lane(), index / 2);
        const int row = top + buffer_row % 4 * 4 + buffer_row / 4, column = Accumulator<T, 2>::get_column(index % 2);
        const ProductTarget<T> target = products[0];
        const bool is_inside = row < tile.end[0];
        Vec4<T> sum = {};
        UNROLLED(warp, WARPS) {
            if (warp >= strip_count) continue;
            const Vec4<T> partial_sum = buffers[warp][threadIdx.x];
            UNROLLED(offset, 4) sum.data[offset] += partial_sum.data[offset];
        }
        if (is_inside && !is_first_band) {
            const Vec4<T> earlier = target.load(row, column);
            UNROLLED(offset, 4) sum.data[offset] += earlier.data[offset];
        }
        if (is_inside) target.store(row, column, sum);
    }
};

KERNEL(project_tf32, Launch, launch, 1) { run_pass<Project<float, true>>(launch); }
KERNEL(project_f32, Launch, launch, 1) { run_pass<Project<float, false>>(launch); }
KERNEL(project_f64, Launch, launch, 1) { run_pass<Project<double, false>>(launch); }
