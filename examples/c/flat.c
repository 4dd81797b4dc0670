/* The update of a trainer that keeps a transformer's weights in one flat buffer, as docs/replace-adamw.md explains.
 * Instead of a network, the loss is the distance to fixed targets. With the argument "mixed", the trainer's weights
 * and gradients are bf16, and f32 master weights are updated.
 *
 *     cc -O2 examples/c/flat.c $(pkg-config --cflags --libs nystep) -lm -o flat && ./flat mixed
 */
#include <math.h>
#include <nystep.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { V = 96, T = 16, L = 2, C = 32, STEPS = 200 };

/* In the buffer's order. A matrix has rows and columns; a vector has one column. */
static const struct {
    const char *name;
    int64_t layers, rows, columns;
} TENSORS[] = {
    {"wte", 1, V, C},         {"wpe", 1, T, C},      {"ln1w", L, C, 1},     {"ln1b", L, C, 1},
    {"qkvw", L, 3 * C, C},    {"qkvb", L, 3 * C, 1}, {"attprojw", L, C, C}, {"attprojb", L, C, 1},
    {"ln2w", L, C, 1},        {"ln2b", L, C, 1},     {"fcw", L, 4 * C, C},  {"fcb", L, 4 * C, 1},
    {"fcprojw", L, C, 4 * C}, {"fcprojb", L, C, 1},  {"lnfw", 1, C, 1},     {"lnfb", 1, C, 1},
};
enum { COUNT = sizeof TENSORS / sizeof *TENSORS };

static nys_optimizer *opt;
static nys_error err;
static size_t offsets[COUNT + 1];

static void check(nys_status status) {
    if (status == NYS_OK) return;
    fprintf(stderr, "nystep: %s\n", err.message);
    exit(1);
}

static void create_optimizer(const char *options, int mixed) {
    uint32_t no_decay;
    check(nys_create(options, &opt, &err));
    check(nys_add_group(opt, "weight_decay=0", &no_decay, &err));
    for (int i = 0; i < COUNT; i++) {
        int64_t shape[] = {TENSORS[i].layers, TENSORS[i].rows, TENSORS[i].columns};
        nys_param param = NYS_PARAM_INIT;
        param.name = TENSORS[i].name;
        param.ndim = 3;
        param.shape = shape;
        param.batch_dims = 1;
        param.group = TENSORS[i].columns == 1 ? no_decay : 0;
        if (mixed) param.grad_dtype = param.copy_dtype = NYS_BF16;
        check(nys_add_param(opt, &param, NULL, &err));
        offsets[i + 1] = offsets[i] + (size_t)(shape[0] * shape[1] * shape[2]);
    }
}

static void update(float *params_memory, const float *grads_memory, double lr) {
    void *weights[COUNT];
    const void *grads[COUNT];
    for (int i = 0; i < COUNT; i++) {
        weights[i] = params_memory + offsets[i];
        grads[i] = grads_memory + offsets[i];
    }
    nys_step_args args = NYS_STEP_ARGS_INIT;
    args.lr = lr;
    check(nys_step(opt, weights, grads, COUNT, &args, &err));
}

static void update_mixed(float *masters, uint16_t *params_memory, const uint16_t *grads_memory, double lr) {
    void *weights[COUNT], *copies[COUNT];
    const void *grads[COUNT];
    for (int i = 0; i < COUNT; i++) {
        weights[i] = masters + offsets[i];
        copies[i] = params_memory + offsets[i];
        grads[i] = grads_memory + offsets[i];
    }
    nys_step_args args = NYS_STEP_ARGS_INIT;
    args.lr = lr;
    args.copies = copies;
    check(nys_step(opt, weights, grads, COUNT, &args, &err));
}

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

static float bf16_to_f32(uint16_t bits) { return (FloatBits){.bits = (uint32_t)bits << 16}.value; }
static uint16_t f32_to_bf16(float value) { return (uint16_t)((FloatBits){.value = value}.bits >> 16); }

int main(int argc, char **argv) {
    int mixed = argc == 2 && strcmp(argv[1], "mixed") == 0;
    if (argc > 1 && !mixed) return fprintf(stderr, "usage: %s [mixed]\n", argv[0]), 2;
    create_optimizer("clip_norm=1 weight_decay=0.1", mixed);

    size_t size = offsets[COUNT];
    float *weights = calloc(size, sizeof(float)), *grads = calloc(size, sizeof(float));
    uint16_t *bf16_weights = calloc(size, 2), *bf16_grads = calloc(size, 2);
    if (!weights || !grads || !bf16_weights || !bf16_grads) return perror("calloc"), 1;
    for (int step = 0; step <= STEPS; step++) {
        double loss = 0, lr = 0.005 * (STEPS - step) / STEPS;
        for (size_t i = 0; i < size; i++) {
            grads[i] = (mixed ? bf16_to_f32(bf16_weights[i]) : weights[i]) - 0.1f * sinf((float)(i * i % 1009));
            bf16_grads[i] = f32_to_bf16(grads[i]);
            loss += grads[i] * grads[i] / 2;
        }
        if (step % 50 == 0) printf("step %3d  loss %.3e\n", step, loss);
        if (mixed)
            update_mixed(weights, bf16_weights, bf16_grads, lr);
        else
            update(weights, grads, lr);
        if (nys_outcome(opt, &err) == NYS_SKIPPED) puts(err.message);
    }

    char description[4096];
    check(nys_describe(opt, description, sizeof description, NULL, &err));
    printf("\n%s", description);
    free(weights), free(grads), free(bf16_weights), free(bf16_grads);
    return nys_destroy(opt);
}
