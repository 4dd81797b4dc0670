// nystep's eigensolvers for C++17. MIT licence.
//
//     const auto pairs = nystep::eigs(nystep::csr(n, n, offsets, indices, values), 6, "which=smallest");
//     pairs.values[0];  pairs.vector(0)[row];
//
// nystep.h documents each call. A call that fails throws nystep::Error.

#ifndef NYSTEP_EIGS_HPP
#define NYSTEP_EIGS_HPP

#include "nystep.hpp"

namespace nystep {

/// A view of a matrix of float or double, created by `dense`, `csr` or `csc`. It must not outlive its arrays.
template <class T>
struct Matrix : nys_matrix {
    static_assert(dtype_of<T> != 0, "a matrix must hold float or double");

    Matrix(uint32_t storage_format, int64_t row_count, int64_t column_count, const T *data)
        : nys_matrix(NYS_MATRIX_INIT) {
        format = storage_format, dtype = dtype_of<T>, rows = row_count, columns = column_count, values = data;
    }
};

namespace detail {

template <class Container>
using Element = std::remove_cv_t<std::remove_pointer_t<decltype(std::data(std::declval<const Container &>()))>>;

inline void check_length(const char *argument_name, size_t actual, uint64_t expected) {
    if (actual != expected)
        throw Error(NYS_INVALID_ARGUMENT, std::string(argument_name) + " must have " + std::to_string(expected) +
                                              " entries, not " + std::to_string(actual));
}

/// The C API rejects a dimension outside these bounds with its own message.
constexpr bool is_valid_dimension(int64_t length) { return length >= 0 && length <= INT32_MAX; }

template <class T, class Index>
Matrix<T> create_compressed_matrix(uint32_t format, int64_t rows, int64_t columns, const Index *offsets,
                                   const Index *indices, const T *values, int64_t entries) {
    static_assert(std::is_integral_v<Index> && (sizeof(Index) == 4 || sizeof(Index) == 8),
                  "indices must be integers of 32 or 64 bits");
    Matrix<T> matrix(format, rows, columns, values);
    matrix.offsets = offsets, matrix.indices = indices, matrix.entries = entries;
    matrix.index_dtype = sizeof(Index) == 4 ? NYS_I32 : NYS_I64;
    return matrix;
}

template <class Offsets, class Indices, class Values>
Matrix<Element<Values>> create_compressed_matrix(uint32_t format, int64_t rows, int64_t columns, const Offsets &offsets,
                                                 const Indices &indices, const Values &values) {
    const int64_t outer_size = format == NYS_CSR ? rows : columns;
    if (is_valid_dimension(outer_size))
        check_length("offsets", std::size(offsets), static_cast<uint64_t>(outer_size) + 1);
    check_length("indices", std::size(indices), std::size(values));
    return create_compressed_matrix(format, rows, columns, std::data(offsets), std::data(indices), std::data(values),
                                    static_cast<int64_t>(std::size(values)));
}

}  // namespace detail

/// Strides are in elements. If both are 0 the matrix is row-major.
template <class T>
Matrix<T> dense(int64_t rows, int64_t columns, const T *values, int64_t row_stride = 0, int64_t column_stride = 0) {
    Matrix<T> matrix(NYS_DENSE, rows, columns, values);
    matrix.row_stride = row_stride, matrix.column_stride = column_stride;
    return matrix;
}

/// A row-major container, whose length is checked.
template <class Values, class = decltype(std::declval<Values>().size())>
Matrix<detail::Element<Values>> dense(int64_t rows, int64_t columns, const Values &values) {
    if (detail::is_valid_dimension(rows) && detail::is_valid_dimension(columns))
        detail::check_length("values", std::size(values), static_cast<uint64_t>(rows * columns));
    return dense(rows, columns, std::data(values));
}

/// Takes `offsets, indices, values` as containers, whose lengths are checked, or as pointers and then `entries`.
template <class... Arrays>
auto csr(int64_t rows, int64_t columns, const Arrays &...arrays) {
    return detail::create_compressed_matrix(NYS_CSR, rows, columns, arrays...);
}

/// Like `csr`, by columns.
template <class... Arrays>
auto csc(int64_t rows, int64_t columns, const Arrays &...arrays) {
    return detail::create_compressed_matrix(NYS_CSC, rows, columns, arrays...);
}

/// A symmetric matrix of order n, defined by its products with blocks of vectors.
template <class T>
struct Operator {
    int64_t n;
    /// Sets y to A x, for blocks of n rows and `columns` columns. It reports a failure by throwing.
    std::function<void(const T *x, T *y, int64_t columns)> multiply;
    /// Whether each vector of a block is contiguous. Otherwise the blocks are row-major.
    bool column_major = false;
};

/// A matrix of any shape, defined by its products and those of its transpose, as in `Operator`.
template <class T>
struct RectangularOperator {
    int64_t rows, columns;
    std::function<void(const T *x, T *y, int64_t count)> multiply, multiply_transposed;
    bool column_major = false;
};

template <class T>
struct Eigenpairs {
    /// Ordered from the requested end of the spectrum.
    std::vector<double> values;
    /// (k, n): one eigenvector after another.
    std::vector<T> vectors;
    int64_t n = 0;
    /// Only `eigs` sets these fields, which are as in `nys_eigenpairs`.
    std::vector<double> residuals;
    int64_t passes = 0, products = 0, converged = 0;

