/* The code that the MPI examples share: a network of three matrices that is fitted to a teacher, a batch that is
 * split across the processes, and the all-reduce that nystep calls. */
#include <limits.h>
#include <math.h>
#include <mpi.h>
#include <nystep.h>
#include <stdio.h>
#include <string.h>

enum { LAYERS = 3, MAX_WIDTH = 50, BATCH = 64, STEPS = 200 };

/* Layer l is a matrix of WIDTH[l + 1] rows and WIDTH[l] columns. */
static const int WIDTH[LAYERS + 1] = {20, MAX_WIDTH, 32, 10};
static const char *const NAMES[LAYERS] = {"input", "hidden", "output"};

typedef float Model[LAYERS][MAX_WIDTH * MAX_WIDTH];
static Model teacher, weights, grads;
static int rank, rank_count;
static nys_error err;

static int32_t all_reduce(void *comm, void *data, int64_t count, nys_dtype dtype, void *stream) {
    (void)stream; /* NULL on the CPU */
    MPI_Datatype type = dtype == NYS_F64 ? MPI_DOUBLE : MPI_FLOAT;
    if (count > INT_MAX) return 1;
    return MPI_Allreduce(MPI_IN_PLACE, data, (int)count, type, MPI_SUM, *(MPI_Comm *)comm) != MPI_SUCCESS;
}

/* The other processes may be waiting for this one, so an error must abort them too. */
static void check(nys_status status) {
    if (status == NYS_OK) return;
    fprintf(stderr, "rank %d: %s\n", rank, err.message);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* From -1 to 1, and the same in every process. */
static float sample_uniform(uint64_t *seed) {
    *seed = *seed * 6364136223846793005u + 1442695040888963407u;
    return (float)(*seed >> 40) / (1 << 23) - 1;
}

static void initialize(int *argc, char ***argv) {
    int provided; /* nystep's threads never call MPI */
    MPI_Init_thread(argc, argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    uint64_t seed = 1;
    for (int l = 0; l < LAYERS; l++)
        for (int i = 0; i < WIDTH[l + 1] * WIDTH[l]; i++) {
            teacher[l][i] = 2 * sample_uniform(&seed) / sqrtf((float)WIDTH[l]);
            weights[l][i] = sample_uniform(&seed) / sqrtf((float)WIDTH[l]);
        }
}

/* x[0] is the input, and x[l + 1] becomes the output of layer l. */
static void forward(Model model, float x[LAYERS + 1][MAX_WIDTH]) {
    for (int l = 0; l < LAYERS; l++)
        for (int r = 0; r < WIDTH[l + 1]; r++) {
            float sum = 0;
            for (int c = 0; c < WIDTH[l]; c++) sum += model[l][r * WIDTH[l] + c] * x[l][c];
            x[l + 1][r] = tanhf(sum);
        }
}

/* Sets `grads` to the sum over this process's samples, and prints the full batch's loss every 20 steps. */
static void backward(int step) {
    double loss = 0;
    memset(grads, 0, sizeof grads);
    for (int sample = rank; sample < BATCH; sample += rank_count) {
        float x[LAYERS + 1][MAX_WIDTH], target[LAYERS + 1][MAX_WIDTH], dx[LAYERS + 1][MAX_WIDTH] = {{0}};
        uint64_t seed = (uint64_t)(step * BATCH + sample) * 0x9e3779b97f4a7c15u;
        for (int c = 0; c < WIDTH[0]; c++) x[0][c] = target[0][c] = 3 * sample_uniform(&seed) / (float)(1 + c);
        forward(weights, x);
        forward(teacher, target);
        for (int r = 0; r < WIDTH[LAYERS]; r++) {
            dx[LAYERS][r] = x[LAYERS][r] - target[LAYERS][r];
            loss += dx[LAYERS][r] * dx[LAYERS][r] / (2 * BATCH);
        }
        for (int l = LAYERS - 1; l >= 0; l--)
            for (int r = 0; r < WIDTH[l + 1]; r++) {
                float dsum = dx[l + 1][r] * (1 - x[l + 1][r] * x[l + 1][r]);
                for (int c = 0; c < WIDTH[l]; c++) {
                    grads[l][r * WIDTH[l] + c] += dsum * x[l][c];
                    dx[l][c] += dsum * weights[l][r * WIDTH[l] + c];
                }
            }
    }
    if (step % 20 != 0) return;
    MPI_Allreduce(MPI_IN_PLACE, &loss, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("step %3d  loss %.6e\n", step, loss);
}

static nys_step_args create_step_args(int step) {
    static MPI_Comm comm;
    comm = MPI_COMM_WORLD;
    nys_step_args args = NYS_STEP_ARGS_INIT;
    args.lr = 0.005 * (STEPS - step) / STEPS;
    args.grad_multiplier = 1.0 / BATCH;
    args.all_reduce = all_reduce;
    args.all_reduce_context = &comm;
    return args;
}
