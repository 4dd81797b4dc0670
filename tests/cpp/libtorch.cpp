// nystep::TorchOptimizer against libtorch's AdamW and nystep::Optimizer.

#include <c10/core/StreamGuard.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/serialize.h>

#include <nystep_torch.hpp>

// libtorch's logging has a macro of this name.
#undef CHECK
#include "check.hpp"

using nystep::TorchOptimizer, nystep::TorchOptions, torch::Tensor;
using Group = torch::optim::OptimizerParamGroup;
using Tensors = std::vector<Tensor>;

/// A matrix, a convolution kernel, a vector, a scalar and an empty tensor.
static Tensors create_weights(torch::TensorOptions options = {}) {
    torch::manual_seed(0);
    Tensors tensors;
    for (const auto &shape : std::vector<std::vector<int64_t>>{{24, 16}, {8, 3, 3, 3}, {24}, {}, {0, 4}})
        tensors.push_back(torch::randn(shape).to(options, false, true).requires_grad_());
    return tensors;
}

/// Sets the gradient of each tensor that requires one. It depends only on `step` and the tensor's index.
static void backward(const Tensors &params, int64_t step) {
    torch::manual_seed(static_cast<uint64_t>(100 + step));
    for (const Tensor &param : params) {
        param.mutable_grad().reset();
        const Tensor direction = torch::randn(param.sizes()).to(param.options());
        if (param.requires_grad()) (param * direction).sum().backward();
    }
}

static void train(torch::optim::Optimizer &opt, const Tensors &params, int64_t first, int64_t last) {
    for (int64_t step = first; step < last; step++) backward(params, step), opt.step();
}

/// The largest difference in any weight.
static double compute_max_error(const Tensors &actual, const Tensors &expected) {
    double max_error = 0;
    for (size_t index = 0; index < actual.size(); index++)
        if (actual[index].numel()) {
            const Tensor difference = actual[index].cpu().to(torch::kDouble) - expected[index].cpu().to(torch::kDouble);
            const double tensor_error = difference.abs().max().item<double>();
            CHECK(std::isfinite(tensor_error));
            max_error = std::max(max_error, tensor_error);
        }
    return max_error;
}

static std::string serialize(const torch::optim::Optimizer &opt) {
    std::ostringstream stream;
    torch::save(opt, stream);
    return stream.str();
}

static void deserialize(torch::optim::Optimizer &opt, const std::string &bytes) {
    torch::load(opt, bytes.data(), bytes.size());
}

static Group create_group(Tensors params, TorchOptions options) {
    return {std::move(params), std::make_unique<TorchOptions>(options)};
}

static void adamw_tracks_libtorchs_under_a_schedule() {
    using torch::optim::AdamWOptions;
    const Tensors actual_weights = create_weights(), expected_weights = create_weights();
    TorchOptimizer opt({Group({actual_weights[0], actual_weights[1]})},
                       {0.01, "rule=adamw weight_decay=0.1 beta2=0.95 seed=1"});
    const auto defaults = AdamWOptions(0.01).weight_decay(0.1).betas({0.9, 0.95});
    torch::optim::AdamW reference({Group({expected_weights[0], expected_weights[1]})}, defaults);
    train(opt, actual_weights, 0, 3), train(reference, expected_weights, 0, 3);

    opt.add_param_group(
        create_group({actual_weights[2], actual_weights[3], actual_weights[4]}, {0.015, "weight_decay=0 lr_scale=2"}));
    reference.add_param_group({{expected_weights[2], expected_weights[3]},
                               std::make_unique<AdamWOptions>(AdamWOptions(defaults).lr(0.03).weight_decay(0))});
    torch::optim::StepLR schedule(opt, 4, 0.5), reference_schedule(reference, 4, 0.5);
    for (int64_t step = 3; step < 20; step++) {
        if (step == 10) {
            static_cast<TorchOptions &>(opt.param_groups()[0].options()).options("weight_decay=0.5");
            static_cast<AdamWOptions &>(reference.param_groups()[0].options()).weight_decay(0.5);
        }
        backward(actual_weights, step), backward(expected_weights, step);
        if (step % 3 == 0) actual_weights[1].mutable_grad().reset(), expected_weights[1].mutable_grad().reset();
        opt.step(), reference.step(), schedule.step(), reference_schedule.step();
    }
    CHECK(compute_max_error(actual_weights, expected_weights) < 1e-5 &&
          compute_max_error(actual_weights, create_weights()) > 0.05);
}

