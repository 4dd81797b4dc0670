/* Checks of the C API for every platform. `portable NAME` runs one, and exits with 0 if it passes. It writes files in
 * the current directory. */
#define _GNU_SOURCE
#include <fenv.h>

#include "run.h"

/* "é€" in a name, which Windows's narrow functions would read in the code page. */
#define UTF8_PATH "\xc3\xa9\xe2\x82\xac.safetensors"
#ifdef _WIN32
#define open_utf8_path() _wfopen(L"\x00e9\x20ac.safetensors", L"rb")
#else
#define open_utf8_path() fopen(UTF8_PATH, "rb")
#endif

/* Every rule and dtype, forwards and backwards in memory, through a checkpoint. */
static void check_round_trips(void) {
    const nys_dtype dtypes[] = {NYS_F32, NYS_F64, NYS_BF16, NYS_F16};
    for (int i = 0; i < 6 * 4 * 2; i++) {
        const char *rule = RULES[i / 8];
        Run first = create_run(rule, "threads=2", 37, 53, dtypes[i / 2 % 4], i % 2);
        Run second = create_run(rule, "threads=1", 37, 53, first.dtype, first.is_reversed);
        run_steps(&first, 2);
        assert(!has_equal_weights(&first, &second));
        uint64_t size;
        CHECK_OK(nys_save_buffer(first.opt, NULL, 0, &size, &err));
        char *saved = malloc(size);
        CHECK_OK(nys_save_buffer(first.opt, saved, size, NULL, &err));
        assert(nys_load_buffer(second.opt, saved, size - 1, &err) == NYS_BAD_CHECKPOINT);
        CHECK_OK(nys_load_buffer(second.opt, saved, size, &err));
        memcpy(second.weights, first.weights, first.count * first.element_size);
        second.random_state = first.random_state;
        run_steps(&first, 2);
        run_steps(&second, 2);
        assert(has_equal_weights(&first, &second));
        free(saved);
        destroy_run(&first);
        destroy_run(&second);
    }
    Run pooled = create_run("clean", "threads=2", 801, 67, NYS_F32, 0);
    run_steps(&pooled, 3);
    destroy_run(&pooled);
}

/* Prints some weights of each rule, to compare between instruction sets. */
static void print_weights(void) {
    for (int rule = 0; rule < 6; rule++) {
        Run run = create_run(RULES[rule], "rank=20", 45, 45, NYS_F32, 0);
        run_steps(&run, 4);
        for (size_t i = 0; i < run.count; i += 7) printf("%.9g ", ((float *)run.weights)[i]);
        puts("");
        destroy_run(&run);
    }
}

/* The caller's rounding, traps and exception flags neither change the result nor are changed. */
static void check_float_mode(const char *rule, const char *options, int64_t rows, int64_t columns) {
    Run baseline = create_run(rule, options, rows, columns, NYS_F32, 0);
    Run modified = create_run(rule, options, rows, columns, NYS_F32, 0);
    run_steps(&baseline, 3);
    feclearexcept(FE_ALL_EXCEPT);
    fesetround(FE_UPWARD);
#ifdef __GLIBC__
    feenableexcept(FE_DIVBYZERO | FE_INVALID | FE_OVERFLOW);
#endif
    run_steps(&modified, 3);
    assert(!fetestexcept(FE_ALL_EXCEPT));
    volatile float tiny = 1e-30f, one = 1;
    assert(one + tiny > 1 && tiny * 1e-10f > 0);
    fesetenv(FE_DFL_ENV);
    assert(has_equal_weights(&baseline, &modified));
    destroy_run(&baseline);
    destroy_run(&modified);
}

static void check_float_modes(void) {
    for (int i = 0; i < 12; i++) check_float_mode(RULES[i / 2], i % 2 ? "threads=2" : "threads=1", 400, 350);
}

/* Small enough for an emulator. Only the last matrix is large enough to start threads. */
static void check_float_modes_on_small_matrices(void) {
    for (int rule = 0; rule < 6; rule++) check_float_mode(RULES[rule], "threads=1", 37, 53);
    check_float_mode("clean", "threads=2", 801, 67);
}

static uint64_t load_step_count(Run *run, const char *path) {
    nys_summary summary = NYS_SUMMARY_INIT;
    CHECK_OK(nys_load(run->opt, path, &err));
    CHECK_OK(nys_report(run->opt, &summary, NULL, 0, &err));
    return summary.steps_applied;
}

/* A save creates the file that its path names, replaces an older one, and reports a path that it cannot use. */
static void check_files(void) {
    Run run = create_run("adamw", "threads=1", 5, 7, NYS_F32, 0);
    for (uint64_t step_count = 1; step_count <= 2; step_count++) {
        run_steps(&run, 1);
        CHECK_OK(nys_save(run.opt, UTF8_PATH, &err));
        run_steps(&run, 1);
        assert(load_step_count(&run, UTF8_PATH) == step_count);
    }
    FILE *file = open_utf8_path();
    assert(file && fclose(file) == 0);
    assert(nys_save(run.opt, "absent/checkpoint", &err) == NYS_IO && strstr(err.message, "absent/checkpoint"));
    assert(nys_save(run.opt, ".", &err) == NYS_IO && nys_load(run.opt, ".", &err) == NYS_IO);
#ifdef _WIN32
    assert(nys_save(run.opt, "\xff", &err) == NYS_INVALID_ARGUMENT && strstr(err.message, "path is not UTF-8"));
#endif
    destroy_run(&run);
}

/* Prints the error of device=cuda, on a machine without a driver or in a build without the backend. */
static void print_cuda_error(void) {
    nys_optimizer *opt;
    assert(nys_create("device=cuda", &opt, &err) == NYS_UNSUPPORTED);
    puts(err.message);
}

int main(int argc, char **argv) {
    assert(argc > 1);
    if (!strcmp(argv[1], "round-trip")) check_round_trips();
    else if (!strcmp(argv[1], "print")) print_weights();
    else if (!strcmp(argv[1], "float-mode")) check_float_modes();
    else if (!strcmp(argv[1], "float-mode-small")) check_float_modes_on_small_matrices();
    else if (!strcmp(argv[1], "files")) check_files();
    else if (!strcmp(argv[1], "cuda-error")) print_cuda_error();
    else return 2;
    return 0;
}
