// nystep::Optimizer against the C API that it wraps.

#include <array>
#include <cstring>

#include "check.hpp"

using nystep::Optimizer, nystep::Param;
using FloatVector = std::vector<float>;

constexpr int64_t LAYERS = 2, ROWS = 12, COLUMNS = 10;
constexpr size_t MATRIX_ELEMENTS = LAYERS * ROWS * COLUMNS, TOTAL_ELEMENTS = MATRIX_ELEMENTS + ROWS;

static Optimizer create_optimizer(const std::string &options = "rank=4 clip_norm=1 weight_decay=0.1") {
    Optimizer opt(options);
    CHECK(opt.add_param(Param("w", {LAYERS, ROWS, COLUMNS}).batch_dims(1)) == 0);
    CHECK(opt.add_param(Param("b", {ROWS}).group(opt.add_group("weight_decay=0"))) == 1);
    return opt;
}

/// The weights after steps from `first` up to `last`, each taken by `step(weights, grads)`.
template <class Step>
static FloatVector train(Step step, size_t first = 0, size_t last = 4,
                         FloatVector weights = generate_noise(TOTAL_ELEMENTS, 99)) {
    for (size_t index = first; index < last; index++) step(weights, generate_noise(TOTAL_ELEMENTS, index));
    return weights;
}

static auto bind_flat_step(Optimizer &opt) {
    return [&opt](FloatVector &weights, const FloatVector &grads) { opt.step_flat({weights, grads}, 0.1); };
}

static FloatVector train_with_c_api(const char *options) {
    nys_optimizer *opt;
    const int64_t shape[] = {LAYERS, ROWS, COLUMNS};
    nys_param w = NYS_PARAM_INIT, b = NYS_PARAM_INIT;
    w.name = "w", w.shape = shape, w.ndim = 3, w.batch_dims = 1;
    b.name = "b", b.shape = shape + 1, b.ndim = 1;
    CHECK(!nys_create(options, &opt, nullptr) && !nys_add_group(opt, "weight_decay=0", &b.group, nullptr));
    CHECK(!nys_add_param(opt, &w, nullptr, nullptr) && !nys_add_param(opt, &b, nullptr, nullptr));
    const FloatVector result = train([&](FloatVector &weights, const FloatVector &grads) {
        void *const weight_pointers[] = {&weights[0], &weights[MATRIX_ELEMENTS]};
        const void *const grad_pointers[] = {&grads[0], &grads[MATRIX_ELEMENTS]};
        nys_step_args args = NYS_STEP_ARGS_INIT;
        args.lr = 0.1;
        CHECK(!nys_step(opt, weight_pointers, grad_pointers, 2, &args, nullptr));
    });
    nys_destroy(opt);
    return result;
}

static void each_step_overload_matches_the_c_api() {
    const char *options = "rank=4 weight_decay=0.1";
    const FloatVector expected = train_with_c_api(options);
    CHECK(compute_relative_error(expected, generate_noise(TOTAL_ELEMENTS, 99)) > 0.05);
    std::array<Optimizer, 4> opts = {create_optimizer(options), create_optimizer(options), create_optimizer(options),
                                     create_optimizer(options)};
    CHECK(expected == train(bind_flat_step(opts[0])));
    CHECK(expected == train([&](FloatVector &w, const FloatVector &g) {
              opts[1].step({{&w[0], &g[0]}, {{&w[MATRIX_ELEMENTS], ROWS}, {&g[MATRIX_ELEMENTS], ROWS}}}, 0.1);
          }));
    CHECK(expected == train([&](FloatVector &w, const FloatVector &g) {
              const std::vector<nystep::Tensors> list = {{static_cast<void *>(&w[0]), static_cast<const void *>(&g[0])},
                                                         {&w[MATRIX_ELEMENTS], &g[MATRIX_ELEMENTS]}};
              opts[2].step(list, 0.1);
          }));
    CHECK(expected == train([&](FloatVector &w, const FloatVector &g) {
              opts[3].step_some({1}, {{&w[MATRIX_ELEMENTS], &g[MATRIX_ELEMENTS]}}, 0.1);
              opts[3].step_some({0}, {{w, g}}, 0.1);
          }));
}

