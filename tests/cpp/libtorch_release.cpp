// `libtorch_release save|load FILE`: `muon` on a model with an embedding, a head and stacked experts.
//
// `save` writes the optimizer after 4 steps, and `load` reads it. Both then print each weight's change over 4 more.

#include <torch/serialize.h>

#include <cmath>
#include <cstdio>
#include <nystep_torch.hpp>

static void run_steps(nystep::TorchOptimizer &optimizer, int first_step, int end_step) {
    for (torch::Tensor &param : optimizer.param_groups()[0].params()) param.detach().zero_();
    for (int step = first_step; step < end_step; step++) {
        for (torch::Tensor &param : optimizer.param_groups()[0].params()) {
            const torch::Tensor index = torch::arange(1, param.numel() + 1, torch::kDouble).reshape(param.sizes());
            param.mutable_grad() = (0.37 * index * index + step * index).sin().to(torch::kFloat);
        }
        optimizer.step();
    }
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    nystep::TorchOptimizer::Named params;
    params.insert("embed.weight", torch::zeros({12, 6}, torch::requires_grad()));
    params.insert("mlp.experts.up", torch::zeros({3, 8, 6}, torch::requires_grad()));
    params.insert("lm_head.weight", torch::zeros({12, 6}, torch::requires_grad()));
    nystep::TorchOptimizer optimizer(params, {0.02, "rule=muon threads=1"});
    if (argv[1] == std::string("save")) {
        run_steps(optimizer, 0, 4);
        torch::save(optimizer, argv[2]);
    } else {
        torch::load(optimizer, argv[2]);
    }
    run_steps(optimizer, 4, 8);
    for (const torch::Tensor &param : params.values())
        for (int64_t index = 0; index < param.numel(); index++)
            std::printf("%.6g\n", static_cast<double>(param.const_data_ptr<float>()[index]));
}