    const T *vector(size_t index) const { return &vectors.at(index * static_cast<size_t>(n)); }
    /// The eigenvectors as the columns of a matrix, which is the format of `EigsArgs::start`.
    Matrix<T> matrix() const { return dense(n, static_cast<int64_t>(values.size()), vectors.data(), 1, n); }
};

template <class T>
struct SingularTriplets {
    /// Largest first.
    std::vector<double> values;
    /// (k, rows) and (k, columns): one singular vector after another.
    std::vector<T> left_vectors, right_vectors;
    int64_t rows = 0, columns = 0;
    /// These fields are as in `nys_singular_triplets`.
    std::vector<double> residuals;
    int64_t passes = 0, products = 0, converged = 0;

    const T *left_vector(size_t index) const { return &left_vectors.at(index * static_cast<size_t>(rows)); }
    const T *right_vector(size_t index) const { return &right_vectors.at(index * static_cast<size_t>(columns)); }
};

/// A solver or a stream of tiles did not converge, or a solver was cancelled.
template <class T, class Result = Eigenpairs<T>>
class Unfinished : public Error {
  public:
    Unfinished(const Error &error, Result reached)
        : Error(error), reached_(std::make_shared<Result>(std::move(reached))) {}
    const Result &reached() const noexcept { return *reached_; }