static void master_weights_write_their_bf16_copy() {
    Optimizer opt("rule=adamw"), reference("rule=adamw");
    for (const char *name : {"first", "second"}) {
        opt.add_param(Param(name, {5}).grad_dtype(NYS_BF16).copy_dtype(NYS_BF16));
        reference.add_param({name, {5}});
    }
    FloatVector masters = generate_noise(10, 0), expected = masters;
    std::vector<uint16_t> copy(10), grads(10, 0x3f80);
    grads[7] = 0xbf80;
    FloatVector f32_grads(10, 1);
    f32_grads[7] = -1;
    opt.step_flat({masters, grads, copy}, 0.1);
    reference.step_flat({expected, f32_grads}, 0.1);
    CHECK(compute_relative_error(masters, expected) < 1e-6);
    for (size_t index = 0; index < 10; index++) {
        const uint32_t bits = uint32_t{copy[index]} << 16;
        float widened;
        std::memcpy(&widened, &bits, sizeof bits);
        CHECK(std::abs(widened - masters[index]) <= std::abs(masters[index]) / 128);
    }
    Optimizer resumed;
    resumed.add_param(Param("both", {2, 5}).copy_dtype(NYS_BF16).copy_strides({6, 1}));
    std::vector<uint16_t> padded_copy(11);
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "must have 11 elements", resumed.write_copies({{masters, nullptr, copy}}));
    resumed.write_copies({{masters, nullptr, padded_copy}});
    padded_copy.erase(padded_copy.begin() + 5);
    CHECK(padded_copy == copy);
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "the copy of parameter \"first\" is a null",
                 opt.step_flat({masters, grads}, 0.1));
}

static void supports_strides_and_empty_tensors() {
    Optimizer opt("rule=sgd momentum=0");
    opt.add_param(Param("transposed", {2, 3}).dtype(NYS_F64).strides({1, 2}).grad_strides({3, 1}));
    opt.add_param(Param("backward", {2}).dtype(NYS_F64).strides({-1}).grad_strides({1}));
    opt.add_param({"", {0, 3}});
    std::vector<double> first(6), second(2);
    const std::array<double, 6> grad = {1, 2, 3, 4, 5, 6};
    FloatVector empty;
    opt.step({{first, grad}, {&second[1], grad}, {empty, empty}}, 1);
    CHECK(first == std::vector<double>{-1, -4, -2, -5, -3, -6} && second == std::vector<double>{-2, -1});
    // The last array counts the calls that had a gradient.
    const auto counts = opt.state_array(2, opt.report().params[2].state_count - 1);
    CHECK(*static_cast<const int64_t *>(counts.data) == 1);
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "stride is negative",
                 opt.step({{first, grad}, {second, grad}, {empty, empty}}, 1));
    CHECK_THROWS(NYS_UNSUPPORTED, "\"backward\"", opt.step_flat({first.data(), grad.data()}, 1));
}

static void errors_have_the_c_message() {
    nys_error err;
    nys_optimizer *handle;
    CHECK(nys_create("rnak=3", &handle, &err) == NYS_INVALID_OPTION);
    CHECK_THROWS(NYS_INVALID_OPTION, err.message, Optimizer opt("rnak=3"));

    Optimizer opt = create_optimizer();
    FloatVector w(MATRIX_ELEMENTS), b(ROWS), gw(MATRIX_ELEMENTS, 1), gb(ROWS, 1), empty;
    CHECK_THROWS(NYS_INVALID_OPTION, "layout", opt.set(0, "rank=2"));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "already registered", opt.add_param({"w", {3}}));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "negative", opt.add_param({"n", {-3}}));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "count is 1", opt.step({{b, gb}}, 0.1));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "lr", opt.step({{w, gw}, {b, gb}}, -1));
    CHECK_THROWS(NYS_OVERLAP, "\"b\"", opt.step({{w, gw}, {b, b}}, 0.1));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "no parameter 7", create_optimizer("").step_some({7}, {{b, gb}}, 0.1));
    CHECK_THROWS(NYS_IO, "no/such", opt.load("no/such/file"));
    CHECK_THROWS(NYS_BAD_CHECKPOINT, "", opt.load_buffer("0123456789", 10));

    // Errors that only the C++ types can detect.
    std::vector<double> doubles(ROWS);
    FloatVector flat_buffer(TOTAL_ELEMENTS), oversized(TOTAL_ELEMENTS + 2);
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "\"w\" must have 240 elements, not 12", opt.step({{b, gb}, {w, gw}}, 0.1));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "gradient of parameter \"b\" must have 12",
                 opt.step({{w, gw}, {b, empty}}, 0.1));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "\"b\" must be f32", opt.step({{w, gw}, {b, doubles.data()}}, 0.1));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "\"b\" must have 12 elements, not 0", opt.step_flat({flat_buffer, gw}, 0.1));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "2 more elements", opt.step_flat({oversized, flat_buffer}, 0.1));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "tensors has length 1; expected 2", opt.step_some({0, 1}, {{w, gw}}, 0.1));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "strides has length 1; expected 2",
                 opt.add_param(Param("s", {2, 2}).strides({1})));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "NUL", opt.save(std::string("a\0b", 3)));
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "NUL", opt.set(0, std::string("eps=1\0 rank=2", 13)));
    CHECK(w == FloatVector(MATRIX_ELEMENTS) && b == FloatVector(ROWS) && opt.report().steps_applied == 0);
    CHECK(opt.report().params.size() == 2);
}

