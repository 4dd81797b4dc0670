/* Data-parallel training in which unsharded matrices are partitioned across the processes (ZeRO-1), as Muon requires.
 *
 *     mpicc -O2 examples/mpi/deal.c $(pkg-config --cflags --libs nystep) -lm -o deal
 *     mpirun -n 2 ./deal
 */
#include "trainer.h"

int main(int argc, char **argv) {
    initialize(&argc, &argv);
    nys_optimizer *opt;
    check(nys_create("rule=muon clip_norm=1 threads=1", &opt, &err));

    int64_t shapes[LAYERS][2];
    nys_param params[LAYERS];
    for (int l = 0; l < LAYERS; l++) {
        shapes[l][0] = WIDTH[l + 1], shapes[l][1] = WIDTH[l];
        params[l] = (nys_param){.size = sizeof(nys_param), .name = NAMES[l], .ndim = 2, .shape = shapes[l]};
    }
    int32_t owners[LAYERS];
    check(nys_deal(opt, params, LAYERS, rank, rank_count, owners, &err));

    void *local_weights[LAYERS];
    const void *local_grads[LAYERS];
    int64_t count = 0;
    for (int l = 0; l < LAYERS; l++)
        if (owners[l] == rank) local_weights[count] = weights[l], local_grads[count++] = grads[l];

    for (int step = 0; step <= STEPS; step++) {
        backward(step);
        for (int l = 0; l < LAYERS; l++)
            MPI_Reduce(owners[l] == rank ? MPI_IN_PLACE : grads[l], grads[l], WIDTH[l + 1] * WIDTH[l], MPI_FLOAT,
                       MPI_SUM, owners[l], MPI_COMM_WORLD);
        nys_step_args args = create_step_args(step);
        check(nys_step(opt, local_weights, local_grads, count, &args, &err));
        for (int l = 0; l < LAYERS; l++)
            MPI_Bcast(weights[l], WIDTH[l + 1] * WIDTH[l], MPI_FLOAT, owners[l], MPI_COMM_WORLD);
    }
    nys_destroy(opt);
    return MPI_Finalize();
}
