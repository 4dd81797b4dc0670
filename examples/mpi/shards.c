/* Data-parallel training in which each process steps some rows of every matrix, and keeps the state of those.
 *
 *     mpicc -O2 examples/mpi/shards.c $(pkg-config --cflags --libs nystep) -lm -o shards
 *     mpirun -n 2 ./shards
 */
#include "trainer.h"

int main(int argc, char **argv) {
    initialize(&argc, &argv);
    nys_optimizer *opt;
    /* So small a model needs little scratch, and one batch has the fewest collectives. */
    check(nys_create("rank=8 clip_norm=1 threads=1 shard_batches=1", &opt, &err));

    /* For each layer and process: the count of weights that it steps, which may be 0, and their offset. */
    int counts[LAYERS][rank_count], offsets[LAYERS][rank_count];
    void *local_weights[LAYERS];
    const void *local_grads[LAYERS];
    static Model reduced_grads;
    for (int l = 0; l < LAYERS; l++) {
        int rows = WIDTH[l + 1], columns = WIDTH[l];
        for (int owner = 0; owner < rank_count; owner++) {
            offsets[l][owner] = rows * owner / rank_count * columns;
            counts[l][owner] = rows * (owner + 1) / rank_count * columns - offsets[l][owner];
        }
        int first = rows * rank / rank_count, end = rows * (rank + 1) / rank_count;
        nys_param param = NYS_PARAM_INIT;
        param.name = NAMES[l];
        param.ndim = 2;
        param.shape = (int64_t[]){end - first, columns};
        param.global_rows = rows;
        param.row_offset = first;
        check(nys_add_param(opt, &param, NULL, &err));
        local_weights[l] = weights[l] + first * columns;
        local_grads[l] = reduced_grads[l];
    }

    for (int step = 0; step <= STEPS; step++) {
        backward(step);
        for (int l = 0; l < LAYERS; l++)
            MPI_Reduce_scatter(grads[l], reduced_grads[l], counts[l], MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        nys_step_args args = create_step_args(step);
        check(nys_step(opt, local_weights, local_grads, LAYERS, &args, &err));
        for (int l = 0; l < LAYERS; l++)
            MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_FLOAT, weights[l], counts[l], offsets[l], MPI_FLOAT, MPI_COMM_WORLD);
    }
    nys_destroy(opt);
    return MPI_Finalize();
}