static void matches_the_cpp_optimizer() {
    const std::pair<torch::ScalarType, nys_dtype> types[] = {
        {torch::kFloat, NYS_F32}, {torch::kDouble, NYS_F64}, {torch::kBFloat16, NYS_BF16}, {torch::kHalf, NYS_F16}};
    for (const auto &[type, dtype] : types) {
        const Tensors actual_weights = create_weights(type), expected_weights = create_weights(type);
        TorchOptimizer opt(actual_weights, TorchOptions(0.01, "rank=4 clip_norm=5 weight_decay=0.1"));
        opt.set_clip_norm(1), opt.set_grad_multiplier(0.125);
        nystep::Optimizer reference("rank=4 clip_norm=1 weight_decay=0.1");
        for (size_t index = 0; index < expected_weights.size(); index++)
            reference.add_param(
                nystep::Param(c10::str("group0.param", index), expected_weights[index].sizes().vec()).dtype(dtype));
        nystep::StepArgs args(0.01);
        args.grad_multiplier = 0.125;
        for (int64_t step = 0; step < 4; step++) {
            backward(expected_weights, step);
            std::vector<nystep::Tensors> list;
            for (const Tensor &param : expected_weights) list.push_back({param.data_ptr(), param.grad().data_ptr()});
            reference.step(list, args);
        }
        train(opt, actual_weights, 0, 4);
        CHECK(compute_max_error(actual_weights, expected_weights) == 0 &&
              compute_max_error(actual_weights, create_weights(type)) > 0.01);
    }
}

static void resumes_exactly() {
    const auto create_optimizer = [](const Tensors &params, double lr, const std::string &options) {
        return TorchOptimizer(
            {Group({params[0], params[1]}), create_group({params[2], params[3]}, {2 * lr, "beta1=0.5"})},
            {lr, "rank=4 " + options});
    };
    const Tensors actual_weights = create_weights(torch::kBFloat16);
    TorchOptimizer opt = create_optimizer(actual_weights, 0.01, "weight_decay=0.1 clip_norm=1");
    train(opt, actual_weights, 0, 3);
    // A tensor that is frozen after it has had a gradient keeps its state.
    actual_weights[1].requires_grad_(false);
    Tensors resumed;
    for (const Tensor &param : actual_weights)
        resumed.push_back(param.detach().clone().requires_grad_(param.requires_grad()));
    TorchOptimizer resumed_optimizer = create_optimizer(resumed, 0.5, "");
    const std::string bytes = serialize(opt);
    deserialize(resumed_optimizer, bytes);
    actual_weights[1].requires_grad_(), resumed[1].requires_grad_();
    train(opt, actual_weights, 3, 12), train(resumed_optimizer, resumed, 3, 12);
    CHECK(compute_max_error(actual_weights, resumed) == 0 &&
          resumed_optimizer.param_groups()[1].options().get_lr() == 0.02);

    Tensors other = create_weights();
    TorchOptimizer mismatched(other);
    CHECK_THROWS(NYS_MISMATCH, "4 tensors in 2 groups", deserialize(mismatched, bytes));
    CHECK_THROWS(NYS_BAD_CHECKPOINT, "not saved from", deserialize(mismatched, serialize(torch::optim::AdamW(other))));
    std::swap(other[0], other[1]);
    TorchOptimizer swapped = create_optimizer(other, 0.5, "");
    CHECK_THROWS(NYS_MISMATCH, "\"group0.param0\" was saved with shape", deserialize(swapped, bytes));
    CHECK(swapped.param_groups()[0].options().get_lr() == 0.5);
    train(swapped, other, 0, 1);
}

