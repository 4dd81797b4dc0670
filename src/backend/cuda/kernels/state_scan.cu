// Finds a NaN or an infinity in state that the caller owns. A parameter's blocks share each of its arrays.

#include "block_context.cuh"

template <typename T> inline bool is_all_finite(const uint8_t *array, uint64_t len, uint64_t first, uint64_t stride) {
    const T *elements = in_global(reinterpret_cast<const T *>(array));
    bool is_finite = true;
#pragma unroll 8
    for (uint64_t index = first; index < len; index += stride) is_finite &= bool(isfinite(elements[index]));
    return is_finite;
}

KERNEL(scan_state, StepDescriptor, step, 4) {
    // The last entry whose first block is not after this one.
    uint64_t low = 0;
    for (uint64_t high = step.entry_count; high - low > 1;) {
        const uint64_t middle = (low + high) / 2;
        (step.entries[middle].first_scan_block <= blockIdx.x ? low : high) = middle;
    }
    const ParamEntry &entry = step.entries[low];
    const ParamDescriptor &parameter = *entry.parameter;
    const uint64_t first = uint64_t(blockIdx.x - entry.first_scan_block) * THREADS + threadIdx.x;
    const uint64_t stride = uint64_t(entry.scan_block_count) * THREADS;
    for (uint32_t slot = 0; slot < parameter.counts; slot++) {
        const ArrayExtent extent = parameter.arrays[slot];
        const bool is_finite = extent.element_size == sizeof(double)
                                   ? is_all_finite<double>(entry.state[slot], extent.len, first, stride)
                                   : is_all_finite<float>(entry.state[slot], extent.len, first, stride);
        // Of several such stores any one may remain, and each names an array that is not finite.
        if (!is_finite) parameter.status->scan_result = slot + 1;
    }
}
