// The elements that one thread of an expression evaluates together, and its accesses to an operand.
//
// The common layouts advance one pointer from row to row. The general path takes several times the instructions.
#pragma once

#include "view.cuh"

// COLUMNS consecutive elements in each of several rows.
template <int COLUMNS> struct ElementGroup {
    int64_t first_row, column;
    // The first `row_count` rows are inside the matrix, with `column_count` elements each.
    int row_step, row_count, column_count;
    // Whether `column_count` is 0 or 4 for every thread.
    bool has_whole_vectors;

    Span operator()(int index) const {
        return {first_row + index * row_step, column, index < row_count ? column_count : 0};
    }
};

// Calls `visit` with each row's index, its first element and whether it is inside the matrix. If it is not, it gets the
// last one that is. An empty group has no call.
template <typename Element, int ROWS, typename Visit>
inline void visit_rows(const MatrixView &view, const ElementGroup<4> &group, Visit visit) {
    const int row_count = group.row_count;
    if (row_count <= 0 || group.column_count == 0) return;
    const Strided<Element> matrix = view.as<Element>();
    Element *element = &matrix(group.first_row, group.column);
    const int64_t step = group.row_step * matrix.row_stride;
    UNROLLED(row, ROWS) {
        visit(row, in_global(element), row < row_count);
        if (row + 1 < row_count) element += step;
    }
}

// Elements outside the matrix get arbitrary values, but must be assigned: ptxas would keep an undefined register live
// through every function that the kernel calls, and spill in all of them.
template <typename T, int ROWS>
inline void load_group(Vec4<T> (&values)[ROWS], const MatrixView &view, const ElementGroup<4> &group) {
    const auto load_vectors = [&](auto word, auto decode) {
        using Words = Vec<decltype(word), 4>;
        Words loaded[ROWS] = {};
        visit_rows<decltype(word), ROWS>(view, group, [&](int row, auto *first, bool) {
            loaded[row] = *reinterpret_cast<const Words *>(first);
        });
        UNROLLED(row, ROWS)
            UNROLLED(column, 4) values[row].data[column] = decode(loaded[row].data[column]);
    };
    const bool is_plain = view.start && !view.row_axes;
    const bool has_vectors = is_plain && view.is_vectorizable && group.has_whole_vectors;
    if (has_vectors && view.dtype == Dtype::F32) {
        load_vectors(float(), [](float x) { return x; });
    } else if (has_vectors && view.dtype == Dtype::F16) {
        load_vectors(uint16_t(), [](uint16_t bits) { return from_f16(bits); });
    } else if (has_vectors && view.dtype == Dtype::Bf16) {
        load_vectors(uint16_t(), [](uint16_t bits) { return from_bf16(bits); });
    } else if (sizeof(T) == 8 && has_vectors) {
        load_vectors(T(), [](T x) { return x; });
    } else if (is_plain && view.column_stride == 0 && get_element_size(view.dtype) == sizeof(T)) {
        T loaded[ROWS] = {};
        visit_rows<T, ROWS>(view, group, [&](int row, T *first, bool) { loaded[row] = *first; });
        UNROLLED(row, ROWS)
            UNROLLED(column, 4) values[row].data[column] = loaded[row];
    } else {
        view.load<Access::Scalar>(values, group);
    }
}

template <typename T, int ROWS>
inline void store_group(const Vec4<T> (&values)[ROWS], const MatrixView &view, const ElementGroup<4> &group) {
    const auto store_vectors = [&](auto encode) {
        using Element = decltype(encode(T()));
        visit_rows<Element, ROWS>(view, group, [&](int row, Element *first, bool is_inside) {
            Vec4<Element> encoded;
            UNROLLED(column, 4) encoded.data[column] = encode(values[row].data[column]);
            if (is_inside) store_vector(reinterpret_cast<Vec4<Element> *>(first), encoded);
        });
    };
    const bool has_vectors = view.is_vectorizable && group.has_whole_vectors;
    if (has_vectors && view.dtype == Dtype::F32) store_vectors([](T x) { return float(x); });
    else if (has_vectors && view.dtype == Dtype::F16) store_vectors([](T x) { return uint16_t(to_f16(float(x))); });
    else if (sizeof(T) == 8 && has_vectors && view.dtype == Dtype::F64) store_vectors([](T x) { return x; });
    else view.store<Access::Scalar>(values, group);
}

// Four neighbouring threads share 64 bytes of each row, so each prefetches every fourth row.
template <int ROWS> inline void prefetch_group(const MatrixView &view, const ElementGroup<4> &group) {
    if (!view.start || !view.is_vectorizable || view.row_stride == 0) return;
    UNROLLED(part, ROWS / 4) {
        const Span span = group(4 * part + threadIdx.x % 4);
        if (span.count > 0)
            prefetch_to_l2(view.start + (span.row * view.row_stride + span.column) * get_element_size(view.dtype));
    }
}