static void tracks_dtype_and_layout_changes() {
    const Tensors expected_weights = create_weights(torch::kDouble), actual_weights = create_weights();
    TorchOptimizer reference(expected_weights, TorchOptions(0.01, "rank=4")),
        opt(actual_weights, TorchOptions(0.01, "rank=4"));
    // As Module::to does it: before the first step to another precision, and in mid-run to another layout.
    for (const Tensor &param : actual_weights) param.set_data(param.detach().to(torch::kDouble));
    train(opt, actual_weights, 0, 3);
    actual_weights[1].set_data(actual_weights[1].detach().contiguous(torch::MemoryFormat::ChannelsLast));
    backward(actual_weights, 3);
    actual_weights[0].mutable_grad() = actual_weights[0].grad().t().contiguous().t();
    actual_weights[2].mutable_grad() = torch::_neg_view(-actual_weights[2].grad());
    opt.step();
    train(reference, expected_weights, 0, 4);
    CHECK(compute_max_error(actual_weights, expected_weights) < 1e-9);

    actual_weights[0].set_data(actual_weights[0].detach().to(torch::kFloat));
    backward(actual_weights, 4);
    CHECK_THROWS(NYS_MISMATCH, "group0.param0", opt.step());
}

static void supports_names_ties_frozen_tensors_and_batch_axes() {
    const Tensors params = create_weights(), expected_weights = create_weights();
    const Tensor frozen = torch::ones({4, 4}), count = torch::ones({2}, torch::kLong);
    TorchOptimizer::Named named{{"embedding", params[0]}, {"frozen", frozen}, {"count", count}, {"head", params[0]}};
    TorchOptimizer opt(named, {0.01, "rank=4"}),
        reference(TorchOptimizer::Named{{"embedding", expected_weights[0]}}, {0.01, "rank=4"});
    train(opt, params, 0, 2), train(reference, expected_weights, 0, 2);
    CHECK(compute_max_error(params, expected_weights) == 0 && opt.handle().report().param_count == 1);
    frozen.requires_grad_().mutable_grad() = torch::full({4, 4}, NAN);
    opt.step();
    CHECK(contains(opt.handle().skip_reason().value(), "\"frozen\"") &&
          compute_max_error(params, expected_weights) == 0);

    const Tensor experts = torch::zeros({3, 8, 6}).requires_grad_();
    CHECK(contains(TorchOptimizer(Tensors{experts}, TorchOptions(0.1, "rank=2").batch_dims(1)).handle().describe(),
                   "3 of 8x6"));
}

static void runs_closures_and_increments_version_counters() {
    const Tensor w = torch::ones({4, 4}).requires_grad_();
    TorchOptimizer opt(Tensors{w}, TorchOptions(0.25, "rule=sgd"));
    const Tensor stale = (w * w).sum();
    {
        const torch::NoGradGuard no_grad;
        const Tensor loss = opt.step([&] {
            const Tensor sum = w.sum();
            sum.backward();
            return sum;
        });
        CHECK(loss.item<float>() == 16 && w.sum().item<float>() == 12);
    }
    std::string message;
    try {
        stale.backward();
    } catch (const c10::Error &error) {
        message = error.what();
    }
    CHECK(contains(message, "modified by an inplace operation"));
}

