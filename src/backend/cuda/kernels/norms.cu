// The first pass over a gradient: its sums of squares, as f64.

#include "tile.cuh"

// The total of a gradient that is seen as one row, or whose row and column sums are not needed.
template <typename T> struct TotalNorm {
    static constexpr bool WRITES_WEIGHTS = false, DECAYS = false;

    MatrixView gradient;
    Tile<int64_t> tile;

    TotalNorm() = default;

    TotalNorm(const BlockContext &block_context, const PassInputs &inputs)
        : gradient(inputs.gradient), tile(block_context, inputs, block_context.task) {}

    bool is_vectorizable() const { return tile.is_vectorizable() && gradient.is_vectorizable; }

    template <Access ACCESS> double run() const {
        constexpr int COUNT = 32 / sizeof(T);
        double total = 0;
        for (int64_t first = tile.first[1] + 4 * threadIdx.x; first < tile.end[1]; first += COUNT * 4 * THREADS) {
            Vec4<T> values[COUNT];
            gradient.load<ACCESS>(values,
                                  [&](int index) { return tile.get_span<ACCESS>(0, first + index * 4 * THREADS); });
            total += sum_squares(values);
        }
        return total;
    }
};

// Whether the nonzero values passed to `add` are in the range where f32 can sum a tile's squares.
struct RangeCheck {
    // Of the bits without the sign, less one, so that a zero wraps around to the largest integer.
    uint32_t minimum = ~0u;
    float maximum = 0;

    void add(float x) { minimum = get_min(minimum, 2 * __float_as_uint(x) - 1), maximum = fmax(maximum, fabs(x)); }
    bool is_met() const { return minimum >= 2 * __float_as_uint(0x1p-60f) && maximum <= 0x1p56f; }
};

inline double *get_column_sums() { return reinterpret_cast<double *>(dynamic_shared); }
static_assert(WARPS * NORM_TILE * sizeof(double) == NORM_SHARED);

// The total of a matrix, and the sums of its rows and its columns if the program needs them.
template <typename T> struct MatrixNorms {
    static constexpr bool WRITES_WEIGHTS = false, DECAYS = false;

    MatrixView gradient;
    Tile<int> tile;
    // This tile's partial sums, by row and by column.
    double *row_sums, *column_sums;

    MatrixNorms() = default;

    MatrixNorms(const BlockContext &block_context, const PassInputs &inputs) {
        gradient = inputs.gradient;
        tile = Tile<int>(block_context, inputs, block_context.task);
        row_sums = inputs.get_elements<double>(1 + inputs.is_transposed);
        column_sums = inputs.get_elements<double>(2 - inputs.is_transposed);
        if (!row_sums) return;
        row_sums += int64_t(tile.index[1]) * tile.len[0];
        column_sums += int64_t(tile.index[0]) * tile.len[1];
    }

    bool is_vectorizable() const { return tile.is_vectorizable() && gradient.is_vectorizable; }

    // The sums are taken in f32, and again in f64 if the tile turns out to need it.
    template <Access ACCESS> double run() const {
        RangeCheck range;
        double total = sum_tile<ACCESS, T>(range);
        if (__syncthreads_or(!range.is_met()) && sizeof(T) == 4) {
            total = sum_tile_in_f64();
            __syncthreads();
        }
        if (!column_sums) return total;
        for (int column = threadIdx.x; column < tile.end[1] - tile.first[1]; column += THREADS) {
            double sum = 0;
            UNROLLED(warp, WARPS) sum += get_column_sums()[warp * NORM_TILE + column];
            in_global(column_sums)[tile.first[1] + column] = sum;
        }
        return total;
    }

    __noinline__ double sum_tile_in_f64() const {
        RangeCheck unused;
        if (is_vectorizable()) return sum_tile<Access::Vector, double>(unused);
        return sum_tile<Access::Scalar, double>(unused);
    }

    // A warp takes whole rows, and each lane keeps the sums of its own columns.
    template <Access ACCESS, typename Sum> double sum_tile(RangeCheck &range) const {
        constexpr int VECTORS = NORM_TILE / (4 * WARP), ROWS = sizeof(Sum) == 4 ? 2 : 1;
        const int first_column = tile.first[1] + 4 * get_lane();
        Sum own_columns[VECTORS][4] = {};
        for (int first_row = tile.first[0] + ROWS * get_warp(); first_row < tile.end[0]; first_row += ROWS * WARPS) {
            Vec4<T> values[ROWS * VECTORS];
            gradient.load<ACCESS>(values, [&](int index) {
                return tile.get_span<ACCESS>(first_row + index / VECTORS, first_column + index % VECTORS * 4 * WARP);
            });
            UNROLLED(row, ROWS) {
                Sum sum = 0;
                UNROLLED(vector, VECTORS)
                    UNROLLED(offset, 4) {
                        const Sum x = values[row * VECTORS + vector].data[offset];
                        if constexpr (sizeof(Sum) == 4) range.add(x);
                        sum = fma(x, x, sum);
                        own_columns[vector][offset] = fma(x, x, own_columns[vector][offset]);
                    }
                sum = sum_lanes(sum);
                if (row_sums && get_lane() == 0 && first_row + row < tile.end[0])
                    in_global(row_sums)[first_row + row] = sum;
            }
        }
        double total = 0, *warp_sums = get_column_sums() + get_warp() * NORM_TILE + 4 * get_lane();
        UNROLLED(vector, VECTORS)
            UNROLLED(offset, 4) {
                total += warp_sums[vector * 4 * WARP + offset] = own_columns[vector][offset];
            }
        return total;
    }
};

KERNEL(total_norm_f32, Launch, launch, 3) { run_pass<TotalNorm<float>>(launch); }
KERNEL(total_norm_f64, Launch, launch, 3) { run_pass<TotalNorm<double>>(launch); }
KERNEL(matrix_norms_f32, Launch, launch, 3) { run_pass<MatrixNorms<float>>(launch); }
KERNEL(matrix_norms_f64, Launch, launch, 2) { run_pass<MatrixNorms<double>>(launch); }
