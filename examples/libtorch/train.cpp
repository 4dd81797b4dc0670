// Trains a small convolutional network with libtorch to classify the direction of noisy stripes, first with libtorch's
// AdamW and then with nystep. The loop is the same for both. It runs on the GPU if there is one.
//
//     torch=$(python -c 'import torch; print(torch.utils.cmake_prefix_path)')
//     cmake -S examples/libtorch -B build/torch -DCMAKE_PREFIX_PATH="PREFIX;$torch"
//     cmake --build build/torch && build/torch/train_torch

#include <torch/torch.h>

#include <cstdio>
#include <nystep_torch.hpp>

namespace nn = torch::nn;

constexpr int64_t DIRECTIONS = 8, IMAGE_SIZE = 12, BATCH = 32, STEPS = 150;
constexpr double LR = 1e-2;

// Images of (count, 1, IMAGE_SIZE, IMAGE_SIZE), and the direction of each.
std::pair<torch::Tensor, torch::Tensor> generate_stripes(int64_t count, torch::Device device) {
    const auto labels = torch::randint(DIRECTIONS, {count}, torch::kLong),
               ramp = torch::arange(IMAGE_SIZE, torch::kFloat);
    const auto angle = labels.view({count, 1, 1, 1}) * (3.14159 / DIRECTIONS);
    const auto phase =
        ramp * angle.cos() + ramp.view({IMAGE_SIZE, 1}) * angle.sin() + 6.28 * torch::rand({count, 1, 1, 1});
    return {(phase.sin() + torch::randn_like(phase)).to(device), labels.to(device)};
}

nn::Sequential create_model(torch::Device device) {
    torch::manual_seed(0);
    nn::Sequential model(nn::Conv2d(1, 16, 3), nn::GELU(), nn::Conv2d(16, 32, 3), nn::GELU(), nn::AvgPool2d(2),
                         nn::Flatten(), nn::Linear(32 * 4 * 4, DIRECTIONS));
    model->to(device);
    return model;
}

// Returns the loss on new images.
float train(nn::Sequential &model, torch::optim::Optimizer &opt, torch::Device device) {
    const auto compute_loss = [&](int64_t count) {
        const auto [images, labels] = generate_stripes(count, device);
        return nn::functional::cross_entropy(model->forward(images), labels);
    };
    torch::optim::StepLR schedule(opt, STEPS / 3, 0.5);
    for (int64_t step = 0; step < STEPS; step++) {
        opt.zero_grad();
        compute_loss(BATCH).backward();
        opt.step();
        schedule.step();
    }
    const torch::NoGradGuard no_grad;
    return compute_loss(1024).item<float>();
}

int main() {
    const torch::Device device(torch::cuda::is_available() ? torch::kCUDA : torch::kCPU);

    auto model = create_model(device);
    torch::optim::AdamW adamw(model->parameters(), torch::optim::AdamWOptions(LR).weight_decay(0.1));
    std::printf("AdamW   test loss %.4f\n", train(model, adamw, device));

    model = create_model(device);
    nystep::TorchOptimizer opt(model->named_parameters(), {LR, "rank=8 weight_decay=0.1"});
    std::printf("nystep  test loss %.4f\n", train(model, opt, device));
    std::printf("\n%s", opt.handle().describe().c_str());
}
