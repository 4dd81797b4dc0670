// An emulator of libcuda, libcublas and libcusolver that runs the library's own kernels on the CPU.
//
// It is stricter than a GPU, so that mistakes show. Work runs only when its stream is waited for, the host cannot
// touch device memory, new memory holds NaNs, and threads and blocks run in an order that changes with each launch.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

[[noreturn]] void abort_with_fault(const char *what);

struct CUfunc_st {
    const char *name;
    size_t argument_size;
    void (*run)(const void *argument);
    int max_shared_bytes;
};

CUfunction find_kernel(const char *name);
void run_grid(CUfunction kernel, unsigned blocks, unsigned threads, size_t shared, const void *argument);

// The bytes that the kernels have moved since the last call. Only a build with COUNT_TRAFFIC has it.
uint64_t take_byte_count();

// Held by every call.
extern std::recursive_mutex driver_lock;

bool has_context();
bool is_device_range(const void *start, size_t bytes);
bool is_capturing(CUstream stream);
void enqueue(CUstream stream, std::function<void()> work);
