// The eigensolvers' C++ interface, against closed forms.

#include <nystep_eigs.hpp>

#include "check.hpp"

constexpr int N = 200;
const double PI = std::acos(-1);

/// The Laplacian of a path with fixed ends: 2 on the diagonal and -1 beside it.
template <class T, class Index>
struct PathLaplacian {
    PathLaplacian() {
        for (int row = 0; row < N; row++) {
            for (int column = std::max(row - 1, 0); column <= std::min(row + 1, N - 1); column++) {
                indices.push_back(static_cast<Index>(column));
                values.push_back(dense_values[static_cast<size_t>(row * N + column)] = row == column ? 2 : -1);
            }
            offsets.push_back(static_cast<Index>(values.size()));
        }
    }

    std::vector<Index> offsets = {0}, indices;
    std::vector<T> values, dense_values = std::vector<T>(N * N);
};

template <class T>
static nystep::Operator<T> create_path_operator(bool column_major) {
    const auto multiply = [=](const T *x, T *y, int64_t columns) {
        const int64_t row_stride = column_major ? 1 : columns;
        for (int64_t index = 0; index < N * columns; index++) {
            const int64_t row = index / row_stride % N;
            y[index] = 2 * x[index] - (row > 0 ? x[index - row_stride] : 0) - (row < N - 1 ? x[index + row_stride] : 0);
        }
    };
    return {N, multiply, column_major};
}

/// The j-th smallest eigenvalue is 2 - 2 cos θ with θ = jπ / (N + 1), and its vector is sin iθ.
template <class T>
static void check_smallest(const nystep::Eigenpairs<T> &pairs, double tolerance) {
    CHECK(pairs.values.size() == 3 && pairs.converged == 3 && pairs.passes > 0 && pairs.products >= pairs.passes);
    for (size_t j = 0; j < 3; j++) {
        const double angle = static_cast<double>(j + 1) * PI / (N + 1);
        double cosine = 0;
        for (int i = 0; i < N; i++) cosine += pairs.vector(j)[i] * std::sin((i + 1) * angle) * std::sqrt(2.0 / (N + 1));
        CHECK(std::abs(pairs.values[j] - (2 - 2 * std::cos(angle))) < tolerance);
        CHECK(std::abs(std::abs(cosine) - 1) < 100 * tolerance && pairs.residuals[j] < 1e-3);
    }
}

template <class T, class Index>
static void check_each_format(double tolerance) {
    const auto [offsets, indices, values, dense_values] = PathLaplacian<T, Index>();
    const auto pairs = nystep::eigs(nystep::csr(N, N, offsets, indices, values), 3, "which=smallest");
    check_smallest(pairs, tolerance);
    const auto entries = static_cast<int64_t>(values.size());
    for (const auto &matrix : {nystep::csc(N, N, offsets.data(), indices.data(), values.data(), entries),
                               nystep::dense(N, N, dense_values), nystep::dense(N, N, &dense_values.back(), -1, -N)})
        check_smallest(nystep::eigs(matrix, 3, "which=smallest"), tolerance);
    for (const bool column_major : {false, true})
        for (const char *options : {"which=smallest", "which=smallest block_size=auto"})
            check_smallest(nystep::eigs(create_path_operator<T>(column_major), 3, options), tolerance);
}

static void all_formats_match_the_closed_form() {
    check_each_format<double, int32_t>(1e-10), check_each_format<float, size_t>(1e-5);
    // By default an operator gets eight columns in every call.
    const auto pairs = nystep::eigs(create_path_operator<double>(false), 1);
    CHECK(pairs.products == 8 * pairs.passes);
}

static void an_unfinished_solve_is_a_warm_start() {
    const auto op = create_path_operator<double>(false);
    const int64_t cold_passes = nystep::eigs(op, 3, "which=smallest").passes;
    nystep::EigsArgs args;
    args.progress = [&](const nys_eigs_status &status) { return status.passes < cold_passes * 3 / 4; };
    nystep::Eigenpairs<double> partial;
    try {
        nystep::eigs(op, 3, "which=smallest", args);
    } catch (const nystep::Unfinished<double> &unfinished) {
        CHECK(unfinished.status() == NYS_CANCELLED);
        partial = unfinished.reached();
    }
    CHECK(partial.passes >= cold_passes * 3 / 4 && partial.converged < 3 && partial.residuals[2] > 0);
    const auto warm = nystep::eigs(op, 3, "which=smallest", {partial.matrix(), nullptr});
    check_smallest(warm, 1e-10);
    CHECK(warm.passes < cold_passes);
    args.progress_interval = 3600;
    check_smallest(nystep::eigs(op, 3, "which=smallest", args), 1e-10);
    CHECK_THROWS(NYS_NOT_CONVERGED, "passes", nystep::eigs(op, 3, "max_passes=3"));
}

