/* Trains a small language model through the C API: an MLP that predicts a byte from the eight before it.
 *
 *     scripts/build-lib
 *     cc -O2 -Iinclude examples/c/train.c target/lib/libnystep.a -lpthread -lm -ldl -o train
 *     ./train README.md
 */
#include <math.h>
#include <nystep.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { VOCABULARY_SIZE = 256, CONTEXT = 8, HIDDEN = 96, BATCH = 64, STEPS = 400, MAX_TEXT = 1 << 20 };

typedef struct {
    float embedding[CONTEXT][VOCABULARY_SIZE][HIDDEN]; /* a table for each position */
    float head[VOCABULARY_SIZE][HIDDEN];
    float bias[VOCABULARY_SIZE];
} Model;

static Model model, gradient;
static unsigned char text[MAX_TEXT];
static nys_error err;

static void check(nys_status status) {
    if (status != NYS_OK) {
        fprintf(stderr, "nystep: %s\n", err.message);
        exit(1);
    }
}

static void add_param(nys_optimizer *opt, const char *name, int ndim, const int64_t *shape, uint32_t group) {
    nys_param param = NYS_PARAM_INIT;
    param.name = name;
    param.ndim = ndim;
    param.shape = shape;
    param.batch_dims = ndim == 3; /* the tables are separate matrices */
    param.group = group;
    check(nys_add_param(opt, &param, NULL, &err));
}

/* Returns the loss for the byte after `window`, and adds its gradient to `gradient`. */
static float accumulate_gradient(const unsigned char *window) {
    float hidden[HIDDEN] = {0}, dhidden[HIDDEN] = {0}, exp_logits[VOCABULARY_SIZE], total = 0;
    for (int h = 0; h < HIDDEN; h++) {
        for (int c = 0; c < CONTEXT; c++) hidden[h] += model.embedding[c][window[c]][h];
        hidden[h] = tanhf(hidden[h]);
    }
    for (int b = 0; b < VOCABULARY_SIZE; b++) {
        float logit = model.bias[b];
        for (int h = 0; h < HIDDEN; h++) logit += model.head[b][h] * hidden[h];
        total += exp_logits[b] = expf(logit);
    }
    for (int b = 0; b < VOCABULARY_SIZE; b++) {
        float dlogit = exp_logits[b] / total - (b == window[CONTEXT]);
        gradient.bias[b] += dlogit;
        for (int h = 0; h < HIDDEN; h++) {
            gradient.head[b][h] += dlogit * hidden[h];
            dhidden[h] += dlogit * model.head[b][h];
        }
    }
    for (int c = 0; c < CONTEXT; c++)
        for (int h = 0; h < HIDDEN; h++)
            gradient.embedding[c][window[c]][h] += dhidden[h] * (1 - hidden[h] * hidden[h]);
    return -logf(exp_logits[window[CONTEXT]] / total);
}

int main(int argc, char **argv) {
    if (argc != 2) return fprintf(stderr, "usage: %s TEXT_FILE (its first MiB is used)\n", argv[0]), 2;
    FILE *file = fopen(argv[1], "rb");
    if (!file) return perror(argv[1]), 1;
    size_t length = fread(text, 1, sizeof text, file);
    fclose(file);
    if (length <= CONTEXT)
        return fprintf(stderr, "%s: the file must have at least %d bytes\n", argv[1], CONTEXT + 1), 1;
    for (int b = 0; b < VOCABULARY_SIZE; b++)
        for (int h = 0; h < HIDDEN; h++) model.head[b][h] = 0.2f * ((float)rand() / (float)RAND_MAX - 0.5f);

    nys_optimizer *opt;
    uint32_t no_decay;
    check(nys_create("rank=8 clip_norm=1 weight_decay=0.1", &opt, &err));
    check(nys_add_group(opt, "weight_decay=0", &no_decay, &err));
    add_param(opt, "embedding", 3, (int64_t[]){CONTEXT, VOCABULARY_SIZE, HIDDEN}, 0);
    add_param(opt, "head", 2, (int64_t[]){VOCABULARY_SIZE, HIDDEN}, 0);
    add_param(opt, "bias", 1, (int64_t[]){VOCABULARY_SIZE}, no_decay);

    void *weights[] = {model.embedding, model.head, model.bias};
    const void *grads[] = {gradient.embedding, gradient.head, gradient.bias};
    nys_step_args args = NYS_STEP_ARGS_INIT;
    args.grad_multiplier = 1.0 / BATCH; /* `accumulate_gradient` sums the batch's gradients */
    float loss = 0;
    for (int step = 1; step <= STEPS; step++) {
        memset(&gradient, 0, sizeof gradient);
        for (int sample = 0; sample < BATCH; sample++)
            loss += accumulate_gradient(text + (size_t)rand() % (length - CONTEXT));

        args.lr = 0.02 * (STEPS + 1 - step) / STEPS;
        check(nys_step(opt, weights, grads, 3, &args, &err));
        if (nys_outcome(opt, &err) == NYS_SKIPPED) puts(err.message);

        if (step % 50 == 0) {
            printf("step %3d  training loss %.3f\n", step, loss / (50 * BATCH));
            loss = 0;
        }
    }

    char description[2048];
    check(nys_describe(opt, description, sizeof description, NULL, &err));
    printf("\n%s", description);
    return nys_destroy(opt);
}
