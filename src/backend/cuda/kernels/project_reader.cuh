// How a lane of the projection reads its part of 16 rows: four rows of the gradient, of the left factor and of the scales.
//
// Outside the tile it may read any finite number, since the projection scales those by 0.
#pragma once

#include "fragment.cuh"
#include "tile.cuh"

// For any dtype, and with Access::Scalar for any layout.
template <typename T, Access ACCESS> struct GeneralReader {
    const MatrixView &gradient;
    const Tile<int> &tile;
    const FragmentSource<T, false> &factor;
    const T *scales;
    int column;

    GeneralReader(const MatrixView &gradient, const Tile<int> &tile, const FragmentSource<T, false> &factor,
                  const T *scales, int strip)
        : gradient(gradient), tile(tile), factor(factor), scales(scales), column(strip + get_left_offset<4>()) {}

    void prefetch(int) const {}

    void fetch_gradient(Packed<T> (&packed)[4], int top, int group) const {
        gradient.fetch<ACCESS>(packed, [&](int row) {
            return tile.get_span<ACCESS>(top + get_inner_offset() + row, column + group * FRAGMENT_WIDTH);
        });
    }

    void decode_gradient(Vec4<T> (&values)[4], const Packed<T> (&packed)[4]) const {
        gradient.decode<ACCESS>(values, packed);
    }

    void fetch_left(Fragment<T, 4> &left, T (&row_scales)[4], int top) const {
        factor.load(left, get_right_offset(), top);
        UNROLLED(row, 4) row_scales[row] = in_global(scales)[get_min(top + get_inner_offset() + row, tile.end[0] - 1)];
    }
};

// For vectorizable operands in f32 arithmetic. It clamps each index to the tile, and so needs no branch.
template <Dtype DTYPE> struct VectorReader {
    static constexpr int SIZE = DTYPE == Dtype::F32 ? 4 : 2;
    // Registers hold only the next 16 rows, so those this far ahead are prefetched into L2.
    static constexpr int PREFETCH_ROWS = 48;

    // The lane's first column in row 0.
    const uint8_t *gradient;
    const float *factor, *scales;
    // These three count bytes. The last two lead to the lane's second group, and to the cache line that it prefetches.
    int64_t stride;
    int group_offset, prefetch_offset;
    int factor_stride, last_row;

    VectorReader(const MatrixView &view, const Tile<int> &tile, const FragmentSource<float, false> &source,
                 const float *scales, int strip)
        : scales(scales), stride(view.row_stride * SIZE), factor_stride(int(source.stride)), last_row(tile.end[0] - 1) {
        const auto get_offset = [&](int column) { return get_min(strip + column, tile.end[1] - 4); };
        const int column = get_offset(get_left_offset<4>());
        gradient = view.start + int64_t(column) * SIZE;
        group_offset = (get_offset(get_left_offset<4>() + FRAGMENT_WIDTH) - column) * SIZE;
        prefetch_offset = (get_offset(get_lane() % 2 * FRAGMENT_WIDTH) - column) * SIZE;
        factor = source.start + get_min(get_right_offset(), source.outer_end - 4);
    }

    int get_row(int top, int index) const { return get_min(top + get_inner_offset() + index, last_row); }

    void prefetch(int top) const {
        const int row = get_min(top + PREFETCH_ROWS + get_lane() / 2, last_row);
        prefetch_to_l2(gradient + row * stride + prefetch_offset);
        if (get_warp() == 0) prefetch_to_l2(get_lane() % 2 ? scales + row : factor + int64_t(row) * factor_stride);
    }

    void fetch_gradient(Packed<float> (&packed)[4], int top, int group) const {
        UNROLLED(row, 4) {
            const uint8_t *address = in_global(gradient) + get_row(top, row) * stride + group * group_offset;
            const auto loaded = *reinterpret_cast<const Vec<uint32_t, SIZE> *>(address);
            UNROLLED(word, SIZE) packed[row].word[word] = loaded.data[word];
        }
    }

    static void decode_gradient(Vec4<float> (&values)[4], const Packed<float> (&packed)[4]) {
        MatrixView(nullptr, DTYPE, 0, 0).decode<Access::Vector>(values, packed);
    }

    void fetch_left(Fragment<float, 4> &left, float (&row_scales)[4], int top) const {
        UNROLLED(row, 4) {
            const float *address = in_global(factor) + int64_t(get_row(top, row)) * factor_stride;
            const Vec4<float> loaded = *reinterpret_cast<const Vec4<float> *>(address);
            UNROLLED(column, 4) left.data[column][row] = loaded.data[column];
            row_scales[row] = in_global(scales)[get_row(top, row)];
        }
    }
};