static void invalid_arguments_are_rejected() {
    const auto create_optimizer = [](const Tensor &tensor, const char *options = "") {
        return TorchOptimizer(TorchOptimizer::Named{{"w", tensor.requires_grad_()}}, {0.1, options});
    };
    CHECK_THROWS(NYS_INVALID_OPTION, "rank", create_optimizer(torch::ones({2}), "rnak=2"));
    CHECK_THROWS(NYS_INVALID_OPTION, "device", create_optimizer(torch::ones({2}), "device=cuda"));
    CHECK_THROWS(NYS_UNSUPPORTED, "\"w\": ComplexFloat", create_optimizer(torch::ones({2}, torch::kComplexFloat)));
    CHECK_THROWS(NYS_UNSUPPORTED, "\"w\": sparse", create_optimizer(torch::ones({2, 2}).to_sparse()));
    CHECK_THROWS(NYS_UNSUPPORTED, "\"w\" is on meta", create_optimizer(torch::ones({2}, torch::kMeta)));

    const Tensor w = torch::ones({4, 4});
    TorchOptimizer opt = create_optimizer(w);
    w.mutable_grad() = torch::ones({4, 4}).to_sparse();
    CHECK_THROWS(NYS_UNSUPPORTED, "gradient of parameter \"w\": sparse", opt.step());
    w.mutable_grad() = torch::ones({4, 2});
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "\"w\" is [4, 2]", opt.step());
    w.mutable_grad() = torch::ones({4, 4});
    opt.param_groups()[0].options().set_lr(-1);
    CHECK_THROWS(NYS_INVALID_ARGUMENT, "lr", opt.step());
    opt.param_groups()[0].params()[0] = torch::ones({4, 4});
    CHECK_THROWS(NYS_UNSUPPORTED, "removed or replaced", opt.step());
    CHECK(w.sum().item<float>() == 16);

    CHECK_THROWS(NYS_INVALID_OPTION, "TorchOptions",
                 TorchOptimizer({Group({w}, std::make_unique<torch::optim::AdamWOptions>())}, {0.1}));
}

static void cuda_matches_the_cpu() {
    const Tensors cpu = create_weights(), gpu = create_weights();
    const TorchOptions options(0.01, "rule=adamw clip_norm=1");
    TorchOptimizer reference(cpu, options), opt(gpu, options);
    train(opt, gpu, 0, 2);
    gpu[0].set_data(gpu[0].detach().cuda());
    CHECK_THROWS(NYS_UNSUPPORTED, "one optimizer for each device", opt.step());
    for (const Tensor &param : gpu) param.set_data(param.detach().cuda());
    const c10::StreamGuard side_stream(c10::impl::VirtualGuardImpl(torch::kCUDA).getNewStream(gpu[0].device()));
    train(opt, gpu, 2, 6), train(reference, cpu, 0, 6);
    CHECK(compute_max_error(gpu, cpu) < 1e-5);
}

static void adding_a_group_is_atomic() {
    const Tensor first = torch::zeros({3}).requires_grad_(), second = torch::zeros({3}).requires_grad_();
    TorchOptimizer opt(Tensors{first}, TorchOptions(1, "rule=sgd momentum=0 seed=1"));
    CHECK_THROWS(NYS_INVALID_OPTION, "beta1", opt.add_param_group(create_group({second}, {1, "beta1=2"})));
    CHECK_THROWS(NYS_OVERLAP, "in groups 0 and 1", opt.add_param_group(Group({second, first})));
    CHECK(opt.param_groups().size() == 1 && opt.handle().report().param_count == 1);

    static_cast<torch::optim::Optimizer &>(opt).add_param_group(create_group({second}, {0.5}));
    (first + second).sum().backward();
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR > 11  // In 2.11 the base class keeps the options.
    CHECK_THROWS(NYS_INVALID_OPTION, "drops a group's options", opt.step());
    opt.param_groups()[1].set_options(std::make_unique<TorchOptions>(0.5));
#endif
    opt.step();
    CHECK(first[0].item<float>() == -1 && second[0].item<float>() == -0.5);
}

int main(int argc, char **argv) {
    if (argc > 1 && argv[1] == std::string("cuda")) return cuda_matches_the_cpu(), 0;
    return run_checks(argc, argv,
                      {{"adamw", adamw_tracks_libtorchs_under_a_schedule},
                       {"matches-cpp", matches_the_cpp_optimizer},
                       {"resume", resumes_exactly},
                       {"layout-changes", tracks_dtype_and_layout_changes},
                       {"names", supports_names_ties_frozen_tensors_and_batch_axes},
                       {"closures", runs_closures_and_increments_version_counters},
                       {"validation", invalid_arguments_are_rejected},
                       {"groups", adding_a_group_is_atomic}});
}