  private:
    /// Shared, since copying an exception must not throw.
    std::shared_ptr<const Result> reached_;
};

template <class T>
using UnfinishedSvd = Unfinished<T, SingularTriplets<T>>;

struct EigsArgs {
    /// Initial estimates of 1 to k eigenvectors, as the columns of a dense matrix.
    std::optional<nys_matrix> start;
    /// Returns whether to continue.
    std::function<bool(const nys_eigs_status &)> progress;
    /// The minimum interval between calls to `progress`, in seconds.
    double progress_interval = 0;
};

namespace detail {

/// Allocates k pairs, unless the C API will reject `k`, and returns a C struct that points to them.
template <class T>
nys_eigenpairs allocate_eigenpairs(Eigenpairs<T> &pairs, int64_t n, int64_t k) {
    if (is_valid_dimension(n) && k > 0 && k <= n) {
        pairs.vectors.resize(static_cast<size_t>(n * k));
        pairs.values.resize(static_cast<size_t>(k));
    }
    pairs.n = n;
    nys_eigenpairs fields = NYS_EIGENPAIRS_INIT;
    fields.values = pairs.values.data(), fields.vectors = pairs.vectors.data();
    fields.dtype = dtype_of<T>, fields.column_major = 1;
    return fields;
}

/// Calls `nys_eigs` or `nys_svds`. `fields` is its output struct, which points into `result`.
template <class T, class Result, class Fields, class Function>
Result run_solver(Function function, const Matrix<T> &matrix, int64_t k, const std::string &options,
                  const EigsArgs &args, CallbackGuard &guard, Result &result, Fields fields) {
    struct Context {
        const EigsArgs &args;
        CallbackGuard &guard;
    } context{args, guard};
    nys_eigs_args c_args = NYS_EIGS_ARGS_INIT;
    c_args.progress_interval = args.progress_interval;
    if (args.start) c_args.start = &*args.start;
    if (args.progress) {
        c_args.progress_context = &context;
        c_args.progress = [](void *opaque, const nys_eigs_status *status) -> int32_t {
            auto &state = *static_cast<Context *>(opaque);
            bool should_continue = false;
            state.guard.run([&] { should_continue = state.args.progress(*status); });
            return !should_continue;
        };
    }
    result.residuals.resize(result.values.size());
    fields.residuals = result.residuals.data();
    const auto take_result = [&] {
        result.passes = fields.passes, result.products = fields.products, result.converged = fields.converged;
        return std::move(result);
    };
    try {
        guard.call(function, &matrix, k, to_c_string(options, "options"), &c_args, &fields);
    } catch (const Error &error) {
        if (guard.has_exception() || (error.status() != NYS_NOT_CONVERGED && error.status() != NYS_CANCELLED)) throw;
        throw Unfinished<T, Result>(error, take_result());
    }
    return take_result();
}

template <class T>
Eigenpairs<T> run_eigs(const Matrix<T> &matrix, int64_t k, const std::string &options, const EigsArgs &args,
                       CallbackGuard &guard) {
    Eigenpairs<T> pairs;
    const nys_eigenpairs fields = allocate_eigenpairs(pairs, matrix.rows == matrix.columns ? matrix.rows : 0, k);
    return run_solver(nys_eigs, matrix, k, options, args, guard, pairs, fields);
}

template <class T>
SingularTriplets<T> run_svds(const Matrix<T> &matrix, int64_t k, const std::string &options, const EigsArgs &args,
                             CallbackGuard &guard) {
    SingularTriplets<T> triplets;
    const int64_t rows = triplets.rows = matrix.rows, columns = triplets.columns = matrix.columns;
    if (is_valid_dimension(rows) && is_valid_dimension(columns) && k > 0 && k <= rows && k <= columns) {
        triplets.values.resize(static_cast<size_t>(k));
        triplets.left_vectors.resize(static_cast<size_t>(rows * k));
        triplets.right_vectors.resize(static_cast<size_t>(columns * k));
    }
    nys_singular_triplets fields = NYS_SINGULAR_TRIPLETS_INIT;
    fields.values = triplets.values.data(), fields.column_major = 1;
    fields.left_vectors = triplets.left_vectors.data(), fields.right_vectors = triplets.right_vectors.data();
    return run_solver(nys_svds, matrix, k, options, args, guard, triplets, fields);
}

/// A `nys_matrix` that calls an operator's functions, which must outlive it. `guard` stores their exceptions.
template <class T>
struct OperatorMatrix : Matrix<T> {
    using Function = std::function<void(const T *, T *, int64_t)>;

    OperatorMatrix(int64_t row_count, int64_t column_count, bool column_major, const Function &forward,
                   const Function *transposed)
        : Matrix<T>(column_major ? NYS_OPERATOR_COLUMNS : NYS_OPERATOR, row_count, column_count, nullptr),
          functions{&forward, transposed} {
        this->context = this;
        if (forward) this->multiply = call_function<0>;
        if (transposed && *transposed) this->multiply_transposed = call_function<1>;
    }
    OperatorMatrix(const OperatorMatrix &) = delete;
    OperatorMatrix &operator=(const OperatorMatrix &) = delete;

    template <size_t Index>
    static int32_t call_function(void *opaque, const void *x, void *y, int64_t count) {
        auto &self = *static_cast<OperatorMatrix *>(opaque);
        return self.guard.run([&] { (*self.functions[Index])(static_cast<const T *>(x), static_cast<T *>(y), count); });
    }