static void invalid_arguments_are_rejected() {
    PathLaplacian<double, int32_t> path;
    const auto matrix = nystep::csr(N, N, path.offsets, path.indices, path.values);
    for (const int64_t k : {int64_t{-1}, int64_t{0}, int64_t{N + 1}, INT64_MAX})
        CHECK_THROWS(NYS_INVALID_ARGUMENT, k < 0 ? "negative" : "number of eigenpairs", nystep::eigs(matrix, k));
    CHECK_THROWS(NYS_INVALID_OPTION, "which", nystep::eigs(matrix, 2, "wich=largest"));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "square", nystep::eigs(nystep::dense(N / 2, 2 * N, path.dense_values), 2));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "negative", nystep::eigs(nystep::dense(-N, -N, path.dense_values), 2));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "values must have 40200", nystep::dense(N, N + 1, path.dense_values));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "offsets must have 202",
                 nystep::csc(N, N + 1, path.offsets, path.indices, path.values));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "indices must have",
                 nystep::csr(N, N, path.offsets, path.indices, path.dense_values));
    path.values[1] = 5;
    CHECK_THROWS(NYS_NOT_SYMMETRIC, "symmetric", nystep::eigs(matrix, 2));

    const nystep::Operator<float> failing_operator{N, [](auto...) { throw std::runtime_error("disk read failed"); }};
    CHECK_THROWS(NYS_CALLBACK, "disk read failed", nystep::eigs(failing_operator, 2));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "multiply", nystep::eigs(nystep::Operator<float>{N, nullptr}, 2));
    const auto interrupt = [](const nys_eigs_status &) -> bool { throw std::runtime_error("interrupted"); };
    CHECK_THROWS(NYS_CANCELLED, "interrupted",
                 nystep::eigs(create_path_operator<float>(true), 2, "", {std::nullopt, interrupt}));
}

/// The difference operator D of shape (N + 1, N), for which DᵀD is the path's Laplacian.
static void svds_matches_the_closed_form() {
    std::vector<double> entries((N + 1) * N);
    for (size_t column = 0; column < N; column++) entries[column * (N + 1)] = 1, entries[column * (N + 1) + N] = -1;
    const auto multiply = [](const double *x, double *y, int64_t count) {
        for (int64_t index = 0; index < (N + 1) * count; index++)
            y[index] = (index < N * count ? x[index] : 0) - (index >= count ? x[index - count] : 0);
    };
    const auto multiply_transposed = [](const double *x, double *y, int64_t count) {
        for (int64_t index = 0; index < N * count; index++) y[index] = x[index] - x[index + count];
    };
    const auto matrix = nystep::dense(N + 1, N, entries);
    const nystep::RectangularOperator<double> op{N + 1, N, multiply, multiply_transposed};
    for (const auto &triplets : {nystep::svds(matrix, 3), nystep::svds(op, 3)}) {
        for (size_t index = 0; index < 3; index++) {
            const double value = triplets.values[index];
            CHECK(std::abs(value - 2 * std::cos(static_cast<double>(index + 1) * PI / (2 * N + 2))) < 1e-12);
            std::vector<double> image(N + 1);
            multiply(triplets.right_vector(index), image.data(), 1);
            for (size_t row = 0; row <= N; row++)
                CHECK(std::abs(image[row] - value * triplets.left_vector(index)[row]) < 1e-10);
        }
    }
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "singular values", nystep::svds(matrix, N + 1));
    const nystep::RectangularOperator<double> one_sided{N + 1, N, multiply, nullptr};
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "multiply_transposed", nystep::svds(one_sided, 2));
    size_t reached_count = 0;
    try {
        nystep::svds(matrix, 2, "max_passes=3");
    } catch (const nystep::UnfinishedSvd<double> &error) {
        reached_count = error.reached().values.size();
    }
    CHECK(reached_count == 2);
}

