// Fits a linear map on a GPU. The step is enqueued on the trainer's stream, and after the first iteration both are
// replayed as one graph, with a learning rate that a kernel sets.
//
//     scripts/build-lib
//     nvcc -std=c++17 -arch=sm_80 -Iinclude examples/cuda/train.cu target/lib/libnystep.a -o train
//     ./train

#include <cuda_runtime.h>

#include <cstdio>
#include <nystep.hpp>
#include <random>

constexpr int INPUTS = 256, OUTPUTS = 192, SAMPLES = 1024, STEPS = 300;

void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
T *to_device(const std::vector<T> &host) {
    T *device;
    check(cudaMalloc(&device, host.size() * sizeof(T)));
    check(cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice));
    return device;
}

// errors (SAMPLES, OUTPUTS) = inputs (SAMPLES, INPUTS) · (weights − true_weights)ᵀ
__global__ void forward(const float *inputs, const float *weights, const float *true_weights, float *errors) {
    const int sample = blockIdx.x, output = threadIdx.x;
    float sum = 0;
    for (int input = 0; input < INPUTS; input++)
        sum += inputs[sample * INPUTS + input] *
               (weights[output * INPUTS + input] - true_weights[output * INPUTS + input]);
    errors[sample * OUTPUTS + output] = sum;
}

// grad (OUTPUTS, INPUTS) = errorsᵀ · inputs / SAMPLES
__global__ void backward(const float *inputs, const float *errors, float *grad) {
    const int output = blockIdx.x, input = threadIdx.x;
    float sum = 0;
    for (int sample = 0; sample < SAMPLES; sample++)
        sum += errors[sample * OUTPUTS + output] * inputs[sample * INPUTS + input];
    grad[output * INPUTS + input] = sum / SAMPLES;
}

// The first of a group's hyperparameters is its learning rate.
__global__ void decay_lr(float *hyperparameters, float decrement) {
    hyperparameters[0] = fmaxf(hyperparameters[0] - decrement, 0);
}

int main() try {
    nystep::Optimizer optimizer("device=cuda clip_norm=1");
    optimizer.add_param({"weights", {OUTPUTS, INPUTS}});

    std::mt19937 random(0);
    const auto sample_gaussian = [&](size_t count, float deviation) {
        std::vector<float> values(count);
        for (float &value : values) value = std::normal_distribution<float>(0, deviation)(random);
        return to_device(values);
    };
    const float *inputs = sample_gaussian(SAMPLES * INPUTS, 1), *true_weights = sample_gaussian(OUTPUTS * INPUTS, 0.1f);
    float *weights = sample_gaussian(OUTPUTS * INPUTS, 0.01f), *grad = to_device(std::vector<float>(OUTPUTS * INPUTS));
    std::vector<float> host_errors(SAMPLES * OUTPUTS);
    float *errors = to_device(host_errors);
    // lr, beta1, beta2, eps, weight_decay, grad_multiplier
    const float lr = 0.01f;
    float *hyperparameters = to_device<float>({lr, 0.9f, 0.99f, 1e-8f, 0, 1});

    cudaStream_t stream;
    check(cudaStreamCreate(&stream));
    nystep::StepArgs args(0);
    args.stream = stream;
    args.numbers = hyperparameters;
    args.numbers_count = 1;
    args.numbers_dtype = NYS_F32;
    args.numbers_device = NYS_DEVICE_CUDA;
    args.workspace_bytes = optimizer.workspace_size();
    check(cudaMalloc(&args.workspace, args.workspace_bytes));
    const auto enqueue_step = [&] {
        forward<<<SAMPLES, OUTPUTS, 0, stream>>>(inputs, weights, true_weights, errors);
        backward<<<OUTPUTS, INPUTS, 0, stream>>>(inputs, errors, grad);
        optimizer.step({{weights, grad}}, args);
        decay_lr<<<1, 1, 0, stream>>>(hyperparameters, lr / STEPS);
    };
    const auto compute_loss = [&] {
        check(cudaMemcpy(host_errors.data(), errors, host_errors.size() * sizeof(float), cudaMemcpyDeviceToHost));
        double sum = 0;
        for (const float error : host_errors) sum += error * error;
        return sum / host_errors.size();
    };

    enqueue_step();  // It allocates, which a graph cannot.
    const double first_loss = compute_loss();
    cudaGraph_t graph;
    cudaGraphExec_t graph_exec;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    enqueue_step();
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&graph_exec, graph));
    for (int index = 1; index < STEPS; index++) check(cudaGraphLaunch(graph_exec, stream));

    const double last_loss = compute_loss();
    std::printf("%sloss: initial %.3g, final %.3g\n", optimizer.describe().c_str(), first_loss, last_loss);
    return last_loss < 0.01 * first_loss ? 0 : 1;
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
