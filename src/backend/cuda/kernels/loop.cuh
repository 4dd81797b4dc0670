// What the generated loops have in common. A loop takes one tile of a matrix through several operations.
//
// A generated source declares a stream for each input and each output, and passes them to `run_tile` with the function
// that computes a lane's 16 elements. Each warp moves down a strip of 32 columns, 16 rows at a time.
#pragma once

#include "fragment.cuh"

// The part of the matrix that a block takes.
struct LoopTile {
    // Its index along each side, and its range of each.
    int index[2], first[2], end[2];
};

// A lane's 16 elements: two vectors in each of two consecutive rows. They are numbered in row-major order.
//
// The second vector starts VECTOR_STEP columns after the first. With 4, one instruction moves both in f16. With 16, a
// warp's store of f32 vectors fills whole sectors.
template <int STEP, typename Context> struct Cursor {
    static constexpr int VECTOR_STEP = STEP, STRIP_COUNT = Context::STRIP_COUNT;
    static constexpr int ROW_STEP = 16 * WARPS / STRIP_COUNT;

    const Context &context;
    LoopTile tile;
    int column_count;
    // Of the warp's first element, and of the lane's.
    int top, strip, row, column;

    explicit Cursor(const Context &context)
        : context(context), tile(context.get_tile()), column_count(int(context.instruction.columns)) {
        top = tile.first[0] + get_warp() / STRIP_COUNT * 16;
        strip = tile.first[1] + get_warp() % STRIP_COUNT * FRAGMENT_WIDTH;
        row = top + get_left_offset<2>(), column = strip + get_lane() % 4 * (STEP == 4 ? 8 : 4);
    }

    bool has_row(int index) const { return row + index < tile.end[0]; }
    // The column count is a multiple of 8.
    bool has_vector(int index) const { return column + (STEP == 4 ? 0 : index * STEP) < tile.end[1]; }

    // One of the four vectors.
    Span operator()(int index) const {
        return {row + index / 2, column + index % 2 * STEP, has_row(index / 2) && has_vector(index % 2) ? 4 : 0};
    }

    // The first element of a vector in a dense matrix.
    template <typename Element> Element *locate(int operand, int index) const {
        return context.template get_elements<Element>(operand) + (int64_t(row + index / 2) * column_count + column) +
               index % 2 * STEP;
    }
};

// `fetch` issues the loads of a step, `decode` waits for them, `commit` takes its results, and `finish` ends the tile.
struct Stream {
    template <typename At> void fetch(const At &) {}
    template <typename At> void decode(const At &) {}
    template <typename At> void commit(const At &) {}
    template <typename At> void finish(const At &) {}
};

template <typename T> struct BufferedStream : Stream {
    Vec4<T> values[4];

    T &operator[](int index) { return values[index / 4].data[index % 4]; }
};

template <typename At, typename Compute, typename... Streams>
inline void run_tile(At &cursor, Compute compute, Streams &...streams) {
    if (cursor.strip < cursor.tile.end[1]) {
#pragma unroll 1
        for (; cursor.top < cursor.tile.end[0]; cursor.top += At::ROW_STEP, cursor.row += At::ROW_STEP) {
            (streams.fetch(cursor), ...);
            (streams.decode(cursor), ...);
            compute();
            (streams.commit(cursor), ...);
        }
    }
    (streams.finish(cursor), ...);
}
