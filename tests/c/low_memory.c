/* Runs one call of the API under a series of address-space limits, each in a child process. The call must succeed,
 * or return NYS_OUT_OF_MEMORY and then succeed without the limit. Usage: low_memory SCENARIO CHECKPOINT_PATH */
#define _DEFAULT_SOURCE
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "nystep.h"

enum { PARAM_COUNT = 600, SIDE = 40, ORDER = 20000, PAIR_COUNT = 6, SAMPLE_COUNT = 16 };
enum { EXIT_OUT_OF_MEMORY = 10 };

static nys_error err;
static nys_optimizer *optimizer;
static const char *checkpoint_path;
static nys_param params[PARAM_COUNT];
static int added_count;
static float weights[PARAM_COUNT][SIDE * SIDE], gradient[SIDE * SIDE];
static double entries[SAMPLE_COUNT * ORDER], eigenvalues[PAIR_COUNT];
static int64_t indices[ORDER + 1];

static nys_status create_optimizer(void) { return nys_create("threads=1 rank=4", &optimizer, &err); }

static nys_status create_threaded_optimizer(void) { return nys_create("threads=2 rank=4", &optimizer, &err); }

static nys_status add_params(void) {
    for (; added_count < PARAM_COUNT; added_count++) {
        uint32_t id;
        nys_status status = nys_add_param(optimizer, &params[added_count], &id, &err);
        if (status != NYS_OK) return status;
        assert(id == (uint32_t)added_count);
    }
    return NYS_OK;
}

static nys_status partition_params(void) {
    static int32_t owners[PARAM_COUNT];
    return nys_deal(optimizer, params, PARAM_COUNT, 0, 2, owners, &err);
}

static nys_status set_options(void) { return nys_set(optimizer, 0, "refresh_first=3", &err); }

static nys_status describe_optimizer(void) {
    uint64_t needed;
    return nys_describe(optimizer, NULL, 0, &needed, &err);
}

static nys_status step_last_param(void) {
    static void *weight_pointers[PARAM_COUNT];
    static const void *gradient_pointers[PARAM_COUNT];
    for (int index = 0; index < PARAM_COUNT; index++) weight_pointers[index] = weights[index];
    gradient_pointers[PARAM_COUNT - 1] = gradient;
    nys_step_args args = NYS_STEP_ARGS_INIT;
    args.lr = 0.1;
    nys_status status = nys_step(optimizer, weight_pointers, gradient_pointers, PARAM_COUNT, &args, &err);
    assert((weights[PARAM_COUNT - 1][0] != 0) == (status == NYS_OK));
    return status;
}

static nys_status save_checkpoint(void) { return nys_save(optimizer, checkpoint_path, &err); }

static nys_status load_checkpoint(void) { return nys_load(optimizer, checkpoint_path, &err); }

static nys_matrix describe_diagonal(void) {
    nys_matrix matrix = NYS_MATRIX_INIT;
    matrix.format = NYS_CSR;
    matrix.dtype = NYS_F64;
    matrix.rows = matrix.columns = matrix.entries = ORDER;
    matrix.values = entries;
    matrix.offsets = matrix.indices = indices;
    matrix.index_dtype = NYS_I64;
    return matrix;
}

static nys_status solve_diagonal(const char *options, int is_sketch) {
    nys_matrix matrix = describe_diagonal();
    nys_eigenpairs pairs = NYS_EIGENPAIRS_INIT;
    pairs.values = eigenvalues;
    return is_sketch ? nys_nystrom(&matrix, PAIR_COUNT, options, NULL, &pairs, &err)
                     : nys_eigs(&matrix, PAIR_COUNT, options, NULL, &pairs, &err);
}

static nys_status run_eigs(void) { return solve_diagonal("threads=1", 0); }

static nys_status run_threaded_eigs(void) { return solve_diagonal("threads=2", 0); }

static nys_status run_shift_invert(void) { return solve_diagonal("threads=1 sigma=0.3", 0); }

static nys_status run_svds(void) {
    nys_matrix matrix = describe_diagonal();
    nys_singular_triplets triplets = NYS_SINGULAR_TRIPLETS_INIT;
    triplets.values = eigenvalues;
    return nys_svds(&matrix, PAIR_COUNT, "threads=1", NULL, &triplets, &err);
}

static nys_status run_nystrom(void) { return solve_diagonal("threads=1", 1); }

static nys_status run_stream(void) {
    nys_matrix samples = NYS_MATRIX_INIT;
    samples.dtype = NYS_F64;
    samples.rows = SAMPLE_COUNT;
    samples.columns = samples.row_stride = ORDER;
    samples.column_stride = 1;
    samples.values = entries;
    nys_eigenpairs pairs = NYS_EIGENPAIRS_INIT;
    pairs.values = eigenvalues;
    nys_stream *stream;
    nys_status status = nys_stream_create(ORDER, PAIR_COUNT, "threads=1", &stream, &err);
    if (status == NYS_OK) status = nys_stream_push_samples(stream, &samples, &err);
    if (status == NYS_OK) status = nys_stream_read(stream, &pairs, &err);
    nys_stream_destroy(stream);
    return status;
}

typedef nys_status (*Call)(void);

