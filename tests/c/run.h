/* An optimizer with one matrix and reproducible gradients, for the test programs in this directory. */
#undef NDEBUG
#include <assert.h>
#include <nystep.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static nys_error err;
#define CHECK_OK(call) ((call) == NYS_OK ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, err.message), exit(1)))

static const char *const RULES[] = {"clean", "clean-core", "adamw", "sgd", "muon", "soap"};

/* One matrix, in buffers of its exact size, so that valgrind sees any access past them. */
typedef struct {
    nys_optimizer *opt;
    nys_dtype dtype;
    size_t count, element_size;
    char *weights, *grad;
    int is_reversed;
    unsigned random_state;
} Run;

static Run create_run(const char *rule, const char *options, int64_t rows, int64_t columns, nys_dtype dtype,
                      int is_reversed) {
    Run run = {NULL, dtype, (size_t)(rows * columns), (dtype >> 8 & 0xff) / 8, NULL, NULL, is_reversed, 1};
    char text[200];
    snprintf(text, sizeof text, "rule=%s rank=5 refresh_every=3 refresh_first=2 clip_norm=1 weight_decay=0.1 %s",
             rule, options);
    CHECK_OK(nys_create(text, &run.opt, &err));
    int64_t shape[] = {rows, columns}, reversed_strides[] = {-1, -rows};
    nys_param param = NYS_PARAM_INIT;
    param.ndim = 2;
    param.shape = shape;
    param.strides = is_reversed ? reversed_strides : NULL;
    param.dtype = dtype;
    CHECK_OK(nys_add_param(run.opt, &param, NULL, &err));
    run.weights = calloc(run.count, run.element_size);
    run.grad = malloc(run.count * run.element_size);
    assert(run.weights && run.grad);
    return run;
}

/* The gradients are made without floating-point arithmetic, so they do not depend on its mode. */
static void run_steps(Run *run, int step_count) {
    while (step_count--) {
        for (size_t i = 0; i < run->count; i++) {
            uint64_t bits = (run->random_state = run->random_state * 1664525u + 1013904223u) >> 8, sign = bits >> 23;
            if (run->element_size == 2)
                ((uint16_t *)run->grad)[i] = (uint16_t)(sign << 15 | 0x3c00 | (bits >> 8 & 0x3ff));
            if (run->element_size == 4) ((uint32_t *)run->grad)[i] = (uint32_t)(sign << 31 | 0x3f000000 | bits);
            if (run->element_size == 8) ((uint64_t *)run->grad)[i] = sign << 63 | 0x3fe0000000000000 | bits << 29;
        }
        size_t offset = run->is_reversed ? (run->count - 1) * run->element_size : 0;
        void *weights = run->weights + offset;
        const void *grad = run->grad + offset;
        nys_step_args args = NYS_STEP_ARGS_INIT;
        args.lr = 0.0078125;
        CHECK_OK(nys_step(run->opt, &weights, &grad, 1, &args, &err));
        CHECK_OK(nys_outcome(run->opt, &err));
    }
}

static int has_equal_weights(const Run *a, const Run *b) {
    return !memcmp(a->weights, b->weights, a->count * a->element_size);
}

static void destroy_run(Run *run) {
    CHECK_OK(nys_destroy(run->opt));
    free(run->weights);
    free(run->grad);
}
