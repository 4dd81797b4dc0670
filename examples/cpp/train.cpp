// Trains a small network to classify the arms of a spiral. It saves a checkpoint every 100 steps, and resumes
// from the last one, bit for bit.
//
//     cmake -S examples/cpp -B build/train -DCMAKE_PREFIX_PATH=PREFIX -DCMAKE_BUILD_TYPE=Release
//     cmake --build build/train
//     build/train/train spiral.ckpt 200    # stops after step 200
//     build/train/train spiral.ckpt        # resumes, and runs to the end

#include <array>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <nystep.hpp>
#include <random>

constexpr int ARMS = 3, WIDTH = 48, LAYERS = 2, BATCH = 64, STEPS = 600;

// All weights are stored in one buffer, and the gradients in another of the same layout.
struct Layout {
    static constexpr size_t input = 0;                               // (WIDTH, 2)
    static constexpr size_t hidden = input + WIDTH * 2;              // (LAYERS, WIDTH, WIDTH)
    static constexpr size_t bias = hidden + LAYERS * WIDTH * WIDTH;  // (1 + LAYERS, WIDTH)
    static constexpr size_t head = bias + (1 + LAYERS) * WIDTH;      // (ARMS, WIDTH)
    static constexpr size_t size = head + ARMS * WIDTH;
};
using Buffer = std::vector<float>;

nystep::Optimizer create_optimizer() {
    nystep::Optimizer opt("rank=8 clip_norm=1 weight_decay=0.01");
    const uint32_t no_decay = opt.add_group("weight_decay=0");
    opt.add_param({"input", {WIDTH, 2}});
    opt.add_param(nystep::Param("hidden", {LAYERS, WIDTH, WIDTH}).batch_dims(1));
    opt.add_param(nystep::Param("bias", {1 + LAYERS, WIDTH}).batch_dims(1).group(no_decay));
    opt.add_param({"head", {ARMS, WIDTH}});
    return opt;
}

// y += W x, for W of (rows, columns).
void multiply(const float *w, const float *x, float *y, int rows, int columns) {
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < columns; c++) y[r] += w[r * columns + c] * x[c];
}

// The gradients of `multiply`: dW += dy xᵀ and dx += Wᵀ dy.
void multiply_backward(const float *w, const float *x, const float *dy, float *dw, float *dx, int rows, int columns) {
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < columns; c++) dw[r * columns + c] += dy[r] * x[c], dx[c] += dy[r] * w[r * columns + c];
}

// Samples a point, returns its loss, and adds its gradient to `grads`.
float accumulate_gradient(const Buffer &weights, Buffer &grads, std::mt19937 &random) {
    const int arm = static_cast<int>(random() % ARMS);
    const float radius = std::uniform_real_distribution(0.2f, 2.0f)(random);
    const float angle = 4 * radius + 6.2832f * static_cast<float>(arm) / ARMS;
    // x[0] is the point, and x[1 + l] the output of layer l.
    std::array<float, WIDTH> x[2 + LAYERS] = {{radius * std::cos(angle), radius * std::sin(angle)}},
                                   dx[2 + LAYERS] = {};
    const auto get_matrix_offset = [](int layer) {
        return layer ? Layout::hidden + (layer - 1) * WIDTH * WIDTH : Layout::input;
    };

    for (int l = 0; l <= LAYERS; l++) {
        multiply(&weights[get_matrix_offset(l)], x[l].data(), x[1 + l].data(), WIDTH, l ? WIDTH : 2);
        for (int h = 0; h < WIDTH; h++) x[1 + l][h] = std::tanh(x[1 + l][h] + weights[Layout::bias + l * WIDTH + h]);
    }
    float logits[ARMS] = {}, dlogits[ARMS], total = 0;
    multiply(&weights[Layout::head], x[1 + LAYERS].data(), logits, ARMS, WIDTH);
    for (float logit : logits) total += std::exp(logit);
    for (int a = 0; a < ARMS; a++) dlogits[a] = std::exp(logits[a]) / total - (a == arm ? 1.0f : 0.0f);

    multiply_backward(&weights[Layout::head], x[1 + LAYERS].data(), dlogits, &grads[Layout::head],
                      dx[1 + LAYERS].data(), ARMS, WIDTH);
    for (int l = LAYERS; l >= 0; l--) {
        for (int h = 0; h < WIDTH; h++) {
            dx[1 + l][h] *= 1 - x[1 + l][h] * x[1 + l][h];
            grads[Layout::bias + l * WIDTH + h] += dx[1 + l][h];
        }
        multiply_backward(&weights[get_matrix_offset(l)], x[l].data(), dx[1 + l].data(), &grads[get_matrix_offset(l)],
                          dx[l].data(), WIDTH, l ? WIDTH : 2);
    }
    return std::log(total) - logits[arm];
}

// One file holds the weights and then the optimizer, so that the two are always of the same step.
void save_checkpoint(const std::filesystem::path &path, const Buffer &weights, const nystep::Optimizer &opt) {
    const auto temporary_path = std::filesystem::path(path) += ".partial";
    std::ofstream file(temporary_path, std::ios::binary);
    file.write(reinterpret_cast<const char *>(weights.data()), Layout::size * sizeof(float)) << opt.save_buffer();
    file.close();
    if (!file) throw std::runtime_error("cannot write " + temporary_path.string());
    std::filesystem::rename(temporary_path, path);
}

void load_checkpoint(const std::filesystem::path &path, Buffer &weights, nystep::Optimizer &opt) {
    std::ifstream file(path, std::ios::binary);
    if (!file.read(reinterpret_cast<char *>(weights.data()), Layout::size * sizeof(float)))
        throw std::runtime_error("cannot read the weights from " + path.string());
    const std::string state(std::istreambuf_iterator<char>(file), {});
    opt.load_buffer(state.data(), state.size());
}

int main(int argc, char **argv) try {
    const int last_step = argc == 3 ? std::atoi(argv[2]) : STEPS;
    if (argc < 2 || argc > 3 || last_step < 1 || last_step > STEPS)
        return std::fprintf(stderr, "usage: %s CHECKPOINT [LAST_STEP, from 1 to %d]\n", argv[0], STEPS), 2;

    Buffer weights(Layout::size), grads(Layout::size);
    std::mt19937 random;
    for (float &weight : weights) weight = std::uniform_real_distribution(-0.3f, 0.3f)(random);
    nystep::Optimizer opt = create_optimizer();
    if (std::filesystem::exists(argv[1])) load_checkpoint(argv[1], weights, opt);

    const nystep::Report initial_report = opt.report();
    for (int step = 1 + static_cast<int>(initial_report.steps_applied + initial_report.steps_skipped);
         step <= last_step; step++) {
        random.seed(static_cast<unsigned>(step));
        grads.assign(Layout::size, 0);
        float loss = 0;
        for (int sample = 0; sample < BATCH; sample++) loss += accumulate_gradient(weights, grads, random) / BATCH;

        nystep::StepArgs args(0.01 * (STEPS + 1 - step) / STEPS);
        args.grad_multiplier = 1.0 / BATCH;
        opt.step_flat({weights, grads}, args);
        if (const auto reason = opt.skip_reason()) std::puts(reason->c_str());

        if (step == 1 || step % 100 == 0) std::printf("step %3d  loss %.6f\n", step, loss);
        if (step == last_step || step % 100 == 0) save_checkpoint(argv[1], weights, opt);
    }
    std::printf("\n%s", opt.describe().c_str());
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