static void nystrom_is_exact_at_the_matrixs_rank() {
    // Its rows 1 and 3 are orthogonal, with lengths 5 and 2.
    const std::vector<float> g = {0, 0, 0, 3, 4, 0, 0, 0, 0, 0, 0, 2}, test = {1, 1, 1, 2, 1, 1, 1, -1};
    const auto matrix = nystep::dense(4, 3, g);
    for (const auto &pairs : {nystep::nystrom(matrix, 2), nystep::nystrom(matrix, 2, "", nystep::dense(4, 2, test))}) {
        CHECK(compute_relative_error(pairs.values, {25, 4}) < 1e-4);
        CHECK(std::abs(pairs.vector(0)[1]) > 0.9999 && std::abs(pairs.vector(1)[3]) > 0.9999);
    }
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "test", nystep::nystrom(matrix, 2, "", matrix));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "5", nystep::nystrom(matrix, 5));
}

static void a_stream_of_samples_moves_and_resumes() {
    constexpr int64_t n = 30, count = 500;
    const auto create_batch = [](size_t seed) {
        std::vector<float> samples = generate_noise(n * count, seed);
        for (size_t index = 0; index < samples.size(); index += n) samples[index + 7] *= 10, samples[index + 2] *= 5;
        return samples;
    };
    nystep::Stream first(n, 2), from_file(n, 2), from_memory(n, 2);
    first.push_samples(nystep::dense(count, n, create_batch(0)));
    first.save("stream.safetensors"), from_file.load("stream.safetensors");
    const std::string bytes = first.save_buffer();
    from_memory.load_buffer(bytes.data(), bytes.size());
    nystep::Stream moved = std::move(first);
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "null", first.read());
    for (nystep::Stream *stream : {&moved, &from_file, &from_memory})
        for (size_t seed = 1; seed < 8; seed++) stream->push_samples(nystep::dense(count, n, create_batch(seed)));

    const auto pairs = moved.read();
    CHECK(moved.count() == 8 * count && compute_relative_error(pairs.values, {100, 25}) < 0.1);
    CHECK(std::abs(pairs.vector(0)[7]) > 0.99 && std::abs(moved.read<float>().vector(1)[2]) > 0.99);
    CHECK(from_file.read().vectors == pairs.vectors && from_memory.read().vectors == pairs.vectors);
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "columns", moved.push_samples(nystep::dense(n, count, create_batch(0))));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "only 3 rows", nystep::Stream(3, 4));
}

static void a_stream_of_tiles_finds_the_leading_pair() {
    // A = 10 u uᵀ with a constant u, in four tiles.
    constexpr int64_t half = 10;
    const std::vector<double> tile(half * half, 10.0 / (2 * half));
    nystep::Stream stream(2 * half, 1);
    stream.push_tile(nystep::dense(half, half, tile), 0, 0);
    bool is_unfinished = false;
    try {
        stream.read();
    } catch (const nystep::Unfinished<double> &error) {
        is_unfinished = error.status() == NYS_NOT_CONVERGED && error.reached().values.at(0) > 0;
    }
    CHECK(is_unfinished);
    std::mt19937 random;
    int64_t order[] = {0, 1, 2, 3};
    for (int pass = 0; pass < 60; pass++) {
        std::shuffle(order, order + 4, random);
        for (int64_t index : order)
            stream.push_tile(nystep::dense(half, half, tile), index / 2 * half, index % 2 * half);
    }
    const auto pairs = stream.read();
    double sum = 0;
    for (double entry : pairs.vectors) sum += entry;
    CHECK(std::abs(pairs.values[0] - 10) < 1 && std::abs(sum) / std::sqrt(2 * half) > 0.99);
}

int main(int argc, char **argv) {
    return run_checks(argc, argv,
                      {{"formats", all_formats_match_the_closed_form},
                       {"warm-start", an_unfinished_solve_is_a_warm_start},
                       {"validation", invalid_arguments_are_rejected},
                       {"svds", svds_matches_the_closed_form},
                       {"nystrom", nystrom_is_exact_at_the_matrixs_rank},
                       {"samples", a_stream_of_samples_moves_and_resumes},
                       {"tiles", a_stream_of_tiles_finds_the_leading_pair}});
}
