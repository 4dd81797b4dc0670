// One block's context: its pass, its matrix and its task.
#pragma once

#include "view.cuh"

struct BlockContext {
    const LaunchJob *job;
    const PassDescriptor *descriptor;
    const ParamEntry *entry;
    const ParamDescriptor *parameter;
    // The matrix's index in its stack, and in the job.
    uint32_t index, job_index;
    uint32_t task;

    // Finds the block's job, and returns whether its pass runs on this step.
    bool locate_job(const Launch &launch) {
        if (!(launch.conditions & (NORM_PASS | launch.decision->conditions))) return false;
        uint32_t low = 0, high = launch.job_count;
        while (high - low > 1) {
            const uint32_t middle = (low + high) / 2;
            if (launch.jobs[middle].first_block <= blockIdx.x) low = middle;
            else high = middle;
        }
        job = in_global(launch.jobs) + low;
        descriptor = in_global(job->descriptor);
        const uint32_t block = blockIdx.x - uint32_t(job->first_block);
        job_index = block / descriptor->task_count;
        task = block % descriptor->task_count;
        const MatrixIndex item = in_global(job->items)[job_index];
        entry = in_global(launch.entries) + item.entry;
        index = item.index;
        parameter = in_global(entry->parameter);
        return descriptor->conditions & (NORM_PASS | parameter->conditions[index]);
    }

    const Operand &get_operand(uint32_t position) const { return in_global(descriptor->operands)[position]; }

    uint8_t *get_address(const Operand &operand) const {
        switch (operand.base) {
        case Base::State: return in_global(entry->state)[operand.slot] + index * operand.matrix_stride + operand.offset;
        case Base::Scratch: return job->scratch + job_index * job->scratch_stride + operand.offset;
        case Base::Reductions:
            return reinterpret_cast<uint8_t *>(parameter->reductions + index * parameter->reduction_count) +
                   operand.offset;
        case Base::AllReduce:
            return job->all_reduce_buffers[operand.slot] + job_index * operand.matrix_stride + operand.offset;
        default: return nullptr;
        }
    }

    MatrixView get_view(uint32_t position) const {
        const Operand &operand = get_operand(position);
        return MatrixView(get_address(operand), operand.dtype, operand.row_stride, operand.column_stride);
    }

    // The elements of a dense operand; null if it is absent.
    template <typename T> T *get_elements(uint32_t position) const {
        return reinterpret_cast<T *>(get_address(get_operand(position)));
    }

    // This block's matrix of a caller's tensor.
    MatrixView get_matrix(uint8_t *stack, Dtype dtype, const TensorLayout &layout, bool is_transposed) const {
        if (stack && index) stack += compute_offset(&layout.stack, index) * get_element_size(dtype);
        return MatrixView(stack, dtype, layout.sides + is_transposed, layout.sides + !is_transposed,
                    parameter->shape[is_transposed] == 1);
    }

    MatrixView get_gradient(bool is_transposed) const {
        return get_matrix(entry->gradient, parameter->gradient.dtype, parameter->gradient, is_transposed);
    }

    double get_input(Input which) const { return in_global(parameter->status)->inputs[uint32_t(which)]; }

    // The matrix's index in the unsharded stack.
    uint64_t get_global_index() const { return parameter->first_matrix + index; }

    // Stream 0 is for rounding.
    uint64_t get_random_key(uint32_t stream, bool fresh) const {
        const ParamStatus &status = *in_global(parameter->status);
        return mix(mix(mix(mix(mix(0, status.seed), parameter->key), get_global_index()), stream),
                   fresh ? status.step : 0);
    }
};
