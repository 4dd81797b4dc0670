/* steps OPTIONS BITS STEPS: steps a row-major kernel, matrix and vector through the C API.
 * It reads the weights and then each step's gradients from stdin, and writes the final weights to stdout. */

#include <nystep.h>
#include <stdio.h>
#include <stdlib.h>

#define COUNT 3

static nys_error err;

static void check(int ok) {
    if (ok) return;
    fprintf(stderr, "failed: %s\n", err.message);
    exit(1);
}

int main(int argc, char **argv) {
    check(argc == 4);
    const int bits = atoi(argv[2]), steps = atoi(argv[3]), ndims[COUNT] = {4, 2, 1};
    const char *names[COUNT] = {"kernel", "dense.weight", "dense.bias"};
    const int64_t shapes[COUNT][4] = {{12, 5, 3, 2}, {24, 40}, {40}};
    const size_t lengths[COUNT] = {12 * 5 * 3 * 2, 24 * 40, 40};
    void *weights[COUNT], *grads[COUNT];

    nys_optimizer *opt;
    uint32_t biases;
    check(nys_create(argv[1], &opt, &err) == NYS_OK);
    check(nys_add_group(opt, "weight_decay=0 lr_scale=2", &biases, &err) == NYS_OK);
    for (int i = 0; i < COUNT; i++) {
        nys_param param = NYS_PARAM_INIT;
        param.name = names[i];
        param.ndim = ndims[i];
        param.shape = shapes[i];
        param.dtype = bits == 16 ? NYS_F16 : bits == 32 ? NYS_F32 : NYS_F64;
        param.group = ndims[i] == 1 ? biases : 0;
        check(nys_add_param(opt, &param, NULL, &err) == NYS_OK);
        weights[i] = calloc(lengths[i], bits / 8);
        grads[i] = calloc(lengths[i], bits / 8);
        check(fread(weights[i], bits / 8, lengths[i], stdin) == lengths[i]);
    }
    for (int step = 1; step <= steps; step++) {
        for (int i = 0; i < COUNT; i++) check(fread(grads[i], bits / 8, lengths[i], stdin) == lengths[i]);
        nys_step_args args = NYS_STEP_ARGS_INIT;
        args.lr = 0.01 / step;
        args.grad_multiplier = 0.5;
        args.refresh = step == 5 ? NYS_REFRESH_NOW : step == 10 ? NYS_REFRESH_NEVER : NYS_REFRESH_AUTO;
        check(nys_step(opt, weights, (const void *const *)grads, COUNT, &args, &err) == NYS_OK);
    }
    for (int i = 0; i < COUNT; i++) fwrite(weights[i], bits / 8, lengths[i], stdout);
    return nys_destroy(opt);
}
