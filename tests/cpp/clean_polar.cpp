// `clean-polar` through nystep::Optimizer, with a resume from a checkpoint, against an uninterrupted run of the C API.

#include "check.hpp"

static const char *const OPTIONS = "rule=clean-polar rank=4 weight_decay=0.1 threads=1";
static const int64_t SHAPE[] = {24, 40};
static const size_t ELEMENT_COUNT = 24 * 40;
static const size_t STEP_COUNT = 8;
static const double LEARNING_RATE = 0.02;

static std::vector<float> train_with_c_api(uint32_t role) {
    nys_optimizer *optimizer = nullptr;
    CHECK(nys_create(OPTIONS, &optimizer, nullptr) == NYS_OK);
    nys_param param = NYS_PARAM_INIT;
    param.name = "matrix";
    param.ndim = 2;
    param.shape = SHAPE;
    param.role = role;
    CHECK(nys_add_param(optimizer, &param, nullptr, nullptr) == NYS_OK);
    std::vector<float> weights = generate_noise(ELEMENT_COUNT, 100);
    for (size_t step = 0; step < STEP_COUNT; step++) {
        const std::vector<float> gradient = generate_noise(ELEMENT_COUNT, step);
        void *weight_pointer = weights.data();
        const void *gradient_pointer = gradient.data();
        nys_step_args args = NYS_STEP_ARGS_INIT;
        args.lr = LEARNING_RATE;
        CHECK(nys_step(optimizer, &weight_pointer, &gradient_pointer, 1, &args, nullptr) == NYS_OK);
    }
    nys_destroy(optimizer);
    return weights;
}

static std::vector<float> train_with_resume(uint32_t role) {
    std::vector<float> weights = generate_noise(ELEMENT_COUNT, 100);
    std::string checkpoint;
    for (size_t step = 0; step < STEP_COUNT; step++) {
        nystep::Optimizer optimizer(OPTIONS);
        optimizer.add_param(nystep::Param("matrix", {SHAPE[0], SHAPE[1]}).role(role));
        if (step > 0) optimizer.load_buffer(checkpoint.data(), checkpoint.size());
        const std::vector<float> gradient = generate_noise(ELEMENT_COUNT, step);
        optimizer.step({{weights, gradient}}, LEARNING_RATE);
        checkpoint = optimizer.save_buffer();
    }
    return weights;
}

int main() {
    for (const uint32_t role : {NYS_ROLE_AUTO, NYS_ROLE_HEAD}) CHECK(train_with_resume(role) == train_with_c_api(role));
    CHECK(train_with_resume(NYS_ROLE_AUTO) != train_with_resume(NYS_ROLE_HEAD));
}
