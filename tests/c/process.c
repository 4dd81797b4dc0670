/* The library inside a Linux process. `process NAME [PATH]` runs one check, and exits with 0 if it passes. */
#define _GNU_SOURCE
#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "run.h"

static int wait_for_child(pid_t child) {
    int status;
    assert(waitpid(child, &status, 0) == child);
    return status;
}

static void check_fork(void) {
    Run run = create_run("clean", "threads=3", 600, 500, NYS_F32, 0);
    Run unforked = create_run("clean", "", 600, 500, NYS_F32, 0);
    run_steps(&run, 2);
    run_steps(&unforked, 4);
    pid_t child = fork();
    alarm(60);
    run_steps(&run, 2);
    assert(has_equal_weights(&run, &unforked));
    destroy_run(&run);
    destroy_run(&unforked);
    assert(child == 0 || wait_for_child(child) == 0);
}

static int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = -2;
    while (readdir(tasks)) count++;
    closedir(tasks);
    return count;
}

/* The process's maximum thread count over all rules with `options`. A joined thread stays listed briefly. */
static int measure_max_threads(const char *options) {
    int max_count = 0;
    for (int rule = 0; rule < 6; rule++) {
        Run run = create_run(RULES[rule], options, 400, 350, NYS_F32, 0);
        run_steps(&run, 4);
        if (count_threads() > max_count) max_count = count_threads();
        destroy_run(&run);
        for (alarm(60); count_threads() > 1;) sched_yield();
    }
    return max_count;
}

static void check_thread_limits(void) {
    assert(measure_max_threads("threads=1") == 1);
    assert(measure_max_threads("threads=3") == 1 + 3);
    cpu_set_t single_cpu;
    CPU_ZERO(&single_cpu);
    CPU_SET(sched_getcpu(), &single_cpu);
    assert(sched_setaffinity(0, sizeof single_cpu, &single_cpu) == 0);
    assert(measure_max_threads("") == 1);
}

static void check_out_of_memory(void) {
    Run run = create_run("adamw", "threads=1", 8000, 8000, NYS_BF16, 0);
    struct rlimit original, reduced;
    getrlimit(RLIMIT_AS, &original);
    reduced = (struct rlimit){600 << 20, original.rlim_max};
    setrlimit(RLIMIT_AS, &reduced);
    nys_step_args args = NYS_STEP_ARGS_INIT;
    assert(nys_step(run.opt, (void *[]){run.weights}, (const void *[]){run.grad}, 1, &args, &err) == NYS_OUT_OF_MEMORY);
    assert(strstr(err.message, "state"));
    setrlimit(RLIMIT_AS, &original);
    run_steps(&run, 1);
    destroy_run(&run);
}

/* A limit on file size fails a write part-way, as a full disk does; its signal kills part-way. */
static void check_interrupted_save(const char *path) {
    Run run = create_run("adamw", "threads=1", 300, 300, NYS_F32, 0);
    run_steps(&run, 1);
    CHECK_OK(nys_save(run.opt, path, &err));
    for (int is_killed = 0; is_killed < 2; is_killed++) {
        run_steps(&run, 1);
        pid_t child = fork();
        if (child == 0) {
            setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
            setrlimit(RLIMIT_FSIZE, &(struct rlimit){100000, 100000});
            signal(SIGXFSZ, is_killed ? SIG_DFL : SIG_IGN);
            _exit(nys_save(run.opt, path, &err) != NYS_IO || !strstr(err.message, path));
        }
        int status = wait_for_child(child);
        assert(is_killed ? WIFSIGNALED(status) : status == 0);
        nys_summary summary = NYS_SUMMARY_INIT;
        CHECK_OK(nys_load(run.opt, path, &err));
        CHECK_OK(nys_report(run.opt, &summary, NULL, 0, &err));
        assert(summary.steps_applied == 1);
    }
    destroy_run(&run);
}

int main(int argc, char **argv) {
    assert(argc > 1);
    if (!strcmp(argv[1], "fork")) check_fork();
    else if (!strcmp(argv[1], "threads")) check_thread_limits();
    else if (!strcmp(argv[1], "out-of-memory")) check_out_of_memory();
    else if (!strcmp(argv[1], "interrupted-save")) check_interrupted_save(argv[2]);
    else return 2;
    return 0;
}