static void a_skipped_step_does_not_throw() {
    Optimizer opt = create_optimizer();
    FloatVector w(MATRIX_ELEMENTS), b(ROWS), gw(MATRIX_ELEMENTS, 1), gb(ROWS, NAN);
    opt.step({{w, gw}, {b, gb}}, 0.1);
    CHECK(contains(opt.skip_reason().value(), "\"b\"") && w == FloatVector(MATRIX_ELEMENTS));
    opt.step({{w, gw}, {b, nullptr}}, 0.1);
    CHECK(!opt.skip_reason() && w[0] < 0 && b == FloatVector(ROWS));
    const nystep::Report report = opt.report();
    CHECK(report.steps_applied == 1 && report.steps_skipped == 1 && report.params[0].matrices == LAYERS);
    CHECK(report.params[1].rule == std::string("adamw") && contains(opt.describe(), "2 of 12x10"));
    opt.set(0, "nonfinite=error");
    CHECK(contains(opt.options(), "nonfinite=error") && !contains(opt.options(1), "nonfinite"));
    CHECK_THROWS(NYS_NONFINITE, "\"b\"", opt.step({{w, gw}, {b, gb}}, 0.1));
}

static_assert(!std::is_copy_constructible_v<Optimizer> && !std::is_copy_assignable_v<Optimizer>);
static_assert(std::is_nothrow_move_constructible_v<Optimizer> && std::is_nothrow_move_assignable_v<Optimizer>);
static_assert(!std::is_constructible_v<nystep::Borrowed<void>, const FloatVector &>, "weights must be writable");

static void moves_preserve_state() {
    Optimizer unmoved = create_optimizer(), first = create_optimizer();
    const FloatVector midpoint_weights = train(bind_flat_step(first), 0, 2);
    std::vector<Optimizer> optimizers;
    optimizers.push_back(std::move(first));
    while (optimizers.size() < 5) optimizers.push_back(create_optimizer());
    Optimizer last = create_optimizer("rule=sgd");
    last = std::move(optimizers[0]);
    std::swap(last, last);
    CHECK(train(bind_flat_step(last), 2, 4, midpoint_weights) == train(bind_flat_step(unmoved)));

    CHECK(!first.get());
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "null", first.describe());
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "null", first.skip_reason());
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "null", first.step({}, 0.1));
    first = create_optimizer();
    CHECK(train(bind_flat_step(first), 0, 2) == midpoint_weights);
}

static void checkpoints_resume() {
    Optimizer opt = create_optimizer(), from_file = create_optimizer(), from_memory = create_optimizer();
    const FloatVector midpoint_weights = train(bind_flat_step(opt), 0, 2);
    const std::string bytes = opt.save_buffer();
    opt.save("optimizer.safetensors");
    from_file.load("optimizer.safetensors");
    from_memory.load_buffer(bytes.data(), bytes.size());
    const FloatVector expected = train(bind_flat_step(opt), 2, 4, midpoint_weights);
    CHECK(train(bind_flat_step(from_file), 2, 4, midpoint_weights) == expected &&
          train(bind_flat_step(from_memory), 2, 4, midpoint_weights) == expected);
}

static void a_callbacks_exception_is_nested() {
    Optimizer opt("rank=2");
    opt.add_param(Param("w", {4, 6}).shard(8, 0));
    FloatVector w(24), g(24, 1);
    nystep::StepArgs args(0.1);
    args.reduce = [](auto...) { throw std::range_error("connection lost"); };
    CHECK_THROWS(NYS_CALLBACK, "returned 1: connection lost", opt.step({{w, g}}, args));
    args.reduce = [](auto...) { throw 7; };
    int nested = 0;
    try {
        try {
            opt.step({{w, g}}, args);
        } catch (const nystep::Error &error) {
            std::rethrow_if_nested(error);
        }
    } catch (int thrown) {
        nested = thrown;
    }
    CHECK(nested == 7 && w == FloatVector(24));
}

int main(int argc, char **argv) {
    return run_checks(argc, argv,
                      {{"matches-c", each_step_overload_matches_the_c_api},
                       {"master-weights", master_weights_write_their_bf16_copy},
                       {"strides", supports_strides_and_empty_tensors},
                       {"errors", errors_have_the_c_message},
                       {"skips", a_skipped_step_does_not_throw},
                       {"moves", moves_preserve_state},
                       {"checkpoints", checkpoints_resume},
                       {"callback", a_callbacks_exception_is_nested}});
}