static const struct {
    const char *name;
    Call call;
    Call setup[4];
} SCENARIOS[] = {
    {"create", create_optimizer, {NULL}},
    {"add", add_params, {create_optimizer}},
    {"partition", partition_params, {create_optimizer}},
    {"set", set_options, {create_optimizer, add_params}},
    {"describe", describe_optimizer, {create_optimizer, add_params}},
    {"step", step_last_param, {create_optimizer, add_params}},
    {"threaded-step", step_last_param, {create_threaded_optimizer, add_params}},
    {"save", save_checkpoint, {create_optimizer, add_params}},
    {"load", load_checkpoint, {create_optimizer, add_params, save_checkpoint}},
    {"eigs", run_eigs, {NULL}},
    {"threaded-eigs", run_threaded_eigs, {NULL}},
    {"nystrom", run_nystrom, {NULL}},
    /* After one solve faer's buffer exists, so the limits fall on the solver's own allocations. */
    {"second-eigs", run_eigs, {run_nystrom}},
    {"shift-invert", run_shift_invert, {run_nystrom}},
    {"svds", run_svds, {run_nystrom}},
    {"stream", run_stream, {run_nystrom}},
};

static void initialize_inputs(void) {
    static char names[PARAM_COUNT][16];
    static int64_t shapes[PARAM_COUNT][2];
    for (int index = 0; index < PARAM_COUNT; index++) {
        snprintf(names[index], sizeof names[index], "w%d", index);
        shapes[index][0] = shapes[index][1] = index < PARAM_COUNT - 1 ? 2 + index % 8 : SIDE;
        params[index] = (nys_param)NYS_PARAM_INIT;
        params[index].name = names[index];
        params[index].ndim = 2;
        params[index].shape = shapes[index];
    }
    for (int index = 0; index < SIDE * SIDE; index++) gradient[index] = 1 + index % 7;
    for (int index = 0; index < SAMPLE_COUNT * ORDER; index++) entries[index] = 1.0 / (1 + index);
    for (int index = 0; index <= ORDER; index++) indices[index] = index;
}

static void set_address_limit(rlim_t bytes) {
    struct rlimit limit;
    assert(getrlimit(RLIMIT_AS, &limit) == 0);
    limit.rlim_cur = bytes < limit.rlim_max ? bytes : limit.rlim_max;
    assert(setrlimit(RLIMIT_AS, &limit) == 0);
}

/* Uses up the heap's free memory, and leaves `headroom` bytes of address space. */
static void limit_memory(size_t headroom) {
    /* The stack counts toward the limit too, so it grows first. */
    volatile char stack[1 << 19];
    for (size_t offset = 0; offset < sizeof stack; offset += 4096) stack[offset] = 0;
    unsigned long page_count;
    FILE *file = fopen("/proc/self/statm", "r");
    assert(file && fscanf(file, "%lu", &page_count) == 1);
    set_address_limit(page_count * getpagesize());
    for (size_t size = 1 << 16; size > 0; size = size > 1024 ? size / 2 : size - 8) {
        void *volatile block;
        do block = malloc(size);
        while (block);
    }
    set_address_limit(page_count * getpagesize() + headroom);
}

/* Returns whether `call` ran out of memory. Any other failure ends the program. */
static int runs_out_of_memory(Call call, size_t headroom, int should_retry) {
    pid_t child = fork();
    if (child == 0) {
        limit_memory(headroom);
        nys_status status = call();
        set_address_limit(RLIM_INFINITY);
        if (status == NYS_OK) _exit(0);
        if (status == NYS_OUT_OF_MEMORY && (!should_retry || call() == NYS_OK)) _exit(EXIT_OUT_OF_MEMORY);
        fprintf(stderr, "status %d: %s\n", err.status, err.message);
        _exit(1);
    }
    int status;
    assert(waitpid(child, &status, 0) == child);
    if (!WIFEXITED(status) || (WEXITSTATUS(status) != 0 && WEXITSTATUS(status) != EXIT_OUT_OF_MEMORY)) {
        fprintf(stderr, "wait status %d at a headroom of %zu bytes\n", status, headroom);
        exit(1);
    }
    return WEXITSTATUS(status) == EXIT_OUT_OF_MEMORY;
}

static void sweep_limits(Call call) {
    assert(runs_out_of_memory(call, 0, 1));
    size_t failing = 0;
    size_t sufficient = 1 << 16;
    for (int index = 0; runs_out_of_memory(call, sufficient, index % 8 == 0); index++) {
        failing = sufficient;
        sufficient += sufficient / 8;
        assert(sufficient < (size_t)1 << 36);
    }
    /* An estimate that is too low aborts just above the limit at which its check first passes. */
    while (sufficient - failing > 1 << 15) {
        size_t middle = (failing + sufficient) / 2;
        *(runs_out_of_memory(call, middle, 0) ? &failing : &sufficient) = middle;
    }
    assert(runs_out_of_memory(call, failing / 2, 1));
}

int main(int argc, char **argv) {
    assert(argc == 3);
    checkpoint_path = argv[2];
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    initialize_inputs();
    for (size_t index = 0; index < sizeof SCENARIOS / sizeof *SCENARIOS; index++) {
        if (strcmp(argv[1], SCENARIOS[index].name)) continue;
        for (const Call *setup = SCENARIOS[index].setup; *setup; setup++) assert((*setup)() == NYS_OK);
        sweep_limits(SCENARIOS[index].call);
        return 0;
    }
    return 2;
}
