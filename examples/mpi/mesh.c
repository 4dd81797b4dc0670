/* Training on a two-dimensional mesh: each process steps one block of every matrix, and keeps a part of its state.
 *
 *     mpicc -O2 examples/mpi/mesh.c $(pkg-config --cflags --libs nystep) -lm -o mesh
 *     mpirun -n 4 ./mesh
 */
#include "trainer.h"

enum { DATA_AXIS = 1, TENSOR_AXIS = 2 };

/* comms[DATA_AXIS] and comms[TENSOR_AXIS] are from MPI_Cart_sub. comms[0] and comms[3] have all processes. */
static int32_t mesh_all_reduce(void *comms, void *data, int64_t count, nys_dtype dtype, uint32_t mesh_axes,
                               void *stream) {
    return all_reduce((MPI_Comm *)comms + mesh_axes, data, count, dtype, stream);
}

int main(int argc, char **argv) {
    initialize(&argc, &argv);
    int mesh_shape[2] = {0, 0}, coordinate[2];
    MPI_Comm comms[4];
    MPI_Dims_create(rank_count, 2, mesh_shape);
    MPI_Cart_create(MPI_COMM_WORLD, 2, mesh_shape, (int[]){0, 0}, 0, &comms[0]);
    MPI_Cart_coords(comms[0], rank, 2, coordinate);
    MPI_Cart_sub(comms[0], (int[]){1, 0}, &comms[DATA_AXIS]);
    MPI_Cart_sub(comms[0], (int[]){0, 1}, &comms[TENSOR_AXIS]);
    comms[DATA_AXIS | TENSOR_AXIS] = comms[0];
    const int data_rank = coordinate[0], data_count = mesh_shape[0];
    const int tensor_rank = coordinate[1], tensor_count = mesh_shape[1];

    nys_optimizer *opt;
    check(nys_create("rank=8 clip_norm=1 threads=1 shard_batches=1", &opt, &err));
    /* Each process writes the change of its blocks here, and leaves the other elements 0. */
    static Model local_changes, changes;
    void *local_weights[LAYERS], *change_blocks[LAYERS];
    const void *local_grads[LAYERS];
    for (int l = 0; l < LAYERS; l++) {
        int rows = WIDTH[l + 1], columns = WIDTH[l];
        int first_row = rows * data_rank / data_count, first_column = columns * tensor_rank / tensor_count;
        int local_rows = rows * (data_rank + 1) / data_count - first_row;
        int local_columns = columns * (tensor_rank + 1) / tensor_count - first_column;
        nys_param param = NYS_PARAM_INIT;
        param.name = NAMES[l];
        param.ndim = 2;
        param.shape = (int64_t[]){local_rows, local_columns};
        param.strides = (int64_t[]){columns, 1};
        param.global_rows = rows, param.row_offset = first_row, param.row_mesh_axes = DATA_AXIS;
        param.global_columns = columns, param.column_offset = first_column, param.column_mesh_axes = TENSOR_AXIS;
        param.column_state_range =
            (int64_t[]){local_columns * data_rank / data_count, local_columns * (data_rank + 1) / data_count};
        check(nys_add_param(opt, &param, NULL, &err));
        int offset = first_row * columns + first_column;
        local_weights[l] = weights[l] + offset;
        local_grads[l] = grads[l] + offset;
        change_blocks[l] = local_changes[l] + offset;
    }

    /* For brevity every process runs the whole model, and receives all gradients and all changes. */
    const int element_count = sizeof(Model) / sizeof(float);
    for (int step = 0; step <= STEPS; step++) {
        backward(step);
        MPI_Allreduce(MPI_IN_PLACE, grads, element_count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        nys_step_args args = create_step_args(step);
        args.all_reduce = NULL;
        args.mesh_all_reduce = mesh_all_reduce;
        args.all_reduce_context = comms;
        args.changes = change_blocks;
        check(nys_step(opt, local_weights, local_grads, LAYERS, &args, &err));
        MPI_Allreduce(local_changes, changes, element_count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        for (int l = 0; l < LAYERS; l++)
            for (int i = 0; i < WIDTH[l + 1] * WIDTH[l]; i++) weights[l][i] += changes[l][i];
    }
    nys_destroy(opt);
    return MPI_Finalize();
}
