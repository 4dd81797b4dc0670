// Row shards and partitioned parameters in real MPI processes. Each also runs the unsharded problem as a reference.

#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include "check.hpp"

using nystep::Optimizer, nystep::Param;
using FloatVector = std::vector<float>;

constexpr int64_t ROWS = 60, COLUMNS = 40;
constexpr size_t STEPS = 12;
static int rank, rank_count;

/// The element count of each collective so far.
static std::vector<int64_t> collective_sizes;

static nystep::StepArgs create_distributed_args() {
    nystep::StepArgs args(0.1);
    args.reduce = [](void *data, int64_t count, nys_dtype dtype, void *) {
        collective_sizes.push_back(count);
        const MPI_Datatype type = dtype == NYS_F64 ? MPI_DOUBLE : MPI_FLOAT;
        MPI_Allreduce(MPI_IN_PLACE, data, static_cast<int>(count), type, MPI_SUM, MPI_COMM_WORLD);
    };
    return args;
}

/// Of full rank, with a spectrum that decays along fixed directions, so that the bases have no ties to break.
static FloatVector create_gradient(size_t step, size_t rows = ROWS, size_t columns = COLUMNS) {
    const size_t term_count = 16;
    const FloatVector left = generate_noise(rows * term_count, 1), right = generate_noise(columns * term_count, 2),
                      core = generate_noise(term_count, 10 + step);
    FloatVector matrix = generate_noise(rows * columns, 100 + step);
    for (size_t index = 0; index < matrix.size(); index++) {
        matrix[index] *= 0.05f;
        for (size_t k = 0; k < term_count; k++)
            matrix[index] += std::pow(0.8f, static_cast<float>(k)) * (1 + 0.3f * core[k]) *
                             left[index / columns * term_count + k] * right[index % columns * term_count + k];
    }
    return matrix;
}

struct RowRange {
    int64_t first = 0, end = ROWS;

    FloatVector slice(const FloatVector &full) const {
        const auto columns = static_cast<int64_t>(full.size()) / ROWS;
        return {full.begin() + first * columns, full.begin() + end * columns};
    }
};

/// This process's rows in three partitions: an even one, and two in which rank 0 has one row and no rows.
static std::vector<RowRange> get_partitions() {
    std::vector<RowRange> partitions = {{ROWS * rank / rank_count, ROWS * (rank + 1) / rank_count}};
    for (const int64_t first_shard_rows : {1, 0}) {
        const auto get_boundary = [&](int64_t index) {
            return index ? first_shard_rows + (ROWS - first_shard_rows) * (index - 1) / (rank_count - 1) : 0;
        };
        partitions.push_back({get_boundary(rank), get_boundary(rank + 1)});
    }
    return partitions;
}

/// Sharded matrices and a sharded vector, and a matrix that is replicated in every process.
struct Run {
    Run(const std::string &rule, std::optional<RowRange> shard, size_t count = 1)
        : opt("rank=8 clip_norm=1 weight_decay=0.1 threads=1 shard_batches=1 rule=" + rule),
          rows(shard.value_or(RowRange())),
          matrices(count, rows.slice(FloatVector(ROWS * COLUMNS))),
          vector(rows.slice(FloatVector(ROWS))) {
        const auto add_param = [&](Param param) { opt.add_param(shard ? param.shard(ROWS, rows.first) : param); };
        for (size_t index = 0; index < count; index++) add_param({"", {rows.end - rows.first, COLUMNS}});
        add_param({"vector", {rows.end - rows.first}});
        opt.add_param({"replicated", {ROWS, COLUMNS}});
    }

    void step(const FloatVector &grad, const nystep::StepArgs &args) {
        const FloatVector matrix_grad = rows.slice(grad),
                          vector_grad = rows.slice(FloatVector(grad.begin(), grad.begin() + ROWS));
        std::vector<nystep::Tensors> tensors;
        const FloatVector replicated_grad = create_gradient(opt.report().steps_applied);
        for (FloatVector &matrix : matrices) tensors.push_back({matrix, matrix_grad});
        tensors.insert(tensors.end(), {{vector, vector_grad}, {replicated, replicated_grad}});
        opt.step(tensors, args);
    }

    void train(size_t first, size_t last, const nystep::StepArgs &args) {
        for (size_t index = first; index < last; index++) step(create_gradient(index), args);
    }

    std::vector<FloatVector> get_weights() const { return {matrices[0], vector, replicated}; }

    Optimizer opt;
    RowRange rows;
    std::vector<FloatVector> matrices;
    FloatVector vector, replicated = FloatVector(ROWS * COLUMNS);
};