    const Function *functions[2];
    CallbackGuard guard;
};

}  // namespace detail

/// k eigenpairs of a symmetric matrix. If it stops early, it throws `Unfinished<T>` with the partial result.
template <class T>
Eigenpairs<T> eigs(const Matrix<T> &matrix, int64_t k, const std::string &options = "", const EigsArgs &args = {}) {
    detail::CallbackGuard guard;
    return detail::run_eigs(matrix, k, options, args, guard);
}

template <class T>
Eigenpairs<T> eigs(const Operator<T> &op, int64_t k, const std::string &options = "", const EigsArgs &args = {}) {
    detail::OperatorMatrix<T> matrix(op.n, op.n, op.column_major, op.multiply, nullptr);
    return detail::run_eigs<T>(matrix, k, options, args, matrix.guard);
}

/// The k largest singular values and their vectors. If it stops early, it throws `UnfinishedSvd<T>`. It takes no start.
template <class T>
SingularTriplets<T> svds(const Matrix<T> &matrix, int64_t k, const std::string &options = "",
                         const EigsArgs &args = {}) {
    detail::CallbackGuard guard;
    return detail::run_svds(matrix, k, options, args, guard);
}

template <class T>
SingularTriplets<T> svds(const RectangularOperator<T> &op, int64_t k, const std::string &options = "",
                         const EigsArgs &args = {}) {
    detail::OperatorMatrix<T> matrix(op.rows, op.columns, op.column_major, op.multiply, &op.multiply_transposed);
    return detail::run_svds<T>(matrix, k, options, args, matrix.guard);
}

/// The randomised Nyström approximation of G Gᵀ. `test` is a dense test matrix; by default it is Gaussian.
template <class T>
Eigenpairs<T> nystrom(const Matrix<T> &matrix, int64_t rank, const std::string &options = "",
                      const std::optional<nys_matrix> &test = std::nullopt) {
    Eigenpairs<T> pairs;
    nys_eigenpairs fields = detail::allocate_eigenpairs(pairs, matrix.rows, rank);
    detail::call(nys_nystrom, &matrix, rank, detail::to_c_string(options, "options"), test ? &*test : nullptr, &fields);
    return pairs;
}

/// Owns a `nys_stream`. A moved-from object has a null handle, and its calls throw.
class Stream : public detail::Handle<nys_stream, nys_stream_destroy, nys_stream_save, nys_stream_load,
                                     nys_stream_save_buffer, nys_stream_load_buffer> {
  public:
    Stream(int64_t n, int64_t k, const std::string &options = "")
        : Handle(nys_stream_create, n, k, detail::to_c_string(options, "options")), n_(n), k_(k) {}

    /// Each row is a sample.
    void push_samples(const nys_matrix &samples) { detail::call(nys_stream_push_samples, get(), &samples); }

    void push_tile(const nys_matrix &tile, int64_t row, int64_t column, double share = 0) {
        detail::call(nys_stream_push_tile, get(), &tile, row, column, share);
    }

    /// Throws `Unfinished<T>` if tiles have covered the matrix unevenly, or too few times.
    template <class T = double>
    Eigenpairs<T> read() const {
        static_assert(dtype_of<T> != 0, "eigenvectors must be float or double");
        Eigenpairs<T> pairs;
        nys_eigenpairs fields = detail::allocate_eigenpairs(pairs, n_, k_);
        try {
            detail::call(nys_stream_read, get(), &fields);
        } catch (const Error &error) {
            if (error.status() != NYS_NOT_CONVERGED) throw;
            throw Unfinished<T>(error, std::move(pairs));
        }
        return pairs;
    }

    /// The number of samples or tiles that have been pushed.
    uint64_t count() const {
        uint64_t push_count = 0;
        detail::call(nys_stream_count, get(), &push_count);
        return push_count;
    }

  private:
    int64_t n_, k_;
};

}  // namespace nystep

#endif  // NYSTEP_EIGS_HPP
