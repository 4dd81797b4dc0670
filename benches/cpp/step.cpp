// Times a step through C, nystep::Optimizer and nystep::TorchOptimizer, against libtorch's AdamW. All of them clip.
// It reads a shape from each line of its input. benches/cpp_step.py builds and runs it.

#include <ATen/Parallel.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <chrono>
#include <cstdio>
#include <iostream>
#include <nystep_torch.hpp>
#include <thread>

struct Benchmark {
    const char *name;
    /// Consecutive calls in one sample.
    int step_count;
    std::function<void()> step;
    std::vector<double> samples = {};

    /// The first sample allocates, and is discarded.
    double get_median() const {
        std::vector<double> sorted(samples.begin() + 1, samples.end());
        std::sort(sorted.begin(), sorted.end());
        return sorted[sorted.size() / 2];
    }
};

int main(int argc, char **argv) {
    if (argc != 3) return std::fprintf(stderr, "usage: %s THREADS ROUNDS < SHAPES\n", argv[0]), 2;
    at::set_num_threads(std::atoi(argv[1]));
    const std::string common_options = "refresh_first=2 clip_norm=1 weight_decay=0.1 threads=" + std::string(argv[1]);

    // The C call uses this handle too, so the two differ only in the binding.
    nystep::Optimizer cpp_optimizer(common_options + " rule=adamw");
    std::vector<torch::Tensor> params;
    std::vector<nystep::Tensors> tensors;
    std::vector<void *> weights;
    std::vector<const void *> grads;
    int64_t weight_count = 0;
    for (std::string line; std::getline(std::cin, line);) {
        std::istringstream fields(line);
        const std::vector<int64_t> shape(std::istream_iterator<int64_t>(fields), {});
        const torch::Tensor &param = params.emplace_back(torch::randn(shape).mul_(0.02).requires_grad_());
        param.mutable_grad() = torch::randn(shape).mul_(1e-3);
        cpp_optimizer.add_param({"", shape});
        tensors.push_back({param.data_ptr<float>(), param.grad().data_ptr<float>()});
        weights.push_back(param.data_ptr()), grads.push_back(param.grad().data_ptr());
        weight_count += param.numel();
    }
    const double lr = 1e-4;
    const nystep::StepArgs args(lr);
    nystep::TorchOptimizer adamw(params, {lr, common_options + " rule=adamw"}), clean(params, {lr, common_options});
    torch::optim::AdamW torch_adamw(params, torch::optim::AdamWOptions(lr).weight_decay(0.1));

    const int adamw_step_count = weight_count > 10'000'000 ? 2 : 20;
    std::vector<Benchmark> benchmarks = {
        {"adamw, C", adamw_step_count,
         [&] {
             nystep::detail::call(nys_step, cpp_optimizer.get(), weights.data(), grads.data(), std::ssize(grads),
                                  &args);
         }},
        {"adamw, Optimizer", adamw_step_count, [&] { cpp_optimizer.step(tensors, args); }},
        {"adamw, TorchOptimizer", adamw_step_count, [&] { adamw.step(); }},
        {"clean, TorchOptimizer", 10, [&] { clean.step(); }},
        {"libtorch clip + AdamW", 1, [&] { torch::nn::utils::clip_grad_norm_(params, 1), torch_adamw.step(); }},
    };
    for (int round = 0; round <= std::max(1, std::atoi(argv[2])); round++)
        for (Benchmark &benchmark : benchmarks) {
            // Idle OpenMP threads spin for a while, and would slow the next sample.
            std::this_thread::sleep_for(std::chrono::milliseconds(50));
            const auto start = std::chrono::steady_clock::now();
            for (int step = 0; step < benchmark.step_count; step++) benchmark.step();
            const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
            benchmark.samples.push_back(elapsed.count() / benchmark.step_count);
        }

    std::printf("  %zu tensors, %.1fM weights\n", params.size(), static_cast<double>(weight_count) / 1e6);
    for (const Benchmark &benchmark : benchmarks) {
        const double seconds = benchmark.get_median(), c_seconds = benchmarks.front().get_median();
        std::printf("  %-24s%9.2f ms  %6.2f times as fast as libtorch's", benchmark.name, seconds * 1e3,
                    benchmarks.back().get_median() / seconds);
        if (&benchmark == &benchmarks[1] || &benchmark == &benchmarks[2])
            std::printf("  %+5.1f%% and %+.2f us per tensor relative to C", 100 * (seconds / c_seconds - 1),
                        1e6 * (seconds - c_seconds) / static_cast<double>(params.size()));
        std::puts("");
    }
}