static void shards_match_one_process() {
    for (const char *rule : {"clean", "clean-core", "muon", "adamw", "sgd"}) {
        Run reference(rule, std::nullopt);
        reference.train(0, STEPS, 0.1);
        CHECK(reference.matrices[0] != FloatVector(ROWS * COLUMNS) && reference.opt.report().grad_norm > 1);
        for (const RowRange rows : get_partitions()) {
            Run run(rule, rows);
            run.train(0, STEPS, create_distributed_args());
            CHECK(compute_relative_error(run.matrices[0], rows.slice(reference.matrices[0])) < 1e-4);
            CHECK(compute_relative_error(run.vector, rows.slice(reference.vector)) < 1e-4 &&
                  compute_relative_error(run.replicated, reference.replicated) < 1e-4);
            CHECK(std::abs(run.opt.report().grad_norm / reference.opt.report().grad_norm - 1) < 1e-6);
            FloatVector root_weights = run.replicated;
            MPI_Bcast(root_weights.data(), ROWS * COLUMNS, MPI_FLOAT, 0, MPI_COMM_WORLD);
            CHECK(root_weights == run.replicated);
        }
    }
}

/// Bit 0 is the mesh axis of all processes, and bit 1 an axis of one process. Each matrix is divided along both.
static void mesh_shards_match_one_process() {
    nystep::StepArgs args(0.1);
    args.mesh_reduce = [](void *data, int64_t count, nys_dtype dtype, uint32_t mesh_axes, void *stream) {
        if (mesh_axes != 2) create_distributed_args().reduce(data, count, dtype, stream);
    };
    const RowRange rows = get_partitions()[0];
    const int64_t row_count = rows.end - rows.first;
    const int64_t first = COLUMNS * rank / rank_count, end = COLUMNS * (rank + 1) / rank_count;
    const std::string options = "rank=8 clip_norm=1 threads=1";
    Optimizer reference(options), opt(options);
    // The second parameter is the transpose of the first, so its columns are the rows in memory.
    reference.add_param({"rows", {ROWS, COLUMNS}});
    reference.add_param(Param("columns", {COLUMNS, ROWS}).strides({1, COLUMNS}));
    opt.add_param(Param("rows", {row_count, COLUMNS}).shard(ROWS, rows.first).row_mesh_axes(1)
                      .column_shard(COLUMNS, 0).column_mesh_axes(2).column_state_range(first, end));
    opt.add_param(Param("columns", {COLUMNS, row_count}).strides({1, COLUMNS}).shard(COLUMNS, 0).row_mesh_axes(2)
                      .column_shard(ROWS, rows.first).column_mesh_axes(1).row_state_range(first, end));
    std::vector<FloatVector> expected(2, FloatVector(ROWS * COLUMNS)), actual(2, rows.slice(expected[0]));
    for (size_t step = 0; step < STEPS; step++) {
        const FloatVector grad = create_gradient(step), local_grad = rows.slice(grad);
        reference.step({{expected[0], grad}, {expected[1], grad}}, 0.1);
        opt.step({{actual[0], local_grad}, {actual[1], local_grad}}, args);
    }
    for (const size_t index : {0, 1}) CHECK(compute_relative_error(actual[index], rows.slice(expected[index])) < 1e-4);
}

static void collectives_do_not_grow_with_the_parameters() {
    for (const std::string rule : {"clean", "clean-core", "adamw"}) {
        const auto count_collectives = [&](size_t matrix_count) {
            collective_sizes.clear();
            Run(rule, get_partitions()[0], matrix_count).train(0, STEPS, create_distributed_args());
            return collective_sizes.size();
        };
        CHECK(count_collectives(1) == count_collectives(20) && (collective_sizes.size() == STEPS) == (rule == "adamw"));
    }
}

static void a_nan_on_one_rank_makes_all_skip() {
    for (const RowRange rows : get_partitions()) {
        Run run("clean", rows);
        run.train(0, 3, create_distributed_args());
        const auto before = run.get_weights();
        FloatVector grad = create_gradient(3);
        grad.back() = NAN;
        run.step(grad, create_distributed_args());
        CHECK(contains(run.opt.skip_reason().value(), rank == rank_count - 1 ? "\"param0\"" : "another process"));
        CHECK(run.get_weights() == before);
        run.train(3, 4, create_distributed_args());
        CHECK(!run.opt.skip_reason() && run.get_weights() != before);
    }
}

/// The last process fails at its `call`th collective. The others fail there too, as with a fault-tolerant library.
static nystep::StepArgs create_failing_args(size_t call) {
    nystep::StepArgs args(0.1);
    args.reduce = [call, calls = size_t{0}](auto... arguments) mutable {
        int failed = calls++ == call && rank == rank_count - 1;
        MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        if (failed) throw std::runtime_error("a process has exited");
        create_distributed_args().reduce(arguments...);
    };
    return args;
}

