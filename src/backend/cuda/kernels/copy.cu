// Writes a parameter's low-precision copy outside a step.

#include "view.cuh"

// The one element with the row-major `index` in a tensor of `shape`.
inline MatrixView get_element_view(uint8_t *start, const TensorLayout &layout, const int64_t *shape, int64_t index) {
    const int64_t offset = compute_offset(&layout.stack, index / shape[2] / shape[1]) +
                           compute_offset(layout.sides, index / shape[2] % shape[1]) +
                           compute_offset(layout.sides + 1, index % shape[2]);
    return MatrixView(start + offset * get_element_size(layout.dtype), layout.dtype, 0, 1);
}

KERNEL(write_copy, CopyDescriptor, job, 4) {
    const int64_t element_count = job.shape[0] * job.shape[1] * job.shape[2];
    const int64_t first = int64_t(blockIdx.x) * THREADS + threadIdx.x;
    for (int64_t index = first; index < element_count; index += job.block_count * THREADS) {
        const float weight = get_element_view(job.weights, job.weights_layout, job.shape, index).load<float>(0, 0);
        get_element_view(job.copy, job.copy_layout, job.shape, index).store(0, 0, weight);
    }
}