static void a_failing_callback_returns_a_status() {
    const RowRange rows = get_partitions()[0];
    Run run("clean", rows);
    // The tenth step refreshes, and so has every kind of collective.
    run.train(0, 9, create_distributed_args());
    const auto before = run.get_weights();
    const std::string checkpoint = run.opt.save_buffer();
    collective_sizes.clear();
    run.train(9, 10, create_distributed_args());
    const auto expected = run.get_weights();
    const auto restore = [&] {
        run.matrices[0] = before[0], run.vector = before[1], run.replicated = before[2];
        run.opt.load_buffer(checkpoint.data(), checkpoint.size());
    };
    for (size_t call = 0, calls = collective_sizes.size(); call < calls; call++) {
        restore();
        CHECK_THROWS(NYS_CALLBACK, "a process has exited", run.step(create_gradient(9), create_failing_args(call)));
        CHECK((run.get_weights() == before && run.opt.save_buffer() == checkpoint) == (call == 0));
        if (call > 0) restore();
        run.train(9, 10, create_distributed_args());
        CHECK(run.get_weights() == expected);
    }
}

static void invalid_arguments_are_rejected() {
    for (const std::string rule : {"soap", "stiefel"})
        CHECK_THROWS(NYS_UNSUPPORTED, "\"w\": rule " + rule + " does not support a shard",
                     Optimizer("rule=" + rule).add_param(Param("w", {4, 6}).shard(4 * rank_count, 4 * rank)));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "\"w\": its 4 rows", Optimizer().add_param(Param("w", {4, 6}).shard(6, 3)));

    // Each of these would leave the processes waiting for different sums.
    const auto check_mismatch = [](const std::string &options, const Param &param, bool has_gradient = true) {
        Optimizer opt("threads=1 " + options);
        opt.add_param(Param(param).shard(40 * rank_count, 40 * rank));
        FloatVector weights(40 * 50), grad = generate_noise(40 * 50, 0);
        CHECK_THROWS(NYS_INVALID_ARGUMENT, "disagree",
                     opt.step({{weights, has_gradient ? grad.data() : nullptr}}, create_distributed_args()));
        CHECK(weights == FloatVector(40 * 50));
    };
    check_mismatch("", {"w", {40, 50}}, rank != 0);
    check_mismatch("", {rank ? "w" : "v", {40, 50}});
    check_mismatch("", {"w", {40, rank ? 50 : 49}});
    check_mismatch(rank ? "rank=4" : "rank=8", {"w", {40, 50}});
    check_mismatch(rank ? "rule=adamw" : "", {"w", {40, 50}});
    check_mismatch(rank ? "refresh_every=3" : "", {"w", {40, 50}});
}

static void partitioned_parameters_match_one_process() {
    const std::vector<std::vector<int64_t>> shapes = {{30, 20}, {24, 24}, {16, 40}, {30, 1}, {12, 9}};
    // With one parameter, some processes own no parameters.
    for (const size_t count : {shapes.size(), size_t{1}})
        for (const std::string rule : {"clean", "muon", "soap"}) {
            const std::string options = "rank=4 clip_norm=1 threads=1 rule=" + rule;
            Optimizer reference(options), opt(options);
            std::vector<Param> params;
            std::vector<FloatVector> expected;
            for (size_t index = 0; index < count; index++) {
                reference.add_param(params.emplace_back("w" + std::to_string(index), shapes[index]));
                expected.emplace_back(shapes[index][0] * shapes[index][1]);
            }
            const std::vector<int32_t> owners = opt.deal(params, rank, rank_count);
            std::vector<FloatVector> weights = expected, grads(count);
            for (size_t step = 0; step < STEPS; step++) {
                std::vector<nystep::Tensors> all_tensors, owned_tensors;
                for (size_t index = 0; index < count; index++) {
                    grads[index] = create_gradient(step + index, shapes[index][0], shapes[index][1]);
                    if (step == 5) grads[0][0] = NAN;
                    all_tensors.push_back({expected[index], grads[index]});
                    if (owners[index] == rank) owned_tensors.push_back({weights[index], grads[index]});
                }
                collective_sizes.clear();
                reference.step(all_tensors, 0.1), opt.step(owned_tensors, create_distributed_args());
                CHECK(collective_sizes.size() == 1 && opt.skip_reason().has_value() == (step == 5));
            }
            for (size_t index = 0; index < count; index++) {
                MPI_Bcast(weights[index].data(), static_cast<int>(weights[index].size()), MPI_FLOAT, owners[index],
                          MPI_COMM_WORLD);
                CHECK(compute_relative_error(weights[index], expected[index]) < 1e-4);
            }
            CHECK(std::abs(opt.report().grad_norm / reference.report().grad_norm - 1) < 1e-6);
        }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    run_checks(argc, argv,
               {{"shards", shards_match_one_process},
                {"mesh", mesh_shards_match_one_process},
                {"collectives", collectives_do_not_grow_with_the_parameters},
                {"nan", a_nan_on_one_rank_makes_all_skip},
                {"callback", a_failing_callback_returns_a_status},
                {"validation", invalid_arguments_are_rejected},
                {"partition", partitioned_parameters_match_one_process}});
    return MPI_Finalize();
}
